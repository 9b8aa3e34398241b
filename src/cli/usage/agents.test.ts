import { expect, test } from "vitest";
import { withRates } from "./agents.ts";

const limits = { egress_granted_bits_per_second: 100, egress_limit_bits_per_second: 300 };
const sample = (at, figures) => ({ claimUid: "c", podUid: "p", at, figures: { ...limits, ...figures } });

test("two readings give the rates, and what is borrowed", () => {
  const before = sample(0, { cpu_seconds_total: 1, egress_bytes_total: 50, ingress_bytes_total: 7 });
  const now = sample(2000, { cpu_seconds_total: 4, egress_bytes_total: 100, ingress_bytes_total: 7 });
  expect(withRates(now, before).figures).toMatchObject({
    cpus_used: 1.5,
    egress_used_bits_per_second: 200,
    egress_borrowed_bits_per_second: 100,
    ingress_used_bits_per_second: 0,
  });
});

test("one reading, or a counter that has started again, gives no rate", () => {
  const now = sample(2000, { egress_bytes_total: 100 });
  for (const before of [undefined, now, sample(0, { egress_bytes_total: 500 })]) {
    expect(withRates(now, before).figures.egress_used_bits_per_second).toBeUndefined();
  }
});
