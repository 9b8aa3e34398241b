// Every reason that the agent and the commands give. `why` and `doctor` print the remedies, and `npm run reasons` makes
// docs/reasons.md from this file. A name is part of the API once released.

export interface Explanation {
  /** One short sentence, which only docs/reasons.md shows. The message beside a reason has the details. */
  readonly meaning: string;
  /** Absent where there is nothing to do. It is also printed alone, after a message about the case at hand. */
  readonly remedy?: string;
}

type Table = Readonly<Record<string, Explanation>>;

const FIX_THE_CAUSE = "Fix the reported cause.";
const FIND_THE_WRITER = "Find what else writes the named cgroup. The agent keeps trying.";
const CHECK_FLOORS =
  "Fix the reported cause, or turn `egressFloors` off for the NIC. `nodealloc doctor` on the node checks its kernel.";

/** What `why` answers, besides the reasons that it passes on from the agent. */
export const DIAGNOSES = {
  AwaitingScheduler: { meaning: "The pod awaits the scheduler." },
  ClaimMissing: {
    meaning: "A pod's claim is missing.",
    remedy: "Create the claim or its template in the pod's namespace. If a template's claim is gone, recreate the pod.",
  },
  LabelUnsupported: {
    meaning: "The API server lacks MutatingAdmissionPolicies for the label `nodealloc.dev/guarantee`.",
    remedy:
      "Below Kubernetes 1.36, start the API server with `--feature-gates MutatingAdmissionPolicy=true` and `--runtime-config admissionregistration.k8s.io/v1beta1=true`. Then upgrade the chart, and recreate the labelled pods. If you cannot, use `kubectl nodealloc set` instead.",
  },
  LabelPolicyMissing: {
    meaning: "The label's admission policy is missing.",
    remedy:
      "Upgrade the chart with `controller.enabled`, which adds the policy where Helm sees its API, or apply deploy/label. Then recreate the labelled pods.",
  },
  LabelIgnored: {
    meaning: "The label added no claim to the pod.",
    remedy: "Recreate the pod, with the label in its pod template.",
  },
  ControllerDown: {
    meaning: "The label's controller is down.",
    remedy: "Bring the controller back. Waiting pods then start by themselves.",
  },
  TemplatePending: { meaning: "A labelled pod awaits its claim template." },
  DeviceClassMissing: {
    meaning: "A claim names no existing class.",
    remedy: "Install its driver, or correct the name.",
  },
  NoDevices: {
    meaning: "No eligible node has a matching device.",
    remedy: "Have the class's driver publish such a device.",
  },
  OnlyCapped: {
    meaning: "No eligible node can guarantee all the grants.",
    remedy: "Add a node that can guarantee them. `kubectl nodealloc doctor` says what each node lacks.",
  },
  UnknownCapacity: { meaning: "No device has the named capacity.", remedy: "Correct the claim." },
  RequestTooLarge: { meaning: "The request exceeds every device's maximum.", remedy: "Correct the claim." },
  DeviceFull: {
    meaning: "No device has enough room.",
    remedy: "Wait for a holder to end, ask for less, or add a node.",
  },
  ConstraintUnmet: {
    meaning: "No devices with room satisfy `matchAttribute`.",
    remedy: "Drop the constraint, or leave a request out of it.",
  },
  Unallocatable: {
    meaning: "The scheduler cannot allocate some claim.",
    remedy:
      "All claims must fit on one node, within their selectors and constraints. `kubectl nodealloc top` shows what is free. If they fit, check that kube-scheduler has the feature gates they need.",
  },
  ClaimNotReserved: {
    meaning: "`spec.nodeName` bypassed the scheduler, which reserves claims.",
    remedy: "Recreate the pod with a `nodeSelector` instead of `nodeName`.",
  },
  NodeNotReady: { meaning: "The node is not ready.", remedy: "Bring the node and its kubelet back." },
  AgentDown: {
    meaning: "The agent is down.",
    remedy: "Bring the agent back. Waiting containers then start by themselves.",
  },
  AgentStalled: {
    meaning: "The agent answered the runtime too late.",
    remedy: "See whether the agent is starved of CPU.",
  },
  DriverNotRegistered: {
    meaning: "A claim's driver has not registered.",
    remedy:
      "Check that the driver's pod runs on that node and mounts kubelet's `plugins_registry` directory. Kubelet retries within 90 s.",
  },
  KubeletSkippedClaim: {
    meaning: "Kubelet skipped a claim, causing `CreateContainerConfigError`.",
    remedy:
      "Recreate the pod, with its own claims before the shared ones in `spec.resourceClaims`, or upgrade kubelet.",
  },
  RuntimeRefused: {
    meaning: "The runtime refuses a container.",
    remedy: "Fix the reported cause. Kubelet retries by itself.",
  },
  OutOfMemory: {
    meaning: "A container was OOM-killed.",
    remedy:
      "Raise its memory limit, and the size of any memory claim it has. Files in memory-backed volumes count too.",
  },
  UnprepareStuck: {
    meaning: "A driver keeps the pod `Terminating`.",
    remedy:
      "Get the driver running on the node and read its log. Kubelet logs the error and retries by itself. A forced deletion would hide the pod and leave the devices prepared.",
  },
  NotClaims: { meaning: "Something other than claims blocks the pod." },
  NoClaims: { meaning: "The pod has no claims." },
  Running: { meaning: "The pod runs, and needs no limits." },
  Unconfirmed: { meaning: "Nothing you may read confirms the pod's limits." },
  Terminating: { meaning: "The pod is being deleted." },
  Finished: { meaning: "The pod has ended." },
} satisfies Table;

