import type { ConditionStatus } from "../../status/schema.ts";
import { AGENT_LABELS, type AgentPod, type NodeReport } from "../cluster/facts.ts";
import type { Cause } from "./evidence.ts";

export interface AgentEvidence {
  readonly reports?: readonly NodeReport[];
  readonly agents?: readonly AgentPod[];
}

function agentLogCommand(node: string, { agents }: AgentEvidence): string {
  const pod = agents?.find((agent) => agent.node === node);
  return pod
    ? `\`kubectl logs -n ${pod.namespace} ${pod.name}\``
    : `\`kubectl get pods -A -l ${AGENT_LABELS} --field-selector spec.nodeName=${node}\``;
}

export function seeAgentLog(node: string, evidence: AgentEvidence): string {
  return `The agent's log has more: ${agentLogCommand(node, evidence)}.`;
}

function falseCondition(report: NodeReport | undefined, type: string): ConditionStatus | undefined {
  return report?.status.conditions.find((condition) => condition.type === type && condition.status === "False");
}

/** A killed agent leaves its NodeAllocation saying Ready, so its pod is asked first. */
export function agentDown(node: string, evidence: AgentEvidence): Cause | undefined {
  const pods = evidence.agents?.filter((agent) => agent.node === node);
  const report = evidence.reports?.find((each) => each.node === node);
  const unready = falseCondition(report, "Ready");
  const down = (state: string, hint: string): Cause => ({
    reason: "AgentDown",
    because: `the nodealloc agent on ${node} ${state}`,
    hint,
  });
  if (pods?.length === 0) {
    const hint = "Check that the DaemonSet nodealloc exists, and that its nodeSelector and tolerations cover the node.";
    return down("is not running", hint);
  }
  const readLog = `Read its log: ${agentLogCommand(node, evidence)}; add --previous if it has restarted.`;
  if (unready && unready.reason !== "Stopped") return down(`is not ready (${unready.message})`, readLog);
  if (pods?.every(({ ready }) => !ready)) return down(`is not ready (its pod is ${pods[0]?.state})`, readLog);
  return unready && down("has stopped", readLog);
}

export function nriOff(report: NodeReport | undefined): Cause | undefined {
  if (!report || falseCondition(report, "EnforcementAvailable")?.reason !== "NriUnavailable") return undefined;
  return { reason: "NriUnavailable", because: `NRI is off or unreachable on ${report.node}` };
}

/** Why a node's agent publishes no devices at all. */
export function withheld(node: string, evidence: AgentEvidence): Cause | undefined {
  const down = agentDown(node, evidence);
  const report = evidence.reports?.find((candidate) => candidate.node === node);
  if (down || !report) return down;
  if (report.status.mode === "observe") {
    const because = `the agent on ${node} runs in observe mode, which grants nothing`;
    return { reason: "ObserveMode", because };
  }
  const condition = falseCondition(report, "SlicesPublished");
  if (!condition) return undefined;
  const { reason, message } = condition;
  if (reason === "ConsumableCapacityDisabled") {
    return { reason, because: "the feature gate DRAConsumableCapacity is off" };
  }
  if (reason === "Cordoned") {
    return { reason, because: `the agent on ${node} is cordoned` };
  }
  return (
    nriOff(report) ?? {
      reason,
      because: `the agent on ${node} reports: ${message}`,
      hint: seeAgentLog(node, evidence),
    }
  );
}
