// Every reason that the agent and the commands give. `why` and `doctor` print the remedies, and `npm run reasons` makes
// docs/reasons.md from this file. A name is part of the API once released.

export interface Explanation {
  readonly meaning: string;
  /** Absent where there is nothing to do. It is also printed alone, after a message about the case at hand. */
  readonly remedy?: string;
}

type Table = Readonly<Record<string, Explanation>>;

const FIND_THE_WRITER = "Find what else writes the cgroup that the message names. The agent keeps trying.";
const CHECK_FLOORS =
  "Remove the cause that the message names, or turn `egressFloors` off for the NIC. `nodealloc doctor` on the node checks its kernel.";

/** What `why` answers, besides the reasons that it passes on from the agent. */
export const DIAGNOSES = {
  AwaitingScheduler: { meaning: "The scheduler has not dealt with the pod yet." },
  ClaimMissing: {
    meaning: "One of the pod's claims does not exist, or was not made from its template.",
    remedy: "Create the claim or its template in the pod's namespace. If a template's claim is gone, recreate the pod.",
  },
  LabelUnsupported: {
    meaning: "The pod has the label `nodealloc.dev/guarantee`, but the API server has no MutatingAdmissionPolicies.",
    remedy:
      "Below Kubernetes 1.36, start the API server with `--feature-gates MutatingAdmissionPolicy=true` and `--runtime-config admissionregistration.k8s.io/v1beta1=true`. Then upgrade the chart, and recreate the labelled pods. Where you cannot, use `kubectl nodealloc set` in place of the label.",
  },
  LabelPolicyMissing: {
    meaning: "The pod has the label, but the policy that adds its claim is not installed.",
    remedy:
      "Upgrade the chart with `controller.enabled`, which adds the policy where Helm sees its API, or apply deploy/label. Then recreate the labelled pods.",
  },
  LabelIgnored: {
    meaning: "The pod has the label and no claim from it. A claim can be added only when a pod is created.",
    remedy: "Recreate the pod, with the label in the template that it is made from.",
  },
  ControllerDown: {
    meaning: "The controller, which makes the templates of labelled pods, is missing or not ready.",
    remedy: "Bring the controller back. Waiting pods then start by themselves.",
  },
  TemplatePending: { meaning: "The controller has not made the template of a labelled pod yet." },
  DeviceClassMissing: {
    meaning: "A claim names no existing class.",
    remedy: "Install its driver, or correct the name.",
  },
  NoDevices: {
    meaning: "No node that the pod may run on has a device of the class, or with the feature asked for.",
    remedy: "Have the class's driver publish such a device.",
  },
  OnlyCapped: {
    meaning: "The claim selects devices that guarantee their grants, and no node that the pod may run on has them all.",
    remedy: "Add a node that can guarantee them. `kubectl nodealloc doctor` says what each node lacks.",
  },
  UnknownCapacity: { meaning: "No device of the class has a capacity of that name.", remedy: "Correct the claim." },
  RequestTooLarge: { meaning: "No device gives one claim as much as it asks for.", remedy: "Correct the claim." },
  DeviceFull: {
    meaning: "No device has room for the claim. In a rolling update, the holder may be the pod that is to be replaced.",
    remedy: "Wait for a holder to end, ask for less, or add a node.",
  },
  ConstraintUnmet: {
    meaning: "The devices that have room lack the attribute in `matchAttribute`, or do not agree on it.",
    remedy: "Drop the constraint, or leave a request out of it.",
  },
  Unallocatable: {
    meaning: "The scheduler cannot allocate the pod's claims, and which one is at fault is not known.",
    remedy:
      "All claims must fit on one node together, within their selectors and constraints. `kubectl nodealloc top` shows what is free. If they do fit, check that kube-scheduler has the feature gates that they need.",
  },
  ClaimNotReserved: {
    meaning: "`spec.nodeName` bypassed the scheduler, so the claim is not reserved for the pod.",
    remedy: "Recreate the pod with a `nodeSelector` in place of `nodeName`.",
  },
  NodeNotReady: { meaning: "The pod's node is not ready.", remedy: "Bring the node and its kubelet back." },
  AgentDown: {
    meaning: "The agent is missing or not ready. Limits stay, but no container with a claim starts.",
    remedy: "Bring the agent back. Waiting containers then start by themselves.",
  },
  AgentStalled: {
    meaning: "The agent did not answer the runtime in time, so the container failed with `StartError`.",
    remedy: "See whether the agent is starved of CPU.",
  },
  DriverNotRegistered: {
    meaning: "The driver of one of the pod's claims is not registered with kubelet.",
    remedy:
      "Check that the driver's pod runs on that node and mounts kubelet's `plugins_registry` directory. Kubelet retries within 90 s.",
  },
  KubeletSkippedClaim: {
    meaning: "Kubelet has not prepared all of the pod's claims, so a container is in `CreateContainerConfigError`.",
    remedy:
      "Recreate the pod, with its own claims before the shared ones in `spec.resourceClaims`, or upgrade kubelet.",
  },
  RuntimeRefused: {
    meaning: "The runtime will not create a container, because of its CDI devices or the agent's refusal.",
    remedy: "Remove the cause that the message names. Kubelet retries by itself.",
  },
  OutOfMemory: {
    meaning: "A container was killed for lack of memory.",
    remedy:
      "Raise its memory limit and, if it has a memory claim, that claim's size. Files in memory-backed volumes count too.",
  },
  UnprepareStuck: {
    meaning: "The pod stays `Terminating`, because a driver is away or fails to unprepare its claims.",
    remedy:
      "Get the driver running on the node and read its log. Kubelet's log has the error, and kubelet retries by itself. A forced deletion would hide the pod and leave the devices prepared.",
  },
  NotClaims: { meaning: "Something other than its claims holds the pod up, such as its image or a finalizer." },
  NoClaims: { meaning: "The pod has no resource claims." },
  Running: { meaning: "The pod runs with its claims prepared, and nodealloc has no limit to set for it." },
  Unconfirmed: { meaning: "The pod runs, and nothing that you may read confirms its limits yet." },
  Terminating: { meaning: "The pod is being deleted, and is not yet overdue." },
  Finished: { meaning: "The pod has succeeded, or has failed with nothing that points to its claims." },
} satisfies Table;

