// Reads one end of a pod's link, makes it hold the pod's caps, and checks by the counters that traffic passes them.
import { Iproute } from "../../linux/iproute/iproute.ts";
import { messageOf, NodeallocError } from "../../support/errors.ts";
import type { Attachment, Attachments, BypassCheck } from "./attachments.ts";
import type { Cap } from "./caps.ts";
import { HOOKS, type Link, readHostLinks, readPodLinks, readTrafficControl } from "./kernel-state.ts";
import { isAlive, type LinkBytes, readLinkBytes } from "./pod-network.ts";
import type { Direction } from "./rate.ts";
import {
  bucketLinkOf,
  carryOut,
  filtersOn,
  hookOf,
  hookQdisc,
  isEmpty,
  obstacleAt,
  ourRedirect,
  planVethEnd,
  rootQdisc,
  type VethEnd,
} from "./veth-end.ts";

/** A veth end, and the pod's link's counters from just before and just after it was read. */
export interface TcDump {
  readonly veth: VethEnd;
  readonly before: LinkBytes;
  readonly after: LinkBytes;
}

/** A pod that was last looked at this long ago is about to be asked for by the periodic read-back. */
const DUE_AFTER_MS = 10_000;
const BATCH_VALID_MS = 2000;

const byName = (links: readonly Link[]) => new Map(links.map((link) => [link.ifname, link]));

/** With `links` from an earlier tc dump, it needs no `ip`. */
export async function dumpPod(attachment: Attachment, inPod: Iproute, links?: readonly Link[]): Promise<TcDump> {
  attachment.podLinks = links ?? (await readPodLinks(inPod));
  const link = attachment.podLinks.find((each) => each.ifindex === attachment.link.index);
  if (!link) throw new NodeallocError("unavailable", `the pod's link ${JSON.stringify(attachment.link.name)} is gone`);
  attachment.link.name = link.ifname;
  const before = await readLinkBytes(attachment);
  const state = await readTrafficControl(inPod, [link.ifname]);
  const veth: VethEnd = { side: "pod", iproute: inPod, link, links: byName(attachment.podLinks), ...state };
  return { veth, before, after: await readLinkBytes(attachment) };
}

type HostDumps = ReadonlyMap<Attachment, TcDump | Error>;

/** Two batches, however many pods. A pod whose link's other end is not on the host is left out. */
async function dumpHost(onHost: Iproute, attachments: readonly Attachment[]): Promise<HostDumps> {
  const all = await readHostLinks(onHost);
  const [links, byIndex] = [byName(all), new Map(all.map((link) => [link.ifindex, link]))];
  const bytesOf = (attachment: Attachment) => readLinkBytes(attachment).catch((error: Error) => error);
  const ends = [];
  for (const attachment of attachments) {
    const link = byIndex.get(attachment.link.peerIndex ?? 0);
    if (link?.link_index === attachment.link.index) ends.push({ attachment, link, before: await bytesOf(attachment) });
  }
  const names = ends.map(({ link }) => link.ifname);
  const state = await readTrafficControl(onHost, names);
  const dumps = new Map<Attachment, TcDump | Error>();
  for (const { attachment, link, before } of ends) {
    const after = await bytesOf(attachment);
    const veth: VethEnd = { side: "host", iproute: onHost, link, links, ...state };
    if (before instanceof Error) dumps.set(attachment, before);
    else dumps.set(attachment, after instanceof Error ? after : { veth, before, after });
  }
  return dumps;
}

/** Lets pods share the host's programs, and those of one periodic read-back share one look at the host. */
export class HostDumper {
  readonly #onHost = new Iproute();
  readonly #lookedAt = new WeakMap<Attachment, number>();
  #batch: { readonly unread: Set<Attachment>; readonly dumps: Promise<HostDumps> } | undefined;

  constructor(private readonly attachments: Attachments) {}

