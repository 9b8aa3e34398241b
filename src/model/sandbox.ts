import type { ObjectRef } from "./cluster.ts";

/** A pod's sandbox as the runtime describes it. */
export interface Sandbox {
  readonly id: string;
  readonly pod: ObjectRef;
  /** The host's path of its network namespace; absent for `hostNetwork`, and where the runtime has lost it. */
  readonly networkNamespace?: string;
  /** The pod's cgroup in the runtime's spelling: a cgroupfs path or a systemd slice. */
  readonly cgroupParent: string;
  readonly pid?: number;
}

export interface Container {
  readonly id: string;
  readonly name: string;
  /** In the runtime's spelling: a cgroupfs path or `slice:prefix:name`. */
  readonly cgroupsPath: string;
  readonly pid?: number;
  /** The limit that kubelet asks for, in bytes; absent for none, or if the agent was not there to hear it. */
  readonly memoryLimit?: bigint;
  /** The CFS quota that kubelet asks for, in microseconds; absent for none. */
  readonly cpuQuota?: bigint;
  /** What kubelet asks for, where the runtime says. */
  readonly oomScoreAdj?: bigint;
}

/** A sandbox that has not stopped, with its running containers. */
export interface LiveSandbox {
  readonly sandbox: Sandbox;
  readonly containers: readonly Container[];
}
