import { join } from "node:path";
import { isDeepStrictEqual } from "node:util";
import * as z from "zod";
import { type Capacity, type Device, type Finding, type Inventory, numaAttributes } from "../../model/device.ts";
import { max, min } from "../../support/arithmetic.ts";
import { readCacheFile, writeCacheFile } from "../../support/cache-file.ts";
import type { Logger } from "../../support/logger.ts";
import { matchesGlob } from "../settings.ts";
import type { FloorPolicy } from "./floors/floors.ts";
import { UNCLAIMED_SHARE, type Uplink } from "./floors/tree.ts";
import { RESOURCE_NAME } from "./grants.ts";
import { deviceName, isHostIfbName, isSegmenterName, PROBE_IFB_NAME } from "./link-names.ts";
import { type Nic, readNics } from "./nics.ts";
import { formatRate } from "./rate.ts";
import { roughly, SendRates } from "./send-rates.ts";
import { type BandwidthSettings, coversVirtualLinks, type InterfaceRule, ruleFor, speedValue } from "./settings.ts";

const digits = z.string().regex(/^\d+$/);
const speedsSchema = z.array(z.tuple([z.string(), digits]));
const outranSchema = z.array(z.tuple([z.string(), z.tuple([digits, digits])]));

const CLOUD_DRIVERS = ["ena", "gve", "hv_netvsc", "vif", "virtio_net"];

/** Emulated NICs, whose speed is a constant of the driver. */
const NOMINAL_DRIVERS = ["vmxnet3", "e1000", "8139cp", "pcnet32"];
/** A NIC that sends this many times its speed does not have that speed. */
const OUTRUN = 1.25;

function isUp(nic: Nic): boolean {
  // Drivers that do not track the carrier say "unknown".
  return nic.operState === "up" || nic.operState === "unknown";
}

function capacityOf(speed: bigint, factor: number, rule: InterfaceRule | undefined): Capacity {
  const total = (speed * BigInt(Math.round(factor * 1e6))) / 1_000_000n;
  const systemReserved = rule?.systemReserved ?? 0n;
  const allocatable = max(total - systemReserved, 0n);
  const bound = rule?.maxPerClaim === undefined ? {} : { max: min(rule.maxPerClaim, allocatable) };
  return { unit: "bitsPerSecond", total, systemReserved, allocatable, policy: { default: 0n, min: 0n, ...bound } };
}

function deviceOf(nic: Nic, speed: bigint, settings: BandwidthSettings): Device {
  const rule = ruleFor(settings.interfaces, nic.name);
  const egressFactor = Math.min(settings.egressFactor, rule?.egressFloors ? 1 - UNCLAIMED_SHARE : 1);
  const numaNode = rule?.numaNode ?? nic.numaNode;
  return {
    name: deviceName(nic.name),
    resource: RESOURCE_NAME,
    attributes: {
      type: "nic",
      interface: nic.name,
      // True once it is known that a floor can be made.
      egressFloors: false,
      ...(numaNode !== undefined && numaAttributes(numaNode)),
      ...(nic.pcieRoot !== undefined && { "resource.kubernetes.io/pcieRoot": nic.pcieRoot }),
    },
    capacities: {
      egress: capacityOf(speed, egressFactor, rule),
      ingress: capacityOf(speed, settings.ingressFactor, rule),
    },
    ...(!isUp(nic) && { fault: `the link of ${JSON.stringify(nic.name)} is down` }),
  };
}

/**
 * Floors hold the whole node to the NIC's speed. So by default they stay off where it is known to carry more, and where
 * they would take from the capacity that the operator has set. `outran` is a rate above its speed that it has sent.
 */
function whyNoFloors(
  nic: Nic,
  speed: bigint,
  outran: bigint | undefined,
  settings: BandwidthSettings,
): Finding | undefined {
  const rule = ruleFor(settings.interfaces, nic.name);
  const name = JSON.stringify(nic.name);
  if (rule?.egressFloors) return undefined;
  if (rule?.egressFloors === false) {
    const message = `floors are turned off on ${name}; remove egressFloors: false from its entry in bandwidth.interfaces`;
    return { reason: "EgressFloorsOff", message };
  }
  if (settings.egressFactor > 1 - UNCLAIMED_SHARE) {
    const message = `floors on ${name} must leave the node some of its speed; set bandwidth.egressFactor: ${1 - UNCLAIMED_SHARE}`;
    return { reason: "EgressFloorsOff", message };
  }
  const why =
    (outran && `it has sent ${formatRate(outran)}`) ||
    (nic.isSpread && "the bond's members carry that much each") ||
    (NOMINAL_DRIVERS.includes(nic.driver ?? "") && `${nic.driver} reports that whatever it carries`);
  if (!why || rule?.speed !== undefined) return undefined;
  const message = `floors would hold ${name} to ${formatRate(speed)}, but ${why}; set ${speedValue(nic.name)}`;
  return { reason: "LinkSpeedUnreliable", message };
}

