// Which disks are published, under which names, and with what capacity.
import { basename } from "node:path";
import { type ClaimInfo, chargedGrants, type Grant } from "../../model/claim-info.ts";
import { type Device, type Finding, numaAttributes } from "../../model/device.ts";
import { min } from "../../support/arithmetic.ts";
import { digest } from "../../support/digest.ts";
import { quote } from "../../support/safe-text.ts";
import { listSome } from "../../support/short-list.ts";
import { matchesGlob } from "../settings.ts";
import type { BlockDevices, Disk } from "./block-devices.ts";
import type { Capacity } from "./io-cost.ts";
import type { DiskRule } from "./settings.ts";

export const RESOURCE = "disk";

/** Claims may take this much of a disk. The rest is the kernel's margin, the node's share, and that of other pods. */
const GRANTABLE = 0.8;
const DEFAULT_GRANT = 100n;

export const diskGrants = (claims: readonly ClaimInfo[]): Grant[] =>
  claims.flatMap((claim) => chargedGrants(claim, RESOURCE));

export const iopsOf = (grants: readonly Grant[]): number =>
  grants.reduce((sum, { amounts }) => sum + Number(amounts.iops ?? 0), 0);

type Links = ReadonlyMap<string, string>;

/** A disk that the configuration names, or that has grants. */
export interface Offer {
  readonly disk: Disk;
  readonly device: string;
  readonly capacity: Capacity;
  /** Absent once the configuration no longer names it. */
  readonly rule?: DiskRule;
  readonly grants: readonly Grant[];
}

function deviceName(name: string): string {
  return /^[a-z0-9]([a-z0-9-]{0,50}[a-z0-9])?$/.test(name) ? `${RESOURCE}-${name}` : `${RESOURCE}-${digest(name, 8)}`;
}

/** By every name that an entry can give the disk, if its name in the kernel is taken to be `name`. */
function ruleFor(rules: readonly DiskRule[], disk: Disk, name: string, links: Links): DiskRule | undefined {
  const names = [name, disk.id, disk.serial ?? disk.id, ...namesOfLinks(links, disk.name)];
  return rules.find((rule) => names.some((each) => isNamed(rule, each)));
}

const isNamed = (rule: DiskRule, name: string): boolean => matchesGlob(rule.name.replace(/^\/dev\//, ""), name);

const namesOfLinks = (links: Links, name: string): string[] =>
  [...links].flatMap(([link, target]) => (target === name ? [link, basename(link)] : []));

/**
 * A grant belongs to a disk's ID. So after a reboot that renames a disk with grants, the disk keeps its device's name,
 * and the entry that named it. Another disk that has got its name is published under a longer one. `kept` has the
 * devices of such disks, by ID.
 */
export function offersOf(
  devices: BlockDevices,
  rules: readonly DiskRule[],
  claims: readonly ClaimInfo[],
  kept: Readonly<Record<string, string>>,
): Offer[] {
  const all = diskGrants(claims);
  if (rules.length + all.length === 0) return [];
  const links = devices.links();
  return devices.disks().flatMap((disk) => {
    const grants = all.filter(({ details }) => details.id === disk.id);
    const [held] = grants;
    const earlier = held?.device ?? kept[disk.id];
    const earlierName = earlier?.split("-")[1];
    const rule = ruleFor(rules, disk, earlierName ?? disk.name, links) ?? ruleFor(rules, disk, disk.name, links);
    if (!rule && !held) return [];
    const isTaken = [...all.map(({ device }) => device), ...Object.values(kept)].includes(deviceName(disk.name));
    const device = earlier ?? deviceName(isTaken ? `${disk.name}-${digest(disk.id, 8)}` : disk.name);
    const capacity = {
      iops: Number(rule?.iops ?? held?.details.diskIops),
      throughput: Number(rule?.throughput ?? held?.details.diskThroughput),
    };
    return { disk, device, capacity, rule, grants };
  });
}

/** The next `kept`. */
export function renamedAmong(offers: readonly Offer[]): Record<string, string> {
  const renamed = offers.filter(({ disk, device }) => device !== deviceName(disk.name));
  return Object.fromEntries(renamed.map(({ disk, device }) => [disk.id, device]));
}

export const allocatableOf = ({ iops }: Capacity): number => Math.floor(GRANTABLE * iops);

export function deviceOf({ disk, device, capacity, rule }: Offer, capped: Finding | undefined): Device {
  const [total, allocatable] = [BigInt(capacity.iops), BigInt(allocatableOf(capacity))];
  const most = min(rule?.maxPerClaim ?? allocatable, allocatable);
  const policy = { default: min(DEFAULT_GRANT, most), min: 1n, ...(most < allocatable && { max: most }) };
  const { name, id, serial, numaNode } = disk;
  return {
    name: device,
    resource: RESOURCE,
    attributes: {
      type: RESOURCE,
      name,
      id,
      ...(serial && { serial }),
      throughput: capacity.throughput,
      ...(numaNode !== undefined && numaAttributes(numaNode)),
    },
    capacities: {
      iops: { unit: "count", total, systemReserved: total - allocatable, allocatable, guaranteed: !capped, policy },
    },
    ...(capped && { capped }),
  };
}

/** One for each entry that names no disk, with what it names instead. */
export function unmatched(devices: BlockDevices, rules: readonly DiskRule[], offers: readonly Offer[]): Finding[] {
  const [disks, links] = [devices.disks(), devices.links()];
  const isUsed = (rule: DiskRule): boolean =>
    offers.some((offer) => offer.rule === rule) || disks.some((disk) => ruleFor([rule], disk, disk.name, links));
  return rules
    .filter((rule) => !isUsed(rule))
    .map((rule) => {
      const [other, beneath = []] =
        [...devices.others()].find(([name]) =>
          [name, ...namesOfLinks(links, name)].some((each) => isNamed(rule, each)),
        ) ?? [];
      const advice =
        beneath.length > 0
          ? `${other} lies on ${listSome(beneath)}, so name that`
          : `${other ? `io.cost cannot act on ${other}, and ` : ""}the node has ${listSome(disks.map(({ name }) => name)) || "none"}`;
      return {
        reason: "DiskNotFound",
        message: `disk.devices names ${quote(rule.name)}, which is no disk here: ${advice}`,
      };
    });
}
