import { attempt, invalid, NodeallocError } from "../../support/errors.ts";
import { contentFaults } from "../content-faults.ts";
import { isReadOnly } from "../dra-file.ts";
import { JsonReader } from "../go/json-reader.ts";
import type { Layout, Opened } from "../layouts/layout.ts";
import { halvesAgree, MISSING, type Part, StateFile } from "../read.ts";
import type { Reading } from "../reading.ts";
import { FIRST_POD_LEVEL_MINOR, readerOf } from "../verify/kubelet-readers.ts";
import { judge, type Target, type VerifyResult } from "../verify/verify.ts";
import { type Draft, inLayout, withCpuSetsFor, withGroupsJoined, withPolicy, withTablesFor } from "./edits.ts";

export interface RepairRequest extends Target {
  /** The JSON keys whose content the user agrees to lose. A key covers those inside it. */
  readonly acceptLoss?: readonly string[];
  /** Sign content that no checksum confirms. */
  readonly acceptUnverified?: boolean;
}

/** A file's new text, and what the user is told of it. */
export interface Rewrite extends Pick<Draft, "steps" | "lost"> {
  readonly text: string;
}

/** `rebuild` is for a DRA file whose content cannot be used. See `rebuildClaims`. */
export type Plan = Rewrite | "healthy" | "rebuild";

/** Works out the least change that makes the file good for the target, checked as any file is. Throws to refuse. */
export function planRepair(file: StateFile, verified: VerifyResult, request: RepairRequest): Plan {
  if (isHealthy(file, verified, request)) return "healthy";
  const source = chooseSource(file, verified, request);
  return source ? repair(file, withPolicy(source, request.policy), request) : "rebuild";
}

function isHealthy(file: StateFile, { problems, reading }: VerifyResult, { kubelet }: Target): boolean {
  if (problems.length > 0 || file.defect) return false;
  if (kubelet || reading.status !== "readable") return true;
  return (reading.legacyChecksum ?? "verified") === "verified" && reading.refusals.length === 0;
}

/** The content to start from; `undefined` if a DRA file has none that can be trusted. */
function chooseSource(file: StateFile, { reading }: VerifyResult, request: RepairRequest): Draft | undefined {
  if (file.kind === "network") throw invalid("Katalyst's files are read and verified only");
  const part = file.part();
  const main = reading.status === "readable" && !(part instanceof NodeallocError) ? part : undefined;
  if (main && isReadOnly(main.opened.layout) && !isEmptyAndIntact(main.opened)) {
    throw invalid("DRA files from before 1.31 are read and verified only: they lack the devices' names");
  }
  if (main?.checksum === "verified") return draftOf(main.opened);

  const prefersMain = main && request.acceptUnverified && !request.acceptLoss?.includes("data");
  const olderCopy = prefersMain ? undefined : intactOlderCopy(file, main);
  if (olderCopy) return olderCopy;
  if (main && request.acceptUnverified) return draftOf(main.opened, ["sign content that no checksum confirms"]);
  if (file.kind === "dra" && reading.status !== "unsupported") return undefined;
  throw invalid(whyNoSource(file, reading));
}

function intactOlderCopy(file: StateFile, main: Part | undefined): Draft | undefined {
  const legacy = file.legacyPart();
  if (!legacy || legacy instanceof NodeallocError || legacy.checksum !== "verified") return undefined;
  const holdsAll =
    main && halvesAgree(main, legacy) && inLayout(draftOf(main.opened), legacy.opened.layout).lost.length === 0;
  return draftOf(legacy.opened, ["take the content from the intact copy for older kubelets"], holdsAll ? [] : ["data"]);
}

function whyNoSource({ kind, failure }: StateFile, { status }: Reading): string {
  if (!kind) return "its content does not tell its kind; give it the name that kubelet uses";
  if (status === "unsupported") {
    const way = kind === "dra" ? "; if it is damaged, move it away and repair the missing file" : "";
    return `a file of an unknown layout is left as it is${way}`;
  }
  if (status === "readable") {
    return "a new checksum would hide any damage: look the content over with `inspect`, then add --accept-unverified";
  }
  const when = failure === MISSING ? "without the file" : "once the file is moved away";
  return `nothing else records these assignments, so they cannot be recovered: kubelet starts afresh ${when}`;
}

