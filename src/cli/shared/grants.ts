// How every command shows a grant: its amount, and one of the two words guaranteed and capped.
import { amountFlags, deviceTypeOf, deviceTypes } from "../../resources/registry.ts";
import type { ClaimDeviceStatus, ClaimStatus, DeviceStatus } from "../../status/schema.ts";
import { formatRounded, parseQuantity } from "../../support/quantity.ts";

export interface GrantedAmount {
  /** As `set` names it, such as `egress`. */
  readonly name: string;
  readonly word: "guaranteed" | "capped";
  /** Absent for an amount that no node can guarantee. */
  readonly guarantee?: ClaimDeviceStatus["guarantee"];
}

/** A grant that is not enforced, or has not started, is not known to be even capped, and is left out. */
export function grantedAmounts({ devices, enforcement }: ClaimStatus): GrantedAmount[] {
  return devices.flatMap(({ driver, name: device, consumed, adminAccess, guarantee }) => {
    if (!enforcement?.enforced || adminAccess || !guarantee || guarantee.reason === "NotStarted") return [];
    const type = deviceTypeOf(driver, device)?.type;
    return amountFlags()
      .filter(({ deviceType, capacity }) => deviceType === type && (consumed?.[capacity] ?? "0") !== "0")
      .map(({ name, isAlwaysCap }): GrantedAmount => {
        if (isAlwaysCap) return { name, word: "capped" };
        return { name, word: guarantee.guaranteed ? "guaranteed" : "capped", guarantee };
      });
  });
}

export function namesCalled(word: GrantedAmount["word"], amounts: readonly GrantedAmount[]): string[] {
  return [...new Set(amounts.filter((amount) => amount.word === word).map(({ name }) => name))];
}

/** For a table: one word if it is true of all, and otherwise as `guaranteed(cpus),capped(memory)`. */
export function guaranteeCell(amounts: readonly GrantedAmount[]): string {
  const words = (["guaranteed", "capped"] as const).filter((word) => namesCalled(word, amounts).length > 0);
  return words.map((word) => (words.length > 1 ? `${word}(${namesCalled(word, amounts)})` : word)).join(",");
}

/** Shortens a quantity of a device's for reading. Other drivers' units show only in how they spell their amounts. */
export function rounded(quantity: string, device: Pick<DeviceStatus, "type">): string {
  const ours = deviceTypes().find(({ type }) => type === device.type);
  return formatRounded(parseQuantity(quantity), quantity.endsWith("i") ? "bytes" : (ours?.unit ?? "bitsPerSecond"));
}
