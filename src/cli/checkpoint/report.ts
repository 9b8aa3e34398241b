import { type ChecksumResult, FILE_NAMES, type Reading } from "../../state-files/reading.ts";
import { renderTable } from "../shared/output.ts";

/** What a command found, in both output formats. The lines are escaped when they are printed. */
export interface Report {
  readonly good: boolean;
  readonly json: object;
  readonly lines: readonly string[];
}

const LABEL_WIDTH = 13;

/** `Label:  value` lines. A fact without a value is left out. */
export function facts(...pairs: readonly (readonly [label: string, value: string | undefined])[]): string[] {
  return pairs.flatMap(([label, value]) => (value === undefined ? [] : [`${`${label}:`.padEnd(LABEL_WIDTH)}${value}`]));
}

/** Ends a report with its verdict. */
export function withVerdict({ good, json, lines }: Report): Report {
  return { good, json, lines: [...lines, "", ...facts(["Result", good ? "good" : "BAD"])] };
}

/** A titled list after an empty line; nothing if there are no items. */
export function section(title: string, items: readonly string[], bullet = "- "): string[] {
  return items.length > 0 ? ["", `${title}:`, ...items.map((item) => `  ${bullet}${item}`)] : [];
}

export function table(header: readonly string[], rows: readonly (readonly string[])[], ifEmpty?: string): string[] {
  if (rows.length > 0) return ["", ...renderTable(header, rows).split("\n")];
  return ifEmpty ? ["", ifEmpty] : [];
}

const CHECKSUM_WORDS: Record<ChecksumResult, string> = {
  verified: "verified",
  mismatch: "MISMATCH",
  unverifiable: "NOT VERIFIED (0 or absent)",
};

/** How all three commands say what a file is. */
export function headingOf(path: string, reading: Reading): Omit<Report, "good"> {
  const what = facts(["File", path], ["Kind", reading.kind ? FILE_NAMES[reading.kind] : "unknown"]);
  if (reading.status !== "readable") {
    const lines = [...what, ...facts(["Content", `${reading.status}: ${reading.cause}`])];
    return { json: { path, ...reading, kind: reading.kind ?? "unknown" }, lines };
  }
  const { state: _state, notes: _notes, refusals: _refusals, ...heading } = reading;
  const { generation, confirmedGenerations, checksum, legacyChecksum } = heading;
  const details = facts(
    ["Generation", checksum === "verified" ? confirmedGenerations.join(" or ") : `${generation}, by its shape`],
    ["Checksum", CHECKSUM_WORDS[checksum]],
    ["Older copy", legacyChecksum && CHECKSUM_WORDS[legacyChecksum]],
  );
  return { json: { path, ...heading }, lines: [...what, ...details] };
}
