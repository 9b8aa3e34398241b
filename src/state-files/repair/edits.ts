// The changes that a repair can make to a file's content.

import { difference, formatCpuList, MAX_CPUS, parseCpuList, parseCpuRanges, union } from "../../linux/cpu-list.ts";
import type { NumaTopology } from "../../linux/numa-topology.ts";
import { hasCode, invalid, NodeallocError } from "../../support/errors.ts";
import { type CpuSettings, contentFaults, cpuSetFaults, cpusOf, policyNamed } from "../content-faults.ts";
import { slice } from "../go/types.ts";
import { encode } from "../go/write.ts";
import type { CpuContent } from "../layouts/cpu.ts";
import type { DraLayout } from "../layouts/dra.ts";
import { convert, type Layout } from "../layouts/layout.ts";
import { type MemoryContent, machineStateOf } from "../layouts/memory.ts";
import type { CpuAssignment } from "../reading.ts";
import { expectedTables, overlapFaults, tableFaults } from "../verify/memory-tables.ts";

/** A file's content on its way to being repaired. */
export interface Draft {
  readonly layout: Layout;
  readonly content: unknown;
  /** What has been done to it, for the user. */
  readonly steps: readonly string[];
  /** The JSON keys whose content is gone. */
  readonly lost: readonly string[];
}

/** Throws while anything is assigned: the new policy would not honour it, and the containers would keep it. */
export function withPolicy(draft: Draft, policy: string | undefined): Draft {
  const state = draft.layout.view(draft.content);
  if (policy === undefined || (state.kind !== "cpu" && state.kind !== "memory") || state.policy === policy)
    return draft;
  const step = `change the policy from ${JSON.stringify(state.policy)} to "${policy}"`;
  if (policyNamed(state.kind, state.policy) === policy) return edited(draft, { PolicyName: policy }, step);
  if (state.assignments.length > 0) {
    const pods = [...new Set(state.assignments.map(({ podUid, container }) => podUid ?? container))].join(", ");
    throw invalid(`the policy can change only while nothing is assigned, and these hold some: ${pods}`);
  }
  // Each policy fills an empty state in from the machine.
  const blank = state.kind === "cpu" ? { DefaultCPUSet: "" } : { MachineState: new Map() };
  return edited(draft, { PolicyName: policy, Entries: null, PodEntries: null, ...blank }, step);
}

/** Works a memory file's tables out again if kubelet would refuse them. Throws if the assignments do not fit. */
export function withTablesFor(draft: Draft, machine: NumaTopology | undefined): Draft {
  const state = draft.layout.view(draft.content);
  if (state.kind !== "memory" || state.nodes.length === 0 || tableFaults(state, machine).length === 0) return draft;
  const { nodes, shortfalls } = expectedTables(state, machine);
  if (shortfalls.length > 0)
    throw new NodeallocError("shortage", `the assignments no longer fit: ${shortfalls.join("; ")}`);
  const step = `work the NUMA tables out anew${machine ? " for this machine" : ""}, keeping every assignment`;
  return edited(draft, { MachineState: machineStateOf(nodes) }, step);
}

export function inLayout(draft: Draft, layout: Layout): Draft {
  if (layout === draft.layout) return draft;
  const { value, lost } = "claim" in layout ? convertClaims(draft, layout as DraLayout) : convertRoot(draft, layout);
  const step = `convert generation ${draft.layout.generation} to ${layout.generation}`;
  return { layout, content: value, steps: [...draft.steps, step], lost: [...draft.lost, ...lost] };
}

function convertClaims(draft: Draft, to: DraLayout): { value: unknown; lost: string[] } {
  const from = draft.layout as DraLayout;
  const { value, lost } = convert(encode(slice(from.claim), from.claimsOf(draft.content)), slice(to.claim));
  return { value: to.contentOf(value ?? []), lost };
}

function convertRoot({ layout, content }: Draft, to: Layout): { value: unknown; lost: string[] } {
  const convertFrom = (value: unknown): { value: unknown; lost: string[] } => {
    const converted = convert(encode(layout.content, value), to.content);
    // The other half of a dual file is written anew, or accounted for by the caller.
    return { ...converted, lost: converted.lost.filter((key) => !/^data(?:Checksum)?$/i.test(key)) };
  };
  try {
    return convertFrom(content);
  } catch (error) {
    if (!hasCode(error, "damaged")) throw error;
    // CPU v1 knows containers by ID and the others by pod and name, and only the runtime could match them up.
    const { value, lost } = convertFrom({ ...(content as CpuContent), Entries: null, DefaultCPUSet: "" });
    return { value, lost: ["entries", ...lost] };
  }
}

