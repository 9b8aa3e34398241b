/** What stands in the way of the memory guarantees on this node. */
import { join } from "node:path";
import { readText } from "../../linux/cgroup-files.ts";
import type { Cgroups } from "../../linux/cgroups.ts";
import { difference, formatCpuList, union } from "../../linux/cpu-list.ts";
import { type ClaimInfo, holdersOf } from "../../model/claim-info.ts";
import type { PodView } from "../../model/cluster.ts";
import type { Finding } from "../../model/device.ts";
import { type Allocations, claimsOnAny } from "../../model/resource.ts";
import { excess, max, roundDown, sum } from "../../support/arithmetic.ts";
import { formatRounded } from "../../support/quantity.ts";
import { bytesOnDevice } from "./budgets.ts";
import { dedicatedNodes } from "./dedicated.ts";
import { demandsOf } from "./demands.ts";
import { MEBIBYTE } from "./kinds.ts";
import { Kubepods } from "./kubepods.ts";
import type { Pool } from "./pools.ts";
import type { MemorySettings } from "./settings.ts";

const rounded = (bytes: bigint): string => formatRounded(bytes, "bytes");

export function settingFindings(cgroups: Cgroups, settings: MemorySettings): Finding[] {
  const { protect, dedicatedNumaNodes } = settings;
  if (cgroups.version === 1 && (protect || dedicatedNumaNodes.length > 0)) {
    const message = "memory.protect and memory.dedicatedNumaNodes need cgroup v2, and have no effect on this node";
    return [{ reason: "GuaranteesNeedCgroupV2", message }];
  }
  const ignored = difference(union([dedicatedNumaNodes]), dedicatedNodes(cgroups, settings));
  if (ignored.length === 0) return [];
  const message =
    `NUMA node ${formatCpuList(ignored)} is not dedicated: a dedicated node must have memory that pods may use, and ` +
    "another must be left for the pods without a grant there";
  return [{ reason: "NumaNodeNotDedicated", message }];
}

export function dedicatedFindings(
  cgroups: Cgroups,
  sysfsDir: string,
  { pools, dedicated }: { readonly pools: readonly Pool[]; readonly dedicated: readonly number[] },
  allocations: Allocations,
): Finding[] {
  if (dedicated.length === 0) return [];
  const memory = pools.filter(({ kind }) => kind === "memory");
  const claims = claimsOnAny(
    allocations,
    memory.map(({ device }) => device),
  );
  const isDedicated = ({ numaNode }: Pool): boolean => dedicated.includes(numaNode);
  return [
    ...memory.filter(isDedicated).flatMap((pool) => heldByOthers(cgroups, sysfsDir, pool, claims)),
    ...sharedNodesTooSmall(
      memory.filter((pool) => !isDedicated(pool)),
      claims,
      allocations.pods(),
    ),
  ];
}

/** What reclaim cannot free on a NUMA node, huge pages aside. */
function unreclaimableOn(sysfsDir: string, pool: Pool): bigint {
  const meminfo = readText(join(sysfsDir, `devices/system/node/node${pool.numaNode}/meminfo`)) ?? "";
  const lines = meminfo.matchAll(/ (?:MemFree|Active\(file\)|Inactive\(file\)|SReclaimable): +(\d+) kB/g);
  return excess(pool.exact, sum([...lines].map(([, kibibytes = "0"]) => BigInt(kibibytes) * 1024n)));
}

/** The kernel and the host's daemons are not kept off, and a moved pod leaves its shared pages behind. */
function heldByOthers(cgroups: Cgroups, sysfsDir: string, pool: Pool, claims: readonly ClaimInfo[]): Finding[] {
  const kubepods = Kubepods.find(cgroups, "memory");
  const holders = holdersOf(claims.filter((claim) => bytesOnDevice(claim, pool.device) > 0n));
  const ours = sum([...holders.keys()].map((uid) => kubepods?.residentOn(uid, pool.numaNode) ?? 0n));
  // In coarse steps, or the figure would cause a write at each scan.
  const others = roundDown(
    excess(unreclaimableOn(sysfsDir, pool), ours),
    max(64n * MEBIBYTE, roundDown(pool.exact / 128n, 64n * MEBIBYTE)),
  );
  if (others <= pool.systemReserved + excess(pool.exact, pool.steady)) return [];
  const message =
    `the kernel, host processes and pods without a grant hold over ${rounded(others)} of the dedicated NUMA node ` +
    `${pool.numaNode}, and memory.systemReserved keeps back ${rounded(pool.systemReserved)}; raise that, or grants may not all fit`;
  return [{ reason: "DedicatedNodeInUse", message }];
}

/** The scheduler counts the whole machine's memory for requests, which can now be met only on the other nodes. */
function sharedNodesTooSmall(
  shared: readonly Pool[],
  claims: readonly ClaimInfo[],
  pods: readonly PodView[],
): Finding[] {
  const total = sum(shared.map(({ exact }) => exact));
  const requested = sum(demandsOf("memory", claims, pods).map((demand) => demand.requested));
  const granted = sum(shared.flatMap(({ device }) => claims.map((claim) => bytesOnDevice(claim, device))));
  if (requested + granted <= total) return [];
  const message =
    `the NUMA nodes that are not dedicated have ${rounded(total)}, but pods request ${rounded(requested)} and claims ` +
    `hold ${rounded(granted)} there; move pods away, or dedicate fewer nodes`;
  return [{ reason: "SharedNodesTooSmall", message }];
}
