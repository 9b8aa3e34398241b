import type { ClaimInfo } from "./claim-info.ts";
import type { Reason } from "./reasons.ts";
import type { Container, Sandbox } from "./sandbox.ts";

/** A pod that has a sandbox, with the claims that have been checked to be its own. */
export interface ClaimedPod {
  readonly sandbox: Sandbox;
  /** Only those with charged grants of the enforcer's resource. */
  readonly claims: readonly ClaimInfo[];
  /** The UIDs of those on which another pod has run, and still does. */
  readonly alsoRunOn?: readonly string[];
  /** Its annotations under the driver's prefix. Absent while they are not known. */
  readonly annotations?: Readonly<Record<string, string>>;
  /** Its running containers. */
  readonly containers: readonly Container[];
  readonly node: NodeView;
}

/** What the runtime is asked to set on a container. */
export interface ContainerLimits {
  readonly memoryLimit?: bigint;
  /** `cpuset.mems` and `cpuset.cpus`. */
  readonly memoryNodes?: string;
  readonly cpus?: string;
  /** `cpuset.cpus`, unless a resource sets `cpus`. */
  readonly defaultCpus?: string;
  /** The CFS quota in microseconds, or -1 for none. */
  readonly cpuQuota?: bigint;
  /** Only at creation, and not on containerd 1.7. */
  readonly oomScoreAdj?: bigint;
  /** In bytes, by the kernel's name for the page size, such as `2MB`. */
  readonly hugePageLimits?: Readonly<Record<string, bigint>>;
  /** cgroup v2 files, by name. */
  readonly unified?: Readonly<Record<string, string>>;
}

/** The whole node, as one resource sees it. Each field is worked out when it is read. */
export interface NodeView {
  /** Those with charged grants of the resource, whether a pod runs on them or not. */
  readonly claims: readonly ClaimInfo[];
  /** False while a record is missing. What seems to belong to no claim must then be left alone. */
  readonly complete: boolean;
  /** Every pod that has a sandbox. */
  readonly pods: readonly ClaimedPod[];
}

export interface GrantMount {
  readonly request: string;
  readonly hostPath: string;
  readonly containerPath: string;
}

/** What the kernel says of one claim. */
export interface EnforcementStatus {
  readonly enforced: boolean;
  readonly reason: Reason;
  readonly message: string;
  /** Something of ours had drifted, and has been put right. */
  readonly repaired?: boolean;
}

/**
 * Makes the kernel keep one resource's grants. Every method is idempotent and works from its arguments and the
 * kernel alone, so it works after a restart. Calls that concern one pod or one claim never overlap. None is called
 * under `enforcement: none` but `restoreNode`. Those that run inside a runtime request must take well under a second.
 */
export interface Enforcer {
  /** In each prepare, so cheap when there is nothing to do. Returns what the claim's containers must mount. */
  prepareClaim(claim: ClaimInfo): Promise<readonly GrantMount[]>;
  /** Before the pod's first container. Throws, with the reason, when the grants cannot be made to hold. */
  applyToPod(pod: ClaimedPod): Promise<void>;
  /**
   * For every container on the node, at creation and at each update; `pod.claims` may be empty. Two resources that set
   * one field are an error.
   */
  adjustContainer?(pod: ClaimedPod, container: Container): Promise<ContainerLimits>;
  /**
   * Brings what pods share in line: before `applyToPod`, after claims or pods change, and at each resync. One call runs
   * at a time, possibly beside calls for single pods. A failure is retried.
   */
  reconcileNode?(node: NodeView): Promise<void>;
  /** Undoes what `reconcileNode` has ever set, for a cleanup or under `none`. Returns what it undid. */
  restoreNode?(): Promise<readonly string[]>;
  /**
   * Asks the kernel, after repairing drift in what is ours. One status for each of the pod's claims, by UID. An enforcer
   * that later learns of a change calls `outdated`, and is asked again.
   */
  readBack(pod: ClaimedPod, outdated?: () => void): Promise<ReadonlyMap<string, EnforcementStatus>>;
  /** The pod has stopped; its claims may live on. Its namespaces may be gone already. */
  removeFromPod(pod: ClaimedPod): Promise<void>;
  /** Leaves nothing of the claim. */
  removeClaim(claim: ClaimInfo): Promise<void>;
  /** Removes whatever is ours and belongs to no claim that `held` lists when asked. Returns what it removed. */
  sweep(held: () => ReadonlySet<string>): Promise<readonly string[]>;
}
