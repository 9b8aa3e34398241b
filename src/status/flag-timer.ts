import { type Flag, flagKey } from "./flags.ts";

export interface TimedFlags {
  /** The suspicions that have lasted for the grace period. */
  readonly raised: readonly Flag[];
  /** Those of `raised` that no earlier call, and no earlier agent, has raised. */
  readonly fresh: readonly Flag[];
  /** When the next suspicion will have lasted long enough. */
  readonly nextDue?: number;
}

/** Turns a suspicion into a flag once it has lasted. Times are milliseconds on any clock that never jumps. */
export class FlagTimer {
  #suspects = new Map<string, { since: number; raised: boolean }>();
  #inherited = { keys: new Set<string>(), until: 0 };

  constructor(private readonly graceMs: number) {}

  /** Takes over the flags of an earlier agent, so that a restart does not clear them for a grace period. */
  inherit(keys: Iterable<string>, now: number): void {
    this.#inherited = { keys: new Set(keys), until: now + this.graceMs };
  }

  update(suspicions: readonly Flag[], now: number): TimedFlags {
    const earlier = this.#suspects;
    this.#suspects = new Map();
    const raised: Flag[] = [];
    const fresh: Flag[] = [];
    let nextDue = Number.POSITIVE_INFINITY;
    for (const flag of suspicions) {
      const key = flagKey(flag.reason, flag.claim.uid);
      const suspect = earlier.get(key) ?? { since: now, raised: false };
      this.#suspects.set(key, suspect);
      if (now < this.#inherited.until && this.#inherited.keys.delete(key)) suspect.raised = true;
      if (!suspect.raised && now - suspect.since >= this.graceMs) {
        suspect.raised = true;
        fresh.push(flag);
      }
      if (suspect.raised) raised.push(flag);
      else nextDue = Math.min(nextDue, suspect.since + this.graceMs);
    }
    return { raised, fresh, ...(Number.isFinite(nextDue) && { nextDue }) };
  }
}
