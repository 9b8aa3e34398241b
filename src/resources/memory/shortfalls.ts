import { Cgroups } from "../../linux/cgroups.ts";
import { readNumaTopology, readReservedHugePages } from "../../linux/numa-topology.ts";
import type { ClaimInfo } from "../../model/claim-info.ts";
import type { PodView } from "../../model/cluster.ts";
import type { Finding } from "../../model/device.ts";
import { excess, max, min, sum } from "../../support/arithmetic.ts";
import { qualifiedName } from "../../support/names.ts";
import { formatRounded } from "../../support/quantity.ts";
import { listFirst } from "../../support/short-list.ts";
import { type Budget, budgetsOf, bytesOnDevice, statedBeyond } from "./budgets.ts";
import { bytesText, type HugePagesKind, isHugePages, type Kind, pageSizeOf } from "./kinds.ts";
import { Kubepods } from "./kubepods.ts";
import { type Pool, poolsOf } from "./pools.ts";
import type { MemorySettings } from "./settings.ts";

export interface Holders {
  /** Every claim with a grant of the kind in question. */
  readonly claims: readonly ClaimInfo[];
  readonly pods: readonly PodView[];
  /** The one among `claims` that is being admitted. Other NUMA nodes' troubles are then no concern. */
  readonly candidate?: ClaimInfo;
}

interface PageAccounting {
  readonly kind: HugePagesKind;
  readonly pools: readonly Pool[];
  readonly demands: readonly Demand[];
  readonly kubepods: Kubepods | undefined;
}

/** The first reason why the machine cannot give all the huge pages of one size that claims and pods ask for. */
export function hugePageShortfall(
  { sysfsDir, settings }: { readonly sysfsDir: string; readonly settings: MemorySettings },
  kind: HugePagesKind,
  { claims, pods, candidate }: Holders,
): Finding | undefined {
  const known = new Set(pods.map((pod) => pod.uid));
  const isUnseenNewcomer = (demand: Demand): boolean =>
    demand.claims.some((claim) => claim === candidate && !claim.pods.some(({ uid }) => known.has(uid)));
  const demands = demandsOf(kind, claims, pods).map((demand) =>
    isUnseenNewcomer(demand) ? { ...demand, mayHaveStarted: false } : demand,
  );

  const look = (): Finding | undefined => {
    const pools = poolsOf(readNumaTopology(sysfsDir), settings).filter((pool) => pool.kind === kind);
    const accounting = { kind, pools, demands, kubepods: Kubepods.find(new Cgroups(sysfsDir)) };
    const concerned = pools.filter((pool) => !candidate || bytesOnDevice(candidate, pool.device) > 0n);
    return (
      overcommitted(accounting, candidate) ??
      overKubeletLimit(accounting) ??
      concerned.map((pool) => takenOnNode(accounting, pool)).find(Boolean) ??
      takenOnMachine(accounting, readReservedHugePages(sysfsDir, pageSizeOf(kind)))
    );
  };
  // The counters are not read at one instant, so pages freed in between can look like a shortfall once.
  return look() && look();
}

/** Ordinary requests name no NUMA node, so they are set against all the pools together. */
function overcommitted({ kind, pools, demands }: PageAccounting, candidate?: ClaimInfo): Finding | undefined {
  const allocatable = sum(pools.map((pool) => excess(pool.exact, pool.systemReserved)));
  const granted = sum(demands.map((demand) => demand.granted));
  const requested = sum(demands.map((demand) => demand.requested));
  if (requested === 0n || granted + requested <= allocatable) return undefined;
  // A refusal reaches the claim's owner, who is not to learn the names in other namespaces.
  const named = listRequests(demands.filter(({ name }) => !candidate || name.startsWith(`${candidate.namespace}/`)));
  return {
    reason: "HugePagesOvercommitted",
    message:
      `the node has ${bytesText(allocatable)} of ${kind}, but claims come to ${bytesText(granted)} and pods' own ` +
      `requests to ${bytesText(requested)}${named && ` (${named})`}`,
  };
}

function overKubeletLimit({ kind, demands, kubepods }: PageAccounting): Finding | undefined {
  const committed = sum(demands.map(({ granted, requested }) => granted + requested));
  const limit = kubepods?.limit(kind);
  if (!limit || committed <= limit.bytes) return undefined;
  return {
    reason: "HugePagesBlocked",
    message:
      `claims and pods' own requests come to ${bytesText(committed)} of ${kind}, but ${limit.file} lets pods have ` +
      `${bytesText(limit.bytes)}; restart kubelet if the pools grew after it started`,
  };
}

function takenOnNode({ kind, demands, kubepods }: PageAccounting, pool: Pool): Finding | undefined {
  const { used = 0n, free = 0n } = pool.pages ?? {};
  const usages = demands.flatMap((demand) => {
    const committed = sum(demand.claims.map((claim) => bytesOnDevice(claim, pool.device)));
    if (committed === 0n) return [];
    return { committed, taken: takenBy(demand, (uid) => kubepods?.touched(uid, kind, pool.numaNode)) };
  });
  const { needed, outsiders } = outstanding(usages, used);
  if (needed <= free) return undefined;
  return {
    reason: "HugePagesUnavailable",
    message:
      `the kernel has ${bytesText(free)} free of ${bytesText(used + free)} in ${pool.device}, but claims still need ` +
      `${bytesText(needed)}; ${bytesText(outsiders)} is in use outside claims`,
  };
}

