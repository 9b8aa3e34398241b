import { spawn } from "node:child_process";
import { once } from "node:events";
import { beforeAll, expect, onTestFinished, test } from "vitest";
import { controllerPods, waitForController } from "../harness/agent.ts";
import {
  AGENT_NAMESPACE,
  claimTemplate,
  cluster,
  container,
  freshNamespace,
  repositoryPath,
  request,
  waitFor,
  workload,
} from "../harness/index.ts";
import { installOtherDriver, OTHER_DRIVER } from "../other-driver/index.ts";
import {
  dryRun,
  LABEL,
  labelled,
  limits,
  memory,
  OURS,
  PREFIX,
  refusal,
  resourcesOf,
  sizeOf,
  templateOf,
} from "./label/pods.ts";

const CONTROLLER = `system:serviceaccount:${AGENT_NAMESPACE}:nodealloc-controller`;
const ours = cluster.namespace(AGENT_NAMESPACE);

beforeAll(async () => {
  await cluster.installAgent();
  await waitForController(ours);
  await waitFor("the policy to be in force", async () =>
    templateOf(await dryRun(cluster.namespace("default"), labelled())),
  );
});

async function scale(replicas: number): Promise<void> {
  await ours.patch("Deployment", "nodealloc-controller/scale", { spec: { replicas } });
  await waitForController(ours);
}

/** It gets its claim, and is never scheduled. */
const gated = (name, amount) => labelled({ name, main: memory(amount), spec: { schedulingGates: [{ name: "held" }] } });
const requestsOf = (claim) => claim.spec.devices.requests.map(({ name, exactly }) => [name, exactly.capacity.requests]);
const forged = (name, labels = {}) => ({
  ...claimTemplate(name, [request("memory", "memory", { size: "1Gi" })]),
  metadata: { name, labels },
});

test("a bare pod, a Job's and a StatefulSet's run on their claims, also beside another driver's", async () => {
  await cluster.waitDevices(["cpu-0", "memory-0", "nic-uplink0"]);
  const driver = await installOtherDriver(cluster);
  onTestFinished(() => driver.stop());
  const namespace = await freshNamespace();
  const gpu = claimTemplate("gpu", [request("gpu", OTHER_DRIVER)]);
  const withGpu = { claims: [gpu], container: memory("50M"), metadata: { labels: LABEL } };
  const { metadata, spec } = labelled({
    main: { ...memory("100e6"), command: ["true"] },
    spec: { restartPolicy: "Never" },
  });
  const containers = [container("main", limits({ cpu: "1", memory: "64Mi" })), container("logs", memory("20M"))];
  await namespace.apply(
    labelled({ spec: { containers }, asks: { containers: "main,logs", egress: "200M" } }),
    {
      apiVersion: "batch/v1",
      kind: "Job",
      metadata: { name: "job" },
      spec: { template: { metadata: { labels: metadata.labels }, spec } },
    },
    gpu,
    workload("StatefulSet", "db", { ...withGpu, metadata: { labels: { ...LABEL, app: "db" } } }, { replicas: 1 }),
  );
  await Promise.all([
    namespace.waitReady("web"),
    namespace.waitReady("db-0"),
    namespace.waitCondition("Job", "job", "Complete"),
  ]);

  const claim = await namespace.claimOf("web");
  expect(requestsOf(claim)).toEqual([
    ["cpu", { cpus: "1" }],
    ["memory", { size: "64Mi" }],
    ["nic", { egress: "200M" }],
    ["memory-2", { size: "20Mi" }],
  ]);
  expect(claim.spec.devices.constraints).toMatchObject([{ requests: ["cpu", "memory", "memory-2"] }]);
  const cpusOf = (name) => namespace.inPod("web", name).sh("grep Cpus_allowed_list /proc/self/status");
  expect(await cpusOf("main")).not.toBe(await cpusOf("logs"));
  expect(resourcesOf(await namespace.get("Pod", "db-0")).main.claims).toEqual([...OURS, { name: "gpu" }]);
  expect((await namespace.claimOf("db-0", "gpu")).status.allocation.devices.results).toMatchObject([
    { driver: OTHER_DRIVER },
  ]);

  await namespace.kubectl([
    "debug",
    "db-0",
    "--copy-to=copy",
    "--keep-labels",
    `--image=${containers[0].image}`,
    "--profile=general",
  ]);
  const copy = await namespace.get("Pod", "copy");
  expect([sizeOf(copy), copy.spec.resourceClaims.length]).toEqual(["memory-48mi", 2]);
});

