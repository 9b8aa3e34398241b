/** Runs one piece of work that must not throw, never twice at once, and merges the requests that come meanwhile. */
export class CoalescedTask {
  #last: Promise<void> = Promise.resolve();
  #queued: Promise<void> | undefined;
  #timer: NodeJS.Timeout | undefined;
  #dueAt = Number.POSITIVE_INFINITY;
  #stopped = false;

  constructor(private readonly work: () => Promise<void> | void) {}

  /** Resolves after a run that began after this call. */
  runNow(): Promise<void> {
    this.#queued ??= this.#last.then(() => {
      this.#queued = undefined;
      this.cancelTimer();
      return this.#stopped ? undefined : this.work();
    });
    this.#last = this.#queued;
    return this.#queued;
  }

  /** Makes sure of a run within `delayMs`. Any run that begins earlier fulfils it. */
  runWithin(delayMs: number): void {
    const dueAt = performance.now() + delayMs;
    if (this.#stopped || dueAt >= this.#dueAt) return;
    this.cancelTimer();
    this.#dueAt = dueAt;
    this.#timer = setTimeout(() => void this.runNow(), delayMs).unref();
  }

  /** Resolves once no run is under way. None begins after. */
  stop(): Promise<void> {
    this.#stopped = true;
    this.cancelTimer();
    return this.#last;
  }

  /** Withdraws what `runWithin` asked for. */
  cancelTimer(): void {
    clearTimeout(this.#timer);
    this.#dueAt = Number.POSITIVE_INFINITY;
  }
}
