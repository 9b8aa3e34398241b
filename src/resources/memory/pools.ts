import type { NumaTopology } from "../../linux/numa-topology.ts";
import { excess, min, roundDown, roundUp, sum } from "../../support/arithmetic.ts";
import { deviceName, hugePagesKind, type Kind, MEBIBYTE } from "./kinds.ts";
import { type MemorySettings, reservedBytes } from "./settings.ts";

/** One kind of memory on one NUMA node: what a device is made from. Figures are in bytes. */
export interface Pool {
  readonly device: string;
  readonly kind: Kind;
  readonly numaNode: number;
  /** What grants are multiples of. */
  readonly step: bigint;
  /** As the kernel has it today. */
  readonly exact: bigint;
  /** `exact`, less what may be gone after the next boot. */
  readonly steady: bigint;
  readonly systemReserved: bigint;
  /** The operator has stated no amount, so `systemReserved` is the agent's own. */
  readonly reservesByDefault?: boolean;
  /** For huge pages, those that are touched and those that are not. */
  readonly pages?: { readonly used: bigint; readonly free: bigint };
}

/** A NUMA node's total moves by some 40 MiB from boot to boot, with where the kernel's own image lands. */
function steadyTotal(memoryTotal: bigint): bigint {
  const mebibytes = memoryTotal / MEBIBYTE;
  if (mebibytes >= 65_536n) return roundDown(memoryTotal, 1024n * MEBIBYTE);
  return roundDown(memoryTotal, (mebibytes >= 4096n ? 256n : 64n) * MEBIBYTE);
}

/** How far a NUMA node's memory may fall short of its grants and still count as boot drift. */
export const DRIFT_ALLOWANCE = 64n * MEBIBYTE;

/**
 * For what no cpuset keeps off a NUMA node: the kernel's watermarks, slab and page tables, and the host's daemons. It
 * follows from the size alone, because a measured figure would change the device at each scan.
 */
function neededBySystem(steady: bigint): bigint {
  return 256n * MEBIBYTE + steady / 64n;
}

/** Keeps back more, in proportion, of the pools that reserve by default, until all offer no more than kubelet does. */
export function withinAllocatable(pools: readonly Pool[], allocatable: bigint | undefined): Pool[] {
  const offered = (some: readonly Pool[]): bigint =>
    sum(some.map(({ steady, systemReserved }) => excess(steady, systemReserved)));
  const all = offered(pools.filter(({ kind }) => kind === "memory"));
  const yielding = offered(pools.filter((pool) => pool.reservesByDefault));
  // Kubelet's figure moves between boots too.
  const over = allocatable === undefined ? 0n : min(excess(all, steadyTotal(allocatable)), yielding);
  return pools.map((pool) => {
    if (over === 0n || !pool.reservesByDefault) return pool;
    const share = roundUp(over * offered([pool]), yielding * pool.step) / yielding;
    return { ...pool, systemReserved: pool.systemReserved + share };
  });
}

/** Empty pools are listed too. */
export function poolsOf(topology: NumaTopology, settings: MemorySettings): Pool[] {
  return topology.nodes.flatMap(({ id, memoryTotal, hugePages }) => {
    const pool = (kind: Kind, step: bigint, exact: bigint, steady: bigint): Pool => {
      const stated = reservedBytes(settings, id, kind);
      const reservesByDefault = stated === undefined && kind === "memory";
      return {
        device: deviceName(kind, id),
        kind,
        numaNode: id,
        step,
        exact,
        steady: roundDown(steady, step),
        systemReserved: roundUp(reservesByDefault ? neededBySystem(steady) : (stated ?? 0n), step),
        reservesByDefault,
      };
    };
    // Surplus pages come and go with their users, and would make the capacity flap.
    const lasting = hugePages.map((pages) => ({ ...pages, bytes: excess(pages.total, pages.surplus) }));
    const setAside = sum(lasting.map(({ bytes }) => bytes));
    return [
      pool("memory", MEBIBYTE, excess(memoryTotal, setAside), excess(steadyTotal(memoryTotal), setAside)),
      ...lasting.map(({ pageSize, bytes, total, free }) => ({
        ...pool(hugePagesKind(pageSize), pageSize, bytes, bytes),
        pages: { used: excess(total, free), free },
      })),
    ];
  });
}
