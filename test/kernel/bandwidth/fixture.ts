import { afterAll, afterEach, beforeAll, expect } from "vitest";
import { Lab, type LabPod } from "./lab.ts";

/** The lab of the test file that imports it, reset after each test. */
export let lab: Lab;

beforeAll(async () => {
  lab = await Lab.open();
});
afterEach(() => lab.reset());
afterAll(() => lab.close());

/** Traffic flowed, and no more than the cap and its burst allow. */
export function expectCapped(rate: number, cap: number): void {
  expect(rate).toBeGreaterThan(0);
  expect(rate).toBeLessThan(cap * 1.03);
}

export function bothWays(pod: LabPod, family: 4 | 6 = 4): Promise<number[]> {
  return lab.rates({ pod, direction: "egress", family }, { pod, direction: "ingress", family });
}

export async function expectBothCapped(pod: LabPod, cap: number): Promise<void> {
  for (const rate of await bothWays(pod)) expectCapped(rate, cap);
}
