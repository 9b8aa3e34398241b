// Whether a state file is good for a kubelet release, its configuration and its machine.
import type { NumaTopology } from "../../linux/numa-topology.ts";
import { NodeallocError } from "../../support/errors.ts";
import { quote } from "../../support/safe-text.ts";
import { type CpuSettings, contentFaults, cpuSetFaults, policyNamed } from "../content-faults.ts";
import type { Opened } from "../layouts/layout.ts";
import { MISSING, readingOf, type StateFile } from "../read.ts";
import { FILE_NAMES, type Readable, type Reading, type State } from "../reading.ts";
import {
  FIRST_POD_LEVEL_MINOR,
  type KubeletKind,
  type KubeletRelease,
  NEWEST_KNOWN_MINOR,
  READERS,
  type Reader,
  readerOf,
} from "./kubelet-readers.ts";
import { differsWithinGroups, overlapFaults, tableFaults } from "./memory-tables.ts";

/** What the file has to suit. Whatever is left out is not checked. */
export interface Target {
  readonly kubelet?: KubeletRelease;
  /** The policy that kubelet is configured with, in its own spelling. */
  readonly policy?: string;
  readonly machine?: NumaTopology;
  readonly cpus?: CpuSettings;
}

export interface VerifyResult {
  readonly reading: Reading;
  /** Why the file is bad for the target. Empty if it is good. */
  readonly problems: readonly string[];
  /** Whether `target.kubelet` would start on it. Absent if none was named or we cannot tell. */
  readonly loads?: boolean;
  /** Absent unless this is a memory or CPU file, and the machine was given. */
  readonly fitsMachine?: boolean;
  /** The kubelet releases that load it, whatever the target. Absent for Katalyst's file. */
  readonly loadedBy?: readonly string[];
  readonly notes: readonly string[];
}

/** With no kubelet named, a file is good when its checksum confirms it; with one, when that kubelet loads it. */
export function judge(file: StateFile, target: Target): VerifyResult {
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
  const notes = [...reading.notes, ...(load?.loads ? caveats(reading, load, target) : [])];
  if (reading.state.kind === "memory" && reading.state.nodes.length > 0 && !target.machine) {
    notes.push("The tables were not compared with the machine: on the node, add --sysfs-dir /sys.");
  }
  if (!kind && target.kubelet) notes.push("Kubelet does not read Katalyst's file, so the version was not used.");
  const verified = judgeState(reading, load?.loads ? load.state : reading.state, target, load, notes);
  return { ...verified, loadedBy: kind && releasesThatLoad(file, kind) };
}

function judgeState(
  reading: Reading,
  state: State,
  target: Target,
  load: Load | undefined,
  notes: string[],
): VerifyResult {
  const ofPolicy = policyFaults(state, target.policy);
  const ofMachine = machineFaults(state, target);
  const ofSetting = [...ofPolicy, ...(ofMachine ?? [])];
  const ofFile = fileFaults(reading, load);
  return {
    reading,
    problems: [...new Set([...ofFile, ...ofSetting])],
    loads: load && ofSetting.some((fault) => !ofFile.includes(fault)) ? false : load?.loads,
    fitsMachine: ofMachine && ofMachine.length === 0,
    notes,
  };
}

function machineFaults(state: State, { machine, cpus }: Target): string[] | undefined {
  if (state.kind === "memory") return machine && tableFaults(state, machine);
  return state.kind === "cpu" && cpus ? cpuSetFaults(state, cpus) : undefined;
}

function fileFaults(reading: Reading, load: Load | undefined): readonly string[] {
  if (load && !load.loads) return load.reasons;
  if (reading.status !== "readable") return [];
  if (reading.checksum === "verified")
    return !load && reading.state.kind === "memory" ? overlapFaults(reading.state) : [];
  if (load && load.state.kind !== "dra") return [];
  if (load) return ["the checksum is absent, and kubelet would take the file for one without claims"];
  return [reading.checksum === "mismatch" ? "the checksum does not match the content" : "the checksum is 0 or absent"];
}

function policyFaults(state: State, policy: string | undefined): string[] {
  if (policy === undefined || (state.kind !== "cpu" && state.kind !== "memory") || state.policy === policy) return [];
  return [`the file's policy is ${quote(state.policy)}, and kubelet is configured with "${policy}"`];
}

