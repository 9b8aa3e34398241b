// Works out each device's use: from our ledger for ours, and from slices and claims for all others.

import type { DeviceUse } from "../model/claim-reader.ts";
import { type Capacity, type Finding, NUMA_NODE } from "../model/device.ts";
import { excess, max, min, sum } from "../support/arithmetic.ts";
import { DRIVER, qualifiedName } from "../support/names.ts";
import { formatQuantity } from "../support/quantity.ts";
import { listSome } from "../support/short-list.ts";
import type { Flag } from "./flags.ts";
import { knowsKubeletClaims, type PublishedDevice, type StatusInputs } from "./inputs.ts";
import { type AllocatedShare, type DeviceId, deviceKey, type NodeClaim } from "./node-claims.ts";
import type { CapacityStatus, DeviceStatus } from "./schema.ts";
import { mapRecord, problemOf, sortedBy } from "./stable-form.ts";

export interface Figures extends Omit<Capacity, "policy"> {
  readonly allocated: bigint;
}

export interface NodeDevice extends Omit<DeviceStatus, "capacity"> {
  readonly figures: Readonly<Record<string, Figures>>;
}

interface Use {
  readonly shares: AllocatedShare[];
  readonly claimUids: Set<string>;
  /** The shares that the scheduler counts: of claims that are allocated to a pod, even one that we refuse. */
  readonly scheduled: AllocatedShare[];
}

export function freeOf({ allocatable, allocated }: Figures): bigint {
  return excess(allocatable, allocated);
}

export function capacityStatus(figures: Figures): CapacityStatus {
  const format = (value: bigint) => formatQuantity(value > 0n ? value : 0n, figures.unit);
  return {
    total: format(figures.total),
    systemReserved: format(figures.systemReserved),
    allocatable: format(figures.allocatable),
    allocated: format(figures.allocated),
    free: format(freeOf(figures)),
    ...(figures.guaranteed && { guaranteed: true }),
  };
}

export function deviceStatus({ figures, ...device }: NodeDevice): DeviceStatus {
  return { ...device, ...(Object.keys(figures).length > 0 && { capacity: mapRecord(figures, capacityStatus) }) };
}

/** Every device that is published or held, in order of driver, pool and name. */
export function devicesOnNode(
  claims: readonly NodeClaim[],
  flags: readonly Flag[],
  inputs: StatusInputs,
): NodeDevice[] {
  const uses = usesOf(claims);
  const devices = new Map<string, NodeDevice>();
  const add = (device: NodeDevice) => devices.set(deviceKey(device), device);
  const usersKnown = inputs.cluster.synced || knowsKubeletClaims(inputs.kubelet);

  for (const published of inputs.published) {
    if (!inputs.managed || published.driver !== DRIVER)
      add(fromSlice(published, uses.get(deviceKey(published)), usersKnown));
  }
  for (const own of inputs.managed?.claims.devices() ?? []) {
    const id = { driver: DRIVER, pool: inputs.nodeName, name: own.device.name };
    add(fromLedger(id, own, uses.get(deviceKey(id))));
  }
  for (const [key, { shares, claimUids }] of uses) {
    if (devices.has(key) || !shares[0]) continue;
    // No slice of this node has it: it is attached over a network, or its driver is away.
    const { driver, pool, name } = shares[0];
    const state = shares.some(({ takes }) => takes === "whole") ? "Allocated" : "Unknown";
    add({ driver, pool, name, state, claims: claimUids.size, figures: {} });
  }
  const found = Array.from(devices.values(), (device) => withRivals(device, flags));
  return sortedBy(found, (device) => [device.driver, device.pool, device.name]);
}

