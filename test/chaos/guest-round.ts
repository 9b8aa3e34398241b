// Only the guest has a kernel of its own, so only there does chaos reach partitions, interrupts and workqueues.
import { setTimeout as sleep } from "node:timers/promises";
import { isDeepStrictEqual } from "node:util";
import { parseCpuList } from "../../src/linux/cpu-list.ts";
import { claimTemplate, container, request } from "../harness/builders.ts";
import { Cluster } from "../harness/cluster.ts";
import { hostMasks, masksOn, otherThreadsOn } from "../harness/core-probe.ts";
import type { Progress } from "../harness/tools.ts";
import { waitFor } from "../harness/wait.ts";
import { planKills } from "./plan.ts";
import { type ChaosOptions, IMPATIENT_KUBELET } from "./round.ts";

export interface GuestReport {
  readonly done: Record<"claims" | "kills" | "damages" | "reloads", number>;
  readonly faults: Record<"disturbed" | "leaked", string[]>;
}

const WORKERS = 2;
const PATIENCE = { timeoutMs: 240_000, intervalMs: 1000 };
const LEFT_IN_CGROUPS = "grep -rs --include=cpuset.cpus.exclusive . /sys/fs/cgroup || true; ls /var/lib/nodealloc/cpu";

/** Churns holders of cores while the agent is killed and loses its records. Each must be alone, and all be given back. */
export async function runGuestChaos(host: Cluster, options: ChaosOptions, progress: Progress): Promise<GuestReport> {
  const cluster = new Cluster(host.handle, host.guest.name);
  const { guest } = cluster;
  await host.installAgent();
  await guest.boot();
  await guest.kubelet.restart({ config: IMPATIENT_KUBELET });
  await cluster.installAgent();
  const namespace = await cluster.createNamespace();
  const atStart = await hostMasks(guest);
  const done = { claims: 0, kills: 0, damages: 0, reloads: 0 };
  const disturbed: string[] = [];
  const deadline = Date.now() + options.timeoutMs;

  async function cycle(index: number): Promise<void> {
    const name = `pod-${index}`;
    // Only a container that references its claim waits for the agent.
    const resources = { claims: [{ name }] };
    const main = container("main", { resources: { ...resources, requests: { cpu: "2" } } });
    const containers = index % 3 === 0 ? [main, container("second", { resources })] : [main];
    const claims = [claimTemplate(name, [request("core", "cpu")])];
    const pod = await namespace.runPod(name, { claims, node: guest.name, spec: { containers } }, PATIENCE);
    const status = await namespace.inPod(name, "main").sh("grep Cpus_allowed_list /proc/self/status");
    const cpus = parseCpuList(status.trim().split("\t")[1] ?? "") ?? [];
    const isAlone = async (): Promise<boolean> => {
      const others = [...(await otherThreadsOn(guest, cpus, pod)), ...(await masksOn(guest, cpus))];
      if (others.length > 0 || cpus.length !== 2) throw new Error(`CPUs ${cpus} also have ${others}`);
      return true;
    };
    await waitFor(`${name} to be alone`, isAlone, PATIENCE).catch((error: unknown) => disturbed.push(String(error)));
    await namespace.delete("Pod", name, { force: index % 4 === 1 });
  }

  let next = 0;
  async function churn(): Promise<void> {
    while (done.claims < options.claims || done.kills < options.kills) {
      if (Date.now() > deadline) throw new Error("the round's time is up");
      await cycle(next++);
      done.claims++;
    }
  }

  async function disrupt(): Promise<void> {
    for (const { delayMs, damage, restart } of planKills(options.seed, options.kills)) {
      const isDue = (): boolean => done.claims >= (done.kills * options.claims) / options.kills;
      await waitFor("pods to make progress", isDue, { timeoutMs: deadline - Date.now() });
      await sleep(4 * delayMs);
      await waitFor("an agent to kill", () => guest.signalAgent("KILL"), PATIENCE);
      if (damage) await guest.sh("rm -f /var/lib/nodealloc/claims/*").then(() => done.damages++);
      if (restart) await guest.sh("systemctl daemon-reload").then(() => done.reloads++);
      progress(`kill ${++done.kills}, ${done.claims} claims`);
    }
  }

  await Promise.all([disrupt(), ...Array.from({ length: WORKERS }, churn)]);
  await namespace.remove();
  const leftovers = async (): Promise<string[]> => [
    ...Object.entries(await hostMasks(guest)).flatMap(([file, value]) => (atStart[file] === value ? [] : file)),
    ...(await guest.sh(LEFT_IN_CGROUPS)).split("\n").filter(Boolean),
  ];
  await waitFor("the node to be clear", async () => isDeepStrictEqual(await leftovers(), []), PATIENCE).catch(() => {});
  return { done, faults: { disturbed, leaked: await leftovers() } };
}
