import { expect, test } from "vitest";
import { statusOnPod } from "./claim-status.ts";

const combineStatuses = (answers) => statusOnPod({ answers, late: false });

const plain = { enforced: true, reason: "Enforced", message: "pinned" };
const caveat = { enforced: true, reason: "ShapedInPod", message: "capped in the pod", repaired: true };
const failure = { enforced: false, reason: "NotPinned", message: "not pinned" };

test.each([
  [[], undefined],
  [[plain, caveat], { enforced: true, reason: "ShapedInPod", message: "pinned; capped in the pod", repaired: true }],
  [[caveat, failure], { enforced: false, reason: "NotPinned", message: "not pinned", repaired: true }],
])("a claim on several resources has the weakest of their statuses: %#", (statuses, expected) => {
  expect(combineStatuses(statuses)).toEqual(expected);
});
