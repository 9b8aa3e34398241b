/**
 * A floor holds only if the queue forms on the node. With too high a `speed` it forms beyond the NIC, and the kernel
 * here shows nothing wrong. What gives it away is a holder that has data waiting and gets less than its floor, though
 * nothing is queued here, and that retransmits while others keep the NIC busy.
 *
 * The verdict is on that floor alone. A pod can fake all of those signs, and must not spoil the claims of others.
 */
import { createReadStream } from "node:fs";
import { text } from "node:stream/consumers";
import { setTimeout } from "node:timers/promises";
import { Iproute } from "../../../linux/iproute/iproute.ts";
import type { Attachment } from "../attachments.ts";
import { readTrafficControl } from "../kernel-state.ts";
import { hostIfbName } from "../link-names.ts";
import { readProcNet, tcpCounter } from "../pod-network.ts";
import { WIRE_OVERHEAD } from "../segmenter.ts";
import { roughly, SendRates, SHORTEST_WINDOW_MS } from "../send-rates.ts";
import { classId, type Floor, type Uplink } from "./tree.ts";

export interface Loss {
  readonly nic: string;
  /** The most that the NIC has been seen to send, in bits per second. */
  readonly highest: bigint;
}

/** A few seconds of one floor on one NIC. Rates are in bits per second. */
export interface Window {
  /** When it ended, in milliseconds. */
  readonly at: number;
  readonly floor: number;
  readonly speed: number;
  /** What the floor's pods sent, what the NIC sent in all, and the most that it has sent of late. */
  readonly own: number;
  readonly total: number;
  readonly recentPeak: number;
  readonly retransmitted: number;
}

export interface Verdict {
  /** Over the windows in a row that showed every sign. */
  readonly streak: { readonly windows: number; readonly retransmitted: number };
  /** How often loss has been found. */
  readonly times: number;
  /** The last finding: until when it stands, and what the NIC then sent. */
  readonly loss?: { readonly until: number; readonly total: number };
}

export const NO_VERDICT: Verdict = { streak: { windows: 0, retransmitted: 0 }, times: 0 };

const SHORT_OF_FLOOR = 0.85;
const LEAST_WINDOWS = 2;
const LEAST_RETRANSMITTED = 5;
/** Longer than a resync, so that the status shows it. It doubles each time, so that floods do not make it flap. */
const FIRST_HOLD_MS = 35_000;
const LONGEST_HOLD_MS = 3_600_000;
const PEAK_HALF_LIFE_MS = 600_000;

/** The signs that cost nothing to read. On a NIC that is nearly idle, or the pod's alone, no neighbour is the cause. */
export function isSuspect({ floor, speed, own, total, recentPeak, retransmitted }: Window): boolean {
  const isBusy = total >= Math.max(floor / 3, recentPeak / 3, speed / 1000) && total - own >= own / 4;
  return retransmitted > 0 && own < SHORT_OF_FLOOR * floor && isBusy;
}

/** `isLosing`: the window showed every sign. */
export function advanceVerdict(last: Verdict, window: Window, isLosing: boolean): Verdict {
  const { at, floor, own, total, retransmitted } = window;
  // A path that now carries more, and the floor with it, need not wait.
  const hasWidened = last.loss && own >= SHORT_OF_FLOOR * floor && total > 1.25 * last.loss.total;
  const loss = last.loss && at < last.loss.until && !hasWidened ? last.loss : undefined;
  if (!isLosing) return { ...NO_VERDICT, times: last.times, loss };
  const streak = { windows: last.streak.windows + 1, retransmitted: last.streak.retransmitted + retransmitted };
  if (streak.windows < LEAST_WINDOWS || streak.retransmitted < LEAST_RETRANSMITTED) return { ...last, streak, loss };
  const times = last.times + (loss ? 0 : 1);
  return { streak, times, loss: { until: at + Math.min(FIRST_HOLD_MS * 2 ** (times - 1), LONGEST_HOLD_MS), total } };
}

const [ESTABLISHED, ZERO_WINDOW_TIMER] = ["01", "04"];
/** After this many timeouts in a row, the peer is more likely gone than far. */
const SILENT_PEER = 3;

/**
 * Whether at least half of the connections that are sending have more data than the network lets them send. `rows` are
 * those of /proc/net/tcp. A connection that waits for its peer to read, or to answer at all, does not count.
 */
export function isHeldBack(rows: readonly string[], mtu: number): boolean {
  const sending = rows.flatMap((row) => {
    const [, , , state, queues = "", timer = "", timeouts = "", ...rest] = row.trim().split(/\s+/);
    const [queued, congestionWindow] = [Number.parseInt(queues, 16), Number(rest[8])];
    const isAnswered = !timer.startsWith(ZERO_WINDOW_TIMER) && Number.parseInt(timeouts, 16) < SILENT_PEER;
    return state === ESTABLISHED && queued > 0 && isAnswered ? [queued > Math.max(congestionWindow, 10) * mtu] : [];
  });
  return sending.length > 0 && 2 * sending.filter(Boolean).length >= sending.length;
}

interface PodCounters {
  /** As a floor counts them. */
  readonly bits: number;
  readonly retransmitted: number;
}

