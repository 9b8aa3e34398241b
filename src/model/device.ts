import type { Unit } from "../support/quantity.ts";
import type { Reason } from "./reasons.ts";

/** One consumable amount of a device, such as `size` or `egress`. */
export interface Capacity {
  readonly unit: Unit;
  /** What the hardware has to give. */
  readonly total: bigint;
  readonly systemReserved: bigint;
  /** What claims may take together; never negative. */
  readonly allocatable: bigint;
  /** A grant of it holds whatever other pods do. Otherwise a grant only limits its holder. */
  readonly guaranteed?: boolean;
  /** How the scheduler rounds and bounds one request. The values must make a valid `requestPolicy`. */
  readonly policy: { readonly default: bigint; readonly min: bigint; readonly step?: bigint; readonly max?: bigint };
}

export interface Device {
  /** A DNS label, the same after each restart and rescan. */
  readonly name: string;
  /** The name of the `Resource` that found it. */
  readonly resource: string;
  /** Published as they are. `type` is always there, and the DeviceClasses select on it. */
  readonly attributes: Readonly<Record<string, string | number | boolean>>;
  readonly capacities: Readonly<Record<string, Capacity>>;
  /** Where none of its capacities is guaranteed: why not, and the one value that would change that. */
  readonly capped?: Finding;
  /** Why the device is unhealthy. It then takes no new claims, and its holders are told. */
  readonly fault?: string;
}

/** Something that an operator should know, shown in the NodeAllocation. */
export interface Finding {
  readonly reason: Reason;
  readonly message: string;
}

export interface Inventory {
  readonly devices: readonly Device[];
  /** Why something that users might expect is not published, or is overcommitted. */
  readonly findings: readonly Finding[];
  /** Why there are no devices, where that is no problem of the node, and the one value that would change that. */
  readonly notOffered?: Finding;
}

/** The attribute that says whether a new grant on a device would be guaranteed. Every device is published with it. */
export const GUARANTEED = "guaranteed";

export const NUMA_NODE = "resource.kubernetes.io/numaNode";
/** The standard name, and the one that other drivers use. */
export const NUMA_ATTRIBUTES = [NUMA_NODE, "dra.net/numaNode"] as const;

export function numaAttributes(numaNode: number): Device["attributes"] {
  return Object.fromEntries(NUMA_ATTRIBUTES.map((name) => [name, numaNode]));
}

/** Why a device guarantees nothing under `enforcement: none`. */
export const UNENFORCED: Finding = {
  reason: "EnforcementOff",
  message: "grants are only counted; set enforcement: required",
};
