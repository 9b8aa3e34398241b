import { renderTable } from "../src/cli/shared/output.ts";

/** By the label of its row. */
export type Figures = Record<string, number>;

/** The runs of each column. */
export type Results = ReadonlyMap<string, readonly Figures[]>;

export function median(values: readonly number[]): number {
  const sorted = values.toSorted((a, b) => a - b);
  const middle = (sorted.length - 1) / 2;
  return ((sorted[Math.floor(middle)] ?? Number.NaN) + (sorted[Math.ceil(middle)] ?? Number.NaN)) / 2;
}

export async function millisecondsFor(work: () => Promise<unknown>): Promise<number> {
  const began = performance.now();
  await work();
  return performance.now() - began;
}

export function rounded(value: number): string {
  return value.toFixed(Number.isInteger(value) || value >= 100 ? 0 : value >= 10 ? 1 : 2);
}

/** Each cell is the median of a column's runs, with their range. */
export function renderFigures(results: Results): string {
  const columns = [...results.values()];
  const labels = new Set(columns.flat().flatMap(Object.keys));
  const cell = (values: number[]): string => {
    if (values.length === 0) return "";
    const range = values.length > 1 ? ` (${rounded(Math.min(...values))} to ${rounded(Math.max(...values))})` : "";
    return rounded(median(values)) + range;
  };
  const rows = [...labels].map((label) => [
    label,
    ...columns.map((runs) => cell(runs.flatMap((run) => run[label] ?? []))),
  ]);
  return renderTable(["", ...results.keys()], rows);
}