/** Of a claim whose limits the kernel confirms. */
export const CONFIRMATIONS = {
  Enforced: { meaning: "The kernel has the claim's limits for the pod and each running container." },
  ShapedOnHost: { meaning: "The cap is on the host's end of the link, and holds whatever the pod's privileges." },
} satisfies Table;

/** Of a claim that is enforced, but less well than its owner may think. `why` passes their messages on. */
export const CAVEATS = {
  GrantAboveRequest: {
    meaning: "The pod's request is below its grants, so `requireRequests` is not met or its memory is not protected.",
    remedy: "Raise the pod's request to its grants.",
  },
  GrantBelowRequest: {
    meaning: "A container or the pod requests more memory than is granted, and may be killed below its request.",
    remedy: "Recreate the pod with a larger size in its memory claim, or with a lower request.",
  },
  PodNotLimited: {
    meaning: "The containers are limited, but not the pod, whose memory-backed volumes can outgrow the grant.",
    remedy: "Give the container that the message names a memory limit.",
  },
  NotLocal: {
    meaning:
      "The memory limit holds, but some pages are on another NUMA node, or the threads are not where `placement` wants them.",
  },
  ShapedInPod: {
    meaning:
      "Only the pod's end of the link is capped. `NET_ADMIN` undoes that until the next read-back, and `NET_RAW` bypasses it.",
    remedy: "Drop both capabilities from pods that you do not trust.",
  },
} satisfies Table;

