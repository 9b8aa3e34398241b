import { realpath } from "node:fs/promises";
import { join } from "node:path";
import { beforeAll, expect, onTestFinished, test } from "vitest";
import manifest from "../../package.json" with { type: "json" };
import { installedCommands } from "../deploy/builds.ts";
import { pathWith } from "../deploy/install-package.ts";
import { nodeProgram } from "../deploy/tools.ts";
import { cluster, freshNamespace, run, waitFor } from "../harness/index.ts";
import { runExample } from "./chart/manifests.ts";

// Each runs under the Node.js that did not install it.
const CASES = [
  { source: "tarball", major: 20 },
  { source: "git", major: 24 },
];
let commands: Record<string, string>;

beforeAll(async () => {
  commands = await installedCommands(cluster.runDir);
  // The classes, the CRD and the policies, with no pod.
  await cluster.installAgent({ nodeSelector: { "example.com/absent": "true" } }, { wait: false });
  await waitFor("the agent to stop", async () => (await cluster.node.agentPids()).length === 0);
}, 600_000);

test.each(CASES)("installed from $source, the agent serves a pod under Node $major", async ({ source, major }) => {
  const node = await nodeProgram(major);
  const command = ["env", `PATH=${pathWith(node)}`, commands[source]];
  expect((await run([...command, "--version"], { cwd: "/" })).trim()).toBe(manifest.version);

  const kubeconfig = join(cluster.runDir, "admin.kubeconfig");
  const agent = await cluster.node.spawn("packaged", [
    ...command,
    "agent",
    "--node-name=node-a",
    `--kubeconfig=${kubeconfig}`,
  ]);
  onTestFinished(() => agent.stop());
  await runExample(await freshNamespace(), "memory");

  const running = await cluster.node.exec(["readlink", `/proc/${await cluster.node.agentPid()}/exe`]);
  expect(running.trim()).toBe(await realpath(node));
});
