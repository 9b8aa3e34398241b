// Pods with a container that the runtime would not make, or that has failed.

import { MARKER_PREFIX } from "../../runtime/cdi/gates.ts";
import { DRIVER } from "../../support/names.ts";
import { type Failure, failuresOf } from "../cluster/container-status.ts";
import { agentDown, nriOff, seeAgentLog } from "./agent-trouble.ts";
import { driversOf, entriesOf } from "./entries.ts";
import type { Cause, Evidence } from "./evidence.ts";

/** Of several containers that fail, one that a claim explains comes first. */
export function whyStopped(node: string, evidence: Evidence): Cause | undefined {
  const causes = failuresOf(evidence.pod).map((failure) => explain(failure, node, evidence));
  return causes.find(({ reason }) => reason !== "NotClaims") ?? causes[0];
}

/** Why our agent cannot let a container of this pod start, if it cannot. */
export function agentAway(node: string, evidence: Evidence): Cause | undefined {
  return driversOf(evidence).includes(DRIVER)
    ? (agentDown(node, evidence) ?? nriOff(evidence.reports?.[0]))
    : undefined;
}

function explain({ container, reason, message, ended }: Failure, node: string, evidence: Evidence): Cause {
  if (`${message} ${ended?.message}`.includes(MARKER_PREFIX)) return agentStalled(container, node, evidence);
  if (ended?.reason === "OOMKilled") return outOfMemory(container, evidence);
  if (ended?.reason === "StartError") return runtimeRefusal(`${ended.reason}: ${ended.message ?? ""}`, node, evidence);
  if (!ended) return runtimeRefusal(`${reason}: ${message}`, node, evidence);
  const { namespace, name } = evidence.pod.metadata;
  return {
    reason: "NotClaims",
    because: `container ${container} exited with code ${ended.exitCode}`,
    hint: `Nothing points to its claims. Read its log: \`kubectl logs -n ${namespace} ${name} -c ${container}\`.`,
  };
}

function agentStalled(container: string, node: string, evidence: Evidence): Cause {
  const { spec, status } = evidence.pod;
  const isFinal = status?.phase === "Failed" || spec?.restartPolicy === "Never";
  return {
    reason: "AgentStalled",
    because: `the nodealloc agent did not answer the runtime in time, and container ${container} may not run without its limits`,
    hint: `${isFinal ? "Recreate the pod" : "Kubelet tries again by itself"}. ${seeAgentLog(node, evidence)}`,
  };
}

function outOfMemory(container: string, evidence: Evidence): Cause {
  const killed = `container ${container} was killed for lack of memory`;
  const warning = undersizedGrant(evidence);
  return warning
    ? { ...warning, because: `${killed}: ${warning.because}` }
    : { reason: "OutOfMemory", because: killed };
}

/** The Event outlives the claim of a pod that has finished, and the claim's status outlives the Event. */
export function undersizedGrant(evidence: Evidence): Cause | undefined {
  const statuses = entriesOf(evidence).flatMap(({ enforcement }) => enforcement ?? []);
  const said = [...evidence.events, ...statuses].find(({ reason }) => reason === "GrantBelowRequest");
  return said && { reason: "GrantBelowRequest", because: said.message };
}

export function runtimeRefusal(message: string, node: string, evidence: Evidence): Cause {
  if (message.includes("unable to get claim info")) {
    return {
      reason: "KubeletSkippedClaim",
      because:
        "kubelet has not prepared all of its claims: before 1.34.4 and 1.35.1, it skips those that follow a claim " +
        "that another pod already uses (Kubernetes issue 135901), and it can drop one that a force-deleted pod " +
        "has used (Kubernetes pull request 140212)",
    };
  }
  if (!/nodealloc|CDI/.test(message) || /Image|CrashLoop/.test(message.split(":")[0] ?? "")) {
    return {
      reason: "NotClaims",
      because: `kubelet says: ${message}`,
      hint: "Nothing points to its claims; see `kubectl describe pod`.",
    };
  }
  const away = agentAway(node, evidence);
  if (away) return { ...away, because: `${away.because}, and its containers may not start without their limits` };
  return {
    reason: "RuntimeRefused",
    because: `the container runtime says: ${message}`,
    hint: message.includes("unresolvable CDI")
      ? "Check that the claim's driver runs on the node, and writes its CDI files where the runtime looks for them."
      : seeAgentLog(node, evidence),
  };
}
