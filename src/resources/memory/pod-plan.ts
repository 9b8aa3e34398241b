import { union } from "../../linux/cpu-list.ts";
import { boundContainers, type ClaimInfo, type ContainerUse, type PodUse } from "../../model/claim-info.ts";
import type { ObjectRef } from "../../model/cluster.ts";
import type { Finding } from "../../model/device.ts";
import type { ClaimedPod } from "../../model/enforcer.ts";
import { peakOf } from "../../model/phases.ts";
import { excess, max, sum } from "../../support/arithmetic.ts";
import { NodeallocError } from "../../support/errors.ts";
import { qualifiedName } from "../../support/names.ts";
import { type Budget, budgetsOf, grantedOf, memoryBudgets, statedBeyond } from "./budgets.ts";
import { bytesText, type HugePagesKind, isHugePages } from "./kinds.ts";
import { memoryShares } from "./memory-shares.ts";

export type HugePageLimits = ReadonlyMap<HugePagesKind, bigint>;

export interface ContainerPlan {
  /** The budgets that bind it. */
  readonly budgets: readonly Budget[];
  /** The most memory that it may have; absent when no memory grant binds it. */
  readonly memoryShare?: bigint;
  /** The memory limit that kubelet gives it: its own, or else its pod's. */
  readonly statedMemory?: bigint;
  /** In order; empty when it is not pinned. */
  readonly numaNodes: readonly number[];
  /** The NUMA nodes on whose CPUs it is to run; empty for any. */
  readonly cpuNodes: readonly number[];
  readonly hugePages: HugePageLimits;
}

/** What the kernel should hold for one pod. A pure function of its claims. */
export interface PodPlan {
  readonly budgets: readonly Budget[];
  readonly memory: PodMemory;
  /** The limits of the pod's own cgroup, for each size that it was granted. */
  readonly hugePages: HugePageLimits;
  /** A name that the spec lacks is an ephemeral container's, which no grant binds. */
  container(name: string): ContainerPlan;
}

export function planPod({ sandbox, claims }: Pick<ClaimedPod, "sandbox" | "claims">): PodPlan {
  const { uid } = sandbox.pod;
  const noSpec: PodUse = { ...sandbox.pod, hostNetwork: false, containers: [] };
  const [spec = noSpec] = claims.map((claim) => specOf(claim, sandbox.pod));
  const { containers, limits: podLevel = {} } = spec;
  const budgets = claims.toSorted((a, b) => (a.uid < b.uid ? -1 : 1)).flatMap(budgetsOf);
  const kinds = [...new Set(budgets.map((budget) => budget.kind).filter(isHugePages))];
  const memory = memoryBudgets(budgets);
  const shares = memoryShares(
    containers,
    memory.map((budget) => ({ bytes: budget.bytes, members: boundContainers(budget, uid) })),
  );

  const podLimit = (kind: HugePagesKind): bigint => {
    const alike = budgets.filter((budget) => budget.kind === kind);
    const beyond = statedBeyond(alike, { uid, containers }, ({ limits }) => limits[kind] ?? 0n);
    return max(grantedOf(alike, kind) + beyond, podLevel[kind] ?? 0n);
  };
  // Unbound containers get a limit too: with the pod's raised, they could otherwise take the pages unpinned.
  const containerLimit = (kind: HugePagesKind, binding: readonly Budget[], stated: bigint | undefined): bigint => {
    const own = grantedOf(binding, kind);
    return stated === undefined ? own + excess(podLevel[kind] ?? 0n, grantedOf(budgets, kind)) : max(own, stated);
  };

  return {
    budgets,
    memory: planPodMemory(spec, memory, shares),
    hugePages: new Map(kinds.map((kind) => [kind, podLimit(kind)])),
    container(name) {
      const binding = budgets.filter((budget) => boundContainers(budget, uid).includes(name));
      const stated = containers.find((container) => container.name === name)?.limits ?? {};
      return {
        budgets: binding,
        memoryShare: shares.get(name),
        statedMemory: stated.memory || podLevel.memory || undefined,
        numaNodes: binding.every(({ placement }) => placement === "preferred") ? [] : numaNodesOf(binding),
        cpuNodes: numaNodesOf(binding.filter(({ placement }) => placement)),
        hugePages: new Map(kinds.map((kind) => [kind, containerLimit(kind, binding, stated[kind])])),
      };
    },
  };
}