/** Of a device's `Guaranteed` condition. Only the first goes with True. */
export const GUARANTEES = {
  Guaranteed: { meaning: "No other pod can take the grant." },
  NotStarted: {
    meaning: "No container that the grant binds has started, so there is nothing to confirm yet.",
    remedy: "If this lasts, ask `kubectl nodealloc why` what the pod waits for.",
  },
  Capped: { meaning: "The grant limits its holder, and nothing confirms that other pods are kept from it." },
  MemoryProtectionOff: { meaning: "The node has `memory.protect: false`.", remedy: "Remove that setting." },
  NotKilledLast: {
    meaning: "The agent cannot lower `oom_score_adj`, so a node that runs out of memory may kill a holder first.",
    remedy: "Set `memory.protect: true` in the chart's values. The runtime must have `SYS_RESOURCE` to give.",
  },
  NumaNodeCrowded: {
    meaning: "What fills the NUMA node cannot be moved, so its holders are unpinned until there is room for them.",
    remedy: "Move pods to other nodes, raise `memory.systemReserved`, or dedicate the NUMA node.",
  },
  HugePagesShared: {
    meaning: "Pods that request huge pages in their `resources` can take the granted ones.",
    remedy: "With pages on several NUMA nodes, dedicate the holder's. With one, set `memory.requireRequests`.",
  },
  BandwidthDisabled: { meaning: "No NIC is offered, as configured.", remedy: "Set `bandwidth.enabled` to true." },
  IngressOnly: { meaning: "The claim has only ingress, which is always a cap." },
  EgressFloorsOff: {
    meaning: "Egress is only capped, because the configuration leaves the NIC without floors.",
    remedy: "Set `egressFloors: true` for the NIC under `bandwidth.interfaces`.",
  },
  LinkSpeedUnreliable: {
    meaning: "Egress is only capped. The NIC can carry more than its speed, and floors would slow the node to that.",
    remedy: "Give the NIC a `speed` under `bandwidth.interfaces`.",
  },
  LossBeyondNic: {
    meaning: "The pod gets less than its floor, and loses packets beyond the NIC while others send.",
    remedy: "Set the NIC's `speed` under `bandwidth.interfaces` to what its path really carries.",
  },
  IoOnOtherDisk: {
    meaning: "Much of the pod's I/O goes to a disk on which it has no floor.",
    remedy: "Claim the disks beneath the pod's volume, with a selector on their `id`.",
  },
  DiskSlowerThanStated: {
    meaning: "With a full queue the disk delivered less than its stated capacity, so its floors do not hold.",
    remedy: "Measure the disk with deploy/measure-disk.sh, and correct its entry in `disk.devices`.",
  },
} satisfies Table;

