/** The memory limits of a holder and its containers. None is ever lowered below what is in use. */
import { dirname, join } from "node:path";
import { LARGEST_PAGE, readBytes, readText, writeValue } from "../../linux/cgroup-files.ts";
import { cgroupPath } from "../../linux/cgroup-path.ts";
import type { Cgroups } from "../../linux/cgroups.ts";
import type { ClaimedPod, Setting, Wanted } from "../../model/enforcer.ts";
import type { Event } from "../../model/event.ts";
import type { Container } from "../../model/sandbox.ts";
import { excess, min, roundDown, sum } from "../../support/arithmetic.ts";
import { NodeallocError } from "../../support/errors.ts";
import { claimUidsOf, memoryBudgets } from "./budgets.ts";
import { bytesSetting } from "./cgroup-limits.ts";
import { bytesText, MEBIBYTE } from "./kinds.ts";
import type { ContainerPlan, PodPlan } from "./pod-plan.ts";
import { describeGrants } from "./pod-plan.ts";

/** What lowering a cgroup's memory limit cannot free. The page cache is not part of it. */
function unreclaimable(cgroups: Cgroups, path: string): bigint {
  const stat = readText(join(cgroups.directory("memory", path), "memory.stat")) ?? "";
  const lines = cgroups.version === 2 ? /^(?:anon|shmem|kernel) (\d+)$/gm : /^total_(?:rss|shmem) (\d+)$/gm;
  return sum([...stat.matchAll(lines)].map(([, bytes = "0"]) => BigInt(bytes)));
}

function memoryLimit(cgroups: Cgroups): Setting {
  const setting = bytesSetting(cgroups, "memory", cgroups.files.memoryLimit);
  return {
    ...setting,
    name: "memory.max",
    forRuntime: (value) => ({ memoryLimit: BigInt(value) }),
    async write(path, value) {
      const [limit, inUse] = [BigInt(value), unreclaimable(cgroups, path)];
      if (inUse > limit) {
        throw new NodeallocError(
          "shortage",
          `it holds ${bytesText(roundDown(inUse, MEBIBYTE))} of memory, more than the ${bytesText(limit)} that its ` +
            "grants and limits allow; free some, such as files in its memory-backed volumes, or delete the pod",
        );
      }
      for (const file of setting.files(path)) {
        // Cgroup v1 refuses a limit above the one on memory and swap together.
        const withSwap = join(dirname(file), "memory.memsw.limit_in_bytes");
        if ((readBytes(withSwap) ?? limit) < limit) await writeValue(withSwap, limit);
        await writeValue(file, limit);
      }
    },
  };
}

/** A container that a memory grant binds. */
interface Member {
  readonly container: Container;
  readonly planned: ContainerPlan;
  readonly share: bigint;
  /** What it is to have: its share, or less if kubelet asks for less. */
  readonly limit: bigint;
  /** What it has. Read only where it has neighbours. */
  readonly actual: bigint;
}

/**
 * An in-place resize changes the containers' shares. A container then gives up only what it does not use, and the
 * others wait for the rest.
 */
export class MemoryLimits {
  readonly #setting: Setting;
  readonly #running: readonly Member[];
  readonly #starting: Member | undefined;

