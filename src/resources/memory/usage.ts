import { statfsSync } from "node:fs";
import { join } from "node:path";
import { readCount, readText } from "../../linux/cgroup-files.ts";
import { cgroupPath } from "../../linux/cgroup-path.ts";
import { Cgroups } from "../../linux/cgroups.ts";
import { readNodeMemory, readNumaTopology } from "../../linux/numa-topology.ts";
import type { ClaimInfo } from "../../model/claim-info.ts";
import { type Device, NUMA_NODE } from "../../model/device.ts";
import type { LiveSandbox, Sandbox } from "../../model/sandbox.ts";
import type { Contest, Figures, MeasuredPod, Measurement, UsageDefinition } from "../../model/usage.ts";
import { formatQuantity, parseQuantity } from "../../support/quantity.ts";
import {
  cellOf,
  cgroupsOfClaim,
  column,
  containersBoundBy,
  measureEach,
  percent,
  secondsStalled,
  show,
  showBesideGrant,
  sumKnown,
  waitingPanel,
} from "../usage.ts";
import { type Budget, budgetsOf, grantedOf, memoryBudgets } from "./budgets.ts";
import { hugetlbFile } from "./cgroup-limits.ts";
import { isHugePages } from "./kinds.ts";
import { numaNodesOf } from "./pod-plan.ts";

const FILES = {
  1: { now: "memory.usage_in_bytes", peak: "memory.max_usage_in_bytes", idle: "total_inactive_file" },
  2: { now: "memory.current", peak: "memory.peak", idle: "inactive_file" },
};

/** Cgroup v1 counts a kill only in the container's own cgroup, which goes with it. By container ID. */
const killsSeen = new WeakMap<Sandbox, Map<string, number>>();

/** The working set, as `kubectl top` has it. */
function bytesUsed({ version }: Cgroups, directory: string): number | undefined {
  const now = readCount(join(directory, FILES[version].now));
  return now && Math.max(0, now - (readCount(join(directory, "memory.stat"), FILES[version].idle) ?? 0));
}

export function bytesOutside(
  { version }: Cgroups,
  directory: string,
  numaNodes: readonly number[],
): number | undefined {
  const lines = readText(join(directory, "memory.numa_stat"))?.match(/^((anon|file) |hierarchical_total=).*/gm);
  if (!lines || numaNodes.length === 0) return undefined;
  const remote = [...lines.join(" ").matchAll(/ N(\d+)=(\d+)/g)].filter(
    ([, node]) => !numaNodes.includes(Number(node)),
  );
  // Version 1 counts pages, and procfs gives their size as that of its blocks.
  const unit = version === 1 ? statfsSync("/proc").bsize : 1;
  return unit * remote.reduce((total, [, , count]) => total + Number(count), 0);
}

function killsOnV1(cgroups: Cgroups, pod: MeasuredPod, own: readonly Budget[], isWholePod: boolean): number {
  const kills = killsSeen.get(pod.sandbox) ?? new Map<string, number>();
  killsSeen.set(pod.sandbox, kills);
  const running = containersBoundBy(pod, own);
  for (const { id, cgroupsPath } of running) {
    const file = join(cgroups.directory("memory", cgroupPath(cgroupsPath)), "memory.oom_control");
    kills.set(id, readCount(file, "oom_kill") ?? kills.get(id) ?? 0);
  }
  for (const id of pod.oomKilled) kills.set(id, kills.get(id) || 1);
  return sumKnown(isWholePod ? [...kills.values()] : running.map(({ id }) => kills.get(id))) ?? 0;
}

function memoryFigures(cgroups: Cgroups, pod: MeasuredPod, claim: ClaimInfo, all: readonly Budget[]): Figures {
  const own = all.filter((budget) => budget.claim === claim);
  if (own.length === 0) return {};
  const paths = cgroupsOfClaim(pod, claim, all);
  const total = (read: (directory: string) => number | undefined): number | undefined =>
    sumKnown(paths.map((path) => read(cgroups.directory("memory", path))));
  return {
    memory_granted_bytes: Number(grantedOf(own, "memory")),
    memory_used_bytes: total((directory) => bytesUsed(cgroups, directory)),
    memory_peak_bytes: total((directory) => readCount(join(directory, FILES[cgroups.version].peak))),
    memory_remote_bytes: total((directory) => bytesOutside(cgroups, directory, numaNodesOf(own))),
    oom_kills_total:
      cgroups.version === 2
        ? total((directory) => readCount(join(directory, "memory.events"), "oom_kill"))
        : killsOnV1(cgroups, pod, own, paths[0] === cgroupPath(pod.sandbox.cgroupParent)),
  };
}

function hugePageFigures(cgroups: Cgroups, pod: MeasuredPod, claim: ClaimInfo, all: readonly Budget[]): Figures {
  const own = all.filter((budget) => budget.claim === claim);
  const kinds = [...new Set(own.map(({ kind }) => kind).filter(isHugePages))];
  const used = kinds.flatMap((kind) => {
    const alike = all.filter((budget) => budget.kind === kind);
    return cgroupsOfClaim(pod, claim, alike).map((path) =>
      readCount(join(cgroups.directory("hugetlb", path), hugetlbFile(kind, "current"))),
    );
  });
  return {
    hugepages_granted_bytes: sumKnown(kinds.map((kind) => Number(grantedOf(own, kind)))),
    hugepages_used_bytes: sumKnown(used),
  };
}

