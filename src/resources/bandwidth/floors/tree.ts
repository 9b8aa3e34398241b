/** The htb tree on a NIC. It sends a little below the wire's rate, so that the queue forms here and is ours to order. */

import { isDeepStrictEqual } from "node:util";
import type { Command, Iproute } from "../../../linux/iproute/iproute.ts";
import { runAlone } from "../../../linux/iproute/program.ts";
import { excess, max, sum } from "../../../support/arithmetic.ts";
import { NodeallocError } from "../../../support/errors.ts";
import type { Attachment } from "../attachments.ts";
import { addFairQueues, type FairQueue } from "../fair-queue.ts";
import { type Qdisc, readTrafficControl } from "../kernel-state.ts";
import { bytesIn } from "../rate.ts";
import { AS_ON_WIRE } from "../segmenter.ts";
import { OUR_HANDLE } from "../veth-end.ts";

/** A NIC that has floors while a claim has egress on it. Rates are in bits per second. */
export interface Uplink {
  readonly name: string;
  readonly speed: bigint;
  /** Its egress capacity. */
  readonly rate: bigint;
  /** `egressFloors: true` is written out, so a floor that cannot be had is a fault, and not merely a cap. */
  readonly isRequired: boolean;
}

/** The share of the speed that is never granted, or kubelet could be starved. */
export const UNCLAIMED_SHARE = 0.02;
/** A class ID is also its packets' priority, whose low four bits choose a NIC's hardware class under DCB. They stay 0. */
const CLASS_STEP = 0x10;
const ROOT_CLASS = 1;
const DEFAULT_CLASS = 2;
const BURST_MS = 2n;
const QUEUE_MS = 25n;
const UNITS = ["", "K", "M", "G", "T"];
const CLASS_LINE = /^class htb (\S+) .*?(?:prio (\d) )?rate (\d+)(\w?)bit.* ceil (\d+)(\w?)bit/gm;

export const classId = (minor: number): string => `${OUR_HANDLE}${minor.toString(16)}`;

export function isOurTree({ root, kind, handle }: Qdisc): boolean {
  return root === true && kind === "htb" && handle === OUR_HANDLE;
}

export interface FloorClass {
  readonly rate: bigint;
  /** Its cap is above its rate. It then borrows only what no other class wants. */
  readonly borrows?: boolean;
}

type HtbClass = Readonly<Record<"prio" | "rate" | "ceil", number>>;

/** As text, since tc prints classes as JSON only from 6.3 on. */
async function readClasses(name: string): Promise<Map<string, HtbClass>> {
  const command = ["class", "show", "dev", name];
  const { output, error } = await runAlone({ tool: "tc", flags: [], namespace: undefined }, command);
  if (error !== undefined) throw new NodeallocError("unavailable", `tc cannot list its classes: ${error}`);
  const bits = (figure = "", unit = ""): number => Number(figure) * 1000 ** UNITS.indexOf(unit);
  return new Map(
    [...output.matchAll(CLASS_LINE)].map(([, id = "", prio = 0, rate, rateUnit, ceil, ceilUnit]) => [
      id,
      { prio: Number(prio), rate: bits(rate, rateUnit), ceil: bits(ceil, ceilUnit) },
    ]),
  );
}

/** The kernel keeps a rate in whole bytes, and tc cuts it down to between four and six digits. */
function asShown(rate: bigint): number {
  const kept = rate - (rate % 8n);
  let unit = 1n;
  while (kept / unit >= 1_000_000n) unit *= 1000n;
  return Number(kept - (kept % unit));
}

/**
 * The kernel's default qdisc has no handle, cannot be tuned, and comes back when ours is deleted. But it comes back as
 * `net.core.default_qdisc` is then, which may have changed since the NIC came up. So the tree notes the kind that it
 * replaced, as a place in this list. The note is in `r2q`, which no class of ours uses, and lasts just as the tree does.
 */
const DEFAULT_KINDS = ["pfifo_fast", "fq_codel", "fq", "fq_pie", "cake", "sfq", "codel", "pie", "pfifo", "bfifo"];
const FIRST_NOTE = 100;
/** Of a default that we had to put back ourselves, since only the kernel can make a qdisc with no handle. */
const RESTORED_HANDLE = "6e60:";

