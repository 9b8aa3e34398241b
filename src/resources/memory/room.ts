/**
 * Keeps room for the unused part of grants on NUMA nodes that are not dedicated. The kernel kills on behalf of a pinned
 * holder when its node is full, however much is free on the others.
 *
 * - When a node's slack runs low, it is taken from the largest pods without a grant that have room elsewhere.
 * - When that cannot make room, the node is crowded, and its holders are unpinned until there has been room for a while.
 * - A pod gets the node back when its other nodes run low, and when the grants there change and leave room for all of it.
 *
 * Nothing is stored: at its first look at a node, the agent takes over what the cpusets show.
 */

import { join } from "node:path";
import { readBytes, UNLIMITED } from "../../linux/cgroup-files.ts";
import { cgroupPath } from "../../linux/cgroup-path.ts";
import type { Cgroups } from "../../linux/cgroups.ts";
import { difference, formatCpuList, union } from "../../linux/cpu-list.ts";
import { Cpuset } from "../../linux/cpuset.ts";
import { readNodeMemory } from "../../linux/numa-topology.ts";
import type { ClaimInfo } from "../../model/claim-info.ts";
import type { ClaimedPod, NodeView, Observation, Wanted } from "../../model/enforcer.ts";
import type { Container } from "../../model/sandbox.ts";
import { min, sum } from "../../support/arithmetic.ts";
import { containersBoundBy } from "../usage.ts";
import { budgetsOf, bytesOnDevice, memoryBudgets } from "./budgets.ts";
import { PAGE_SIZES } from "./bytes.ts";
import { hugetlbFile } from "./cgroup-limits.ts";
import { deviceName, MEBIBYTE } from "./kinds.ts";
import { readResident } from "./kubepods.ts";

/** The time to the next look is what a neighbour would need to use up the slack at this speed. */
const FILLED_PER_MS = 8n * MEBIBYTE;
const LOOK_MS = { least: 100, most: 1000 };
/** A search reads every pod's cgroup, so one that found nothing to move is not repeated at each look. */
const SEARCH_MS = 2000;
/** Pinning again stalls the holder, which must not happen at each turn of a neighbour that grows and shrinks. */
const REPIN_AFTER_MS = 60_000;
/** Moving less is not worth a pod's stall. */
const LEAST_MOVED = 16n * MEBIBYTE;

/** One NUMA node at one look. */
interface Figures {
  readonly id: number;
  readonly granted: bigint;
  /** How little slack counts as running low. It gives a move the time that it needs. */
  readonly margin: bigint;
  /** What is free or can be reclaimed, less the kernel's watermarks and the unused part of the grants. */
  slack: bigint;
}

/** What has been decided for a NUMA node that has grants. */
interface Decisions {
  granted: bigint;
  /** The cgroups of the pods that it has been taken from. */
  readonly closedTo: Set<string>;
  /** Set while it is crowded: when it last lacked room. */
  crowdedAt?: number;
  searchedAt?: number;
}

export interface RoomOptions {
  readonly sysfsDir: string;
  readonly cgroups: Cgroups;
  readonly dedicated: readonly number[];
}

const pathOf = ({ sandbox }: ClaimedPod): string => cgroupPath(sandbox.cgroupParent);

function grantedOn(claims: readonly ClaimInfo[], numaNode: number): bigint {
  return sum(claims.map((claim) => bytesOnDevice(claim, deviceName("memory", numaNode))));
}

/** It lives as long as the agent. Plans read it, and only `observe` changes it. */
export class Room {
  readonly #decided = new Map<number, Decisions>();
  /** The NUMA nodes that pods may use and that are not dedicated. */
  #shared: readonly number[] = [];