test("a pod starts without a grant that no node offers, and is told", async () => {
  const namespace = await freshNamespace();
  await namespace.apply(labelled({ main: limits({ memory: "64Mi", "hugepages-16Gi": "16Gi" }) }));
  await namespace.waitEvent("web", /LeftOutOfClaim: .*hugepages-16Gi: 16Gi, because no node offers/);
  expect(requestsOf(await namespace.claimOf("web"))).toEqual([["memory", { size: "64Mi" }]]);
});

test("while it is down only pods of a new size wait, and two replicas then serve them", async () => {
  const namespace = await freshNamespace();
  await namespace.apply(gated("first", "64Mi"));
  await namespace.claimOf("first");
  onTestFinished(() => scale(1));
  await scale(0);
  await namespace.apply(gated("new", "80Mi"), gated("same", "64Mi"));
  await namespace.claimOf("same");
  await namespace.waitEvent("new", /FailedResourceClaimCreation.*not found/);
  // Kube-controller-manager's next retry is then 10 s away, and cannot make the claim before the controller wakes the pod.
  await waitFor("twelve failures", async () => (await namespace.events("new")).some(({ count }) => count >= 12));

  await scale(2);
  expect(requestsOf(await namespace.claimOf("new"))).toEqual([["memory", { size: "80Mi" }]]);
  const { uid } = (await namespace.get("ResourceClaimTemplate", `${PREFIX}memory-80mi`)).metadata;
  expect((await namespace.get("Pod", "new")).metadata.annotations).toEqual({ "nodealloc.dev/template-uid": uid });
  const names = Array.from({ length: 10 }, (_, index) => `p${index}`);
  await Promise.all(names.map((name, index) => namespace.apply(gated(name, `${100 + index}Mi`))));
  for (const name of names) await namespace.claimOf(name);
  for (const { metadata } of await controllerPods(ours)) {
    expect(await ours.logs(metadata.name)).not.toMatch(/"level":"(warn|error)"|removed a template.*memory-(80|10\d)mi/);
    const metrics = await ours.request(
      "GET",
      `/api/v1/namespaces/${AGENT_NAMESPACE}/pods/${metadata.name}:9479/proxy/metrics`,
    );
    expect(metrics).toMatch(/^nodealloc_api_watches 4$/m);
    expect(metrics).toMatch(/^nodealloc_controller_failing_templates 0$/m);
  }
});

test("it runs outside the cluster with a kubeconfig, and removes a template that is no longer used", async () => {
  const namespace = await freshNamespace();
  onTestFinished(() => scale(1));
  await scale(0);
  const flags = [`--kubeconfig=${cluster.kubeconfig}`, "--keep-unused=1", "--listen=127.0.0.1:0", "--log-level=error"];
  const argv = ["--import=tsx", "src/cli/main.ts", "controller", ...flags];
  const controller = spawn(process.execPath, argv, { cwd: repositoryPath("."), stdio: "inherit" });
  onTestFinished(() => void controller.kill("SIGKILL"));
  await namespace.apply(gated("stays", "64Mi"), gated("goes", "80Mi"));
  await Promise.all([namespace.claimOf("stays"), namespace.claimOf("goes")]);
  await namespace.deletePod("goes");
  await namespace.waitGone("ResourceClaimTemplate", `${PREFIX}memory-80mi`);
  expect(await namespace.list("ResourceClaimTemplate")).toMatchObject([{ metadata: { name: `${PREFIX}memory-64mi` } }]);
  controller.kill();
  expect(await once(controller, "exit")).toEqual([0, null]);
});

