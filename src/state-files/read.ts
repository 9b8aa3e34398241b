// From a state file's bytes to what it says: its kind, the layout that suits it best, and its checksum.
import { attempt, NodeallocError } from "../support/errors.ts";
import { byteOrderMarkOf, decodeText } from "../support/text.ts";
import { contentFaults } from "./content-faults.ts";
import { JsonReader, reformatJson } from "./go/json-reader.ts";
import { foldKey } from "./go/types.ts";
import { encode } from "./go/write.ts";
import { CPU_LAYOUTS } from "./layouts/cpu.ts";
import { DRA_LAYOUTS } from "./layouts/dra.ts";
import { convert, type Layout, type Opened } from "./layouts/layout.ts";
import { MEMORY_LAYOUTS } from "./layouts/memory.ts";
import { NETWORK_LAYOUTS } from "./layouts/network.ts";
import { MAX_BYTES, TOO_LARGE } from "./load.ts";
import {
  type ChecksumResult,
  type DraClaim,
  FILE_NAMES,
  type Reading,
  type State,
  type StateKind,
  type StateOf,
} from "./reading.ts";

/** Stands for the bytes of a file that is not there. */
export const MISSING = new NodeallocError("damaged", "it does not exist");

/** Its CPU lists cost far more to read than their bytes suggest. With 1,000 pinned pods it has about 130 kB. */
const MAX_CPU_FILE_LENGTH = 1024 * 1024;

export const LAYOUTS: Record<StateKind, readonly Layout[]> = {
  dra: DRA_LAYOUTS,
  cpu: CPU_LAYOUTS,
  memory: MEMORY_LAYOUTS,
  network: NETWORK_LAYOUTS,
};

/** What one part of a file holds, by the layout that suits it best. */
export interface Part {
  readonly opened: Opened;
  readonly checksum: ChecksumResult;
  readonly confirmedGenerations: readonly string[];
}

/** A file's bytes, tried against the layouts of its kind. Each layout is tried once, and only when asked for. */
export class StateFile {
  readonly text: string = "";
  readonly kind: StateKind | undefined;
  /** What happened to the bytes in transit. We read past it; the file's owner would not. */
  readonly defect: string | undefined;
  /** Why no layout can be tried at all. */
  readonly failure: NodeallocError | undefined;
  readonly root: RootKeys = new Map();
  readonly #attempts = new Map<Layout, Opened | NodeallocError>();

  /** Takes the bytes, or why there are none. `fallbackKind` counts only when the content does not tell. */
  constructor(bytes: Uint8Array | NodeallocError, fallbackKind?: StateKind) {
    this.kind = fallbackKind;
    if (bytes instanceof NodeallocError || bytes.length > MAX_BYTES) {
      this.failure = bytes instanceof NodeallocError ? bytes : new NodeallocError("unsupported", TOO_LARGE);
      return;
    }
    this.text = decodeText(bytes);
    const mark = byteOrderMarkOf(bytes);
    if (mark)
      this.defect = mark === "utf-8" ? "it starts with a byte order mark" : "it is encoded as UTF-16, not UTF-8";
    const root = attempt(() => rootKeysOf(this.text));
    if (root instanceof NodeallocError) {
      this.kind = kindOfRemnant(this.text) ?? fallbackKind;
      this.failure = blankness(this.text) ?? root;
      return;
    }
    this.kind = kindOfRoot(root) ?? fallbackKind;
    if (this.kind === "cpu" && this.text.length > MAX_CPU_FILE_LENGTH) {
      this.failure = new NodeallocError("unsupported", "it is larger than 1 MiB, which no CPU manager's file is");
      return;
    }
    this.root = root;
    const compact = this.#compactIfOnlyThatVerifies();
    if (compact !== undefined) {
      this.text = compact;
      this.defect = "it was reformatted, and its checksum covers the exact text of the vendor parameters";
      this.#attempts.clear();
    }
  }

  get layouts(): readonly Layout[] {
    return this.kind ? LAYOUTS[this.kind] : [];
  }

  /** In the order of `generations`. */
  layoutsOf(generations: readonly string[]): Layout[] {
    return generations.flatMap((name) => this.layouts.filter(({ generation }) => generation === name));
  }

  /** How the file is wrapped, by the tests that kubelet makes. */
  get wrapping(): Layout["wrapping"] {
    if (this.kind === "dra") return this.root.has("data") ? "envelope" : "struct";
    const isSet = (key: string): boolean => !/^(?:""|0|null)$/.test(this.root.get(key) ?? "null");
    return this.kind !== "network" && (isSet("data") || isSet("datachecksum")) ? "dual" : "struct";
  }

  open(layout: Layout): Opened | NodeallocError {
    const result = this.failure ?? this.#attempts.get(layout) ?? attempt(() => layout.open(this.text));
    this.#attempts.set(layout, result);
    return result;
  }

