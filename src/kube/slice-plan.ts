// The ResourceSlices that a node's devices become, what the server must support for them, and the writes that publish them.

import { isDeepStrictEqual } from "node:util";
import type { V1Device } from "@kubernetes/client-node";
import { type Capacity, type Device, GUARANTEED } from "../model/device.ts";
import { digest } from "../support/digest.ts";
import { DRIVER } from "../support/names.ts";
import { formatQuantity, parseQuantity } from "../support/quantity.ts";
import { ownedByNode, owningNodeUid } from "./node-watch.ts";
import type { Wire, WireSlice } from "./wire.ts";

export type WireDevice = Wire<V1Device>;

export interface WantedSlice {
  readonly name: string;
  readonly devices: readonly WireDevice[];
}

export interface StoredSlice extends WantedSlice {
  readonly uid: string;
  readonly resourceVersion: string;
  readonly nodeUid: string | undefined;
  readonly pool: { readonly name: string; readonly generation: number; readonly resourceSliceCount: number };
}

export interface Pool {
  readonly nodeName: string;
  readonly nodeUid: string;
  readonly slices: readonly WantedSlice[];
}

export interface SlicePlan {
  readonly generation: number;
  readonly remove: readonly StoredSlice[];
  /** Created when there is no `over`. */
  readonly write: readonly { readonly slice: WantedSlice; readonly over?: StoredSlice }[];
}

// Leaves room for a device's name and the digest within the 253 characters of a name.
const MAX_NODE_PART = 160;

export function toStoredSlice(slice: WireSlice): StoredSlice {
  const { name, uid, resourceVersion } = slice.metadata;
  const { pool, devices = [] } = slice.spec;
  return { name, uid, resourceVersion, nodeUid: owningNodeUid(slice), pool, devices };
}

/** Names follow from the content, so a create that is repeated after a lost answer makes no second slice. */
export function splitIntoSlices(nodeName: string, devices: readonly Device[], perSlice: number): WantedSlice[] {
  const sorted = devices.toSorted((a, b) => (a.name < b.name ? -1 : 1)).map(toWireDevice);
  return Array.from({ length: Math.ceil(sorted.length / perSlice) }, (_, index) => {
    const part = sorted.slice(index * perSlice, (index + 1) * perSlice);
    const label = perSlice === 1 ? part[0]?.name : index;
    const node = nodeName.slice(0, MAX_NODE_PART).replace(/[.-]+$/, "");
    return { name: `${node}-${DRIVER}-${label}-${digest(`${nodeName}/${label}`, 8)}`, devices: part };
  });
}

export function sliceBody(pool: Pool, slice: WantedSlice, generation: number, over?: StoredSlice): object {
  return {
    apiVersion: "resource.k8s.io/v1",
    kind: "ResourceSlice",
    metadata: {
      name: slice.name,
      resourceVersion: over?.resourceVersion,
      ownerReferences: ownedByNode(pool.nodeName, pool.nodeUid),
    },
    spec: {
      driver: DRIVER,
      nodeName: pool.nodeName,
      pool: { name: pool.nodeName, generation, resourceSliceCount: pool.slices.length },
      devices: slice.devices,
    },
  };
}

/**
 * The fewest writes that turn `stored` into `pool`. The scheduler reads only the highest generation, so a change that
 * takes several writes goes into a new one, and is never seen half made.
 */
