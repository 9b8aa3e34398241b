// Claims whose requests can each be served, but not with the attribute that they must have in common.

import type { WireClaim } from "../../kube/wire.ts";
import { deviceTypes } from "../../resources/registry.ts";
import { DRIVER } from "../../support/names.ts";
import { listSome } from "../../support/short-list.ts";
import { type Candidate, lackOf, supplyOf } from "./candidates.ts";
import type { Cause, Evidence } from "./evidence.ts";

/** The devices that have room for one request. */
interface RequestCandidates {
  readonly request: string;
  readonly driver: string;
  readonly candidates: readonly Candidate[];
}

export function unmetConstraint({ metadata, spec }: WireClaim, evidence: Evidence): Cause | undefined {
  const all = (spec.devices?.requests ?? []).flatMap(({ name, exactly }): RequestCandidates | [] => {
    const supply = exactly && supplyOf(exactly, evidence);
    const candidates = supply?.candidates.filter(
      (candidate) => exactly && (exactly.adminAccess || !lackOf(exactly, candidate).lack),
    );
    return supply && candidates?.length ? { request: name, driver: supply.driver, candidates } : [];
  });
  for (const { matchAttribute: attribute, requests = [] } of spec.devices?.constraints ?? []) {
    if (!attribute) continue;
    const bound = all.filter(({ request }) => requests.length === 0 || requests.includes(request));
    const unmet = withoutAttribute(attribute, bound) ?? withoutCommonValue(attribute, bound);
    if (!unmet) continue;
    const because = `claim ${metadata.name} has the constraint matchAttribute: ${attribute}, and ${unmet.because}`;
    return { reason: "ConstraintUnmet", because, hint: unmet.hint };
  }
  return undefined;
}

function attributeOf({ device }: Candidate, driver: string, attribute: string): string | undefined {
  const value = device.attributes?.[attribute] ?? device.attributes?.[attribute.replace(`${driver}/`, "")];
  return value && String(Object.values(value)[0]);
}

const placeOf = ({ device, node }: Candidate): string => (node ? `${device.name} on ${node}` : device.name);

function withoutAttribute(attribute: string, bound: readonly RequestCandidates[]): Omit<Cause, "reason"> | undefined {
  const lacking = bound.find(
    ({ driver, candidates }) => !candidates.some((candidate) => attributeOf(candidate, driver, attribute)),
  );
  if (!lacking) return undefined;
  const { request, driver, candidates } = lacking;
  const deviceType = deviceTypes().find(({ type }) => type === candidates[0]?.device.attributes?.type?.string);
  const hint = driver === DRIVER && attribute.endsWith("/numaNode") ? deviceType?.hints?.noNumaNode : undefined;
  return {
    because: `no device for its request ${request} has that attribute: ${listSome(candidates.map(placeOf))}`,
    hint,
  };
}

function withoutCommonValue(attribute: string, bound: readonly RequestCandidates[]): Omit<Cause, "reason"> | undefined {
  const valued = bound.map(({ driver, candidates }) =>
    candidates.flatMap((candidate) => {
      const value = attributeOf(candidate, driver, attribute);
      return value === undefined ? [] : { ...candidate, value };
    }),
  );
  const keys = valued.map((candidates) => new Set(candidates.map(({ node, value }) => `${node}/${value}`)));
  const suitsAll = ({ node, value }: Candidate & { value: string }): boolean =>
    !node || keys.every((known) => known.has(`${node}/${value}`) || known.has(`/${value}`));
  if (bound.length < 2 || valued.flat().some(suitsAll)) return undefined;
  const values = valued.map(
    (candidates, at) =>
      `${bound[at]?.request}: ${listSome(candidates.map((candidate) => `${placeOf(candidate)} has ${candidate.value}`))}`,
  );
  return {
    because: `the devices that have room do not agree on it (${values.join("; ")})`,
    hint: "Or wait for a holder to end, or ask for less.",
  };
}
