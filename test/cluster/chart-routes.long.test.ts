import { mkdir, writeFile } from "node:fs/promises";
import { dirname, join, relative } from "node:path";
import { dump, load } from "js-yaml";
import { beforeEach, expect, onTestFinished, test } from "vitest";
import { BUILT_IMAGE, builtImage } from "../deploy/builds.ts";
import { helmProgram } from "../deploy/tools.ts";
import { demoEnvironment } from "../e2e/demo-setup.ts";
import { TargetCluster, targetOf } from "../e2e/target.ts";
import { agentValues } from "../harness/agent.ts";
import { cluster, freshNamespace, repositoryPath, run, waitFor, workload } from "../harness/index.ts";
import { agentNamespace, agentPods } from "./chart/agent-pods.ts";
import { blocksOf, runExample, yamlBlocks } from "./chart/manifests.ts";

beforeEach(() => cluster.uninstallAgent());

const agentsGone = () => waitFor("the agent's pods to go", async () => (await agentPods()).length === 0);

test("the Dockerfile's image runs an example, installed through the overlay of docs/install.md", async () => {
  await cluster.node.importArchive(await builtImage(cluster.handle.binDir, cluster.runDir), BUILT_IMAGE);

  const overlay = join(cluster.runDir, "overlay");
  const documented = (await yamlBlocks("docs/install.md")).find((block) => block.startsWith("# kustomization.yaml"));
  await mkdir(overlay);
  await writeFile(
    join(overlay, "kustomization.yaml"),
    dump({
      ...load(documented.replace("eth0", "uplink0")),
      resources: [relative(overlay, repositoryPath("deploy/manage"))],
      images: [{ name: "nodealloc", newName: "nodealloc.test/built", newTag: "0.2.0" }],
    }),
  );
  onTestFinished(async () => {
    // The namespace and the CRD have no such label, and stay for the other tests.
    await cluster.kubectl(["delete", "--kustomize", overlay, "--selector=app.kubernetes.io/instance=nodealloc"]);
    await agentsGone();
  });
  await cluster.kubectl(["apply", "--kustomize", overlay]);
  await cluster.waitForAgent();

  expect(await runExample(await freshNamespace(), "bandwidth")).toMatchObject({ state: "Enforced" });
});

test("with Helm 3 and a moved kubelet directory, the documented uninstall leaves the workloads running", async () => {
  const kubeletDir = "/var/lib/moved/kubelet";
  const stateDir = "/var/lib/moved/nodealloc";
  const shell = await demoEnvironment(new TargetCluster(await targetOf(cluster)));
  const env = { ...cluster.env, PATH: `${dirname(await helmProgram(3))}:${shell.PATH}` };
  const bash = (script, input) => run(["bash", "-ec", script], { cwd: repositoryPath("."), env, input });
  const values = JSON.stringify(agentValues(await cluster.agentImage(), { kubeletDir, stateDir }));
  await cluster.node.kubelet.restart({ args: [`--root-dir=${kubeletDir}`] });
  onTestFinished(async () => {
    await cluster.uninstallAgent();
    await Promise.all([cluster.kubectl(["apply", "--server-side", "--filename=crds"]), cluster.node.kubelet.restore()]);
  });
  const namespace = await freshNamespace();
  const release = "nodealloc deploy/helm/nodealloc --namespace=nodealloc";
  await bash(`helm install ${release} --create-namespace --values=-`, values);
  await cluster.waitForAgent();
  await cluster.waitDevices(["memory-0", "nic-uplink0"]);

  await namespace.apply(workload("Deployment", "web"), workload("StatefulSet", "db"), workload("CronJob", "nightly"));
  const rollouts = `for each in deploy/web sts/db; do kubectl rollout status -n ${namespace.name} $each --timeout=90s; done`;
  const [tested] = await Promise.all([
    bash("helm test nodealloc --namespace=nodealloc"),
    runExample(namespace, "memory"),
    bash(`
      kubectl nodealloc set -n ${namespace.name} deploy/web sts/db cronjob/nightly --memory=64Mi --egress=10M
      kubectl scale -n ${namespace.name} deploy/web sts/db --replicas=1; ${rollouts}`),
  ]);
  expect(tested).toContain("Succeeded");
  expect(await namespace.list("ResourceClaim")).toHaveLength(3);
  expect(await cluster.node.list(stateDir)).toContain("claims");

  // With an image that the node lacks, the old agent stays, and the test's pod holds a claim without ever starting.
  await bash(`helm upgrade ${release} --reuse-values --set image.tag=absent`);
  const [undoSet, listOthers, uninstall] = (await blocksOf("docs/install.md", "sh")).slice(-3);
  await Promise.all([
    expect(bash("helm test nodealloc --namespace=nodealloc --timeout=3s")).rejects.toThrow("timed out waiting"),
    bash(undoSet),
  ]);
  await bash("helm rollback nodealloc --namespace=nodealloc");

  await waitFor("the test's claim to go", async () => (await agentNamespace.list("ResourceClaim")).length === 0);
  const listed = (await bash(listOthers)).split("\n").filter((line) => line.includes(namespace.name));
  expect(listed.map((line) => line.split(/ +/).slice(0, 3))).toEqual([
    ["ResourceClaimTemplate", namespace.name, "memory"],
    ["ResourceClaim", namespace.name, expect.stringMatching(/^memory-local-/)],
  ]);
  await bash(`kubectl delete -n ${namespace.name} --filename=deploy/examples/memory.yaml; ${rollouts}`);
  const pods = async () => (await namespace.list("Pod")).map(({ status }) => status.containerStatuses);
  const running = await pods();
  expect(running).toMatchObject(Array(2).fill([{ ready: true }]));

  await bash(uninstall);
  await agentsGone();
  expect(await pods()).toEqual(running);
  expect(
    (await namespace.get("CronJob", "nightly")).spec.jobTemplate.spec.template.spec.resourceClaims,
  ).toBeUndefined();
  for (const kind of ["ResourceClaimTemplate", "ResourceClaim", "Pod"])
    expect(await agentNamespace.list(kind)).toEqual([]);
  expect(await namespace.list("ResourceClaimTemplate")).toEqual([]);
  expect(await cluster.node.list(stateDir)).toEqual([]);
  expect(await cluster.node.sh(`find ${kubeletDir}/plugins* -type s`)).toBe("");
  expect(await cluster.find("DeviceClass", "memory.nodealloc.dev")).toBeUndefined();
});
