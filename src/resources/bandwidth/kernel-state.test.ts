import { expect, test } from "vitest";
import { parseFilters, parseQdiscs } from "./kernel-state.ts";

test("another tool's qdisc that tc prints as plain text does not hide ours", () => {
  const ours = { kind: "tbf", handle: "6e61:", dev: "nae0", root: true, options: { rate: 1250 } };
  const theirs = '{"kind":"hfsc","handle":"1:","dev":"a\\"b","root":true,"refcnt":2,"options":{default 1 }}';
  expect(parseQdiscs(`[${JSON.stringify(ours)},${theirs},${JSON.stringify(ours)}]\n`)).toEqual([
    ours,
    { kind: "hfsc", handle: "1:", dev: 'a"b', root: true },
    ours,
  ]);
});

test("a filter with a plain-text action is still seen", () => {
  const text = '[{"protocol":"ip","pref":1,"kind":"u32","chain":0,"options":{"actions":[{ police 0x1\n rate 1Mbit}]}}]';
  expect(parseFilters(text)).toEqual([{ protocol: "ip", pref: 1, kind: "u32" }]);
});

test("output that cannot be read is an error, not an empty list", () => {
  expect(() => parseQdiscs("qdisc noqueue 0: dev lo root")).toThrow(SyntaxError);
});
