import { beforeAll, expect, test } from "vitest";
import { probeRuntime } from "../../src/runtime/nri/client.ts";
import { claim, claimTemplate, cluster, condition, container, freshNamespace, waitFor } from "../harness/index.ts";
import {
  BANDWIDTH,
  enforcementEvents,
  MEMORY,
  MIB,
  mainOf,
  memoryLimitOf,
  resizeMain,
  restartMain,
  sendsCapped,
  UNREFERENCED,
  UNTIL_TOLD,
  waitEnforced,
} from "./enforcement/observations.ts";

beforeAll(async () => {
  await cluster.installAgent();
  await cluster.waitDevices(["memory-0", "nic-uplink0"]);
});

test("limits hold from the start, and through a restart of the container", async () => {
  const ns = await freshNamespace();
  const claims = [claimTemplate("both", [MEMORY, BANDWIDTH])];
  await ns.runPod("app", {
    claims,
    script: UNTIL_TOLD,
    container: { securityContext: { runAsUser: 1000 } },
  });
  const app = ns.inPod("app");
  expect(await app.sh("echo $NODEALLOC_BOTH_MEM_SIZE $NODEALLOC_BOTH_NIC_EGRESS")).toBe(`${64 * MIB} 20000000\n`);
  expect(JSON.parse(await app.readFile("/run/nodealloc/both/mem.json")).grants).toMatchObject([{ device: "memory-0" }]);
  expect(await app.sh("echo lost >/dev/null; stat -c '%t:%T %a' /dev/null")).toBe("1:3 666\n");
  expect(await sendsCapped(ns, "app")).toBe(true);
  await waitEnforced(ns, "app");
  expect(await memoryLimitOf(ns, "app")).toBe(64 * MIB);

  await restartMain(ns, "app");
  expect(await memoryLimitOf(ns, "app")).toBe(64 * MIB);
  expect(await enforcementEvents(ns, "app")).toEqual([]);
});

test("a resize cannot lift a container above its grant", async () => {
  const ns = await freshNamespace();
  const resources = { claims: [], requests: { memory: "32Mi" }, limits: { memory: "48Mi" } };
  // It makes the pod's request cover the grant.
  const initContainers = [container("init", { command: ["true"], resources: { requests: { memory: "64Mi" } } })];
  await ns.runPod("app", {
    claims: [claimTemplate("mem", [MEMORY])],
    container: { resources },
    spec: { initContainers },
  });
  expect(await memoryLimitOf(ns, "app")).toBe(48 * MIB);

  await resizeMain(ns, "app", { limits: { memory: "200Mi" } });
  await waitFor("the resize", async () => (await memoryLimitOf(ns, "app")) !== 48 * MIB, { timeoutMs: 30000 });
  expect(await memoryLimitOf(ns, "app")).toBe(64 * MIB);
  await ns.waitEvent("app", /^MemoryLimitLowered: /);
  expect(await enforcementEvents(ns, "app")).toEqual([]);
});

test("a pod whose containers do not reference its claim is limited too; one that copies markers gets nothing", async () => {
  const ns = await freshNamespace();
  await ns.runPod("owner", { claims: [claimTemplate("both", [MEMORY, BANDWIDTH])], container: UNREFERENCED });
  expect([await memoryLimitOf(ns, "owner"), await sendsCapped(ns, "owner")]).toEqual([64 * MIB, true]);
  await waitEnforced(ns, "owner");

  const { uid } = (await ns.claimOf("owner")).metadata;
  const spec = JSON.parse(await cluster.node.readFile(`/var/run/cdi/nodealloc.dev-claim_${uid}.json`));
  const edits = spec.devices[0].containerEdits;
  const env = edits.env.map((entry) => entry.split("=")).map(([name, value]) => ({ name, value }));
  await ns.createPod("copies-mount", {
    container: { volumeMounts: [{ name: "marker", mountPath: edits.mounts[0].containerPath }] },
    spec: { volumes: [{ name: "marker", hostPath: { path: edits.mounts[0].hostPath } }] },
  });
  await ns.runPod("copies-variables", { container: { env } });

  expect(await memoryLimitOf(ns, "copies-variables")).not.toBe(64 * MIB);
  expect(await sendsCapped(ns, "copies-variables")).toBe(false);
  expect(await ns.inPod("copies-variables").exists("/run/nodealloc")).toBe(false);
  const copier = await ns.waitUntil("Pod", "copies-mount", (pod) => mainOf(pod)?.state.waiting?.message);
  expect(mainOf(copier).state.waiting).toMatchObject({
    reason: "CreateContainerError",
    message: expect.stringContaining(uid),
  });
});

test("after containerd restarts, new pods are limited, and drift in old ones is repaired and reported", async () => {
  const ns = await freshNamespace();
  const claimsOf = (pod) => [claimTemplate("mem", [MEMORY]), claim(`${pod}-net`, [BANDWIDTH])];
  const old = await ns.runPod("old", { claims: claimsOf("old") });
  await waitEnforced(ns, "old");
  const slices = async () =>
    (await cluster.list("ResourceSlice", { fieldSelector: "spec.nodeName=node-a" }))
      .map(({ metadata }) => metadata.uid)
      .sort();
  const [agent, slicesBefore] = [await cluster.node.agentPid(), await slices()];

  await cluster.node.runtime.restart();
  await ns.runPod("new", { claims: claimsOf("new") });
  expect(await memoryLimitOf(ns, "new")).toBe(64 * MIB);
  await waitEnforced(ns, "new");
  expect([await cluster.node.agentPid(), await slices()]).toEqual([agent, slicesBefore]);
  expect(await enforcementEvents(ns, "old")).toEqual([]);

  const id = mainOf(old).containerID.replace("containerd://", "");
  const route = JSON.parse(await cluster.node.exec(["ip", "-json", "route", "get", old.status.podIP]));
  await cluster.node.sh(`
    runc --root /run/containerd/runc/k8s.io update --memory ${200 * MIB} --memory-swap ${200 * MIB} ${id}
    tc filter del dev ${route[0].dev} ingress
  `);
  await ns.waitEvent("old", /^DriftRepaired: claim \S+\/old-mem-/);
  await ns.waitEvent("old", /^DriftRepaired: claim \S+\/old-net:/);
  expect([await memoryLimitOf(ns, "old"), await sendsCapped(ns, "old")]).toEqual([64 * MIB, true]);

  // The restarted runtime says nothing when this sandbox stops.
  const { uid } = (await ns.claimOf("old")).metadata;
  await ns.deletePod("old");
  expect(await cluster.node.exists(`/var/lib/nodealloc/claims/${uid}.json`)).toBe(false);
});

test("the probe lists live sandboxes, not those of finished pods, and leaves the agent connected", async () => {
  const ns = await freshNamespace();
  const claims = [claimTemplate("mem", [MEMORY])];
  await ns.createPod("done", { script: "true", spec: { restartPolicy: "Never" } });
  await ns.runPod("live");
  await ns.waitUntil("Pod", "done", (pod) => {
    return pod.status.phase === "Succeeded" && condition(pod, "PodReadyToStartContainers").status === "False";
  });

  const { runtime, sandboxes } = await probeRuntime(`/proc/${cluster.handle.initPid}/root/run/nri/nri.sock`, 60_000);
  expect(runtime.name).toBe("containerd");
  expect(sandboxes.filter(({ pod }) => pod.namespace === ns.name)).toMatchObject([
    { pod: { name: "live" }, networkNamespace: expect.stringContaining("netns") },
  ]);
  await ns.runPod("after", { claims });
  expect(await memoryLimitOf(ns, "after")).toBe(64 * MIB);
});
