import { type StartedCluster, startCluster } from "./start-cluster.ts";

// Vitest loads this module once for each project, and two clusters would queue for each other.
const shared = globalThis as { nodeallocCluster?: StartedCluster };

/** Brings up one cluster for all the test files of a run. They find it through the environment. */
export default async function setup(): Promise<(() => Promise<void>) | undefined> {
  if (shared.nodeallocCluster) return undefined;
  const started = await startCluster();
  shared.nodeallocCluster = started;
  process.env.NODEALLOC_TEST_CLUSTER = JSON.stringify(started.cluster.handle);
  return () => started.stop({ keepLogs: Boolean(process.exitCode) });
}
