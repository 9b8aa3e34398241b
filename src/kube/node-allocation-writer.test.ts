import fc from "fast-check";
import { expect, test } from "vitest";
import { diff } from "./node-allocation-writer.ts";

function apply(document, operations) {
  for (const { op, path, value } of operations) {
    const keys = path.split("/").map((key) => key.replaceAll("~1", "/").replaceAll("~0", "~"));
    const key = keys.pop();
    const holder = keys.slice(1).reduce((outer, name) => outer[name], document);
    if (Array.isArray(holder)) holder.splice(Number(key), Number(op === "remove"), ...(op === "add" ? [value] : []));
    else if (op === "add") holder[key] = value;
    else delete holder[key];
  }
  return document;
}

test("the patch turns any value into any other", () => {
  const list = fc.array(fc.integer({ min: 0, max: 5 }));
  const { value } = fc.letrec((tie) => ({
    value: fc.oneof({ maxDepth: 3 }, list, fc.dictionary(fc.constantFrom("a", "b/c", "~1"), tie("value"))),
  }));
  const property = fc.property(value, value, (before, after) => {
    expect(apply(structuredClone({ status: before }), diff(before, after, "/status"))).toEqual({ status: after });
  });
  fc.assert(property, { seed: 1, numRuns: 2000 });
});

test("a change to a long list costs its own entries, and a change of most of it one operation", () => {
  const claims = Array.from({ length: 1000 }, (_, name) => ({ name }));
  expect(diff({ claims }, { claims: [{ name: -1 }, ...claims.toSpliced(500, 1)] }, "")).toEqual([
    { op: "remove", path: "/claims/500" },
    { op: "add", path: "/claims/0", value: { name: -1 } },
  ]);
  expect(diff({ claims }, { claims: [] }, "")).toEqual([{ op: "add", path: "/claims", value: [] }]);
});
