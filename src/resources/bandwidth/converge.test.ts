import { expect, test } from "vitest";
import { advanceBypassCheck, startBypassCheck } from "./converge.ts";

const MB = 1_000_000;

/** The states after each reading of [link before, shaped, link after, queued]. */
function states(...readings) {
  let check = startBypassCheck(0, undefined);
  return readings.map(([linkBefore, shaped, linkAfter = linkBefore, queued = false]) => {
    check = advanceBypassCheck(check, { linkBefore, shaped, linkAfter, queued }, 100_000);
    return check.state;
  });
}

test("traffic between the reads, in the queue or dropped is no leak", () => {
  expect(states([0, 0, 50 * MB], [60 * MB, 60 * MB, 90 * MB], [90 * MB, 200 * MB])).toEqual([
    "agrees",
    "agrees",
    "agrees",
  ]);
  expect(states([MB, 1.1 * MB, MB, true], [1.1 * MB, 1.1 * MB])).toEqual(["agrees", "agrees"]);
});

test("one packet that we did not see is enough, until we see one", () => {
  expect(states([42, 0], [42, 0], [84, 42])).toEqual(["blind", "blind", "agrees"]);
});

test("a leak stands through silence, a trickle and a reset, until real traffic is all seen", () => {
  const readings = [
    [10 * MB, 5 * MB],
    [10 * MB, 5 * MB],
    [10 * MB + 42, 5 * MB + 42],
    [11 * MB, 0],
    [21 * MB, 10 * MB],
  ];
  expect(states(...readings)).toEqual(["leaking", "leaking", "leaking", "leaking", "agrees"]);
});

test("headers that receive offload merges away are no leak", () => {
  expect(states([1514 * MB, 1442 * MB])).toEqual(["agrees"]);
});

test("earlier drops do not hide a later leak", () => {
  expect(states([MB, 500 * MB], [20 * MB, 501 * MB])).toEqual(["agrees", "leaking"]);
});
