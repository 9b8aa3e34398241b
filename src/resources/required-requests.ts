import { type ClaimInfo, type Holder, holdersOf } from "../model/claim-info.ts";
import type { ClaimedPod } from "../model/enforcer.ts";
import { invalid } from "../support/errors.ts";

/** `requireRequests`: a pod's own requests must cover all its claims, so that quotas and the scheduler count them. */
export class RequiredRequests {
  constructor(
    private readonly isOn: boolean,
    private readonly whyUncovered: (holder: Holder) => string | undefined,
  ) {}

  /** At admission. `others` are the resource's other claims, which the same pods may hold. */
  check(claim: ClaimInfo, others: readonly ClaimInfo[]): void {
    const ofItsPods = others.filter(({ pods }) => pods.some(({ uid }) => claim.pods.some((pod) => pod.uid === uid)));
    for (const holder of this.isOn ? holdersOf([...ofItsPods, claim]).values() : []) {
      const why = holder.claims.includes(claim) && this.whyUncovered(holder);
      if (why) throw invalid(why);
    }
  }

  /** For a pod that has joined a claim since. One that has run is never refused, whatever the setting was then. */
  whyRefused(pod: ClaimedPod): string | undefined {
    return pod.isNew ? this.whyUnmet(pod) : undefined;
  }

  whyUnmet({ sandbox, claims }: ClaimedPod): string | undefined {
    const holder = this.isOn && holdersOf(claims).get(sandbox.pod.uid);
    return holder ? this.whyUncovered(holder) : undefined;
  }
}
