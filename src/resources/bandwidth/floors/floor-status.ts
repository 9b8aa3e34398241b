import type { EnforcementStatus } from "../../../model/enforcer.ts";
import type { Reason } from "../../../model/reasons.ts";
import type { Attachment } from "../attachments.ts";
import { formatRate } from "../rate.ts";
import type { FloorReading } from "./floors.ts";

export const FLOOR_BYPASSED = "FloorBypassed";

const BYPASSES = {
  pastNetfilter: "the pod's traffic does not pass netfilter, as with eBPF host routing or macvlan",
  pastClass: "the pod's traffic leaves by another NIC, or through a tunnel that drops its priority, such as WireGuard",
};

/** Adds a claim's floor to the status of its caps. A claim that was granted without a floor does not miss one. */
export function withFloor(
  status: EnforcementStatus,
  grants: Attachment["egressGrants"],
  { rates, obstacles, result, repaired }: FloorReading,
): EnforcementStatus {
  const onUplinks = grants.filter(({ nic }) => rates.has(nic));
  const blocked = onUplinks.find(({ nic, hasFloor }) => hasFloor && obstacles.has(nic));
  const nics = [...new Set(onUplinks.map(({ nic }) => nic))].filter((nic) => !obstacles.has(nic));
  if (!status.enforced || (!blocked && nics.length === 0)) return status;
  const failed = (reason: Reason, why: string): EnforcementStatus => ({
    enforced: false,
    reason,
    message: `${why}. ${status.message}`,
  });
  if (blocked)
    return failed(
      "FloorBlocked",
      `egress has no floor on ${JSON.stringify(blocked.nic)}: ${obstacles.get(blocked.nic)}`,
    );

  const floor = `floor of ${nics.map((nic) => `${formatRate(rates.get(nic) ?? 0n)} on ${JSON.stringify(nic)}`).join(" and ")}`;
  if (result === "pastNetfilter" || result === "pastClass") {
    return failed(FLOOR_BYPASSED, `the egress ${floor} does not hold: ${BYPASSES[result]}`);
  }
  const proof = result ? "the counters confirm it" : "too little has left the node to confirm it";
  return {
    ...status,
    message: `${status.message}. egress has a ${floor}, and ${proof}`,
    ...(repaired && { repaired }),
  };
}

/** By the UID of each claim that has a floor or was granted one. */
export function floorsHeld(
  grants: Attachment["egressGrants"],
  { rates, obstacles, result }: FloorReading,
): Map<string, boolean> {
  const held = new Map<string, boolean>();
  for (const { claimUid, nic, hasFloor } of grants) {
    if (!rates.has(nic) || (obstacles.has(nic) && !hasFloor)) continue;
    held.set(claimUid, held.get(claimUid) !== false && !obstacles.has(nic) && !(result && result in BYPASSES));
  }
  return held;
}
