// What of the host has a set of CPUs that can be changed: interrupts, packet steering, workqueues and systemd's top-level units.
import { existsSync, readdirSync, statSync } from "node:fs";
import { basename, join } from "node:path";
import { readNodeList, readText, subdirectories, writeValue } from "../../../linux/cgroup-files.ts";
import { Cgroups } from "../../../linux/cgroups.ts";
import { difference, formatCpuMask, parseCpuMask } from "../../../linux/cpu-list.ts";
import { readCpusOfNode, readOnlineCpus } from "../../../linux/cpu-topology.ts";
import { onNode } from "../../../linux/node-kernel.ts";
import type { Systemd } from "../../../linux/systemd.ts";
import { hasCode } from "../../../support/errors.ts";

export interface Affinity {
  readonly name: string;
  /** `undefined` once it has gone. */
  read(): number[] | undefined;
  /** Throws if a later try may succeed. What the kernel refuses for good just stays as it is. */
  write(cpus: readonly number[]): Promise<void>;
  /** The name of the one whose CPUs it gets when it appears. */
  readonly copies?: string;
  /** The CPUs that are best for it once it has none of its own left. */
  near?(): readonly number[];
  /** Where it really runs, if that can be fewer than `read` gives. */
  effective?(): number[] | undefined;
}

const NEW_INTERRUPTS = "default";
/** The kernel places the interrupt itself, the CPUs cannot take it, or it has gone. */
const REFUSALS = ["EPERM", "EACCES", "EIO", "EINVAL", "ENOSPC", "ENOENT"] as const;

function mask(name: string, file: string): Affinity {
  return {
    name,
    read: () => parseCpuMask(readText(file) ?? ""),
    write: (cpus) => writeValue(file, formatCpuMask(cpus)),
  };
}

const interruptDirs = (sysfsDir: string): string[] => subdirectories(onNode(sysfsDir, "proc/irq"));

/** The mask of future interrupts comes first, so that none appears unseen with the old one. */
export function interrupts(sysfsDir: string): Affinity[] {
  const present = interruptDirs(sysfsDir).map((directory): Affinity => {
    const own = mask(basename(directory), join(directory, "smp_affinity"));
    return {
      ...own,
      write: (cpus) =>
        own.write(cpus).catch((error: Error) => {
          if (!REFUSALS.some((code) => hasCode(error.cause, code))) throw error;
        }),
      copies: NEW_INTERRUPTS,
      near: () => readCpusOfNode(sysfsDir, Number(readText(join(directory, "node")))),
      effective: () => readNodeList(join(directory, "effective_affinity_list")),
    };
  });
  return [mask(NEW_INTERRUPTS, onNode(sysfsDir, "proc/irq/default_smp_affinity")), ...present];
}

/** A CPU for each interrupt that cannot leave it. Only from Linux 6.12 does its read-only file show that. */
export function cpusOfFixedInterrupts(sysfsDir: string): number[] {
  return interruptDirs(sysfsDir).flatMap((directory) => {
    const { mode = 0o200 } = statSync(join(directory, "smp_affinity"), { throwIfNoEntry: false }) ?? {};
    return mode & 0o200 ? [] : (readNodeList(join(directory, "effective_affinity_list")) ?? []);
  });
}

/** RPS hands what a NIC receives to these CPUs. An empty mask, the default, turns it off and so stays as it is. */
export function packetSteering(sysfsDir: string): Affinity[] {
  const links = onNode(sysfsDir, "sys/class/net");
  const nics = existsSync(links) ? readdirSync(links).filter((name) => existsSync(join(links, name, "device"))) : [];
  return nics.flatMap((nic) =>
    subdirectories(join(links, nic, "queues"))
      .filter((queue) => existsSync(join(queue, "rps_cpus")))
      .map((queue) => mask(`${nic}/${basename(queue)}`, join(queue, "rps_cpus"))),
  );
}

/** One mask bounds all the workers that are not bound to a CPU. */
export function workqueues(sysfsDir: string): Affinity[] {
  return [mask("unbound", onNode(sysfsDir, "sys/devices/virtual/workqueue/cpumask"))];
}

/** Such as `system.slice`, `user.slice` and `init.scope`: all but the one with the pods. */
export function hostUnits(sysfsDir: string, connect: () => Promise<Systemd>): Affinity[] {
  const cgroups = new Cgroups(sysfsDir);
  const withPods = cgroups.kubepods("cpuset")?.split("/")[0];
  if (cgroups.version === 1 || !withPods?.endsWith(".slice")) return [];
  const units = subdirectories(cgroups.mountPoint).map((directory) => basename(directory));
  return units
    .filter((unit) => /\.(slice|scope)$/.test(unit) && unit !== withPods)
    .map((unit) => ({
      name: unit,
      read() {
        const own = readNodeList(join(cgroups.mountPoint, unit, "cpuset.cpus"));
        return own?.length ? own : cgroups.exists("cpuset", unit) ? readOnlineCpus(sysfsDir) : undefined;
      },
      async write(cpus) {
        const systemd = await connect();
        try {
          await systemd.set(unit, new Map([["AllowedCPUs", cpus]]));
          // The kernel refuses to empty a set that is in use, so the property is emptied after it has listed them all.
          if (difference(readOnlineCpus(sysfsDir), cpus).length === 0)
            await systemd.set(unit, new Map([["AllowedCPUs", []]]));
        } finally {
          systemd.close();
        }
      },
    }));
}
