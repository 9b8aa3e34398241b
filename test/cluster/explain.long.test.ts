// `kubectl nodealloc` and `nodealloc doctor`, as built, on faults that are real.

import { load } from "js-yaml";
import { afterAll, beforeAll, expect, onTestFinished, test } from "vitest";
import {
  AGENT_NAMESPACE,
  claim,
  claimTemplate,
  cluster,
  freshNamespace,
  pod,
  request,
  waitFor,
} from "../harness/index.ts";
import { installOtherDriver, OTHER_DRIVER } from "../other-driver/index.ts";
import { askWhy, doctor, parseReport, plugin, tryPlugin, why } from "./explain/commands.ts";

const { node } = cluster;
const bandwidth = (name, egress) => claim(name, [request("nic", "bandwidth", { egress })]);

beforeAll(async () => {
  await cluster.installAgent();
  await cluster.waitDevices(["memory-0", "nic-uplink0"]);
});

afterAll(() => cluster.restore());

test("doctor passes a healthy cluster and node, from the host and from the agent's pod", async () => {
  // A new agent's pod is Ready before the agent has taken over.
  await expect.poll(async () => (await doctor()).failures, { timeout: 60_000, interval: 500 }).toEqual([]);
  const report = await doctor();
  expect(report).toMatchObject({ failures: [], skipped: [] });
  expect(report.passed.join(" ")).toBe(
    "api-server versions feature-gate autoscaler rbac crd device-classes admission-policy label agents guarantees rollout pods kubelet cdi nri cpus cgroups tc floors",
  );
  const exec = ["exec", "-n", AGENT_NAMESPACE, "daemonset/nodealloc", "--", "nodealloc", "doctor", "-o", "json"];
  const inPod = parseReport(await cluster.tryKubectl(exec));
  expect(inPod.failures).toEqual([]);
  expect(inPod.passed).toEqual(expect.arrayContaining(["feature-gate", "rbac", "agents", "nri", "cgroups"]));

  expect((await doctor("--only", "node", "--cdi-dir", "/elsewhere")).failures).toEqual([
    expect.stringMatching(/^cdi: containerd reads CDI files from .*, not from \/elsewhere Set --cdi-dir/),
  ]);
});

