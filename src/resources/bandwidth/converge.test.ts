import { expect, test } from "vitest";
import { advanceBypassCheck, startBypassCheck } from "./converge.ts";

const MB = 1_000_000;

/** The states after each reading of [link before, shaped, link after]. */
function states(...readings) {
  let check = startBypassCheck(0, undefined);
  return readings.map(([linkBefore, shaped, linkAfter = linkBefore]) => {
    check = advanceBypassCheck(check, { linkBefore, shaped, linkAfter }, 100_000);
    return check.state;
  });
}

test("traffic between the reads, in the queue or dropped is no leak", () => {
  expect(states([0, 0, 50 * MB], [60 * MB, 60 * MB, 90 * MB], [90 * MB, 200 * MB])).toEqual([
    "agrees",
    "agrees",
    "agrees",
  ]);
  expect(states([MB, 1.1 * MB], [1.1 * MB, 1.1 * MB])).toEqual(["agrees", "agrees"]);
});

test("a first packet that we did not see is enough, until we see one", () => {
  expect(states([42, 0], [42, 0], [84, 42])).toEqual(["blind", "blind", "agrees"]);
});

test.each([
  ["to the pod", [42, 84], [84, 84]],
  ["from the pod", [84, 42], [84, 84]],
])("a later packet on its way %s is no leak", (_, ...readings) => {
  expect(states([42, 42], ...readings)).toEqual(["agrees", "agrees", "agrees"]);
});

test("a trickle that we no longer see adds up to a leak, which ends with the next traffic that we see", () => {
  const readings = [
    [42, 42],
    [0.2 * MB, 42],
    [0.4 * MB, 42],
    [1.4 * MB, MB],
  ];
  expect(states(...readings)).toEqual(["agrees", "agrees", "leaking", "agrees"]);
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
