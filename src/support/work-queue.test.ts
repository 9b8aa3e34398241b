import { afterEach, beforeEach, expect, test, vi } from "vitest";
import { ApiError } from "../kube/api-error.ts";
import { retryDelay, DEFAULT_TIMING as timing } from "../kube/timing.ts";
import { WorkQueue } from "./work-queue.ts";

beforeEach(() => vi.useFakeTimers());
afterEach(() => vi.useRealTimers());

const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

function started(work = () => {}, options = {}) {
  const [began, times, keys] = [performance.now(), [], []];
  const process = async (key) => {
    times.push(performance.now() - began);
    keys.push(key);
    await work(queue, times.length, key);
  };
  const queue = new WorkQueue({ process, backoff: retryDelay(timing), ...options }).start();
  return { queue, gaps: () => times.slice(1).map((time, index) => time - times[index]), times, keys };
}

test("adds during a pass make one more pass, and then no timer is left", async () => {
  const { queue, times } = started((self, pass) => {
    for (let n = 0; pass === 1 && n < 100; n++) self.add();
  });
  queue.add();
  await vi.runAllTimersAsync();
  expect(times).toHaveLength(2);
});

test("the earliest of several delays wins, and its pass serves them all", async () => {
  const { queue, times } = started();
  for (const delay of [500, 100, 900]) queue.addAfter(delay);
  await vi.runAllTimersAsync();
  expect(times).toEqual([100]);
});

test("failures back off with jitter up to the cap, however many adds come", async () => {
  const { queue, gaps } = started((self) => {
    self.add();
    throw new Error("down");
  });
  queue.add();
  await vi.advanceTimersByTimeAsync(600_000);
  await queue.stop();
  gaps().forEach((gap, index) => {
    const ceiling = Math.min(timing.minBackoffMs * 2 ** index, timing.maxBackoffMs);
    expect(gap).toBeGreaterThanOrEqual(ceiling / 2 - 1);
    expect(gap).toBeLessThanOrEqual(ceiling + 1);
  });
  expect(new Set(gaps().slice(10)).size).toBeGreaterThan(10);
  expect(vi.getTimerCount()).toBe(0);
});

test("Retry-After is waited out", async () => {
  const { queue, gaps } = started((_, pass) => {
    if (pass === 1) throw new ApiError("GET /", 429, { details: { retryAfterSeconds: 7 } });
  });
  queue.add();
  await vi.runAllTimersAsync();
  expect(gaps()[0]).toBeGreaterThanOrEqual(7000);
});

test("a key that fails delays no other, run skips its back-off, and forget ends its retries", async () => {
  const error = new Error("refused");
  const { queue, keys } = started((_, __, key) => key === "bad" && Promise.reject(error), { concurrency: 1 });
  for (const key of ["bad", "good"]) queue.add(key);
  await vi.advanceTimersByTimeAsync(0);
  expect([keys, [...queue.failures()]]).toEqual([["bad", "good"], [["bad", error]]]);
  await queue.run("bad");
  queue.forget("bad");
  expect([keys.length, queue.failures().size, vi.getTimerCount()]).toEqual([3, 0, 0]);
});

test("holdFor spaces passes, and flush overrides it", async () => {
  const again = (self) => {
    self.holdFor(2000);
    self.add();
  };
  const { queue, gaps } = started(again, { gatherMs: 250 });
  queue.add();
  await vi.advanceTimersByTimeAsync(4300);
  await queue.flush();
  await queue.stop();
  expect(gaps()).toEqual([2000, 2000, 50]);
});

test("no more keys are processed at once than the concurrency allows", async () => {
  const { queue, times } = started(() => pause(10), { concurrency: 2 });
  for (const key of "abcde") queue.add(key);
  await vi.runAllTimersAsync();
  expect(times).toEqual([0, 0, 10, 10, 20]);
});

test("run is answered by a pass that began after it, and stop waits for the pass and frees all who wait", async () => {
  const { queue, times } = started(() => pause(10));
  const answers = [];
  const run = () => queue.run().then(() => answers.push(times.length));
  void run();
  await vi.advanceTimersByTimeAsync(5);
  void run();
  await vi.advanceTimersByTimeAsync(10);
  void run();
  const stopped = queue.stop().then(() => answers.push("stopped"));
  await vi.advanceTimersByTimeAsync(4);
  expect(answers).toEqual([1]);
  await vi.runAllTimersAsync();
  await stopped;
  expect([answers, times]).toEqual([
    [1, 2, 2, "stopped"],
    [0, 10],
  ]);
});
