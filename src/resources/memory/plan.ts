/** Puts together what memory and huge page grants want of the kernel, and what their statuses say. */
import { existsSync } from "node:fs";
import { cgroupPath } from "../../linux/cgroup-path.ts";
import type { Cgroups } from "../../linux/cgroups.ts";
import { difference, formatCpuList } from "../../linux/cpu-list.ts";
import { Cpuset } from "../../linux/cpuset.ts";
import { readNumaTopology } from "../../linux/numa-topology.ts";
import { type ClaimInfo, chargedGrants, holdersOf } from "../../model/claim-info.ts";
import type { Finding } from "../../model/device.ts";
import type { ClaimedPod, EnforcementStatus, Guarantee, NodeView, Plan, Wanted } from "../../model/enforcer.ts";
import type { Event } from "../../model/event.ts";
import { excess, max, sum } from "../../support/arithmetic.ts";
import { NodeallocError } from "../../support/errors.ts";
import { qualifiedName } from "../../support/names.ts";
import type { RequiredRequests } from "../required-requests.ts";
import { type Budget, budgetsOf, bytesOnDevice, claimUidsOf, memoryBudgets, whyUncovered } from "./budgets.ts";
import { whyUnenforceable } from "./cgroup-limits.ts";
import { DedicatedNodes, type DedicatedOptions } from "./dedicated.ts";
import { type GuaranteeOptions, protects, whyMemoryCapped, whyPagesCapped } from "./guarantees.ts";
import { hugePageValues, whyNoRoomAbove } from "./huge-page-limits.ts";
import { bytesText, isHugePages, MEBIBYTE, RESOURCE } from "./kinds.ts";
import { MemoryLimits } from "./memory-limits.ts";
import { placementValues, whyNotLocal } from "./placement.ts";
import { GRANT_BELOW_REQUEST, isPooled, numaNodesOf, type PodPlan, planPod } from "./pod-plan.ts";
import { DRIFT_ALLOWANCE, type Pool, poolsOf } from "./pools.ts";
import { Protection } from "./protection.ts";
import type { Room } from "./room.ts";
import { bytesOutside } from "./usage.ts";

export interface MemoryPlanOptions extends DedicatedOptions, GuaranteeOptions {
  readonly requests: RequiredRequests;
  readonly room: Room;
}

export class MemoryPlan implements Plan {
  readonly #cgroups: Cgroups;
  readonly #mems: Cpuset;
  readonly #dedicated: DedicatedNodes;
  readonly #protection: Protection | undefined;

  constructor(
    private readonly node: NodeView,
    private readonly options: MemoryPlanOptions,
  ) {
    const { cgroups, dedicated, lowersOomScores } = options;
    this.#cgroups = cgroups;
    this.#mems = new Cpuset(cgroups, "cpuset.mems");
    this.#dedicated = new DedicatedNodes(node, options);
    this.#protection = protects(options, cgroups)
      ? new Protection(cgroups, node, dedicated, lowersOomScores)
      : undefined;
  }

