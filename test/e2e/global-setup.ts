import { Cluster } from "../harness/cluster.ts";
import startTestCluster from "../harness/global-setup.ts";
import { CLUSTER_VARIABLE } from "../harness/layout.ts";
import { TARGET_VARIABLE, targetOf } from "./target.ts";

export default async function setup(): Promise<(() => Promise<void>) | undefined> {
  if (process.env[TARGET_VARIABLE]) return undefined;
  const stop = await startTestCluster();
  const cluster = new Cluster(JSON.parse(process.env[CLUSTER_VARIABLE] ?? ""));
  process.env[TARGET_VARIABLE] = JSON.stringify(await targetOf(cluster));
  return stop;
}
