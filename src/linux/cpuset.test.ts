import { join } from "node:path";
import { expect, test } from "vitest";
import { FakeNode } from "../resources/testing/fake-node.ts";
import { silentLogger } from "../support/logger.ts";
import { Cgroups } from "./cgroups.ts";
import { Cpuset } from "./cpuset.ts";
import { EarlierValues } from "./earlier-values.ts";

const PATHS = ["pod/app", "pod/app/own", "pod/app/own/deeper"];

/** Each step is a set for the pod, or a function. Every write is a new agent's. */
async function nestedAfter(own, ...steps) {
  const node = new FakeNode(1);
  const set = (path, cpus) => node.cgroup(`cpuset/${path}`, { "cpuset.cpus": cpus });
  for (const path of ["pod", ...PATHS]) set(path, path.includes("own") ? own : "0-3");
  const stored = () => new EarlierValues(join(node.stateDir, "nested.json"), silentLogger);
  for (const step of steps) {
    if (typeof step === "function") step(set);
    else await new Cpuset(new Cgroups(node.sysfsDir), "cpuset.cpus", stored()).write("pod", step);
  }
  return {
    sets: PATHS.map((path) => node.readCgroup(`cpuset/${path}/cpuset.cpus`)),
    stored: (await stored().all()).size,
  };
}

test.each(["0", "0-1", "1-2", "3", "0-3"])(
  "on cgroup v1, a workload's own set %s comes back as it was",
  async (own) => {
    for (const narrowed of [["0"], ["0-1"], ["0-2", "0", "0,3"]])
      expect(await nestedAfter(own, ...narrowed, "0-3")).toEqual({ sets: ["0-3", own, own], stored: 0 });
  },
);

test("it keeps as much of its set as it can meanwhile", async () => {
  expect((await nestedAfter("1-2", "0-1")).sets).toEqual(["0-1", "1", "1"]);
});

test("a set that the workload changes meanwhile is not put back", async () => {
  const change = (set) => set("pod/app/own/deeper", "0") && set("pod/app/own", "0");
  expect((await nestedAfter("1-3", "0-2", change, "0-3")).sets).toEqual(["0-3", "0", "0"]);
});
