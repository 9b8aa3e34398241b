/** Reads a claim's allocation: which devices are ours, and which pods and containers use them. */
import { isDeepStrictEqual } from "node:util";
import type { ClaimInfo, Grant, PodUse } from "../model/claim-info.ts";
import { type AllocatedDevice, type ClaimView, type PodView, reserves } from "../model/cluster.ts";
import { DRIVER } from "../support/names.ts";
import type { NodeState } from "./node-state.ts";

/** The part of a claim's allocation that is this driver's. */
export function ourDevices(view: ClaimView): AllocatedDevice[] {
  return view.allocation?.filter((device) => device.driver === DRIVER) ?? [];
}

/** Needs no hardware, so it holds for a device that has vanished. Each new allocation has new share IDs. */
export function sameAllocation(info: ClaimInfo, view: ClaimView): boolean {
  const devices = ourDevices(view);
  return devices.length === info.grants.length && devices.every((device, at) => sameShare(device, info.grants[at]));
}

function sameShare(allocated: AllocatedDevice, grant: Grant | undefined): boolean {
  const keys = ["request", "subrequest", "pool", "device", "shareId", "adminAccess"] as const;
  return (
    grant !== undefined &&
    keys.every((key) => allocated[key] === grant[key]) &&
    (!allocated.consumed || isDeepStrictEqual({ ...allocated.consumed }, { ...grant.amounts }))
  );
}

/** The unfinished pods in the watch's cache that name the claim and that it is reserved for. */
export function watchedUsers(state: NodeState, view: ClaimView): PodView[] {
  return state.ports.cluster.podsNaming(view).filter((pod) => !pod.finished && reserves(view, pod.uid));
}

/** Works out which of the pod's containers has which of our requests. */
export function podUse(pod: PodView, view: ClaimView): PodUse {
  const aliases = pod.claims.filter(({ claimName }) => claimName === view.name).map(({ alias }) => alias);
  const ours = [...new Set(ourDevices(view).map(({ request }) => request))];
  return {
    uid: pod.uid,
    name: pod.name,
    hostNetwork: pod.hostNetwork,
    ...(pod.limits && { limits: { ...pod.limits } }),
    ...(pod.memoryRequest ? { memoryRequest: pod.memoryRequest } : {}),
    ...(pod.cpuRequest ? { cpuRequest: pod.cpuRequest } : {}),
    ...(pod.memoryOverhead ? { memoryOverhead: pod.memoryOverhead } : {}),
    containers: pod.containers.map(({ name, role, claims, cpuRequest, requests, limits }) => ({
      name,
      role,
      requests: ours.filter((ourRequest) =>
        claims.some(({ alias, request }) => aliases.includes(alias) && (request || ourRequest) === ourRequest),
      ),
      limits: { ...limits },
      ...(requests.memory ? { memoryRequest: requests.memory } : {}),
      ...(cpuRequest ? { cpuRequest } : {}),
    })),
  };
}

/**
 * A record's pods after `users` have been seen, in order of arrival. A pod that has left stays while it has a sandbox,
 * and the last one stays for good: garbage collection needs to know whose sandbox to look for.
 */
export function mergePods(
  state: NodeState,
  view: ClaimView,
  known: readonly PodUse[],
  users: readonly PodUse[],
): PodUse[] {
  const merged = new Map([...known, ...users].map((pod) => [pod.uid, pod]));
  const current = new Set(users.map(({ uid }) => uid));
  const stays = ({ uid }: PodUse): boolean =>
    current.size === 0 ||
    current.has(uid) ||
    !state.pods.isGone(uid) ||
    // Reserved, and not yet in the watch.
    (!view.reservedForGroup && reserves(view, uid) && !state.ports.cluster.pod(uid));
  return [...merged.values()].filter(stays);
}
