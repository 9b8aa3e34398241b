import { existsSync, readdirSync } from "node:fs";
import { join } from "node:path";
import { isDeepStrictEqual } from "node:util";
import * as z from "zod";
import { readText } from "../../linux/cgroup-files.ts";
import { Cgroups } from "../../linux/cgroups.ts";
import { onNode } from "../../linux/node-kernel.ts";
import { type Finding, type Inventory, NUMA_NODE, UNENFORCED } from "../../model/device.ts";
import type { NodeView, Setting } from "../../model/enforcer.ts";
import type { Allocations, Resource } from "../../model/resource.ts";
import type { ResourceEnvironment } from "../../model/resource-definition.ts";
import { readCacheFile, writeCacheFile } from "../../support/cache-file.ts";
import { invalid } from "../../support/errors.ts";
import { Activity } from "./activity.ts";
import { BlockDevices } from "./block-devices.ts";
import { type Floors, floorsOf } from "./floors.ts";
import { IoCost, whyNoIoCost } from "./io-cost.ts";
import { deviceOf, type Offer, offersOf, RESOURCE, renamedAmong, unmatched } from "./offers.ts";
import { DiskPlan } from "./plan.ts";
import type { DiskSettings } from "./settings.ts";
import { measureDevice, measureDisks, measureUse, measureWaiting } from "./usage.ts";

const NONE_NAMED: Finding = {
  reason: "NoDisksNamed",
  message: "no disk is named; state one as in disk.devices: [{name: nvme0n1, iops: 200000, throughput: 2G}]",
};
const namesByBoot = z.record(z.string(), z.record(z.string(), z.string()));

/** Floors of I/O on the disks that the operator names. Does no I/O until it is called. */
export function createDiskResource({ devices: rules }: DiskSettings, environment: ResourceEnvironment): Resource {
  const { sysfsDir, stateDir, enforcement, log } = environment;
  const devices = new BlockDevices(sysfsDir);
  const activity = new Activity(devices);

  let kept: Record<string, string> = {};

  /** A name lasts for the boot, since a claim may have been allocated it already, or have lost its record. */
  async function scan(allocations: Allocations): Promise<Offer[]> {
    const file = join(stateDir, RESOURCE, "names.json");
    const boot = readText(onNode(sysfsDir, "proc/sys/kernel/random/boot_id")) ?? "";
    const stored = (await readCacheFile(file, namesByBoot, log))?.[boot] ?? {};
    const offers = offersOf(devices, rules, allocations.claims(), stored);
    kept = renamedAmong(offers);
    if (!isDeepStrictEqual(kept, { ...stored })) await writeCacheFile(file, { [boot]: kept }, log);
    return offers;
  }

  async function discover(allocations: Allocations): Promise<Inventory> {
    const cgroups = new Cgroups(sysfsDir);
    const obstacle = whyNoIoCost(cgroups);
    if (rules.length === 0) return { devices: [], findings: [], notOffered: obstacle ?? NONE_NAMED };
    if (obstacle) return { devices: [], findings: [obstacle] };
    const offers = (await scan(allocations)).filter(({ rule }) => rule);
    const rivals = offers.map(({ disk }) => new IoCost(cgroups, disk).rival);
    const capped = enforcement === "none" ? UNENFORCED : undefined;
    return {
      devices: offers.filter((_, at) => !rivals[at]).map((offer) => deviceOf(offer, capped)),
      findings: [...rivals.flatMap((rival) => rival ?? []), ...unmatched(devices, rules, offers)],
    };
  }

  function floors(cgroups: Cgroups, node: NodeView): Floors[] {
    const isUnused = node.claims.length === 0 && touchedDisks().length === 0;
    if (isUnused || whyNoIoCost(cgroups)) return [];
    const offers = offersOf(devices, rules, node.claims, kept);
    return floorsOf(cgroups, offers, node, (offer) => activity.deliveryOf(offer).room);
  }

  /** The engine keeps a file for each setting in use, and a setting is named after its disk. */
  function touchedDisks(): string[] {
    const directory = join(stateDir, RESOURCE);
    const files = existsSync(directory) ? readdirSync(directory) : [];
    return [...new Set(files.flatMap((file) => /@(.+)\.json$/.exec(file)?.[1] ?? []))];
  }

  function overrides(): Setting[] {
    return touchedDisks().flatMap((name) => {
      // What was set on a disk has gone with it.
      const ioCost = new IoCost(new Cgroups(sysfsDir), devices.named(name) ?? { name, number: "0:0" });
      return [ioCost.model(), ioCost.weight()];
    });
  }

  return {
    name: RESOURCE,
    sharedByPods: false,
    discover,
    describe({ name, attributes, capacities }, { request, adminAccess }, { iops }) {
      if (!iops && !adminAccess) throw invalid(`request ${request} was allocated no iops of ${name}; ask for some`);
      return {
        type: RESOURCE,
        id: String(attributes.id),
        diskIops: String(capacities.iops?.total),
        diskThroughput: String(attributes.throughput),
        ...(NUMA_NODE in attributes && { numaNode: String(attributes[NUMA_NODE]) }),
      };
    },
    admit: () => {},
    review: () => [],
    measure(pods) {
      const offers = offersOf(
        devices,
        rules,
        pods.flatMap(({ claims }) => claims),
        kept,
      );
      return measureDisks(new Cgroups(sysfsDir), offers, pods);
    },
    measureUse: (pod) => measureUse(new Cgroups(sysfsDir), devices, pod),
    measureWaiting: (pod) => measureWaiting(new Cgroups(sysfsDir), pod),
    measureDevice: (device) => measureDevice(devices, device),
    enforcer: {
      plan(node) {
        const cgroups = new Cgroups(sysfsDir);
        return new DiskPlan(cgroups, node, () => floors(cgroups, node), activity);
      },
      observe(node, now) {
        const cgroups = new Cgroups(sysfsDir);
        return activity.observe(cgroups, () => floors(cgroups, node), now);
      },
      overrides,
    },
  };
}
