// The node's block devices, as sysfs shows them.

import { existsSync, readdirSync, readlinkSync, realpathSync } from "node:fs";
import { basename, dirname, join } from "node:path";
import { readText, subdirectories } from "../../linux/cgroup-files.ts";
import { onNode } from "../../linux/node-kernel.ts";
import { digest } from "../../support/digest.ts";

export interface BlockDevice {
  /** The kernel's, which a reboot may change. */
  readonly name: string;
  /** As `254:16`. */
  readonly number: string;
}

/** A device whose requests are queued here, and not passed on to another device. Only there can `io.cost` act. */
export interface Disk extends BlockDevice {
  /** The same after a reboot, unless the disk tells nothing of itself. It is then its name. */
  readonly id: string;
  readonly serial?: string;
  readonly numaNode?: number;
}

/** The most that a ResourceSlice takes in an attribute. */
const LONGEST_ID = 64;

function namesIn(directory: string): string[] {
  return existsSync(directory) ? readdirSync(directory).sort() : [];
}

/** The first of these files that has any text. A driver may fail the read where its hardware has none. */
function readLabel(directory: string, files: readonly string[]): string | undefined {
  for (const file of files) {
    try {
      const text = readText(join(directory, file))?.replace(/[^\w.:-]+/g, "_");
      if (text) return text.length > LONGEST_ID ? `${text.slice(0, LONGEST_ID - 9)}-${digest(text, 8)}` : text;
    } catch {}
  }
  return undefined;
}

/** From the nearest device above it that knows one. */
function numaNodeOf(directory: string): number | undefined {
  for (let at = realpathSync(directory); basename(at) !== "devices" && at !== "/"; at = dirname(at)) {
    const text = readText(join(at, "numa_node"));
    if (text !== undefined) return /^\d+$/.test(text) ? Number(text) : undefined;
  }
  return undefined;
}

export class BlockDevices {
  /** A virtual disk is asked for its serial number at each read, so that is done once while it stays attached. */
  #known = new Map<string, Disk>();

  constructor(readonly sysfsDir: string) {}

  #directory(name: string, ...file: string[]): string {
    return join(this.sysfsDir, "block", name, ...file);
  }

  named(name: string): BlockDevice | undefined {
    const number = readText(this.#directory(name, "dev"));
    return number === undefined ? undefined : { name, number };
  }

  disks(): Disk[] {
    const known = new Map<string, Disk>();
    for (const name of namesIn(this.#directory(""))) {
      const directory = this.#directory(name);
      const device = ["mq", "device"].every((file) => existsSync(join(directory, file))) && this.named(name);
      if (!device) continue;
      const key = `${name} ${device.number} ${readText(join(directory, "diskseq"))}`;
      known.set(key, this.#known.get(key) ?? identify(device, directory));
    }
    this.#known = known;
    // Two paths to one volume have the same ID.
    const all = [...known.values()];
    return all.map((disk) =>
      all.some((other) => other !== disk && other.id === disk.id) ? { ...disk, id: disk.name } : disk,
    );
  }

  /** By name, each device that is no disk, such as a partition or a logical volume, with the disks beneath it. */
  others(): Map<string, string[]> {
    const disks = this.disks().map(({ name }) => name);
    const parts = new Map<string, string[]>();
    for (const name of namesIn(this.#directory(""))) {
      if (!disks.includes(name)) parts.set(name, namesIn(this.#directory(name, "slaves")));
      const partitions = subdirectories(this.#directory(name)).filter((each) => existsSync(join(each, "partition")));
      for (const partition of partitions) parts.set(basename(partition), [name]);
    }
    const beneath = (name: string): string[] =>
      disks.includes(name) ? [name] : (parts.get(name) ?? []).flatMap(beneath);
    return new Map([...parts.keys()].map((name) => [name, [...new Set(beneath(name))]]));
  }

  /** Udev's links, by their path below /dev, each with the name of its device. */
  links(): Map<string, string> {
    const dev = onNode(this.sysfsDir, "dev");
    const folders = ["mapper", ...namesIn(join(dev, "disk")).map((kind) => `disk/${kind}`)];
    const entries = folders
      .filter((folder) => existsSync(join(dev, folder)))
      .flatMap((folder) =>
        readdirSync(join(dev, folder), { withFileTypes: true })
          .filter((entry) => entry.isSymbolicLink())
          .map(({ name }) => [`${folder}/${name}`, basename(readlinkSync(join(dev, folder, name)))] as const),
      );
    return new Map(entries);
  }

  /** What the disk has completed since it was attached. Time in `io.cost`'s own queue is not in `waitedMs`. */
  completed({ name }: Pick<BlockDevice, "name">): { operations: number; bytes: number; waitedMs: number } | undefined {
    const fields = readText(this.#directory(name, "stat"))?.split(/\s+/).map(Number);
    const total = (...indexes: number[]): number => indexes.reduce((sum, index) => sum + (fields?.[index] ?? 0), 0);
    return fields && { operations: total(0, 4), bytes: 512 * total(2, 6), waitedMs: total(3, 7) };
  }
}

function identify(device: BlockDevice, directory: string): Disk {
  const serial = readLabel(directory, ["serial", "device/serial"]);
  const id = readLabel(directory, ["wwid", "device/wwid"]) ?? serial ?? device.name;
  return { ...device, id, serial, numaNode: numaNodeOf(directory) };
}
