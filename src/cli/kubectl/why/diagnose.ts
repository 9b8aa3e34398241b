import { DRIVER } from "../../../names.ts";
import { listSome } from "../../../short-list.ts";
import { sentence } from "../../output.ts";
import { agentDown, nriOff } from "./agent-trouble.ts";
import type { Cause, Diagnosis, Evidence } from "./evidence.ts";
import { claimProblem, driversOf, entriesOf, nodeDown, whyNotGone, whyNotStarted } from "./on-node.ts";
import { NOT_CLAIMS, whyUnscheduled } from "./unscheduled.ts";

// Kubelet needs a moment after the grace period to kill the containers and report it.
const TEARDOWN_MS = 5000;

type Verdict = (state: string, cause: Cause) => Diagnosis;
type AllClear = (reason: string, state: string) => Diagnosis;

/** Pure, and the same for every driver but where only nodealloc's agent can know. */
export function diagnose(evidence: Evidence): Diagnosis {
  const { metadata, spec, status } = evidence.pod;
  const subject = `Pod ${metadata.namespace}/${metadata.name}`;
  const clear: AllClear = (reason, state) => ({ reason, problem: false, summary: `${subject} ${state}.` });
  const held: Verdict = (state, { reason, because, fix }) => ({
    reason,
    problem: reason !== NOT_CLAIMS && reason !== "AwaitingScheduler",
    summary: sentence(`${subject} ${state} because ${because}`),
    fix,
  });
  const node = spec?.nodeName;
  if (evidence.claims.length === 0) return clear("NoClaims", "has no resource claims");
  if (metadata.deletionTimestamp) {
    if (!node || evidence.now < Date.parse(metadata.deletionTimestamp) + TEARDOWN_MS) {
      return clear("Terminating", "is terminating, and not yet overdue");
    }
    return held("is stuck terminating", nodeDown(node, evidence) ?? whyNotGone(node, evidence));
  }
  if (status?.phase === "Succeeded" || status?.phase === "Failed") {
    const ends = (status.containerStatuses ?? []).flatMap(({ state }) => state?.terminated?.message ?? []);
    const refusal = ends.find((message) => message.includes("nodealloc-agent-did-not-apply-limits"));
    if (!refusal) return clear("Finished", `has finished (${status.phase})`);
    const because =
      "the nodealloc agent did not answer the runtime in time, and a container may not run without its limits";
    return held("failed", {
      reason: "AgentStalled",
      because,
      fix: "Recreate the pod, and check the agent's CPU and log.",
    });
  }
  if (!node) return held("is pending", whyUnscheduled(evidence));

  const containers = [...(status?.initContainerStatuses ?? []), ...(status?.containerStatuses ?? [])];
  const blocked = containers.some(({ state }) => state?.waiting?.reason === "CreateContainerError");
  if (status?.phase === "Running" && !blocked) return whileRunning(node, evidence, held, clear);
  const cause = nodeDown(node, evidence) ?? whyNotStarted(node, evidence);
  return cause
    ? held("cannot start", cause)
    : clear("Starting", `is starting on ${node}, and no claim has reported trouble`);
}

function whileRunning(node: string, evidence: Evidence, held: Verdict, clear: AllClear): Diagnosis {
  const entries = entriesOf(evidence);
  const charged = entries.filter(({ devices }) =>
    devices.some(({ driver, adminAccess }) => driver === DRIVER && !adminAccess),
  );
  const ours = driversOf(evidence).includes(DRIVER);
  const down = ours ? agentDown(node, evidence) : undefined;
  if (down) return held("keeps the limits that it has, but they go unchecked and no container can restart,", down);

  const unenforced = charged.filter(({ state }) => state !== "Enforced");
  const problem = claimProblem(node, evidence);
  const lapse =
    unenforced.length > 0 ? (nriOff(evidence.reports?.[0]) ?? problem ?? enforcementOff(evidence)) : undefined;
  if (lapse) return held("runs unenforced", lapse);
  if (problem) return held("runs, but needs attention", problem);
  if (unenforced.length > 0 || (ours && entries.length === 0)) {
    return clear("Unconfirmed", `runs on ${node}, and no NodeAllocation that you can read confirms its limits yet`);
  }
  return charged.length > 0
    ? clear("Enforced", `runs on ${node}, and the kernel enforces ${listSome(charged.map(({ name }) => name))}`)
    : clear("Running", `runs on ${node} with its claims prepared`);
}

function enforcementOff({ reports }: Evidence): Cause | undefined {
  if (!reports?.[0]?.status.conditions.some(({ reason }) => reason === "EnforcementOff")) return undefined;
  const fix = "Set enforcement: required in the agent's configuration.";
  return { reason: "EnforcementOff", because: "the agent runs with enforcement: none, and only counts", fix };
}
