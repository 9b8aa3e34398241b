import { join } from "node:path";
import { readCount, readText, subdirectories } from "../../linux/cgroup-files.ts";
import { cgroupPath } from "../../linux/cgroup-path.ts";
import { Cgroups } from "../../linux/cgroups.ts";
import { readCpusOfNode, readOnlineCpus } from "../../linux/cpu-topology.ts";
import { type Device, NUMA_NODE } from "../../model/device.ts";
import type { LiveSandbox, Sandbox } from "../../model/sandbox.ts";
import type { Contest, Figures, MeasuredPod, Measurement, UsageDefinition } from "../../model/usage.ts";
import { cellOf, cgroupsOfClaim, measureEach, percent, secondsStalled, sumKnown, waitingPanel } from "../usage.ts";
import { countOf, cpuGrants } from "./grants.ts";
import { advanceQueued, type Queued, readThread } from "./run-queue.ts";

function secondsUsed(cgroups: Cgroups, path: string): number | undefined {
  const [file, key, perSecond] =
    cgroups.version === 2 ? ["cpu.stat", "usage_usec", 1e6] : ["cpuacct.usage", undefined, 1e9];
  const ticks = readCount(join(cgroups.directory("cpuacct", path), file), key);
  return ticks && ticks / perSecond;
}

export function measureCpus(sysfsDir: string, pods: readonly MeasuredPod[]): Promise<Measurement[]> {
  const cgroups = new Cgroups(sysfsDir);
  return measureEach(pods, (pod, claim) => {
    const requests = pod.claims.flatMap((each) => cpuGrants([each]).map(({ request }) => ({ claim: each, request })));
    return {
      cpus_granted: Number(countOf(cpuGrants([claim]))),
      cpu_seconds_total: sumKnown(cgroupsOfClaim(pod, claim, requests).map((path) => secondsUsed(cgroups, path))),
    };
  });
}

export function measureUse(sysfsDir: string, { sandbox }: LiveSandbox): Figures {
  return { cpu_seconds_total: secondsUsed(new Cgroups(sysfsDir), cgroupPath(sandbox.cgroupParent)) };
}

const MOST_THREADS = 2000;
const queued = new WeakMap<Sandbox, Queued>();

function threadsIn(directory: string): string[] {
  const own = ["tasks", "cgroup.threads"].flatMap((file) => readText(join(directory, file))?.match(/\d+/g) ?? []);
  return [...own, ...subdirectories(directory).flatMap(threadsIn)];
}

function secondsQueued(cgroups: Cgroups, sandbox: Sandbox): number {
  const ids = threadsIn(cgroups.directory("cpu", cgroupPath(sandbox.cgroupParent))).slice(0, MOST_THREADS);
  const now = advanceQueued(queued.get(sandbox), ids.map(readThread), performance.now() / 1000);
  queued.set(sandbox, now);
  return now.total;
}

export function measureWaiting(sysfsDir: string, { sandbox, containers }: LiveSandbox): Figures {
  const cgroups = new Cgroups(sysfsDir);
  const [key, perSecond] = cgroups.version === 2 ? ["throttled_usec", 1e6] : ["throttled_time", 1e9];
  const paths = [sandbox.cgroupParent, ...containers.map(({ cgroupsPath }) => cgroupsPath)].map(cgroupPath);
  const throttled = sumKnown(paths.map((path) => readCount(join(cgroups.directory("cpu", path), "cpu.stat"), key)));
  return {
    cpu_wait_seconds_total: secondsStalled(cgroups, paths[0] ?? "", "cpu") ?? secondsQueued(cgroups, sandbox),
    cpu_throttled_seconds_total: throttled && throttled / perSecond,
  };
}

/** The seconds in which the device's CPUs were neither idle nor taken by a hypervisor. */
export function measureDevice(sysfsDir: string, { attributes }: Device): Figures {
  const numaNode = attributes[NUMA_NODE];
  const cpus = numaNode === undefined ? readOnlineCpus(sysfsDir) : readCpusOfNode(sysfsDir, Number(numaNode));
  const lines = [...(readText("/proc/stat") ?? "").matchAll(/^cpu(\d+) (\d+) (\d+) (\d+) \d+ \d+ (\d+) (\d+)/gm)];
  const ticks = lines.flatMap(([, cpu, ...busy]) => (cpus.includes(Number(cpu)) ? busy.map(Number) : []));
  return { cpus_total: sumKnown(ticks.map((count) => count / 100)) };
}

const CPU = { figure: "cpus_used", show: (cpus: number) => cpus.toFixed(2) };
const CPU_WAIT = { figure: "cpu_wait", show: percent };

const contest: Contest = {
  amount: "cpus",
  noun: "the CPUs",
  used: CPU,
  granted: "cpus_granted",
  heldBack({ cpu_wait = 0, cpu_throttled = 0 }) {
    const byOwnLimit = cpu_throttled > cpu_wait / 2;
    return cpu_wait >= 0.2 ? { sign: `waited for a CPU ${percent(cpu_wait)} of the time`, byOwnLimit } : undefined;
  },
  // A thread that always either ran or waited needs one CPU, and the two readings are not exact.
  enough: ({ cpus_used = 0, cpu_wait = 0 }, least) => String(Math.ceil(Math.max(1, least, cpus_used + cpu_wait - 0.2))),
};

export const cpuUsage: UsageDefinition = {
  metrics: {
    cpus_granted: "Exclusive logical CPUs.",
    cpu_seconds_total: "CPU time of the containers that have those CPUs.",
    cpu_wait_seconds_total: "Time in which the pod has waited for a CPU.",
    cpu_throttled_seconds_total: "Time for which CPU limits have stopped the pod's containers.",
  },
  rates: (_, perSecond) => ({
    cpus_used: perSecond.cpu_seconds_total,
    // Without pressure files, the waits of threads add up, and a long one is counted when it ends.
    cpu_wait: perSecond.cpu_wait_seconds_total && Math.min(1, perSecond.cpu_wait_seconds_total),
    cpu_throttled: perSecond.cpu_throttled_seconds_total,
  }),
  columns: {
    CPUS: ({ cpus_used, cpus_granted }) => (cpus_granted ? `${cpus_used?.toFixed(2) ?? "?"}/${cpus_granted}` : ""),
    "CPU-WAIT": cellOf(CPU_WAIT),
  },
  podColumns: { CPU, "CPU-WAIT": CPU_WAIT },
  contests: [contest],
  panels: [
    waitingPanel("Waiting for a CPU", "cpu_wait_seconds_total"),
    {
      title: "CPUs used, of the grant",
      unit: "percentunit",
      queries: { used: "rate(nodealloc_claim_cpu_seconds_total[$__rate_interval]) / nodealloc_claim_cpus_granted" },
    },
  ],
};
