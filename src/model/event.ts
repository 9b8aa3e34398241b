import type { ObjectRef } from "./cluster.ts";
import type { Reason } from "./reasons.ts";

/** Becomes a Kubernetes Event. */
export interface Event {
  readonly type: "Normal" | "Warning";
  readonly reason: Reason;
  readonly message: string;
  /** The Event is on this pod, or else on the Node. */
  readonly pod?: ObjectRef;
}

/** Returns at once and never throws. Repeats are merged. */
export type RecordEvent = (event: Event) => void;
