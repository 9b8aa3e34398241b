import { expect, test } from "vitest";
import { Metrics } from "./metrics.ts";

test("each scrape shows what is read then, and no series for what is not known", async () => {
  const metrics = new Metrics();
  const scrape = async () =>
    (await metrics.registry.metrics()).split("\n").filter((line) => /^(# TYPE )?(a|b_total)\b/.test(line));
  let [a, b] = [
    [],
    [
      ["x", "y", 2n],
      ["x", "z", false],
    ],
  ];
  metrics.add("a", "A.", [], () => a);
  metrics.add("b_total", "B.", ["first", "second"], async () => b);
  const types = ["# TYPE a gauge", "# TYPE b_total counter"];
  expect(await scrape()).toEqual([...types, 'b_total{first="x",second="y"} 2', 'b_total{first="x",second="z"} 0']);
  [a, b] = [0, []];
  expect(await scrape()).toEqual([types[0], "a 0", types[1]]);
});

test("an operation's errors are shown from 0", async () => {
  const metrics = new Metrics();
  const observe = metrics.operations("rpc", "method", ["get", "put"], { duration: "Time.", errors: "Errors." });
  for (const failures of [2, 0, 1]) observe("put", 0.1, failures);
  const text = await metrics.registry.metrics();
  expect(text).toContain('nodealloc_rpc_errors_total{method="get"} 0\nnodealloc_rpc_errors_total{method="put"} 3');
  expect(text).toContain('nodealloc_rpc_duration_seconds_count{method="put"} 3');
});
