// What a request may ask for: its rates, its opaque parameters, and the grant's details that follow from them.

import { type ClaimInfo, chargedGrants, type Grant } from "../../model/claim-info.ts";
import type { AllocatedDevice } from "../../model/cluster.ts";
import type { Device } from "../../model/device.ts";
import { max, min, sum } from "../../support/arithmetic.ts";
import { invalid, messageOf, type NodeallocError } from "../../support/errors.ts";
import { isMapping } from "../../support/json-values.ts";
import { DRIVER } from "../../support/names.ts";
import { formatBytes, parseQuantity } from "../../support/quantity.ts";
import { quote } from "../../support/safe-text.ts";
import { bytesIn, DIRECTIONS, type Direction, formatRate, MIN_RATE, parseRate } from "./rate.ts";
import { type InterfaceRule, ruleFor } from "./settings.ts";

const API_VERSION = `${DRIVER}/v1alpha1`;
const KIND = "BandwidthParameters";
export const PARAMETERS = { kind: KIND, keys: ["burst", "egressLimit", "maxBurst", "maxEgressLimit"] };
const KEYS = ["apiVersion", "kind", ...PARAMETERS.keys];
const CLASS_ONLY = ["maxBurst", "maxEgressLimit"];

const MIN_BURST = 4096n;
const MAX_BURST = 2n ** 30n;
const DEFAULT_BURST_MS = 20n;
/** What a claim may ask for when its class sets no `maxBurst`. */
const DEFAULT_BOUND_MS = 100n;
/** The kernel keeps a burst as a time, in 32 bits. */
const LONGEST_BURST_MS = 10_000n;

/** The opaque parameters of one request, merged. Bursts are in bytes, and limits in bits per second. */
export interface BandwidthParameters {
  classBurst?: bigint;
  claimBurst?: bigint;
  maxBurst?: bigint;
  egressLimit?: bigint;
  maxEgressLimit?: bigint;
}

type Source = AllocatedDevice["parameters"][number]["source"];

function wrongParameters(source: Source, problem: string): NodeallocError {
  const owner = source === "class" ? "DeviceClass" : "claim";
  return invalid(`the ${owner}'s bandwidth parameters are wrong: ${problem}`);
}

function readSize(source: Source, key: string, value: unknown): bigint | undefined {
  if (value === undefined || value === null) return undefined;
  let size: bigint;
  try {
    size = parseQuantity(typeof value === "string" ? value : JSON.stringify(value));
  } catch (error) {
    throw wrongParameters(source, `${key} is in bytes, and ${messageOf(error)}`);
  }
  if (size >= MIN_BURST && size <= MAX_BURST) return size;
  const range = `${formatBytes(MIN_BURST)} to ${formatBytes(MAX_BURST)}`;
  throw wrongParameters(source, `${key} is ${quote(value)}; expected ${range} bytes`);
}

function readRate(source: Source, key: string, value: unknown): bigint | undefined {
  if (value === undefined || value === null) return undefined;
  try {
    return parseRate(typeof value === "string" ? value.trim() : JSON.stringify(value));
  } catch (error) {
    throw wrongParameters(source, `${key}: ${messageOf(error)}`);
  }
}

function readEntry(source: Source, value: unknown): BandwidthParameters & { burst?: bigint } {
  if (!isMapping(value)) {
    throw wrongParameters(source, "expected an object such as {burst: 256Ki}");
  }
  const fields: Record<string, unknown> = { apiVersion: API_VERSION, kind: KIND, ...value };
  if (fields.apiVersion !== API_VERSION || fields.kind !== KIND) {
    const found = `${quote(fields.kind)} of ${quote(fields.apiVersion)}`;
    throw wrongParameters(source, `expected kind ${KIND} of ${API_VERSION}, not ${found}`);
  }
  const unknown = Object.keys(fields).find((key) => !KEYS.includes(key));
  if (unknown !== undefined) {
    const expected = `burst or egressLimit, or in a DeviceClass ${CLASS_ONLY.join(" or ")}`;
    throw wrongParameters(source, `unknown key ${quote(unknown)}; expected ${expected}`);
  }
  const forbidden = source === "claim" && CLASS_ONLY.find((key) => key in fields);
  if (forbidden) throw wrongParameters(source, `only a DeviceClass may set ${forbidden}`);
  return {
    burst: readSize(source, "burst", fields.burst),
    maxBurst: readSize(source, "maxBurst", fields.maxBurst),
    egressLimit: readRate(source, "egressLimit", fields.egressLimit),
    maxEgressLimit: readRate(source, "maxEgressLimit", fields.maxEgressLimit),
  };
}

/** A later value replaces an earlier one, and the lowest bound holds. Throws `invalid`. */
function readParameters(entries: AllocatedDevice["parameters"]): BandwidthParameters {
  const merged: BandwidthParameters = {};
  for (const { source, value } of entries) {
    const { burst, maxBurst, egressLimit, maxEgressLimit } = readEntry(source, value);
    if (burst !== undefined) merged[source === "class" ? "classBurst" : "claimBurst"] = burst;
    if (maxBurst !== undefined) merged.maxBurst = min(maxBurst, merged.maxBurst ?? maxBurst);
    if (egressLimit !== undefined) merged.egressLimit = egressLimit;
    if (maxEgressLimit !== undefined)
      merged.maxEgressLimit = min(maxEgressLimit, merged.maxEgressLimit ?? maxEgressLimit);
  }
  return merged;
}