/** Of a claim whose limits the kernel confirms. */
export const CONFIRMATIONS = {
  Enforced: { meaning: "The kernel has the claim's limits." },
  ShapedOnHost: { meaning: "The host enforces the cap." },
} satisfies Table;

/** Of a claim that is enforced, but less well than its owner may think. `why` passes their messages on. */
export const CAVEATS = {
  GrantAboveRequest: {
    meaning: "The pod requests less than its grants.",
    remedy: "Raise the pod's request to its grants.",
  },
  GrantBelowRequest: {
    meaning: "A container or pod requests more memory than granted.",
    remedy: "Recreate the pod with a larger size in its memory claim, or a lower request.",
  },
  PodNotLimited: {
    meaning: "The pod's memory-backed volumes can outgrow the grant.",
    remedy: "Give the named container a memory limit.",
  },
  NotLocal: { meaning: "Pages or threads are on another NUMA node." },
  ShapedInPod: {
    meaning: "The cap is inside the pod, where `NET_ADMIN` or `NET_RAW` defeats it.",
    remedy: "Drop both capabilities from untrusted pods.",
  },
} satisfies Table;

/** Of a device's `Guaranteed` condition. Only the first goes with True. */
export const GUARANTEES = {
  Guaranteed: { meaning: "No other pod can take the grant." },
  NotStarted: {
    meaning: "No limited container has started.",
    remedy: "If this lasts, ask `kubectl nodealloc why` what the pod waits for.",
  },
  Capped: { meaning: "The grant is only a limit." },
  MemoryProtectionOff: { meaning: "`memory.protect` is false.", remedy: "Remove that setting." },
  NotKilledLast: {
    meaning: "The agent cannot lower a holder's `oom_score_adj`.",
    remedy: "Set `memory.protect: true` in the chart's values. The runtime must have `SYS_RESOURCE` to give.",
  },
  NumaNodeCrowded: {
    meaning: "A full NUMA node leaves its holders unpinned.",
    remedy: "Move pods to other nodes, raise `memory.systemReserved`, or dedicate the NUMA node.",
  },
  HugePagesShared: {
    meaning: "Ordinary pods can take the granted huge pages.",
    remedy: "With pages on several NUMA nodes, dedicate the holder's. With one, set `memory.requireRequests`.",
  },
  BandwidthDisabled: { meaning: "No NIC is offered.", remedy: "Set `bandwidth.enabled` to true." },
  IngressOnly: { meaning: "Ingress can only be capped." },
  EgressFloorsOff: {
    meaning: "The NIC is configured without floors.",
    remedy: "Set `egressFloors: true` for the NIC under `bandwidth.interfaces`.",
  },
  LinkSpeedUnreliable: {
    meaning: "Floors would slow the NIC to its reported speed.",
    remedy: "Give the NIC a `speed` under `bandwidth.interfaces`.",
  },
  LossBeyondNic: {
    meaning: "Packet loss beyond the NIC breaks the floor.",
    remedy: "Set the NIC's `speed` under `bandwidth.interfaces` to what its path really carries.",
  },
  IoOnOtherDisk: {
    meaning: "Much I/O goes to an unclaimed disk.",
    remedy: "Claim the disks beneath the pod's volume, with a selector on their `id`.",
  },
  DiskSlowerThanStated: {
    meaning: "The disk delivers less than its stated capacity.",
    remedy: "Measure the disk with deploy/measure-disk.sh, and correct its entry in `disk.devices`.",
  },
} satisfies Table;

