// What pods pay: under the real kubelet with claims, and in the NRI handlers without.

import { randomUUID } from "node:crypto";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { ScriptedRuntime } from "../../src/runtime/nri/testing/scripted-runtime.ts";
import { claimTemplate, pod, request } from "../../test/harness/builders.ts";
import type { Cluster } from "../../test/harness/cluster.ts";
import { shellWords } from "../../test/harness/process.ts";
import { waitFor } from "../../test/harness/wait.ts";
import { nodeallocDriver } from "../drivers.ts";
import { type Figures, median, millisecondsFor, type Results } from "../figures.ts";
import { Rig, SETTLE_MS } from "../rig.ts";
import { LOOP_DELAY, loopDelayMs, scrapeAgent } from "../scrape.ts";
import { meterSteal, STOLEN } from "../steal.ts";

const PODS = 40;
const CPU_SECONDS = "process_cpu_seconds_total";
const HANDLER_SAMPLES = 100;
const memory = request("heap", "memory", { size: "64Mi" });
const nic = request("nic", "bandwidth", { egress: "10M", ingress: "10M" });
const PLAIN = "No claim";
const memoryOnly = [claimTemplate("memory", [memory])];
const both = [claimTemplate("both", [memory, nic])];
/** The last two show what a claim takes before anything is enforced. */
const COLUMNS = [
  { label: PLAIN, enforcement: "required", claims: [] },
  { label: "Memory", enforcement: "required", claims: memoryOnly },
  { label: "Memory and bandwidth", enforcement: "required", claims: both },
  { label: "Memory, only counted", enforcement: "none", claims: memoryOnly },
  { label: "Both, only counted", enforcement: "none", claims: both },
];

export async function pods(cluster: Cluster, { runs }: { runs: number }): Promise<Results> {
  await cluster.node.kubelet.restart({ config: { syncFrequency: "1m" } });
  await letKubeletReadClaims(cluster);
  const results = new Map<string, Figures[]>(COLUMNS.map(({ label }) => [label, []]));
  let installed: string | undefined;
  for (let run = 1; run <= runs; run++) {
    for (const { label, enforcement, claims } of COLUMNS) {
      if (installed !== enforcement) {
        await cluster.installAgent({ config: { enforcement } });
        await cluster.waitDevices(["memory-0", "nic-uplink0"]);
        installed = enforcement;
      }
      await sleep(SETTLE_MS);
      console.error(`run ${run} of ${runs}: ${label}`);
      const stolen = meterSteal();
      results.get(label)?.push({ ...(await startTogether(cluster, claims)), [STOLEN]: stolen() });
    }
  }
  await cluster.installAgent({ nodeSelector: { "example.com/absent": "true" } }, { wait: false });
  await waitFor("the agent to stop", async () => (await cluster.node.agentPids()).length === 0);
  results.get(PLAIN)?.push({ "One pod's time in the NRI handlers, ms": await timeInHandlers(cluster) });
  return results;
}

/** In a burst the node authorizer can lag behind a binding. It then refuses kubelet the claim, which costs a minute. */
async function letKubeletReadClaims(cluster: Cluster): Promise<void> {
  const name = "kubelet-reads-claims";
  await cluster.kubectl(["create", "clusterrole", name, "--verb=get", "--resource=resourceclaims.resource.k8s.io"]);
  await cluster.kubectl(["create", "clusterrolebinding", name, `--clusterrole=${name}`, "--group=system:nodes"]);
}

async function startTogether(cluster: Cluster, claims: typeof memoryOnly): Promise<Figures> {
  const namespace = await cluster.createNamespace();
  const running = async (): Promise<boolean> =>
    (await namespace.list("Pod", { fieldSelector: "status.phase!=Running" })).length === 0;
  await namespace.apply(...claims);
  // A scrape starts the event loop's figures afresh.
  const before = await scrapeAgent(cluster);
  const elapsed = await millisecondsFor(async () => {
    await Promise.all(Array.from({ length: PODS }, (_, index) => namespace.apply(pod(`pod-${index}`, { claims }))));
    await waitFor("the pods to run", running, { timeoutMs: 300_000 });
  });
  const after = await scrapeAgent(cluster);
  await namespace.remove();
  // Its teardown would otherwise fall into the next column's time.
  await cluster.waitGone("Namespace", namespace.name);
  return {
    [`${PODS} pods until Running, s`]: elapsed / 1000,
    [LOOP_DELAY]: loopDelayMs(after),
    "Agent's CPU time, without its children, s": after(CPU_SECONDS) - before(CPU_SECONDS),
  };
}

/** The real runtime does not say how long a plugin took, so a scripted one sends the events of a pod's start. */
async function timeInHandlers(cluster: Cluster): Promise<number> {
  const runtime = new ScriptedRuntime(join(cluster.runDir, "nri.sock"));
  await runtime.listen();
  const accepted = runtime.accept();
  const agent = await nodeallocDriver(cluster, "required");
  const spec = { ...agent, command: `${agent.command} --nri-socket ${shellWords([runtime.socketPath])}` };
  const startPod = async (): Promise<void> => {
    const sandbox = { id: randomUUID(), uid: randomUUID(), name: "plain", namespace: "default" };
    const container = { id: randomUUID(), podSandboxId: sandbox.id, name: "main" };
    await runtime.tell("RunPodSandbox", { pod: sandbox });
    await runtime.createContainer({ pod: sandbox, container });
    await runtime.tell("PostStartContainer", { pod: sandbox, container });
  };
  return Rig.with(cluster, spec, 1, async () => {
    await accepted;
    const times: number[] = [];
    while (times.length < HANDLER_SAMPLES) times.push(await millisecondsFor(startPod));
    return median(times);
  }).finally(() => runtime.close());
}
