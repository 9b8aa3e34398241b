// Four ways in which kubelet's accounting can be wrong. Each is normal for a moment, so it is only a suspicion at first.
import type { ObjectRef } from "../model/cluster.ts";
import { qualifiedName } from "../support/names.ts";
import { SetIndex } from "../support/set-index.ts";
import { listSome } from "../support/short-list.ts";
import { knowsKubeletClaims, type StatusInputs } from "./inputs.ts";
import { deviceKey, type NodeClaim } from "./node-claims.ts";
import type { ClaimStatus } from "./schema.ts";
import { sortedBy } from "./stable-form.ts";

/** By reason: the condition that a flag turns False, and what that condition says either way. */
export const FLAGS = {
  HeldAfterPodsGone: {
    condition: "ClaimsReleased",
    clear: "Kubelet holds no claim whose pods are gone.",
    raised: "Kubelet still holds claims whose pods are gone",
  },
  ForgottenByKubelet: {
    condition: "ClaimsTracked",
    clear: "Kubelet's state file lists the claims of every running pod.",
    raised: "Kubelet's state file lacks claims of running pods",
  },
  StuckPreparing: {
    condition: "ClaimsProgressing",
    clear: "No claim is stuck preparing.",
    raised: "Claims are stuck preparing",
  },
  DeviceHeldTwice: {
    condition: "DevicesExclusive",
    clear: "No exclusive device is held twice.",
    raised: "Claims hold an exclusive device that another claim holds too",
  },
} as const;

export type FlagReason = keyof typeof FLAGS;

export const FLAG_REASONS = Object.keys(FLAGS) as FlagReason[];

export interface Flag {
  readonly reason: FlagReason;
  readonly claim: ObjectRef;
  readonly message: string;
  /** A pod that suffers from it and still exists. */
  readonly pod?: ObjectRef | undefined;
  /** For `DeviceHeldTwice`, the keys of the devices. */
  readonly devices?: readonly string[];
}

function flagKey(reason: string, claimUid: string): string {
  return `${reason}/${claimUid}`;
}

/** A stale or unreadable source would make false alarms. */
export function canJudge({ cluster, clusterHealth, kubelet }: StatusInputs): boolean {
  return cluster.synced && clusterHealth.ok && knowsKubeletClaims(kubelet);
}

export function findSuspicions(claims: readonly NodeClaim[], inputs: StatusInputs): Flag[] {
  if (!canJudge(inputs)) return [];
  const own = claims.flatMap((claim) => [judgeEntry(claim, inputs) ?? [], findForgotten(claim) ?? []].flat());
  return [...own, ...findHeldTwice(claims, inputs)];
}

function judgeEntry(claim: NodeClaim, { cluster }: StatusInputs): Flag | undefined {
  if (!claim.entry) return undefined;
  const pods = [...claim.entry.podUids].sort().map((uid) => cluster.pod(uid));
  const pod = pods.find((candidate) => candidate && !candidate.finished);
  if (!pod) {
    const message =
      `Kubelet still holds claim ${qualifiedName(claim)}, though its pods are gone. It retries unprepare every ` +
      `minute: check that ${listSome(claim.entry.drivers)} is running on this node, and read its log.`;
    return { reason: "HeldAfterPodsGone", claim, message };
  }
  // A pod that is on its way out no longer waits for a prepare.
  const waiting = pods.find((candidate) => candidate && !candidate.finished && !candidate.terminating);
  if (claim.awaited.length === 0 || !waiting) return undefined;
  const message =
    `Kubelet began to prepare claim ${qualifiedName(claim)} and has no devices from ${listSome(claim.awaited)}. ` +
    `See the events of pod ${qualifiedName(waiting)} and the driver's log.`;
  return { reason: "StuckPreparing", claim, message, pod: waiting };
}