export function measureMemory(sysfsDir: string, pods: readonly MeasuredPod[]): Promise<Measurement[]> {
  const cgroups = new Cgroups(sysfsDir);
  return measureEach(pods, (pod, claim) => {
    const budgets = pod.claims.flatMap(budgetsOf);
    return {
      ...memoryFigures(cgroups, pod, claim, memoryBudgets(budgets)),
      ...hugePageFigures(cgroups, pod, claim, budgets),
    };
  });
}

export function measureUse(sysfsDir: string, { sandbox }: LiveSandbox): Figures {
  const cgroups = new Cgroups(sysfsDir);
  const directory = cgroups.directory("memory", cgroupPath(sandbox.cgroupParent));
  return {
    memory_used_bytes: bytesUsed(cgroups, directory),
    memory_limit_hits_total: readCount(join(directory, "memory.events"), "max"),
  };
}

export function measureWaiting(sysfsDir: string, { sandbox }: LiveSandbox): Figures {
  return {
    memory_wait_seconds_total: secondsStalled(new Cgroups(sysfsDir), cgroupPath(sandbox.cgroupParent), "memory"),
  };
}

/** Of memory, what the kernel cannot reclaim. */
export function measureDevice(sysfsDir: string, { attributes }: Device): Figures {
  const { numa, nodes } = readNumaTopology(sysfsDir);
  const { id = 0, hugePages = [] } = nodes.find((node) => node.id === (attributes[NUMA_NODE] ?? 0)) ?? {};
  if (attributes.pageSize) {
    const pool = hugePages.find(({ pageSize }) => pageSize === parseQuantity(String(attributes.pageSize)));
    return { size: pool && Number(pool.total - pool.free) };
  }
  if (!numa) return {};
  const { total, available } = readNodeMemory(sysfsDir, id);
  return { size: Number(hugePages.reduce((rest, pool) => rest - pool.total, total - available)) };
}

const MEMORY = column("memory_used_bytes", "bytes");
const MEMORY_WAIT = { figure: "memory_wait", show: percent };
const STEP = 64 * 2 ** 20;

const contest: Contest = {
  amount: "memory",
  noun: "memory",
  used: MEMORY,
  granted: "memory_granted_bytes",
  isCap: true,
  heldBack({ memory_wait = 0, memory_limit_hits = 0 }) {
    const sign = `waited for memory ${percent(memory_wait)} of the time`;
    return memory_wait >= 0.05 ? { sign, byOwnLimit: memory_limit_hits > 0 } : undefined;
  },
  enough: ({ memory_used_bytes = 0 }, least) =>
    formatQuantity(BigInt(STEP * Math.ceil(Math.max(1, least, 2 * memory_used_bytes) / STEP)), "bytes"),
};

export const memoryUsage: UsageDefinition = {
  metrics: {
    memory_granted_bytes: "Memory granted.",
    memory_used_bytes: "The working set: memory in use, less inactive page cache.",
    memory_peak_bytes: "The most memory in use at once, page cache included.",
    memory_remote_bytes: "Pages on other NUMA nodes than the granted ones.",
    oom_kills_total: "Processes killed for lack of memory.",
    memory_wait_seconds_total: "Time in which the pod has waited for reclaim, or for pages that were reclaimed.",
    hugepages_granted_bytes: "Huge pages granted, of all sizes.",
    hugepages_used_bytes: "Huge pages in use.",
  },
  rates: (_, perSecond) => ({
    memory_wait: perSecond.memory_wait_seconds_total,
    memory_limit_hits: perSecond.memory_limit_hits_total,
  }),
  columns: {
    MEMORY: (figures) => showBesideGrant(figures.memory_used_bytes, figures.memory_granted_bytes, "bytes"),
    "MEMORY-WAIT": cellOf(MEMORY_WAIT),
    PEAK: (figures) => show(figures.memory_peak_bytes, "bytes"),
    REMOTE: (figures) => show(figures.memory_remote_bytes, "bytes"),
    "OOM-KILLS": (figures) => show(figures.oom_kills_total, "count"),
    HUGEPAGES: (figures) => showBesideGrant(figures.hugepages_used_bytes, figures.hugepages_granted_bytes, "bytes"),
  },
  podColumns: { MEMORY, "MEMORY-WAIT": MEMORY_WAIT },
  contests: [contest],
  panels: [
    waitingPanel("Waiting for memory", "memory_wait_seconds_total"),
    {
      title: "Memory used, of the grant",
      unit: "percentunit",
      queries: {
        now: "nodealloc_claim_memory_used_bytes / nodealloc_claim_memory_granted_bytes",
        peak: "nodealloc_claim_memory_peak_bytes / nodealloc_claim_memory_granted_bytes",
        "huge pages": "nodealloc_claim_hugepages_used_bytes / nodealloc_claim_hugepages_granted_bytes",
      },
    },
    { title: "Pages on other NUMA nodes", unit: "bytes", queries: { remote: "nodealloc_claim_memory_remote_bytes" } },
    {
      title: "OOM kills",
      unit: "short",
      queries: { kills: "increase(nodealloc_claim_oom_kills_total[$__rate_interval])" },
    },
  ],
};
