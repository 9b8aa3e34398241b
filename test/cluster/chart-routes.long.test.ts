import { mkdir, writeFile } from "node:fs/promises";
import { join, relative } from "node:path";
import { dump, load } from "js-yaml";
import { beforeEach, expect, onTestFinished, test } from "vitest";
import { BUILT_IMAGE, builtImage } from "../deploy/builds.ts";
import { helmProgram } from "../deploy/tools.ts";
import { agentValues } from "../harness/agent.ts";
import { cluster, freshNamespace, repositoryPath, run, waitFor } from "../harness/index.ts";
import { agentNamespace, agentPods } from "./chart/agent-pods.ts";
import { runExample, yamlBlocks } from "./chart/manifests.ts";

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
      images: [{ name: "nodealloc", newName: "nodealloc.test/built", newTag: "0.1.0" }],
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

test("Helm 3 installs, tests, cleans up and uninstalls, on a kubelet whose directory has moved", async () => {
  const kubeletDir = "/var/lib/moved/kubelet";
  const stateDir = "/var/lib/moved/nodealloc";
  const program = await helmProgram(3);
  const helm = (args, input) =>
    run([program, ...args, "--namespace=nodealloc"], { cwd: repositoryPath("."), env: cluster.env, input });
  const upgrade = async (more) => {
    const values = JSON.stringify(agentValues(await cluster.agentImage(), { kubeletDir, stateDir, ...more }));
    await helm(
      ["upgrade", "--install", "--create-namespace", "nodealloc", "deploy/helm/nodealloc", "--values=-"],
      values,
    );
    await cluster.waitForAgent();
  };
  await cluster.node.kubelet.restart({ args: [`--root-dir=${kubeletDir}`] });
  onTestFinished(async () => {
    await cluster.uninstallAgent();
    await cluster.node.kubelet.restore();
  });

  await upgrade({});
  expect(await helm(["test", "nodealloc"])).toContain("Succeeded");
  await waitFor("the test's claim to go", async () => (await agentNamespace.list("ResourceClaim")).length === 0);
  expect(await cluster.node.list(stateDir)).toContain("claims");

  await upgrade({ cleanup: { enabled: true } });
  expect(await cluster.node.list(stateDir)).toEqual([]);
  expect(await cluster.node.sh(`find ${kubeletDir}/plugins* -type s`)).toBe("");

  await helm(["uninstall", "nodealloc"]);
  await agentsGone();
  expect(await cluster.find("DeviceClass", "memory.nodealloc.dev")).toBeUndefined();
});
