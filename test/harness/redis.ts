import type { Machine } from "./machine.ts";

export const REDIS_SERVER = "redis-server --protected-mode no --save ''";

export interface Reading {
  readonly perSecond: number;
  readonly p99Ms: number;
}

/**
 * `command` is redis-benchmark with the server's address and one test. That takes a count and no time, so the count
 * grows until a run lasts at least half of `seconds`, and the earlier runs are the warm-up.
 */
export async function measureRedis(machine: Machine, command: string, seconds: number): Promise<Reading> {
  for (let count = 100; ; ) {
    const output = await machine.sh(`${command} -n ${count} --csv`, { timeoutMs: 600_000 });
    const [, rate, ...latencies] = output.trim().split("\n").at(-1)?.replaceAll('"', "").split(",") ?? [];
    const reading = {
      perSecond: rate === "inf" ? Number.POSITIVE_INFINITY : Number(rate),
      p99Ms: Number(latencies[4]),
    };
    if (!(reading.perSecond > 0 && reading.p99Ms >= 0)) throw new Error(`redis-benchmark gave no result: ${output}`);
    if (count / reading.perSecond >= seconds / 2) return reading;
    count = Math.ceil(Math.min(count * 100, reading.perSecond * seconds));
  }
}
