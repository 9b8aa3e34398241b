import { isDeepStrictEqual } from "node:util";
import type { PodUse } from "../model/claim-info.ts";
import type { ClaimView, ObjectName, PodView } from "../model/cluster.ts";
import type { Finding } from "../model/device.ts";
import { messageOf } from "../support/errors.ts";
import { Shortage } from "./admission.ts";
import { mergePods, ourDevices, podUse, sameAllocation, watchedUsers } from "./allocation.ts";
import { commit, markStale, remove } from "./checkpoint-writer.ts";
import { type Entry, isUsable, podUidsOf } from "./claim-state.ts";
import { evict, isEvictable, makeRoom } from "./garbage-collection.ts";
import { markRead, markUnknown } from "./lost-records.ts";
import type { NodeState } from "./node-state.ts";

/** `wait`: the step depends on whether a pod already runs on the claim, and the runtime cannot be asked now. */
type Step =
  Commit | { readonly kind: "wait" } | { readonly kind: "markStale"; readonly uid: string; readonly why: Finding };

interface Commit {
  /** `prePrepare` is only a head start on kubelet's call, which does the same work if this fails. */
  readonly kind: "commit" | "prePrepare";
  readonly view: ClaimView;
  readonly users: readonly PodUse[];
}

const DELETED: Finding = {
  reason: "ClaimDeleted",
  message: "the claim is gone, and kubelet has not unprepared it yet",
};
const DEALLOCATED: Finding = {
  reason: "AllocationChanged",
  message: "the claim has lost this allocation, and kubelet has not unprepared it yet",
};

/**
 * Follows the watch: prepares claims before kubelet asks, keeps records in step with claims that kubelet will not call
 * about, and rebuilds lost ones. It never frees what kubelet may have been given. Takes at most one step, and returns
 * whether another may be needed.
 */
export async function reconcile(state: NodeState, name: ObjectName, signal: AbortSignal): Promise<boolean> {
  const { cache, ports } = state;
  for (const entry of cache.named(name)) {
    if (isUnwanted(state, entry) && (await evict(state, entry.claim.uid))) return true;
  }
  let view = ports.cluster.claim(name);
  if (!ports.cluster.synced || (view === undefined && ports.cluster.podsNaming(name).length > 0)) return false;

  const before = cache.named(name);
  const hasChanged = (): boolean => {
    const now = cache.named(name);
    return now.length !== before.length || now.some((entry, at) => entry !== before[at]);
  };
  let step = view === undefined ? undefined : nextStep(state, name, view);
  if (step && needsLiveRead(step)) {
    view = (await ports.cluster.readClaim(name, signal)) ?? null;
    if (hasChanged()) return true;
    step = nextStep(state, name, view);
  }
  if (!step) markRead(state, name);
  if (!step || step.kind === "wait") return false;
  if (step.kind !== "markStale") return takeCommit(state, step, hasChanged, signal);
  const { uid, why } = step;
  await state.lock.run([uid], async () => {
    const held = cache.getHeld(uid);
    if (held && !hasChanged()) await (isEvictable(state, held) ? remove(state, held) : markStale(state, held, why));
  });
  return true;
}

/** The next thing to do so that the records under `name` agree with `view`, the claim that bears the name now. */
function nextStep(state: NodeState, name: ObjectName, view: ClaimView | null): Step | undefined {
  for (const entry of state.cache.named(name)) {
    if (!entry.info || !(entry.state === "Prepared" || isEvictable(state, entry))) continue;
    const { uid } = entry.info;
    if (view?.uid !== uid) return { kind: "markStale", uid, why: DELETED };
    if (!sameAllocation(entry.info, view)) return { kind: "markStale", uid, why: DEALLOCATED };
  }
  if (!view || ourDevices(view).length === 0) return undefined;

  const entry = state.cache.get(view.uid);
  const pods = watchedUsers(state, view).filter((pod) => deservesRecord(state, entry, pod));
  if (pods.length === 0) return undefined;
  const users = pods.map((pod) => podUse(pod, view));
  if (entry?.info) {
    const isCurrent = isUsable(entry) && sameAllocation(entry.info, view);
    const hasPods = isCurrent && isDeepStrictEqual(mergePods(state, view, entry.info.pods, users), entry.info.pods);
    return hasPods ? undefined : { kind: "commit", view, users };
  }
  if (pods.some((pod) => state.pods.isUnknown(pod.uid))) return { kind: "wait" };
  const isNew = entry?.state !== "Unknown" && pods.every((pod) => state.pods.isGone(pod.uid));
  return { kind: isNew ? "prePrepare" : "commit", view, users };
}

/** A pod on its way out has probably been unprepared already, so it takes more than the watch to bring it back. */
function deservesRecord({ pods }: NodeState, entry: Entry | undefined, { uid, terminating }: PodView): boolean {
  if (entry?.info) return true;
  const tombstone = entry?.tombstone;
  // Only an operator can take a claim from a pod that runs.
  if (tombstone?.podUids.has(uid)) return Number.isFinite(tombstone.expiresAt) && pods.needsLimits(uid);
  return !terminating || !pods.isGone(uid);
}

/**
 * Whether the step may rest on a view that lags, and so needs a live read. The allocation of a claim that its pod owns
 * is final once the pod is bound.
 */
function needsLiveRead(step: Step): boolean {
  if (step.kind !== "prePrepare") return step.kind !== "wait";
  return step.users.some(({ uid }) => uid !== step.view.ownerPodUid);
}

async function takeCommit(state: NodeState, step: Commit, isOld: () => boolean, signal: AbortSignal): Promise<boolean> {
  const { cache, lock, ports } = state;
  const { kind, view, users } = step;
  try {
    await lock.run([view.uid], async () => {
      if (isOld()) return;
      if (kind === "commit" && !cache.getHeld(view.uid)) markUnknown(state, view, users);
      markRead(state, view);
      await commit(state, view, users);
      ports.log.debug(state.about(view), kind === "commit" ? "updated a claim's record" : "pre-prepared a claim");
    });
    return true;
  } catch (error) {
    if (kind === "prePrepare") {
      ports.log.debug({ ...state.about(view), cause: messageOf(error) }, "cannot pre-prepare a claim");
      return false;
    }
    if (error instanceof Shortage && (await makeRoom(state, error.devices, view.uid, signal))) return true;
    await lock.run([view.uid], () => reportNotAdmitted(state, step, error));
    throw error;
  }
}

/** A reserved claim goes with its pods. */
function isUnwanted({ pods }: NodeState, entry: Entry): boolean {
  const wants = (uid: string): boolean => pods.isUnfinished(uid) && !entry.tombstone?.podUids.has(uid);
  return entry.state === "Reserved" && !podUidsOf(entry).some(wants);
}

/** Kubelet is not asking, so it will show the pod's owner no error; we must. */
async function reportNotAdmitted(state: NodeState, { view, users }: Commit, error: unknown): Promise<void> {
  const held = state.cache.getHeld(view.uid);
  if (!held || sameAllocation(held.info, view)) return;
  const message = `claim ${view.name} was allocated again and cannot be admitted yet: ${messageOf(error)}`;
  await markStale(state, held, { reason: "AllocationChanged", message });
  for (const user of users) {
    const pod = { uid: user.uid, namespace: view.namespace, name: user.name };
    state.ports.recordEvent({ type: "Warning", reason: "ClaimNotAdmitted", message, pod });
  }
}