  /** The part that counts or, with `"struct"`, what older kubelets make of a dual file. */
  part(wrapping = this.wrapping): Part | NodeallocError {
    return this.#bestOf(this.layouts.filter((layout) => layout.wrapping === wrapping));
  }

  /** A dual file's copy for older kubelets, by the one layout in which it is written. */
  legacyPart(): Part | NodeallocError | undefined {
    return this.wrapping === "dual" ? this.#bestOf(this.layouts.flatMap(({ legacy }) => legacy ?? [])) : undefined;
  }

  #bestOf(layouts: readonly Layout[]): Part | NodeallocError {
    const rareLast = layouts.toSorted((a, b) => Number(a.rare ?? false) - Number(b.rare ?? false));
    const results = rareLast.map((layout) => this.open(layout));
    const decoded = results.filter((result): result is Opened => !(result instanceof NodeallocError));
    const confirmed = decoded.filter(({ stored, computed }) => stored === computed);
    const closest = closestInShape(confirmed.length > 0 ? confirmed : decoded);
    const [opened] = closest;
    if (!opened) return this.failure ?? (results[0] as NodeallocError | undefined) ?? UNKNOWN_KIND;
    if (confirmed.length === 0) {
      return { opened, checksum: opened.stored === 0n ? "unverifiable" : "mismatch", confirmedGenerations: [] };
    }
    return { opened, checksum: "verified", confirmedGenerations: closest.map(({ layout }) => layout.generation) };
  }

  #compactIfOnlyThatVerifies(): string | undefined {
    if (this.kind !== "dra" || this.wrapping !== "struct" || !this.text.includes("structuredData")) return undefined;
    const asItStands = this.part();
    if (asItStands instanceof NodeallocError || asItStands.checksum === "verified") return undefined;
    const compact = reformatJson(this.text, "");
    const { stored, computed } = asItStands.opened.layout.open(compact);
    return stored === computed ? compact : undefined;
  }
}

const UNKNOWN_KIND = new NodeallocError(
  "unsupported",
  "it is JSON, but not a state file of kubelet's DRA, CPU or memory manager or of Katalyst's network plugin",
);

function closestInShape(candidates: readonly Opened[]): Opened[] {
  const distance = ({ unknownKeys, absentKeys }: Opened): number => unknownKeys.size * 2 ** 32 + absentKeys;
  const least = Math.min(...candidates.map(distance));
  return candidates.filter((candidate) => distance(candidate) === least);
}

function blankness(text: string): NodeallocError | undefined {
  if (/[^\0\s]/.test(text)) return undefined;
  return new NodeallocError("damaged", text.includes("\0") ? "it holds only zero bytes" : "it is empty");
}

/** The source text of each key of the root, by folded name. */
type RootKeys = ReadonlyMap<string, string>;

/** Checks the syntax of the whole text. A root that is no object has no keys. */
function rootKeysOf(text: string): RootKeys {
  const json = new JsonReader(text);
  const keys = new Map<string, string>();
  if (json.peek() === "{") json.object((key) => keys.set(foldKey(key), json.source()));
  else json.source();
  json.end();
  return keys;
}

function kindOfRoot(root: RootKeys): StateKind | undefined {
  // Kubelet wraps other checkpoints in a `data` key too, so only what is inside tells.
  const data = root.get("data") ?? "";
  const dual = root.has("datachecksum");
  if (root.has("pod_entries")) return "network";
  if (root.has("defaultcpuset") || (dual && /"defaultCpuSet\\"/i.test(data))) return "cpu";
  if (root.has("machinestate") || (dual && /"machineState\\"/i.test(data))) return "memory";
  if (data.startsWith('"') && /"(?:DRACheckpoint|ClaimInfoStateList)\\"/.test(data)) return "dra";
  if (root.has("version") && root.has("checksum") && root.size === (root.has("entries") ? 3 : 2)) return "dra";
  return /"ClaimUID"/.test(root.get("entries") ?? "") ? "dra" : undefined;
}