/** Of a claim that is not enforced. */
export const LAPSES = {
  AdminAccess: { meaning: "Admin access is neither charged nor enforced." },
  EnforcementOff: {
    meaning: "The agent only counts grants.",
    remedy: "Set `enforcement: required` in the agent's configuration.",
  },
  RuntimeUnavailable: {
    meaning: "Without NRI, the limits stay but are unconfirmed.",
    remedy: "Check that the container runtime runs, with NRI on.",
  },
  ReadBackFailed: { meaning: "Reading the limits failed.", remedy: FIX_THE_CAUSE },
  ClaimInUse: { meaning: "A second pod uses an unshareable claim.", remedy: "Give each pod its own claim." },
  ReleasedByHand: {
    meaning: "An operator ran `nodealloc release --force`. The Node gets an Event too.",
    remedy: "Recreate any pod that still runs on the claim.",
  },
  NotPinned: { meaning: "The holder's CPUs or NUMA nodes are wrong.", remedy: FIND_THE_WRITER },
  CpuQuotaSet: { meaning: "A CFS quota throttles the holder.", remedy: FIND_THE_WRITER },
  MemoryLimitNotSet: {
    meaning: "A memory limit is wrong or already exceeded.",
    remedy: "Have the pod free the excess, or recreate it. Otherwise find what else writes the named file.",
  },
  HugePageLimitNotSet: { meaning: "A huge page limit is wrong.", remedy: FIND_THE_WRITER },
  NotExclusive: {
    meaning: "Another container can use the claim's CPUs or NUMA node.",
    remedy: "The agent's log names the cgroup and the error. End that pod if the error lasts.",
  },
  NotProtected: {
    meaning: "The grant's memory protection is missing.",
    remedy: "Give the agent the capabilities that the message names, or find what else writes the cgroup.",
  },
  CpusUnavailable: {
    meaning: "Granted CPUs are offline or closed to pods.",
    remedy: "Bring the CPUs online, or recreate the pod.",
  },
  CpusDisabled: {
    meaning: "`cpu.enabled` is false, so holders run unpinned.",
    remedy: "Set `cpu.enabled` to true again, or recreate the pod without the claim.",
  },
  ShapingBlocked: {
    meaning: "Another tool controls the pod's link.",
    remedy: "Have that tool, such as the CNI bandwidth plugin, leave the pod alone, and recreate the pod.",
  },
  ShapingBypassed: {
    meaning: "Traffic bypasses the cap.",
    remedy: "Look for a tcx or BPF program that redirects the pod's packets.",
  },
  ShapingFailed: {
    meaning: "Setting the cap failed.",
    remedy:
      "Fix the reported cause, or recreate the pod if its link is gone. `nodealloc doctor` on the node checks its kernel.",
  },
  SharedCapUnavailable: {
    meaning: "Pods that share the claim are capped separately.",
    remedy: "Give each pod its own claim.",
  },
  FloorBlocked: {
    meaning: "A granted floor cannot be set, which can keep containers from starting.",
    remedy: CHECK_FLOORS,
  },
  FloorBypassed: {
    meaning: "Most traffic bypasses the pod's floor.",
    remedy:
      "Claim the NIC that the pod's traffic leaves by. With eBPF host routing or WireGuard, turn `egressFloors` off; the cap still holds.",
  },
  DiskFloorNotSet: {
    meaning: "The disk's `io.cost` cannot be set, or another program controls it.",
    remedy: "Fix the reported cause, or recreate the pod to get another disk.",
  },
} satisfies Table;