const queuesOf = (qdiscs: readonly Qdisc[]): Qdisc[] =>
  qdiscs.filter(({ kind }) => !["mq", "clsact", "ingress"].includes(kind));

/** Why the NIC cannot have our tree, if another program has set its root qdisc. */
export function whyTaken(qdiscs: readonly Qdisc[] = []): string | undefined {
  const root = qdiscs.find((qdisc) => qdisc.root);
  const isFree = !root || isOurTree(root) || ["0:", RESTORED_HANDLE].includes(root.handle);
  return isFree ? undefined : `it has another program's ${root.kind} qdisc, which is left as it is`;
}

function rootCommands(name: string, qdiscs: readonly Qdisc[]): Command[] {
  const why = whyTaken(qdiscs);
  if (why) throw new NodeallocError("unsupported", why);
  const root = qdiscs.find((qdisc) => qdisc.root);
  const ours = qdiscs.find(isOurTree)?.options;
  if (Number(ours?.default) === DEFAULT_CLASS) return [];
  const note = ours?.r2q ?? FIRST_NOTE + DEFAULT_KINDS.indexOf(queuesOf(qdiscs)[0]?.kind ?? "");
  const htb = ["handle", OUR_HANDLE, "htb", "default", `${DEFAULT_CLASS}`, "r2q", `${note}`];
  // Unlike `replace`, `add` fails if another program has set a qdisc meanwhile.
  const add = ["qdisc", "add", "dev", name, "root", ...htb];
  return !root || root.handle === "0:" ? [add] : [["qdisc", "del", "dev", name, "root"], add];
}

/** Gives the NIC the qdiscs that it had before `tree`. */
export async function removeTree(onHost: Iproute, { dev, options }: Qdisc): Promise<void> {
  // With the handle, the deletion fails if another program has set a qdisc meanwhile.
  await onHost.remove("tc", [["qdisc", "del", "dev", dev, "root", "handle", OUR_HANDLE]]);
  const kind = DEFAULT_KINDS[(options?.r2q ?? 0) - FIRST_NOTE];
  if (!kind) return;
  const qdiscs = (await readTrafficControl(onHost, [])).qdiscs.get(dev) ?? [];
  const queues = queuesOf(qdiscs);
  if (queues.every((queue) => queue.kind === kind)) return;
  const isMultiqueue = qdiscs.some((qdisc) => qdisc.kind === "mq");
  await onHost.change("tc", [
    ["qdisc", "add", "dev", dev, "root", "handle", RESTORED_HANDLE, isMultiqueue ? "mq" : kind],
  ]);
  const parents = queues.flatMap(({ parent }) => (parent ? `${RESTORED_HANDLE}${parent.split(":")[1]}` : []));
  await onHost.change(
    "tc",
    parents.map((parent) => ["qdisc", "replace", "dev", dev, "parent", parent, kind]),
  );
}

/**
 * Makes the NIC hold a class for each of `floors`, by minor number, and a default class for all other traffic. Returns
 * the floors that were missing or wrong. Throws when another program has the root qdisc.
 *
 * `isTakeover` is for an earlier agent's tree. Its classes stay, since the classifier may still send to them, and ours
 * are all written, since not every kernel shows all of their settings.
 */
