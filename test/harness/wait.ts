import { setTimeout as sleep } from "node:timers/promises";

export interface WaitOptions {
  /** Default: two minutes, which covers kubelet's retry after a failed prepare. */
  readonly timeoutMs?: number;
  /** Default: 100 ms, and up to 500 ms as the wait goes on, which leaves the processor to what is awaited. */
  readonly intervalMs?: number;
}

type Falsy = false | 0 | "" | null | undefined;

/** Thrown by a probe that knows the condition can no longer come true. */
export class Hopeless extends Error {}

/** Polls until the probe returns something truthy. A probe that throws counts as "not yet", and the timeout quotes it. */
export async function waitFor<T>(
  what: string,
  probe: () => T | Falsy | Promise<T | Falsy>,
  { timeoutMs = 120_000, intervalMs }: WaitOptions = {},
): Promise<T> {
  const began = Date.now();
  for (;;) {
    let reason = "";
    try {
      const value = await probe();
      if (value) return value;
    } catch (error) {
      if (error instanceof Hopeless) throw new Error(`gave up waiting for ${what}: ${error.message}`);
      reason = `: ${error instanceof Error ? error.message : String(error)}`;
    }
    const waited = Date.now() - began;
    if (waited > timeoutMs) throw new Error(`waited ${timeoutMs / 1000} s in vain for ${what}${reason}`);
    await sleep(intervalMs ?? Math.min(100 + waited / 20, 500));
  }
}
