import { type ClaimInfo, isUid } from "../model/claim-info.ts";
import { type ObjectRef, refOf } from "../model/cluster.ts";
import { invalid } from "../support/errors.ts";
import { qualifiedName } from "../support/names.ts";
import { remove, sync } from "./checkpoint-writer.ts";
import { type Entry, keptForPod, podUidsOf, unprepared } from "./claim-state.ts";
import type { NodeState } from "./node-state.ts";

/** Longer than kubelet takes to report a pod's end. Under `none`, a pod that still runs after it gets its claim back. */
const TOMBSTONE_MS = 60_000;

/** Answers kubelet's unprepare call from local state alone. Succeeds for a claim that is unknown or already gone. */
export async function unprepare(state: NodeState, claim: ObjectRef): Promise<void> {
  if (!isUid(claim.uid)) return;
  const { cache, lock, pods, ports } = state;
  await lock.run([claim.uid], async () => {
    const about = state.about(claim);
    const entry = addTombstone(state, claim, ports.clock.now() + TOMBSTONE_MS);
    const users = podUidsOf(entry).filter(pods.needsLimits);
    if (users.length === 0) {
      await remove(state, entry);
      ports.log.info(about, "unprepared a claim");
      return;
    }

    // Some kubelets unprepare a shared claim under a pod that still runs. The pod keeps its limits and its capacity.
    if (cache.set(keptForPod(entry)).state === "Unknown") await sync(state, claim.uid);
    ports.log.warn(about, "kubelet unprepared a claim that a pod may still run on; keeping it until the pod stops");
    for (const uid of users) reportUnpreparedInUse(state, claim, uid);
  });
}

function reportUnpreparedInUse({ pods, ports }: NodeState, claim: ObjectRef, podUid: string): void {
  const { synchronized } = ports.pods;
  // While NRI is away every ordinary end of a pod comes this way, and deserves no Event.
  const pod = synchronized
    ? ports.pods.byUid(podUid)?.sandbox.pod
    : pods.runsByStatus(podUid) && ports.cluster.pod(podUid);
  if (!pod) return;
  const runs = synchronized ? "still runs" : "may still run (the runtime cannot be asked)";
  const message = `Kubelet unprepared claim ${claim.name} while this pod ${runs}; its limits stay until it stops`;
  ports.recordEvent({ type: "Warning", reason: "UnpreparedInUse", message, pod: refOf(pod) });
}

export interface Released {
  readonly label: string;
  /** Absent for a claim that had no valid record. */
  readonly info?: ClaimInfo;
}

/** An operator's release of one claim, by UID or `namespace/name`. */
export async function releaseByHand(state: NodeState, which: string, force: boolean): Promise<Released> {
  const { claim, info } = findClaim(state, which);
  const label = claim.name ? `${qualifiedName(claim)} (${claim.uid})` : claim.uid;
  await state.lock.run([claim.uid], async () => {
    const why = force ? undefined : whyKept(state, podUidsOf(state.cache.get(claim.uid)));
    if (why) throw invalid(`claim ${label} is kept: ${why}; --force releases it anyway`);
    const about = state.about(claim);
    await remove(state, addTombstone(state, claim, Number.POSITIVE_INFINITY));
    state.ports.log.info(about, "unprepared a claim");
  });
  state.ports.recordEvent({
    type: "Warning",
    reason: "ReleasedByHand",
    message: `Claim ${label} was released by hand`,
  });
  return { label, info };
}

/** It names every pod for which the watch might bring the claim back. */
function addTombstone({ cache, ports }: NodeState, claim: ObjectRef, expiresAt: number): Entry {
  const entry = cache.get(claim.uid);
  const watched = ports.cluster.podsNaming(claim).map((pod) => pod.uid);
  const podUids = new Set([...podUidsOf(entry), ...watched, ...(entry?.tombstone?.podUids ?? [])]);
  return cache.set(unprepared(entry, refOf(claim), { podUids, expiresAt }));
}

function findClaim({ cache }: NodeState, which: string): Entry {
  const matches = [...cache.held(), ...cache.unknown()].filter(
    ({ claim }) => claim.uid === which || (claim.name !== "" && qualifiedName(claim) === which),
  );
  const [entry, other] = matches;
  if (entry && !other) return entry;
  throw invalid(
    entry
      ? `${which} names several claims; give one of ${matches.map(({ claim }) => claim.uid).join(", ")}`
      : `this node holds no claim ${JSON.stringify(which)}; give a UID or NAMESPACE/NAME`,
  );
}

function whyKept(state: NodeState, podUids: readonly string[]): string | undefined {
  const { cluster } = state.ports;
  const user = podUids.map((uid) => cluster.pod(uid)).find((pod) => pod?.finished === false);
  if (user) return `pod ${qualifiedName(user)} still uses it`;
  return state.pods.whySandboxMayExist(podUids) ?? (cluster.synced ? undefined : "this node's pods cannot be listed");
}
