// The life of a floor. A claim has one on a NIC for as long as a live pod's attachment lists its egress grant there.
// Each look at the kernel derives the classes from the attachments, so a floor ends when `release` takes the grant out,
// and the pods of a shared claim keep theirs until the last has gone. A NIC's tree and segmenter come with its first
// floor and go with its last, and the tables with the node's. Looks never overlap, so a floor that comes while the last
// one goes is set up by the next.
import { setTimeout as sleep } from "node:timers/promises";
import { isDeepStrictEqual } from "node:util";
import { Iproute } from "../../../linux/iproute/iproute.ts";
import type { Finding } from "../../../model/device.ts";
import { sum } from "../../../support/arithmetic.ts";
import { hasCode, messageOf } from "../../../support/errors.ts";
import type { Logger } from "../../../support/logger.ts";
import { WorkQueue } from "../../../support/work-queue.ts";
import type { Attachment, Attachments } from "../attachments.ts";
import { type Link, parseFilters, parseLinks, type Qdisc, readTrafficControl } from "../kernel-state.ts";
import { isSegmenterName, segmenterName } from "../link-names.ts";
import { isAlive, readLinkBytes } from "../pod-network.ts";
import { convergeSegmenter } from "../segmenter.ts";
import type { Lacks } from "../trials.ts";
import { OUR_HANDLE } from "../veth-end.ts";
import { Classifier, type Counted, type Source } from "./classifier.ts";
import { advanceCheck, type CounterCheck } from "./counter-check.ts";
import { FarSide, type Loss } from "./far-side.ts";
import {
  assignFloors,
  classId,
  convergeTree,
  type Floor,
  grantsOn,
  isOurTree,
  removeTree,
  type Uplink,
  whyTaken,
} from "./tree.ts";

/** Pods that are read back together share one look at the kernel. */
const RECENT_MS = 2000;
/** Discovery asks for a look only when the resync has not had one, as while NRI is away. */
const STALE_MS = 35_000;
/** A look costs as much for one new pod as for ten, so pods that start together wait up to this long for each other. */
const MOST_REST_MS = 250;
const LARGEST_PACKET = 65_536;

/** What discovery has found. */
export interface FloorPolicy {
  readonly uplinks: readonly Uplink[];
  /** By NIC, why each of the others is to have no floors. */
  readonly capped: ReadonlyMap<string, Finding>;
  readonly lacks: Lacks;
}

/** What the kernel last showed of one NIC that is to have floors. */
export interface UplinkState extends Uplink {
  /** Why it can have none. */
  readonly obstacle?: string;
  /** How a neighbour could get round them. */
  readonly weaknesses: readonly Finding[];
  /** The sum of its floors. */
  readonly granted: bigint;
}

/** What the kernel last showed of one pod's floor. */
export interface FloorReading {
  readonly rates: ReadonlyMap<string, bigint>;
  readonly result: CounterCheck["result"];
  /** The host's end of the pod's link. */
  readonly link?: Source["link"];
  readonly loss?: Loss;
  readonly repaired: boolean;
}

type Qdiscs = ReadonlyMap<string, readonly Qdisc[]>;

/** What one look has found wrong, by NIC. */
interface Faults {
  readonly obstacles: Map<string, string>;
  readonly weaknesses: Map<string, Finding[]>;
}

const noFaults = (): Faults => ({ obstacles: new Map(), weaknesses: new Map() });

function smallSegments(nic: string, why: string): Finding {
  // Each try has a new directory, and a message that changes is written to the API server again.
  const cause = why.replaceAll(/\/dev\/shm\/nodealloc-\w+/g, "/dev/shm/…");
  const message = `small segments can crowd out the floors of ${JSON.stringify(nic)}: ${cause}`;
  return { reason: "SmallSegmentsUncounted", message };
}