/** Of a claim or a device, apart from enforcement. */
export const PROBLEMS = {
  InsufficientCapacity: {
    meaning: "An allocated claim does not fit.",
    remedy: "Wait for a holder to end, or recreate the pod to reschedule it. Kubelet retries within 90 s.",
  },
  PrepareFailed: {
    meaning: "A driver did not prepare the claim.",
    remedy: "Fix the reported cause, or read the driver's log on that node. Kubelet retries within 90 s.",
  },
  NotShareable: { meaning: "Several pods use an unshareable claim.", remedy: "Give each pod its own claim." },
  ClaimDeleted: { meaning: "A deleted claim is still prepared.", remedy: "Delete the pods that use it." },
  AllocationChanged: {
    meaning: "A prepared claim has lost its allocation.",
    remedy: "End the pods that use the old allocation. The new one is admitted once it fits.",
  },
  SuspectedOrphan: {
    meaning: "The claim seems unused, but that is unconfirmed.",
    remedy: "Restore the named source, or run `nodealloc release` in the agent's pod.",
  },
  Orphaned: { meaning: "The unused claim is released after `orphans.gracePeriod`." },
  RecordLost: {
    meaning: "The claim's record is damaged or lost.",
    remedy: "Check that the agent reaches the API server to rebuild the record, or end the claim's pods.",
  },
  DeviceFault: {
    meaning: "The unhealthy device takes no new claims.",
    remedy: "Repair the reported fault, such as a link that is down.",
  },
  DeviceUnhealthy: {
    meaning: "A device fault makes the claim's `Ready` False.",
    remedy: "Repair the reported fault, or recreate the pod to get another device.",
  },
  Overcommitted: {
    meaning: "Claims exceed the allocatable capacity.",
    remedy: "End a holder, or restore the capacity.",
  },
  HeldAfterPodsGone: {
    meaning: "Kubelet holds a claim whose pods are gone.",
    remedy: "Find out from the driver's log why it fails to unprepare the claim.",
  },
  ForgottenByKubelet: {
    meaning: "Kubelet's file lacks a running pod's claim.",
    remedy: "Recreate the pod, or stop kubelet and run `nodealloc checkpoint repair`.",
  },
  StuckPreparing: {
    meaning: "A driver has returned no devices.",
    remedy: "Read the driver's log. Some drivers never return any, and then a slow image pull is flagged too.",
  },
  DeviceHeldTwice: { meaning: "Two claims hold one exclusive device.", remedy: "End the pods of one." },
} satisfies Table;

