import type { ObjectName } from "../../model/cluster.ts";
import { attempt } from "../../support/errors.ts";
import { decode } from "../go/decode.ts";
import { JsonReader } from "../go/json-reader.ts";
import { newestClaim, viewClaim } from "../layouts/dra.ts";
import type { DraClaim, DraDevice } from "../reading.ts";
import { type AllocatedDevice, type CdiSpecs, type Match, matchCdiIds, UUID } from "./cdi-match.ts";

/** A claim that unfinished pods of the node use, as the API server has it. */
export interface UsedClaim extends ObjectName {
  readonly pods: readonly { readonly uid: string; readonly name: string }[];
  /** Absent if the claim is gone, or no longer allocated to these pods. */
  readonly allocation?: { readonly uid: string; readonly devices: readonly AllocatedDevice[] };
}

export interface Evidence {
  readonly claims: readonly UsedClaim[];
  readonly specs: CdiSpecs;
  readonly commonIds: readonly string[];
  /** Entries of the damaged file. They can always speak against a match, and decide one only with `trustSurviving`. */
  readonly surviving: readonly DraClaim[];
  readonly trustSurviving: boolean;
}

export interface LeftOut extends ObjectName {
  readonly reason: string;
  /** The names of the pods to recreate. */
  readonly pods: readonly string[];
}

export interface Rebuilt {
  readonly claims: readonly DraClaim[];
  readonly leftOut: readonly LeftOut[];
  /** UIDs of claims that no pod uses any more, but that left traces. Kubelet will not unprepare them. */
  readonly abandoned: readonly string[];
}

/** Makes kubelet's entries again. A claim gets a complete entry or none. */
export function rebuildClaims(evidence: Evidence): Rebuilt {
  const claims: DraClaim[] = [];
  const leftOut: LeftOut[] = [];
  for (const { namespace, name, pods, allocation } of evidence.claims) {
    const match = allocation
      ? devicesOf(allocation.uid, allocation.devices, evidence)
      : { uncertain: "it no longer exists, or is no longer allocated to these pods" };
    if ("uncertain" in match)
      leftOut.push({ namespace, name, reason: match.uncertain, pods: pods.map((pod) => pod.name) });
    else if (allocation) {
      const { devices } = match;
      const drivers = [...new Set(allocation.devices.map(({ driver }) => driver))];
      const cdiIds = [...new Set(devices.flatMap((device) => device.cdiIds))];
      const podUids = pods.map(({ uid }) => uid);
      claims.push({ uid: allocation.uid, namespace, name, podUids, drivers, devices, cdiIds });
    }
  }
  return { claims, leftOut, abandoned: abandonedUids(evidence) };
}

function devicesOf(uid: string, allocated: readonly AllocatedDevice[], evidence: Evidence): Match {
  const match = matchCdiIds(uid, allocated, evidence.specs, evidence.commonIds);
  const survivor = evidence.surviving.find((claim) => claim.uid === uid);
  if (!survivor || !hasAllocation(survivor, allocated)) return match;
  if ("devices" in match && idsByRequest(match.devices, allocated) === idsByRequest(survivor.devices, allocated))
    return match;
  const absent = survivor.cdiIds.find((id) => !evidence.specs.devices.some((device) => device.id === id));
  if (absent)
    return { uncertain: `the damaged file gives it ${absent}, which no CDI file has; is a --cdi-dir missing?` };
  if (evidence.trustSurviving) return { devices: survivor.devices };
  const uncertain =
    "uncertain" in match ? match.uncertain : "the CDI files suggest other IDs than the damaged file has";
  return {
    uncertain: `${uncertain}; its entry survives in the damaged file, and --rebuild --accept-unverified uses that`,
  };
}

/** Whether an entry has the allocation's devices and requests. */
function hasAllocation(entry: DraClaim, allocated: readonly AllocatedDevice[]): boolean {
  const isSame = (a: DraDevice, b: AllocatedDevice): boolean =>
    a.driver === b.driver && a.pool === b.pool && a.name === b.name && serves(a, b.request);
  return (
    allocated.every((device) => entry.devices.some((stored) => isSame(stored, device))) &&
    entry.devices.every((stored) => allocated.some((device) => isSame(stored, device)))
  );
}

/** What a container gets for each request, which is all that kubelet uses an entry's IDs for. */
function idsByRequest(devices: readonly DraDevice[], allocated: readonly AllocatedDevice[]): string {
  const idsOf = (request: string): string[] =>
    devices.filter((device) => serves(device, request)).flatMap(({ cdiIds }) => cdiIds);
  return JSON.stringify(allocated.map(({ request }) => [...new Set(idsOf(request))].sort()));
}

function serves({ requests }: DraDevice, request: string): boolean {
  return requests.length === 0 || requests.includes(request);
}

function abandonedUids({ claims, specs, surviving }: Evidence): string[] {
  const used = new Set(claims.map(({ allocation }) => allocation?.uid));
  // Hardware has UUIDs too, but drivers put a word such as `GPU-` before those.
  const inSpecs = specs.devices.flatMap(({ name }) => {
    const [uid] = name.match(UUID) ?? [];
    return uid && name.replace(/^claim[-_]/, "").startsWith(uid) ? [uid] : [];
  });
  return [...new Set([...surviving.map(({ uid }) => uid), ...inSpecs])].filter((uid) => !used.has(uid));
}

/** The entries that are complete before the point where a DRA file breaks off. No checksum vouches for them. */
export function survivingClaims(text: string): DraClaim[] {
  const claims: DraClaim[] = [];
  const json = new JsonReader(innerText(text) ?? text);
  const readMember = (key: string): void => {
    if (key !== "ClaimInfoStateList" && key !== "entries") json.source();
    else json.array(() => claims.push(viewClaim(decode(json.source(), newestClaim).value)));
  };
  attempt(() => json.object(readMember));
  return claims;
}

/** As much of the envelope's `Data` as there is. */
function innerText(text: string): string | undefined {
  const start = /^\s*\{\s*"Data"\s*:\s*"/.exec(text)?.[0].length;
  if (start === undefined) return undefined;
  return text.slice(start).replace(/\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})/g, (sequence) => JSON.parse(`"${sequence}"`));
}