/** Keeps the NICs' trees and the classifier in line with the pods that we shape. */
export class Floors {
  readonly #classifier = new Classifier();
  readonly #farSide = new FarSide();
  readonly #onHost = new Iproute();
  readonly #queue = new WorkQueue({ process: () => this.#look() }).start();
  readonly #repaired = new WeakSet<Attachment>();
  #policy: FloorPolicy = { uplinks: [], capped: new Map(), lacks: {} };
  #floors: readonly Floor[] = [];
  #checks = new Map<number, CounterCheck>();
  #hostEnds = new Map<Attachment, Source["link"]>();
  #faults = noFaults();
  #removed: string[] = [];
  #hasTakenOver = false;
  #convergedAt = Number.NEGATIVE_INFINITY;
  #rested: Promise<void> | undefined;
  /** An earlier agent may have left a tree or the table, until a look has shown none. */
  #mayHaveState = true;
  /**
   * The claims that have egress and no attachment, as when that agent's cache files are lost. Its trees stay while there
   * are any, and until a sweep has told.
   */
  #unattached: Set<string> | undefined;

  constructor(
    private readonly attachments: Attachments,
    private readonly log: Logger,
  ) {}

  /** Sets the NICs that may have floors. One without a holder is only read. */
  async keepOn(policy: FloorPolicy): Promise<void> {
    const isSame = isDeepStrictEqual(policy, this.#policy);
    this.#policy = policy;
    if (!isSame || (policy.uplinks.length > 0 && this.#isOlderThan(STALE_MS))) await this.#queue.run();
  }

  /** The NIC's floors or, if it is to have none, the reason. */
  stateOf(nic: string): UplinkState | Finding {
    const uplink = this.#policy.uplinks.find(({ name }) => name === nic);
    const { obstacles, weaknesses } = this.#faults;
    const granted = sum(this.#floors.map(({ rates }) => rates.get(nic) ?? 0n));
    if (uplink) return { ...uplink, obstacle: obstacles.get(nic), weaknesses: weaknesses.get(nic) ?? [], granted };
    const message = `${JSON.stringify(nic)} is no longer among the node's NICs; list it under bandwidth.interfaces, with a speed`;
    return this.#policy.capped.get(nic) ?? { reason: "InterfaceNotFound", message };
  }

  /**
   * Takes these claims out of the pod's floor, when they are unprepared or the pod stops. Its class shrinks to the
   * grants that remain, or is deleted with its entries in the table, and the default class gets the rate back. A
   * failure does not hold up the unprepare: the next look tries again.
   */
  async release(pod: Attachment, isReleased: (claimUid: string) => boolean): Promise<void> {
    const hadFloor = grantsOn(this.#policy.uplinks, pod).length > 0;
    pod.egressGrants = pod.egressGrants.filter(({ claimUid }) => !isReleased(claimUid));
    if (hadFloor) await this.#queue.run();
  }

  /** For a claim that is unprepared, which may have had no attachment. */
  async forget(claimUid: string): Promise<void> {
    if (this.#unattached?.delete(claimUid)) await this.#queue.run();
  }

  /**
   * Takes our tree off each NIC that is to have none, and returns the leftovers removed since the last call.
   * `withEgress` has the UIDs of the held claims that are known to have egress.
   */
  async sweep(withEgress: readonly string[]): Promise<string[]> {
    this.#unattached = new Set(withEgress.filter((uid) => this.#unattached?.has(uid) ?? true));
    if (this.#mayHaveState) await this.#queue.run();
    return this.#removed.splice(0);
  }

  /** `undefined` for a pod with no egress on a NIC that is to have floors. With `afresh`, no earlier look will do. */
  async read(pod: Attachment, afresh: boolean): Promise<FloorReading | undefined> {
    if (grantsOn(this.#policy.uplinks, pod).length === 0) return undefined;
    const find = (): Floor | undefined => this.#floors.find(({ pods }) => pods.includes(pod));
    if (afresh || !find() || this.#isOlderThan(RECENT_MS)) {
      await this.#rested;
      await this.#queue.run();
    }
    const floor = find();
    return (
      floor && {
        rates: floor.rates,
        result: this.#checks.get(floor.minor)?.result,
        link: this.#hostEnds.get(pod),
        loss: this.#farSide.lossOf(floor),
        repaired: this.#repaired.delete(pod),
      }
    );
  }

  #isOlderThan(milliseconds: number): boolean {
    return performance.now() - this.#convergedAt >= milliseconds;
  }

  #look(): Promise<void> {
    const began = performance.now();
    const look = this.#converge();
    const rest = (): Promise<void> => sleep(Math.min(2 * (performance.now() - began), MOST_REST_MS));
    this.#rested = look.then(rest, rest);
    return look;
  }

  /** Never throws: a failure is each NIC's obstacle. */
  async #converge(): Promise<void> {
    const policy = this.#policy;
    const { uplinks } = policy;
    const faults = noFaults();
    await this.attachments.load();
    const pods = this.attachments.all().filter(({ namespace }) => isAlive(namespace));
    const floors = assignFloors(pods, uplinks);
    for (const { claimUid } of pods.flatMap(({ egressGrants }) => egressGrants)) this.#unattached?.delete(claimUid);
    try {
      await this.#convergeKernel(policy, floors, faults);
    } catch (error) {
      for (const { name } of uplinks) faults.obstacles.set(name, faults.obstacles.get(name) ?? messageOf(error));
      // An agent that lacks the programs has made nothing.
      if (error instanceof Error && hasCode(error.cause, "ENOENT")) this.#mayHaveState &&= floors.length > 0;
      else if (floors.length === 0) this.log.warn({ err: error }, "cannot look for leftover egress floors");
    }
    [this.#floors, this.#faults, this.#convergedAt] = [floors, faults, performance.now()];
    this.#farSide.watch(
      floors,
      uplinks.filter(({ name }) => !faults.obstacles.has(name)),
    );
  }

  /** Removes all of ours but what the NICs in `kept` need. The filter goes with the tree, and so before its device. */
  async #removeUnused(trees: readonly Qdisc[], kept: readonly string[]): Promise<void> {
    const onHost = this.#onHost;
    // What goes with the last floor is no leftover.
    const removed = this.#floors.length > 0 ? [] : this.#removed;
    for (const tree of trees.filter(({ dev }) => !kept.includes(dev))) {
      await removeTree(onHost, tree);
      removed.push(`the htb qdisc of ${JSON.stringify(tree.dev)}`);
    }
    const ifbs = parseLinks((await onHost.query("ip", [["link", "show", "type", "ifb"]]))[0]);
    for (const { ifname } of ifbs.filter((link) => isSegmenterName(link.ifname))) {
      if (kept.some((name) => segmenterName(name) === ifname)) continue;
      await onHost.remove("ip", [["link", "del", "dev", ifname]]);
      removed.push(`link ${ifname}`);
    }
    if (kept.length > 0) return;
    for (const table of await this.#classifier.remove()) removed.push(`the nftables table ${table}`);
  }

  async #convergeKernel(policy: FloorPolicy, floors: Floor[], faults: Faults): Promise<void> {
    const { obstacles, weaknesses } = faults;
    const { lacks } = policy;
    const links = parseLinks((await this.#onHost.query("ip", [["link", "show"]]))[0]);
    this.#onHost.sawLinks(links);
    const { qdiscs } = await readTrafficControl(this.#onHost, []);
    const trees = [...qdiscs.values()].flat().filter(isOurTree);
    const hasTree = (nic: string): boolean => trees.some(({ dev }) => dev === nic);
    for (const { name } of policy.uplinks) {
      // A tree that stands is better evidence than a trial, which may have failed by chance.
      const why = whyTaken(qdiscs.get(name)) ?? (hasTree(name) ? undefined : (lacks.caps ?? lacks.floors));
      if (why) obstacles.set(name, why);
    }
    const able = policy.uplinks.filter(({ name }) => !obstacles.has(name));
    const isUsed = (nic: string, among: readonly Floor[]): boolean => among.some(({ rates }) => rates.has(nic));
    const uplinks = able.filter(({ name }) => isUsed(name, floors));
    for (const { name } of able.filter((uplink) => !uplinks.includes(uplink)))
      if (lacks.segmenter) weaknesses.set(name, [smallSegments(name, lacks.segmenter)]);
    const spared = able.filter(
      ({ name }) => this.#unattached?.size !== 0 && hasTree(name) && !isUsed(name, this.#floors),
    );
    const kept = [...uplinks, ...spared].map(({ name }) => name);
    if (this.#mayHaveState || trees.length > 0) await this.#removeUnused(trees, kept);
    this.#mayHaveState = kept.length > 0;
    if (uplinks.length > 0) await this.#build(uplinks, floors, links, qdiscs, faults);
    else await this.#record(floors, new Set(), obstacles);
  }

  /** Sets up or repairs the floors of these NICs. */
  async #build(
    uplinks: readonly Uplink[],
    floors: Floor[],
    links: readonly Link[],
    qdiscs: Qdiscs,
    faults: Faults,
  ): Promise<void> {
    const { obstacles, weaknesses } = faults;
    const onHost = this.#onHost;
    const wrong = new Set<number>();
    const convergeTreeOn = async (uplink: Uplink, shown: Qdiscs, isTakeover: boolean): Promise<void> => {
      const { name } = uplink;
      const classes = floors.flatMap(({ minor, rates, pods }) =>
        rates.has(name) ? [[minor, { rate: rates.get(name) ?? 0n, borrows: pods.some(borrows) }] as const] : [],
      );
      await convergeTree(onHost, uplink, new Map(classes), shown.get(name) ?? [], isTakeover).then(
        (minors) => minors.forEach((minor) => void wrong.add(minor)),
        (error) => obstacles.set(name, messageOf(error)),
      );
    };
    // A floor that moves to another class has both until the classifier has changed.
    const inherited = this.#hasTakenOver ? [] : uplinks.filter(({ name }) => qdiscs.get(name)?.some(isOurTree));
    for (const uplink of inherited) await convergeTreeOn(uplink, qdiscs, true);
    const current = inherited.length > 0 ? (await readTrafficControl(onHost, [])).qdiscs : qdiscs;
    this.#hasTakenOver = true;

    // The classifier before a new tree, which would otherwise only hold the pods to the default class.
    const sources: Source[] = [];
    for (const { minor, pods } of floors)
      for (const pod of pods) sources.push(await findSource(onHost, pod, minor, links));
    this.#hostEnds = new Map(floors.flatMap(({ pods }) => pods).map((pod, at) => [pod, sources[at]?.link]));
    const indexes = uplinks.map(({ name }) => links.find(({ ifname }) => ifname === name)?.ifindex ?? 0);
    const { counted, missing, findings } = await this.#classifier.converge(sources, indexes);
    for (const { minor } of missing) wrong.add(minor);
    for (const uplink of uplinks) await convergeTreeOn(uplink, current, false);
    for (const { name } of uplinks.filter((uplink) => !obstacles.has(uplink.name))) {
      weaknesses.set(name, findings);
      await segmentOn(onHost, name, links).then(
        (wasMissing) => wasMissing && floors.forEach(({ minor, rates }) => void (rates.has(name) && wrong.add(minor))),
        (error) => weaknesses.set(name, [smallSegments(name, messageOf(error)), ...findings]),
      );
    }
    await this.#record(floors, wrong, obstacles);
    await this.#check(floors, counted, qdiscs, links);
  }

  /** A floor that was wrong has drifted, unless it is new or its pods or rates have changed. */
  async #record(
    floors: readonly Floor[],
    wrong: ReadonlySet<number>,
    obstacles: ReadonlyMap<string, string>,
  ): Promise<void> {
    const ceilings = this.#policy.uplinks.map(({ name, rate }) => `${name}=${obstacles.has(name) ? "none" : rate}`);
    for (const { minor, pods, rates } of floors) {
      const setUpAs = [minor, pods.some(borrows), ...rates, ...ceilings].join(" ");
      const hasDrifted = wrong.has(minor) && pods.every(({ floor }) => floor?.setUpAs === setUpAs);
      for (const pod of pods) {
        if (hasDrifted) this.#repaired.add(pod);
        pod.floor = { minor, setUpAs };
        if (this.attachments.get(pod.sandboxId) === pod) await this.attachments.save(pod);
      }
    }
    for (const pod of this.attachments.all()) if (!floors.some(({ pods }) => pods.includes(pod))) pod.floor = undefined;
  }

  async #check(floors: readonly Floor[], counted: Counted, qdiscs: Qdiscs, links: readonly Link[]): Promise<void> {
    const checks = new Map<number, CounterCheck>();
    for (const { minor, pods, rates } of floors) {
      const id = classId(minor);
      const leaves = [...rates.keys()].flatMap((nic) => qdiscs.get(nic) ?? []).filter(({ parent }) => parent === id);
      const classified = leaves.reduce((sum, { bytes = 0, drops = 0 }) => sum + bytes + drops * LARGEST_PACKET, 0);
      // Traffic that passes our filter on the host goes on to netfilter. What a bridge switches need not get there.
      const unproven = pods.find((pod) => !pod.heldOnHost.includes("egress") && !hostEndOf(pod, links)?.master);
      const carried = unproven && (await readLinkBytes(unproven).catch(() => undefined))?.egress;
      const counters = {
        at: performance.now(),
        carried,
        classified,
        sent: counted.sent.get(id) ?? 0,
        leaving: counted.leaving.get(id) ?? 0,
      };
      const isSameFloor = this.#floors.some(
        (last) => last.minor === minor && last.pods.some((pod) => pods.includes(pod)),
      );
      checks.set(minor, advanceCheck(isSameFloor ? this.#checks.get(minor) : undefined, counters));
    }
    this.#checks = checks;
  }
}

function borrows({ shares, egressGrants }: Attachment): boolean {
  const limit = sum(shares.filter(({ direction }) => direction === "egress").map(({ rate }) => rate));
  return limit > sum(egressGrants.map(({ rate }) => rate));
}

function hostEndOf({ link }: Attachment, links: readonly Link[]): Link | undefined {
  return links.find(({ ifindex, link_index }) => ifindex === link.peerIndex && link_index === link.index);
}

async function findSource(onHost: Iproute, pod: Attachment, minor: number, links: readonly Link[]): Promise<Source> {
  const link = hostEndOf(pod, links);
  if (link && !link.master) return { minor, link, addresses: [], gateways: [] };
  const { addresses } = pod;
  const gateways: number[] = [];
  for (const address of addresses) {
    // The node need not have a route to a pod whose traffic it only switches.
    const [route] = await onHost.query("ip", [["route", "get", address]]).catch(() => []);
    const name: unknown = JSON.parse(route || "[]")[0]?.dev;
    gateways.push(...links.filter(({ ifname }) => ifname === name).map(({ ifindex }) => ifindex));
  }
  return { minor, link, addresses, gateways };
}

/** htb asks its filters only about packets that have no class. A holder's are cut up in its pod, before its cap. */
async function segmentOn(onHost: Iproute, nic: string, links: readonly Link[]): Promise<boolean> {
  const [hook, ifbName] = [["dev", nic, "parent", OUR_HANDLE], segmenterName(nic)];
  const [listed = ""] = await onHost.query("tc", [["filter", "show", ...hook]]);
  const ifb = links.find(({ ifname }) => ifname === ifbName);
  return convergeSegmenter(onHost, { hook, filters: parseFilters(listed), ifbName, ifb });
}