function isEmptyAndIntact({ layout, value, stored, computed }: Opened): boolean {
  const state = layout.view(value);
  return stored === computed && state.kind === "dra" && state.claims.length === 0;
}

function draftOf({ layout, value }: Opened, steps: string[] = [], lost: string[] = []): Draft {
  return { layout, content: value, steps, lost };
}

function repair(file: StateFile, source: Draft, request: RepairRequest): Rewrite {
  const attempts = candidateLayouts(file, source.layout, request).map((layout) => {
    const withCpuSets = withCpuSetsFor(inLayout(source, layout), request.cpus);
    const draft = withTablesFor(withGroupsJoined(withCpuSets), request.machine);
    const text = layout.write(draft.content);
    const written = new StateFile(Buffer.from(text), file.kind);
    const problems = [...contentFaults(layout.view(draft.content)), ...judge(written, request).problems];
    return { ...draft, text, problems };
  });
  const [best] = attempts.filter(({ problems }) => problems.length === 0).sort((a, b) => a.lost.length - b.lost.length);
  if (!best) throw invalid(`no rewrite repairs this: ${attempts.at(-1)?.problems[0] ?? "the kubelet is too old"}`);
  const unaccepted = best.lost.filter((key) => !request.acceptLoss?.some((outer) => `${key}.`.startsWith(`${outer}.`)));
  if (unaccepted.length > 0) {
    const keys = unaccepted.map((key) => JSON.stringify(key)).join(" and ");
    const mayHaveGate = unaccepted.includes("podEntries") && (request.kubelet?.minor ?? 0) >= FIRST_POD_LEVEL_MINOR;
    const gate = mayHaveGate ? " (or --pod-level-resource-managers, if that gate is on)" : "";
    throw invalid(
      `the repair would lose what ${keys} holds: to agree, add --accept-loss ${best.lost.join(",")}${gate}`,
    );
  }
  const steps = [...(file.defect ? ["write it as kubelet does: compact UTF-8"] : []), ...best.steps];
  if (steps.length === 0) steps.push("write the copy for older kubelets anew");
  return { text: best.text, steps, lost: best.lost };
}

/** The file's own layout first, so that a conversion is made only when it is needed. */
function candidateLayouts(file: StateFile, source: Layout, { kubelet }: Target): Layout[] {
  const own = file.wrapping === "dual" ? file.layouts.filter(({ wrapping }) => wrapping === "dual") : [source];
  const reader = kubelet && file.kind && file.kind !== "network" ? readerOf(file.kind, kubelet) : undefined;
  const accepted = file.layoutsOf(reader?.accepts ?? []);
  const writable = accepted.filter((layout) => !isReadOnly(layout));
  // A rare layout may hold less, and so would "repair" a fault in the content by losing it.
  const usual = writable.filter(({ rare }) => !rare);
  return [...new Set([...own, ...(usual.length > 0 ? usual : writable)])];
}

/** One value that differs, as JSON text. A side is absent where the file has no such path. */
export interface Change {
  readonly path: string;
  readonly before?: string;
  readonly after?: string;
}

/** Compares two files value by value, also inside their `data` strings. A line diff would show one long line. */
export function changesBetween(before: string, after: string): Change[] {
  const [old, fresh] = [valuesOf(before), valuesOf(after)];
  return [...new Set([...old.keys(), ...fresh.keys()])]
    .filter((path) => old.get(path) !== fresh.get(path))
    .map((path) => ({ path, before: old.get(path), after: fresh.get(path) }));
}

/** Empty for text that is not JSON. */
function valuesOf(text: string, root = ""): Map<string, string> {
  const values = new Map<string, string>();
  const json = new JsonReader(text);
  const walk = (path: string): void => {
    const first = json.peek();
    let children = 0;
    if (first === "[") json.array(() => walk(`${path}[${children++}]`));
    else if (first === "{") {
      json.object((key) => {
        children++;
        walk(/^[\w-]+$/.test(key) ? `${path}.${key}` : `${path}[${JSON.stringify(key)}]`);
      });
    } else if (first === '"' && /^\.data$/i.test(path)) {
      for (const [inner, value] of valuesOf(json.string(), path)) values.set(inner, value);
      return;
    } else {
      values.set(path, json.source());
      return;
    }
    if (children === 0) values.set(path, first === "[" ? "[]" : "{}");
  };
  return attempt(() => walk(root)) instanceof NodeallocError ? new Map() : values;
}
