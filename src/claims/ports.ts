/** All the I/O of the claims, which the agent supplies and the model simulates. */

import type { ClaimInfo, ClaimUse } from "../model/claim-info.ts";
import type { Cluster } from "../model/cluster.ts";
import type { Capacity, Device } from "../model/device.ts";
import type { RecordEvent } from "../model/event.ts";
import type { ReadKubeletClaims } from "../model/kubelet-claim.ts";
import type { EnforcementMode, Resource } from "../model/resource.ts";
import type { PodTable } from "../pods/pod-table.ts";
import type { Clock } from "../support/clock.ts";
import type { Logger } from "../support/logger.ts";
import type { UnknownClaim } from "./claim-state.ts";

export interface Ports {
  readonly nodeName: string;
  readonly enforcement: EnforcementMode;
  readonly orphanGraceMs: number;
  readonly isCordoned: () => boolean;
  readonly resources: readonly Resource[];
  readonly cluster: Cluster;
  readonly store: ClaimStore;
  readonly setup: ClaimSetup;
  readonly pods: Pick<PodTable, "synchronized" | "stateOf" | "byUid" | "subscribe">;
  readonly readKubeletClaims: ReadKubeletClaims;
  readonly clock: Clock;
  readonly recordEvent: RecordEvent;
  readonly log: Logger;
}

/** The little that is kept of a device, so that a claim on it can still be shown after it has vanished. */
export interface DeviceTrace extends Pick<Device, "name" | "resource" | "attributes"> {
  readonly capacities: Readonly<Record<string, Pick<Capacity, "unit">>>;
}

/** What the store held at the start. */
export interface StoredClaims {
  readonly claims: readonly ClaimInfo[];
  /** False when they must be written again before kubelet is answered from them. */
  readonly durable: boolean;
  /** The claims' devices, as they were when granted. */
  readonly devices: readonly DeviceTrace[];
  /** Files that name a claim and do not say how much it holds. */
  readonly unknown: readonly UnknownClaim[];
}

/** Durable storage. Each call resolves only once the change would survive a power cut. */
export interface ClaimStore {
  save(claim: ClaimInfo): Promise<void>;
  /** Stores that a claim is held, although not how much it holds. */
  saveUnknown(claim: UnknownClaim): Promise<void>;
  /** Succeeds for an unknown UID. */
  remove(uid: string): Promise<void>;
  /** True when a saved claim has been damaged or lost since, and must be saved again. */
  hasLost(uid: string): Promise<boolean>;
}

/** What a prepared claim changes on the node: CDI and grant files, mounts and limits. */
export interface ClaimSetup {
  /** Resolves once a pod that starts now would be enforced as configured. Throws `unavailable` when `signal` aborts. */
  whenReady(signal: AbortSignal): Promise<void>;
  /** Makes them match `claim`, whatever is there now. Runs in each prepare, so cheap when they do. */
  ensure(claim: ClaimInfo): Promise<void>;
  /** Stops new containers from starting on the claim, until the next `ensure`. Running ones keep their limits. */
  withdraw(uid: string): Promise<void>;
  /** Leaves nothing behind. `claim` is absent when there is no record, and whatever bears the UID then goes. */
  remove(uid: string, claim: ClaimInfo | undefined): Promise<void>;
  /** By UID, the pods and devices of each claim's last `ensure`, by any run of the agent, that the node still shows. */
  lastUses(isAsked: (uid: string) => boolean): Promise<ReadonlyMap<string, ClaimUse>>;
  /** Removes whatever bears the UID of no protected claim, and returns what it removed. */
  sweep(): Promise<readonly string[]>;
}
