import { join } from "node:path";
import { NodeallocError } from "../support/errors.ts";
import { readNodeList, readText, subdirectories } from "./cgroup-files.ts";
import { intersection } from "./cpu-list.ts";

export interface Core {
  /** Its online hardware threads. */
  readonly cpus: readonly number[];
  /** Absent when the kernel shows no NUMA nodes. */
  readonly numaNode?: number;
  /** The same for cores that share an L3 cache, and for all that have none. */
  readonly cache: string;
  /** Higher for a faster kind of core, where the kernel tells them apart. */
  readonly speed: number;
}

export function readOnlineCpus(sysfsDir: string): number[] {
  const file = join(sysfsDir, "devices/system/cpu/online");
  const online = readNodeList(file);
  if (!online?.length) throw new NodeallocError("unavailable", `${file} lists no CPUs`);
  return online;
}

/** Those named by `isolcpus`, between which the kernel does not move threads. */
export function readIsolatedCpus(sysfsDir: string): number[] {
  return readNodeList(join(sysfsDir, "devices/system/cpu/isolated")) ?? [];
}

/** Empty for a NUMA node that has only memory. */
export function readCpusOfNode(sysfsDir: string, numaNode: number): number[] {
  return readNodeList(join(sysfsDir, `devices/system/node/node${numaNode}/cpulist`)) ?? [];
}

/** In order of their first CPU. */
export function readCores(sysfsDir: string, online: readonly number[]): Core[] {
  const nodeOf = new Map<number, number>();
  for (const directory of subdirectories(join(sysfsDir, "devices/system/node"))) {
    const id = /node(\d+)$/.exec(directory)?.[1];
    for (const cpu of id === undefined ? [] : readCpusOfNode(sysfsDir, Number(id))) nodeOf.set(cpu, Number(id));
  }
  return online.flatMap((cpu) => {
    const directory = join(sysfsDir, `devices/system/cpu/cpu${cpu}`);
    const cpus = intersection(readNodeList(join(directory, "topology/thread_siblings_list")) ?? [cpu], online);
    if (cpus[0] !== cpu) return [];
    const l3 = subdirectories(join(directory, "cache")).find((index) => readText(join(index, "level")) === "3");
    const cache = (l3 && readText(join(l3, "shared_cpu_list"))) ?? "";
    return { cpus, numaNode: nodeOf.get(cpu), cache, speed: Number(readText(join(directory, "cpu_capacity")) ?? 0) };
  });
}