function readCounters(pod: Attachment): PodCounters | undefined {
  const link = readProcNet("dev", pod)?.find((line) => line.trimStart().startsWith(`${pod.link.name}:`));
  const [bytes = 0, packets = 0] = link?.split(":")[1]?.trim().split(/\s+/).slice(8).map(Number) ?? [];
  const retransmitted = tcpCounter(readProcNet("snmp", pod), "RetransSegs");
  if (!link || retransmitted === undefined) return undefined;
  return { bits: 8 * (bytes + packets * WIRE_OVERHEAD), retransmitted };
}

/** Some thousands of them are sample enough. A kernel without IPv6 has only one of the files. */
async function readSockets({ pid }: Attachment): Promise<string[]> {
  const read = (file: string) => text(createReadStream(`/proc/${pid}/net/${file}`, { end: 2 ** 19 })).catch(() => "");
  return `${await read("tcp")}\n${await read("tcp6")}`.split("\n");
}

/** Whether the pods want more, and neither their caps nor their class keeps it from them. */
async function waitsForFarSide({ minor, pods }: Floor, nic: string): Promise<boolean> {
  const isWaiting = await Promise.all(pods.map(async (each) => isHeldBack(await readSockets(each), each.link.mtu)));
  const pod = pods.find((_, at) => isWaiting[at]);
  if (!pod) return false;
  const qdiscsIn = async (namespace?: string) =>
    (await Iproute.in(namespace, (iproute) => readTrafficControl(iproute, []))).qdiscs;
  const [onHost, inPod] = [await qdiscsIn(), await qdiscsIn(pod.namespace.path)];
  return [
    ...(inPod.get(pod.link.name) ?? []),
    ...pod.egressGrants.flatMap(({ claimUid }) => onHost.get(hostIfbName(claimUid, "egress")) ?? []),
    ...(onHost.get(nic) ?? []).filter(({ parent }) => parent === classId(minor)),
  ].every(({ backlog }) => !backlog);
}

/** Samples the counters every few seconds while there are floors, since a resync's average would hide a flood. */
export class FarSide {
  #rates = new SendRates();
  readonly #peaks = new Map<string, { readonly highest: number; readonly recent: number }>();
  readonly #counters = new WeakMap<Attachment, PodCounters & { readonly at: number }>();
  /** By NIC. Each of a floor's pods has them, so that they outlast any one. */
  readonly #verdicts = new WeakMap<Attachment, Map<string, Verdict>>();
  #floors: readonly Floor[] = [];
  #uplinks: readonly Uplink[] = [];
  #isSampling = false;

  watch(floors: readonly Floor[], uplinks: readonly Uplink[]): void {
    [this.#floors, this.#uplinks] = [floors, uplinks];
    if (!this.#isSampling) void this.#sampleWhileUsed();
  }

  lossOf(floor: Floor): Loss | undefined {
    const [nic] = [...this.#verdictsOn(floor)].find(([, { loss }]) => loss) ?? [];
    return nic === undefined ? undefined : { nic, highest: roughly(this.#peaks.get(nic)?.highest ?? 0) };
  }

  #verdictsOn({ pods }: Floor): Map<string, Verdict> {
    const verdicts = pods.map((pod) => this.#verdicts.get(pod)).find(Boolean) ?? new Map();
    for (const pod of pods) this.#verdicts.set(pod, verdicts);
    return verdicts;
  }

  async #sampleWhileUsed(): Promise<void> {
    this.#isSampling = true;
    this.#rates = new SendRates();
    while (this.#floors.length > 0 && this.#uplinks.length > 0) {
      // A pod may end at any moment, and the next window will do.
      await this.#sample().catch(() => {});
      await setTimeout(SHORTEST_WINDOW_MS + 10, undefined, { ref: false });
    }
    this.#isSampling = false;
  }

  /** What the floor's pods have sent a second, and retransmitted in all, since the last call. */
  #advanceCounters({ pods }: Floor, at: number): Pick<Window, "own" | "retransmitted"> {
    let [own, retransmitted] = [0, 0];
    for (const pod of pods) {
      const [last, now] = [this.#counters.get(pod), readCounters(pod)];
      if (now) this.#counters.set(pod, { ...now, at });
      if (!last || !now) continue;
      own += (1000 * (now.bits - last.bits)) / (at - last.at);
      retransmitted += now.retransmitted - last.retransmitted;
    }
    return { own, retransmitted };
  }

  async #sample(): Promise<void> {
    const [at, totals] = [performance.now(), this.#rates.read()];
    const floors = this.#floors.map((floor) => ({ floor, sent: this.#advanceCounters(floor, at) }));
    for (const { name, speed } of this.#uplinks) {
      const total = totals.get(name);
      if (total === undefined) continue;
      const { highest = 0, recent = 0 } = this.#peaks.get(name) ?? {};
      const recentPeak = Math.max(total, recent * 0.5 ** (SHORTEST_WINDOW_MS / PEAK_HALF_LIFE_MS));
      this.#peaks.set(name, { highest: Math.max(highest, total), recent: recentPeak });
      for (const { floor, sent } of floors.filter((each) => each.floor.rates.has(name))) {
        const window = { at, floor: Number(floor.rates.get(name)), speed: Number(speed), total, recentPeak, ...sent };
        const isLosing = isSuspect(window) && (await waitsForFarSide(floor, name));
        const verdicts = this.#verdictsOn(floor);
        verdicts.set(name, advanceVerdict(verdicts.get(name) ?? NO_VERDICT, window, isLosing));
      }
    }
  }
}