/** Of the node's resources. Each has a series in `nodealloc_findings`. */
export const FINDINGS = {
  DiscoveryFailed: { meaning: "Hardware discovery failed.", remedy: FIX_THE_CAUSE },
  ChangedSinceGranted: {
    meaning: "Capacity or enforcement changed under existing claims.",
    remedy: "Undo the change if it was unintended. Otherwise the finding ends with those claims.",
  },
  CgroupControllerMissing: {
    meaning: "A needed cgroup controller is missing.",
    remedy: "Enable the controller in the node's kernel, and check `--sysfs-dir`.",
  },
  CgroupsReadOnly: { meaning: "The agent cannot write cgroups.", remedy: "Run it as root, and mount them read-write." },
  ReservationBelowKubelet: {
    meaning: "Claims may exceed the node's allocatable.",
    remedy: "In `systemReserved`, keep back at least what kubelet's kubeReserved, systemReserved and evictionHard do.",
  },
  CpuManagerStatic: {
    meaning: "Kubelet pins CPUs, so none are granted.",
    remedy: "Keep one owner of the node's CPUs: kubelet or nodealloc.",
  },
  OtherCpuDriver: {
    meaning: "`dra.cpu` also publishes CPUs here.",
    remedy: "Keep one owner of the node's CPUs: that driver or nodealloc.",
  },
  NoCoreToSpare: { meaning: "Every core is kept back." },
  ReservedCpusAbsent: {
    meaning: "Pods can use none of the reserved CPUs.",
    remedy: "List CPUs that the node has in `cpu.systemReserved`.",
  },
  IsolatedCpusWithheld: {
    meaning: "CPUs in `isolcpus` are not granted.",
    remedy: "List them in `cpu.systemReserved`, or set `cpu.grantIsolated` if every holder pins its own threads.",
  },
  CpusOvercommitted: {
    meaning: "CPU grants and requests exceed the node's allocatable.",
    remedy: "Raise each holder's CPU request to its grant.",
  },
  MemoryDisabled: { meaning: "`memory.enabled` is false.", remedy: "Remove that setting." },
  NoHugePages: { meaning: "The node has no huge pages.", remedy: "Reserve some, and restart kubelet." },
  MemoryManagerStatic: {
    meaning: "Kubelet pins memory, so none is published.",
    remedy: "Set kubelet's `memoryManagerPolicy` to `None`, or `memory.enabled` to false.",
  },
  ReservedNumaNodeAbsent: {
    meaning: "A reserved NUMA node does not exist.",
    remedy: "Correct `memory.systemReserved` for this node, under `overrides`.",
  },
  ReservationExceedsCapacity: {
    meaning: "`memory.systemReserved` exceeds the device's capacity.",
    remedy: "Reserve less.",
  },
  MemoryOvercommitted: {
    meaning: "Memory grants and requests exceed the node's allocatable.",
    remedy: "Raise each holder's memory request to its grant, or move pods to other nodes.",
  },
  HugePagesNeedCgroupV2: { meaning: "Huge pages need cgroup v2.", remedy: "Boot the node with cgroup v2." },
  HugePagesLimitedByKubelet: {
    meaning: "The pools exceed kubelet's limit for pods.",
    remedy: "Restart kubelet if the pools grew after it started, or else reserve the difference.",
  },
  HugePagesBlocked: {
    meaning: "A parent cgroup's limit blocks the grant.",
    remedy: "Restart kubelet if the pools grew after it started.",
  },
  HugePagesOvercommitted: {
    meaning: "Ordinary pods were promised pages that claims hold.",
    remedy: "Move those pods to other nodes, or add pages.",
  },
  HugePagesUnavailable: {
    meaning: "Something else took granted pages.",
    remedy: "Stop what uses the pages, or cover them in `memory.systemReserved`.",
  },
  HugePagesUnreadable: { meaning: "The pools cannot be read.", remedy: "Check `--sysfs-dir`." },
  GuaranteesNeedCgroupV2: {
    meaning: "Memory protection and dedicated NUMA nodes need cgroup v2.",
    remedy: "Boot the node with cgroup v2, or turn those settings off for it.",
  },
  NumaNodeNotDedicated: {
    meaning: "A listed NUMA node cannot be dedicated.",
    remedy:
      "Correct `memory.dedicatedNumaNodes` for this node, under `overrides`, or reserve more huge pages on the other NUMA nodes.",
  },
  DedicatedNodeInUse: {
    meaning: "Others crowd a dedicated NUMA node.",
    remedy: "Raise `memory.systemReserved` for that NUMA node.",
  },
  SharedNodesTooSmall: {
    meaning: "Requests exceed the shared NUMA nodes' memory.",
    remedy: "Move pods to other nodes, or dedicate fewer NUMA nodes.",
  },
  LinkSpeedUnknown: {
    meaning: "A NIC reports no speed.",
    remedy: "Give the NIC a `speed` under `bandwidth.interfaces`.",
  },
  InterfaceNotFound: {
    meaning: "A listed interface does not exist.",
    remedy: "Correct `bandwidth.interfaces` for this node, under `overrides`.",
  },
  SmallSegmentsUncounted: {
    meaning: "Small GSO segments can crowd out floors.",
    remedy: "Allow the `cls_bpf` module and the agent's `bpf` system call.",
  },
  BridgePortsUnchecked: {
    meaning: "A pod with `NET_RAW` can use a neighbour's floor.",
    remedy: "Run a kernel with `CONFIG_NF_TABLES_BRIDGE`, or drop `NET_RAW` from pods.",
  },
  InterfaceInBond: {
    meaning: "A listed link is bonded, or shares a wire.",
    remedy: "List the bond in its place, or give each link on the wire its own `speed`.",
  },
  InterfaceFullyReserved: { meaning: "A NIC's `systemReserved` leaves nothing.", remedy: "Reserve less." },
  ShapingUnsupported: {
    meaning: "A trial cap failed.",
    remedy: "Load the named kernel modules. `nodealloc doctor` on the node tries each.",
  },
  EgressFloorsUnavailable: { meaning: "A NIC cannot have floors.", remedy: CHECK_FLOORS },
  NoDisksNamed: { meaning: "No disk is offered.", remedy: "Name one under `disk.devices`." },
  DiskNotFound: {
    meaning: "An entry matches no whole disk.",
    remedy: "Correct `disk.devices` for this node, under `overrides`. `nodealloc doctor` on the node lists its disks.",
  },
  DiskFloorsUnavailable: {
    meaning: "The agent cannot use `io.cost` on the disk.",
    remedy: "Fix the reported cause, or remove the disk from `disk.devices`.",
  },
} satisfies Table;

