import { CLUSTER_VARIABLE } from "./layout.ts";
import { startCluster } from "./start-cluster.ts";

/** Brings up one cluster for all the test files of a run, unless another project or `npm test` has done so. */
export default async function setup(): Promise<(() => Promise<void>) | undefined> {
  if (process.env[CLUSTER_VARIABLE]) return undefined;
  const started = await startCluster();
  process.env[CLUSTER_VARIABLE] = JSON.stringify(started.cluster.handle);
  return () => started.stop({ keepLogs: Boolean(process.exitCode) });
}