export async function convergeTree(
  onHost: Iproute,
  { name, speed, rate: ceil }: Uplink,
  floors: ReadonlyMap<number, FloorClass>,
  qdiscs: readonly Qdisc[],
  isTakeover = false,
): Promise<Set<number>> {
  const commands = rootCommands(name, qdiscs);
  const isIntact = commands.length === 0;
  const found = isIntact ? await readClasses(name) : new Map<string, HtbClass>();
  // A tunnel adds its headers after the cap. To carry them a floor must be able to borrow, so as much again as is
  // granted belongs to no class. The default class borrows it too.
  const unclaimed = excess(ceil, 2n * sum([...floors.values()].map(({ rate }) => rate)));
  const least = BigInt(Math.ceil(Number(speed) * UNCLAIMED_SHARE));
  const wanted = new Map<number, FloorClass>([
    [ROOT_CLASS, { rate: ceil }],
    [DEFAULT_CLASS, { rate: max(unclaimed, least) }],
    ...floors,
  ]);
  const ids = new Set([...wanted.keys()].map(classId));
  const stale = isTakeover ? [] : [...found.keys()].filter((id) => !ids.has(id));
  for (const id of stale) commands.push(["class", "del", "dev", name, "classid", id]);

  const burst = `${max(bytesIn(BURST_MS, ceil), 16_384n)}`;
  const shared = ["burst", burst, "cburst", burst, ...AS_ON_WIRE, "quantum", "60000"];
  const leaves = qdiscs.filter(({ kind }) => isIntact && (kind === "bfifo" || kind === "fq_codel"));
  const wrong = new Set<number>();
  const newLeaves: FairQueue[] = [];
  for (const [minor, { rate, borrows }] of wanted) {
    const id = classId(minor);
    const parent = minor === ROOT_CLASS ? OUR_HANDLE : classId(ROOT_CLASS);
    // A grant outlasts a fall in the NIC's capacity.
    const ownCeil = max(ceil, rate);
    const prio = borrows ? 1 : 0;
    const isRight = isDeepStrictEqual(found.get(id), { prio, rate: asShown(rate), ceil: asShown(ownCeil) });
    const hasLeaf = minor === ROOT_CLASS || leaves.some((leaf) => leaf.parent === id);
    if (!isRight || !hasLeaf) wrong.add(minor);
    const place = ["dev", name, "parent", parent, "classid", id];
    const rates = ["rate", `${rate}bit`, "ceil", `${ownCeil}bit`, "prio", `${prio}`];
    if (!isRight || isTakeover) commands.push(["class", "replace", ...place, "htb", ...rates, ...shared]);
    if (hasLeaf) continue;
    const limit = max(bytesIn(QUEUE_MS, minor === DEFAULT_CLASS ? ceil : rate), 262_144n);
    commands.push(["qdisc", "replace", "dev", name, "parent", id, "bfifo", "limit", `${limit}`]);
    newLeaves.push({ linkName: name, parent: id, rate });
  }
  await onHost.change("tc", commands);
  await addFairQueues(onHost, newLeaves);
  return wrong;
}

// Which pods share a class, and what its number and rates are.

export function grantsOn(uplinks: readonly Uplink[], pod: Attachment): Attachment["egressGrants"] {
  return pod.egressGrants.filter(({ nic }) => uplinks.some(({ name }) => name === nic));
}

/** One htb class on each of its NICs. The pods of a shared claim have one together. */
export interface Floor {
  readonly minor: number;
  readonly pods: Attachment[];
  /** In bits per second, by NIC. */
  readonly rates: Map<string, bigint>;
}

/** A pod keeps the class that its attachment names, if that is a valid one, so that a restart of the agent moves none. */
export function assignFloors(attachments: readonly Attachment[], uplinks: readonly Uplink[]): Floor[] {
  const floors: Floor[] = [];
  const byClaim = new Map<string, Floor>();
  const named = new Set(attachments.map(({ floor }) => floor?.minor));
  const isUsed = (minor: number): boolean => floors.some((floor) => floor.minor === minor);
  for (const pod of attachments.toSorted((a, b) => Number(!a.floor) - Number(!b.floor))) {
    const grants = grantsOn(uplinks, pod);
    if (grants.length === 0) continue;
    let floor = grants.map(({ claimUid }) => byClaim.get(claimUid)).find((each) => each);
    if (!floor) {
      const last = pod.floor?.minor;
      let minor = last && last % CLASS_STEP === 0 && !isUsed(last) ? last : undefined;
      for (let next = CLASS_STEP; !minor; next += CLASS_STEP) if (!named.has(next) && !isUsed(next)) minor = next;
      floor = { minor, pods: [], rates: new Map() };
      floors.push(floor);
    }
    floor.pods.push(pod);
    const uncounted = grants.filter(({ claimUid }) => !byClaim.has(claimUid));
    for (const { claimUid, nic, rate } of uncounted) {
      floor.rates.set(nic, (floor.rates.get(nic) ?? 0n) + rate);
      byClaim.set(claimUid, floor);
    }
  }
  return floors;
}
