import type { ClaimedPod, Container } from "../../claims/enforcer.ts";
import type { Notice } from "../../claims/notice.ts";
import { bytesText } from "./kinds.ts";
import type { ContainerPlan } from "./pod-plan.ts";

export function limitLowered(
  { sandbox }: ClaimedPod,
  planned: ContainerPlan,
  container: Container,
  from: bigint,
  to: bigint,
): Notice {
  const grants = planned.budgets
    .filter(({ kind }) => kind === "memory")
    .map(({ bytes, claim }) => `the ${bytesText(bytes)} granted to claim ${claim.name}`);
  return {
    type: "Warning",
    reason: "MemoryLimitLowered",
    pod: sandbox.pod,
    message:
      `lowered the memory limit of container ${container.name} from ${bytesText(from)} to ${bytesText(to)}, ` +
      `its share of ${grants.join(" and ")}`,
  };
}

export function numaNodesPooled({ sandbox }: ClaimedPod, planned: ContainerPlan, container: Container): Notice {
  return {
    type: "Warning",
    reason: "NumaNodesPooled",
    pod: sandbox.pod,
    message:
      `container ${container.name} has grants on different NUMA nodes (${planned.numaNodes.join(",")}) and the kernel ` +
      "may take any of them from any of those; align the requests with matchAttribute: resource.kubernetes.io/numaNode",
  };
}
