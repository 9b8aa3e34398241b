/**
 * A pod's wait for a CPU where the kernel has no pressure files, from what the scheduler counts for each thread. It misses
 * threads that start and end between two readings.
 */
import { readText } from "../../linux/cgroup-files.ts";

/** Times are in seconds. */
export interface Thread {
  readonly id: string;
  readonly ran: number;
  readonly waited: number;
  readonly isRunnable: boolean;
}

/** A thread's count goes with it, so the pod's sum is kept. */
export interface Queued {
  readonly at: number;
  readonly total: number;
  readonly threads: ReadonlyMap<string, Thread>;
}

export function readThread(id: string): Thread {
  const [ran = 0, waited = 0] = readText(`/proc/${id}/schedstat`)?.split(" ").map(Number) ?? [];
  const isRunnable = /\) R [^)]*$/.test(readText(`/proc/${id}/task/${id}/stat`) ?? "");
  return { id, ran: ran / 1e9, waited: waited / 1e9, isRunnable };
}

export function advanceQueued(last: Queued | undefined, read: readonly Thread[], at: number): Queued {
  const threads = new Map<string, Thread>();
  let total = last?.total ?? 0;
  for (const thread of read) {
    const before = last?.threads.get(thread.id);
    // The scheduler counts a wait when it ends, so a thread that gets no turn at all would seem not to wait.
    const hadNoTurn = last && before?.isRunnable && thread.isRunnable && before.ran === thread.ran;
    const waited = hadNoTurn ? before.waited + at - last.at : Math.max(thread.waited, before?.waited ?? 0);
    threads.set(thread.id, { ...thread, waited });
    total += waited - (before?.waited ?? 0);
  }
  return { at, total, threads };
}