  constructor(
    private readonly cgroups: Cgroups,
    private readonly pod: ClaimedPod,
    private readonly plan: PodPlan,
  ) {
    this.#setting = memoryLimit(cgroups);
    const members = pod.containers.flatMap((container): Member[] => {
      const planned = plan.container(container.name);
      const share = planned.memoryShare;
      if (share === undefined) return [];
      // An update that does not concern memory carries no limit, and must not lift the one in the spec.
      const limit = min(share, container.memoryLimit || (planned.statedMemory ?? share));
      const found = pod.containers.length > 1 && this.#setting.read(cgroupPath(container.cgroupsPath));
      return [{ container, planned, share, limit, actual: found ? BigInt(found) : limit }];
    });
    this.#running = members.filter(({ container }) => container !== pod.starting);
    const starting = members.find(({ container }) => container === pod.starting);
    const withheld = sum(this.#holdingBack(starting).map(({ actual, share }) => actual - share));
    this.#starting = starting && { ...starting, limit: min(starting.limit, starting.share - withheld) };
  }

  /** Those that go down come first, and the pod's last, since lowering a container's may free what is in its way. */
  values(): Wanted[] {
    const holdingBack = this.#holdingBack(this.#starting);
    const mayRise = holdingBack.length === 0 && !this.pod.starting;
    const running = this.#running
      .toSorted((a, b) => Number(b.actual - b.share - (a.actual - a.share)))
      .map((member) => {
        const waits = holdingBack.includes(member) || (member.actual < member.limit && !mayRise);
        return this.#valueOf(member, waits ? member.actual : member.limit);
      });
    const starting = this.#starting ? [this.#valueOf(this.#starting, this.#starting.limit)] : [];
    return [...running, ...starting, ...this.#ofPod()];
  }

  /** Set if the starting container gets less than kubelet asks for. */
  eventsAtStart(): Event[] {
    const asked = this.#starting?.container.memoryLimit ?? 0n;
    return this.#starting && asked > this.#starting.limit ? [this.#lowered(this.#starting, asked)] : [];
  }

  /**
   * The containers that use more than their new share. Limits that together exceed a grant are no earlier division of
   * it, but drift, and nobody waits for those.
   */
  #holdingBack(starting: Member | undefined): Member[] {
    const members = this.#running;
    const above = members.filter(({ actual, share }) => actual > share);
    if (above.length === 0) return [];
    const budgets = memoryBudgets(members.flatMap(({ planned }) => planned.budgets));
    // Room to spare in one grant is no excuse for another.
    const groups = [members, ...budgets.map((each) => members.filter(({ planned }) => planned.budgets.includes(each)))];
    const isDrift = starting
      ? sum(above.map(({ actual, share }) => excess(actual, share))) >= starting.share
      : groups.some((group) => sum(group.map(({ actual, share }) => actual - share)) > 0n);
    const usesMore = ({ container, limit }: Member): boolean =>
      unreclaimable(this.cgroups, cgroupPath(container.cgroupsPath)) > limit;
    return isDrift ? [] : above.filter(usesMore);
  }

  /** Any limit from the one in the pod's spec up to the share is kubelet's, which may be in the middle of a resize. */
  #valueOf(member: Member, value: bigint): Wanted {
    const { container, planned, share } = member;
    const least = roundDown(min(value, planned.statedMemory ?? value), LARGEST_PAGE);
    return {
      setting: this.#setting,
      container,
      path: cgroupPath(container.cgroupsPath),
      value: String(value),
      accepts: (found) => found === String(value) || (found !== "" && least <= BigInt(found) && BigInt(found) <= share),
      reason: "MemoryLimitNotSet",
      harms: () => claimUidsOf(memoryBudgets(planned.budgets)),
      announce: (found) => {
        const wasShare = BigInt(found) <= sum(memoryBudgets(planned.budgets).map(({ bytes }) => bytes));
        const isLowered = wasShare && value < min(BigInt(found), planned.statedMemory ?? BigInt(found));
        return isLowered ? [this.#lowered(member, BigInt(found))] : [];
      },
    };
  }

  #ofPod(): Wanted[] {
    const { limit } = this.plan.memory;
    if (limit === undefined) return [];
    return [
      {
        setting: this.#setting,
        path: cgroupPath(this.pod.sandbox.cgroupParent),
        value: String(limit),
        accepts: (found) => roundDown(limit, LARGEST_PAGE) <= BigInt(found) && BigInt(found) <= limit,
        reason: "MemoryLimitNotSet",
        harms: () => claimUidsOf(memoryBudgets(this.plan.budgets)),
      },
    ];
  }

  #lowered({ container, planned, limit }: Member, from: bigint): Event {
    const message =
      `lowered the memory limit of container ${container.name} from ${bytesText(from)} to ${bytesText(limit)}, ` +
      `its share of ${describeGrants(memoryBudgets(planned.budgets))}`;
    return { type: "Warning", reason: "MemoryLimitLowered", pod: this.pod.sandbox.pod, message };
  }
}
