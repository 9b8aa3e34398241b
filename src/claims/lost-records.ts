/**
 * A claim with no record is a held claim with unknown amounts. It concerns its own pods and devices, and nothing else.
 * This file finds such claims, and says what each of them holds back until its record is rebuilt or it ends.
 */
import type { ClaimInfo, PodUse } from "../model/claim-info.ts";
import { type ClaimView, claimNamesOf, type ObjectName, type PodView, refOf } from "../model/cluster.ts";
import { qualifiedName } from "../support/names.ts";
import { ourDevices } from "./allocation.ts";
import { recordMissing, restored, type UnknownEntry } from "./claim-state.ts";
import type { NodeState } from "./node-state.ts";
import type { StoredClaims } from "./ports.ts";

/** Fills the cache. A claim that the store, kubelet's own file or its files name, and that has no valid record, is Unknown. */
export async function restore({ cache, hardware, ports }: NodeState, stored: StoredClaims): Promise<void> {
  for (const device of stored.devices) hardware.remember(device);
  for (const info of stored.claims) cache.set(restored(info, !stored.durable));
  for (const unknown of stored.unknown) cache.set(recordMissing(undefined, unknown));
  for (const { devices, podUids, ...claim } of (await ports.readKubeletClaims()) ?? []) {
    const entry = cache.get(claim.uid);
    // Without devices, kubelet only means to ask.
    if (entry ? entry.state !== "Unknown" : devices.length === 0) continue;
    const cause = "kubelet lists it as prepared, and it has no record";
    cache.set(recordMissing(entry, { claim, cause, podUids, devices }));
  }
  // The API server can no longer tell which devices a force-deleted pod has, and kubelet may know only earlier ones.
  for (const [uid, use] of await ports.setup.lastUses((each) => !cache.getHeld(each))) {
    const entry = cache.get(uid);
    const claim = entry?.claim ?? { uid, namespace: "", name: "" };
    const cause = "its files are on the node, and it has no record";
    cache.set(recordMissing(entry, { claim, cause, ...use, readFor: use.podUids }));
  }
}

/** A pod's claims may have lost their record without a trace, so the first list of pods shows which must be read. */
export function findUnread(state: NodeState): void {
  const pods = state.ports.cluster.pods().filter((pod) => !pod.finished && !state.pods.isGone(pod.uid));
  state.unread ??= new Set(pods.flatMap((pod) => unrecordedClaims(state, pod)).map(qualifiedName));
}

export function markRead(state: NodeState, name: ObjectName): void {
  if (state.unread?.delete(qualifiedName(name))) state.announce();
}

/** A claim in use is Unknown until it has a record, and a read of it has now shown on which devices. */
export function markUnknown({ cache }: NodeState, view: ClaimView, users: readonly PodUse[]): void {
  const podUids = users.map(({ uid }) => uid);
  const devices = ourDevices(view).map(({ device }) => device);
  const cause = "a pod runs on it, and it has no record";
  cache.set(recordMissing(cache.get(view.uid), { claim: refOf(view), cause, devices, podUids, readFor: podUids }));
}

/** The claims, of any driver, that the pod names and in whose record it is not. */
export function unrecordedClaims({ cache }: NodeState, pod: PodView | undefined): ObjectName[] {
  if (!pod) return [];
  return claimNamesOf(pod).filter(({ name }) => !cache.ofPod(pod.uid).some(({ info }) => info.name === name));
}

export function mayLackRecord(state: NodeState, podUid: string): boolean {
  const { cache, pods, ports, unread } = state;
  const unknown = cache.unknown();
  if (unknown.length === 0 && unread?.size === 0) return false;
  if (pods.isGone(podUid)) return false;
  if (!unread || unknown.some(({ podUids }) => podUids.includes(podUid))) return true;
  const isMissing = (name: ObjectName): boolean =>
    unread.has(qualifiedName(name)) || cache.named(name).some((entry) => entry.state === "Unknown");
  return unrecordedClaims(state, ports.cluster.pod(podUid)).some(isMissing);
}

/**
 * The Unknown claims that may hold something. One with no sandbox and no live pod does not: kubelet lists a claim for
 * minutes after an unprepare whose answer it missed.
 */
export function unknownInUse({ cache, pods, ports }: NodeState): UnknownEntry[] {
  const hasEnded = (podUids: readonly string[]): boolean =>
    podUids.length > 0 && ports.cluster.synced && !podUids.some(pods.isWanted) && !pods.whySandboxMayExist(podUids);
  return cache.unknown().filter(({ podUids }) => !hasEnded(podUids));
}

/** Why it is not known what is free on `device`. */
export function whyFreeIsUnknown(state: NodeState, device: string, asker: ClaimInfo): string | undefined {
  if (!state.unread) return "this node's pods have not been listed since the agent started";
  const [unread] = state.unread;
  if (unread) return `${nameFor(asker, unread)}, which a running pod uses, has not been read since the agent started`;
  // Two claims without a record must not wait for each other, so one gives way only to pods that may be running.
  const rebuilding = state.cache.get(asker.uid)?.state === "Unknown";
  const missing = unknownInUse(state).find(({ claim, devices, podUids, readFor }) => {
    const running = podUids.filter(state.pods.mayRun);
    if (claim.uid === asker.uid || (rebuilding && running.length === 0)) return false;
    return devices.length === 0 || devices.includes(device) || running.some((pod) => !readFor?.includes(pod));
  });
  if (!missing) return undefined;
  const name = missing.claim.name ? nameFor(asker, qualifiedName(missing.claim)) : "a claim";
  return `${name} may hold part of it, and its record is not rebuilt yet (${missing.cause})`;
}

/** A refusal reaches the claim's owner, who is not to learn the names in other namespaces. */
function nameFor({ namespace }: ClaimInfo, qualified: string): string {
  return qualified.startsWith(`${namespace}/`) ? `claim ${qualified}` : "a claim of another namespace";
}
