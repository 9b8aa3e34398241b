// What reaches a granted core of the guest while its host is busy, with quiet cores off and on, and under kubelet's
// static policy.
import { claimTemplate, onNumaNode, type PodOptions, request } from "../../test/harness/builders.ts";
import { Cluster } from "../../test/harness/cluster.ts";
import { hostLoad, interruptsOn, otherThreadsOn, PIN_NIC } from "../../test/harness/core-probe.ts";
import type { Figures, Results } from "../figures.ts";
import { changeCpuPolicy } from "../real-pods.ts";

const CPUS = [4, 5];
const SECONDS = 30;
const SLOW = { timeoutMs: 240_000 };
/** One thread, which prints its own counts when its time is up. */
const SPIN = `trap 'grep -E "ctxt_switches|Cpus_allowed_list" /proc/$$/status; exit' USR1
  (sleep ${SECONDS}; kill -USR1 $$) & while :; do :; done`;
const resources = { limits: { cpu: "2", memory: "64Mi" } };
const claims = [claimTemplate("core", [request("core", "cpu", { cpus: "2" }, onNumaNode(1))])];

export async function quiet(host: Cluster, { runs }: { runs: number }): Promise<Results> {
  const cluster = new Cluster(host.handle, host.guest.name);
  const { guest } = cluster;
  await host.installAgent();
  await guest.boot();
  await guest.sh(PIN_NIC);
  const namespace = await cluster.createNamespace();

  async function measure(options: PodOptions): Promise<Figures[]> {
    const pod = await namespace.runPod("holder", { ...options, node: guest.name, container: { resources } }, SLOW);
    const figures: Figures[] = [];
    while (figures.length < runs) {
      const before = await interruptsOn(guest, CPUS);
      const [counts] = await Promise.all([
        namespace.inPod("holder").sh(SPIN, SLOW),
        guest.sh(hostLoad(SECONDS + 2, 8), SLOW),
      ]);
      const after = await interruptsOn(guest, CPUS);
      if (!counts.includes("\t4-5\n")) throw new Error(`the holder is on other CPUs: ${counts}`);
      figures.push({
        "Other user threads that may run": (await otherThreadsOn(guest, CPUS, pod)).length,
        "Movable interrupts delivered": after.movable - before.movable,
        "Other device interrupts delivered": after.fixed - before.fixed,
        "The holder's involuntary context switches": Number(/nonvoluntary\S+\t(\d+)/.exec(counts)?.[1]),
      });
    }
    await namespace.deletePod("holder");
    return figures;
  }

  const results = new Map<string, Figures[]>();
  for (const [column, quietCores] of Object.entries({ "Quiet cores off": false, "Quiet cores on": true })) {
    console.error(column);
    await cluster.installAgent({ config: { cpu: { quietCores } } });
    await cluster.waitDevices(["cpu-1"], guest.name, SLOW);
    results.set(column, await measure({ claims }));
  }
  console.error("Kubelet's static policy");
  await changeCpuPolicy(guest, { cpuManagerPolicy: "static", reservedSystemCPUs: "0-3" });
  return results.set("Kubelet's static policy", await measure({}));
}
