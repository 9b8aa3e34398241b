import { ApiError } from "./api-error.ts";
import type { Timing } from "./timing.ts";

const MAX_RETRY_AFTER_MS = 60_000;

/** Doubling delays, each drawn from the upper half of its range so that nodes fall out of step. */
export class Backoff {
  private failures = 0;

  constructor(private readonly timing: Pick<Timing, "minBackoffMs" | "maxBackoffMs">) {}

  /** The wait after one more failure, on top of any that the server asked for. */
  next(error?: unknown): number {
    const ceiling = Math.min(this.timing.minBackoffMs * 2 ** this.failures++, this.timing.maxBackoffMs);
    const asked = error instanceof ApiError ? Math.min(error.retryAfterMs, MAX_RETRY_AFTER_MS) : 0;
    return asked + (ceiling * (1 + Math.random())) / 2;
  }

  reset(): void {
    this.failures = 0;
  }
}
