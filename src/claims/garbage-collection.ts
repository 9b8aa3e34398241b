/** Frees what kubelet will never unprepare: reserved claims that it never asked for, and orphans. */

import { isDeepStrictEqual } from "node:util";
import { namesClaim, type PodView } from "../model/cluster.ts";
import { messageOf } from "../support/errors.ts";
import { qualifiedName } from "../support/names.ts";
import { remove } from "./checkpoint-writer.ts";
import { type Entry, notOrphaned, orphaned, podUidsOf } from "./claim-state.ts";
import { unrecordedClaims } from "./lost-records.ts";
import type { NodeState } from "./node-state.ts";

/** `unsure` says why the claim cannot be called an orphan, although nothing shows it in use. */
type Result = "inUse" | "orphan" | { readonly unsure: string };

export function isEvictable(state: NodeState, entry: Entry): boolean {
  return entry.state === "Reserved" && podUidsOf(entry).every(state.pods.isGone);
}

/** Removes a reserved claim on which no pod runs. Returns whether it did. */
export function evict(state: NodeState, uid: string): Promise<boolean> {
  return state.lock.run([uid], async () => {
    const entry = state.cache.get(uid);
    if (!entry || !isEvictable(state, entry)) return false;
    await remove(state, entry);
    return true;
  });
}

/** Frees something on one of `devices` for the claim `forUid`, without the grace period. Returns whether it did. */
export async function makeRoom(
  state: NodeState,
  devices: readonly string[],
  forUid: string,
  signal: AbortSignal,
): Promise<boolean> {
  const holders = [...new Set(devices.flatMap((device) => state.allocations(forUid).claimsOn(device)))]
    .flatMap(({ uid }) => state.cache.getHeld(uid) ?? [])
    .reverse();
  const suspects = [...holders.filter((entry) => seemsUnused(state, entry)), ...state.cache.unknown()];
  if (await collect(state, suspects, 0, signal)) return true;
  for (const entry of holders) {
    if (isEvictable(state, entry) && (await evict(state, entry.claim.uid))) {
      state.counters.evicted++;
      return true;
    }
  }
  return false;
}

/** Shows new orphans, and releases those whose grace period is over. */
export async function collectOrphans(state: NodeState, signal: AbortSignal): Promise<void> {
  const { clock, orphanGraceMs } = state.ports;
  const due = state.cache.held().filter((entry) => {
    if (!seemsUnused(state, entry)) return entry.state === "Orphaned" || entry.suspicion !== undefined;
    return entry.state !== "Orphaned" || clock.now() - entry.since >= orphanGraceMs;
  });
  await collect(state, [...state.cache.unknown(), ...due], orphanGraceMs, signal);
}

/** The watch's opinion, which only decides whether the live check is worth making. */
function seemsUnused({ pods }: NodeState, entry: Entry): boolean {
  return !podUidsOf(entry).some(pods.isUnfinished);
}

/** Returns whether it released any of `entries`. One that changes during the check is left alone. */
async function collect(state: NodeState, entries: Entry[], graceMs: number, signal: AbortSignal): Promise<boolean> {
  const check = orphanCheck(state, signal);
  const outcomes = entries.map(async (entry) => {
    const { uid } = entry.claim;
    const result = seemsUnused(state, entry) ? await check(entry) : "inUse";
    return state.lock.run([uid], async () => state.cache.get(uid) === entry && apply(state, entry, result, graceMs));
  });
  const logFailure = (err: unknown): void => state.ports.log.error({ err }, "cannot release an orphan");
  return (await Promise.all(outcomes.map((outcome) => outcome.catch(logFailure)))).includes(true);
}

/**
 * A claim is an orphan when kubelet's readable state file does not list it, the runtime has no sandbox of its pods,
 * and a live read shows no unfinished pod of this node using it. The result reads each source once.
 */
function orphanCheck(state: NodeState, signal: AbortSignal): (entry: Entry) => Promise<Result> {
  const { cluster, readKubeletClaims } = state.ports;
  let kubeletRead: Promise<ReadonlySet<string> | undefined> | undefined;
  let podsRead: Promise<readonly PodView[]> | undefined;

  async function hasUnfinishedPod(entry: Entry): Promise<boolean> {
    podsRead ??= cluster.listPods(signal);
    const pods = (await podsRead).filter((pod) => !pod.finished);
    if (pods.some((pod) => podUidsOf(entry).includes(pod.uid))) return true;
    // A pod names a claim, not its UID, and the name may now be another claim's.
    const isNamed = pods.some((pod) => namesClaim(pod, entry.claim));
    const candidates = entry.claim.name === "" ? pods.flatMap((pod) => unrecordedClaims(state, pod)) : [];
    for (const name of isNamed ? [entry.claim] : candidates) {
      if ((await cluster.readClaim(name, signal))?.uid === entry.claim.uid) return true;
    }
    return false;
  }

  return async (entry) => {
    kubeletRead ??= readKubeletClaims().then((claims) => claims && new Set(claims.map(({ uid }) => uid)));
    const listed = await kubeletRead;
    if (listed?.has(entry.claim.uid)) return "inUse";
    const unsure = listed
      ? state.pods.whySandboxMayExist(podUidsOf(entry))
      : "kubelet's DRA state file is missing or unreadable";
    if (unsure) return { unsure };
    return hasUnfinishedPod(entry).then(
      (inUse) => (inUse ? "inUse" : "orphan"),
      (error) => ({ unsure: `the API server cannot be read: ${messageOf(error)}` }),
    );
  };
}

async function apply(state: NodeState, entry: Entry, result: Result, graceMs: number): Promise<boolean> {
  const { cache, ports } = state;
  const { uid } = entry.claim;
  if (result !== "orphan") {
    const message = result !== "inUse" && `no pod seems to use it, but it is kept: ${result.unsure}`;
    const suspicion = message ? { reason: "SuspectedOrphan" as const, message } : undefined;
    if (entry.info && (entry.state === "Orphaned" || !isDeepStrictEqual(entry.suspicion, suspicion))) {
      cache.set(notOrphaned(entry, suspicion));
    }
    return false;
  }
  // An unknown claim blocks grants, and kubelet never had a reserved one, so neither gets a grace period.
  if (!entry.info || entry.state === "Reserved") {
    await remove(state, entry);
    ports.log.info({ claimUid: uid, state: entry.state }, "dropped a claim that nothing uses");
    return true;
  }
  const since = entry.state === "Orphaned" ? entry.since : ports.clock.now();
  const forgotten = `Claim ${qualifiedName(entry.claim)} has no pod on this node and kubelet has forgotten it`;
  if (ports.clock.now() - since < graceMs) {
    const message = `${forgotten}; it is released after ${graceMs / 1000} s, or when its capacity is needed`;
    cache.set(orphaned(entry, since, { reason: "Orphaned", message }));
    ports.recordEvent({ type: "Warning", reason: "ClaimOrphaned", message });
    return false;
  }
  const about = state.about(entry.claim);
  await remove(state, entry);
  state.counters.orphansReleased++;
  ports.log.warn(about, "released an orphaned claim");
  ports.recordEvent({ type: "Warning", reason: "OrphanReleased", message: `${forgotten}; it has been released` });
  return true;
}
