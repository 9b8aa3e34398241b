import type { ClaimReader } from "../model/claim-reader.ts";
import type { EnforcementMode, Resource } from "../model/resource.ts";
import type { PodTable } from "../pods/pod-table.ts";
import type { Clock } from "../support/clock.ts";
import type { KeyedLock } from "../support/keyed-lock.ts";
import type { Logger } from "../support/logger.ts";
import type { Host } from "./host.ts";
import type { Reporter } from "./reporter.ts";

export interface ResyncTiming {
  /** The wait after a container starts: the pod's next container usually follows at once, and must not queue. */
  readonly settleMs: number;
  /** All pods are read back in one go, so that an enforcer can ask the kernel once for all. */
  readonly periodMs: number;
}

export const DEFAULT_TIMING: ResyncTiming = { settleMs: 250, periodMs: 30_000 };

/** What the parts of this folder share once enforcement has started. */
export interface Context {
  readonly mode: EnforcementMode;
  readonly resources: readonly Resource[];
  readonly claims: ClaimReader;
  readonly pods: PodTable;
  /** Keyed by claim UID, by `pod/` and a pod's UID, and by `usage/`. */
  readonly lock: KeyedLock;
  readonly reporter: Reporter;
  readonly host: Host;
  readonly timing: ResyncTiming;
  readonly clock: Clock;
  readonly log: Logger;
  statusChanged(claimUid: string): void;
}