/** Of the NodeAllocation's conditions, and of a claim's `Ready`. */
export const CONDITIONS = {
  AsExpected: { meaning: "The condition is True." },
  Starting: { meaning: "The agent or the pod is starting." },
  Stopped: { meaning: "The agent has stopped.", remedy: "Check that the DaemonSet starts another." },
  ObserveMode: {
    meaning: "The agent only reports.",
    remedy: "To grant devices, upgrade the chart with `--set mode=manage`.",
  },
  AwaitingKubelet: {
    meaning: "Kubelet has not registered the driver.",
    remedy: "Check that `kubeletDir` is kubelet's `--root-dir`, and look for `nodealloc.dev` in kubelet's log.",
  },
  RegistrationRefused: { meaning: "Kubelet refused the driver.", remedy: "Check kubelet's version, and read its log." },
  Cordoned: {
    meaning: "The agent takes no new claims.",
    remedy: "Run `nodealloc uncordon` in its pod, or remove `cordoned` from its configuration.",
  },
  ConsumableCapacityDisabled: {
    meaning: "The API server drops consumable capacity.",
    remedy:
      "Enable the feature gate DRAConsumableCapacity on kube-apiserver, kube-scheduler, kube-controller-manager and kubelet.",
  },
  AdmissionPolicyMissing: {
    meaning: "The policy that guards kube-scheduler below 1.36 is missing.",
    remedy: "Install the chart's ValidatingAdmissionPolicy `nodealloc-single-device-requests` and its binding.",
  },
  NodeMissing: { meaning: "No Node has the agent's name.", remedy: "Check `--node-name`." },
  NriSynchronized: { meaning: "NRI is connected and synchronized." },
  NriConnecting: { meaning: "NRI has been away for under 10 s." },
  NriUnavailable: {
    meaning: "NRI is off or unreachable.",
    remedy:
      'Turn NRI on in the container runtime and restart it (containerd: `disable = false` under `[plugins."io.containerd.nri.v1.nri"]`; CRI-O: `enable_nri = true` under `[crio.nri]`).',
  },
  WriteFailed: {
    meaning: "The agent cannot write its files.",
    remedy: "Make the named directory writable, and free some of its disk.",
  },
  Rebuilding: {
    meaning: "Some claims have no valid record.",
    remedy: "Check that the agent reaches the API server to rebuild the records.",
  },
  NewerFormat: { meaning: "A later release wrote some records.", remedy: "Upgrade again, or end those claims' pods." },
  ApiUnreachable: { meaning: "The API server does not answer.", remedy: "Check the node's path to it." },
  Forbidden: {
    meaning: "The API server denies the agent.",
    remedy: "Restore the chart's ClusterRole `nodealloc-agent` and its binding.",
  },
  ApiError: { meaning: "Another API request failed.", remedy: FIX_THE_CAUSE },
  DraUnavailable: {
    meaning: "`resource.k8s.io/v1` is not served.",
    remedy: "Use Kubernetes 1.34 or later, with that API left on.",
  },
  CrdMissing: { meaning: "The NodeAllocation CRD is missing.", remedy: "Run `kubectl apply --server-side -f crds/`." },
  NoStateFiles: {
    meaning: "Kubelet's directory has no state files.",
    remedy: "Set `--kubelet-dir`, the chart's `kubeletDir`, to kubelet's `--root-dir`.",
  },
  Unreadable: { meaning: "Kubelet's file or socket is unreadable.", remedy: "Check the agent's mounts and rights." },
  Damaged: {
    meaning: "Kubelet cannot start on a damaged state file.",
    remedy: "Repair it with `nodealloc checkpoint repair` before kubelet's next start.",
  },
  Unsupported: { meaning: "A state file's layout is unknown.", remedy: "Upgrade nodealloc." },
  SourceUnavailable: { meaning: "A flag cannot be judged without current data." },
} satisfies Table;

