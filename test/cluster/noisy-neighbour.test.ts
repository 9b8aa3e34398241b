import { load } from "js-yaml";
import { expect, test } from "vitest";
import { cluster, freshNamespace, pod } from "../harness/index.ts";
import { askWhy, plugin } from "./explain/commands.ts";

const SOON = { timeout: 60_000, interval: 100 };
const spin = (count) =>
  `trap exit TERM; for n in $(seq ${count}); do timeout 200 sh -c 'while :; do :; done' & done; wait`;

test("one command finds a slow pod's noisy neighbour, and the pod recovers by its advice", async () => {
  await cluster.installAgent();
  await cluster.waitDevices(["cpu-0"]);
  const [ns, others] = await Promise.all([freshNamespace(), freshNamespace()]);
  const cpus = (await cluster.get("Node", "node-a")).status.capacity.cpu;
  const requesting = (cpu) => ({ resources: { requests: { cpu } } });
  // The runtime starts a container with the container's own weight, which beside the noisy pod takes minutes.
  await ns.runPod("slow", { script: spin(1), container: requesting("10m") });
  await others.runPod("noisy", { script: spin(Math.min(4 * cpus, 64)), container: requesting("600m") });
  const usage = async (...args) => JSON.parse(await plugin("usage", "--all-pods", "-o", "json", ...args)).items;
  const heaviest = async (by) => (await usage("-A", "--node=node-a", `--sort-by=${by}`))[0].pod;
  await expect.poll(() => heaviest("cpu"), SOON).toBe("noisy");
  const [before, ...more] = await usage("-n", ns.name, "--window=2s");
  expect([before.pod, more]).toEqual(["slow", []]);
  expect(before.figures).toMatchObject({
    cpu_wait: expect.toSatisfy((share) => share > 0.5),
    memory_used_bytes: expect.toSatisfy((bytes) => bytes > 0),
    egress_used_bits_per_second: expect.any(Number),
    tcp_retransmits_per_second: 0,
  });
  const { items } = JSON.parse(await plugin("top", "node-a", "-o", "json"));
  expect(items.find(({ name }) => name === "cpu-0").busy.cpus).toBeGreaterThan(0.7);

  const [finding, advice] = (await askWhy("slow", "-n", ns.name, "--window=2s")).split(/^What would help: .*\n/m);
  expect(finding).toMatch(new RegExp(`short of cpus.*heaviest other users of the CPUs: ${others.name}/noisy `, "s"));
  const local = ["patch", "--local", "--filename=-", "--output=json", "--patch", advice];
  const advised = await ns.kubectl(local, { input: JSON.stringify(pod("advised", { script: spin(1) })) });
  expect(load(advice).metadata.labels).toEqual({ "nodealloc.dev/guarantee": "true" });
  await ns.deletePod("slow");
  await ns.apply(JSON.parse(advised));
  await ns.waitGuaranteed("advised", "True", { device: "cpu" });

  // Node-a shares its kernel, so the machine's other processes may still run on that core.
  const used = async () => (await usage("-n", ns.name, "--window=2s"))[0]?.figures?.cpus_used;
  await expect.poll(used, SOON).toBeGreaterThan(Math.max(0.5, 3 * before.figures.cpus_used));
  expect(await askWhy("advised", "-n", ns.name)).not.toContain("noisy");
});
