import {
  type CpuRange,
  difference,
  formatCpuList,
  intersection,
  MAX_CPUS,
  parseCpuList,
  parseCpuRanges,
  union,
} from "../linux/cpu-list.ts";
import { quote } from "../support/safe-text.ts";
import type { CpuAssignment, CpuState, State } from "./reading.ts";

/** `BestEffort` exists on Windows only. */
export const POLICIES = { cpu: ["none", "static"], memory: ["None", "Static", "BestEffort"] } as const;

/** What makes every kubelet refuse a file although its checksum is right, whatever the machine. */
export function contentFaults(state: State): string[] {
  if (state.kind === "dra" || state.kind === "network") return [];
  const faults = state.kind === "cpu" ? cpuFaults(state) : [];
  if (!policyNamed(state.kind, state.policy)) faults.push(`no release has the policy ${quote(state.policy)}`);
  return faults;
}

/** Kubelet's own spelling of a policy. */
export function policyNamed(kind: keyof typeof POLICIES, name: string): string | undefined {
  return POLICIES[kind].find((policy) => policy.toLowerCase() === name.toLowerCase());
}

function cpuFaults(state: CpuState): string[] {
  const shared = parseCpuList(state.defaultCpus);
  if (!shared) return [`the default CPU set ${quote(state.defaultCpus)} is not a CPU list`];
  const isStatic = state.policy === "static";
  if (isStatic && shared.length === 0 && state.assignments.length > 0) {
    return ["the default CPU set is empty although CPUs are assigned"];
  }
  const isShared = new Uint8Array(MAX_CPUS);
  for (const cpu of shared) isShared[cpu] = 1;
  const overlaps = ([low, high]: CpuRange): boolean => isShared.subarray(low, high + 1).includes(1);
  return state.assignments.flatMap((assignment) => {
    const ranges = parseCpuRanges(assignment.cpus);
    const subject = `the CPU set ${quote(assignment.cpus)} of ${holderOf(assignment)}`;
    if (!ranges) return [`${subject} is not a CPU list`];
    return isStatic && ranges.some(overlaps) ? [`${subject} overlaps the default set`] : [];
  });
}

export function holderOf({ podUid, container }: Pick<CpuAssignment, "podUid" | "container">): string {
  return [container !== undefined && `container ${container}`, podUid !== undefined && `pod ${podUid}`]
    .filter(Boolean)
    .join(" of ");
}

// Under the static policy kubelet compares the file's CPU sets with the machine and its reserved CPUs at each start.

/** Whatever is left out is not checked. */
export interface CpuSettings {
  readonly online?: readonly number[];
  readonly reserved?: readonly number[];
  /** The policy option `strict-cpu-reservation`, which keeps the reserved CPUs out of the default set. */
  readonly strict?: boolean;
}

/** The CPUs of these assignments, ascending. One that is no CPU list counts for none. */
export function cpusOf(assignments: readonly CpuAssignment[]): number[] {
  const isHeld = new Uint8Array(MAX_CPUS);
  for (const [low, high] of assignments.flatMap(({ cpus }) => parseCpuRanges(cpus) ?? []))
    isHeld.fill(1, low, high + 1);
  return [...isHeld.keys()].filter((cpu) => isHeld[cpu]);
}

/** Why kubelet would refuse the sets with these settings. */
export function cpuSetFaults(state: CpuState, { online, reserved = [], strict }: CpuSettings): string[] {
  const shared = parseCpuList(state.defaultCpus);
  // Kubelet fills an empty state in from the machine.
  if (state.policy !== "static" || !shared?.length) return [];
  const known = union([shared, cpusOf(state.assignments)]);
  const hint = strict
    ? ""
    : " (if kubelet has strict-cpu-reservation, add --strict-cpu-reservation and --reserved-cpus)";
  const faults: [cpus: number[], fault: string][] = [
    [online ? difference(known, online) : [], "in the file but not online on the machine"],
    [online ? difference(online, [...known, ...reserved]) : [], `online on the machine but not in the file${hint}`],
    strict
      ? [intersection(reserved, known), "strictly reserved, yet in the file"]
      : [difference(reserved, shared), "reserved, yet not in the default set"],
  ];
  return faults
    .filter(([cpus]) => cpus.length > 0)
    .map(([cpus, fault]) => `${cpus.length > 1 ? `CPUs ${formatCpuList(cpus)} are` : `CPU ${cpus} is`} ${fault}`);
}
