import { existsSync } from "node:fs";
import { cgroupPath } from "../../linux/cgroup-path.ts";
import type { Cgroups, Controller } from "../../linux/cgroups.ts";
import type { ClaimInfo } from "../../model/claim-info.ts";
import type { Finding } from "../../model/device.ts";
import type { ClaimedPod, EnforcementStatus } from "../../model/enforcer.ts";
import type { Reason } from "../../model/reasons.ts";
import type { Container } from "../../model/sandbox.ts";
import { messageOf } from "../../support/errors.ts";
import { type Budget, memoryBudgets } from "./budgets.ts";
import { whyUnenforceable } from "./cgroup-limits.ts";
import { ContainerCgroup } from "./container-cgroup.ts";
import { bytesText, isHugePages } from "./kinds.ts";
import { checkRoomAbove, holdHugePageLimits, holdPodMemoryLimit } from "./pod-cgroup.ts";
import { numaNodesOf, type PodPlan } from "./pod-plan.ts";

/** One fact that the kernel must agree with. */
interface Check {
  /** The budgets that are not enforced when it fails. */
  readonly budgets: readonly Budget[];
  readonly reason: Reason;
  /** Says whether it repaired something, and throws when the kernel disagrees even then. */
  run(): boolean | Promise<boolean>;
}

export interface ReadBackContext {
  readonly cgroups: Cgroups;
  /** Containers whose memory limits have just been found to be within the grant together. */
  readonly settled: readonly Container[];
  /** False while kubelet's memory manager owns `cpuset.mems`. */
  readonly mayPin: boolean;
  /** Set when a container's threads are not where its `placement` wants them. */
  readonly misplaced?: Finding;
}

export async function readBackPod(
  context: ReadBackContext,
  pod: ClaimedPod,
  plan: PodPlan,
): Promise<Map<string, EnforcementStatus>> {
  const failures = new Map<Budget, Finding>();
  const repaired = new Set<Budget>();
  for (const budget of plan.budgets) {
    const obstacle = whyUnenforceable(context.cgroups, budget.kind, budget.numaNodes.length > 0);
    if (obstacle) failures.set(budget, obstacle);
  }

  const checks = [
    ...podHugePageChecks(context, pod, plan),
    ...pod.containers.flatMap((container) => containerChecks(context, container, plan)),
    // After the containers', whose repair may free what stands in its way.
    ...podMemoryChecks(context, pod, plan),
  ];
  for (const { budgets, reason, run } of checks) {
    try {
      if (await run()) for (const budget of budgets) repaired.add(budget);
    } catch (error) {
      for (const budget of budgets) failures.set(budget, failures.get(budget) ?? { reason, message: messageOf(error) });
    }
  }

  const statusOf = (claim: ClaimInfo): EnforcementStatus => {
    const budgets = plan.budgets.filter((budget) => budget.claim === claim);
    const failure = budgets.map((budget) => failures.get(budget)).find(Boolean);
    const caveats = [
      ...(memoryBudgets(budgets).length > 0 ? plan.memory.caveats : []),
      ...(context.misplaced && budgets.some(({ placement }) => placement) ? [context.misplaced] : []),
    ];
    const message = [...budgets.map(describe), ...caveats.map((caveat) => caveat.message)].join("; ");
    return {
      enforced: !failure,
      ...(failure ?? { reason: caveats[0]?.reason ?? "Enforced", message }),
      ...(budgets.some((budget) => repaired.has(budget)) && { repaired: true }),
    };
  };
  return new Map(pod.claims.map((claim) => [claim.uid, statusOf(claim)]));
}

function describe(budget: Budget): string {
  const nodes = numaNodesOf([budget]);
  const where = nodes.length > 0 ? ` on NUMA node ${nodes.join(",")}` : "";
  return `${bytesText(budget.bytes)} of ${budget.kind}${where}${budget.placement ? ` (${budget.placement})` : ""}`;
}

function hugePageBudgets({ cgroups }: ReadBackContext, plan: PodPlan): Budget[] {
  return plan.budgets.filter(({ kind }) => isHugePages(kind) && !whyUnenforceable(cgroups, kind, false));
}

/** Setting it is no repair to report: kubelet writes this file too, in each resize. */
function podMemoryChecks({ cgroups }: ReadBackContext, { sandbox }: ClaimedPod, plan: PodPlan): Check[] {
  const { limit } = plan.memory;
  if (limit === undefined || cgroups.lacks("memory")) return [];
  const run = (): Promise<boolean> =>
    holdPodMemoryLimit(cgroups, cgroupPath(sandbox.cgroupParent), limit).then(() => false);
  return [{ budgets: memoryBudgets(plan.budgets), reason: "MemoryLimitNotSet", run }];
}

function podHugePageChecks(context: ReadBackContext, { sandbox }: ClaimedPod, plan: PodPlan): Check[] {
  const { cgroups } = context;
  const budgets = hugePageBudgets(context, plan);
  if (budgets.length === 0) return [];
  const checkRoom = (): boolean => {
    checkRoomAbove(cgroups, cgroupPath(sandbox.cgroupParent), plan.hugePages);
    return false;
  };
  return [
    {
      budgets,
      reason: "HugePageLimitNotSet",
      run: () => holdHugePageLimits(cgroups.directory("hugetlb", cgroupPath(sandbox.cgroupParent)), plan.hugePages),
    },
    { budgets, reason: "HugePagesBlocked", run: checkRoom },
  ];
}

function containerChecks(context: ReadBackContext, container: Container, plan: PodPlan): Check[] {
  const { cgroups, settled, mayPin } = context;
  const planned = plan.container(container.name);
  const { numaNodes, hugePages } = planned;
  const cgroup = new ContainerCgroup(cgroups, container);

  const check = (
    controller: Controller,
    budgets: readonly Budget[],
    reason: Reason,
    hold: () => boolean | Promise<boolean>,
  ): Check[] => {
    if (budgets.length === 0 || cgroups.lacks(controller)) return [];
    const run = async (): Promise<boolean> => {
      try {
        return await hold();
      } catch (cause) {
        if (hasExited(container, cgroup.directory(controller))) return false;
        throw new Error(`container ${container.name}: ${messageOf(cause)}`, { cause });
      }
    };
    return [{ budgets, reason, run }];
  };

  const memory = settled.includes(container) ? [] : memoryBudgets(planned.budgets);
  const pinned = numaNodes.length > 0 ? planned.budgets.filter((budget) => budget.numaNodes.length > 0) : [];
  return [
    ...check("memory", memory, "MemoryLimitNotSet", () => cgroup.holdMemoryLimit(planned)),
    ...check("cpuset", pinned, mayPin ? "NotPinned" : "MemoryManagerStatic", () =>
      cgroup.holdNumaNodes(numaNodes, mayPin),
    ),
    ...check("hugetlb", hugePageBudgets(context, plan), "HugePageLimitNotSet", () =>
      cgroup.holdHugePageLimits(hugePages),
    ),
  ];
}

/** A process that lives on without the cgroup has not exited: it is somewhere that we cannot check, as in a VM. */
function hasExited({ pid }: Container, directory: string): boolean {
  return !existsSync(directory) && !(pid && existsSync(`/proc/${pid}`));
}
