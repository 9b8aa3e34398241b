import { ApiError } from "./api-error.ts";

/** The bounds of all API traffic, in milliseconds. Tests shorten them. */
export const DEFAULT_TIMING = {
  /** For TCP, TLS and the server's HTTP/2 settings together. */
  connectMs: 10_000,
  /** For a whole request, retries included, or for a watch's response headers. */
  requestMs: 30_000,
  /** Between pings. A connection that leaves one unanswered until the next is due is dead. */
  pingMs: 15_000,
  /** A watch that says nothing for this long is listed again. Above the server's one bookmark a minute. */
  silenceMs: 90_000,
  minBackoffMs: 250,
  maxBackoffMs: 20_000,
  /** Between looks at something that cannot be watched, such as a feature gate that is off. */
  recheckMs: 300_000,
};

export type Timing = Readonly<typeof DEFAULT_TIMING>;

const MAX_RETRY_AFTER_MS = 60_000;

type Limits = Pick<Timing, "minBackoffMs" | "maxBackoffMs">;

/**
 * Doubling delays, on top of any that the server asked for. Each is drawn from the upper half of its range, so that
 * nodes fall out of step.
 */
export function retryDelay(timing: Limits): (failures: number, error?: unknown) => number {
  return (failures, error) => {
    const ceiling = Math.min(timing.minBackoffMs * 2 ** (failures - 1), timing.maxBackoffMs);
    const asked = error instanceof ApiError ? Math.min(error.retryAfterMs, MAX_RETRY_AFTER_MS) : 0;
    return asked + (ceiling * (1 + Math.random())) / 2;
  };
}

/** Counts the failures of a loop that retries by itself. */
export class Backoff {
  private failures = 0;

  constructor(private readonly timing: Limits) {}

  next(error?: unknown): number {
    return retryDelay(this.timing)(++this.failures, error);
  }

  reset(): void {
    this.failures = 0;
  }
}