  /** A runtime fails the container when asked for a limit that the kernel lacks, so those are left out. */
  valuesFor(pod: ClaimedPod): Wanted[] {
    const confined = this.options.room.valuesFor(pod, this.#mems, this.#dedicated.valuesFor(pod));
    const protection = this.#protection?.valuesFor(pod) ?? [];
    if (pod.claims.length === 0) return [...confined, ...protection];
    const { cgroups, sysfsDir, kubeletOwnsMemory, kubeletOwnsCpus } = this.options;
    const plan = planPod(pod);
    const [kind] = plan.hugePages.keys();
    const hasCpusets = !cgroups.lacks("cpuset");
    return [
      ...(kind && !whyUnenforceable(cgroups, kind, false) ? hugePageValues(cgroups, pod, plan) : []),
      ...(cgroups.lacks("memory") ? [] : new MemoryLimits(cgroups, pod, plan).values()),
      ...protection,
      ...confined,
      ...(hasCpusets && !kubeletOwnsMemory() ? this.#pins(pod, plan) : []),
      ...(hasCpusets && !kubeletOwnsCpus() ? placementValues(cgroups, sysfsDir, pod, plan) : []),
    ];
  }

  shared(): Wanted[] {
    return this.#protection?.shared() ?? [];
  }

  check(pod: ClaimedPod): void {
    const plan = planPod(pod);
    for (const { claim, kind, numaNodes } of plan.budgets) {
      const obstacle = whyUnenforceable(this.#cgroups, kind, numaNodes.length > 0);
      if (!obstacle) continue;
      const message = `cannot enforce ${kind} of claim ${qualifiedName(claim)}: ${obstacle.message}`;
      throw new NodeallocError("unsupported", message);
    }
    const path = cgroupPath(pod.sandbox.cgroupParent);
    // On cgroup v2 the kernel would silently use other nodes instead.
    const allowed = this.#mems.inherited(path);
    const barred = allowed.length > 0 ? difference(numaNodesOf(plan.budgets), allowed) : [];
    const why =
      barred.length > 0
        ? `the grant is on NUMA node ${barred.join(",")}, but the cgroups above ${path} allow only ${allowed.join(",")}`
        : (whyNoRoomAbove(this.#cgroups, path, plan.hugePages) ??
          this.options.requests.whyRefused(pod) ??
          this.#dedicated.whyRefused(pod));
    if (why) throw new NodeallocError("unavailable", why);
  }

  eventsAtStart(pod: ClaimedPod): Event[] {
    const plan = planPod(pod);
    const name = pod.starting?.name ?? "";
    const planned = plan.container(name);
    const message =
      `container ${name} has grants on different NUMA nodes (${planned.numaNodes.join(",")}) and the kernel ` +
      "may take any of them from any of those; align the requests with matchAttribute: resource.kubernetes.io/numaNode";
    const isPinned = planned.numaNodes.length > 0 && !this.options.kubeletOwnsMemory();
    const pooled: Finding[] = isPinned && isPooled(planned) ? [{ reason: "NumaNodesPooled", message }] : [];
    return [
      ...[...plan.memory.caveats, ...pooled].map((finding): Event => {
        const isWarning = finding.reason === GRANT_BELOW_REQUEST || pooled.includes(finding);
        return { type: isWarning ? "Warning" : "Normal", pod: pod.sandbox.pod, ...finding };
      }),
      ...new MemoryLimits(this.#cgroups, pod, plan).eventsAtStart(),
    ];
  }

  describe(pod: ClaimedPod, claim: ClaimInfo): EnforcementStatus {
    const plan = planPod(pod);
    const budgets = plan.budgets.filter((budget) => budget.claim === claim);
    const obstacle = this.#obstacle(pod, plan, budgets) ?? this.#dedicated.intrusionOn(claim);
    if (obstacle) return { enforced: false, ...obstacle };

    const hasMemory = memoryBudgets(budgets).length > 0;
    const holder = holdersOf(pod.claims).get(pod.sandbox.pod.uid);
    const unprotected = holder && hasMemory && this.#protection && whyUncovered(holder, "memory");
    const uncovered = unprotected ? `not protected, because ${unprotected}` : this.options.requests.whyUnmet(pod);
    const isPlaced = budgets.some(({ placement }) => placement);
    const notes: (Finding | false | undefined)[] = [
      ...(hasMemory ? plan.memory.caveats : []),
      isPlaced && whyNotLocal(this.#cgroups, this.options.sysfsDir, pod, plan),
      hasMemory && this.#whyRemote(pod, plan, claim),
      hasMemory && !!this.#protection?.budgetsOf(pod).length && { reason: "Enforced", message: "protected" },
      this.#dedicated.describe(claim),
      !!uncovered && { reason: "GrantAboveRequest", message: uncovered },
    ];
    const findings = notes.filter((note) => !!note);
    return {
      enforced: true,
      reason: findings.find(({ reason }) => reason !== "Enforced")?.reason ?? "Enforced",
      message: [...budgets.map(describeBudget), ...findings.map(({ message }) => message)].join("; "),
      guarantees: Object.fromEntries(
        chargedGrants(claim, RESOURCE).map(({ device }) => [device, this.#guarantee(pod, device)]),
      ),
    };
  }

  #guarantee(pod: ClaimedPod, device: string): Guarantee {
    const pools = poolsOf(readNumaTopology(this.options.sysfsDir), this.options.settings);
    const pool = pools.find((each) => each.device === device);
    if (!pool) return { guaranteed: false, reason: "DeviceFault", message: `${device} has vanished; recreate the pod` };
    const capped = isHugePages(pool.kind) ? this.#whyPagesCapped(pod, pool, pools) : this.#whyMemoryCapped(pod, pool);
    if (capped) return { guaranteed: false, ...capped };
    return { guaranteed: true, reason: "Guaranteed", message: `no other pod can take the granted ${pool.kind}` };
  }

  #whyMemoryCapped({ claims, sandbox }: ClaimedPod, pool: Pool): Finding | undefined {
    const onNode = whyMemoryCapped(this.options, this.#cgroups);
    if (onNode) return onNode;
    const holder = holdersOf(claims).get(sandbox.pod.uid);
    const uncovered = holder && whyUncovered(holder, "memory");
    if (uncovered) return { reason: "GrantAboveRequest", message: `memory is only capped, because ${uncovered}` };
    if (this.options.room.isCrowded(pool.numaNode)) return crowded(pool.numaNode, claims);
    const granted = sum(this.node.claims.map((claim) => bytesOnDevice(claim, pool.device)));
    if (granted <= excess(pool.exact + DRIFT_ALLOWANCE, pool.systemReserved)) return undefined;
    const message =
      `memory is only capped, because claims hold ${bytesText(granted)} of ${pool.device}, and that leaves the system ` +
      `less than its ${bytesText(pool.systemReserved)}; recreate a holder with a smaller claim`;
    return { reason: "Overcommitted", message };
  }

  /** The message has no amount, which would cause a write at each read-back. */
  #whyRemote(pod: ClaimedPod, plan: PodPlan, claim: ClaimInfo): Finding | undefined {
    for (const { name, cgroupsPath } of pod.containers) {
      const { budgets, memoryShare = 0n } = plan.container(name);
      if (!budgets.some((budget) => budget.claim === claim)) continue;
      const nodes = numaNodesOf(budgets);
      const remote = bytesOutside(this.#cgroups, this.#cgroups.directory("memory", cgroupPath(cgroupsPath)), nodes);
      // The runtime touches a few pages before it pins a container.
      if ((remote ?? 0) <= max(4n * MEBIBYTE, memoryShare / 100n)) continue;
      return { reason: "NotLocal", message: `container ${name} has pages outside NUMA node ${nodes.join(",")}` };
    }
    return undefined;
  }

  #whyPagesCapped(pod: ClaimedPod, pool: Pool, pools: readonly Pool[]): Finding | undefined {
    if (this.#dedicated.isDrawnOnByOthers(pool, pod)) {
      const message =
        `${pool.kind} is only capped, because another holder on NUMA node ${pool.numaNode} can take pages there ` +
        "without a grant; have it claim all its huge pages on that node";
      return { reason: "HugePagesShared", message };
    }
    const isRequested = [...holdersOf(this.node.claims).values()].every((holder) => !whyUncovered(holder, pool.kind));
    return whyPagesCapped(this.options, this.#cgroups, pool, { pools, closed: this.#dedicated.closed(), isRequested });
  }

  #pins(pod: ClaimedPod, plan: PodPlan): Wanted[] {
    return pod.containers.flatMap((container) => {
      const { numaNodes, budgets } = plan.container(container.name);
      if (numaNodes.length === 0) return [];
      // Huge pages that spilled over would be taken from another node's holders.
      const usable = budgets.some(({ kind }) => isHugePages(kind)) ? numaNodes : this.options.room.nodesFor(numaNodes);
      const [path, value] = [cgroupPath(container.cgroupsPath), formatCpuList(usable)];
      const harms = (): string[] => claimUidsOf(budgets.filter((budget) => budget.numaNodes.length > 0));
      return { setting: this.#mems, container, path, value, harms, reason: "NotPinned" };
    });
  }

  /** What no write of ours can mend. */
  #obstacle(pod: ClaimedPod, plan: PodPlan, budgets: readonly Budget[]): Finding | undefined {
    for (const { kind, numaNodes } of budgets) {
      const obstacle = whyUnenforceable(this.#cgroups, kind, numaNodes.length > 0);
      if (obstacle) return obstacle;
    }
    const hasHugePages = budgets.some(({ kind }) => isHugePages(kind));
    const noRoom = hasHugePages && whyNoRoomAbove(this.#cgroups, cgroupPath(pod.sandbox.cgroupParent), plan.hugePages);
    if (noRoom) return { reason: "HugePagesBlocked", message: noRoom };
    // A process that lives on without its cgroup has not exited: it is somewhere that we cannot check, as in a VM.
    const elsewhere = pod.containers.find(
      ({ cgroupsPath, pid }) =>
        pid && !this.#cgroups.exists("memory", cgroupPath(cgroupsPath)) && existsSync(`/proc/${pid}`),
    );
    if (elsewhere) {
      const message = `container ${elsewhere.name} has no cgroup of its own on this node`;
      return { reason: hasHugePages ? "HugePageLimitNotSet" : "MemoryLimitNotSet", message };
    }
    for (const { container, path, value, harms } of this.options.kubeletOwnsMemory() ? this.#pins(pod, plan) : []) {
      const found = this.#mems.read(path) ?? value;
      if (found === value || !harms(found).includes(budgets[0]?.claim.uid ?? "")) continue;
      const message = `kubelet keeps container ${container?.name} on NUMA node ${found}, not ${value}`;
      return { reason: "MemoryManagerStatic", message };
    }
    return undefined;
  }
}

function crowded(numaNode: number, claims: readonly ClaimInfo[]): Finding {
  const meanwhile = claims.flatMap(budgetsOf).some(({ kind }) => isHugePages(kind))
    ? "a container with huge pages stays pinned there"
    : "the pod's pages may go to other NUMA nodes";
  const message =
    `memory is only capped, and ${meanwhile}, because NUMA node ${numaNode} has no room for its grants and what fills ` +
    "it cannot be moved; move pods to another machine, or list the node under memory.dedicatedNumaNodes";
  return { reason: "NumaNodeCrowded", message };
}

function describeBudget(budget: Budget): string {
  const nodes = numaNodesOf([budget]);
  const where = nodes.length > 0 ? ` on NUMA node ${nodes.join(",")}` : "";
  return `${bytesText(budget.bytes)} of ${budget.kind}${where}${budget.placement ? ` (${budget.placement})` : ""}`;
}
