import { expect, test } from "vitest";
import { advanceQueued, readThread } from "./run-queue.ts";
import { cpuUsage } from "./usage.ts";

/** One thread, read once a second as [ran, waited, state]. Returns the wait of each second. */
function waits(...readings) {
  let last = advanceQueued(undefined, [], 0);
  const totals = readings.map(([ran, waited, state], at) => {
    last = advanceQueued(last, state ? [{ id: "7", ran, waited, isRunnable: state === "R" }] : [], at);
    return last.total;
  });
  return totals.slice(1).map((total, at) => total - totals[at]);
}

test.each([
  [
    "takes turns",
    [
      [0, 0, "R"],
      [0.25, 0.75, "R"],
    ],
    [0.75],
  ],
  [
    "gets no turn for two seconds",
    [
      [1, 0, "R"],
      [1, 0, "R"],
      [1, 0, "R"],
      [1.5, 2.5, "R"],
    ],
    [1, 1, 0.5],
  ],
  [
    "sleeps, and then wakes",
    [
      [1, 0, "S"],
      [1, 0, "S"],
      [1, 0, "R"],
    ],
    [0, 0],
  ],
  ["ends", [[0, 0, "R"], [0.5, 0.5, "R"], []], [0.5, 0]],
])("the wait of a thread that %s", (_, readings, expected) => {
  expect(waits(...readings)).toEqual(expected);
});

test("a thread that reads itself is runnable", () => {
  expect(readThread(`${process.pid}`)).toMatchObject({ isRunnable: true, ran: expect.toSatisfy((ran) => ran > 0) });
});

test("a long wait that ends within the window does not make one thread seem to need two CPUs", () => {
  const figures = cpuUsage.rates({}, { cpu_seconds_total: 0.02, cpu_wait_seconds_total: 1.4 });
  expect([figures.cpu_wait, cpuUsage.contests[0].enough(figures, 0)]).toEqual([1, "1"]);
});
