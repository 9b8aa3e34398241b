// Fio on the guest's throttled disk beside each kind of flood, without a floor and with one.
import { setTimeout as sleep } from "node:timers/promises";
import type { Cluster } from "../../test/harness/cluster.ts";
import {
  diskPod,
  diskSettings,
  FIO_IN_POD,
  FLOODS,
  flood,
  iopsIn,
  job,
  randomReads,
} from "../../test/harness/disk-load.ts";
import type { Machine } from "../../test/harness/machine.ts";
import { waitFor } from "../../test/harness/wait.ts";
import type { Figures, Results } from "../figures.ts";
import { onGuestWithDisks } from "../real-pods.ts";

const SLOW = { timeoutMs: 600_000 };
const [WARM_UP_MS, SECONDS] = [6000, 8];
const [HALF, FIFTH] = [200, 64];
/** As a database's log is written. */
const SYNCED_WRITES = "--filename=/mnt/fast/data --rw=randwrite --bs=4k --fsync=1 --numjobs=4 --group_reporting";

const named = (prefix: string, count: number): string[] => Array.from({ length: count }, (_, at) => `${prefix}-${at}`);

export async function disk(host: Cluster, { runs }: { runs: number }): Promise<Results> {
  const cluster = await onGuestWithDisks(host);
  const { guest } = cluster;
  const namespace = await cluster.createNamespace();
  const fioOn = (machine: Machine): string => (machine === guest ? "fio" : FIO_IN_POD);

  async function start(names: readonly string[], iops?: number): Promise<Machine[]> {
    await Promise.all(names.map((name) => namespace.runPod(name, diskPod(iops), SLOW)));
    for (const name of iops ? names : []) await namespace.waitGuaranteed(name, "True", SLOW);
    return names.map((name) => namespace.inPod(name));
  }

  /** With several pods, it is the least of them. All start at one moment, since fio takes a while to load. */
  async function measure(pods: readonly Machine[], load: string): Promise<number> {
    const allReady = `[ $(ls /mnt/slow | grep -c ready-) = ${pods.length} ]`;
    const together = `--exec_prerun='touch /mnt/slow/ready-$HOSTNAME; until ${allReady}; do sleep 0.3; done'`;
    const script = `cd /tmp; ${FIO_IN_POD} ${job(load, SECONDS)} ${pods.length > 1 ? together : ""}`;
    const results = await Promise.all(pods.map(async (pod) => iopsIn(await pod.sh(script, SLOW))));
    await guest.sh("rm -f /mnt/slow/ready-*");
    return Math.min(...results);
  }

  const noRuns = (): Figures[] => Array.from({ length: runs }, () => ({}));
  const results = new Map(["No floor", "Floor"].map((column) => [column, noRuns()]));
  async function record(column: string, row: string, pods: readonly Machine[], load = randomReads(4)): Promise<void> {
    for (const figures of results.get(column) ?? []) {
      figures[row] = await measure(pods, load);
      console.error(`${column}, ${row}: ${figures[row]}`);
    }
  }

  async function beside(machines: readonly Machine[], load: string, work: () => Promise<void>): Promise<void> {
    const ends = await Promise.all(machines.map((machine) => flood(machine, load, fioOn(machine))));
    await sleep(WARM_UP_MS);
    await work();
    await Promise.all(ends.map((end) => end()));
    await guest.sh("rm -f /mnt/fast/flood-*; sync", SLOW);
  }

  async function remove(names: readonly string[]): Promise<void> {
    await Promise.all(names.map((name) => namespace.deletePod(name)));
    await waitFor("the floors to go", async () => (await diskSettings(guest)).length === 0, SLOW);
  }

  const neighbour = await start(["neighbour"]);
  for (const [column, iops] of [["Floor", HALF], ["No floor"]] as const) {
    const one = await start(["one"], iops);
    await record(column, "Another pod, while it is idle", neighbour);
    await record(column, "Alone", one);
    for (const [name, load] of Object.entries(FLOODS)) {
      await beside(neighbour, load, async () => {
        await record(column, `Beside ${name.toLowerCase()}`, one);
        if (name === "Buffered writes") await record(column, "Writing and syncing beside those", one, SYNCED_WRITES);
      });
    }
    await record(column, "Writing and syncing alone", one, SYNCED_WRITES);
    await beside([guest], randomReads(64), () => record(column, "Beside the host's reads", one));
    await beside(one, randomReads(64), async () => {
      await record(column, "Another pod, while it floods", neighbour);
    });
    await remove(["one"]);
  }

  await beside(await start(named("busy", 20)), randomReads(8), async () => {
    for (const [column, iops] of [["No floor"], ["Floor", FIFTH]] as const) {
      await record(column, "The least of five, beside 20 busy pods", await start(named("five", 5), iops));
      await remove(named("five", 5));
    }
  });
  await namespace.remove();
  return results;
}