function absentInterfaces(rules: readonly InterfaceRule[], nics: readonly Nic[]): Finding[] {
  return rules
    .filter((rule) => !nics.some((nic) => matchesGlob(rule.name, nic.name)))
    .map((rule) => ({
      reason: "InterfaceNotFound",
      message: `bandwidth.interfaces lists ${JSON.stringify(rule.name)}, which matches no interface of this node`,
    }));
}

const NO_NIC: Finding = {
  reason: "InterfaceNotFound",
  message: `the node has no physical NIC with a link; name the one to use, as in ${speedValue("eth0")}`,
};

/** For a NIC that reports none. A spare port without a cable is not worth a word, unless it was asked for by name. */
function unknownSpeed(nic: Nic, rules: readonly InterfaceRule[]): Finding[] {
  const rule = ruleFor(rules, nic.name);
  if (rule?.speed !== undefined || !(isUp(nic) || rule?.name === nic.name)) return [];
  const message = `${JSON.stringify(nic.name)} is not published because it reports no speed; set ${speedValue(nic.name)}`;
  return [{ reason: "LinkSpeedUnknown", message }];
}

function overReserved(device: Device): Finding[] {
  const spent = Object.entries(device.capacities).find(([, capacity]) => capacity.allocatable === 0n);
  if (!spent) return [];
  const [direction, { systemReserved, total }] = spent;
  const message = `${device.name} has no ${direction} to publish: systemReserved is ${formatRate(systemReserved)} of ${formatRate(total)}`;
  return [{ reason: "InterfaceFullyReserved", message }];
}

function countedElsewhere({ name, partOf, wire }: Nic): Finding {
  const message = `${JSON.stringify(name)} is not published by itself: it is counted in ${JSON.stringify(partOf ?? wire)}`;
  return { reason: "InterfaceInBond", message };
}

function isMember({ partOf }: Nic, nics: readonly Nic[]): boolean {
  return nics.some(({ name }) => name === partOf);
}

/**
 * VLANs and bridges repeat the speed of the wire below them, and a cloud limits the instance however many NICs it has.
 * Each such speed is published once, on the link that came first, which stays while others come and go. Returns those
 * others.
 */
function repeatedSpeeds(
  nics: readonly Nic[],
  rules: readonly InterfaceRule[],
  reported: ReadonlyMap<string, string>,
): Set<Nic> {
  const hasAllowance = ({ name, driver = "" }: Nic): boolean =>
    ruleFor(rules, name)?.speed === undefined
      ? driver === "ena" && reported.has(name)
      : CLOUD_DRIVERS.includes(driver) || !reported.has(name);
  const sharedLimit = (nic: Nic): unknown => {
    const rule = ruleFor(rules, nic.name);
    if (hasAllowance(nic)) return rule;
    // A stated speed is the operator's own division of a wire.
    return rule?.speed === undefined && reported.has(nic.name) ? nic.wire : nic;
  };
  const attached = nics.filter((nic) => !isMember(nic, nics)).sort((a, b) => a.index - b.index);
  const limits = attached.map(sharedLimit);
  return new Set(attached.filter((_, at) => limits.indexOf(limits[at]) < at));
}

/** Turns the node's links into devices. */
export class NicDiscovery {
  /** The kernel forgets a link's speed while it is down, and the device must keep its capacity, even over a restart. */
  #lastSpeeds: Map<string, string> | undefined;
  readonly #speedsPath: string;
  /** By NIC, the speed that it reported and a higher rate that it sent. Under a tree it could not show that again. */
  #outran: Map<string, readonly [string, string]> | undefined;
  readonly #outranPath: string;
  #sendRates = new SendRates();

