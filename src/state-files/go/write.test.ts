import { expect, test } from "vitest";
import { decode } from "./decode.ts";
import { emptyStruct, int, map, named, pointer, slice, string, struct } from "./types.ts";
import { dump } from "./write.ts";

const leaf = struct("p.Leaf", { N: ["n", int] });
const tree = struct("p.Tree", {
  Leaves: ["leaves", named("p.Leaves", map(int, pointer(leaf)))],
  Tags: ["tags", slice(string)],
  Top: ["top", pointer(leaf)],
});
const dumped = (type, json) => dump(type, decode(json, type).value);

test("fields have labels and elements have none", () => {
  expect(dumped(pointer(tree), '{"leaves":{"10":{"n":1},"9":{}},"tags":["a b",""],"top":{"n":-2}}')).toBe(
    "(*p.Tree){Leaves:(p.Leaves)map[9:<*>{N:(int)0} 10:<*>{N:(int)1}] Tags:([]string)[a b ] Top:(*p.Leaf){N:(int)-2}}",
  );
});

test("empty is not nil", () => {
  expect(dumped(tree, "{}")).toBe("(p.Tree){Leaves:(p.Leaves)<nil> Tags:([]string)<nil> Top:(*p.Leaf)<nil>}");
  expect(dumped(tree, '{"leaves":{},"tags":[]}')).toContain("(p.Leaves)map[] Tags:([]string)[] ");
});

test("the field after a nil element loses its label", () => {
  expect(dumped(tree, '{"leaves":{"0":null},"tags":[]}')).toContain("map[0:<nil>] Tags:[] Top:(*p.Leaf)<nil>");
});

test("string keys are in the order of their UTF-8 bytes", () => {
  expect(dumped(map(string, emptyStruct), '{"😀":{},"～":{},"__proto__":{},"9":{},"10":{}}')).toBe(
    "(map[string]struct {})map[10:{} 9:{} __proto__:{} ～:{} 😀:{}]",
  );
});
