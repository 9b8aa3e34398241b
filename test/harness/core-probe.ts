// What reaches some of the guest's CPUs, read from its kernel. The guest cannot be timed, so this counts.
import { intersection, parseCpuList } from "../../src/linux/cpu-list.ts";
import type { KubeObject } from "./api.ts";
import type { Machine } from "./machine.ts";

const MOVABLE = "find /proc/irq -name smp_affinity_list -perm -200";
export const NIC_STEERING = "/sys/class/net/uplink0/queues/rx-0/rps_cpus";
const MASKS = `${NIC_STEERING} /proc/irq/default_smp_affinity /sys/devices/virtual/workqueue/cpumask $(${MOVABLE})`;

/** By file, the affinity of each interrupt that can move, of future ones, of the NIC's RPS and of workqueues. */
export async function hostMasks(node: Machine): Promise<Record<string, string>> {
  const lines = (await node.sh(`grep -H '' ${MASKS}`)).trim().split("\n");
  return Object.fromEntries(lines.map((line) => line.split(":")));
}

/** Those of `hostMasks` that allow one of these CPUs. */
export async function masksOn(node: Machine, cpus: readonly number[]): Promise<string[]> {
  const allows = ([file, value]: [string, string]): boolean =>
    file.endsWith("_list")
      ? intersection(parseCpuList(value) ?? [], cpus).length > 0
      : cpus.some((cpu) => Number.parseInt(value, 16) & (1 << cpu));
  return Object.entries(await hostMasks(node))
    .filter(allows)
    .map(([file]) => file);
}

/** The names of the user threads outside the pod's cgroup that may run on one of these CPUs. */
export async function otherThreadsOn(node: Machine, cpus: readonly number[], pod: KubeObject): Promise<string[]> {
  const own = `find /sys/fs/cgroup -path '*${pod.metadata.uid.replaceAll("-", "_")}*' -name cgroup.threads -exec cat {} +`;
  const fields = "'^(Name|Pid|Kthread|Cpus_allowed_list):'";
  // The pod's threads are listed before and after, since some come and go.
  const script = `${own}; echo @; cat /proc/[0-9]*/task/*/status 2>/dev/null | grep -E ${fields}; echo @; ${own}`;
  const [before = "", statuses = "", after = ""] = (await node.sh(script)).split(/^@$/m);
  const threads = [...statuses.matchAll(/Name:\t(.*)\nPid:\t(\d+)\nKthread:\t0\nCpus_allowed_list:\t(.*)/g)];
  if (threads.length === 0) throw new Error("the kernel shows no user thread");
  const ofPod = new Set(`${before}\n${after}`.split("\n"));
  const candidates = threads.filter(
    ([, , id = "", list = ""]) => !ofPod.has(id) && intersection(parseCpuList(list) ?? [], cpus).length > 0,
  );
  const alive = (
    await node.sh(`for id in ${candidates.map(([, , id]) => id).join(" ")}; do [ ! -e /proc/$id ] || echo $id; done`)
  ).split("\n");
  return candidates.filter(([, , id = ""]) => alive.includes(id)).map(([, name = ""]) => name);
}

/** How many device interrupts these CPUs have had since the boot. */
export async function interruptsOn(
  node: Machine,
  cpus: readonly number[],
): Promise<{ movable: number; fixed: number }> {
  const text = await node.sh(`${MOVABLE}; cat /proc/interrupts`);
  const counts = { movable: 0, fixed: 0 };
  for (const [, number, columns = ""] of text.matchAll(/^ *(\d+):((?: +\d+){8})/gm)) {
    const byCpu = columns.trim().split(/ +/).map(Number);
    const kind = text.includes(`/proc/irq/${number}/`) ? "movable" : "fixed";
    for (const cpu of cpus) counts[kind] += byCpu[cpu] ?? 0;
  }
  return counts;
}

/** Sends the NIC's interrupts to CPU 4, as a driver's hint or a tuning script would. */
export const PIN_NIC = `for irq in /sys/class/net/uplink0/device/../msi_irqs/*; do echo 4 >/proc/irq/\${irq##*/}/smp_affinity_list; done`;

/** A script that keeps the host busy for so long: processes that compute, pings to the gateway, and disk writes. */
export function hostLoad(seconds: number, processes = 4): string {
  const forAWhile = (step: string): string => `timeout ${seconds} sh -c 'while :; do ${step}; done' >/dev/null 2>&1 &`;
  return [
    ...Array.from({ length: processes }, () => forAWhile("head -c 300000 /dev/zero | md5sum")),
    forAWhile("busybox ping -c 200 -i 0.01 -s 1400 $(ip route show default | cut -d\\  -f3)"),
    forAWhile("dd if=/dev/zero of=/var/lib/load bs=64k count=64 conv=fsync"),
    "wait; rm -f /var/lib/load",
  ].join("\n");
}
