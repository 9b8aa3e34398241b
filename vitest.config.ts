import { defineConfig } from "vitest/config";
import { BaseSequencer, type Reporter, type TestSpecification } from "vitest/node";
import { changesValues, placeOnGuest } from "./test/harness/test-files.ts";

// These files share one cluster or the machine's two cores, so they run in turn.
const inTurn = (groupOrder: number, timeoutMs: number) => ({
  fileParallelism: false,
  testTimeout: timeoutMs,
  hookTimeout: timeoutMs,
  sequence: { groupOrder },
});
const globalSetup = "test/harness/global-setup.ts";
// The harness keeps no state in its modules, so it is loaded once.
const onCluster = { ...inTurn(3, 240_000), isolate: false, globalSetup, setupFiles: "test/harness/each-file.ts" };
const onGuest = (groupOrder: number, ociRuntime: string) => ({
  ...inTurn(groupOrder, 600_000),
  isolate: false,
  globalSetup,
  setupFiles: "test/harness/each-guest-file.ts",
  env: { NODEALLOC_TEST_NODE: "node-b", NODEALLOC_TEST_OCI_RUNTIME: ociRuntime },
});
const usual = (dir: string) => ({ include: [`test/${dir}/*.test.ts`], exclude: ["**/*.long.test.ts"] });
const long = (dir: string) => ({ include: [`test/${dir}/*.long.test.ts`] });
// The guest's other slow tests run once, under crun, which is the quicker to emulate.
const underRunc = ["user-namespace", "release-upgrade"].map((name) => `test/guest/${name}.long.test.ts`);

/** The default reporter keeps errors until the end, which in a long run is much later, or never. */
const errorsAtOnce: Reporter = {
  onTestCaseResult(test) {
    for (const { message, diff = "" } of test.result().errors ?? [])
      console.error(`${test.fullName}: ${message}\n${diff}`);
  },
};

/** Each change of the chart's values is a rollout, so the files that keep the same ones run back to back. */
class FewestRollouts extends BaseSequencer {
  override async sort(files: TestSpecification[]): Promise<TestSpecification[]> {
    const rank = ({ project, moduleId }: TestSpecification): number =>
      project.name.startsWith("guest") ? placeOnGuest(moduleId).rank : Number(changesValues(moduleId));
    return (await super.sort(files)).sort((a, b) => a.project.name.localeCompare(b.project.name) || rank(a) - rank(b));
  }
}

export default defineConfig({
  test: {
    sequence: { sequencer: FewestRollouts },
    reporters: ["default", errorsAtOnce],
    teardownTimeout: 60_000,
    projects: [
      {
        name: "unit",
        include: ["src/**/*.test.ts", "test/{model,chaos}/*.test.ts"],
        // They get only the CPU time that the cluster's tests leave.
        testTimeout: 600_000,
        maxWorkers: 2,
      },
      { name: "deploy", ...usual("deploy"), testTimeout: 300_000, hookTimeout: 900_000, maxWorkers: 2 },
      { name: "kernel", ...usual("kernel"), ...inTurn(1, 120_000) },
      { name: "kernel-long", ...long("kernel"), ...inTurn(1, 120_000) },
      { name: "e2e", ...usual("e2e"), ...inTurn(2, 240_000), globalSetup: "test/e2e/global-setup.ts" },
      { name: "cluster", ...usual("cluster"), ...onCluster },
      { name: "cluster-long", ...long("cluster"), ...onCluster },
      { name: "guest", ...usual("guest"), ...onGuest(5, "runc") },
      { name: "guest-long", include: underRunc, ...onGuest(5, "runc") },
      {
        name: "guest-crun-long",
        include: ["test/guest/*.test.ts", "test/cluster/memory.long.test.ts"],
        exclude: underRunc,
        ...onGuest(4, "crun"),
      },
      // For a runtime that node-a cannot run.
      {
        name: "runtime",
        include: ["test/cluster/{bandwidth,enforcement-fail-closed,enforcement-nri-off,enforcement-refusals}.test.ts"],
        ...onGuest(6, "crun"),
      },
    ].map((test) => ({ test })),
  },
});
