import type { ClaimInfo } from "../../claims/claim-info.ts";
import type { ClaimedPod, Container, ContainerLimits, Enforcer, GrantMount, Verdict } from "../../claims/enforcer.ts";
import type { Notify } from "../../claims/notice.ts";
import { NodeallocError } from "../../errors.ts";
import type { Logger } from "../../logger.ts";
import { qualifiedName } from "../../names.ts";
import type { Budget } from "./budgets.ts";
import { cgroupPath } from "./cgroup-path.ts";
import { Cgroups, hugetlbLimitFiles } from "./cgroups.ts";
import type { ClaimMounts } from "./claim-mounts.ts";
import { bytesText } from "./kinds.ts";
import { checkNodesAllowed, checkRoomAbove, holdHugePageLimits } from "./pod-cgroup.ts";
import { PodLimitGuard } from "./pod-limit-guard.ts";
import { type ContainerPlan, memoryLimitOf, numaNodesOf, type PodPlan, planPod } from "./pod-plan.ts";
import { readBackPod } from "./read-back.ts";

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
    for (const claim of pod.claims) await this.options.mounts.handTo(claim, pod.sandbox.pod.uid);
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
    const memoryLimit = cgroups.lacks("memory") ? undefined : memoryLimitOf(planned, container);
    const pinned = planned.numaNodes.length > 0 && !cgroups.lacks("cpuset") && !this.options.kubeletOwnsMemory();
    if (memoryLimit !== undefined) this.tellIfLowered(pod, container, planned, memoryLimit);
    if (pinned) this.tellIfPooled(pod, container, planned);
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
    return readBackPod({ cgroups, mayPin: !this.options.kubeletOwnsMemory() }, pod, plan);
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

  private tellIfLowered({ sandbox }: ClaimedPod, container: Container, planned: ContainerPlan, limit: bigint): void {
    const asked = container.memoryLimit;
    if (!asked || asked <= limit) return;
    const grants = planned.budgets.filter((budget) => budget.kind === "memory").map(describe);
    this.options.notify({
      type: "Warning",
      reason: "MemoryLimitLowered",
      pod: sandbox.pod,
      message:
        `lowered the memory limit of container ${container.name} from ${bytesText(asked)} to ${bytesText(limit)}, ` +
        `its share of ${grants.join(" and ")}`,
    });
  }

  private tellIfPooled({ sandbox }: ClaimedPod, container: Container, planned: ContainerPlan): void {
    if (planned.budgets.every((budget) => numaNodesOf([budget]).length === planned.numaNodes.length)) return;
    this.options.notify({
      type: "Warning",
      reason: "NumaNodesPooled",
      pod: sandbox.pod,
      message:
        `container ${container.name} has grants on different NUMA nodes (${planned.numaNodes.join(",")}) and the kernel ` +
        "may take any of them from any of those; align the requests with matchAttribute: resource.kubernetes.io/numaNode",
    });
  }
}

function describe({ bytes, claim }: Budget): string {
  return `the ${bytesText(bytes)} granted to claim ${claim.name}`;
}

/** As `unified` keys, because containerd drops NRI's own huge page limits by default. */
function unifiedLimits({ hugePages }: ContainerPlan, podDirectory: string): Record<string, string> {
  return Object.fromEntries(
    [...hugePages].flatMap(([kind, bytes]) =>
      hugetlbLimitFiles(kind, podDirectory).map((name) => [name, String(bytes)]),
    ),
  );
}
