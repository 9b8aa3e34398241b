import type { ClaimManager } from "../../claims/claim-manager.ts";
import type { PluginServer } from "../../kubelet/plugin-server.ts";
import type { Reason } from "../../model/reasons.ts";
import type { ConditionInput } from "../../status/inputs.ts";
import type { ClaimRecords } from "./claim-records.ts";

function condition(type: string, ok: boolean, reason: Reason, message: string): ConditionInput {
  return { type, ok, reason, message };
}

export function readyCondition(registration: PluginServer["registration"], socket: string): ConditionInput {
  if (!registration) {
    const message = `Kubelet has not yet answered on ${socket}; if this lasts, check that it runs and that --kubelet-dir is its root`;
    return condition("Ready", false, "AwaitingKubelet", message);
  }
  return registration.registered
    ? condition("Ready", true, "AsExpected", "The records are restored and kubelet has registered the driver")
    : condition("Ready", false, "RegistrationRefused", `Kubelet refused the driver: ${registration.error}`);
}

export function checkpointCondition(records: ClaimRecords, manager: ClaimManager): ConditionInput {
  const bad = (reason: Reason, message: string): ConditionInput =>
    condition("CheckpointIntact", false, reason, message);
  const failure = records.writeObstacle ?? records.writeFailure;
  if (failure) return bad("WriteFailed", failure);
  const unknown = manager.reader.troubled().filter(({ state }) => state === "Unknown").length;
  if (unknown > 0)
    return bad("Rebuilding", `Claims without a valid record: ${unknown}. Nothing is granted from what they might hold`);
  if (records.newerRecords > 0) {
    return bad("NewerFormat", `Records written by a later release, and left untouched: ${records.newerRecords}`);
  }
  return condition("CheckpointIntact", true, "AsExpected", "Every claim has a valid record");
}
