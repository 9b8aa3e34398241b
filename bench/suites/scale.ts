// How the agent's costs grow with the claims that it holds.
import { setTimeout as sleep } from "node:timers/promises";
import type { Cluster } from "../../test/harness/cluster.ts";
import { waitFor } from "../../test/harness/wait.ts";
import { nodeallocDriver } from "../drivers.ts";
import { type Figures, median, type Results } from "../figures.ts";
import { quieten, Rig, SETTLE_MS } from "../rig.ts";
import { scrapeAgent } from "../scrape.ts";
import { meterSteal, STOLEN } from "../steal.ts";

const LEVELS = [250, 1000, 2500];
const SAMPLES = 60;

export async function scale(cluster: Cluster): Promise<Results> {
  await quieten(cluster);
  return Rig.with(cluster, await nodeallocDriver(cluster, "none"), Math.max(...LEVELS) + 1, async (rig) => {
    const results = new Map<string, Figures[]>();
    for (const held of LEVELS) {
      console.error(`${held} claims`);
      await rig.holdUpTo(held);
      await sleep(SETTLE_MS);
      const stolen = meterSteal();
      const prepares: number[] = [];
      while (prepares.length < SAMPLES) {
        const claim = await rig.createSpare();
        rig.kubelet.record([...rig.held, claim]);
        prepares.push(await rig.start(claim));
        await rig.release(claim);
      }
      rig.kubelet.record(rig.held);
      await rig.restart();
      await waitFor("the watches", async () => (await scrapeAgent(cluster))("nodealloc_api_watches") > held);
      await sleep(SETTLE_MS);
      const figures = {
        "Prepare, ms": median(prepares),
        "Restart until registered, ms": rig.startMs,
        "Resident memory after it, MiB": rig.driver.residentMiB(),
        [STOLEN]: stolen(),
      };
      results.set(`${held} claims`, [figures]);
    }
    return results;
  });
}