/** Of a claim that is not enforced. */
export const LAPSES = {
  AdminAccess: { meaning: "The claim has admin access, which is neither charged nor enforced." },
  EnforcementOff: {
    meaning: "The agent runs with `enforcement: none`, and only counts grants.",
    remedy: "Set `enforcement: required` in the agent's configuration.",
  },
  RuntimeUnavailable: {
    meaning: "NRI has been away for 10 s. The limits stay, but nothing confirms them.",
    remedy: "Check that the container runtime runs, with NRI on.",
  },
  ReadBackFailed: { meaning: "The kernel could not be asked.", remedy: "Remove the cause that the message names." },
  ClaimInUse: {
    meaning: "A second pod runs on a claim that cannot be shared.",
    remedy: "Give each pod its own claim.",
  },
  ReleasedByHand: {
    meaning: "An operator ran `nodealloc release --force`. The Node gets an Event too.",
    remedy: "Recreate any pod that still runs on the claim.",
  },
  NotPinned: { meaning: "The holder's CPUs or NUMA nodes are wrong, and repair failed.", remedy: FIND_THE_WRITER },
  CpuQuotaSet: { meaning: "A CFS quota throttles the holder, and repair failed.", remedy: FIND_THE_WRITER },
  MemoryLimitNotSet: {
    meaning: "A memory limit is wrong and repair failed, or the pod or a container already holds more than that limit.",
    remedy: "Have the pod free the excess, or recreate it. Otherwise find what else writes the file in the message.",
  },
  HugePageLimitNotSet: { meaning: "A limit on huge pages is wrong, and repair failed.", remedy: FIND_THE_WRITER },
  NotExclusive: {
    meaning: "Another container can use the claim's CPUs or dedicated NUMA node, and could not be moved.",
    remedy: "The agent's log names the cgroup and the error. End that pod if the error lasts.",
  },
  NotProtected: {
    meaning: "`memory.protect` is on, but the grant's protection is missing, and repair failed.",
    remedy: "Give the agent the capabilities that the message names, or find what else writes the cgroup.",
  },
  CpusUnavailable: {
    meaning: "Granted CPUs are offline or closed to pods. New containers wait until they are back.",
    remedy: "Bring the CPUs online, or recreate the pod.",
  },
  CpusDisabled: {
    meaning: "`cpu.enabled` is false. A pod that already had a claim runs on, on all CPUs.",
    remedy: "Set `cpu.enabled` to true again, or recreate the pod without the claim.",
  },
  ShapingBlocked: {
    meaning: "Neither end of the pod's link can be capped, because another tool uses it.",
    remedy: "Have that tool, such as the CNI bandwidth plugin, leave the pod alone, and recreate the pod.",
  },
  ShapingBypassed: {
    meaning: "The counters show that traffic passes neither end's cap.",
    remedy: "Look for a tcx or BPF program that redirects the pod's packets.",
  },
  ShapingFailed: {
    meaning: "`ip` or `tc` failed, or the pod's link is gone.",
    remedy:
      "Remove the cause that the message names, or recreate the pod if its link is gone. `nodealloc doctor` on the node checks its kernel.",
  },
  SharedCapUnavailable: {
    meaning: "A pod that shares the claim is capped only by itself, not on the host's end.",
    remedy: "Give each pod its own claim.",
  },
  FloorBlocked: {
    meaning:
      "A granted floor cannot be set now. With `egressFloors: true` under `required`, the containers do not start.",
    remedy: CHECK_FLOORS,
  },
  FloorBypassed: {
    meaning: "Less than half of the pod's traffic reaches its class: it takes another NIC, a tunnel or eBPF routing.",
    remedy:
      "Claim the NIC that the pod's traffic leaves by. With eBPF host routing or WireGuard, turn `egressFloors` off; the cap still holds.",
  },
  DiskFloorNotSet: {
    meaning: "The disk is gone, another program controls it, or its `io.cost` settings cannot be written.",
    remedy: "Remove the cause that the message names, or recreate the pod so that it gets another disk.",
  },
} satisfies Table;

/** Of a claim or a device, apart from enforcement. */
export const PROBLEMS = {
  InsufficientCapacity: {
    meaning: "The scheduler allocated the claim, but the node has no room for it.",
    remedy: "Wait for a holder to end, or recreate the pod so that it is scheduled again. Kubelet retries within 90 s.",
  },
  PrepareFailed: {
    meaning: "A driver refused the claim, or failed to prepare it.",
    remedy: "Correct what the message names, or read the driver's log on that node. Kubelet retries within 90 s.",
  },
  NotShareable: { meaning: "Several pods use a claim that serves only one.", remedy: "Give each pod its own claim." },
  ClaimDeleted: { meaning: "The claim is gone, but is still prepared.", remedy: "Delete the pods that use it." },
  AllocationChanged: {
    meaning: "The claim has lost the allocation that it was prepared with.",
    remedy: "End the pods that use the old allocation. The new one is admitted once it fits.",
  },
  SuspectedOrphan: {
    meaning: "No pod seems to use the claim, but the API server, kubelet's file or the runtime cannot confirm it.",
    remedy: "Restore the source that the message names, or run `nodealloc release` in the agent's pod.",
  },
  Orphaned: { meaning: "Nothing uses the claim, and it is released after `orphans.gracePeriod`." },
  RecordLost: {
    meaning: "The claim is in use, and its record is damaged or lost. Nothing is granted from what it might hold.",
    remedy: "Check that the agent reaches the API server, from which it rebuilds the record, or end the claim's pods.",
  },
  DeviceFault: {
    meaning: "The device is unhealthy. It keeps its claims, and takes no new ones.",
    remedy: "Repair what the message names, such as a link that is down.",
  },
  DeviceUnhealthy: {
    meaning: "The claim's device has a fault. This is in the claim's `Ready` condition, and in an Event on its pods.",
    remedy: "Repair what the message names, or recreate the pod so that it gets another device.",
  },
  Overcommitted: { meaning: "Claims hold more than is allocatable.", remedy: "End a holder, or restore the capacity." },
  HeldAfterPodsGone: {
    meaning: "Kubelet holds a claim whose pods are gone. `ClaimsReleased` is False.",
    remedy: "Find out from the driver's log why it fails to unprepare the claim.",
  },
  ForgottenByKubelet: {
    meaning: "Kubelet's file lacks a running pod's claim. `ClaimsTracked` is False.",
    remedy: "Recreate the pod, or stop kubelet and run `nodealloc checkpoint repair`.",
  },
  StuckPreparing: {
    meaning: "A driver has returned no devices. `ClaimsProgressing` is False.",
    remedy: "Read the driver's log. Some drivers never return any, and then a slow image pull is flagged too.",
  },
  DeviceHeldTwice: {
    meaning: "Two claims hold one exclusive device. `DevicesExclusive` is False.",
    remedy: "End the pods of one.",
  },
} satisfies Table;