/** Those that appear only in Events. The page says that the last five are on the Node. */
export const EVENTS = {
  StartRefused: { meaning: "A container was refused, and kubelet retries.", remedy: FIX_THE_CAUSE },
  UpdateRefused: { meaning: "A container's resize was refused.", remedy: "Undo it, or recreate the pod." },
  NotEnforced: { meaning: "A limit is missing or unconfirmed.", remedy: "Ask `kubectl nodealloc why` for the cause." },
  GuaranteeLost: {
    meaning: "A grant lacks its promised guarantee.",
    remedy: "Change what the message names, or recreate the pod to reschedule it where the guarantee is kept.",
  },
  EnforcedLate: { meaning: "The pod's limits or pinning came late." },
  DriftRepaired: {
    meaning: "The agent restored a changed limit.",
    remedy: "If it repeats, look for another NRI plugin, a tuning daemon or a CNI that resets links.",
  },
  MemoryLimitLowered: { meaning: "A container's limit exceeded its granted share." },
  MovedOffNumaNode: { meaning: "Pages were moved to make room for grants." },
  NumaNodesPooled: {
    meaning: "A container may take several NUMA nodes' grants from one.",
    remedy: "Align the requests with `matchAttribute`.",
  },
  EgressLimitRefused: {
    meaning: "The `nodealloc.dev/egress-limit` annotation is unusable, so the last good value stays.",
    remedy: "Correct or remove the annotation.",
  },
  ClaimNotAdmitted: { meaning: "A reallocated claim cannot be admitted yet." },
  UnpreparedInUse: {
    meaning: "Kubelet unprepared a running pod's claim.",
    remedy: "Recreate the pod, because kubelet starts none of its containers again.",
  },
  TemplateFailed: {
    meaning: "A labelled pod's template cannot be made.",
    remedy: "Fix the reported cause, such as a quota on ResourceClaimTemplates. The controller retries.",
  },
  ForeignTemplate: {
    meaning: "Someone else made a labelled pod's template.",
    remedy: "Recreate the pod if it had its claim already, since that may hold anything.",
  },
  LeftOutOfClaim: {
    meaning: "A labelled pod starts without one of its grants.",
    remedy: "Make the change in the message, and recreate the pod.",
  },
  ClaimOrphaned: { meaning: "A claim has become `Orphaned`." },
  OrphanReleased: { meaning: "An orphan's capacity is free again." },
  StraysRemoved: { meaning: "Unowned files, mounts or links were removed." },
  CheckpointDamaged: { meaning: "A record is damaged.", remedy: "If it repeats, check the node's disk." },
  RecordRebuilt: { meaning: "A record was rebuilt." },
} satisfies Table;

export const REASONS = {
  ...DIAGNOSES,
  ...CONFIRMATIONS,
  ...CAVEATS,
  ...GUARANTEES,
  ...LAPSES,
  ...PROBLEMS,
  ...FINDINGS,
  ...CONDITIONS,
  ...EVENTS,
};

export type Reason = keyof typeof REASONS;

/** An agent of another release may report a reason that this one does not know. That has no remedy. */
export function remedyFor(reason: Reason): string | undefined {
  return (REASONS as Table)[reason]?.remedy;
}
