import * as z from "zod";
import { QUANTITY_PATTERN } from "../../support/quantity.ts";
import { type Bounds, booleanSetting, enabledSetting, matchesGlob, numaNodeSetting, scalar } from "../settings.ts";
import { formatRate, MIN_RATE, parseRate } from "./rate.ts";

const MIN_LINK_SPEED = 1_000_000n;

const FRACTION: Bounds = {
  pattern: "^\\s*\\+?(0*\\.\\d+|0*1(\\.0*)?|[\\d.]+[eE][+-]?\\d+)\\s*$",
  number: { exclusiveMinimum: 0, maximum: 1 },
};
const rateFrom = (minimum: bigint): Bounds => ({ pattern: QUANTITY_PATTERN, number: { minimum: Number(minimum) } });

function readFactor(text: string): number {
  const factor = Number(text);
  if (factor > 0 && factor <= 1) return factor;
  const percent = Number.parseFloat(text);
  const hint = percent > 1 && percent <= 100 ? `; did you mean ${Number((percent / 100).toFixed(6))}?` : "";
  throw new Error(`expected a fraction above 0 and at most 1${hint}`);
}

function readSpeed(text: string): bigint {
  const speed = parseRate(text);
  if (speed >= MIN_LINK_SPEED) return speed;
  // ethtool and sysfs give a link's speed in Mbit/s.
  const hint = speed === 0n ? "" : `; did you mean ${formatRate(speed * 1_000_000n)}?`;
  throw new Error(`expected a link speed of at least 1M, in bits per second${hint}`);
}

function readBound(text: string): bigint {
  const bound = parseRate(text);
  if (bound === 0n) throw new Error("expected a rate above 0; leave the key out for no bound");
  return bound;
}

function readName(text: string): string {
  if (!/^[^\s/:]{1,64}$/.test(text)) throw new Error("expected an interface's name or a glob, such as eth0 or ens*");
  return text;
}

const RATE = "a rate in bits per second, such as 10G";

const interfaceSchema = z.strictObject({
  name: scalar("an interface's name", readName, { pattern: "^\\s*[^\\s/:]{1,64}\\s*$" }).describe(
    "The interface's name, or a glob with *, ? and [...]. The first entry that matches an interface applies.",
  ),
  speed: scalar(RATE, readSpeed, rateFrom(MIN_LINK_SPEED))
    .optional()
    .describe("The link's speed in bits per second, such as 10G. Default: what the kernel reports."),
  systemReserved: scalar(RATE, parseRate, rateFrom(0n))
    .optional()
    .describe("Bits per second, in each direction, that are kept from claims. Default: 0."),
  maxPerClaim: scalar(RATE, readBound, rateFrom(MIN_RATE))
    .optional()
    .describe("The most that one claim may have in each direction, in bits per second. Default: no bound."),
  egressFloors: booleanSetting
    .optional()
    .describe(
      "Whether a grant of egress holds against all other traffic. It takes the NIC's root qdisc while a claim has egress there. Default: true, wherever that can apply.",
    ),
  numaNode: numaNodeSetting
    .optional()
    .describe("The NUMA node to publish for the interface. Default: what the kernel reports, if anything."),
});

const factor = (fallback: number) => scalar("a fraction such as 0.9", readFactor, FRACTION).prefault(fallback);

export const bandwidthSettingsSchema = z
  .strictObject({
    enabled: enabledSetting.describe("Whether to publish bandwidth. Existing grants are enforced either way."),
    egressFactor: factor(0.94).describe("The share of a link's speed that counts as its egress capacity."),
    ingressFactor: factor(0.9).describe("The share of a link's speed that counts as its ingress capacity."),
    interfaces: z
      .array(interfaceSchema)
      .prefault([])
      .describe("The interfaces to publish. When empty: the physical and bonded NICs that report a speed."),
  })
  .describe("Bandwidth per NIC.");

export type BandwidthSettings = z.output<typeof bandwidthSettingsSchema>;
export type InterfaceRule = BandwidthSettings["interfaces"][number];

export function ruleFor(rules: readonly InterfaceRule[], name: string): InterfaceRule | undefined {
  return rules.find((rule) => matchesGlob(rule.name, name));
}

/** A glob such as `*` would also take in every pod's veth, so it stands for hardware only. */
export function coversVirtualLinks(rule: InterfaceRule): boolean {
  return !/^[*?]/.test(rule.name);
}

/** The value that gives the NIC a speed, for messages. */
export function speedValue(nic: string, speed = "…"): string {
  return `bandwidth.interfaces: [{name: ${/^[a-z][\w.-]*$/i.test(nic) ? nic : JSON.stringify(nic)}, speed: ${speed}}]`;
}
