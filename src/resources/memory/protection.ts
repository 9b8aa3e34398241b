/** Keeps the pages of grants that requests cover from reclaim, and has the kernel kill their holders last. */
import { writeFile } from "node:fs/promises";
import { join } from "node:path";
import { LARGEST_PAGE, readBytes, readText, subdirectories } from "../../linux/cgroup-files.ts";
import { ancestorsOf, cgroupPath } from "../../linux/cgroup-path.ts";
import type { Cgroups } from "../../linux/cgroups.ts";
import { intersection } from "../../linux/cpu-list.ts";
import { type Holder, holdersOf } from "../../model/claim-info.ts";
import type { ClaimedPod, NodeView, Observation, Setting, Wanted } from "../../model/enforcer.ts";
import { max, min, roundDown, sum } from "../../support/arithmetic.ts";
import { hasCode, messageOf, unavailable } from "../../support/errors.ts";
import { type Budget, budgetsOf, claimUidsOf, grantedOf, memoryBudgets, whyUncovered } from "./budgets.ts";
import { bytesSetting } from "./cgroup-limits.ts";
import { MEBIBYTE } from "./kinds.ts";
import { numaNodesOf, planPod } from "./pod-plan.ts";

/** Kubelet's figure for Guaranteed pods. */
const KILLED_LAST = -997;
/** Use is followed in steps, so that it seldom causes a write. */
const USE_STEP = 32n * MEBIBYTE;
/** How far the parents' `memory.min` is ahead of that use. It is less than what each NUMA node keeps back. */
const LEAD = 4n * USE_STEP;
const FOLLOW_MS = 500;

interface Protected {
  readonly budgets: readonly Budget[];
  readonly granted: bigint;
  readonly used: bigint;
  /** Other pods allocate on its NUMA nodes. */
  readonly isExposed: boolean;
}

const usedBy = (holders: readonly Protected[]): bigint => roundDown(sum(holders.map(({ used }) => used)), USE_STEP);

/** Asks for a new plan before holders have used up the lead, and when they have freed as much. */
export class UseWatch {
  #seen = new Map<string, bigint>();

  /** Without `protection`, nothing is protected. */
  observe(protection: Protection | undefined): Pick<Observation, "changedQuietly" | "againInMs"> {
    const followed = [...(protection?.belowParents() ?? [])].filter(([, below]) =>
      below.some((each) => each.isExposed),
    );
    const used = new Map(followed.map(([path, below]) => [path, usedBy(below)]));
    const changedQuietly = [...used].some(([path, now]) => {
      const before = this.#seen.get(path) ?? 0n;
      return max(now, before) - min(now, before) >= LEAD / 2n;
    });
    if (changedQuietly || used.size === 0) this.#seen = used;
    return { changedQuietly, againInMs: used.size > 0 ? FOLLOW_MS : undefined };
  }
}

function reclaimSetting(cgroups: Cgroups, name: "memory.min" | "memory.low"): Setting {
  return {
    ...bytesSetting(cgroups, "memory", name),
    forRuntime: (value) => ({ unified: { [name]: value } }),
    neutral: () => "0",
    places: () => cgroups.podTree("memory").parents,
  };
}

function scoreFiles(directory: string): string[] {
  const pids = readText(join(directory, "cgroup.procs"))?.match(/^[1-9]\d*$/gm) ?? [];
  return [...pids.map((pid) => `/proc/${pid}/oom_score_adj`), ...subdirectories(directory).flatMap(scoreFiles)];
}

/** Goes by the lowest among a container's processes, since a database may raise that of its workers on purpose. */
function oomScore(cgroups: Cgroups): Setting {
  return {
    name: "oom_score_adj",
    forRuntime: (value) => ({ oomScoreAdj: BigInt(value) }),
    read(path) {
      let lowest = Number.POSITIVE_INFINITY;
      for (const file of scoreFiles(cgroups.directory("memory", path))) {
        lowest = Math.min(lowest, Number(readText(file) ?? lowest));
        if (lowest <= KILLED_LAST) return String(KILLED_LAST);
      }
      return Number.isFinite(lowest) ? String(lowest) : undefined;
    },
    async write(path, value) {
      for (const file of scoreFiles(cgroups.directory("memory", path))) {
        await writeFile(file, value).catch((cause: unknown) => {
          if (hasCode(cause, "ENOENT") || hasCode(cause, "ESRCH")) return;
          const why = hasCode(cause, "EACCES")
            ? "the agent needs the capabilities SYS_RESOURCE and DAC_OVERRIDE"
            : messageOf(cause);
          throw unavailable(`cannot set oom_score_adj to ${value}`, cause, why);
        });
      }
    },
  };
}

export function protectionSettings(cgroups: Cgroups): [minimum: Setting, low: Setting, score: Setting] {
  return [reclaimSetting(cgroups, "memory.min"), reclaimSetting(cgroups, "memory.low"), oomScore(cgroups)];
}

export class Protection {
  readonly #holders: ReadonlyMap<string, Holder>;

  constructor(
    private readonly cgroups: Cgroups,
    private readonly node: NodeView,
    private readonly dedicated: readonly number[],
    private readonly lowersOomScores: () => boolean,
  ) {
    this.#holders = holdersOf(node.claims);
  }

