import { expect, test } from "vitest";
import { overlapsAbove } from "./witness.ts";

const alive = (pod, from, to) => ({ pod, memoryLimit: 0, times: [from, to] });

test("pods are a double grant only when they are alive together above the capacity", () => {
  const overlaps = (...testimonies) => overlapsAbove(testimonies, () => 6, 10);
  expect(overlaps(alive("a", 0, 2), alive("b", 3, 4))).toEqual([]);
  expect(overlaps(alive("a", 0, 3), alive("b", 2, 4))).toEqual([["a", "b"]]);
});
