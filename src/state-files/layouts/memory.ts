import { type Decoded, int, map, named, pointer, slice, string, struct, uint64 } from "../go/types.ts";
import type { MemoryAssignment, MemoryNode, MemoryState, MemoryTable } from "../reading.ts";
import { checksumField, dualLayout, type Layout, structLayout } from "./layout.ts";

const resourceName = named("v1.ResourceName", string);

const table = struct("state.MemoryTable", {
  TotalMemSize: ["total", uint64],
  SystemReserved: ["systemReserved", uint64],
  Allocatable: ["allocatable", uint64],
  Reserved: ["reserved", uint64],
  Free: ["free", uint64],
});

const node = struct("state.NUMANodeState", {
  NumberOfAssignments: ["numberOfAssignments", int],
  MemoryMap: ["memoryMap", map(resourceName, pointer(table))],
  Cells: ["cells", slice(int)],
});

const blocks = slice(
  struct("state.Block", {
    NUMAAffinity: ["numaAffinity", slice(int)],
    Type: ["type", resourceName],
    Size: ["size", uint64],
  }),
);

const common = {
  PolicyName: ["policyName", string],
  MachineState: ["machineState", named("state.NUMANodeMap", map(int, pointer(node)))],
  Entries: ["entries?", named("state.ContainerMemoryAssignments", map(string, map(string, blocks)))],
} as const;

const podEntry = struct("state.PodEntry", { MemoryBlocks: ["memoryBlocks?", blocks] });
const podLevel = { PodEntries: ["podEntries?", named("state.PodMemoryAssignments", map(string, podEntry))] } as const;

const ROOT = "state.MemoryManagerCheckpoint";
const v1 = struct(ROOT, { ...common, Checksum: checksumField });
const v2 = struct(ROOT, { ...common, ...podLevel, Checksum: checksumField });
const v3 = struct("state.MemoryManagerCheckpointData", { ...common, ...podLevel });

/** What all generations have in common. */
export type MemoryContent = Omit<Decoded<typeof v1>, "Checksum"> & Partial<Decoded<typeof v3>>;

const legacy = structLayout({ generation: "v1", content: v1, view });

export const MEMORY_LAYOUTS: readonly Layout[] = [
  legacy,
  structLayout({ generation: "v2", content: v2, view }),
  dualLayout({ generation: "v3", content: v3, view }, legacy),
];

function view(content: MemoryContent): MemoryState {
  const nodes = [...(content.MachineState ?? [])].map(([id, state]) => viewNode(Number(id), state));
  const ofPods = [...(content.PodEntries ?? [])].flatMap(([podUid, pod]) => viewBlocks({ podUid }, pod.MemoryBlocks));
  const ofContainers = [...(content.Entries ?? [])].flatMap(([podUid, containers]) =>
    [...(containers ?? [])].flatMap(([container, held]) => viewBlocks({ podUid, container }, held)),
  );
  return {
    kind: "memory",
    policy: content.PolicyName,
    nodes: nodes.sort((a, b) => a.id - b.id),
    assignments: [...ofPods, ...ofContainers],
  };
}

function viewNode(id: number, state: Decoded<typeof node> | null): MemoryNode {
  const tables = [...(state?.MemoryMap ?? [])].flatMap(([resource, figures]) => {
    if (!figures) return [];
    const { TotalMemSize: total, SystemReserved: systemReserved, Allocatable: allocatable } = figures;
    return [{ resource, total, systemReserved, allocatable, reserved: figures.Reserved, free: figures.Free }];
  });
  return { id, assignments: Number(state?.NumberOfAssignments ?? 0), cells: (state?.Cells ?? []).map(Number), tables };
}

function viewBlocks(holder: { podUid: string; container?: string }, held: Decoded<typeof blocks>): MemoryAssignment[] {
  return (held ?? []).map((block) => ({
    ...holder,
    resource: block.Type,
    size: block.Size,
    numaNodes: (block.NUMAAffinity ?? []).map(Number),
  }));
}

/** The reverse of the view, for tables that were worked out anew. */
export function machineStateOf(nodes: readonly MemoryNode[]): MemoryContent["MachineState"] {
  const figuresOf = ({ total, systemReserved, allocatable, reserved: Reserved, free: Free }: MemoryTable) => {
    return { TotalMemSize: total, SystemReserved: systemReserved, Allocatable: allocatable, Reserved, Free };
  };
  const stateOf = ({ assignments, tables, cells }: MemoryNode): Decoded<typeof node> => ({
    NumberOfAssignments: BigInt(assignments),
    MemoryMap: new Map(tables.map((each) => [each.resource, figuresOf(each)])),
    Cells: cells.map(BigInt),
  });
  return new Map(nodes.map((each) => [String(each.id), stateOf(each)]));
}