/** What a "loads" rests on that we could not check, and what kubelet would drop on the way. */
function caveats({ state }: Readable, load: Load & { loads: true }, { kubelet, policy, cpus }: Target): string[] {
  const notes: string[] = [];
  if (kubelet && kubelet.minor > NEWEST_KNOWN_MINOR) {
    notes.push(`Releases after 1.${NEWEST_KNOWN_MINOR} are not known; this result is that release's.`);
  }
  const loaded = load.state;
  if ((loaded.kind !== "cpu" && loaded.kind !== "memory") || state.kind === "dra") return notes;
  if (policy === undefined) notes.push(policyCaveat(loaded.kind, loaded.policy));
  const isPodLevel = ({ container }: { container?: string }): boolean => container === undefined;
  if (state.assignments.some(isPodLevel) && !loaded.assignments.some(isPodLevel)) {
    notes.push("This kubelet ignores the pod-level assignments, and drops them at its next write.");
  }
  if (loaded.kind === "cpu") {
    if (loaded.policy === "static" && !cpus?.online) {
      notes.push("The CPU sets were not compared with the machine: on the node, add --sysfs-dir /sys.");
    }
    if (loaded.policy === "static" && !cpus?.reserved) {
      notes.push("The CPU sets were not compared with kubelet's reserved CPUs: add --reserved-cpus.");
    }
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
    : `Kubelet spells the policy "${spelling}" and refuses "${policy}": check and repair it with --policy ${spelling}.`;
}

type Load =
  /** `state` is what that kubelet makes of the file, which may be less than the file holds. */
  | { readonly loads: true; readonly state: State; readonly generation: string }
  /** `undefined` when we cannot tell. */
  | { readonly loads: false | undefined; readonly reasons: readonly string[] };

/** Goes through what one kubelet release does with the file at start, short of its configuration and machine. */
function loadAs(file: StateFile, kind: KubeletKind, release: KubeletRelease): Load {
  const reader = readerOf(kind, release);
  if (!reader) {
    const first = READERS[kind][0]?.from;
    return { loads: undefined, reasons: [`no layout of ${FILE_NAMES[kind]} is known from before 1.${first}`] };
  }
  if (file.defect) return { loads: false, reasons: [file.defect] };
  if (readsAsEmptyEnvelope(file, reader))
    return { loads: true, state: { kind: "dra", claims: [] }, generation: "1.32" };
  const opened = openAs(file, reader);
  if (!opened) return whyNotOpened(file, reader);
  const state = withoutIgnored(opened.layout.view(opened.value), release);
  const reasons = [...contentFaults(state), ...(state.kind === "memory" ? tableFaults(state) : [])];
  if (reasons.length === 0) return { loads: true, state, generation: opened.layout.generation };
  const byChance = state.kind === "memory" ? overlapFaults(state) : [];
  return { loads: reasons.every((reason) => byChance.includes(reason)) ? undefined : false, reasons };
}

/** The releases that load the file, such as `1.18 to 1.36`; empty if none does. */
function releasesThatLoad(file: StateFile, kind: KubeletKind): string[] {
  const loads = (minor: number, podLevel: boolean): boolean => loadAs(file, kind, { minor, podLevel }).loads === true;
  const spans: { from: number; to: number; condition: string }[] = [];
  for (const { from, to, podLevel } of READERS[kind]) {
    if (podLevel) continue;
    const off = loads(to, false);
    const on = kind === "dra" || from < FIRST_POD_LEVEL_MINOR ? off : loads(to, true);
    if (!off && !on) continue;
    const condition = on === off ? "" : ` ${on ? "with" : "without"} PodLevelResourceManagers`;
    const last = spans.at(-1);
    if (last?.to === from - 1 && last.condition === condition) last.to = to;
    else spans.push({ from, to, condition });
  }
  return spans.map(({ from, to, condition }) => `1.${from}${from === to ? "" : ` to 1.${to}`}${condition}`);
}

/** From 1.31 on kubelet decodes on top of a valid, empty checkpoint, so JSON with neither of its keys passes. */
function readsAsEmptyEnvelope(file: StateFile, reader: Reader): boolean {
  const isObject = !file.failure && file.text.trimStart().startsWith("{");
  return reader.accepts.includes("1.32") && isObject && !file.root.has("data") && !file.root.has("checksum");
}

function openAs(file: StateFile, reader: Reader): Opened | undefined {
  const accepted = file.layoutsOf(reader.accepts);
  // A reader that knows the dual form never falls back to the older half.
  const dualOnly = file.wrapping === "dual" && accepted.some(({ wrapping }) => wrapping === "dual");
  for (const layout of accepted) {
    if (dualOnly !== (layout.wrapping === "dual")) continue;
    const opened = file.open(layout);
    if (opened instanceof NodeallocError) continue;
    if (opened.stored === opened.computed) return opened;
    if (opened.stored === 0n && reader.unsigned?.includes(layout.generation)) return opened;
  }
  return undefined;
}

function whyNotOpened(file: StateFile, reader: Reader): Load {
  const seesOlderHalf = file.wrapping === "dual" && reader.to < NEWEST_KNOWN_MINOR;
  const part = file.part(seesOlderHalf ? "struct" : file.wrapping);
  const prefix = seesOlderHalf ? "it reads only the copy for kubelets before 1.37, and " : "";
  const refusal = (reason: string): Load => ({ loads: false, reasons: [`${prefix}${reason}`] });
  if (part instanceof NodeallocError) {
    return part.code === "damaged" ? refusal(part.message) : { loads: undefined, reasons: [part.message] };
  }
  if (part.checksum === "mismatch") return refusal("the checksum does not match the content");
  if (part.checksum === "unverifiable") return refusal("the checksum is 0 or absent");
  const accepted = reader.accepts.toSorted().join(", ");
  return refusal(
    `the file is intact, but of generation ${part.opened.layout.generation}, and this kubelet reads only ${accepted}`,
  );
}

function withoutIgnored(state: State, release: KubeletRelease): State {
  if (release.podLevel || state.kind === "dra" || state.kind === "network") return state;
  const assignments = state.assignments.filter(({ container }) => container !== undefined);
  return { ...state, assignments } as State;
}