function takenOnMachine({ kind, pools, demands, kubepods }: PageAccounting, reserved: bigint): Finding | undefined {
  const available = excess(sum(pools.map((pool) => pool.pages?.free ?? 0n)), reserved);
  const usages = demands.map((demand) => ({
    committed: demand.granted + demand.requested,
    taken: takenBy(demand, (uid) => kubepods?.committed(uid, kind)),
  }));
  const { needed, outsiders } = outstanding(usages, sum(pools.map((pool) => pool.pages?.used ?? 0n)) + reserved);
  if (needed <= available) return undefined;
  return {
    reason: "HugePagesUnavailable",
    message:
      `the kernel has ${bytesText(available)} of ${kind} that is neither used nor reserved, but claims and pods still ` +
      `need ${bytesText(needed)}; ${bytesText(outsiders)} is used or reserved outside them`,
  };
}

function takenBy(demand: Demand, measure: (cgroupUid: string) => bigint | undefined): bigint | undefined {
  return measure(demand.cgroupUid) ?? (demand.mayHaveStarted ? undefined : 0n);
}

/** Only ever reported: refusing would strand a pod on any node that the scheduler has packed full. */
export function memoryShortfall(
  pools: readonly Pool[],
  { claims, pods }: Holders,
  kubelets?: bigint,
): Finding | undefined {
  const demands = demandsOf("memory", claims, pods);
  const installed = sum(pools.filter((pool) => pool.kind === "memory").map((pool) => pool.exact));
  const total = min(installed, kubelets ?? installed);
  const granted = sum(demands.map((demand) => demand.granted));
  const requested = sum(demands.map((demand) => demand.requested));
  if (requested === 0n || granted + requested <= total) return undefined;
  return {
    reason: "MemoryOvercommitted",
    message:
      `the node has ${formatRounded(total, "bytes")} of memory for pods, but claims come to ${bytesText(granted)} and pods' own ` +
      `requests to ${formatRounded(requested, "bytes")} (${listRequests(demands)})`,
  };
}

/** A pod, or a claim without one, and the bytes that it holds or requests. */
export interface Demand {
  readonly name: string;
  /** The UID in the name of its cgroup. */
  readonly cgroupUid: string;
  /** False when it is known to have used nothing yet. */
  readonly mayHaveStarted: boolean;
  readonly claims: readonly ClaimInfo[];
  /** Through claims. */
  readonly granted: bigint;
  /** Through its own `resources`, beyond that. */
  readonly requested: bigint;
}

/** Who may take this kind of memory, through claims or as an ordinary request. */
export function demandsOf(kind: Kind, claims: readonly ClaimInfo[], pods: readonly PodView[]): Demand[] {
  const views = new Map(pods.map((pod) => [pod.uid, pod]));
  const claimsByUser = new Map<string, ClaimInfo[]>(pods.map((pod) => [pod.uid, []]));
  for (const claim of claims) {
    // One pod at a time runs on a claim; others that name it are waiting.
    const user = claim.pods.find(({ uid }) => views.get(uid)?.started) ?? claim.pods[0];
    const key = user?.uid ?? claim.uid;
    claimsByUser.set(key, [...(claimsByUser.get(key) ?? []), claim]);
  }
  return [...claimsByUser].flatMap(([uid, held]) => {
    const pod = views.get(uid);
    const budgets = held.flatMap(budgetsOf).filter((budget) => budget.kind === kind);
    const granted = sum(budgets.map((budget) => budget.bytes));
    const requested = pod ? requestedBeyond(budgets, pod, kind) : 0n;
    const named = pod ?? held[0];
    if (!named || granted + requested === 0n) return [];
    const mayHaveStarted = pod?.started ?? true;
    return {
      name: qualifiedName(named),
      cgroupUid: pod?.staticUid ?? uid,
      mayHaveStarted,
      claims: held,
      granted,
      requested,
    };
  });
}

function requestedBeyond(budgets: readonly Budget[], pod: PodView, kind: Kind): bigint {
  const byContainers = statedBeyond(budgets, pod, ({ requests, limits }) => requests[kind] ?? limits[kind] ?? 0n);
  // For huge pages a limit is also a request.
  const byPod = isHugePages(kind) ? (pod.limits?.[kind] ?? 0n) : 0n;
  return max(byContainers, excess(byPod, sum(budgets.map((budget) => budget.bytes))));
}

export interface Usage {
  readonly committed: bigint;
  /** What it has taken of that; absent when the kernel does not say. */
  readonly taken: bigint | undefined;
}

/**
 * Splits the pages in use between those who asked for them and outsiders, and says what is still to be taken.
 * A holder whose use cannot be measured is taken to be behind the pages in use, so that they never count twice.
 */
function outstanding(usages: readonly Usage[], inUse: bigint): { needed: bigint; outsiders: bigint } {
  const measured = sum(usages.map(({ committed, taken }) => min(committed, taken ?? 0n)));
  const unmeasured = sum(usages.map(({ committed, taken }) => (taken === undefined ? committed : 0n)));
  const ours = min(measured + unmeasured, inUse);
  return { needed: excess(sum(usages.map(({ committed }) => committed)), ours), outsiders: inUse - ours };
}

/** Names the largest few ordinary requests. */
function listRequests(demands: readonly Demand[]): string {
  const largest = demands
    .filter(({ requested }) => requested > 0n)
    .sort((a, b) => Number(b.requested - a.requested) || (a.name < b.name ? -1 : 1));
  const named = largest.map(({ name, requested }) => `${name} ${bytesText(requested)}`);
  return listFirst(named, 3);
}