  /** Without `options`, no room is to be kept. */
  observe(node: NodeView, now: number, options: RoomOptions | undefined): Observation {
    const before = this.#summary();
    this.#shared = options ? sharedNodes(options) : [];
    const held = this.#shared.length > 1 ? this.#shared.filter((id) => grantedOn(node.claims, id) > 0n) : [];
    for (const id of this.#decided.keys()) if (!held.includes(id)) this.#decided.delete(id);
    const againInMs = options && held.length > 0 ? this.#look(node, now, options) : undefined;
    return { changed: this.#summary() !== before, againInMs };
  }

  isCrowded(numaNode: number): boolean {
    return this.#decided.get(numaNode)?.crowdedAt !== undefined;
  }

  /** The nodes that a container with memory grants on these may use. */
  nodesFor(granted: readonly number[]): readonly number[] {
    return granted.some((id) => this.isCrowded(id)) ? union([granted, this.#shared]) : granted;
  }

  /** Narrows what dedicated nodes leave a pod. That is its one value in `confined`, since it holds no grant. */
  valuesFor(pod: ClaimedPod, setting: Cpuset, confined: readonly Wanted[]): readonly Wanted[] {
    const path = pathOf(pod);
    const closed = this.#closedTo(path);
    if (closed.length === 0) return confined;
    const message =
      `the pod has been moved off NUMA node ${formatCpuList(closed)}, to keep room for the memory that other pods ` +
      "were granted there";
    return [
      {
        // If the pages stay, the next look unpins the holders, so a failure keeps none of them from starting.
        ...(confined[0] ?? { setting, path, reason: "NotExclusive", harms: () => [], quiet: true }),
        value: formatCpuList(difference(this.#shared, closed)),
        announce: () => [{ type: "Normal", reason: "MovedOffNumaNode", message, pod: pod.sandbox.pod }],
      },
    ];
  }

  /** Returns when to look again. */
  #look(node: NodeView, now: number, { sysfsDir, cgroups }: RoomOptions): number {
    const nodes = this.#shared.map((id): Figures => {
      const { total, available } = readNodeMemory(sysfsDir, id);
      const granted = grantedOn(node.claims, id);
      const watermarks = 64n * MEBIBYTE + total / 256n;
      return { id, granted, margin: 64n * MEBIBYTE + total / 64n, slack: available - watermarks - granted };
    });
    const held = nodes.filter(({ granted }) => granted > 0n);
    // While whole grants would fit beside what is there, no cgroup needs to be read.
    const isCalm = ({ id, granted, slack, margin }: Figures): boolean =>
      slack >= margin && this.#decided.get(id)?.granted === granted;
    if (this.#summary() !== "" || !held.every(isCalm)) {
      const pods = new Pods(node, cgroups);
      for (const each of held) each.slack += min(each.granted, pods.usedOfGrants(each.id));
      const decided = held.map((each) => [each, this.#followGrants(each, pods)] as const);
      this.#letBack(nodes, pods);
      for (const [each, decisions] of decided) this.#keepRoom(each, decisions, { nodes, pods, now });
    }
    const hasMoved = [...this.#decided.values()].some(({ closedTo }) => closedTo.size > 0);
    const watched = nodes.filter(({ id, granted }) => (granted > 0n || hasMoved) && !this.isCrowded(id));
    const times = watched.map(({ slack, margin }) => Number((slack - margin) / FILLED_PER_MS));
    return Math.max(LOOK_MS.least, Math.min(LOOK_MS.most, ...times));
  }

  #followGrants(figures: Figures, pods: Pods): Decisions {
    const { id, granted, margin } = figures;
    const decisions = this.#decided.get(id) ?? {
      granted: 0n,
      closedTo: new Set(pods.keptOff(id)),
      crowdedAt: pods.hasUnpinnedHolder(id) ? Number.NEGATIVE_INFINITY : undefined,
    };
    this.#decided.set(id, decisions);
    if (decisions.granted === granted) return decisions;
    Object.assign(decisions, { granted, searchedAt: undefined });
    let spare = figures.slack - 2n * margin;
    for (const path of decisions.closedTo) {
      const size = sum(this.#shared.map((each) => pods.residentOn(path, each)));
      if (size > spare) continue;
      spare -= size;
      decisions.closedTo.delete(path);
    }
    return decisions;
  }

  /** A pod that was moved must not be killed on the nodes that it has left to it. None of its pages move back. */
  #letBack(nodes: readonly Figures[], pods: Pods): void {
    for (const { closedTo } of this.#decided.values()) {
      for (const path of closedTo) {
        const left = nodes.filter(({ id }) => !this.#closedTo(path).includes(id));
        if (!pods.mayBeMoved(path) || left.every(({ slack, margin }) => slack < margin / 2n)) closedTo.delete(path);
      }
    }
  }

  #keepRoom(figures: Figures, decisions: Decisions, look: { nodes: Figures[]; pods: Pods; now: number }): void {
    const { now } = look;
    const isUrgent = figures.slack < 0n && decisions.crowdedAt === undefined;
    const isDue = now - (decisions.searchedAt ?? Number.NEGATIVE_INFINITY) >= SEARCH_MS;
    if (figures.slack < figures.margin && (isUrgent || isDue)) {
      const moved = this.#move(figures, look.nodes, look.pods);
      for (const path of moved) decisions.closedTo.add(path);
      decisions.searchedAt = moved.length > 0 ? undefined : now;
    }
    const { crowdedAt } = decisions;
    // A whole device's holder never leaves a full margin on a large node, and is to be pinned again too.
    if (figures.slack < (crowdedAt === undefined ? 0n : figures.margin / 4n)) decisions.crowdedAt = now;
    else if (now - (crowdedAt ?? now) >= REPIN_AFTER_MS) decisions.crowdedAt = undefined;
  }

  /** Picks the pods to move, and counts their pages as moved. It picks none if the grants would not fit even so. */
  #move(from: Figures, nodes: readonly Figures[], pods: Pods): string[] {
    const slacks = new Map(nodes.map((each) => [each, each.slack]));
    const slackOf = (each: Figures): bigint => slacks.get(each) ?? 0n;
    const spareOn = (each: Figures): bigint => slackOf(each) - each.margin;
    const moved: string[] = [];
    for (const { path, size } of pods.largestOn(from.id)) {
      if (spareOn(from) >= from.margin) break;
      const closed = this.#closedTo(path);
      const to = nodes.find((each) => each !== from && !closed.includes(each.id) && spareOn(each) >= size);
      if (!to || closed.includes(from.id)) continue;
      slacks.set(from, slackOf(from) + size).set(to, slackOf(to) - size);
      moved.push(path);
    }
    if (slackOf(from) < 0n) return [];
    for (const each of nodes) each.slack = slackOf(each);
    return moved;
  }

  #closedTo(path: string): number[] {
    return [...this.#decided].flatMap(([id, { closedTo }]) => (closedTo.has(path) ? id : []));
  }

  /** Empty while no pod is moved and no holder unpinned. */
  #summary(): string {
    const each = [...this.#decided].flatMap(([id, { closedTo }]) =>
      closedTo.size > 0 || this.isCrowded(id) ? `${id} ${this.isCrowded(id)} ${[...closedTo].join()}` : [],
    );
    return each.join("\n");
  }
}

function sharedNodes({ cgroups, dedicated }: RoomOptions): number[] {
  const allowed = new Cpuset(cgroups, "cpuset.mems").effective(cgroups.kubepods("cpuset") ?? "");
  return difference(allowed ?? [], dedicated);
}

/** The node's pods at one look. */
class Pods {
  readonly #holders: readonly ClaimedPod[];
  /** By cgroup. */
  readonly #others: ReadonlyMap<string, ClaimedPod>;
  readonly #mems: Cpuset;

  constructor(
    node: NodeView,
    private readonly cgroups: Cgroups,
  ) {
    const pods = node.pods();
    // From the records too, since a holder's claims may not be bound to it yet.
    const named = new Set(node.claims.flatMap((claim) => claim.pods.map(({ uid }) => uid)));
    this.#holders = pods.filter(({ claims }) => claims.length > 0);
    this.#others = new Map(pods.filter(({ sandbox }) => !named.has(sandbox.pod.uid)).map((pod) => [pathOf(pod), pod]));
    this.#mems = new Cpuset(cgroups, "cpuset.mems");
  }

  residentOn(path: string, numaNode: number): bigint {
    return readResident(this.cgroups.directory("memory", path), numaNode);
  }

  /** The holders' page cache is left out, because the node's figures count it as available. */
  usedOfGrants(numaNode: number): bigint {
    const used = this.#holders.map((pod) => {
      const granted = grantedOn(pod.claims, numaNode);
      if (granted === 0n) return 0n;
      const bound = containersOn(pod, numaNode);
      // The pod's cgroup also has what outlives a container, such as files in a memory-backed volume.
      const isWhole = bound.length === pod.containers.length;
      const paths = isWhole ? [pathOf(pod)] : bound.map(({ cgroupsPath }) => cgroupPath(cgroupsPath));
      return min(granted, sum(paths.map((path) => this.residentOn(path, numaNode))));
    });
    return sum(used);
  }

