/**
 * How much of a disk `io.cost` hands out. It neither paces nor charges the kernel's own I/O, above all a file system's
 * journal, for which every `fsync` waits. Beside a flood that I/O gets only what the pace leaves, so the pace makes way.
 */
import type { Capacity } from "./io-cost.ts";

/** The most of the stated capacity that is handed out, so that requests queue where weights apply. */
export const PACE = 0.9;
/** Of the stated capacity, for kubelet, the runtime and the node's other services. */
export const NODE_SHARE = 0.045;
/** The kernel drains the disk's queue at each change of the pace, so it moves in tenths and rises late. */
const HELD_MS = 30_000;

/** The room that is made for I/O that is not charged, in tenths of the stated capacity. */
export interface Room {
  readonly tenths: number;
  readonly until: number;
}

/** `uncharged` is a fraction of the stated capacity. A disk without a queue needs no more room, whatever was stated. */
export function advanceRoom(last: Room | undefined, uncharged: number, hasQueue: boolean, at: number): Room {
  const { tenths: held = 0, until = 0 } = last ?? {};
  const tenths = Math.min(Math.max(0, Math.round(10 * uncharged)), hasQueue ? 10 : held);
  return tenths < held && at < until ? { tenths: held, until } : { tenths, until: at + HELD_MS };
}

/** A fraction of the stated capacity. It always covers the floors, the node's share, and as much for everybody else. */
export function paceOf({ iops }: Capacity, owedIops: number, room: Room | undefined): number {
  const least = owedIops / iops + 2 * NODE_SHARE;
  return Math.min(PACE, Math.max(least, PACE - (room?.tenths ?? 0) / 10));
}