/** Of the node's resources. Each has a series in `nodealloc_findings`. */
export const FINDINGS = {
  DiscoveryFailed: { meaning: "A resource could not read its hardware.", remedy: "Remove the cause in the message." },
  ChangedSinceGranted: {
    meaning: "A device's capacity or the mode of enforcement has changed under claims, which keep their grants.",
    remedy: "Undo the change if it was not meant. Otherwise the finding ends with those claims.",
  },
  CgroupControllerMissing: {
    meaning: "A cgroup controller that a resource needs is not available under `<sysfs-dir>/fs/cgroup`.",
    remedy: "Turn the controller on in the node's kernel, and check `--sysfs-dir`.",
  },
  CgroupsReadOnly: { meaning: "The agent cannot write cgroups.", remedy: "Run it as root, and mount them read-write." },
  ReservationBelowKubelet: {
    meaning: "Claims may take more than kubelet leaves to pods.",
    remedy: "In `systemReserved`, keep back at least what kubelet's kubeReserved, systemReserved and evictionHard do.",
  },
  CpuManagerStatic: {
    meaning: "Kubelet pins CPUs, so the agent grants none and has given all back.",
    remedy: "Keep one owner of the node's CPUs: kubelet or nodealloc.",
  },
  OtherCpuDriver: {
    meaning: "`dra.cpu` publishes devices here. Existing grants are kept, and no new ones are made.",
    remedy: "Keep one owner of the node's CPUs: that driver or nodealloc.",
  },
  NoCoreToSpare: { meaning: "The node has no core besides those that it keeps back, so it offers no CPUs." },
  ReservedCpusAbsent: {
    meaning: "Pods can use none of the CPUs in `systemReserved`, so the first cores are kept back instead.",
    remedy: "List CPUs that the node has in `cpu.systemReserved`.",
  },
  IsolatedCpusWithheld: {
    meaning: "The CPUs in the kernel's `isolcpus` are not granted, because all of a holder's threads would share one.",
    remedy: "List them in `cpu.systemReserved`, or set `cpu.grantIsolated` if every holder pins its own threads.",
  },
  CpusOvercommitted: {
    meaning: "Grants and other CPU requests together exceed what kubelet leaves to pods.",
    remedy: "Give each holder a CPU request as large as its grant.",
  },
  MemoryDisabled: { meaning: "The node has `memory.enabled: false`.", remedy: "Remove that setting." },
  NoHugePages: { meaning: "The node has no huge pages.", remedy: "Reserve some, and restart kubelet." },
  MemoryManagerStatic: {
    meaning: "Kubelet pins memory, so none is published. Earlier grants keep their limits, but are not pinned.",
    remedy: "Set kubelet's `memoryManagerPolicy` to `None`, or `memory.enabled` to false.",
  },
  ReservedNumaNodeAbsent: {
    meaning: "`memory.systemReserved` lists a NUMA node that this machine lacks.",
    remedy: "Correct `memory.systemReserved` for this node, under `overrides`.",
  },
  ReservationExceedsCapacity: {
    meaning: "`memory.systemReserved` is larger than the device.",
    remedy: "Reserve less.",
  },
  MemoryOvercommitted: {
    meaning: "Grants and pods' own requests exceed what kubelet leaves to pods. This never refuses a claim.",
    remedy: "Give each holder a memory request as large as its grant, or move pods to other nodes.",
  },
  HugePagesNeedCgroupV2: { meaning: "The node has huge pages and cgroup v1.", remedy: "Boot the node with cgroup v2." },
  HugePagesLimitedByKubelet: {
    meaning: "The pools exceed what kubelet lets pods have.",
    remedy: "Restart kubelet if the pools grew after it started, or else reserve the difference.",
  },
  HugePagesBlocked: {
    meaning: "A cgroup above the pod leaves no room for the grant. The message names the file.",
    remedy: "Restart kubelet if the pools grew after it started.",
  },
  HugePagesOvercommitted: {
    meaning: "Ordinary pods were promised pages that claims hold. The message names the largest.",
    remedy: "Move those pods to other nodes, or add pages.",
  },
  HugePagesUnavailable: {
    meaning: "Something outside the claims took pages that they have not touched yet.",
    remedy: "Stop what uses the pages, or cover them in `memory.systemReserved`.",
  },
  HugePagesUnreadable: { meaning: "The pools or their counters could not be read.", remedy: "Check `--sysfs-dir`." },
  GuaranteesNeedCgroupV2: {
    meaning: "The node has cgroup v1, so memory is only capped, and no NUMA node is dedicated.",
    remedy: "Boot the node with cgroup v2, or turn those settings off for it.",
  },
  NumaNodeNotDedicated: {
    meaning:
      "A listed NUMA node has no memory for pods, none would be left for other pods, or pods need its huge pages. It is also a holder's status, whose limits hold.",
    remedy:
      "Correct `memory.dedicatedNumaNodes` for this node, under `overrides`, or reserve more huge pages on the other NUMA nodes.",
  },
  DedicatedNodeInUse: {
    meaning: "Others hold more of a dedicated NUMA node than `systemReserved` keeps back.",
    remedy: "Raise `memory.systemReserved` for that NUMA node.",
  },
  SharedNodesTooSmall: {
    meaning: "Pods request more than the NUMA nodes that are not dedicated have.",
    remedy: "Move pods to other nodes, or dedicate fewer NUMA nodes.",
  },
  LinkSpeedUnknown: {
    meaning: "A NIC reports no speed, as most cloud NICs do, so it is not published.",
    remedy: "Give the NIC a `speed` under `bandwidth.interfaces`.",
  },
  InterfaceNotFound: {
    meaning: "An entry of `bandwidth.interfaces` matches no interface.",
    remedy: "Correct `bandwidth.interfaces` for this node, under `overrides`.",
  },
  SmallSegmentsUncounted: {
    meaning:
      "A NIC has floors, but its eBPF filter cannot be loaded, so a sender of small GSO segments can crowd them out.",
    remedy: "Allow the `cls_bpf` module and the agent's `bpf` system call.",
  },
  BridgePortsUnchecked: {
    meaning:
      "The table `bridge nodealloc` cannot be written, so a pod with `NET_RAW` can use the floor of a neighbour on its bridge.",
    remedy: "Run a kernel with `CONFIG_NF_TABLES_BRIDGE`, or drop `NET_RAW` from pods.",
  },
  InterfaceInBond: {
    meaning: "A listed link is counted in its bond, or shares a wire with a link that is published.",
    remedy: "List the bond in its place, or give each link on the wire its own `speed`.",
  },
  InterfaceFullyReserved: { meaning: "A NIC's `systemReserved` leaves nothing to publish.", remedy: "Reserve less." },
  ShapingUnsupported: {
    meaning: "A trial cap failed, usually for lack of a kernel module.",
    remedy: "Load the kernel modules that the message names. `nodealloc doctor` on the node tries each.",
  },
  EgressFloorsUnavailable: { meaning: "A NIC cannot have floors, so new claims get only a cap.", remedy: CHECK_FLOORS },
  NoDisksNamed: { meaning: "No disk is offered, which is the default.", remedy: "Name one under `disk.devices`." },
  DiskNotFound: {
    meaning: "An entry of `disk.devices` matches no disk, or only a partition or a logical volume.",
    remedy: "Correct `disk.devices` for this node, under `overrides`. `nodealloc doctor` on the node lists its disks.",
  },
  DiskFloorsUnavailable: {
    meaning: "The node lacks cgroup v2, `io.cost` or a kernel of its own, or another program controls the disk.",
    remedy: "Remove the cause that the message names, or take the disk out of `disk.devices`.",
  },
} satisfies Table;

