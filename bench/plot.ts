import { median, type Results, rounded } from "./figures.ts";

const COLOURS = ["#888888", "#0072b2", "#56b4e9", "#d55e00", "#009e73"];
const [WIDTH, LABELS, LONGEST_BAR, BAR] = [720, 290, 380, 16];

export interface Drawn {
  /** Default: all but the references. */
  readonly rows?: RegExp;
  /** What the longest bar stands for, at least. By default each group has a scale of its own. */
  readonly full?: number;
}

/** One group of bars for each figure, on a scale that starts at zero. */
export function plot(results: Results, { rows = /^(?!Reference)/, full = 0 }: Drawn = {}): string {
  const columns = [...results];
  const labels = Object.keys(columns[0]?.[1][0] ?? {}).filter((label) => rows.test(label));
  const groupHeight = BAR * (columns.length + 1);
  const colour = (column: number): string => `fill="${COLOURS[column % COLOURS.length]}"`;
  const groups = labels.flatMap((label, group) => {
    const values = columns.map(([, runs]) => median(runs.flatMap((run) => run[label] ?? [])));
    const top = 40 + group * groupHeight;
    const bars = values.map((value, column) => {
      const [y, length] = [top + column * BAR, Math.round((LONGEST_BAR * value) / Math.max(full, ...values))];
      const bar = `<rect x="${LABELS}" y="${y}" width="${length}" height="${BAR - 2}" ${colour(column)}/>`;
      return `${bar}<text x="${LABELS + length + 5}" y="${y + BAR - 4}">${rounded(value)}</text>`;
    });
    return [`<text x="${LABELS - 10}" y="${top + groupHeight / 2 - 4}" text-anchor="end">${label}</text>`, ...bars];
  });
  return [
    `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 ${WIDTH} ${40 + labels.length * groupHeight}" font-family="sans-serif" font-size="12">`,
    '<rect width="100%" height="100%" fill="#fff"/>',
    ...columns.map(
      ([name], column) => `<text x="${20 + column * 170}" y="22" font-weight="bold" ${colour(column)}>${name}</text>`,
    ),
    ...groups,
    "</svg>\n",
  ].join("\n");
}