/** Whether one of its requests could draw on a NUMA node that was granted for another. */
export function isPooled({ budgets, numaNodes }: ContainerPlan): boolean {
  return budgets.some((budget) => numaNodesOf([budget]).length < numaNodes.length);
}

export function numaNodesOf(budgets: readonly Budget[]): number[] {
  return union(budgets.map((budget) => budget.numaNodes));
}

function specOf(claim: ClaimInfo, pod: ObjectRef): PodUse {
  const spec = claim.pods.find(({ uid }) => uid === pod.uid);
  if (spec?.containers.length) return spec;
  throw new NodeallocError(
    "unavailable",
    `the record of claim ${qualifiedName(claim)} does not list the containers of pod ${qualifiedName(pod)} yet`,
  );
}

/** What a pod's memory grants mean for the pod as a whole. */
export interface PodMemory {
  /** The limit that the agent sets on the pod's cgroup. Absent where there can be none, or kubelet's is as low. */
  readonly limit?: bigint;
  /** What the pod's owner should know although every limit holds, the most important first. */
  readonly caveats: readonly Finding[];
}

export const GRANT_BELOW_REQUEST = "GrantBelowRequest";

/**
 * Files in memory-backed volumes and shared memory outlive the container that made them, and then count against the
 * pod's cgroup alone. `shares` has each container that one of the memory `budgets` binds.
 */
function planPodMemory(pod: PodUse, budgets: readonly Budget[], shares: ReadonlyMap<string, bigint>): PodMemory {
  if (budgets.length === 0) return { caveats: [] };
  const { containers, memoryRequest = 0n, memoryOverhead = 0n } = pod;
  const caveats = containers.flatMap(({ name, memoryRequest: requested = 0n }) => {
    const share = shares.get(name) ?? requested;
    return share < requested ? belowRequest(`container ${name}`, requested, share, budgets) : [];
  });
  const unlimited = containers.find(({ name, limits }) => !shares.has(name) && !limits.memory);
  if (unlimited) return { caveats: [...caveats, podNotLimited(unlimited)] };

  const allowance =
    sum(budgets.map(({ bytes }) => bytes)) + peakLimit(containers.filter(({ name }) => !shares.has(name)));
  if (allowance < memoryRequest) caveats.push(belowRequest("the pod", memoryRequest, allowance, budgets));
  const kubelets = pod.limits?.memory || (containers.every(({ limits }) => limits.memory) && peakLimit(containers));
  return kubelets && kubelets <= allowance ? { caveats } : { caveats, limit: allowance + memoryOverhead };
}

function peakLimit(containers: readonly ContainerUse[]): bigint {
  return peakOf(containers, ({ limits }) => limits.memory);
}

export function describeGrants(budgets: readonly Budget[]): string {
  return budgets.map(({ bytes, claim }) => `the ${bytesText(bytes)} granted to claim ${claim.name}`).join(" and ");
}

function belowRequest(who: string, requested: bigint, allowed: bigint, budgets: readonly Budget[]): Finding {
  return {
    reason: GRANT_BELOW_REQUEST,
    message:
      `${who} requests ${bytesText(requested)} of memory and is killed above ${bytesText(allowed)}, which is all it can ` +
      `have with ${describeGrants(budgets)}; raise the claim's size, or lower the request`,
  };
}

function podNotLimited({ name }: ContainerUse): Finding {
  return {
    reason: "PodNotLimited",
    message:
      `container ${name} has no memory limit and references no memory claim, so the grant limits the other containers ` +
      "but not the pod, whose memory-backed volumes and shared memory can outgrow it; give that container a memory limit",
  };
}