/** Of the NodeAllocation's conditions, and of a claim's `Ready`. */
export const CONDITIONS = {
  AsExpected: { meaning: "The condition is True, and there is nothing to add." },
  Starting: { meaning: "The agent waits for its first reading. From `why`, the pod is on its way up." },
  Stopped: { meaning: "The agent has shut down.", remedy: "Check that the DaemonSet starts another." },
  ObserveMode: {
    meaning: "The agent only reports, and grants nothing.",
    remedy: "To grant devices, upgrade the chart with `--set mode=manage`.",
  },
  AwaitingKubelet: {
    meaning: "Kubelet has not registered the driver.",
    remedy: "Check that `kubeletDir` is kubelet's `--root-dir`, and look for `nodealloc.dev` in kubelet's log.",
  },
  RegistrationRefused: { meaning: "Kubelet refused the driver.", remedy: "Check kubelet's version, and read its log." },
  Cordoned: {
    meaning: "The agent publishes no devices, and takes no new claims.",
    remedy: "Run `nodealloc uncordon` in its pod, or take `cordoned` out of its configuration.",
  },
  ConsumableCapacityDisabled: {
    meaning: "The API server drops consumable capacity, so no devices are published.",
    remedy:
      "Enable the feature gate DRAConsumableCapacity on kube-apiserver, kube-scheduler, kube-controller-manager and kubelet.",
  },
  AdmissionPolicyMissing: {
    meaning: "Below Kubernetes 1.36, no devices are published without the policy that guards kube-scheduler.",
    remedy: "Install the chart's ValidatingAdmissionPolicy `nodealloc-single-device-requests` and its binding.",
  },
  NodeMissing: { meaning: "There is no Node of the agent's name.", remedy: "Check `--node-name`." },
  NriSynchronized: { meaning: "The agent is connected to the runtime, and knows its pods." },
  NriConnecting: { meaning: "The agent has been without the runtime for less than 10 s." },
  NriUnavailable: {
    meaning: "NRI is off or unreachable. Under `required`, no devices are published.",
    remedy:
      'Turn NRI on in the container runtime and restart it (containerd: `disable = false` under `[plugins."io.containerd.nri.v1.nri"]`; CRI-O: `enable_nri = true` under `[crio.nri]`).',
  },
  WriteFailed: {
    meaning: "A record, the gate or the CDI directory cannot be written.",
    remedy: "Make the directory that the message names writable, and free some of its disk.",
  },
  Rebuilding: {
    meaning: "Some claims in use have no valid record.",
    remedy: "Check that the agent reaches the API server, from which it rebuilds them.",
  },
  NewerFormat: { meaning: "A later release wrote some records.", remedy: "Upgrade again, or end those claims' pods." },
  ApiUnreachable: { meaning: "The API server does not answer.", remedy: "Check the node's path to it." },
  Forbidden: {
    meaning: "The API server denies the agent.",
    remedy: "Restore the chart's ClusterRole `nodealloc-agent` and its binding.",
  },
  ApiError: { meaning: "A request to the API server failed otherwise.", remedy: "Remove the cause in the message." },
  DraUnavailable: {
    meaning: "`resource.k8s.io/v1` is not served.",
    remedy: "Use Kubernetes 1.34 or later, with that API left on.",
  },
  CrdMissing: {
    meaning: "The NodeAllocation cannot be written, so only the log says it.",
    remedy: "Run `kubectl apply --server-side -f crds/`.",
  },
  NoStateFiles: {
    meaning: "Kubelet's directory holds none of its state files.",
    remedy: "Set `--kubelet-dir`, the chart's `kubeletDir`, to kubelet's `--root-dir`.",
  },
  Unreadable: {
    meaning: "A file or socket of kubelet cannot be read.",
    remedy: "Check the agent's mounts and rights.",
  },
  Damaged: {
    meaning: "One of kubelet's state files is damaged, and kubelet would not start on it.",
    remedy: "Repair it with `nodealloc checkpoint repair` before kubelet's next start.",
  },
  Unsupported: { meaning: "A state file has a layout that this release does not know.", remedy: "Upgrade nodealloc." },
  SourceUnavailable: { meaning: "A flag cannot be judged without a current view of the cluster and kubelet's file." },
} satisfies Table;