function usesOf(claims: readonly NodeClaim[]): Map<string, Use> {
  const uses = new Map<string, Use>();
  for (const claim of claims) {
    for (const share of claim.shares.filter(({ adminAccess }) => !adminAccess)) {
      const use: Use = uses.get(deviceKey(share)) ?? { shares: [], claimUids: new Set(), scheduled: [] };
      use.shares.push(share);
      if (claim.users.length > 0) use.scheduled.push(share);
      use.claimUids.add(claim.uid);
      uses.set(deviceKey(share), use);
    }
  }
  return uses;
}

function fromLedger(id: DeviceId, { device, allocated }: DeviceUse, use: Use | undefined): NodeDevice {
  const figures = mapRecord(device.capacities, ({ unit, total, systemReserved, allocatable, guaranteed }, name) => {
    // What is free must be free to both the scheduler and us.
    const taken = max(allocated[name] ?? 0n, min(sharesOf(use?.scheduled, name), allocatable));
    return { unit, total, systemReserved, allocatable, allocated: taken, guaranteed };
  });
  const { type, [NUMA_NODE]: numaNode } = device.attributes;
  const claims = use?.claimUids.size ?? 0;
  const faults = device.fault === undefined ? [] : [problemOf({ reason: "DeviceFault", message: device.fault })];
  const problems = [...faults, ...overcommitment(figures)];
  return {
    ...id,
    state: device.fault === undefined ? sharedState(claims, figures) : "Unavailable",
    claims,
    shared: true,
    ...(typeof type === "string" && { type }),
    ...(typeof numaNode === "number" && { numaNode }),
    ...(problems.length > 0 && { problems }),
    figures,
  };
}

function fromSlice(published: PublishedDevice, use: Use | undefined, usersKnown: boolean): NodeDevice {
  const { capacities, tainted, ...description } = published;
  const takings = (use?.shares ?? []).map(({ takes }) => takes);
  const heldWhole = takings.includes("whole") || (!published.shared && takings.length > 0);
  const figures = mapRecord(capacities, ({ value, unit }, name) => {
    const shares = sharesOf(use?.shares, name);
    return { unit, total: value, systemReserved: 0n, allocatable: value, allocated: heldWhole ? value : shares };
  });
  const claims = use?.claimUids.size ?? 0;
  const state = (): DeviceStatus["state"] => {
    if (tainted) return "Unavailable";
    if (heldWhole) return "Allocated";
    return !usersKnown || takings.includes("unknown") ? "Unknown" : sharedState(claims, figures);
  };
  return { ...description, state: state(), claims, figures };
}

function sharesOf(shares: readonly AllocatedShare[] | undefined, capacity: string): bigint {
  return sum((shares ?? []).map(({ takes }) => (typeof takes === "string" ? 0n : (takes[capacity] ?? 0n))));
}

function sharedState(claims: number, figures: Readonly<Record<string, Figures>>): DeviceStatus["state"] {
  const all = Object.values(figures);
  if (claims === 0 && all.every(({ allocated }) => allocated === 0n)) return "Free";
  return all.length > 0 && all.every((figure) => freeOf(figure) === 0n) ? "Allocated" : "PartlyAllocated";
}

function overcommitment(figures: Readonly<Record<string, Figures>>): Finding[] {
  return Object.entries(figures)
    .filter(([, { allocated, allocatable }]) => allocated > allocatable)
    .map(([name, figure]) => {
      const { allocated, allocatable } = capacityStatus(figure);
      return {
        reason: "Overcommitted",
        message: `Claims hold ${allocated} of ${name}, but ${allocatable} is allocatable.`,
      };
    });
}

function withRivals(device: NodeDevice, flags: readonly Flag[]): NodeDevice {
  const rivals = flags.filter((flag) => flag.devices?.includes(deviceKey(device)));
  if (rivals.length === 0) return device;
  const message = `It is exclusive, yet held by ${listSome(rivals.map((flag) => qualifiedName(flag.claim)))}.`;
  return { ...device, problems: [...(device.problems ?? []), problemOf({ reason: "DeviceHeldTwice", message })] };
}
