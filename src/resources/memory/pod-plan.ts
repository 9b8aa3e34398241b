import { union } from "../../linux/cpu-list.ts";
import { boundContainers, type ClaimInfo, type PodUse } from "../../model/claim-info.ts";
import type { ObjectRef } from "../../model/cluster.ts";
import type { ClaimedPod } from "../../model/enforcer.ts";
import { excess, max } from "../../support/arithmetic.ts";
import { NodeallocError } from "../../support/errors.ts";
import { qualifiedName } from "../../support/names.ts";
import { type Budget, budgetsOf, grantedOf, memoryBudgets, statedBeyond } from "./budgets.ts";
import { type HugePagesKind, isHugePages } from "./kinds.ts";
import { memoryShares } from "./memory-shares.ts";
import { type PodMemory, planPodMemory } from "./pod-memory.ts";

export type HugePageLimits = ReadonlyMap<HugePagesKind, bigint>;

export interface ContainerPlan {
  /** The budgets that bind it. */
  readonly budgets: readonly Budget[];
  /** The most memory that it may have; absent when no memory grant binds it. */
  readonly memoryShare?: bigint;
  /** The memory limit in its own spec. */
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
        statedMemory: stated.memory || undefined,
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
