// Each cycle has a pod and a claim of its own, or a leak by UID would not show.
import { setTimeout as sleep } from "node:timers/promises";
import type { Cluster } from "../../test/harness/cluster.ts";
import { nodeallocDriver } from "../drivers.ts";
import type { Figures, Results } from "../figures.ts";
import { inParallel, quieten, Rig, SETTLE_MS } from "../rig.ts";
import { scrapeAgent } from "../scrape.ts";

const PARTS = 4;
const BATCH = 50;

export async function leaks(cluster: Cluster, { cycles }: { cycles: number }): Promise<Results> {
  await quieten(cluster);
  return Rig.with(cluster, await nodeallocDriver(cluster, "none"), 1, async (rig) => {
    const cycle = async (): Promise<void> => {
      const claim = await rig.createSpare();
      await rig.start(claim, 0);
      await rig.release(claim);
    };
    const results = new Map<string, Figures[]>();
    let done = 0;
    for (let part = 1; part <= PARTS; part++) {
      // The least of many samples is the heap just after a collection, which is what a leak raises.
      let heap = Number.POSITIVE_INFINITY;
      for (; done < (cycles * part) / PARTS; done += BATCH) {
        await inParallel(Array.from({ length: BATCH }), cycle);
        heap = Math.min(heap, (await scrapeAgent(cluster))("nodealloc_heap_used_bytes"));
      }
      await sleep(SETTLE_MS);
      const metrics = await scrapeAgent(cluster);
      const figures = {
        "Least heap, MiB": heap / 2 ** 20,
        "Resident memory, MiB": rig.driver.residentMiB(),
        "Descriptors, with sockets": rig.driver.descriptors(),
        "Open watches": metrics("nodealloc_api_watches"),
      };
      console.error(`${done} cycles`);
      results.set(`${done} cycles`, [figures]);
    }
    return results;
  });
}
