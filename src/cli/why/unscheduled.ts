import type { WireClaim } from "../../kube/wire.ts";
import { listSome } from "../../support/short-list.ts";
import type { Choice } from "./candidates.ts";
import { unmetConstraint } from "./constraints.ts";
import type { Cause, Evidence } from "./evidence.ts";
import { shortageOf } from "./supply.ts";

/** For a pod that has no node yet. */
export function whyUnscheduled(evidence: Evidence): Cause {
  const { pod, claims } = evidence;
  const gates = (pod.spec?.schedulingGates ?? []).map(({ name }) => name);
  if (gates.length > 0) {
    const hint = "The controller that set them must remove them.";
    return { reason: "NotClaims", because: `it has the scheduling gates ${listSome(gates)}`, hint };
  }
  const shortage = (): Cause | undefined =>
    claims.flatMap(({ object }) =>
      object && !object.status?.allocation
        ? (shortageOfClaim(object, evidence) ?? unmetConstraint(object, evidence) ?? [])
        : [],
    )[0];
  return missingClaim(evidence) ?? shortage() ?? schedulersWord(evidence);
}

export function missingClaim({ pod, claims, events }: Evidence): Cause | undefined {
  const missing = claims.find(({ object }) => !object);
  if (!missing) return undefined;
  if (missing.claimName) {
    return { reason: "ClaimMissing", because: `its claim ${missing.claimName} does not exist` };
  }
  const template = pod.spec?.resourceClaims?.find(({ name }) => name === missing.alias)?.resourceClaimTemplateName;
  const refusal = events.find(({ reason }) => reason === "FailedResourceClaimCreation");
  return {
    reason: "ClaimMissing",
    because: `no claim has been made from the template ${template}${refusal ? ` (${refusal.message})` : ""}`,
    hint: "If the template exists, check that no quota or policy refuses the claim, and that kube-controller-manager runs.",
  };
}

/** A request with alternatives is short only when each of them is. */
function shortageOfClaim({ metadata, spec }: WireClaim, evidence: Evidence): Cause | undefined {
  for (const request of spec.devices?.requests ?? []) {
    const choices: Choice[] = request.exactly ? [request.exactly] : (request.firstAvailable ?? []);
    const causes = choices.map((choice) => shortageOf(metadata.name, choice, evidence));
    if (causes.length > 0 && causes.every(Boolean)) return causes[0];
  }
  return undefined;
}

function schedulersWord({ pod }: Evidence): Cause {
  const said = pod.status?.conditions?.find(({ type }) => type === "PodScheduled")?.message;
  if (!said) {
    const hint = `If this lasts, check that ${pod.spec?.schedulerName ?? "the scheduler"} runs.`;
    return { reason: "AwaitingScheduler", because: "the scheduler has not dealt with it yet", hint };
  }
  // What follows is about preemption, and mentions claims whatever the cause.
  const complaint = said.split(/\.? (?:no new claims to deallocate|still not schedulable|preemption:)/)[0] ?? said;
  const because = `the scheduler says: ${complaint}`;
  if (!/claim|device/i.test(complaint)) {
    return { reason: "NotClaims", because, hint: "Its claims are not the cause; see `kubectl describe pod`." };
  }
  return { reason: "Unallocatable", because, hint: "Which claim is at fault is not known." };
}
