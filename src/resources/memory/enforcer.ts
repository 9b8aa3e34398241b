import type { ClaimInfo } from "../../claims/claim-info.ts";
import type { ClaimedPod, Container, ContainerLimits, Enforcer, GrantMount, Verdict } from "../../claims/enforcer.ts";
import type { Notify } from "../../claims/notice.ts";
import { NodeallocError } from "../../errors.ts";
import type { Logger } from "../../logger.ts";
import { qualifiedName } from "../../names.ts";
import { cgroupPath } from "./cgroup-path.ts";
import { Cgroups, hugetlbLimitFiles } from "./cgroups.ts";
import type { ClaimMounts } from "./claim-mounts.ts";
import { limitLowered, numaNodesPooled } from "./notices.ts";
import { checkNodesAllowed, checkRoomAbove, holdHugePageLimits } from "./pod-cgroup.ts";
import { PodLimitGuard } from "./pod-limit-guard.ts";
import { type ContainerPlan, isPooled, memoryLimitOf, numaNodesOf, type PodPlan, planPod } from "./pod-plan.ts";
import { readBackPod } from "./read-back.ts";
import { Redivision } from "./redivision.ts";

export interface MemoryEnforcerOptions {
  readonly sysfsDir: string;
  readonly mounts: ClaimMounts;
  readonly kubeletOwnsMemory: () => boolean;
  readonly notify: Notify;
  readonly log: Logger;
}

/** The runtime sets a container's cgroup, from `limitContainer`. We write only the pod's, and repairs. */
export class MemoryEnforcer implements Enforcer {
  private readonly guard: PodLimitGuard;

  constructor(private readonly options: MemoryEnforcerOptions) {
    this.guard = new PodLimitGuard(options.log);
  }

  prepareClaim(claim: ClaimInfo): Promise<readonly GrantMount[]> {
    return this.options.mounts.ensure(claim);
  }

  async applyToPod(pod: ClaimedPod): Promise<void> {
    const cgroups = new Cgroups(this.options.sysfsDir);
    const plan = planPod(pod);
    const path = cgroupPath(pod.sandbox.cgroupParent);
    // What can be done comes first, since under `bestEffort` the pod starts whatever is thrown.
    for (const claim of pod.claims) {
      if (!pod.alsoRunOn?.includes(claim.uid)) await this.options.mounts.handTo(claim, pod.sandbox.pod.uid);
    }
    this.holdPodLimits(cgroups, pod, plan);

    for (const { claim, kind, numaNodes } of plan.budgets) {
      const obstacle = cgroups.obstacle(kind, numaNodes.length > 0);
      if (!obstacle) continue;
      throw new NodeallocError(
        "unsupported",
        `cannot enforce ${kind} of claim ${qualifiedName(claim)}: ${obstacle.message}`,
      );
    }
    checkNodesAllowed(cgroups, path, numaNodesOf(plan.budgets));
    checkRoomAbove(cgroups, path, plan.hugePages);
  }

  async limitContainer(pod: ClaimedPod, container: Container): Promise<ContainerLimits> {
    const cgroups = new Cgroups(this.options.sysfsDir);
    const plan = planPod(pod);
    const planned = plan.container(container.name);
    const podDirectory = this.holdPodLimits(cgroups, pod, plan);

    // A runtime fails the container when asked for a limit that the kernel lacks.
    const memoryLimit = cgroups.lacks("memory") ? undefined : await this.limitMemory(cgroups, pod, plan, container);
    const pinned = planned.numaNodes.length > 0 && !cgroups.lacks("cpuset") && !this.options.kubeletOwnsMemory();
    if (pinned && isPooled(planned)) this.options.notify(numaNodesPooled(pod, planned, container));
    return {
      ...(memoryLimit !== undefined && { memoryLimit }),
      ...(pinned && { memoryNodes: planned.numaNodes.join(",") }),
      ...(podDirectory !== undefined && { unified: unifiedLimits(planned, podDirectory) }),
    };
  }

  async readBack(pod: ClaimedPod): Promise<ReadonlyMap<string, Verdict>> {
    const cgroups = new Cgroups(this.options.sysfsDir);
    const plan = planPod(pod);
    this.guardPodLimits(cgroups, pod, plan);
    const settled = await this.redivision(cgroups, pod, plan, pod.containers).settle();
    return readBackPod({ cgroups, settled, mayPin: !this.options.kubeletOwnsMemory() }, pod, plan);
  }

  /** The limits go with the pod's cgroup, which kubelet deletes. */
  async removeFromPod(pod: ClaimedPod): Promise<void> {
    this.guard.release(pod.sandbox.pod.uid);
  }

  async removeClaim({ uid }: ClaimInfo): Promise<void> {
    this.guard.releaseClaims((claimUid) => claimUid === uid);
    await this.options.mounts.remove(uid);
  }

  async sweep(held: () => ReadonlySet<string>): Promise<readonly string[]> {
    const kept = held();
    this.guard.releaseClaims((claimUid) => !kept.has(claimUid));
    return this.options.mounts.sweep(held);
  }

  private async limitMemory(
    cgroups: Cgroups,
    pod: ClaimedPod,
    plan: PodPlan,
    container: Container,
  ): Promise<bigint | undefined> {
    const planned = plan.container(container.name);
    const share = planned.memoryShare;
    if (share === undefined) return undefined;
    const neighbours = pod.containers.filter(({ name }) => name !== container.name);
    const withheld = await this.redivision(cgroups, pod, plan, neighbours).makeRoom(share);
    const limit = memoryLimitOf({ ...planned, memoryShare: share - withheld }, container) ?? share;
    const asked = container.memoryLimit ?? 0n;
    if (asked > limit) this.options.notify(limitLowered(pod, planned, container, asked, limit));
    return limit;
  }

  private redivision(cgroups: Cgroups, pod: ClaimedPod, plan: PodPlan, containers: readonly Container[]): Redivision {
    return new Redivision(cgroups, plan, containers, (container, from, to) =>
      this.options.notify(limitLowered(pod, plan.container(container.name), container, from, to)),
    );
  }

  /** Kubelet allows a pod only the huge pages in its spec, and NRI cannot change the pod's cgroup. */
  private holdPodLimits(cgroups: Cgroups, pod: ClaimedPod, plan: PodPlan): string | undefined {
    const directory = this.guardPodLimits(cgroups, pod, plan);
    if (directory !== undefined) holdHugePageLimits(directory, plan.hugePages);
    return directory;
  }

  /** Returns the pod's cgroup, when it has huge pages that can be limited here. */
  private guardPodLimits(cgroups: Cgroups, { sandbox, claims }: ClaimedPod, plan: PodPlan): string | undefined {
    const [kind] = plan.hugePages.keys();
    if (kind === undefined || cgroups.obstacle(kind, false)) return undefined;
    const directory = cgroups.directory("hugetlb", cgroupPath(sandbox.cgroupParent));
    this.guard.guard(sandbox.pod, { directory, limits: plan.hugePages, claimUids: claims.map(({ uid }) => uid) });
    return directory;
  }
}

/** As `unified` keys, because containerd drops NRI's own huge page limits by default. */
function unifiedLimits({ hugePages }: ContainerPlan, podDirectory: string): Record<string, string> {
  return Object.fromEntries(
    [...hugePages].flatMap(([kind, bytes]) =>
      hugetlbLimitFiles(kind, podDirectory).map((name) => [name, String(bytes)]),
    ),
  );
}