/** Keeps a burst within what the kernel can hold at this rate. */
export function feasibleBurst(burst: bigint, rate: bigint): bigint {
  return max(MIN_BURST, min(burst, min(MAX_BURST, bytesIn(LONGEST_BURST_MS, rate))));
}

/** The bytes that may pass at once after a pause. Throws `invalid` when the claim asks for more than its class allows. */
export function burstFor(rate: bigint, { classBurst, claimBurst, maxBurst }: BandwidthParameters): bigint {
  const bound = maxBurst ?? max(classBurst ?? MIN_BURST, bytesIn(DEFAULT_BOUND_MS, rate));
  if (claimBurst !== undefined && claimBurst > bound) {
    const why = maxBurst === undefined ? "allowed at this rate unless the DeviceClass sets" : "of the DeviceClass's";
    throw wrongParameters(
      "claim",
      `burst ${formatBytes(claimBurst)} is above the ${formatBytes(bound)} ${why} maxBurst`,
    );
  }
  return feasibleBurst(min(claimBurst ?? classBurst ?? bytesIn(DEFAULT_BURST_MS, rate), bound), rate);
}

export const RESOURCE_NAME = "bandwidth";

export function rateOf(grants: readonly Grant[], direction: Direction): bigint {
  return sum(grants.map((grant) => grant.amounts[direction] ?? 0n));
}

export function hostNetworkRefusal(podName: string): NodeallocError {
  return invalid(
    `pod ${podName} uses hostNetwork, so it has no link of its own to cap; remove hostNetwork or the bandwidth claim`,
  );
}

/** The grant's details: `interface`, the burst in bytes of each direction that it caps, and what applies to its egress. */
export function describeGrant(device: Device, allocated: AllocatedDevice, amounts: Grant["amounts"]): Grant["details"] {
  const details: Record<string, string> = { interface: String(device.attributes.interface) };
  if (allocated.adminAccess) return details;
  const request = `request ${JSON.stringify(allocated.request)}`;
  const parameters = readParameters(allocated.parameters);
  const asked = DIRECTIONS.filter((direction) => (amounts[direction] ?? 0n) !== 0n);
  if (asked.length === 0) {
    const example = "capacity: {requests: {egress: 100M}}";
    throw invalid(`${request} asks for neither egress nor ingress; add ${example}`);
  }
  for (const direction of asked) {
    const rate = amounts[direction] ?? 0n;
    if (rate < MIN_RATE) {
      throw invalid(
        `${request} asks for ${rate} bit/s of ${direction}, and the least is ${formatRate(MIN_RATE)}; ` +
          "100 Mbit/s is written 100M, not 100m or 100",
      );
    }
    details[`${direction}Burst`] = burstFor(rate, parameters).toString();
  }
  const egress = amounts.egress ?? 0n;
  if (egress === 0n) return details;
  const { egressLimit, maxEgressLimit } = parameters;
  const problem = egressLimit !== undefined && whyNotALimit(egressLimit, egress, maxEgressLimit);
  if (problem) throw invalid(`${request} has a wrong egressLimit: ${problem}`);
  return {
    ...details,
    ...(device.attributes.egressFloors === true && { egressFloor: "true" }),
    ...(egressLimit !== undefined && { egressLimit: String(egressLimit) }),
    ...(maxEgressLimit !== undefined && { maxEgressLimit: String(maxEgressLimit) }),
  };
}

export function whyNotALimit(limit: bigint, granted: bigint, maxEgressLimit: bigint | undefined): string | undefined {
  const is = `${formatRate(limit)} is`;
  if (limit < granted) return `${is} below the ${formatRate(granted)} of egress that is granted`;
  if (limit === granted) return undefined;
  if (maxEgressLimit === undefined) return `${is} above the grant, and the DeviceClass sets no maxEgressLimit`;
  return limit > maxEgressLimit
    ? `${is} above the DeviceClass's maxEgressLimit of ${formatRate(maxEgressLimit)}`
    : undefined;
}

export function admitClaim(claim: ClaimInfo, rules: readonly InterfaceRule[]): void {
  const grants = chargedGrants(claim, RESOURCE_NAME);
  const onHostNetwork = claim.pods.find((pod) => pod.hostNetwork);
  if (grants.length > 0 && onHostNetwork) throw hostNetworkRefusal(`${claim.namespace}/${onHostNetwork.name}`);

  // The scheduler bounds each request by itself, so a claim could get round the bound by asking twice.
  for (const { device, details } of grants) {
    const bound = ruleFor(rules, details.interface ?? "")?.maxPerClaim;
    const onDevice = grants.filter((grant) => grant.device === device);
    for (const direction of DIRECTIONS) {
      const rate = rateOf(onDevice, direction);
      if (bound === undefined || rate <= bound) continue;
      throw invalid(
        `the claim's requests add up to ${formatRate(rate)} of ${direction} on ${device}, ` +
          `above this node's maxPerClaim of ${formatRate(bound)}`,
      );
    }
  }
}
