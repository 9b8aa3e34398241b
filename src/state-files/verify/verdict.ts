import type { NumaTopology } from "../../numa-topology.ts";
import { policyNamed } from "../content-faults.ts";
import { readingOf } from "../read.ts";
import type { Readable, Reading, State } from "../reading.ts";
import { MISSING, type StateFile } from "../state-file.ts";
import { type Load, loadAs, releasesThatLoad } from "./kubelet-load.ts";
import { type KubeletRelease, NEWEST_KNOWN_MINOR } from "./kubelet-readers.ts";
import { differsWithinGroups, tableFaults } from "./memory-tables.ts";

/** What the file has to suit. Whatever is left out is not checked. */
export interface Target {
  readonly kubelet?: KubeletRelease;
  /** The policy that kubelet is configured with, in its own spelling. */
  readonly policy?: string;
  readonly machine?: NumaTopology;
}

export interface Verdict {
  readonly reading: Reading;
  /** Why the file is bad for the target. Empty if it is good. */
  readonly problems: readonly string[];
  /** Whether `target.kubelet` would start on it. Absent if none was named or we cannot tell. */
  readonly loads?: boolean;
  /** Absent unless this is a memory file and `target.machine` was given. */
  readonly fitsMachine?: boolean;
  /** The kubelet releases that load it, whatever the target. Absent for Katalyst's file. */
  readonly loadedBy?: readonly string[];
  readonly notes: readonly string[];
}

/** With no kubelet named, a file is good when its checksum confirms it; with one, when that kubelet loads it. */
export function judge(file: StateFile, target: Target): Verdict {
  const reading = readingOf(file);
  const kind = file.kind === "network" ? undefined : file.kind;
  if (file.failure === MISSING) {
    const notes = kind ? ["Kubelet starts without the file, and forgets what it held."] : [];
    return { reading, problems: [MISSING.message], loads: kind && target.kubelet && true, notes };
  }
  const load = kind && target.kubelet && loadAs(file, kind, target.kubelet);
  if (reading.status !== "readable") {
    const loads = load?.loads;
    // An older kubelet does not look at the half of a dual file that we could not read.
    if (load?.loads && load.state.kind !== "dra") return judgeState(reading, load.state, target, load, [reading.cause]);
    const notes = loads ? ["This kubelet would start on it, as if no claim had ever been prepared."] : [];
    return { reading, problems: [reading.cause], loads, notes };
  }
  const notes = [...reading.notes, ...(load?.loads && target.kubelet ? caveats(reading, load, target) : [])];
  if (reading.state.kind === "memory" && reading.state.nodes.length > 0 && !target.machine) {
    notes.push("The tables were not compared with the machine: on the node, add --sysfs-dir /sys.");
  }
  if (!kind && target.kubelet) notes.push("Kubelet does not read Katalyst's file, so the version was not used.");
  const verdict = judgeState(reading, load?.loads ? load.state : reading.state, target, load, notes);
  return { ...verdict, loadedBy: kind && releasesThatLoad(file, kind) };
}

function judgeState(reading: Reading, state: State, target: Target, load: Load | undefined, notes: string[]): Verdict {
  const ofPolicy = policyFaults(state, target.policy);
  const ofMachine = state.kind === "memory" && target.machine ? tableFaults(state, target.machine) : undefined;
  const ofSetting = [...ofPolicy, ...(ofMachine ?? [])];
  return {
    reading,
    problems: [...new Set([...fileFaults(reading, load), ...ofSetting])],
    loads: load?.loads && ofSetting.length === 0,
    fitsMachine: ofMachine && ofMachine.length === 0,
    notes,
  };
}

function fileFaults(reading: Reading, load: Load | undefined): readonly string[] {
  if (load && !load.loads) return load.reasons;
  if (reading.status !== "readable" || reading.checksum === "verified") return [];
  if (load && load.state.kind !== "dra") return [];
  if (load) return ["the checksum is absent, and kubelet would take the file for one without claims"];
  return [reading.checksum === "mismatch" ? "the checksum does not match the content" : "the checksum is 0 or absent"];
}

function policyFaults(state: State, policy: string | undefined): string[] {
  if (policy === undefined || (state.kind !== "cpu" && state.kind !== "memory") || state.policy === policy) return [];
  return [`the file's policy is ${JSON.stringify(state.policy)}, and kubelet is configured with "${policy}"`];
}

/** What a "loads" rests on that we could not check, and what kubelet would drop on the way. */
function caveats({ state }: Readable, load: Load & { loads: true }, { kubelet, policy }: Target): string[] {
  const notes: string[] = [];
  if (kubelet && kubelet.minor > NEWEST_KNOWN_MINOR) {
    notes.push(`Releases after 1.${NEWEST_KNOWN_MINOR} are not known; this verdict is that release's.`);
  }
  const loaded = load.state;
  if ((loaded.kind !== "cpu" && loaded.kind !== "memory") || state.kind === "dra") return notes;
  if (policy === undefined) notes.push(policyCaveat(loaded.kind, loaded.policy));
  const isPodLevel = ({ container }: { container?: string }): boolean => container === undefined;
  if (state.assignments.some(isPodLevel) && !loaded.assignments.some(isPodLevel)) {
    notes.push("This kubelet ignores the pod-level assignments, and drops them at its next write.");
  }
  if (loaded.kind === "cpu") {
    if (loaded.policy === "static") notes.push("The CPU sets were not compared with the machine or the reserved CPUs.");
    if (load.generation === "v1" && loaded.assignments.length > 0) {
      notes.push("From 1.18 on, kubelet converts v1 entries only if the runtime still knows each container.");
    }
  } else if (loaded.policy === "Static" && differsWithinGroups(loaded)) {
    notes.push("The tables add up by group of NUMA nodes only. A kubelet that compares node by node refuses them.");
  }
  return notes;
}

function policyCaveat(kind: "cpu" | "memory", policy: string): string {
  const spelling = policyNamed(kind, policy);
  return spelling === policy
    ? `Kubelet must be configured with the policy "${policy}" (check it with --policy).`
    : `Kubelet spells the policy "${spelling}" and refuses "${policy}": check and mend it with --policy ${spelling}.`;
}
