// The names of the label, the other way to ask, and where `set` meets it.
import { invalid } from "../support/errors.ts";
import { DRIVER } from "../support/names.ts";
import { nameOf, podTemplateOf, type Workload } from "./workload.ts";

export const LABEL = `${DRIVER}/guarantee`;
/** The name by which a pod knows the claim that the label's admission policy adds. */
export const CLAIM = "nodealloc";
export const CONTROLLER = "nodealloc-controller";

export const LABEL_ADVICE =
  `Have it put the label ${LABEL}: "true" on the pods instead, with the amounts in their resources and the ` +
  `annotations ${DRIVER}/egress, ${DRIVER}/ingress and ${DRIVER}/iops; see docs/label.md`;

export function refuseLabelled(workload: Workload): void {
  if (String(podTemplateOf(workload).metadata?.labels?.[LABEL]) !== "true") return;
  throw invalid(
    `the pods of ${nameOf(workload)} have the label ${LABEL}, so they get a grant already and would get two; ` +
      "change their resources and annotations instead, or take the label off first",
  );
}
