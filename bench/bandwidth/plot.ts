import { DIRECTIONS } from "../../src/resources/bandwidth/rate.ts";
import { RATES, SECONDS, SHAPERS, type Transfer } from "./throughput.ts";

const PANEL = { width: 220, height: 150, gapX: 30, gapY: 60, left: 70, top: 80 };
const COLOURS = { nodealloc: "#0072b2", "CNI plugin": "#d55e00" };

const text = (x: number, y: number, content: string, more = 'text-anchor="middle"') =>
  `<text x="${x}" y="${y.toFixed(1)}" ${more}>${content}</text>`;

/** One panel for each rate and direction, on a logarithmic scale that all of them share. */
export function plot(transfers: readonly Transfer[]): string {
  const { width, height, gapX, gapY, left, top } = PANEL;
  const [floor, ceiling] = [1, Math.ceil(Math.log10(Math.max(200, ...transfers.flatMap((each) => each.seconds))))];
  const x = (index: number) => 15 + (index * (width - 30)) / (SECONDS - 1);
  const y = (percent: number) => (height * (ceiling - Math.max(Math.log10(percent), floor))) / (ceiling - floor);
  const decades = Array.from({ length: ceiling - floor + 1 }, (_, step) => 10 ** (floor + step));

  const line = ({ shaper, seconds }: Transfer) => {
    const points = seconds.map((percent, index) => `${x(index)},${y(percent).toFixed(1)}`).join(" ");
    const dashes = shaper === "nodealloc" ? "" : ' stroke-dasharray="5 3"';
    return `<polyline points="${points}" fill="none" stroke="${COLOURS[shaper]}" stroke-width="2"${dashes}/>`;
  };
  const panels = DIRECTIONS.flatMap((direction, row) =>
    RATES.flatMap((rate, column) => [
      `<g transform="translate(${left + column * (width + gapX)} ${top + row * (height + gapY)})">`,
      text(width / 2, -8, `${rate} ${direction}`, 'text-anchor="middle" font-weight="bold"'),
      ...decades.map((at) => `<path d="M0 ${y(at).toFixed(1)}h${width}" stroke="${at === 100 ? "#888" : "#e4e4e4"}"/>`),
      ...(column === 0 ? decades.map((at) => text(-6, y(at) + 4, `${at}%`, 'text-anchor="end"')) : []),
      ...Array.from({ length: SECONDS }, (_, index) => text(x(index), height + 16, `${index + 1} s`)),
      ...transfers.filter((each) => each.rate === rate && each.direction === direction).map(line),
      "</g>",
    ]),
  );
  const [fullWidth, fullHeight] = [left + RATES.length * (width + gapX), top + 2 * height + gapY + 30];
  return [
    `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 ${fullWidth} ${fullHeight}" font-family="sans-serif" font-size="12">`,
    '<rect width="100%" height="100%" fill="#fff"/>',
    text(left, 24, "Received in each second, as a share of the cap (log scale, floor 10%)", 'font-size="15"'),
    ...SHAPERS.map((shaper, index) =>
      text(left + 110 * index, 46, shaper, `fill="${COLOURS[shaper]}" font-weight="bold"`),
    ),
    ...panels,
    "</svg>\n",
  ].join("\n");
}
