import { defineConfig } from "vitest/config";

const onCluster = {
  globalSetup: "test/harness/global-setup.ts",
  // The files share one cluster, and some stop parts of it.
  fileParallelism: false,
};

export default defineConfig({
  test: {
    teardownTimeout: 60_000,
    projects: [
      { test: { name: "deploy", include: ["test/deploy/**/*.test.ts"], testTimeout: 300_000, hookTimeout: 900_000 } },
      { test: { name: "unit", include: ["src/**/*.test.ts", "test/{model,chaos}/*.test.ts"], testTimeout: 60_000 } },
      {
        test: {
          name: "kernel",
          include: ["test/kernel/**/*.test.ts"],
          fileParallelism: false,
          testTimeout: 120_000,
          hookTimeout: 120_000,
          sequence: { groupOrder: 1 },
        },
      },
      {
        test: {
          name: "e2e",
          include: ["test/e2e/**/*.test.ts"],
          globalSetup: "test/e2e/global-setup.ts",
          fileParallelism: false,
          testTimeout: 240_000,
          hookTimeout: 240_000,
          sequence: { groupOrder: 2 },
        },
      },
      {
        test: {
          ...onCluster,
          name: "cluster",
          include: ["test/cluster/**/*.test.ts"],
          setupFiles: "test/harness/each-file.ts",
          testTimeout: 240_000,
          hookTimeout: 240_000,
          sequence: { groupOrder: 3 },
        },
      },
      {
        test: {
          ...onCluster,
          name: "guest",
          include: ["test/guest/**/*.test.ts"],
          setupFiles: "test/harness/each-guest-file.ts",
          env: { NODEALLOC_TEST_NODE: "node-b" },
          testTimeout: 600_000,
          hookTimeout: 600_000,
          sequence: { groupOrder: 4 },
        },
      },
    ],
  },
});