/** Those that appear only in Events. */
export const EVENTS = {
  StartRefused: {
    meaning: "A container was refused, and kubelet retries.",
    remedy: "Remove the cause in the message.",
  },
  UpdateRefused: { meaning: "A container's resize was refused.", remedy: "Undo it, or recreate the pod." },
  NotEnforced: { meaning: "A limit is missing or unconfirmed.", remedy: "Ask `kubectl nodealloc why` for the cause." },
  GuaranteeLost: {
    meaning: "A grant was promised a guarantee, and does not have it. It is also among the claim's `problems`.",
    remedy: "Change what the message names, or recreate the pod so that it is scheduled where the guarantee is kept.",
  },
  EnforcedLate: { meaning: "The pod ran without a limit, or on another's CPUs or NUMA node, until now." },
  DriftRepaired: {
    meaning: "Something changed a limit, and the agent has restored it.",
    remedy: "If it repeats, look for another NRI plugin, a tuning daemon or a CNI that resets links.",
  },
  MemoryLimitLowered: { meaning: "A container's limit was above its share of the grant." },
  MovedOffNumaNode: { meaning: "The pod's pages were moved, to keep room for the memory grants on a NUMA node." },
  NumaNodesPooled: {
    meaning: "A container's requests are on different NUMA nodes, and it may take all of them from one.",
    remedy: "Align the requests with `matchAttribute`.",
  },
  EgressLimitRefused: {
    meaning: "The annotation `nodealloc.dev/egress-limit` cannot be used, and the last good value stays.",
    remedy: "Correct or remove the annotation.",
  },
  ClaimNotAdmitted: { meaning: "The pod's claim was allocated again, and the new allocation cannot be admitted yet." },
  UnpreparedInUse: {
    meaning: "Kubelet unprepared the claim under a running pod. The limits stay until the pod stops.",
    remedy: "Recreate the pod, because kubelet starts none of its containers again.",
  },
  TemplateFailed: {
    meaning: "The controller cannot make the template of a labelled pod, which waits for it.",
    remedy: "Remove the cause in the message, such as a quota on ResourceClaimTemplates. The controller retries.",
  },
  ForeignTemplate: {
    meaning: "Someone else made a template under the name that a labelled pod uses, and the controller replaces it.",
    remedy: "Recreate the pod if it had its claim already, since that may hold anything.",
  },
  LeftOutOfClaim: {
    meaning:
      "No node can grant one of a labelled pod's `resources` as it stands, so the pod starts without that grant.",
    remedy: "Make the change in the message, and recreate the pod.",
  },
  ClaimOrphaned: { meaning: "On the Node: a claim has become `Orphaned`." },
  OrphanReleased: { meaning: "On the Node: an orphaned claim's capacity is free again." },
  StraysRemoved: { meaning: "On the Node: files, mounts or links that belonged to no claim were removed." },
  CheckpointDamaged: { meaning: "On the Node: a record is damaged.", remedy: "If it repeats, check the node's disk." },
  RecordRebuilt: { meaning: "On the Node: a damaged or lost record has been rebuilt." },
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
