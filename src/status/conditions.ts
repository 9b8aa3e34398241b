import type { Finding } from "../model/device.ts";
import { timestamp } from "../support/json-values.ts";
import { qualifiedName } from "../support/names.ts";
import { clip } from "../support/safe-text.ts";
import { listSome } from "../support/short-list.ts";
import { canJudge, FLAG_REASONS, FLAGS, type Flag, type FlagReason } from "./flags.ts";
import { type ConditionInput, hasNoStateFiles, knowsKubeletClaims, type StatusInputs } from "./inputs.ts";
import type { ConditionStatus } from "./schema.ts";
import { sortedBy } from "./stable-form.ts";

export type Condition = Omit<ConditionStatus, "lastTransitionTime">;

type Outcome = Omit<ConditionInput, "type">;

/** `Ready`, then the rest by type. One that the agent supplies wins over ours. */
export function conditionsOf(inputs: StatusInputs, flags: readonly Flag[], findings: readonly Finding[]): Condition[] {
  const sources = kubeletOutcome(inputs);
  const plain: ConditionInput[] = [
    ...(inputs.managed ? [] : [{ type: "Ready", ...observerReadiness(inputs, sources) }]),
    { ...inputs.clusterHealth, type: "ClusterViewCurrent" },
    { type: "KubeletStateReadable", ...sources },
    ...(inputs.managed ? [{ type: "ResourcesAvailable", ...findingsOutcome(findings) }] : []),
    ...inputs.conditions,
  ];
  const all = [
    ...FLAG_REASONS.map((reason) => flagCondition(reason, flags, inputs)),
    ...plain.map(
      ({ type, ok, reason, message }): Condition => ({ type, status: ok ? "True" : "False", reason, message }),
    ),
  ];
  const byType = new Map(all.map((condition) => [condition.type, { ...condition, message: clip(condition.message) }]));
  return sortedBy(byType.values(), ({ type }) => [type === "Ready" ? "" : type]);
}

/** Keeps the time of the first of `earlier` that has the same type and status. */
export function withTransitionTimes(
  conditions: readonly Condition[],
  earlier: readonly ConditionStatus[],
  now: number,
): ConditionStatus[] {
  return conditions.map((condition) => {
    const same = earlier.find(({ type, status }) => type === condition.type && status === condition.status);
    return { ...condition, lastTransitionTime: same?.lastTransitionTime ?? timestamp(now) };
  });
}

/** Whether the condition only sums up problems that claims carry. */
export function isFlagCondition({ type }: Condition): boolean {
  return FLAG_REASONS.some((reason) => FLAGS[reason].condition === type);
}

function observerReadiness({ clusterHealth, kubelet }: StatusInputs, sources: Outcome): Outcome {
  if (!clusterHealth.ok) return clusterHealth;
  if (!knowsKubeletClaims(kubelet)) return sources;
  return { ok: true, reason: "ObserveMode", message: "The agent follows kubelet's claims, and grants nothing." };
}

function kubeletOutcome({ kubelet }: StatusInputs): Outcome {
  const failed = [kubelet.dra, kubelet.memory, kubelet.cpu, kubelet.devicePlugins].flatMap(({ health, message }) =>
    health === "Healthy" || health === "Missing" ? [] : { health, message },
  );
  if (hasNoStateFiles(kubelet)) {
    const message =
      "Kubelet's directory holds none of its state files. Check that --kubelet-dir is its root directory.";
    return { ok: false, reason: "NoStateFiles", message };
  }
  if (!failed[0]) return { ok: true, reason: "AsExpected", message: "Each of kubelet's sources that exists was read." };
  return { ok: false, reason: failed[0].health, message: failed.map(({ message }) => message).join("; ") };
}

function findingsOutcome(findings: readonly Finding[]): Outcome {
  if (!findings[0]) return { ok: true, reason: "AsExpected", message: "Nothing is withheld or overcommitted." };
  return { ok: false, reason: findings[0].reason, message: findings.map(({ message }) => message).join("; ") };
}

function flagCondition(reason: FlagReason, flags: readonly Flag[], inputs: StatusInputs): Condition {
  const { condition: type, clear, raised } = FLAGS[reason];
  if (!canJudge(inputs)) {
    const message = "This cannot be told until ClusterViewCurrent is True and kubelet's DRA state file is readable.";
    return { type, status: "Unknown", reason: "SourceUnavailable", message };
  }
  const claims = flags.filter((flag) => flag.reason === reason).map((flag) => qualifiedName(flag.claim));
  if (claims.length === 0) return { type, status: "True", reason: "AsExpected", message: clear };
  return { type, status: "False", reason, message: `${raised}: ${listSome(claims)}.` };
}
