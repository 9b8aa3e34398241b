import fc from "fast-check";
import { expect, test } from "vitest";
import { planSlices, sliceBody, splitIntoSlices, toStoredSlice } from "./slice-plan.ts";

const device = (name, allocatable = 2n ** 30n) => ({
  name,
  attributes: { type: "memory", "dra.net/numaNode": 0 },
  capacities: { size: { unit: "bytes", allocatable, policy: { default: 1024n, min: 1024n, step: 1024n } } },
});
const poolOf = (devices, perSlice = 1, nodeUid = "uid") => ({
  nodeName: "node",
  nodeUid,
  slices: splitIntoSlices("node", devices, perSlice),
});
function carryOut(pool, stored) {
  const { generation, remove, write } = planSlices(pool, stored);
  const untouched = stored.filter((slice) => !remove.includes(slice) && !write.some(({ over }) => over === slice));
  return [...untouched, ...write.map(({ slice }) => toStoredSlice(sliceBody(pool, slice, generation)))];
}
const summary = ({ generation, remove, write }) => ({ generation, removes: remove.length, writes: write.length });

const three = [device("a"), device("b"), device("c")];
const published = carryOut(poolOf(three), []);

test.each([
  ["the same devices in another order", poolOf(three.toReversed()), published, [1, 0, 0]],
  ["one deleted slice", poolOf(three), published.slice(1), [1, 0, 1]],
  ["one changed device", poolOf([device("a", 2048n), ...three.slice(1)]), published, [1, 0, 1]],
  ["two changed devices", poolOf([device("a", 2048n), device("b", 2048n), three[2]]), published, [2, 0, 3]],
  ["one device less", poolOf(three.slice(1)), published, [2, 1, 2]],
  ["one device for another", poolOf([device("z"), ...three.slice(1)]), published, [2, 1, 3]],
  ["a recreated Node", poolOf(three, 1, "other"), published, [1, 0, 3]],
  ["a server that now takes several devices a slice", poolOf(three, 128), published, [2, 3, 1]],
])("%s", (_, pool, stored, [generation, removes, writes]) => {
  expect(summary(planSlices(pool, stored))).toEqual({ generation, removes, writes });
});

test("quantities are compared by value", () => {
  const respelt = JSON.parse(JSON.stringify(published).replaceAll('"1Gi"', '"1073741824"'));
  expect(respelt).not.toEqual(published);
  expect(planSlices(poolOf(three), respelt).write).toEqual([]);
});

test("129 devices make two slices, and names are valid whatever the node is called", () => {
  const many = Array.from({ length: 129 }, (_, n) => device(`d${n}`));
  expect(splitIntoSlices("node", many, 128).map((slice) => slice.devices.length)).toEqual([128, 1]);
  const names = ["x", "y"].map(
    (end) => splitIntoSlices(`${"a.".repeat(126)}${end}`, [device("d".repeat(63))], 1)[0].name,
  );
  expect(names[0]).not.toBe(names[1]);
  expect(names[0].length).toBeLessThanOrEqual(253);
  expect(names[0]).toMatch(/^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$/);
});

test("from any mix of leftovers, one plan gives a complete pool and the next is empty", () => {
  const devices = fc.uniqueArray(fc.tuple(fc.constantFrom(..."abcde"), fc.bigInt(1024n, 1026n)), {
    selector: ([n]) => n,
  });
  const pools = fc.tuple(devices, fc.constantFrom(1, 2)).map(([list, per]) =>
    poolOf(
      list.map(([n, size]) => device(n, size)),
      per,
    ),
  );
  fc.assert(
    fc.property(pools, pools, pools, fc.infiniteStream(fc.boolean()), (first, second, goal, coins) => {
      const before = carryOut(first, []);
      const mixed = [...before, ...carryOut(second, before)].filter(() => coins.next().value);
      const after = carryOut(goal, [...new Map(mixed.map((slice) => [slice.name, slice])).values()]);
      expect(after.map(({ name }) => name).sort()).toEqual(goal.slices.map(({ name }) => name).sort());
      expect(new Set(after.map(({ pool }) => pool.generation)).size).toBeLessThanOrEqual(1);
      expect(after.every(({ pool }) => pool.resourceSliceCount === after.length)).toBe(true);
      expect(summary(planSlices(goal, after))).toMatchObject({ removes: 0, writes: 0 });
    }),
  );
});
