import { defineConfig } from "vitest/config";

// These files share one cluster or the machine's two cores, so they run in turn.
const inTurn = (groupOrder: number, timeoutMs: number) => ({
  fileParallelism: false,
  testTimeout: timeoutMs,
  hookTimeout: timeoutMs,
  sequence: { groupOrder },
});
const globalSetup = "test/harness/global-setup.ts";
const onCluster = { ...inTurn(3, 240_000), globalSetup, setupFiles: "test/harness/each-file.ts" };
const onGuest = {
  ...inTurn(4, 600_000),
  globalSetup,
  setupFiles: "test/harness/each-guest-file.ts",
  env: { NODEALLOC_TEST_NODE: "node-b" },
};
const usual = (dir: string) => ({ include: [`test/${dir}/*.test.ts`], exclude: ["**/*.long.test.ts"] });
const long = (dir: string) => ({ include: [`test/${dir}/*.long.test.ts`] });

export default defineConfig({
  test: {
    teardownTimeout: 60_000,
    projects: [
      { name: "unit", include: ["src/**/*.test.ts", "test/{model,chaos}/*.test.ts"], testTimeout: 60_000 },
      { name: "deploy", ...usual("deploy"), testTimeout: 300_000, hookTimeout: 900_000 },
      { name: "kernel", ...usual("kernel"), ...inTurn(1, 120_000) },
      { name: "kernel-long", ...long("kernel"), ...inTurn(1, 120_000) },
      { name: "e2e", ...usual("e2e"), ...inTurn(2, 240_000), globalSetup: "test/e2e/global-setup.ts" },
      { name: "cluster", ...usual("cluster"), ...onCluster },
      { name: "cluster-long", ...long("cluster"), ...onCluster },
      { name: "guest", ...usual("guest"), ...onGuest },
      { name: "guest-long", ...long("guest"), ...onGuest },
    ].map((test) => ({ test })),
  },
});
