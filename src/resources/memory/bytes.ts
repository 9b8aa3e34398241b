/** Amounts of memory as people type them. */
import type { AmountFlag } from "../../model/amount-flag.ts";
import { max, roundUp } from "../../support/arithmetic.ts";
import { invalid } from "../../support/errors.ts";
import { DRIVER } from "../../support/names.ts";
import { formatQuantity, parseQuantity } from "../../support/quantity.ts";
import { quote } from "../../support/safe-text.ts";
import { bytesText, LEAST_MEMORY, MEBIBYTE } from "./kinds.ts";

/** Every size that Linux has on x86-64, arm64, ppc64le, s390x and riscv64. Listing them lets a typing error be caught. */
export const PAGE_SIZES = ["64Ki", "1Mi", "2Mi", "16Mi", "32Mi", "512Mi", "1Gi", "2Gi", "16Gi"] as const;

export const AMOUNT_OF_BYTES = "an amount of bytes such as 512Mi or 1Gi";

/** What a text that is not a quantity, such as `100MB` or `2 gib`, was probably meant to be. */
function likelyMeaning(text: string): string | undefined {
  const [, number, letter, binary] = /^(\d+(?:\.\d+)?)\s*([kmgt])(i?)b?$/i.exec(text) ?? [];
  if (!number || !letter) return undefined;
  const upper = letter.toUpperCase();
  const decimal = upper === "K" ? "k" : upper;
  return binary ? `${number}${upper}i` : `${number}${upper}i (powers of 1024) or ${number}${decimal} (powers of 1000)`;
}

/** Throws `invalid`, with what the text may have meant. */
export function parseBytes(text: string, pageSize: bigint): bigint {
  let bytes: bigint;
  try {
    bytes = parseQuantity(text);
  } catch {
    const meaning = likelyMeaning(text);
    throw invalid(
      meaning ? `${text} is not a Kubernetes quantity; did you mean ${meaning}?` : `expected ${AMOUNT_OF_BYTES}`,
    );
  }
  if (bytes < 0n) throw invalid(`expected ${AMOUNT_OF_BYTES}, not a negative one`);
  if (bytes === 0n) return bytes;
  // Kubernetes itself prints 1.2Gi as 1288490188800m, so only small amounts are taken for a slip.
  if (text.endsWith("m") && bytes < MEBIBYTE) {
    throw invalid(`${text} means thousandths of a byte; did you mean ${text.slice(0, -1)}Mi?`);
  }
  if (bytes < pageSize && /^\d+$/.test(text)) {
    throw invalid(`${text} means bytes, not pages; did you mean ${formatQuantity(bytes * pageSize, "bytes")}?`);
  }
  return bytes;
}

const MOST = 2n ** 60n;

function parseAmount(text: string, pageSize: bigint): bigint {
  const bytes = parseBytes(text, pageSize);
  if (bytes > MOST) throw invalid(`the most is ${bytesText(MOST)}`);
  return bytes;
}

const memory: AmountFlag = {
  name: "memory",
  description: "memory on one NUMA node for the container, such as 512Mi",
  deviceType: "memory",
  capacity: "size",
  parse(text) {
    const bytes = parseAmount(text, 1n);
    if (bytes < LEAST_MEMORY) {
      const guesses = /^[\d.]+$/.test(text) && bytes < MEBIBYTE ? [`${text}Mi`, `${text}Gi`] : [];
      const guess = guesses.find((amount) => parseQuantity(amount) >= LEAST_MEMORY);
      const meant = guess ? `, and it means bytes; did you mean ${guess}?` : "";
      throw invalid(`${text} is below the least grant of ${bytesText(LEAST_MEMORY)}${meant}`);
    }
    // As the scheduler will, or the container's request would fall short of the grant.
    const quantity = bytesText(roundUp(bytes, MEBIBYTE));
    return { text: quantity, deviceClass: `memory.${DRIVER}`, quantity, containerResource: "memory" };
  },
};

const hugePages: AmountFlag = {
  name: "hugepages",
  description: "huge pages for the container: 64Mi in pages of 2Mi, or 1Gi=4Gi for 4Gi in pages of 1Gi",
  deviceType: "hugepages",
  capacity: "size",
  parse(text) {
    const [, size = "2Mi", amount = ""] = /^(?:(?:hugepages-)?([^=]*?)\s*=\s*)?(.*)$/s.exec(text) ?? [];
    if (!PAGE_SIZES.some((known) => known === size)) {
      throw invalid(`${quote(size)} is not a page size; expected one of ${PAGE_SIZES.join(", ")}`);
    }
    const pageSize = parseQuantity(size);
    const bytes = parseAmount(amount, pageSize);
    const whole = roundUp(max(bytes, 1n), pageSize);
    const quantity = bytesText(whole);
    if (whole !== bytes) throw invalid(`${amount} is not a whole number of ${size} pages; did you mean ${quantity}?`);
    const containerResource = `hugepages-${size}`;
    const deviceClass = `${containerResource.toLowerCase()}.${DRIVER}`;
    return { text: `${size}=${quantity}`, deviceClass, quantity, containerResource };
  },
};

export const memoryFlags: readonly AmountFlag[] = [memory, hugePages];
