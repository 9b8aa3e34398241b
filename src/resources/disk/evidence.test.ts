import { expect, test } from "vitest";
import { advanceDelivery, advanceDestination } from "./evidence.ts";
import { paceOf } from "./pace.ts";

const times = (count, window) => Array.from({ length: count }, () => window);

test.each([
  ["a volume on another disk", times(3, [0, 300]), "sdb"],
  ["half of a mirror", times(3, [200, 200]), "sdb"],
  ["that, and then a pause", [...times(3, [0, 300]), [0, 0]], "sdb"],
  ["a start that reads the image", [...times(2, [0, 900]), [0, 0], [0, 900]], undefined],
  ["a log beside a busy volume", times(9, [500, 60]), undefined],
  ["a trickle", times(9, [0, 5]), undefined],
  ["a volume that has been moved", [...times(3, [0, 300]), [300, 0]], undefined],
])("where the I/O goes with %s", (_, windows, elsewhere) => {
  const advance = (last, [own, other]) =>
    advanceDestination(last, { granted: 1000, own, others: new Map([["sdb", other]]) });
  expect(windows.reduce(advance, { streak: 0 }).elsewhere).toBe(elsewhere);
});

/** Each window is operations a second, the length of the queue, and the size of an operation. */
function delivered(iops, windows, everyMs = 3000) {
  const advance = (last, [operations, queue, size = 4096], at) => {
    const window = { at: at * everyMs, seconds: 1, operations, bytes: operations * size, waitedMs: 1000 * queue };
    return advanceDelivery(last, window, { iops, throughput: iops * 100_000 });
  };
  return windows.reduce(advance, { streak: 0 }).shortfall?.delivered;
}

test.each([
  ["a quarter of its capacity", 400, times(3, [100, 64]), 0.25],
  ["that, and then nothing to do", 400, [...times(3, [100, 64]), [0, 0]], 0.25],
  ["a fifth, with a latency that has grown", 500_000, [[10_000, 1], ...times(3, [100_000, 256])], 0.2],
])("a disk that delivers %s is found out", (_, iops, windows, share) => {
  expect(delivered(iops, windows)).toBeCloseTo(share);
});

test.each([
  ["it is paced", 400, times(9, [360, 64])],
  ["large writes fill it", 400, times(9, [32, 16, 2 ** 20])],
  ["one thread waits for each read", 400, times(9, [40, 1])],
  ["a fast disk needs a longer queue", 500_000, [[100_000, 1], ...times(9, [300_000, 32])]],
  ["a distant volume needs a longer queue", 64_000, times(9, [16_000, 16])],
  ["it stalls for a moment", 400, [...times(2, [100, 64]), [360, 2], [100, 64]]],
  ["it has recovered", 400, [...times(3, [100, 64]), [360, 2]]],
])("nothing is held against a disk when %s", (_, iops, windows) => {
  expect(delivered(iops, windows)).toBeUndefined();
});

test("a shortfall is forgotten after ten minutes", () => {
  expect(delivered(400, [...times(3, [100, 64]), [0, 0]], 600_000)).toBeUndefined();
});

/** Each window is the operations that were charged and were not, and the length of the queue, on a disk of 400. */
test.each([
  ["all I/O is charged", 200, times(9, [360, 0, 64]), 0.9],
  ["the journal fills what the pace leaves", 200, [[360, 40, 10]], 0.8],
  [
    "it fills that room too",
    100,
    [
      [360, 40, 10],
      [320, 80, 10],
      [280, 120, 10],
    ],
    0.6,
  ],
  ["it would take the floors' part", 200, [[100, 300, 10]], 0.59],
  ["all is granted", 320, [[100, 300, 10]], 0.89],
  ["it has paused", 200, [[320, 80, 10], ...times(9, [0, 0, 0])], 0.7],
  ["it has ended", 200, [[320, 80, 10], ...times(10, [280, 0, 1])], 0.9],
  ["it goes on, now without a queue", 200, [[320, 80, 10], ...times(20, [280, 80, 0.1])], 0.7],
  ["the disk is much faster than stated", 200, times(9, [360, 900, 0.2]), 0.9],
])("the pace when %s", (_, owed, windows, pace) => {
  const capacity = { iops: 400, throughput: 40e6 };
  const advance = (last, [charged, uncharged, queue], at) => {
    const window = { at: at * 3000, seconds: 1, operations: charged + uncharged, bytes: 0, waitedMs: 1000 * queue };
    return advanceDelivery(last, { ...window, charged: charged / 400 }, capacity);
  };
  expect(paceOf(capacity, owed, windows.reduce(advance, { streak: 0 }).room)).toBeCloseTo(pace);
});