/** For text that is not valid JSON: each writer starts its file in its own way. */
function kindOfRemnant(text: string): StateKind | undefined {
  const head = text.slice(0, 1000).replace(/\s/g, "");
  if (/^\{(?:"Data":"\{\\"kind\\":\\"DRA|"version":"v1","(?:entries":\[|checksum"))/.test(head)) return "dra";
  const [, second, firstOfState] = /^\{"policyName":"\w*","(\w+)"(?::\{"(.))?/.exec(head) ?? [];
  if (second?.toLowerCase() === "defaultcpuset") return "cpu";
  if (second !== "machineState" || firstOfState === undefined) return undefined;
  if (head.includes('"egress_state"')) return "network";
  return head.includes('"numberOfAssignments"') ? "memory" : undefined;
}

/** Says what a state file holds. With `expected`, a file of another kind is unsupported. Never throws. */
export function readStateFile<K extends StateKind>(bytes: Uint8Array, expected?: K): Reading<StateOf<K>>;
export function readStateFile(bytes: Uint8Array, expected?: StateKind): Reading {
  const file = new StateFile(bytes, expected);
  if (expected && file.kind && file.kind !== expected) {
    const cause = `it has the content of a ${FILE_NAMES[file.kind]}, not of a ${FILE_NAMES[expected]}`;
    return { status: "unsupported", kind: file.kind, cause };
  }
  return readingOf(file);
}

export function readingOf(file: StateFile): Reading {
  const { kind } = file;
  const part = file.part();
  if (part instanceof NodeallocError) {
    const foreign = !file.failure && !kindOfRoot(file.root);
    return { status: part.code === "damaged" && !foreign ? "damaged" : "unsupported", kind, cause: part.message };
  }
  const { opened, checksum, confirmedGenerations } = part;
  const state = opened.layout.view(opened.value);
  const unknownFormat = unknownFormatOf(file, part, state);
  if (unknownFormat) return { status: "unsupported", kind, cause: unknownFormat };

  const legacy = file.legacyPart();
  const refusals = [...(file.defect ? [file.defect] : []), ...contentFaults(state)];
  const owner = kind === "network" ? "Katalyst" : "Kubelet";
  const notes = [
    ...refusals.map((reason) => `${owner} would refuse the file as it stands: ${reason}.`),
    ...checksumNotes(part),
    ...(opened.unknownKeys.size > 0 ? [`These keys are unknown, and not shown: ${unknownKeysOf(part)}.`] : []),
    ...(legacy ? legacyNotes(part, legacy) : []),
  ];
  return {
    status: "readable",
    kind: state.kind,
    generation: opened.layout.generation,
    confirmedGenerations,
    checksum,
    ...(legacy && { legacyChecksum: legacy instanceof NodeallocError ? "mismatch" : legacy.checksum }),
    refusals,
    notes,
    state,
  };
}

/** A layout that we do not know decodes all the same, to nothing. That must not pass for "nothing is assigned". */
function unknownFormatOf(file: StateFile, part: Part, state: State): string | undefined {
  const { layout, unknownKeys, absentKeys } = part.opened;
  const verified = part.checksum === "verified";
  if (!verified && !kindOfRoot(file.root)) return `it is JSON, but lacks the keys of a ${FILE_NAMES[state.kind]}`;
  if (unknownKeys.size === 0) return undefined;
  const keys = `keys that no known layout has (${unknownKeysOf(part)})`;
  if (layout.wrapping === "struct") {
    return verified
      ? undefined
      : `it has ${keys}, and none confirms its checksum: another release wrote it, or it is damaged`;
  }
  // The checksum of a string holds for any layout, so here the shape has to tell.
  return verified && mayHideUse(state, absentKeys) ? `it has ${keys}, which may hold what it seems to lack` : undefined;
}

function mayHideUse(state: State, absentKeys: number): boolean {
  if (state.kind !== "dra") return state.policy.toLowerCase() !== "none" && state.assignments.length === 0;
  const isHollow = ({ uid, drivers }: DraClaim): boolean => uid === "" || drivers.length === 0;
  return absentKeys > 0 && (state.claims.length === 0 || state.claims.some(isHollow));
}

function unknownKeysOf({ opened }: Part): string {
  const keys = [...opened.unknownKeys.keys()];
  const shown = keys.slice(0, 5).map((key) => JSON.stringify(key.slice(0, 60)));
  return `${shown.join(", ")}${keys.length > shown.length ? ", ..." : ""}`;
}

function checksumNotes({ checksum, opened }: Part): string[] {
  if (checksum === "verified") return [];
  if (checksum === "unverifiable") return ["The file has no checksum, so its content is unconfirmed."];
  const figures = `${opened.stored}, but the content gives ${opened.computed} as ${opened.layout.generation}`;
  return [`The stored checksum is ${figures}. No layout confirms the content.`];
}

function legacyNotes(main: Part, legacy: Part | NodeallocError): string[] {
  if (legacy instanceof NodeallocError) return [`The copy for kubelets before 1.37 is unreadable: ${legacy.message}.`];
  const notes = [];
  if (legacy.checksum !== "verified") notes.push("The copy for kubelets before 1.37 is not confirmed by its checksum.");
  if (!halvesAgree(main, legacy)) notes.push('The copy for kubelets before 1.37 differs from "data", which is shown.');
  return notes;
}

/** Whether both halves say the same about everything that the older one has a place for. */
export function halvesAgree(main: Part, legacy: Part): boolean {
  const { content } = legacy.opened.layout;
  const asLegacy = ({ opened }: Part): string => {
    const { value } = convert(encode(opened.layout.content, opened.value, "drop"), content);
    return encode(content, { ...(value as object), Checksum: 0n });
  };
  return attempt(() => asLegacy(main) === asLegacy(legacy)) === true;
}