  /** Empty for a pod that is not protected. */
  budgetsOf({ sandbox }: ClaimedPod): Budget[] {
    const holder = this.#holders.get(sandbox.pod.uid);
    return holder && !whyUncovered(holder, "memory") ? memoryBudgets(holder.claims.flatMap(budgetsOf)) : [];
  }

  valuesFor(pod: ClaimedPod): Wanted[] {
    const budgets = this.budgetsOf(pod);
    if (budgets.length === 0) return this.#liftedAtUpdate(pod);
    const [minimum, low, score] = protectionSettings(this.cgroups);
    const common = { reason: "NotProtected", harms: () => claimUidsOf(budgets), remembered: true } as const;
    const fromReclaim = (path: string, bytes: bigint): Wanted[] => {
      const value = String(roundDown(bytes, LARGEST_PAGE));
      return [
        { ...common, path, value, setting: minimum },
        { ...common, path, value, setting: low, quiet: true },
      ];
    };
    const plan = planPod({ sandbox: pod.sandbox, claims: this.#holders.get(pod.sandbox.pod.uid)?.claims ?? [] });
    const ofContainers = pod.containers.flatMap((container) => {
      const [path, { memoryShare }] = [cgroupPath(container.cgroupsPath), plan.container(container.name)];
      if (memoryShare === undefined) return [];
      const original = container.oomScoreAdj?.toString();
      const killedLast = { ...common, path, setting: score, value: String(KILLED_LAST), original };
      const values = [...fromReclaim(path, memoryShare), ...(this.lowersOomScores() ? [killedLast] : [])];
      return values.map((wanted) => ({ ...wanted, container }));
    });
    return [...fromReclaim(cgroupPath(pod.sandbox.cgroupParent), this.#grantedTo(pod)), ...ofContainers];
  }

  /**
   * A cgroup is protected no more than each of its parents. But under systemd's `memory_recursiveprot`, what its children
   * leave of a parent's `memory.min` shields the other pods' page cache, and the kernel kills them rather than reclaim
   * it. So the grants add up only in `memory.low`, and `memory.min` stays a little ahead of what holders use. It has to,
   * because the multi-generational LRU reclaims below `memory.low` while there is other page cache to take.
   */
  shared(): Wanted[] {
    const [minimum, low] = protectionSettings(this.cgroups);
    return [...this.belowParents()].flatMap(([path, below]): Wanted[] => {
      const harms = (): string[] => claimUidsOf(below.flatMap(({ budgets }) => budgets));
      const common = { path, harms, reason: "NotProtected", quiet: true } as const;
      // No other pod reclaims on a dedicated node. But the kernel divides a parent's protection among all that use some.
      const exposed = below.filter(({ isExposed }) => isExposed);
      const apart = usedBy(below.filter(({ isExposed }) => !isExposed));
      const most = exposed.length > 0 ? sum(exposed.map(({ granted }) => granted)) + apart : 0n;
      return [
        { ...common, setting: low, value: String(sum(below.map(({ granted }) => granted))) },
        { ...common, setting: minimum, value: String(min(most, usedBy(below) + LEAD)) },
      ];
    });
  }

  /** By the cgroups above the holders' pods. */
  belowParents(): Map<string, Protected[]> {
    const below = new Map<string, Protected[]>();
    for (const pod of this.node.pods()) {
      const [budgets, granted] = [this.budgetsOf(pod), this.#grantedTo(pod)];
      if (granted === 0n) continue;
      const path = cgroupPath(pod.sandbox.cgroupParent);
      const isExposed = budgets.length > 0 && intersection(numaNodesOf(budgets), this.dedicated).length === 0;
      const current = readBytes(join(this.cgroups.directory("memory", path), "memory.current")) ?? 0n;
      const holder = { budgets, granted, used: min(granted, current), isExposed };
      for (const parent of ancestorsOf(path)) below.set(parent, [...(below.get(parent) ?? []), holder]);
    }
    return below;
  }

  /** A resize can end a holder's protection, and containerd sets again at each update all that it was ever given. */
  #liftedAtUpdate({ claims, starting: container, mayLackRecord }: ClaimedPod): Wanted[] {
    if (!container || mayLackRecord || memoryBudgets(claims.flatMap(budgetsOf)).length === 0) return [];
    const [minimum, low] = protectionSettings(this.cgroups);
    const path = cgroupPath(container.cgroupsPath);
    const lifted = { container, path, value: "0", reason: "NotProtected", harms: () => [] } as const;
    return this.cgroups.exists("memory", path) ? [minimum, low].map((setting) => ({ ...lifted, setting })) : [];
  }

  /** A pod whose record is lost keeps the protection that it has. */
  #grantedTo(pod: ClaimedPod): bigint {
    const granted = roundDown(grantedOf(this.budgetsOf(pod), "memory"), LARGEST_PAGE);
    if (!pod.mayLackRecord) return granted;
    const directory = this.cgroups.directory("memory", cgroupPath(pod.sandbox.cgroupParent));
    return max(granted, readBytes(join(directory, "memory.min")) ?? 0n);
  }
}