function edited(
  draft: Draft,
  changes: Partial<CpuContent | MemoryContent>,
  step: string,
  lost: readonly string[] = [],
): Draft {
  const content = { ...(draft.content as object), ...changes };
  return { ...draft, content, steps: [...draft.steps, step], lost: [...draft.lost, ...lost] };
}

/** Works the default set out again if kubelet would refuse it. Only a pod that holds a CPU it cannot have loses any. */
export function withCpuSetsFor(draft: Draft, settings: CpuSettings = {}): Draft {
  const state = draft.layout.view(draft.content);
  if (state.kind !== "cpu" || state.policy !== "static") return draft;
  if (contentFaults(state).length === 0 && cpuSetFaults(state, settings).length === 0) return draft;
  const { online, reserved = [], strict } = settings;
  const shared = parseCpuList(state.defaultCpus);
  // Without the machine, only the file can say which CPUs there are.
  if (!online && (!shared || state.assignments.some(({ cpus }) => !parseCpuRanges(cpus)))) return draft;
  const all = online ?? union([shared ?? [], cpusOf(state.assignments), reserved]);

  const isAssignable = new Uint8Array(MAX_CPUS);
  for (const cpu of difference(all, reserved)) isAssignable[cpu] = 1;
  const fits = ({ cpus }: CpuAssignment): boolean =>
    parseCpuRanges(cpus)?.every(([low, high]) => !isAssignable.subarray(low, high + 1).includes(0)) ?? false;
  const dropped = new Set(state.assignments.filter((assignment) => !fits(assignment)).map(keyOf));
  const kept = state.assignments.filter((assignment) => !dropped.has(keyOf(assignment)));
  const defaultCpus = formatCpuList(difference(all, [...cpusOf(kept), ...(strict ? reserved : [])]));
  if (defaultCpus === "" && kept.length > 0) {
    const hint = online ? "" : "; on the node, add --sysfs-dir /sys";
    throw new NodeallocError("shortage", `the assignments leave no CPU for the default set${hint}`);
  }

  const { Entries, PodEntries, Baselines } = draft.content as CpuContent;
  const keep = <T>(entries: ReadonlyMap<string, T> | null | undefined): Map<string, T> | null =>
    entries ? new Map([...entries].filter(([key]) => !dropped.has(key))) : null;
  const changes = { Entries: keep(Entries), PodEntries: keep(PodEntries), Baselines: keep(Baselines) };
  const step = `make the default CPU set "${defaultCpus}", keeping ${dropped.size > 0 ? "each assignment that still fits" : "every assignment"}`;
  const lost = [...dropped].map((key) => `entries.${key}`);
  return edited(draft, { ...changes, DefaultCPUSet: defaultCpus }, step, lost);
}

/** Its key in the file's entries. */
function keyOf({ podUid, container }: CpuAssignment): string {
  return podUid ?? container ?? "";
}

type Blocks = readonly { readonly NUMAAffinity: readonly bigint[] | null }[] | null;

/** Joins groups of NUMA nodes that overlap. Each pod keeps its memory, and some lose their narrower affinity. */
export function withGroupsJoined(draft: Draft): Draft {
  const state = draft.layout.view(draft.content);
  if (state.kind !== "memory" || overlapFaults(state).length === 0) return draft;
  const groupOf = new Map<number, number[]>();
  for (const { numaNodes } of state.assignments) {
    const group = union(numaNodes.map((id) => groupOf.get(id) ?? [id]));
    for (const id of group) groupOf.set(id, group);
  }

  const lost = new Set<string>();
  const widen = <Held extends Blocks>(podUid: string, blocks: Held): Held =>
    (blocks?.map((block) => {
      const group = groupOf.get(Number(block.NUMAAffinity?.[0]));
      if (!group || group.length === block.NUMAAffinity?.length) return block;
      lost.add(`entries.${podUid}.numaAffinity`);
      return { ...block, NUMAAffinity: group.map(BigInt) };
    }) ?? null) as Held;
  const { Entries, PodEntries } = draft.content as MemoryContent;
  const changes = {
    Entries: mapValues(Entries, (containers, uid) => mapValues(containers, (blocks) => widen(uid, blocks))),
    PodEntries: mapValues(PodEntries, (pod, uid) => ({ ...pod, MemoryBlocks: widen(uid, pod.MemoryBlocks) })),
  };
  return edited(draft, changes, "join the groups of NUMA nodes that overlap", [...lost]);
}

function mapValues<T>(
  map: ReadonlyMap<string, T> | null | undefined,
  change: (value: T, key: string) => T,
): Map<string, T> | null {
  return map ? new Map(Array.from(map, ([key, value]) => [key, change(value, key)])) : null;
}
