import { type ClaimInfo, isUid, type PodUse } from "../model/claim-info.ts";
import { type ClaimView, namesClaim, type ObjectRef, refOf } from "../model/cluster.ts";
import { invalid, messageOf, NodeallocError } from "../support/errors.ts";
import { DRIVER, qualifiedName } from "../support/names.ts";
import { Shortage } from "./admission.ts";
import { ourDevices, podUse, sameAllocation, watchedUsers } from "./allocation.ts";
import { commit, sync } from "./checkpoint-writer.ts";
import { type HeldEntry, isUsable, prepared, refused } from "./claim-state.ts";
import { makeRoom } from "./garbage-collection.ts";
import type { NodeState } from "./node-state.ts";

/** Kubelet's own retry takes a minute, so a short wait for capacity on its way out is the quicker answer. */
export const ROOM_WAIT_MS = 10_000;
/** Free pages and stopped sandboxes announce nothing, so a wait also looks again this often. */
const ROOM_POLL_MS = 1000;

/** Answers kubelet's prepare call for one claim. */
export async function prepare(state: NodeState, claim: ObjectRef, signal: AbortSignal): Promise<ClaimInfo> {
  const { cache, lock, ports } = state;
  const { uid } = claim;
  // Taken in turn, so a newer tombstone is that of an unprepare which began after this call.
  const tombstone = await lock.run([uid], async () => cache.get(uid)?.tombstone);
  const wasUnprepared = (): boolean => ![undefined, tombstone].includes(cache.get(uid)?.tombstone);

  // The claim becomes Prepared before the lock is released, so that it cannot be evicted in between.
  const answerWith = (task: (held?: HeldEntry) => Promise<HeldEntry | undefined>): Promise<ClaimInfo | undefined> =>
    lock.run([uid], async () => {
      if (wasUnprepared()) throw new NodeallocError("unavailable", "kubelet unprepared the claim during this call");
      signal.throwIfAborted();
      const entry = await task(cache.getHeld(uid));
      return entry && cache.set(prepared(entry)).info;
    });

  try {
    if (!isUid(uid)) throw invalid(`${JSON.stringify(uid)} is not a UID`);
    await ports.setup.whenReady(signal);

    // The usual case: the watch has prepared the claim already.
    let info = await answerWith(async (held) => (held && isFinal(state, held, claim) ? sync(state, uid) : undefined));

    // Otherwise read it, and admit it. If the watch records another allocation during the read, read again.
    const waitForRoom = roomWaiter(state, uid, signal);
    while (!info) {
      const before = cache.get(uid);
      const { view, users } = await readClaim(state, claim, signal);
      const isNewer = (held: HeldEntry): boolean =>
        held !== before && !(isUsable(held) && sameAllocation(held.info, view));
      const attempt = (): Promise<ClaimInfo | undefined> =>
        answerWith(async (held) => (held && isNewer(held) ? undefined : commit(state, view, users))).catch((error) =>
          error instanceof Shortage ? waitForRoom(error).then(attempt) : Promise.reject(error),
        );
      info = await attempt();
    }
    ports.log.info(state.about(info), "prepared a claim");
    return info;
  } catch (error) {
    await lock.run([uid], async () => wasUnprepared() || noteRefusal(state, claim, error));
    throw error;
  }
}

/** Only a claim that its pod owns: any other may have been allocated again since it was recorded. */
function isFinal({ ports }: NodeState, entry: HeldEntry, claim: ObjectRef): boolean {
  const [pod, other] = ports.cluster.podsNaming(claim);
  const owned = pod && !other && pod.uid === entry.info.ownerPodUid && entry.info.pods[0]?.uid === pod.uid;
  return owned === true && isUsable(entry) && qualifiedName(entry.info) === qualifiedName(claim);
}

async function readClaim(
  state: NodeState,
  claim: ObjectRef,
  signal: AbortSignal,
): Promise<{ view: ClaimView; users: PodUse[] }> {
  const { cluster } = state.ports;
  const view = await cluster.readClaim(claim, signal);
  if (!view) throw invalid("the claim no longer exists");
  if (view.uid !== claim.uid) {
    throw invalid(`the claim was made again: its UID is now ${view.uid}, not ${claim.uid}`);
  }
  if (!view.allocation) throw invalid("the claim is not allocated");
  if (ourDevices(view).length === 0) throw invalid(`the claim has no device of ${DRIVER}`);

  const watched = watchedUsers(state, view).map((pod) => podUse(pod, view));
  // Kubelet can know of a pod before our watch does.
  const unwatched = view.reservedFor.filter(({ uid }) => !cluster.pod(uid));
  const reads = unwatched.map(async ({ uid, name }): Promise<PodUse[]> => {
    const pod = await cluster.readPod({ namespace: view.namespace, name }, signal);
    if (pod === "elsewhere") return [];
    // Force-deleted, yet kubelet may still start it, and garbage collection must then find its sandbox.
    if (pod?.uid !== uid) return [{ uid, name, hostNetwork: false, containers: [] }];
    return namesClaim(pod, view) && !pod.finished ? [podUse(pod, view)] : [];
  });
  return { view, users: [...watched, ...(await Promise.all(reads)).flat()] };
}

/** The result returns when another try is worthwhile, and throws the shortage when time is up. */
function roomWaiter(state: NodeState, uid: string, signal: AbortSignal): (shortage: Shortage) => Promise<void> {
  const { clock } = state.ports;
  let giveUpAt: number | undefined;
  return async (shortage) => {
    giveUpAt ??= clock.now() + ROOM_WAIT_MS;
    const left = giveUpAt - clock.now();
    if (left <= 0 || signal.aborted) throw shortage;
    const limit = new AbortController();
    const abort = (): void => limit.abort();
    let wake = (): void => {};
    const woken = new Promise<void>((resolve) => {
      wake = resolve;
    });
    const stops = [
      clock.after(left, abort),
      clock.after(Math.min(left, ROOM_POLL_MS), wake),
      // A claim that is still held has freed nothing.
      state.subscribe((other) => other !== uid && !(other && state.cache.getHeld(other)) && wake()),
      () => signal.removeEventListener("abort", abort),
    ];
    signal.addEventListener("abort", abort);
    limit.signal.addEventListener("abort", wake);
    try {
      if (!(await makeRoom(state, shortage.devices, uid, limit.signal))) await woken;
    } finally {
      for (const stop of stops) stop();
    }
    if (signal.aborted) throw shortage;
  };
}

function noteRefusal(state: NodeState, claim: ObjectRef, error: unknown): void {
  const { cache, ports } = state;
  const message = messageOf(error);
  ports.log.warn({ ...state.about(claim), cause: message }, "refused to prepare a claim");
  // Kept only for the pods of this node, which bounds it.
  const pods = ports.cluster.podsNaming(claim).map(refOf);
  const reason = error instanceof Shortage ? "InsufficientCapacity" : "PrepareFailed";
  if (pods.length > 0) cache.set(refused(cache.get(claim.uid), refOf(claim), { reason, message }, pods));
}
