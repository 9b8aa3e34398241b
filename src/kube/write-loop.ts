import { Backoff } from "./backoff.ts";
import type { Timing } from "./timing.ts";

export interface WriteLoopOptions {
  readonly timing: Timing;
  /** How long triggers gather before a pass. Default 0. */
  readonly gatherMs?: number;
  /** One pass. When it throws, another follows after a back-off that triggers do not shorten. */
  run(signal: AbortSignal): Promise<void>;
  onError?(error: unknown): void;
}

/** Runs a pass at the start and after triggers, one at a time. With nothing to do it has no timer. */
export class WriteLoop {
  private readonly backoff: Backoff;
  private running: AbortController | undefined;
  private pass: Promise<void> | undefined;
  private timer: NodeJS.Timeout | undefined;
  private later: NodeJS.Timeout | undefined;
  private dirty = false;
  private notBefore = 0;

  constructor(private readonly options: WriteLoopOptions) {
    this.backoff = new Backoff(options.timing);
  }

  start(): void {
    this.running ??= new AbortController();
    this.trigger();
  }

  stop(): void {
    this.running?.abort();
    clearTimeout(this.timer);
    clearTimeout(this.later);
    this.running = undefined;
    this.timer = undefined;
  }

  trigger(): void {
    this.dirty = true;
    this.schedule();
  }

  /** Replaces any earlier `triggerIn`. */
  triggerIn(milliseconds: number): void {
    clearTimeout(this.later);
    if (this.running) this.later = setTimeout(() => this.trigger(), milliseconds);
  }

  /** Keeps the next pass at least this far away. */
  holdFor(milliseconds: number): void {
    this.notBefore = Math.max(this.notBefore, performance.now() + milliseconds);
  }

  /** Runs a pending pass now, whatever holds it back. Never throws. */
  async flush(): Promise<void> {
    await this.pass;
    await (this.pass ?? (this.dirty ? this.begin() : undefined));
  }

  private schedule(): void {
    if (!this.running || !this.dirty || this.pass || this.timer) return;
    const wait = Math.max(this.options.gatherMs ?? 0, this.notBefore - performance.now());
    this.timer = setTimeout(() => void this.begin(), wait);
  }

  private async begin(): Promise<void> {
    clearTimeout(this.timer);
    this.timer = undefined;
    const signal = this.running?.signal;
    if (!signal) return;
    this.dirty = false;
    // Deferred, so that a trigger from inside the pass already sees it running.
    this.pass = Promise.resolve().then(() => this.attempt(signal));
    await this.pass;
    this.pass = undefined;
    this.schedule();
  }

  private async attempt(signal: AbortSignal): Promise<void> {
    try {
      await this.options.run(signal);
      this.backoff.reset();
    } catch (error) {
      if (signal.aborted) return;
      this.dirty = true;
      this.holdFor(this.backoff.next(error));
      this.options.onError?.(error);
    }
  }
}
