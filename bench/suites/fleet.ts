// Kubectl and the plugin on a large cluster's NodeAllocations, each a copy of one that the agent wrote.
import { dirname, join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import type { Cluster } from "../../test/harness/cluster.ts";
import { run } from "../../test/harness/process.ts";
import { nodeallocDriver } from "../drivers.ts";
import { type Figures, millisecondsFor, type Results } from "../figures.ts";
import { inParallel, quieten, Rig, SETTLE_MS } from "../rig.ts";

const NODES = 5000;
const CLAIMS_ON_EACH = 10;

export async function fleet(cluster: Cluster): Promise<Results> {
  await quieten(cluster);
  const { apiVersion, kind, status } = await Rig.with(
    cluster,
    await nodeallocDriver(cluster, "none"),
    CLAIMS_ON_EACH,
    async (rig) => {
      await rig.holdUpTo(CLAIMS_ON_EACH);
      await sleep(SETTLE_MS);
      return cluster.get("NodeAllocation", rig.nodeName);
    },
  );
  await cluster.deleteAll("NodeAllocation");
  const path = `/apis/${apiVersion}/nodeallocations`;
  const names = Array.from({ length: NODES }, (_, index) => `node-${index}`);
  await inParallel(names, async (name) => {
    const created = JSON.parse(await cluster.request("POST", path, { apiVersion, kind, metadata: { name } }));
    await cluster.request("PUT", `${path}/${name}/status`, { ...created, status });
  });

  const plugin = join(dirname(await cluster.images.bundle()), "kubectl-nodealloc.js");
  const commands = {
    "kubectl get nodeallocations": ["kubectl", "get", "nodeallocations"],
    "kubectl nodealloc top": [plugin, "top"],
  };
  const results = new Map<string, Figures[]>();
  for (const [label, argv] of Object.entries(commands)) {
    let output = "";
    const elapsed = await millisecondsFor(async () => {
      output = await run(argv, { env: cluster.env });
    });
    const nodes = new Set(output.match(/^node-\d+/gm)).size;
    results.set(label, [
      { Seconds: elapsed / 1000, "Nodes shown": nodes, "KiB in each status": JSON.stringify(status).length / 1024 },
    ]);
  }
  return results;
}
