// Under the Static policy kubelet works the tables out again at each start, from the machine and the assignments,
// and exits if the file's differ. This is the same sum.

import type { NumaTopology } from "../../linux/numa-topology.ts";
import { max, min, sum } from "../../support/arithmetic.ts";
import { formatBytes } from "../../support/quantity.ts";
import { holderOf } from "../content-faults.ts";
import type { MemoryAssignment, MemoryNode, MemoryState, MemoryTable } from "../reading.ts";

export interface ExpectedTables {
  readonly nodes: readonly MemoryNode[];
  /** What has no room in `nodes`. */
  readonly shortfalls: readonly string[];
}

type Mutable<T> = { -readonly [Key in keyof T]: T[Key] };
type Tally = Mutable<Omit<MemoryNode, "tables">> & { readonly tables: Mutable<MemoryTable>[] };

/** Without `machine`, sizes come from the file. System reservations always do: only kubelet's flags have them. */
export function expectedTables(state: MemoryState, machine?: NumaTopology): ExpectedTables {
  const sizes = machine ? sizesOfMachine(state, machine) : state.nodes;
  const nodes = new Map<number, Tally>();
  const shortfalls: string[] = [];
  for (const { id, tables } of sizes) {
    const idle = tables.map((table) => ({ ...table, reserved: 0n, free: table.allocatable }));
    nodes.set(id, { id, assignments: 0, cells: [id], tables: idle });
    for (const { resource, allocatable } of tables) {
      if (allocatable < 0n)
        shortfalls.push(`NUMA node ${id} has ${formatBytes(-allocatable)} less ${resource} than is set aside`);
    }
  }
  for (const block of chargedBlocks(state)) {
    const shortfall = charge(nodes, block);
    if (shortfall)
      shortfalls.push(`${holderOf(block)} holds ${formatBytes(block.size)} of ${block.resource}, but ${shortfall}`);
  }
  return { nodes: [...nodes.values()], shortfalls };
}

/** Why kubelet would refuse the tables, on `machine` or, without it, on any. */
export function tableFaults(state: MemoryState, machine?: NumaTopology): string[] {
  if (machine ? state.policy === "None" : state.policy !== "Static") return [];
  if (state.nodes.length === 0) return state.assignments.length > 0 ? ["it has assignments but no NUMA nodes"] : [];
  const overlaps = overlapFaults(state);
  const expected = expectedTables(state, machine);
  const stored = new Map(state.nodes.map((node) => [node.id, node]));
  const wanted = new Map(expected.nodes.map((node) => [node.id, node]));
  const ofSizes = [...new Set([...stored.keys(), ...wanted.keys()])].flatMap((id) =>
    sizeFaults(id, stored.get(id), wanted.get(id)),
  );
  // Sizes that moved make every figure derived from them differ too, which would only bury the cause.
  if (ofSizes.length > 0) return [...ofSizes, ...expected.shortfalls, ...overlaps];
  if (overlaps.length > 0) return overlaps;
  const ofUse = expected.nodes.flatMap((node) => usageFaults(node, stored, wanted));
  return [...new Set(ofUse), ...expected.shortfalls];
}

/**
 * Kubelet takes a node's group from the last block that it meets, and meets them in a new order at each start. So it
 * loads a file whose groups overlap at some starts, and refuses it at others.
 */
export function overlapFaults(state: MemoryState): string[] {
  const first = new Map<number, MemoryAssignment>();
  const faults = new Map<number, string>();
  for (const block of chargedBlocks(state)) {
    for (const id of block.numaNodes) {
      const other = first.get(id) ?? block;
      first.set(id, other);
      if (faults.has(id) || nodesNamed(other.numaNodes) === nodesNamed(block.numaNodes)) continue;
      const groups = [other, block].map((each) => `[${each.numaNodes}] for ${holderOf(each)}`).join(", and ");
      faults.set(id, `NUMA node ${id} is in two groups (${groups}), which kubelet loads at some starts only`);
    }
  }
  return [...faults.values()];
}

function sizesOfMachine(state: MemoryState, machine: NumaTopology): Pick<MemoryNode, "id" | "tables">[] {
  return machine.nodes.map(({ id, memoryTotal, hugePages }) => {
    const stored = state.nodes.find((node) => node.id === id);
    const table = (resource: string, total: bigint, inHugePages = 0n): MemoryTable => {
      const systemReserved = tableOf(stored, resource)?.systemReserved ?? 0n;
      const allocatable = total - systemReserved - inHugePages;
      return { resource, total, systemReserved, allocatable, reserved: 0n, free: 0n };
    };
    const pools = hugePages.map(({ pageSize, total }) => table(`hugepages-${formatBytes(pageSize)}`, total));
    const inHugePages = sum(pools.map(({ total }) => total));
    return { id, tables: [...pools, table("memory", memoryTotal, inHugePages)] };
  });
}

