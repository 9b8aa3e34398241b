import type { Cluster } from "../model/cluster.ts";
import type { EnforcementMode } from "../model/resource.ts";
import type { PodState } from "./pod.ts";
import type { PodTable } from "./pod-table.ts";

/** Decides whether a pod runs, for every decision to grant, keep or free a claim. Pods are given by UID. */
export class Liveness {
  constructor(
    private readonly table: Pick<PodTable, "stateOf" | "synchronized">,
    private readonly cluster: Pick<Cluster, "pod">,
    private readonly mode: EnforcementMode,
  ) {}

  /** Only `required` can wait for NRI. The other modes may never have it, so there the pod's status stands in. */
  stateOf(uid: string): PodState {
    const state = this.table.stateOf(uid);
    if (state !== "unknown" || this.mode === "required") return state;
    return this.runsByStatus(uid) ? "running" : "gone";
  }

  readonly isGone = (uid: string): boolean => this.stateOf(uid) === "gone";
  readonly isUnknown = (uid: string): boolean => this.stateOf(uid) === "unknown";
  /** It is too late to keep it from starting. */
  readonly runs = (uid: string): boolean => ["starting", "running"].includes(this.stateOf(uid));
  readonly mayRun = (uid: string): boolean => this.runs(uid) || this.isUnknown(uid);
  /** Whether it may have limits that must stay. Without enforcement there are none. */
  readonly needsLimits = (uid: string): boolean => this.mode !== "none" && !this.isGone(uid);

  /** What the watch says, which may lag. */
  readonly isUnfinished = (uid: string): boolean => this.cluster.pod(uid)?.finished === false;
  readonly isWanted = (uid: string): boolean => this.isUnfinished(uid) && !this.cluster.pod(uid)?.terminating;
  readonly runsByStatus = (uid: string): boolean => this.isWanted(uid) && this.cluster.pod(uid)?.started === true;

  /** What kubelet has not given back is freed only on the runtime's word. Under `none` the runtime is not asked. */
  whySandboxMayExist(uids: readonly string[]): string | undefined {
    if (this.mode === "none" || uids.every((uid) => this.table.stateOf(uid) === "gone")) return undefined;
    return this.table.synchronized
      ? "the runtime still has a sandbox of its pod"
      : "the runtime cannot be asked for its sandboxes";
  }
}
