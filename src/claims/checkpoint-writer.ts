/**
 * Keeps the cache, the records and a claim's files in step: a record is durable before the cache shows it or its files
 * exist, and goes only after them. Every function here is called with the claim's lock held.
 */
import { isDeepStrictEqual } from "node:util";
import type { ClaimInfo, PodUse } from "../model/claim-info.ts";
import type { ClaimView, ObjectRef } from "../model/cluster.ts";
import type { Finding } from "../model/device.ts";
import { qualifiedName } from "../support/names.ts";
import { admit } from "./admission.ts";
import { mergePods, sameAllocation } from "./allocation.ts";
import {
  type Entry,
  type HeldEntry,
  isUsable,
  recorded,
  removed,
  stale,
  unpreparing,
  writeFailed,
} from "./claim-state.ts";
import type { NodeState } from "./node-state.ts";

const REALLOCATED: Finding = {
  reason: "AllocationChanged",
  message: "the claim was allocated again, and that is not admitted yet",
};

/** Makes the record match an allocation, admitting it if it is new. */
export async function commit(state: NodeState, view: ClaimView, users: readonly PodUse[]): Promise<HeldEntry> {
  const { cache, ports } = state;
  let entry = cache.getHeld(view.uid);
  if (!entry || !sameAllocation(entry.info, view)) return grant(state, view, users);

  const pods = mergePods(state, view, entry.info.pods, users);
  const info = isDeepStrictEqual(pods, entry.info.pods) ? entry.info : { ...entry.info, pods };
  // A pod that is dropped for not running must not start during the write, so it leaves the cache first.
  const staying = entry.info.pods.filter(({ uid }) => pods.some((pod) => pod.uid === uid));
  if (staying.length < entry.info.pods.length) {
    entry = cache.set({ ...entry, info: { ...entry.info, pods: staying } });
  }
  if (info !== entry.info || entry.dirty) await write(state, info, entry, () => ports.store.save(info));
  return writeFiles(state, cache.set(recorded(entry, info)));
}

async function grant(state: NodeState, view: ClaimView, users: readonly PodUse[]): Promise<HeldEntry> {
  const { cache, ledger, ports } = state;
  const { uid } = view;
  const earlier = cache.getHeld(uid);
  if (earlier?.state === "Prepared") await markStale(state, earlier, REALLOCATED);

  // From here to the charge nothing is awaited, so neither a pod nor another claim comes between.
  const before = cache.get(uid);
  const { info, inUse } = admit(state, view, users);
  ledger.add(info);
  try {
    await write(state, info, before, async () => {
      if (before?.info) await ports.setup.remove(uid, cache.set(unpreparing(before)).info);
      await ports.store.save(info);
    });
  } catch (error) {
    // The write may have landed although it failed.
    if (!earlier) await sync(state, uid).catch(() => {});
    throw error;
  } finally {
    ledger.delete(info);
  }
  const entry = cache.set(recorded(before, info, inUse));
  if (!earlier && (inUse || before?.state === "Unknown")) reportRebuilt(state, info);
  return writeFiles(state, entry);
}

/** Keeps the capacity, and stops new containers from starting. */
export async function markStale(state: NodeState, entry: HeldEntry, why: Finding): Promise<void> {
  if (!isDeepStrictEqual(entry.problem, why)) await writeFiles(state, state.cache.set(stale(entry, why)));
}

/** Makes the record and the files agree with the cache, whatever an earlier failure or someone else left. */
export async function sync(state: NodeState, uid: string): Promise<HeldEntry | undefined> {
  const entry = state.cache.get(uid);
  if (!entry) return undefined;
  if (entry.state === "Unknown") {
    // Its bad file must not just go, since a file is what makes the claim unknown again after a restart.
    if (!entry.dirty) return undefined;
    await state.ports.store.saveUnknown(entry);
    return void state.cache.set({ ...entry, dirty: false });
  }
  if (!entry.info) return remove(state, entry);
  if (!entry.dirty) return writeFiles(state, entry);
  await state.ports.store.save(entry.info);
  return writeFiles(state, state.cache.set({ ...entry, dirty: false }));
}

/** Removes all trace of a claim from the node. */
export async function remove(state: NodeState, entry: Entry): Promise<undefined> {
  const { cache, ports } = state;
  const { uid } = entry.claim;
  if (entry.info) cache.set(unpreparing(entry));
  await write(state, entry.claim, entry, async () => {
    await ports.setup.remove(uid, entry.info);
    await ports.store.remove(uid);
  });
  cache.set(removed(entry));
}

async function writeFiles(state: NodeState, entry: HeldEntry): Promise<HeldEntry> {
  const { setup } = state.ports;
  const { claim, info } = entry;
  await write(state, claim, entry, () => (isUsable(entry) ? setup.ensure(info) : setup.withdraw(claim.uid)));
  return entry;
}

async function write(
  state: NodeState,
  claim: ObjectRef,
  from: Entry | undefined,
  work: () => Promise<void>,
): Promise<void> {
  try {
    await work();
  } catch (error) {
    state.cache.set(writeFailed(from, claim));
    throw error;
  }
}

function reportRebuilt(state: NodeState, info: ClaimInfo): void {
  state.counters.rebuilt++;
  state.ports.log.warn(state.about(info), "rebuilt the record of a claim in use");
  const message = `Claim ${qualifiedName(info)} was in use without a valid record, which has been rebuilt from the API server`;
  state.ports.recordEvent({ type: "Warning", reason: "RecordRebuilt", message });
}
