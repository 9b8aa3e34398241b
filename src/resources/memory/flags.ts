import type { AmountFlag } from "../../model/amount-flag.ts";
import { max, roundUp } from "../../support/arithmetic.ts";
import { invalid } from "../../support/errors.ts";
import { DRIVER } from "../../support/names.ts";
import { parseQuantity } from "../../support/quantity.ts";
import { quote } from "../../support/safe-text.ts";
import { PAGE_SIZES, parseBytes } from "./bytes.ts";
import { bytesText, LEAST_MEMORY, MEBIBYTE } from "./kinds.ts";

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
