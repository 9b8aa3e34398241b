// A mixed fleet before the real scheduler. Node-a has cgroup v1, so it only caps memory. The other nodes are objects
// with no kubelet, and a pod that is bound to one never runs.
import { readFile } from "node:fs/promises";
import { loadAll } from "js-yaml";
import { afterAll, beforeAll, expect, onTestFinished, test } from "vitest";
import { cpus, disk, memory, nic } from "../../src/workloads/testing/nodes.ts";
import {
  claimTemplate,
  cluster,
  freshNamespace,
  repositoryPath,
  request,
  waitFor,
  workload,
} from "../harness/index.ts";
import { doctor as nodeDoctor, plugin, tryPlugin, why } from "./explain/commands.ts";

const KEY = "nodealloc.test/paper";
const PAPER = { modern: [cpus(2), memory(true), nic(true), disk()], "older-agent": [memory(undefined)] };
const tolerations = [{ key: KEY }, { key: "node.kubernetes.io/not-ready" }].map((each) => ({
  ...each,
  operator: "Exists",
}));
const apply = (...items) =>
  cluster.kubectl(["apply", "-f", "-"], { input: JSON.stringify({ apiVersion: "v1", kind: "List", items }) });

async function addNode(name, devices) {
  // Without a hostname, a node would win the scheduler's score for spreading.
  const labels = { [KEY]: "true", "kubernetes.io/hostname": name };
  const room = { cpu: "16", memory: "32Gi", pods: "10" };
  const node = {
    spec: { taints: [{ key: KEY, effect: "NoSchedule" }] },
    status: { capacity: room, allocatable: room },
  };
  const pool = { name, generation: 1, resourceSliceCount: devices.length };
  await apply(
    { apiVersion: "v1", kind: "Node", metadata: { name, labels }, ...node },
    ...devices.map((device) => ({
      apiVersion: "resource.k8s.io/v1",
      kind: "ResourceSlice",
      metadata: { name: `${name}-${device.name}`, labels },
      spec: { driver: "nodealloc.dev", nodeName: name, pool, devices: [device] },
    })),
  );
}

beforeAll(async () => {
  await cluster.installAgent();
  await cluster.waitDevices(["memory-0"]);
  for (const [name, devices] of Object.entries(PAPER)) await addNode(name, devices);
});

afterAll(() => cluster.kubectl(["delete", "nodes,resourceslices", `--selector=${KEY}`]));

test("a pod from set passes over a node that it prefers but that only caps, unless it accepts a cap", async () => {
  const ns = await freshNamespace();
  // No kubelet confirms the end of a pod on paper.
  onTestFinished(async () => {
    for (const kind of ["deployments", "replicasets"]) await ns.kubectl(["delete", kind, "--all"]);
    for (const node of Object.keys(PAPER))
      await ns.kubectl(["delete", "pods", `--field-selector=spec.nodeName=${node}`, "--force", "--wait=false"]);
  });
  const preference = { matchFields: [{ key: "metadata.name", operator: "In", values: ["node-a"] }] };
  const affinity = { nodeAffinity: { preferredDuringSchedulingIgnoredDuringExecution: [{ weight: 100, preference }] } };
  const anywhere = { spec: { nodeSelector: {}, tolerations, affinity } };
  await ns.apply(
    ...["kept", "capped"].map((name) => workload("Deployment", name, anywhere)),
    ...["here", "waiting"].map((name) => workload("Deployment", name)),
  );
  const set = (name, ...flags) => tryPlugin("set", "-n", ns.name, `deploy/${name}`, "--memory=64Mi", ...flags);
  const [kept, capped, here, refused, pages, doctor] = await Promise.all([
    set("kept", "--cpus=1"),
    set("capped", "--no-guaranteed"),
    set("here"),
    set("waiting", "--guaranteed"),
    tryPlugin("set", "-n", ns.name, "deploy/waiting", "--hugepages=2Mi", "--force", "--dry-run=server", "-o=yaml"),
    plugin("doctor"),
  ]);
  expect(kept).toMatchObject({ code: 0, stderr: expect.stringMatching(/^Note: .* claims and requests 2\.\n$/) });
  expect(capped).toMatchObject({ code: 0, stderr: "" });
  expect(here).toMatchObject({ code: 0, stderr: expect.stringMatching(/memory is only a cap.*On node-a: .*cgroup v/) });
  expect(refused).toMatchObject({ code: 1, stderr: expect.stringMatching(/cannot guarantee.*--no-guaranteed/) });
  expect(pages).toMatchObject({ code: 0, stdout: expect.stringContaining("hugepages-2Mi: 2Mi") });
  expect(doctor).toMatch(/WARN +guarantees +memory: capped on node-a: .*cgroup v/);
  expect((await nodeDoctor("--only=node")).warnings).toContainEqual(
    expect.stringMatching(/^guarantees: memory: capped on this node.*cgroup v/),
  );
  expect((await set("waiting", "--guaranteed", "--force")).code).toBe(0);

  const [template, database] = loadAll(await readFile(repositoryPath("deploy/examples/database.yaml"), "utf8"));
  database.metadata.labels = { app: "database" };
  await ns.apply(template, { ...database, spec: { ...database.spec, tolerations } });
  await ns.kubectl(["scale", "deploy/kept", "deploy/capped", "deploy/waiting", "--replicas=1"]);
  const podOf = async (app) => (await ns.list("Pod", { labelSelector: `app=${app}` }))[0];
  const nodeOf = (app) => waitFor(`a node for ${app}`, async () => (await podOf(app))?.spec.nodeName);
  expect(await Promise.all(["kept", "database", "capped"].map(nodeOf))).toEqual(["modern", "modern", "node-a"]);
  const { metadata } = await waitFor("the pod that insists", () => podOf("waiting"));
  expect(await why(ns, metadata.name, "OnlyCapped")).toMatch(/On node-a: .*cgroup v.*set --no-guaranteed/);

  // The plain spelling of the selector fails on the older agent's device, and that keeps a pod off every node.
  const device = 'device.attributes["nodealloc.dev"].guaranteed';
  const plain = claimTemplate("plain", [request("heap", "memory", { size: "64Mi" }, { device })]);
  await ns.createPod("plain", { claims: [plain], ...anywhere });
  await ns.waitEvent("plain", /no such key: guaranteed/, { timeoutMs: 15_000 });
});
