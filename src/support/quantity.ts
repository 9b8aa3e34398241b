import { invalid } from "./errors.ts";
import { quote } from "./safe-text.ts";

export type Unit = "bytes" | "bitsPerSecond" | "count";

const BINARY = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
const DECIMAL = ["k", "M", "G", "T", "P", "E"];
const POWER_OF_TEN = new Map<string, number>([
  ["n", -9],
  ["u", -6],
  ["m", -3],
  ["", 0],
  ...DECIMAL.map((suffix, index): [string, number] => [suffix, 3 * (index + 1)]),
]);
// The bounds on digits keep a hostile value from costing time.
const QUANTITY = /^([+-]?)(?=\.?\d)(\d{0,60})(?:\.(\d{0,60}))?(?:([KMGTPE]i)|[eE]([+-]?\d{1,2})|([numkMGTPE]?))$/;

/** For a JSON schema. A short figure with `m` is a slip for `M`; a long one is how the API server spells a fraction. */
export const QUANTITY_PATTERN =
  "^\\s*[+-]?(\\d+\\.?\\d*|\\.\\d+)([KMGTPE]i|[eE][+-]?\\d+|[kMGTPE])?\\s*$|^\\s*\\+?(0|[\\d.]{8,})[num]\\s*$";

/** Reads a Kubernetes quantity exactly. A fraction rounds away from zero, as it does in the API server. */
export function parseQuantity(text: string): bigint {
  return parseScaled(text, 0);
}

/** In thousandths, as CPU requests are counted. */
export function parseMillis(text: string): bigint {
  return parseScaled(text, 3);
}

function parseScaled(text: string, decimals: number): bigint {
  const match = QUANTITY.exec(text);
  if (!match) {
    throw invalid(`${quote(text)} is not a quantity such as 512Mi, 1.5G or 1e9`);
  }
  const [, sign, whole = "", fraction = "", binary, exponent, decimal = ""] = match;
  const power = (exponent ? Number(exponent) : (POWER_OF_TEN.get(decimal) ?? 0)) + decimals - fraction.length;
  const scale = binary ? 1024n ** BigInt(BINARY.indexOf(binary) + 1) : 1n;
  const numerator = BigInt(whole + fraction) * scale * 10n ** BigInt(Math.max(power, 0));
  const denominator = 10n ** BigInt(Math.max(-power, 0));
  const magnitude = (numerator + denominator - 1n) / denominator;
  return sign === "-" ? -magnitude : magnitude;
}

function scaleOf(unit: Unit): { base: bigint; suffixes: string[] } {
  return unit === "bytes" ? { base: 1024n, suffixes: ["", ...BINARY] } : { base: 1000n, suffixes: ["", ...DECIMAL] };
}

/** Writes a value exactly, with the largest suffix that divides it: binary for bytes, decimal for the rest. */
export function formatQuantity(value: bigint, unit: Unit): string {
  const { base, suffixes } = scaleOf(unit);
  let rest = value;
  let step = 0;
  while (rest !== 0n && rest % base === 0n && step < suffixes.length - 1) {
    rest /= base;
    step++;
  }
  return `${rest}${suffixes[step]}`;
}

export const formatBytes = (bytes: bigint): string => formatQuantity(bytes, "bytes");

/** Writes a value for a table, rounded down to one decimal place, such as `22.4Gi`. */
export function formatRounded(value: bigint, unit: Unit): string {
  const { base, suffixes } = scaleOf(unit);
  let step = 0;
  while (value >= base ** BigInt(step + 1) && step < suffixes.length - 1) step++;
  const tenths = (value * 10n) / base ** BigInt(step);
  return `${tenths / 10n}${tenths % 10n === 0n ? "" : `.${tenths % 10n}`}${suffixes[step]}`;
}
