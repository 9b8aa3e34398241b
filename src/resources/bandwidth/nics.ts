// What sysfs says of the node's links.

import { existsSync } from "node:fs";
import { readdir, readFile, readlink, realpath } from "node:fs/promises";
import { basename, dirname, join } from "node:path";
import { max, min } from "../../support/arithmetic.ts";
import { hasCode, unavailable } from "../../support/errors.ts";

/** Where a NIC sits in the machine. What sysfs does not know is absent. */
export interface Locality {
  readonly numaNode?: number;
  readonly pcieRoot?: string;
}

/** `virtual` includes SR-IOV functions and their representors, which have no wire of their own. */
type Kind = "physical" | "bond" | "virtual";

export interface Nic extends Locality {
  readonly name: string;
  /** The bond, or the paravirtual NIC, whose speed already includes this one's. */
  readonly partOf?: string;
  /** The physical NIC or bond that it is stacked on, or else its own name. */
  readonly wire: string;
  readonly index: number;
  readonly driver?: string;
  /** Of one path, in bits per second. */
  readonly speed?: bigint;
  /** Its wire is a bond that sends on several members at once. */
  readonly isSpread: boolean;
  readonly operState: string;
}

// Drivers spell "unknown" as -1 in 16 or 32 bits.
const UNKNOWN_SPEEDS = new Set(["0", "65535", "4294967295"]);
// A link can vanish at any moment, and its driver refuses to give a speed while it is down.
const ABSENT = ["ENOENT", "ENOTDIR", "ENODEV", "EINVAL", "EOPNOTSUPP", "ENOTSUP"] as const;

function ifPresent<T>(reading: Promise<T>): Promise<T | undefined> {
  return reading.catch((error) => (ABSENT.some((code) => hasCode(error, code)) ? undefined : Promise.reject(error)));
}

async function attribute(...path: string[]): Promise<string | undefined> {
  return (await ifPresent(readFile(join(...path), "utf8")))?.trim();
}

async function kindOf(dir: string): Promise<Kind> {
  // Asked of every pod's veth at every scan. A look-up in sysfs never waits, and costs less than the thread pool.
  if (existsSync(join(dir, "bonding"))) return "bond";
  if (!existsSync(join(dir, "device"))) return "virtual";
  const isFunction = existsSync(join(dir, "device", "physfn"));
  const isRepresentor = /pf\d+(vf|sf)\d+$/.test((await attribute(dir, "phys_port_name")) ?? "");
  return isFunction || isRepresentor ? "virtual" : "physical";
}

async function localityOf(dir: string): Promise<Locality> {
  const device = await ifPresent(realpath(join(dir, "device")));
  if (device === undefined) return {};
  // A virtio NIC is a child of the PCI function that knows the node.
  const node = (await attribute(device, "numa_node")) ?? (await attribute(dirname(device), "numa_node")) ?? "";
  return {
    numaNode: /^\d+$/.test(node) ? Number(node) : undefined,
    pcieRoot: /\/devices\/(pci[0-9a-f]{4}:[0-9a-f]{2})\//.exec(device)?.[1],
  };
}

async function bondMembers(dir: string): Promise<string[] | undefined> {
  return (await attribute(dir, "bonding", "slaves"))?.split(" ").filter(Boolean);
}

/** A bond is somewhere only if all of its members are there. */
async function bondLocality(dir: string): Promise<Locality> {
  const names = (await bondMembers(dir)) ?? [];
  const members = await Promise.all(names.map((name) => localityOf(join(dirname(dir), name))));
  const common = <K extends keyof Locality>(key: K): Locality[K] =>
    members.every((member) => member[key] === members[0]?.[key]) ? members[0]?.[key] : undefined;
  return { numaNode: common("numaNode"), pcieRoot: common("pcieRoot") };
}

async function aggregateOf(dir: string): Promise<string | undefined> {
  const link = await ifPresent(readlink(join(dir, "master")));
  if (link === undefined) return undefined;
  const master = basename(link);
  // A bridge adds no capacity of its own, so its port stays the NIC.
  return (await kindOf(join(dirname(dir), master))) === "virtual" ? undefined : master;
}

async function lowerLinks(dir: string): Promise<string[]> {
  return ((await ifPresent(readdir(dir))) ?? []).flatMap((entry) => /^lower_(.+)/.exec(entry)?.[1] ?? []);
}

async function wireBelow(dir: string): Promise<string | undefined> {
  if ((await kindOf(dir)) !== "virtual") return basename(dir);
  const wires = await Promise.all((await lowerLinks(dir)).map((name) => wireBelow(join(dirname(dir), name))));
  return wires.find(Boolean);
}

/** Neither a member that stands by nor a pod's port on a bridge carries traffic off the node. */
async function carriesTraffic(dir: string): Promise<boolean> {
  const state = await attribute(dir, "bonding_slave", "state");
  return state === undefined ? (await wireBelow(dir)) !== undefined : state !== "backup";
}

/**
 * A bond reports the sum of its members, a bridge its fastest port, and a VLAN repeats what it is on. But a flow takes
 * one member, and by default so does all that goes to one gateway. That may be the slowest.
 */
async function pathSpeed(dir: string): Promise<bigint | undefined> {
  const megabits = (await attribute(dir, "speed")) ?? "";
  if (!/^\d+$/.test(megabits) || UNKNOWN_SPEEDS.has(megabits)) return undefined;
  const own = BigInt(megabits) * 1_000_000n;
  const members = await bondMembers(dir);
  const lowers = (members ?? (await lowerLinks(dir))).map((name) => join(dirname(dir), name));
  const below = await Promise.all(
    lowers.map(async (each) => ((await carriesTraffic(each)) ? pathSpeed(each) : undefined)),
  );
  const known = below.filter((speed) => speed !== undefined);
  return known.length > 0 ? min(own, known.reduce(members ? min : max)) : own;
}

async function readNic(dir: string, kind: Kind): Promise<Nic | undefined> {
  const operState = await attribute(dir, "operstate");
  if (operState === undefined) return undefined;
  const driver = await ifPresent(readlink(join(dir, "device", "driver")));
  const wire = (await wireBelow(dir)) ?? basename(dir);
  const members = (await bondMembers(join(dirname(dir), wire))) ?? [];
  const active = await Promise.all(members.map((name) => carriesTraffic(join(dirname(dir), name))));
  return {
    name: basename(dir),
    partOf: await aggregateOf(dir),
    wire,
    isSpread: active.filter(Boolean).length > 1,
    index: Number((await attribute(dir, "ifindex")) ?? 0),
    driver: driver && basename(driver),
    speed: await pathSpeed(dir),
    operState,
    ...(await (kind === "bond" ? bondLocality(dir) : localityOf(dir))),
  };
}

/** Reads the links that `wanted` asks for, sorted by name. */
export async function readNics(sysfsDir: string, wanted: (name: string) => "any" | "hardware" | "no"): Promise<Nic[]> {
  const root = join(sysfsDir, "class", "net");
  try {
    const nics: Nic[] = [];
    for (const name of (await readdir(root)).sort()) {
      const interest = wanted(name);
      if (interest === "no") continue;
      const kind = await kindOf(join(root, name));
      const nic = kind === "virtual" && interest === "hardware" ? undefined : await readNic(join(root, name), kind);
      if (nic) nics.push(nic);
    }
    return nics;
  } catch (error) {
    throw unavailable(`cannot read the NICs in ${root}`, error);
  }
}
