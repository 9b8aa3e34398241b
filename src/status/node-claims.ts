// Joins what the API server, kubelet and our own cache each know of a claim.

import type { HeldClaim, TroubledClaim } from "../model/claim-reader.ts";
import { type ClaimView, type ObjectRef, type PodView, reserves } from "../model/cluster.ts";
import type { GrantGuarantee } from "../model/enforcer.ts";
import type { DraClaim } from "../state-files/reading.ts";
import { DRIVER } from "../support/names.ts";
import { knowsKubeletClaims, type PublishedDevice, type StatusInputs } from "./inputs.ts";
import type { ClaimStatus } from "./schema.ts";
import { sortedBy } from "./stable-form.ts";

export type DeviceId = Pick<PublishedDevice, "driver" | "pool" | "name">;

export function deviceKey({ driver, pool, name }: DeviceId): string {
  return `${driver}/${pool}/${name}`;
}

export interface AllocatedShare extends DeviceId {
  readonly request?: string | undefined;
  readonly shareId?: string | undefined;
  readonly adminAccess: boolean;
  /** `unknown` when only kubelet's file names the device: it records no amounts. */
  readonly takes: Readonly<Record<string, bigint>> | "whole" | "unknown";
  readonly guarantee?: GrantGuarantee | undefined;
}

interface Evidence extends ObjectRef {
  /** Kubelet's entry. */
  entry?: DraClaim;
  /** The allocated claim, as the API server has it or last had it. */
  view?: ClaimView | undefined;
  held?: HeldClaim;
  troubled?: TroubledClaim;
  /** The unfinished pods of this node that the API server has it reserved for. */
  readonly users: PodView[];
}

export interface NodeClaim extends Readonly<Evidence> {
  readonly state: ClaimStatus["state"];
  readonly pods: ClaimStatus["pods"];
  readonly shares: readonly AllocatedShare[];
  /** The drivers that kubelet has called, or is about to, with no answer on record. */
  readonly awaited: readonly string[];
}

/** Every claim that any source places on this node, in order of namespace, name and UID. */
export function claimsOnNode(inputs: StatusInputs): NodeClaim[] {
  const claims = gatherEvidence(inputs).map((evidence): NodeClaim => {
    const awaited = awaitedDrivers(evidence, inputs);
    const state = stateOf(evidence, awaited, inputs);
    return Object.assign(evidence, {
      awaited,
      state,
      pods: podsOf(evidence, inputs),
      shares: sharesHeldBy(evidence, inputs),
    });
  });
  return sortedBy(claims, (claim) => [claim.namespace, claim.name, claim.uid]);
}

function gatherEvidence({ cluster, kubelet, managed, remembered }: StatusInputs): Evidence[] {
  const byUid = new Map<string, Evidence>();
  const about = ({ uid, namespace, name }: ObjectRef): Evidence => {
    let evidence = byUid.get(uid);
    if (!evidence) {
      const current = cluster.claim({ namespace, name });
      const view = current?.uid === uid && current.allocation ? current : remembered.get(uid);
      evidence = { uid, namespace, name, view, users: [] };
      byUid.set(uid, evidence);
    }
    return evidence;
  };
  for (const entry of kubelet.dra.content?.state.claims ?? []) about(entry).entry = entry;
  for (const held of managed?.claims.held() ?? []) about(held.info).held = held;
  for (const troubled of managed?.claims.troubled() ?? []) about(troubled).troubled = troubled;
  for (const pod of cluster.pods().filter((pod) => !pod.finished)) {
    for (const { claimName: name } of pod.claims) {
      const view = name === undefined ? undefined : cluster.claim({ namespace: pod.namespace, name });
      const users = view && isAllocatedTo(view, pod) ? about(view).users : undefined;
      if (users?.at(-1) !== pod) users?.push(pod);
    }
  }
  return [...byUid.values()];
}

function isAllocatedTo(view: ClaimView, pod: PodView): boolean {
  return Boolean(view.allocation?.length) && reserves(view, pod.uid);
}

function awaitedDrivers({ entry }: Evidence, { cluster }: StatusInputs): string[] {
  if (!entry || (entry.legacy && entry.cdiIds.length > 0)) return [];
  // A driver may answer with no devices, as network drivers do. A started pod shows that it has answered.
  if (entry.podUids.some((uid) => cluster.pod(uid)?.started)) return [];
  return entry.drivers.filter((driver) => !entry.devices.some((device) => device.driver === driver)).sort();
}

function stateOf(evidence: Evidence, awaited: readonly string[], inputs: StatusInputs): ClaimStatus["state"] {
  const { uid, held, troubled, entry, users } = evidence;
  if (held?.state === "Stale" || held?.state === "Orphaned") return held.state;
  if (troubled) return troubled.state;
  if (held?.state === "Prepared" && inputs.managed?.statusOf(uid)?.enforced) return "Enforced";
  if (awaited.length > 0) return "Preparing";
  if (entry) return "Prepared";
  if (held) return held.state;
  if (!knowsKubeletClaims(inputs.kubelet)) return "Unknown";
  return users.some((pod) => pod.started) ? "Prepared" : "Pending";
}

function podsOf({ entry, view, held, troubled, users }: Evidence, { cluster }: StatusInputs): ClaimStatus["pods"] {
  const names = new Map<string, string | undefined>();
  for (const uid of entry?.podUids ?? []) {
    names.set(uid, cluster.pod(uid)?.name ?? view?.reservedFor.find((pod) => pod.uid === uid)?.name);
  }
  for (const pod of [...(held?.info.pods ?? []), ...(troubled?.pods ?? []), ...users]) names.set(pod.uid, pod.name);
  const pods = Array.from(names, ([uid, name]) => ({ uid, ...(name !== undefined && { name }) }));
  return sortedBy(pods, (pod) => [pod.name, pod.uid]);
}

/** Our record speaks for our driver and the allocation for the others. Kubelet's entry adds what neither has. */
function sharesHeldBy({ uid, entry, view, held }: Evidence, { managed }: StatusInputs): AllocatedShare[] {
  const shares: AllocatedShare[] = [];
  for (const [index, { pool, device, request, shareId, adminAccess, amounts }] of held?.info.grants.entries() ?? []) {
    const guarantee = managed?.guaranteesOf(uid)[index];
    shares.push({ driver: DRIVER, pool, name: device, request, shareId, adminAccess, takes: amounts, guarantee });
  }
  const isRecorded = (driver: string) => held !== undefined && driver === DRIVER;
  for (const { driver, pool, device, request, shareId, adminAccess, consumed } of view?.allocation ?? []) {
    if (isRecorded(driver)) continue;
    shares.push({ driver, pool, name: device, request, shareId, adminAccess, takes: consumed ?? "whole" });
  }
  for (const { driver, pool, name, requests, shareId } of entry?.devices ?? []) {
    // Some kubelets list a device again at each repeated prepare.
    const isKnown = (share: DeviceId): boolean => share.name === name && share.pool === pool && share.driver === driver;
    if (isRecorded(driver) || shares.some(isKnown)) continue;
    shares.push({ driver, pool, name, request: requests[0], shareId, adminAccess: false, takes: "unknown" });
  }
  return sortedBy(shares, (share) => [share.driver, share.pool, share.name, share.request, share.shareId]);
}