  constructor(
    private readonly settings: BandwidthSettings,
    private readonly sysfsDir: string,
    cacheDir: string,
    private readonly log: Logger,
  ) {
    this.#speedsPath = join(cacheDir, "link-speeds.json");
    this.#outranPath = join(cacheDir, "outran-speeds.json");
  }

  async scan(): Promise<Inventory & Omit<FloorPolicy, "lacks">> {
    const rules = this.settings.interfaces;
    const nics = await readNics(this.sysfsDir, (name) => this.#interestIn(name));
    const speeds = await this.#reportedSpeeds(nics);
    const outran = await this.#ratesAbove(speeds);
    const devices: Device[] = [];
    const uplinks: Uplink[] = [];
    const capped = new Map<string, Finding>();
    const findings = absentInterfaces(rules, nics);
    const repeats = repeatedSpeeds(nics, rules, speeds);
    for (const nic of nics) {
      const { name } = nic;
      const rule = ruleFor(rules, name);
      const stated = rule?.speed ?? speeds.get(name);
      if (rule?.name === name && (isMember(nic, nics) || repeats.has(nic))) findings.push(countedElsewhere(nic));
      if (isMember(nic, nics) || stated === undefined) continue;
      const speed = BigInt(stated);
      const device = deviceOf(nic, speed, this.settings);
      // A repeat keeps its floors, for the claims that it may have.
      if (!repeats.has(nic)) devices.push(device);
      const why = whyNoFloors(nic, speed, outran.get(name), this.settings);
      const rate = device.capacities.egress?.total ?? 0n;
      if (why) capped.set(name, why);
      else uplinks.push({ name, speed, rate, isRequired: rule?.egressFloors === true });
    }
    const speedless = nics
      .filter((nic) => !isMember(nic, nics) && !speeds.has(nic.name))
      .flatMap((nic) => unknownSpeed(nic, rules));
    // Only a NIC that someone has asked for is a problem.
    findings.push(...(rules.length > 0 ? speedless : []), ...devices.flatMap(overReserved));
    const isExplained = devices.length > 0 || findings.length > 0;
    return { devices, uplinks, capped, findings, ...(!isExplained && { notOffered: speedless[0] ?? NO_NIC }) };
  }

  /** The NICs that have sent well above the speed that they still report, each with that rate. */
  async #ratesAbove(speeds: ReadonlyMap<string, string>): Promise<ReadonlyMap<string, bigint>> {
    const last = this.#outran ?? new Map(await readCacheFile(this.#outranPath, outranSchema, this.log));
    const outran = new Map([...last].filter(([name, [speed]]) => speeds.get(name) === speed));
    for (const [name, rate] of this.#sendRates.read()) {
      const speed = speeds.get(name);
      if (speed && rate > OUTRUN * Number(outran.get(name)?.[1] ?? speed))
        outran.set(name, [speed, `${roughly(rate)}`]);
    }
    this.#outran = outran;
    if (!isDeepStrictEqual(outran, last)) await writeCacheFile(this.#outranPath, [...outran], this.log);
    return new Map([...outran].map(([name, [, rate]]) => [name, BigInt(rate)]));
  }

  #interestIn(name: string): "any" | "hardware" | "no" {
    if (isHostIfbName(name) || isSegmenterName(name) || name === PROBE_IFB_NAME) return "no";
    if (this.settings.interfaces.length === 0) return "hardware";
    const rule = ruleFor(this.settings.interfaces, name);
    if (!rule) return "no";
    return coversVirtualLinks(rule) ? "any" : "hardware";
  }

  async #reportedSpeeds(nics: readonly Nic[]): Promise<ReadonlyMap<string, string>> {
    const last = this.#lastSpeeds ?? new Map(await readCacheFile(this.#speedsPath, speedsSchema, this.log));
    const speeds = new Map<string, string>();
    for (const nic of nics) {
      // The state and the speed are two reads, so a link that is just going down looks up and has no speed.
      const speed = nic.speed?.toString() ?? last.get(nic.name);
      if (speed !== undefined) speeds.set(nic.name, speed);
    }
    this.#lastSpeeds = speeds;
    if (isDeepStrictEqual(speeds, last)) return speeds;
    // What a link sent before it slowed down says nothing of its new speed.
    this.#sendRates = new SendRates();
    await writeCacheFile(this.#speedsPath, [...speeds], this.log);
    return speeds;
  }
}