test("a full device: top and claims show the holder, and why and doctor name it", async () => {
  const namespace = await freshNamespace();
  await namespace.runPod("holder", { claims: [bandwidth("most", "9G")] });
  await namespace.createPod("late", { claims: [bandwidth("more", "1G")] });
  await namespace.createPod("greedy", { claims: [bandwidth("too-much", "40G")] });
  await namespace.createPod("typo", { claims: [claim("typo", [request("nic", "bandwith")])] });
  await namespace.apply(pod("early", { claims: [bandwidth("unmade", "1G")] }));

  expect(await why(namespace, "holder", "Enforced")).toContain("the kernel enforces most");
  const full = `nic-uplink0 on node-a has 400M of egress free where 1G is asked, and is held by ${namespace.name}/most`;
  expect(await askWhy("pod/late", "-n", namespace.name)).toMatch(
    new RegExp(`^Pod ${namespace.name}/late is pending because .*${full}\\.\nWhat to do: .*\n$`),
  );
  const { warnings } = parseReport(await tryPlugin("doctor", "-o", "json"));
  expect(warnings.filter((line) => line.startsWith("pods: "))).toHaveLength(4);
  for (const text of [
    full,
    "no device gives one claim more than 9400M",
    "DeviceClass bandwith.",
    "claim unmade does not exist",
  ]) {
    expect(warnings.join("\n")).toContain(text);
  }

  expect(await plugin("top", "node-a")).toMatch(
    /nic-uplink0 +egress \(\w+\) +\[#{19}\.\] +95% +9G +9\.4G +1 +PartlyAllocated/,
  );
  expect(await plugin("claims", "-A", "--no-headers", "--state", "enforced")).toMatch(
    new RegExp(
      `^${namespace.name} +most +node-a +Enforced +holder +nodealloc.dev/nic-uplink0\\(egress=9G\\) +guaranteed +-\n$`,
    ),
  );
  expect(load(await plugin("claims", "-n", namespace.name, "-o", "yaml")).items).toMatchObject([
    { name: "most", node: "node-a" },
  ]);
  expect(await tryPlugin("claims", "-A", "--driver", OTHER_DRIVER)).toMatchObject({
    stdout: "",
    stderr: "No claims found.\n",
  });

  // Someone with rights in one namespace only.
  await namespace.kubectl(["create", "role", "own", "--verb=get,list", "--resource=pods,resourceclaims,events"]);
  await namespace.kubectl(["create", "rolebinding", "own", "--role=own", "--group=team"]);
  const asMember = ["-n", namespace.name, "--as", "member", "--as-group", "team"];
  expect(await askWhy("late", ...asMember)).toMatch(
    /the scheduler says: .*claims.*\n.*\n.*may not read .*NodeAllocations/,
  );
  expect(await tryPlugin("top", ...asMember)).toMatchObject({
    code: 1,
    stderr: expect.stringContaining("nodealloc-reader"),
  });
});

test("another driver that is unregistered, fails prepare, or holds a pod in Terminating", async () => {
  const driver = await installOtherDriver(cluster, 2);
  onTestFinished(() => driver.stop());
  const namespace = await freshNamespace();
  onTestFinished(() => driver.faults.clear());
  const [ghost, apiVersion] = ["ghost.example.com", "resource.k8s.io/v1"];
  const pool = { name: node.name, generation: 1, resourceSliceCount: 1 };
  await cluster.apply(
    {
      apiVersion,
      kind: "DeviceClass",
      metadata: { name: ghost },
      spec: { selectors: [{ cel: { expression: `device.driver == "${ghost}"` } }] },
    },
    {
      apiVersion,
      kind: "ResourceSlice",
      metadata: { name: ghost },
      spec: { driver: ghost, nodeName: node.name, pool, devices: [{ name: "g" }] },
    },
  );
  onTestFinished(() => Promise.all(["DeviceClass", "ResourceSlice"].map((kind) => cluster.delete(kind, ghost))));

  driver.faults.set("failing", "failPrepare").set("held", "refuseUnprepare");
  const widget = claimTemplate("w", [request("w", OTHER_DRIVER)]);
  await namespace.createPod("unregistered", { claims: [claimTemplate("g", [request("g", ghost)])] });
  await namespace.createPod("failing", { claims: [widget] });
  await namespace.runPod("held", { claims: [widget] });
  await namespace.delete("Pod", "held");
  await namespace.createPod("third", { claims: [widget] });

  const expected = [
    ["unregistered", "DriverNotRegistered", `driver ${ghost} is not registered with kubelet on node-a`],
    ["failing", "PrepareFailed", "the widget was told to fail"],
    ["third", "DeviceFull", "on node-a is taken, and is held by"],
    ["held", "UnprepareStuck", `driver ${OTHER_DRIVER} fails to unprepare`],
  ];
  for (const [name, reason, text] of expected) expect(await why(namespace, name, reason)).toContain(text);
  const { warnings } = await doctor("--only", "cluster");
  for (const [, , text] of expected) expect(warnings.join("\n")).toContain(text);
});

test("a dead agent", async () => {
  const namespace = await freshNamespace();
  const agents = cluster.namespace(AGENT_NAMESPACE);
  const [{ metadata }] = await agents.list("Pod", { labelSelector: "app.kubernetes.io/component=agent" });
  onTestFinished(async () => {
    await agents.deletePod(metadata.name);
    await cluster.waitForAgent();
  });
  await agents.kubectl(["set", "image", `pod/${metadata.name}`, "agent=nodealloc.test/absent:1"]);
  await agents.waitCondition("Pod", metadata.name, "Ready", "False");
  await namespace.createPod("web", { claims: [bandwidth("net", "1G")] });

  const explanation = await why(namespace, "web", "AgentDown");
  expect(explanation).toContain("the nodealloc agent on node-a is not ready");
  expect(explanation).toContain(`kubectl logs -n ${AGENT_NAMESPACE} ${metadata.name}`);
  expect((await doctor("--only", "cluster")).failures).toEqual([expect.stringMatching(/^agents: .* is not ready/)]);
  expect((await tryPlugin("top")).stderr).toContain("the figures may be old");
});

test("NRI switched off", async () => {
  const namespace = await freshNamespace();
  onTestFinished(() => node.runtime.restore());
  await node.runtime.restart({ nri: false });
  await waitFor("the devices to be withdrawn", async () => (await cluster.devices()).length === 0);
  await namespace.createPod("web", { claims: [bandwidth("net", "1G")] });

  expect(await why(namespace, "web", "NriUnavailable")).toMatch(/is pending because .*NRI is off.*disable = false/);
  expect((await doctor()).failures).toEqual([
    expect.stringMatching(/^agents: NRI is off .*disable = false/),
    expect.stringMatching(/^nri: .*nri\.sock.*disable = false/),
  ]);
});

test("a missing gate, and missing rights", async () => {
  await cluster.waitDevices(["nic-uplink0"]);
  const namespace = await freshNamespace();
  onTestFinished(() => cluster.apiServer.restore());
  await cluster.apiServer.restart({ featureGates: { DRAConsumableCapacity: false } });
  await waitFor("the devices to be withdrawn", async () => (await cluster.devices()).length === 0);
  // The scheduler may not have seen that yet, and would allocate from the withdrawn slice.
  await cluster.scheduler.restart();
  await namespace.createPod("web", { claims: [claim("net", [request("nic", "bandwidth")])] });
  expect(await why(namespace, "web", "ConsumableCapacityDisabled")).toMatch(
    /DRAConsumableCapacity is off.* kube-apiserver/,
  );

  const role = { apiVersion: "rbac.authorization.k8s.io/v1", kind: "ClusterRole" };
  const { metadata, rules } = await cluster.get(role, "nodealloc-agent");
  const { name, labels, annotations } = metadata;
  // Applied as Helm applies it. Any other kind of write would own the rules, and a later upgrade would conflict with it.
  const path = `/apis/${role.apiVersion}/clusterroles/${name}?fieldManager=helm&force=true`;
  const setRules = (wanted) =>
    cluster.request(
      "PATCH",
      path,
      { ...role, metadata: { name, labels, annotations }, rules: wanted },
      "application/apply-patch+yaml",
    );
  await setRules(rules.filter(({ resources }) => !resources.includes("events")));
  const report = await doctor("--only", "cluster").catch((error) => error);
  await setRules(rules);
  expect(report.failures).toEqual([
    expect.stringMatching(/^feature-gate: .*DRAConsumableCapacity off Enable the feature gate/),
    expect.stringMatching(/^rbac: .*nodealloc may not create events, patch events Restore/),
    expect.stringMatching(/^agents: the feature gate/),
  ]);
});
