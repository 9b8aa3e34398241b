// Checks the reader against a folder of files that others published, which is not part of this repository.
// See "Tests" in docs/state-files.md.
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { readStateFile, StateFile } from "./read.ts";

const folder = process.env.NODEALLOC_CHECKPOINT_VECTORS;

function index() {
  const [header, ...rows] = readFileSync(join(folder, "index.tsv"), "utf8").trimEnd().split("\n");
  const columns = header.split("\t");
  return rows.map((row) => Object.fromEntries(row.split("\t").map((cell, at) => [columns[at], cell])));
}

if (!folder) {
  test("published checkpoint files", ({ skip }) => {
    console.warn("NODEALLOC_CHECKPOINT_VECTORS is not set, so the published checkpoint files were not checked.");
    skip();
  });
} else {
  test.each(index())("$file gives its indexed result", (row) => {
    const bytes = readFileSync(join(folder, row.file));
    const reading = readStateFile(bytes);
    expect(reading.kind).toBe(row.kind);
    expect(reading.checksum === "verified").toBe(row.expected_valid === "yes");
    if (row.expected_valid === "yes") expect(reading.confirmedGenerations).toContain(row.generation);
    else if (reading.status === "readable") expect(reading.generation).toBe(row.generation);
    const legacy = new StateFile(bytes).legacyPart();
    expect(legacy ? (legacy.checksum === "verified" ? "yes" : "no") : "-").toBe(row.legacy_checksum_valid);
  });

  // Go wrote these, so they also show that we write what Go writes.
  const fromGo = index().filter((row) => row.origin === "generated");
  test.each(fromGo)("$file is written back byte for byte", (row) => {
    const bytes = readFileSync(join(folder, row.file));
    const file = new StateFile(bytes);
    const layout = file.layouts.find(({ generation }) => generation === row.generation);
    expect(layout.write(file.open(layout).value)).toBe(bytes.toString().trimEnd());
  });
}
