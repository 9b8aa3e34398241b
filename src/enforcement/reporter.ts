import type { ClaimInfo } from "../model/claim-info.ts";
import type { ObjectRef } from "../model/cluster.ts";
import type { Event, RecordEvent } from "../model/event.ts";
import type { Reason } from "../model/reasons.ts";
import type { Logger } from "../support/logger.ts";
import { qualifiedName } from "../support/names.ts";

/** Tells a pod's owner, the log and the metrics of each refusal, lapse and repair. */
export class Reporter {
  readonly counts = { driftRepairs: 0, refusals: 0, lapses: 0 };

  constructor(
    private readonly recordEvent: RecordEvent,
    private readonly log: Logger,
  ) {}

  refused(pod: ObjectRef, step: "Start" | "Update", why: string): void {
    this.counts.refusals++;
    this.#warn(pod, step === "Start" ? "StartRefused" : "UpdateRefused", why);
  }

  notEnforced(pod: ObjectRef, why: string, claim?: ClaimInfo): void {
    this.counts.lapses++;
    this.#warn(pod, "NotEnforced", why, claim);
  }

  enforcedLate(pod: ObjectRef, claim: ClaimInfo, state: string): void {
    this.counts.lapses++;
    this.#warn(pod, "EnforcedLate", `the pod ran without these limits until now: ${state}`, claim);
  }

  driftRepaired(pod: ObjectRef, claim: ClaimInfo | undefined, state: string): void {
    this.counts.driftRepairs++;
    this.#warn(pod, "DriftRepaired", `something changed the limits, and they have been restored: ${state}`, claim);
  }

  /** For an Event that a resource has worded. */
  announce(event: Event): void {
    if (event.reason === "EnforcedLate") this.counts.lapses++;
    this.recordEvent(event);
  }

  #warn(pod: ObjectRef, reason: Reason, text: string, claim?: ClaimInfo): void {
    const message = claim ? `claim ${qualifiedName(claim)}: ${text}` : text;
    this.log.warn(
      { pod: qualifiedName(pod), claim: claim && qualifiedName(claim), claimUid: claim?.uid, reason },
      text,
    );
    this.recordEvent({ type: "Warning", reason, message, pod });
  }
}