test("a quota on templates reaches the pod as an Event", async () => {
  const namespace = await freshNamespace();
  await namespace.kubectl(["create", "quota", "none", "--hard=count/resourceclaimtemplates.resource.k8s.io=0"]);
  await namespace.waitUntil({ apiVersion: "v1", kind: "ResourceQuota" }, "none", ({ status }) => status.used);
  await namespace.apply(gated("web", "64Mi"));
  await namespace.waitEvent("web", /TemplateFailed: .*exceeded quota/);
  await namespace.kubectl(["delete", "quota", "none"]);
  await namespace.claimOf("web");
});

test("a namespace's admin cannot make a template under our name, and a cluster admin's is replaced", async () => {
  const namespace = await freshNamespace();
  const name = `${PREFIX}memory-64mi`;
  const withLabel = forged(name, { "app.kubernetes.io/managed-by": "nodealloc-controller" });
  await namespace.kubectl(["create", "rolebinding", "a", "--clusterrole=cluster-admin", "--user=tenant"]);
  const asTenant = await namespace.tryKubectl(["create", "--as=tenant", "-f", "-"], {
    input: JSON.stringify(withLabel),
  });
  expect(asTenant.stderr).toContain("only nodealloc's controller makes templates");
  expect(await refusal(namespace.apply(forged(name)))).toContain("only nodealloc's controller makes templates");
  await namespace.apply(withLabel);
  await namespace.waitGone("ResourceClaimTemplate", name);
});

test("it passes restricted pod security, and can write nothing but its own", async () => {
  const namespace = await freshNamespace();
  await namespace.apply(
    forged("theirs"),
    gated("web", "64Mi"),
    labelled({ name: "plain", labels: {}, spec: { schedulingGates: [{ name: "held" }] } }),
  );
  // kubectl reads before it patches, which the controller may not.
  await namespace.kubectl(["create", "rolebinding", "reads", "--clusterrole=view", `--user=${CONTROLLER}`]);
  const annotate = (key) => [
    "--subresource=status",
    "--patch",
    JSON.stringify({ metadata: { annotations: { [key]: "a" } } }),
  ];
  for (const command of [
    ["delete", "resourceclaimtemplate", "theirs"],
    ["patch", "pod/plain", ...annotate("nodealloc.dev/template-uid")],
    ["patch", "pod/web", ...annotate("other")],
  ]) {
    expect((await namespace.tryKubectl([...command, `--as=${CONTROLLER}`])).stderr).toContain("the controller may");
  }
  const restricted = await freshNamespace({ "pod-security.kubernetes.io/enforce": "restricted" });
  const { template } = (await ours.get("Deployment", "nodealloc-controller")).spec;
  const spec = { ...template.spec, serviceAccountName: "default", serviceAccount: "default" };
  expect(await refusal(dryRun(restricted, { metadata: { name: "controller" }, spec }))).toBe("admitted");
});

test("its templates go with it, and one that was made in its absence is not trusted", async () => {
  const namespace = await freshNamespace();
  await namespace.apply(gated("web", "64Mi"));
  await namespace.claimOf("web");
  await cluster.installAgent({ controller: { enabled: false } });
  await namespace.waitGone("ResourceClaimTemplate", `${PREFIX}memory-64mi`);

  const name = `${PREFIX}memory-80mi`;
  await waitFor("the policy to go", () => namespace.apply(forged(name)));
  await cluster.installAgent();
  await namespace.waitGone("ResourceClaimTemplate", name);
});

test("without the policy's API, the chart and the plain manifests install, and a labelled pod is left alone", async () => {
  await cluster.installAgent({ controller: { enabled: false } });
  onTestFinished(() => cluster.restore());
  await cluster.apiServer.restart({ featureGates: { MutatingAdmissionPolicy: false } });
  await cluster.installAgent();
  expect(await ours.find("Deployment", "nodealloc-controller")).toBeUndefined();
  expect(await cluster.helm(["get", "notes", "nodealloc", "-n", AGENT_NAMESPACE])).toContain("does nothing");
  await cluster.kubectl(["apply", "--server-side", "--force-conflicts", "--dry-run=server", "-k", "deploy/manage"]);
  expect(templateOf(await dryRun(cluster.namespace("default"), labelled()))).toBeUndefined();
});
