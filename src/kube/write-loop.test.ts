import { afterEach, beforeEach, expect, test, vi } from "vitest";
import { ApiError } from "./api-error.ts";
import { DEFAULT_TIMING as timing } from "./timing.ts";
import { WriteLoop } from "./write-loop.ts";

beforeEach(() => vi.useFakeTimers());
afterEach(() => vi.useRealTimers());

function started(run, gatherMs = 0) {
  const times = [];
  const loop = new WriteLoop({
    timing,
    gatherMs,
    run: async () => {
      times.push(performance.now());
      await run(loop, times.length);
    },
  });
  loop.start();
  return { loop, gaps: () => times.slice(1).map((time, index) => time - times[index]), times };
}

test("triggers during a pass make one more pass, and then no timer is left", async () => {
  const { times } = started((loop, pass) => {
    for (let n = 0; pass === 1 && n < 100; n++) loop.trigger();
  });
  await vi.runAllTimersAsync();
  expect(times).toHaveLength(2);
});

test("failures back off with jitter up to the cap, however many triggers come", async () => {
  const { loop, gaps } = started((self) => {
    self.trigger();
    throw new Error("down");
  });
  await vi.advanceTimersByTimeAsync(600_000);
  loop.stop();
  gaps().forEach((gap, index) => {
    const ceiling = Math.min(timing.minBackoffMs * 2 ** index, timing.maxBackoffMs);
    expect(gap).toBeGreaterThanOrEqual(ceiling / 2 - 1);
    expect(gap).toBeLessThanOrEqual(ceiling + 1);
  });
  expect(new Set(gaps().slice(10)).size).toBeGreaterThan(10);
  expect(vi.getTimerCount()).toBe(0);
});

test("Retry-After is waited out", async () => {
  const { gaps } = started((_, pass) => {
    if (pass === 1) throw new ApiError("GET /", 429, { details: { retryAfterSeconds: 7 } });
  });
  await vi.runAllTimersAsync();
  expect(gaps()[0]).toBeGreaterThanOrEqual(7000);
});

test("holdFor spaces passes, and flush overrides it", async () => {
  const { loop, gaps } = started((self) => {
    self.holdFor(2000);
    self.trigger();
  }, 250);
  await vi.advanceTimersByTimeAsync(4300);
  await loop.flush();
  loop.stop();
  expect(gaps()).toEqual([2000, 2000, 50]);
});