  /** As the kernel has it now. `undefined` when the pod's link has no end on the host. */
  async fresh(attachment: Attachment): Promise<TcDump | undefined> {
    this.#batch?.unread.delete(attachment);
    return attachment.link.peerIndex === undefined
      ? undefined
      : this.#take(attachment, dumpHost(this.#onHost, [attachment]));
  }

  /** As `fresh`, but it may be two seconds old. No pod is given the same one twice. */
  async recent(attachment: Attachment): Promise<TcDump | undefined> {
    if (!this.#isDue(attachment)) return this.fresh(attachment);
    if (!this.#batch?.unread.has(attachment)) this.#startBatch();
    if (!this.#batch?.unread.delete(attachment)) return this.fresh(attachment);
    return this.#take(attachment, this.#batch.dumps);
  }

  #isDue(attachment: Attachment): boolean {
    const age = performance.now() - (this.#lookedAt.get(attachment) ?? Number.NEGATIVE_INFINITY);
    return attachment.link.peerIndex !== undefined && age >= DUE_AFTER_MS;
  }

  #startBatch(): void {
    const due = this.attachments.all().filter((each) => this.#isDue(each) && isAlive(each.namespace));
    const batch = { unread: new Set(due), dumps: dumpHost(this.#onHost, due) };
    const end = () => {
      if (this.#batch === batch) this.#batch = undefined;
    };
    this.#batch = batch;
    batch.dumps.then(() => setTimeout(end, BATCH_VALID_MS).unref(), end);
  }

  async #take(attachment: Attachment, dumps: Promise<HostDumps>): Promise<TcDump | undefined> {
    this.#lookedAt.set(attachment, performance.now());
    const dump = (await dumps).get(attachment);
    if (dump instanceof Error) throw dump;
    return dump;
  }
}

/** Why one side does not hold a cap. */
export interface Problem {
  readonly reason: "ShapingBlocked" | "ShapingBypassed" | "ShapingFailed";
  readonly message: string;
}

export interface SideOutcome {
  readonly changed: boolean;
  /** A capped direction that is not listed holds. */
  readonly problems: Partial<Record<Direction, Problem>>;
}

const ETHERNET_HEADER = 14;

export function noneHold(caps: readonly Cap[], reason: Problem["reason"], cause: unknown): SideOutcome {
  const problem = { reason, message: messageOf(cause) };
  return { changed: false, problems: Object.fromEntries(caps.map((cap) => [cap.direction, problem])) };
}

function readingOf({ veth, before, after }: TcDump, cap: Cap): Reading {
  const hook = hookOf(veth.side, cap.direction);
  const counter = hook ? ourRedirect(veth, veth.link.ifname, hook)?.stats : rootQdisc(veth, bucketLinkOf(veth, cap));
  const { bytes = 0, packets = 0 } = counter ?? {};
  return {
    linkBefore: before[cap.direction],
    // Some kernels count a received frame without its header.
    shaped: bytes + packets * ETHERNET_HEADER,
    linkAfter: after[cap.direction],
  };
}

/** A clsact qdisc is ours if we are about to make it, or if it carries our filters and nobody cached otherwise. */
function ownsClsact(attachment: Attachment, veth: VethEnd, isNew: boolean): boolean {
  const name = veth.link.ifname;
  if (!hookQdisc(veth, name)) return true;
  return isNew
    ? HOOKS.some((hook) => filtersOn(veth, name, hook).ours.length > 0)
    : attachment.sides[veth.side].ownsClsact;
}

/** Whether `convergeSide` would change nothing. */
export function isInOrder(attachment: Attachment, { veth }: TcDump, caps: readonly Cap[]): boolean {
  return isEmpty(planVethEnd(veth, caps, attachment.sides[veth.side].ownsClsact));
}

/** Makes one side hold `caps` and nothing else of ours, and checks its counters. Updates `attachment`. */
export async function convergeSide(
  attachment: Attachment,
  dump: TcDump,
  caps: readonly Cap[],
  isNew: boolean,
): Promise<SideOutcome> {
  const { veth } = dump;
  const cached = attachment.sides[veth.side];
  const owned = ownsClsact(attachment, veth, isNew);
  const plan = planVethEnd(veth, caps, owned);
  const hooked =
    plan.segmenter !== undefined ||
    caps.some((cap) => hookOf(veth.side, cap.direction) && !obstacleAt(veth, cap.direction));
  // Where we made none, a qdisc that turns up later is someone else's.
  cached.ownsClsact = owned && (hooked || hookQdisc(veth, veth.link.ifname) !== undefined);
  const changed = await carryOut(veth.iproute, plan);
  const bytes = plan.rebuilt.size > 0 ? await readLinkBytes(attachment) : dump.after;

  const problems: SideOutcome["problems"] = {};
  for (const cap of caps) {
    const { direction } = cap;
    const obstacle = obstacleAt(veth, direction);
    if (obstacle !== undefined) {
      delete cached.meters[direction];
      problems[direction] = { reason: "ShapingBlocked", message: obstacle };
      continue;
    }
    const check = plan.rebuilt.has(direction)
      ? startBypassCheck(bytes[direction], cached.meters[direction])
      : advanceBypassCheck(cached.meters[direction], readingOf(dump, cap), Number(cap.queue));
    cached.meters[direction] = check;
    if (check.state === "agrees") continue;
    const message = `traffic bypasses the cap on ${JSON.stringify(veth.link.ifname)}, as it does with an eBPF datapath`;
    problems[direction] = { reason: "ShapingBypassed", message };
  }
  return { changed, problems };
}

// The rest tells whether a pod's traffic really passes our shaping. A tcx program runs before any filter, may take
// packets away from it, and is not listed by tc; only the counters give it away.

/** The link is read before and after our counter, so that the time between the reads never looks like a leak. */
export interface Reading {
  readonly linkBefore: number;
  readonly shaped: number;
  readonly linkAfter: number;
}

/** Room for packets that are between the two counters, beyond those in our queue. */
const IN_FLIGHT_BYTES = 256 * 1024;

/** A link may count the headers of each frame where a filter sees one merged packet. */
const OFFLOAD_ALLOWANCE = 1.06;

/** For shaping that has just been set up, and whose counter therefore starts at zero. */
export function startBypassCheck(link: number, previous: BypassCheck | undefined): BypassCheck {
  return { state: previous?.state ?? "agrees", link, shaped: 0 };
}

function nextState(last: BypassCheck, reading: Reading, queueBytes: number): BypassCheck["state"] {
  const carried = reading.linkBefore - last.link;
  const shaped = reading.shaped - last.shaped;
  const slack = queueBytes + IN_FLIGHT_BYTES;
  if (carried - shaped * OFFLOAD_ALLOWANCE > slack) return "leaking";
  // A program may divert only some flows, so a quiet spell or a trickle does not clear it.
  if (last.state === "leaking") return shaped > slack && carried <= shaped * OFFLOAD_ALLOWANCE ? "agrees" : "leaking";
  // Once we have seen traffic, a few packets prove nothing: a queue or a busy CPU may hold them between the counters.
  if (reading.shaped > 0) return "agrees";
  return carried > 0 ? "blind" : last.state;
}

export function advanceBypassCheck(last: BypassCheck | undefined, reading: Reading, queueBytes: number): BypassCheck {
  const comparable = last !== undefined && reading.shaped >= last.shaped;
  const state = comparable ? nextState(last, reading, queueBytes) : (last?.state ?? "agrees");
  // While our counter stands still, what the link carries adds up, so a trickle that bypasses us shows in the end.
  const addsUp = reading.shaped === last?.shaped && state !== "leaking";
  return { state, link: addsUp ? last.link : reading.linkAfter, shaped: reading.shaped };
}
