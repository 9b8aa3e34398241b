import { expect, test } from "vitest";
import { EGRESS_LIMIT, egressLimitOf } from "./caps.ts";
import { describeGrant } from "./grants.ts";

const M = 1_000_000n;
const nic = { attributes: { interface: "eth0", egressFloors: true } };
const fromClass = (value) => ({ source: "class", value });
const fromClaim = (value) => ({ source: "claim", value });
const detailsOf = (...parameters) => describeGrant(nic, { request: "r", parameters }, { egress: 100n * M });
const grant = (...parameters) => ({
  resource: "bandwidth",
  amounts: { egress: 100n * M },
  details: detailsOf(...parameters),
});
const BOUND = fromClass({ maxEgressLimit: "500M" });
const pod = (text, grants = [grant(BOUND)], pods = [{}]) => ({
  claims: [{ namespace: "ns", name: "c", grants, pods }],
  annotations: text === undefined ? {} : { [EGRESS_LIMIT]: text },
});

test.each([
  [[fromClaim({ egressLimit: "200M" })], /the DeviceClass sets no maxEgressLimit/],
  [[BOUND, fromClaim({ egressLimit: "501M" })], /above the DeviceClass's maxEgressLimit of 500M/],
  [[BOUND, fromClaim({ egressLimit: "99M" })], /below the 100M/],
  [[BOUND, fromClaim({ egressLimit: "200Mbps" })], /did you mean 200M/],
  [[fromClaim({ maxEgressLimit: "1G" })], /only a DeviceClass may set maxEgressLimit/],
])("a claim's parameters are refused with the cause (%#)", (parameters, cause) => {
  expect(() => detailsOf(...parameters)).toThrow(cause);
});

test("asking in several requests does not raise the bound", () => {
  const asking = grant(BOUND, fromClaim({ egressLimit: 400e6 }));
  expect([[asking], [asking, asking]].map((grants) => egressLimitOf(pod(undefined, grants)).rate)).toEqual([
    400n * M,
    500n * M,
  ]);
});

test.each(["300M", " 300M\n", "300M\r\n", "\ufeff300M", "\u00a0300M", "0.3G", "3e8", "300000000"])(
  "the annotation %j means 300M",
  (text) => {
    expect(egressLimitOf(pod(text))).toEqual({ rate: 300n * M, annotated: 300n * M });
  },
);

test.each([
  ["", /is not a quantity/],
  ["300", /did you mean 300M/],
  ["300m", /did you mean 300M/],
  ["300 Mbit/s", /did you mean 300M/],
  ["0,3G", /is not a quantity/],
  ["-300M", /negative/],
  ["9".repeat(100_000), /is not a quantity/],
])("a wrong annotation leaves the last good value, and says why (%#)", (text, cause) => {
  expect(egressLimitOf(pod(text), 200n * M)).toEqual({
    rate: 200n * M,
    annotated: 200n * M,
    refusal: expect.stringMatching(cause),
  });
});

test("a pod cannot change the limit of a claim that it shares", () => {
  expect(egressLimitOf(pod("300M", undefined, [{}, {}]), 300n * M)).toEqual({
    rate: 100n * M,
    refusal: expect.stringContaining("pods share claim ns/c"),
  });
});
