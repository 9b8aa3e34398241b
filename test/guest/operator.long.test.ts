// The label's promise, for a pod that only an operator may change.
import { expect, onTestFinished, test } from "vitest";
import { controllerPods, waitForController } from "../harness/agent.ts";
import { AGENT_NAMESPACE, cluster, freshNamespace } from "../harness/index.ts";
import { Wire } from "../harness/wire.ts";
import { DATABASE, startOperator } from "../operator/operator.ts";
import { addWire, EGRESS, expectOnlyTheHolderToKeep, installForWire, sending } from "./contests.ts";
import { SLOW } from "./huge-pages.ts";

const LABEL = "nodealloc.dev/guarantee";
const FIRST = { requests: { cpu: "2", memory: "256Mi" } };
const SECOND = { requests: { cpu: "4", memory: "320Mi" } };

async function expectGuaranteed(ns, { requests }) {
  const { results } = (await ns.claimOf("holder")).status.allocation.devices;
  const amounts = Object.assign({}, ...results.map(({ consumedCapacity }) => consumedCapacity));
  expect(amounts).toMatchObject({ cpus: requests.cpu, size: requests.memory, egress: EGRESS });
  // The NIC is on NUMA node 1, and the scheduler would try node 0 first.
  expect(results.map(({ device }) => device)).toEqual(["cpu-1", "memory-1", `nic-${Wire.NIC}`]);
  const statuses = async () => (await ns.guarantees("holder")).map(({ status }) => status);
  await expect.poll(statuses, { timeout: 60_000, interval: 500 }).toEqual(["True", "True", "True"]);
}

async function restartController() {
  const ours = cluster.namespace(AGENT_NAMESPACE);
  await waitForController(ours);
  for (const { metadata } of await controllerPods(ours)) await ours.deletePod(metadata.name);
  await waitForController(ours);
}

test("an operator's pod with the label keeps its cores, memory and bandwidth, and its twin without does not", async () => {
  await addWire();
  await installForWire();
  const ns = await freshNamespace();
  onTestFinished(await startOperator(cluster, ns, sending));
  const database = (name, spec) => ({ ...DATABASE, metadata: { name }, spec: { ...spec, resources: FIRST } });
  const asking = { labels: { [LABEL]: "true" }, annotations: { "nodealloc.dev/egress": EGRESS } };
  await ns.apply(database("holder", asking), database("plain"));
  await ns.createPod("noisy", sending("noisy"));
  const [first] = await Promise.all(["holder", "plain", "noisy"].map((name) => ns.waitReady(name, SLOW)));

  // Only the custom resource counts: the operator undoes an edit of the pod.
  await ns.patch("Pod", "plain", { metadata: { labels: asking.labels } });
  await ns.waitUntil("Pod", "plain", ({ metadata }) => !metadata.labels[LABEL]);

  await expectGuaranteed(ns, FIRST);
  await restartController();
  await expectOnlyTheHolderToKeep(ns, "holder", 2);
  await expectGuaranteed(ns, FIRST);
  const containerId = ({ status }) => status.containerStatuses[0].containerID;
  expect(containerId(await ns.get("Pod", "holder"))).toBe(containerId(first));

  // No template has this size yet, so the new controller has to make one.
  await ns.patch(DATABASE, "holder", { spec: { resources: SECOND } });
  await ns.waitUntil("Pod", "holder", ({ metadata }) => metadata.uid !== first.metadata.uid, SLOW);
  await ns.waitReady("holder", SLOW);
  await expectGuaranteed(ns, SECOND);
  await expectOnlyTheHolderToKeep(ns, "holder", 4);
});