function findForgotten(claim: NodeClaim): Flag | undefined {
  const forgotten = claim.users.filter(
    (pod) => pod.started && !pod.terminating && !claim.entry?.podUids.includes(pod.uid),
  );
  if (forgotten.length === 0) return undefined;
  const message =
    `Kubelet's state file does not list claim ${qualifiedName(claim)} for running pod ` +
    `${listSome(forgotten.map((pod) => pod.name))}. Without the entry, kubelet can neither restart its containers nor ` +
    "unprepare the claim. Recreate the pod, or stop kubelet and run `nodealloc checkpoint repair`.";
  return { reason: "ForgottenByKubelet", claim, message, pod: sortedBy(forgotten, (pod) => [pod.name])[0] };
}

function findHeldTwice(claims: readonly NodeClaim[], { published }: StatusInputs): Flag[] {
  const exclusive = new Set(published.filter((device) => !device.shared).map(deviceKey));
  const holders = new SetIndex<NodeClaim>();
  // A claim that waits for the device does not hold it.
  for (const claim of claims.filter(({ state }) => ["Prepared", "Enforced", "Stale", "Orphaned"].includes(state))) {
    for (const share of claim.shares.filter(({ adminAccess }) => !adminAccess)) {
      const key = deviceKey(share);
      if (share.takes === "whole") exclusive.add(key);
      holders.add(key, claim);
    }
  }
  const contested = new SetIndex<string, NodeClaim>();
  for (const key of holders.keys().filter((key) => holders.get(key).size > 1 && exclusive.has(key))) {
    for (const claim of holders.get(key)) contested.add(claim, key);
  }
  return contested.keys().map((claim) => {
    const devices = [...contested.get(claim)];
    const rivals = devices.flatMap((key) => [...holders.get(key)]).filter((rival) => rival !== claim);
    const message =
      `Claim ${qualifiedName(claim)} holds exclusive device ${listSome(devices)}, and so does ` +
      `${listSome(rivals.map(qualifiedName))}. End the pods of one, and check that the driver unprepares it.`;
    const pod = sortedBy(claim.users, (user) => [user.name])[0];
    return { reason: "DeviceHeldTwice", claim, message, pod, devices };
  });
}

export interface TimedFlags {
  /** The suspicions that have lasted for the grace period. */
  readonly raised: readonly Flag[];
  /** Those of `raised` that no earlier call, and no earlier agent, has raised. */
  readonly fresh: readonly Flag[];
  /** When the next suspicion will have lasted long enough. */
  readonly nextDue?: number;
}

/** Turns a suspicion into a flag once it has lasted. Times are milliseconds on any clock that never jumps. */
export class FlagTimer {
  #suspects = new Map<string, { since: number; raised: boolean }>();
  #inherited = { keys: new Set<string>(), until: 0 };

  constructor(private readonly graceMs: number) {}

  /** Takes over the flags of an earlier agent, so that a restart does not clear them for a grace period. */
  inherit(claims: readonly ClaimStatus[], now: number): void {
    const keys = claims.flatMap(({ uid, problems = [] }) => problems.map(({ reason }) => flagKey(reason, uid)));
    this.#inherited = { keys: new Set(keys), until: now + this.graceMs };
  }

  update(suspicions: readonly Flag[], now: number): TimedFlags {
    const earlier = this.#suspects;
    this.#suspects = new Map();
    const raised: Flag[] = [];
    const fresh: Flag[] = [];
    let nextDue = Number.POSITIVE_INFINITY;
    for (const flag of suspicions) {
      const key = flagKey(flag.reason, flag.claim.uid);
      const suspect = earlier.get(key) ?? { since: now, raised: false };
      this.#suspects.set(key, suspect);
      if (now < this.#inherited.until && this.#inherited.keys.delete(key)) suspect.raised = true;
      if (!suspect.raised && now - suspect.since >= this.graceMs) {
        suspect.raised = true;
        fresh.push(flag);
      }
      if (suspect.raised) raised.push(flag);
      else nextDue = Math.min(nextDue, suspect.since + this.graceMs);
    }
    return { raised, fresh, ...(Number.isFinite(nextDue) && { nextDue }) };
  }
}