/** A pod's own blocks stand in for those of its containers. */
function chargedBlocks({ assignments }: MemoryState): MemoryAssignment[] {
  const whole = new Set(assignments.filter(({ container }) => container === undefined).map(({ podUid }) => podUid));
  return assignments.filter(({ podUid, container }) => whole.has(podUid) === (container === undefined));
}

/** Fills the block's nodes in their order. Returns what stood in the way, if anything did. */
function charge(nodes: ReadonlyMap<number, Tally>, block: MemoryAssignment): string | undefined {
  let rest = block.size;
  for (const id of block.numaNodes) {
    const node = nodes.get(id);
    if (!node) return `there is no NUMA node ${id}`;
    const table = node.tables.find(({ resource }) => resource === block.resource);
    if (!table) return `NUMA node ${id} has none`;
    const taken = min(rest, max(table.free, 0n));
    node.assignments++;
    node.cells = block.numaNodes;
    table.reserved += taken;
    table.free -= taken;
    rest -= taken;
  }
  return rest > 0n ? `${nodesNamed(block.numaNodes)} is ${formatBytes(rest)} short` : undefined;
}

function sizeFaults(id: number, stored: MemoryNode | undefined, wanted: MemoryNode | undefined): string[] {
  if (!stored) return [`NUMA node ${id} is on the machine but not in the file`];
  if (!wanted) return [`NUMA node ${id} is in the file but not on the machine`];
  return [...new Set([...stored.tables, ...wanted.tables].map(({ resource }) => resource))].flatMap((resource) => {
    const [was, is] = [tableOf(stored, resource), tableOf(wanted, resource)];
    if (!was || !is) return [`NUMA node ${id} has ${resource} only ${was ? "in the file" : "on the machine"}`];
    const figure = (["total", "allocatable"] as const).find((name) => was[name] !== is[name]);
    if (!figure) return [];
    const change = is[figure] - was[figure];
    const figures = `${formatBytes(was[figure])} in the file and ${formatBytes(is[figure])} on the machine`;
    return [`${figure} ${resource} of NUMA node ${id} is ${figures} (${change > 0n ? "+" : ""}${formatBytes(change)})`];
  });
}

/** Free and reserved memory are compared by group, since the order of release decides which node has them. */
function usageFaults(node: MemoryNode, ...sides: [stored: NodeMap, wanted: NodeMap]): string[] {
  const stored = sides[0].get(node.id);
  if (stored?.assignments !== node.assignments) {
    return [`NUMA node ${node.id} counts ${stored?.assignments} assignments, but the entries make ${node.assignments}`];
  }
  if (nodesNamed(stored.cells) !== nodesNamed(node.cells)) {
    return [`NUMA node ${node.id} is grouped as [${stored.cells}], but the entries make it [${node.cells}]`];
  }
  return node.tables.flatMap(({ resource }) => {
    for (const figure of ["reserved", "free"] as const) {
      const [was = 0n, is = 0n] = sides.map((side) =>
        sum(node.cells.map((id) => tableOf(side.get(id), resource)?.[figure] ?? 0n)),
      );
      const subject = `${figure} ${resource} of ${nodesNamed(node.cells)}`;
      if (was !== is) return [`${subject} is ${formatBytes(was)}, but the entries make it ${formatBytes(is)}`];
    }
    return [];
  });
}

type NodeMap = ReadonlyMap<number, MemoryNode>;

/** Whether some group's memory is spread over its nodes otherwise than kubelet's own sum would spread it. */
export function differsWithinGroups(state: MemoryState): boolean {
  const { nodes } = expectedTables(state);
  return state.nodes.some(
    (node, at) =>
      node.cells.length > 1 && node.tables.some(({ resource, free }) => tableOf(nodes[at], resource)?.free !== free),
  );
}

function tableOf(node: MemoryNode | undefined, resource: string): MemoryTable | undefined {
  return node?.tables.find((table) => table.resource === resource);
}

function nodesNamed(ids: readonly number[]): string {
  return ids.length === 1
    ? `NUMA node ${ids[0]}`
    : `the group of NUMA nodes ${ids.toSorted((a, b) => a - b).join(", ")}`;
}
