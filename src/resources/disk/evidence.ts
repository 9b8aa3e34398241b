/**
 * What the counters say against a floor that is in the kernel. It does nothing for I/O that goes to another disk. And it
 * holds only while requests queue in `io.cost`: on a disk that is slower than stated they queue in the disk, in the order
 * of their arrival.
 */
import { type Capacity, costOf } from "./io-cost.ts";
import { advanceRoom, PACE, type Room } from "./pace.ts";

/** How many windows in a row must show a sign. A container that starts reads its image for a while. */
const LEAST_WINDOWS = 3;

/** A few seconds of a holder, in operations a second. */
export interface HolderWindow {
  readonly granted: number;
  /** On the disks that it has grants on, and by name on the others. */
  readonly own: number;
  readonly others: ReadonlyMap<string, number>;
}

export interface Destination {
  readonly streak: number;
  /** Its I/O has been seen on its own disks. */
  readonly isConfirmed?: boolean;
  /** The other disk. It stands until the holder uses its own. */
  readonly elsewhere?: string;
}

export function advanceDestination(last: Destination, { granted, own, others }: HolderWindow): Destination {
  const [name, rate = 0] = [...others].sort(([, a], [, b]) => b - a)[0] ?? [];
  const noticeable = Math.max(2, granted / 50);
  // Half of a mirror or a stripe counts, and a log beside a busy volume does not.
  if (rate >= noticeable && rate >= own / 2) {
    const streak = last.streak + 1;
    return streak < LEAST_WINDOWS ? { ...last, streak } : { streak, elsewhere: name };
  }
  return own >= noticeable ? { streak: 0, isConfirmed: true } : { ...last, streak: 0 };
}

/** What a disk has completed in a few seconds. `at` is their end, in milliseconds. */
export interface DiskWindow {
  readonly at: number;
  readonly seconds: number;
  readonly operations: number;
  readonly bytes: number;
  readonly waitedMs: number;
  /** How much of the stated capacity `io.cost` has charged, in seconds. Absent unless it was on throughout. */
  readonly charged?: number;
}

export interface Delivery {
  readonly streak: number;
  /** The shortest time that an operation has taken, on average over a window. */
  readonly quickestMs?: number;
  /** The fraction of its stated capacity that it delivered with a full queue, and until when that stands. */
  readonly shortfall?: { readonly delivered: number; readonly until: number };
  readonly room?: Room;
}

/** A long queue alone is no sign, since a fast disk needs one to reach its capacity. Its latency must have grown too. */
const LONG_QUEUE = 8;
const SLOWER = { times: 4, leastMs: 1, mostMs: 20 };
const SHORT_OF_PACE = 0.8;
/** An idle disk shows nothing, and is no faster for that. */
const SHORTFALL_MS = 600_000;

export function advanceDelivery(last: Delivery, window: DiskWindow, capacity: Capacity): Delivery {
  const { at, seconds, operations, waitedMs, charged } = window;
  const cost = costOf(window, capacity);
  const ofPace = cost / seconds / PACE;
  const roomWith = (hasQueue: boolean): Room =>
    advanceRoom(last.room, (cost - (charged ?? cost)) / seconds, hasQueue, at);
  const shortfall = last.shortfall && at < last.shortfall.until && ofPace < 0.95 ? last.shortfall : undefined;
  if (operations === 0) return { ...last, streak: 0, shortfall, room: roomWith(false) };
  const latencyMs = waitedMs / operations;
  const quickestMs = Math.min(latencyMs, last.quickestMs ?? latencyMs);
  const slowMs = Math.min(Math.max(SLOWER.times * quickestMs, SLOWER.leastMs), SLOWER.mostMs);
  const isFull = waitedMs / 1000 / seconds >= LONG_QUEUE && latencyMs >= slowMs && ofPace < SHORT_OF_PACE;
  const streak = isFull ? last.streak + 1 : 0;
  const found = streak < LEAST_WINDOWS ? shortfall : { delivered: PACE * ofPace, until: at + SHORTFALL_MS };
  return { streak, quickestMs, shortfall: found, room: roomWith(latencyMs >= slowMs) };
}
