// Starts a cluster and the agent, shows the node with example pods, and Redis beside a noisy neighbour.

import { readFile } from "node:fs/promises";
import { setTimeout as sleep } from "node:timers/promises";
import { aborted } from "node:util";
import { Command } from "commander";
import { loadAll } from "js-yaml";
import { demoEnvironment, demoTargetOf, exportLines, installWithFloors, PEER } from "../test/e2e/demo-setup.ts";
import { startKind } from "../test/e2e/kind.ts";
import { type Target, TargetCluster } from "../test/e2e/target.ts";
import type { KubeObject } from "../test/harness/api.ts";
import { repositoryPath } from "../test/harness/layout.ts";
import type { TestNamespace } from "../test/harness/namespace.ts";
import { run } from "../test/harness/process.ts";
import { measureRedis, REDIS_SERVER } from "../test/harness/redis.ts";
import { installMissingPackages, obstacleTo } from "../test/harness/requirements.ts";
import { startCluster } from "../test/harness/start-cluster.ts";
import { runInterruptibly } from "./run.ts";

const EXAMPLES = ["memory", "bandwidth"];
const NOISE = `for each in $(seq 8); do timeout 120 sh -c 'while :; do :; done' & done
  exec iperf3 -c ${PEER} -p 5202 -C reno -P 16 -t 120 >/dev/null`;

const options = new Command("npm run demo --")
  .option("--keep", "leave the cluster and the pods running until Ctrl-C")
  .option("--kind", "use kind and Docker, in place of root on Linux")
  .parse()
  .opts<{ keep?: boolean; kind?: boolean }>();

const progress = (message: string): void => console.error(`==> ${message}`);
/** On kind, floors take a second image and more of the host's kernel, so they are left to the tutorial. */
const withFloors = !options.kind || options.keep;

async function startTarget(signal: AbortSignal): Promise<{ target: Target; stop(): Promise<void> }> {
  if (options.kind) return startKind({ progress, signal, tutorial: withFloors });
  await installMissingPackages(["e2e"], progress);
  const obstacle = obstacleTo("e2e");
  if (obstacle) throw new Error(`cannot start a cluster here: ${obstacle}. With Docker, try: npm run demo -- --kind`);
  // This cluster ends with the process, so its start need not be waited for.
  const { cluster, stop } = await untilAborted(startCluster(progress), signal);
  try {
    progress("assembling the agent's image");
    return { target: await demoTargetOf(cluster), stop };
  } catch (error) {
    await stop();
    throw error;
  }
}

function untilAborted<T>(work: Promise<T>, signal: AbortSignal): Promise<T> {
  return Promise.race([work, aborted(signal, work).then(() => Promise.reject(signal.reason))]);
}

async function example(name: string, image: string): Promise<KubeObject[]> {
  const objects = loadAll(await readFile(repositoryPath(`deploy/examples/${name}.yaml`), "utf8")) as KubeObject[];
  for (const container of objects.flatMap(({ spec }) => spec.containers ?? [])) container.image = image;
  return objects;
}

/** `wire` holds the pod that has the machine beyond the wire, from which the client calls. */
async function showRedis(cluster: TargetCluster, wire: TestNamespace): Promise<void> {
  const { nodeName: node, workloadImage: image } = cluster.target;
  const namespace = cluster.namespace("default");
  const labelled = { labels: { "nodealloc.dev/guarantee": "true" }, annotations: { "nodealloc.dev/egress": "200M" } };
  const container = {
    resources: { requests: { cpu: "1", memory: "128Mi" } },
    startupProbe: { tcpSocket: { port: 6379 }, periodSeconds: 1, failureThreshold: 60 },
  };
  const lines = [];
  for (const [what, metadata] of Object.entries({ "a plain pod": {}, "with the label": labelled })) {
    progress(`running Redis, ${what}: alone, and then beside a noisy neighbour`);
    const { status } = await namespace.runPod("redis", {
      node,
      image,
      script: `exec ${REDIS_SERVER}`,
      container,
      metadata,
    });
    const client = `nsenter --net=/run/netns/far redis-benchmark -h ${status.podIP} -t get -c 8`;
    const alone = await measureRedis(wire.inPod("wire"), client, 3);
    await namespace.runPod("noisy", { node, image, script: NOISE });
    const { perSecond, p99Ms } = await measureRedis(wire.inPod("wire"), client, 3);
    const kept = ((100 * perSecond) / alone.perSecond).toFixed(1);
    lines.push(`  ${what}: keeps ${kept}% of its requests a second, and p99 goes from ${alone.p99Ms} to ${p99Ms} ms`);
    await Promise.all(["noisy", "redis"].map((name) => namespace.deletePod(name)));
  }
  console.log(`\nRedis beside 8 busy processes and a flood of its 500 Mbit/s wire:\n${lines.join("\n")}`);
}

async function demonstrate(cluster: TargetCluster, shell: Record<string, string>): Promise<void> {
  const { nodeName, workloadImage } = cluster.target;
  progress("installing the Helm chart");
  const wire = await (withFloors ? installWithFloors(cluster) : cluster.install());
  const env = { ...cluster.env, ...shell };
  const show = async (...args: string[]): Promise<void> =>
    console.log(`\n$ kubectl ${args.join(" ")}\n${await run(["kubectl", ...args], { env })}`);
  const enforced = (count: number): Promise<unknown> =>
    cluster.waitUntil("NodeAllocation", nodeName, ({ status: { claims = [] } }) => {
      return claims.length === count && claims.every(({ state }: KubeObject) => state === "Enforced");
    });

  progress(`running the examples: ${EXAMPLES.join(", ")}`);
  const namespace = cluster.namespace("default");
  for (const name of EXAMPLES) await namespace.apply(...(await example(name, workloadImage)));
  for (const name of EXAMPLES) await namespace.waitReady(name);
  await enforced(EXAMPLES.length);
  await show("logs", "memory");
  await show("get", "nodeallocations");
  await show("nodealloc", "top");
  await show("nodealloc", "usage");
  if (wire) await showRedis(cluster, wire);
  else progress("to see Redis beside a noisy neighbour on kind, add --keep");

  if (options.keep) return;
  progress("deleting the pods");
  await Promise.all(EXAMPLES.map((name) => namespace.deletePod(name)));
  await enforced(0);
  await show("get", "nodeallocations");
}

await runInterruptibly(async (signal) => {
  const { target, stop } = await startTarget(signal);
  try {
    const cluster = new TargetCluster(target);
    const shell = await demoEnvironment(cluster);
    await untilAborted(demonstrate(cluster, shell), signal);
    if (options.keep) {
      progress(
        `up until Ctrl-C. Paste this into another shell, and go on with docs/tutorial.md:\n\n${exportLines(shell)}`,
      );
      await sleep(2 ** 31 - 1, undefined, { signal }).catch(() => {});
    }
    return 0;
  } finally {
    progress("cleaning up");
    await stop();
  }
});
