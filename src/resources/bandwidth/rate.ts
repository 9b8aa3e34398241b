import { invalid } from "../../support/errors.ts";
import { formatQuantity, parseQuantity } from "../../support/quantity.ts";

/** As the pod sees them. They are also the names of a NIC's capacities. */
export const DIRECTIONS = ["egress", "ingress"] as const;
export type Direction = (typeof DIRECTIONS)[number];

/** Below this a single packet takes over a second, and the figure is far more likely a slip of the unit. */
export const MIN_RATE = 10_000n;
const MAX_RATE = 10n ** 15n;

const WITH_UNIT = /^(\d{1,15}(?:\.\d{1,9})?) ?([kmgt])(i?)(b|bits?|bytes?)?(?:ps|\/s|\/sec|e)?$/i;

export function formatRate(rate: bigint): string {
  return formatQuantity(rate, "bitsPerSecond");
}

/** What someone who wrote `100m`, `100MB` or `100 Mbps` probably meant. */
function likelyMeaning(text: string): string | undefined {
  const [, figure, letter = "", binary, unit = ""] = WITH_UNIT.exec(text) ?? [];
  if (figure === undefined) return undefined;
  const prefix = letter.toUpperCase();
  const meant = figure + (binary ? `${prefix}i` : prefix.replace("K", "k"));
  if (meant === text) return undefined;
  if (unit === "B" || /^byte/i.test(unit)) {
    const inBits = formatRate(parseQuantity(meant) * 8n);
    return `rates are in bits per second, with no unit: write ${meant} if you meant bits, or ${inBits} if you meant bytes`;
  }
  if (text === `${figure}m`) return `a small m means thousandths: did you mean ${meant}?`;
  return `rates are in bits per second, with no unit: did you mean ${meant}?`;
}

/** Reads a bit rate from the configuration. Zero passes; the caller says whether it makes sense. */
export function parseRate(text: string): bigint {
  const refusal = (why: string) => invalid(`${JSON.stringify(text)} is not a usable rate; ${why}`);
  const hint = likelyMeaning(text);
  if (hint) throw refusal(hint);
  const rate = parseQuantity(text);
  if (rate < 0n) throw refusal("it is negative");
  if (rate > MAX_RATE) throw refusal(`the most is ${formatRate(MAX_RATE)}`);
  if (rate !== 0n && rate < MIN_RATE) throw refusal(`rates are in bits per second: did you mean ${rate}M?`);
  return rate;
}

/** The bytes that pass at `rate` in that time. */
export function bytesIn(milliseconds: bigint, rate: bigint): bigint {
  return (rate * milliseconds) / 8000n;
}
