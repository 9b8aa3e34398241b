// The kernel's `io.cost` controller: a model of each disk's capacity, and the weights that divide it.
import { existsSync } from "node:fs";
import { basename, join } from "node:path";
import { readText, subdirectories, writeValue } from "../../linux/cgroup-files.ts";
import type { Cgroups } from "../../linux/cgroups.ts";
import { ownsKernel } from "../../linux/node-kernel.ts";
import type { Finding } from "../../model/device.ts";
import { HOST, type Setting } from "../../model/enforcer.ts";
import { NodeallocError } from "../../support/errors.ts";
import type { BlockDevice } from "./block-devices.ts";
import { OPERATION_BYTES } from "./settings.ts";

/** What a disk can do in a second. */
export interface Capacity {
  readonly iops: number;
  readonly throughput: number;
}

/** The seconds of the disk's time that the kernel charges for these operations. */
export function costOf({ operations, bytes }: { operations: number; bytes: number }, model: Capacity): number {
  return operations / model.iops + Math.max(0, bytes - operations * OPERATION_BYTES) / model.throughput;
}

/** Without a percentile a latency is no target, and only sets the kernel's period. Its odd value marks a disk as ours. */
const MARK = "rlat=25061";
const QOS = `ctrl=user rpct=0.00 ${MARK} wpct=0.00 wlat=25061 min=100.00 max=100.00`;
const [OFF, FOREIGN] = ["off", "set by another program"];

/** The value of `IoCost.model` that hands out this fraction of a capacity, as the kernel prints it. */
export function costValue(capacity: Capacity, pace: number): string {
  const [iops, throughput] = [capacity.iops, capacity.throughput].map((stated) => Math.round(pace * stated));
  const sides = ["r", "w"].map((side) => `${side}bps=${throughput} ${side}seqiops=${iops} ${side}randiops=${iops}`);
  return `ctrl=user model=linear ${sides.join(" ")}`;
}

function lineOf({ number }: BlockDevice, text: string | undefined): string | undefined {
  return new RegExp(`^${number} (.*)$`, "m").exec(text ?? "")?.[1];
}

export function whyNoIoCost(cgroups: Cgroups): Finding | undefined {
  const lack = (message: string): Finding => ({ reason: "DiskFloorsUnavailable", message });
  if (cgroups.version === 1) return lack("disks have no floors under cgroup v1; boot the node with cgroup v2");
  const obstacle = cgroups.lacks("io");
  if (obstacle) return obstacle;
  if (!ownsKernel(cgroups.sysfsDir))
    return lack("the node shares its kernel and its disks, which the agent leaves alone");
  if (existsSync(join(cgroups.mountPoint, "io.cost.qos"))) return undefined;
  return lack("the kernel has no io.cost; run one with CONFIG_BLK_CGROUP_IOCOST");
}

/** The controller on one disk. */
export class IoCost {
  readonly #files: readonly [qos: string, model: string];

  constructor(
    private readonly cgroups: Cgroups,
    private readonly disk: BlockDevice,
  ) {
    this.#files = [join(cgroups.mountPoint, "io.cost.qos"), join(cgroups.mountPoint, "io.cost.model")];
  }

  get isOurs(): boolean {
    return ![OFF, FOREIGN].includes(this.#read());
  }

  /** Another program's settings count even while it has them turned off. */
  get rival(): Finding | undefined {
    if (this.#read() !== FOREIGN) return undefined;
    const { name, number } = this.disk;
    const message =
      `another program has set io.cost for ${name}, and the agent leaves that alone; stop it, and write ` +
      `"${number} ctrl=auto" to io.cost.model and "${number} enable=0 ctrl=auto" to io.cost.qos`;
    return { reason: "DiskFloorsUnavailable", message };
  }

  /** At the path `HOST`. */
  readonly model = (): Setting => ({
    name: `io.cost@${this.disk.name}`,
    read: () => this.#read(),
    write: (_, value) => this.#write(value),
    files: () => this.#files,
    neutral: () => OFF,
    places: () => [HOST],
  });

  /** A weight for this one disk, which systemd leaves alone. The kernel takes it only once the disk has had a model. */
  readonly weight = (): Setting => {
    const { cgroups, disk } = this;
    const file = (path: string): string => join(cgroups.directory("io", path), "io.weight");
    return {
      name: `io.weight@${disk.name}`,
      read: (path) => lineOf(disk, readText(file(path))) ?? (cgroups.exists("io", path) ? "default" : undefined),
      write: (path, value) => writeValue(file(path), `${disk.number} ${value}`),
      neutral: () => "default",
      places: () => {
        const { pods, parents } = cgroups.podTree("io");
        return [...new Set([...["", ...parents].flatMap((parent) => childrenOf(cgroups, parent)), ...pods])];
      },
    };
  };

  #read(): string {
    const [qos = "", model = ""] = this.#files.map((file) => lineOf(this.disk, readText(file)));
    if (qos === `enable=1 ${QOS}`) return model;
    if (qos.includes(`${MARK} `)) return qos;
    return /enable=1|ctrl=user/.test(qos + model) ? FOREIGN : OFF;
  }

  /** The mark is set first and removed last, so an agent that dies in between knows the rest for its own. */
  async #write(value: string): Promise<void> {
    const [qos, model] = this.#files;
    const { rival, isOurs, disk } = this;
    if (rival && value === OFF) return;
    if (rival) throw new NodeallocError("unavailable", rival.message);
    if (!isOurs) await writeValue(qos, `${disk.number} enable=0 ${QOS}`);
    await writeValue(model, `${disk.number} ${value === OFF ? "ctrl=auto" : value}`);
    await writeValue(qos, `${disk.number} ${value === OFF ? "enable=0 ctrl=auto" : `enable=1 ${QOS}`}`);
  }
}

export function childrenOf(cgroups: Cgroups, parent: string): string[] {
  return subdirectories(cgroups.directory("io", parent)).map((directory) => join(parent, basename(directory)));
}

export interface IoStat {
  readonly operations: number;
  readonly bytes: number;
  /** What `io.cost` has charged, at the pace of the time, while it is on. */
  readonly chargedSeconds?: number;
}

/** By device number, what a cgroup and all below it have submitted. */
export function readIoStat(cgroups: Cgroups, path: string): Map<string, IoStat> {
  const text = readText(join(cgroups.directory("io", path), "io.stat")) ?? "";
  // Some kernels end no line after a device that has no figures.
  const lines = text.matchAll(/(\d+:\d+) rbytes=(\d+) wbytes=(\d+) rios=(\d+) wios=(\d+)(?:.* cost\.usage=(\d+))?/g);
  return new Map(
    Array.from(lines, ([, number = "", read, written, reads, writes, charged]) => [
      number,
      {
        operations: Number(reads) + Number(writes),
        bytes: Number(read) + Number(written),
        chargedSeconds: charged === undefined ? undefined : Number(charged) / 1e6,
      },
    ]),
  );
}