export function planSlices(
  pool: Pool,
  stored: readonly StoredSlice[],
  matches: (wanted: WantedSlice, stored: StoredSlice) => boolean = sameDevices,
): SlicePlan {
  const wanted = new Map(pool.slices.map((slice) => [slice.name, slice]));
  const kept = stored.filter((slice) => wanted.has(slice.name) && slice.pool.name === pool.nodeName);
  const differs = (slice: StoredSlice): boolean => {
    const goal = wanted.get(slice.name);
    return !goal || !matches(goal, slice);
  };
  const highest = Math.max(1, ...stored.map((slice) => slice.pool.generation));
  const newest = stored.filter((slice) => slice.pool.generation === highest);
  const reshaped = newest.some((slice) => !wanted.has(slice.name) || slice.pool.resourceSliceCount !== wanted.size);
  const generation = reshaped || newest.filter(differs).length > 1 ? highest + 1 : highest;
  return {
    generation,
    remove: stored.filter((slice) => !kept.includes(slice)),
    write: pool.slices
      .map((slice) => ({ slice, over: kept.find(({ name }) => name === slice.name) }))
      .filter(
        ({ over }) => !over || over.pool.generation !== generation || over.nodeUid !== pool.nodeUid || differs(over),
      ),
  };
}

/** By value: the server respells quantities. */
export function sameDevices(a: WantedSlice, b: WantedSlice): boolean {
  return isDeepStrictEqual(a.devices.map(byValue), b.devices.map(byValue));
}

function byValue({ capacity = {}, attributes = {}, ...rest }: WireDevice): unknown {
  const amounts = (value: unknown): unknown => {
    if (typeof value !== "string") {
      return Object.fromEntries(Object.entries(value ?? {}).map(([key, inner]) => [key, amounts(inner)]));
    }
    try {
      return parseQuantity(value);
    } catch {
      // Not of our writing, so it only has to differ.
      return value;
    }
  };
  return { ...rest, attributes, capacity: amounts(capacity) };
}

function toWireDevice({ name, attributes, capacities }: Device): WireDevice {
  const typed = (value: string | number | boolean): object =>
    typeof value === "string" ? { string: value } : typeof value === "number" ? { int: value } : { bool: value };
  const all = { ...attributes, [GUARANTEED]: Object.values(capacities).some(({ guaranteed }) => guaranteed) };
  return {
    name,
    allowMultipleAllocations: true,
    attributes: Object.fromEntries(Object.entries(all).map(([key, value]) => [key, typed(value)])),
    capacity: Object.fromEntries(Object.entries(capacities).map(([key, value]) => [key, toWireCapacity(value)])),
  };
}

function toWireCapacity({ unit, allocatable, policy }: Capacity): NonNullable<WireDevice["capacity"]>[string] {
  const text = (value: bigint): string => formatQuantity(value, unit);
  return {
    value: text(allocatable),
    requestPolicy: {
      default: text(policy.default),
      validRange: {
        min: text(policy.min),
        ...(policy.step !== undefined && { step: text(policy.step) }),
        ...(policy.max !== undefined && { max: text(policy.max) }),
      },
    },
  };
}

/** The name of both the ValidatingAdmissionPolicy and its binding. */
export const SINGLE_DEVICE_POLICY = "nodealloc-single-device-requests";

export interface ServerVersion {
  readonly major: string;
  /** Some providers append a `+`. */
  readonly minor: string;
  readonly gitVersion: string;
}

/**
 * The 1.34 scheduler allocates only the first consumable device of a slice, and with one device a slice it crashes on
 * a request for several. It may run one minor version behind the API server.
 */
export function mayHaveSchedulerBug({ major, minor }: ServerVersion): boolean {
  return !(Number.parseInt(major, 10) > 1 || Number.parseInt(minor, 10) >= 36);
}

/** To be created as a dry run: with the gate off the write succeeds and the consumable fields vanish. */
export function gateProbe(nodeName: string): object {
  return {
    apiVersion: "resource.k8s.io/v1",
    kind: "ResourceSlice",
    metadata: { generateName: "nodealloc-probe-" },
    spec: {
      driver: DRIVER,
      nodeName,
      pool: { name: nodeName, generation: 1, resourceSliceCount: 1 },
      devices: [{ name: "probe", allowMultipleAllocations: true }],
    },
  };
}

export function isConsumable({ spec }: WireSlice): boolean {
  return spec.devices?.every((device) => device.allowMultipleAllocations) ?? false;
}