  hasUnpinnedHolder(numaNode: number): boolean {
    return this.#holders.some((pod) => {
      const budgets = pod.claims.flatMap(budgetsOf);
      const granted = union(budgets.map(({ numaNodes }) => numaNodes));
      const isPinned = ({ cgroupsPath }: Container): boolean =>
        difference(this.#mems.effective(cgroupPath(cgroupsPath)) ?? [], granted).length === 0;
      return budgets.some(({ placement }) => placement !== "preferred") && !containersOn(pod, numaNode).every(isPinned);
    });
  }

  keptOff(numaNode: number): string[] {
    const lacksIt = (path: string): boolean => this.#mems.effective(path)?.includes(numaNode) === false;
    return [...this.#others.keys()].filter((path) => lacksIt(path) && !this.#hasHugePages(path));
  }

  mayBeMoved(path: string): boolean {
    return this.#others.has(path);
  }

  /** Left out are pods that may be holders, and those with huge pages, which may have none on another node. */
  largestOn(numaNode: number): { path: string; size: bigint }[] {
    const sized = [...this.#others].flatMap(([path, { mayLackRecord }]) => {
      const size = mayLackRecord ? 0n : this.residentOn(path, numaNode);
      return size >= LEAST_MOVED && !this.#hasHugePages(path) ? { path, size } : [];
    });
    return sized.sort((a, b) => Number(b.size - a.size));
  }

  #hasHugePages(path: string): boolean {
    const directory = this.cgroups.directory("hugetlb", path);
    const files = PAGE_SIZES.flatMap((size) =>
      ["max", "current"].map((name) => hugetlbFile(`hugepages-${size}`, name)),
    );
    return files.map((file) => readBytes(join(directory, file)) ?? 0n).some((bytes) => bytes > 0n && bytes < UNLIMITED);
  }
}

/** The running containers that a memory grant on this NUMA node binds. */
function containersOn(pod: ClaimedPod, numaNode: number): Container[] {
  const budgets = memoryBudgets(pod.claims.flatMap(budgetsOf)).filter(({ numaNodes }) => numaNodes.includes(numaNode));
  return containersBoundBy(pod, budgets);
}
