// Runs every group of tests that this machine can, and names the rest. With --all it adds the slow ones. Under CI=true,
// a group that cannot run is a failure.
import { mkdtemp, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { basename, join } from "node:path";
import { messageOf } from "../src/support/errors.ts";
import { BUILDS_VARIABLE, builtImage, installedCommands } from "../test/deploy/builds.ts";
import { guestSystem } from "../test/harness/guest-disks.ts";
import { CLUSTER_VARIABLE, NODE_A, NODE_B, ONLY_NODE_VARIABLE } from "../test/harness/layout.ts";
import { qemuProgram } from "../test/harness/qemu.ts";
import { hasRelease, RELEASE, releaseTree } from "../test/harness/release.ts";
import { installMissingPackages, obstacleTo, PROJECTS, type Project } from "../test/harness/requirements.ts";
import { CONTAINERD_1_7, RUNTIME_VARIABLE } from "../test/harness/runtime-programs.ts";
import { startCluster } from "../test/harness/start-cluster.ts";
import { changesValues, testFilesIn } from "../test/harness/test-files.ts";
import { installTools } from "../test/harness/tools.ts";
import { runScript, runVitest } from "./run.ts";

/** The projects of vitest.config.ts that --all adds to a group. */
const SLOW: Partial<Record<Project, readonly string[]>> = {
  kernel: ["kernel-long"],
  cluster: ["cluster-long"],
  guest: ["guest-long", "guest-crun-long"],
};

/**
 * The files of test/cluster that run on node-a while the guest runs its own. Such a file keeps the chart's default
 * values, leaves the control plane alone, and asserts nothing about the whole cluster.
 */
const BESIDE_GUEST = [
  "api-client.test.ts",
  "api-watches.long.test.ts",
  "bandwidth.test.ts",
  "enforcement-fail-closed.test.ts",
  "enforcement-refusals.test.ts",
  "enforcement.test.ts",
  "harness.test.ts",
  "memory-division.long.test.ts",
  "memory.long.test.ts",
  "policy-budget.test.ts",
  "verify-on-kubelet.long.test.ts",
];

const all = process.argv.includes("--all");
const vitestArguments = process.argv.slice(2).filter((argument) => argument !== "--all");

const outcomes: { name: string; code: number; seconds: number }[] = [];

/** The flags that select those of these groups that this machine can run. */
function projects(...groups: readonly Project[]): string[] {
  return groups
    .filter((group) => !obstacleTo(group))
    .flatMap((group) => [group, ...(all ? (SLOW[group] ?? []) : [])])
    .map((project) => `--project=${project}`);
}

/** One run of vitest. Its name goes before each line that it prints. */
async function step(name: string, selected: string[], files: string[] = [], env?: NodeJS.ProcessEnv): Promise<void> {
  if (selected.length === 0) return;
  const began = performance.now();
  const code = await runVitest([...selected, ...files], env, `[${name}] `);
  outcomes.push({ name, code, seconds: Math.round((performance.now() - began) / 1000) });
}

async function runWithoutCluster(prepare?: () => Promise<void>): Promise<void> {
  await step("unit and deploy", projects("unit", "deploy"));
  await prepare?.();
  await step("kernel", projects("kernel"));
}

/** A test that finds one of these missing builds it itself, and so reports why it cannot be built. */
async function buildAhead(binDir: string, scratchDir: string): Promise<void> {
  const builds = [
    all && (() => builtImage(binDir, scratchDir)),
    all && (() => installedCommands(scratchDir)),
    all && hasRelease() && releaseTree,
    !obstacleTo("guest") && (() => Promise.all([guestSystem(binDir), qemuProgram()])),
  ];
  for (const build of builds) {
    if (build) await build().catch((error: unknown) => console.error(`a build ahead failed: ${messageOf(error)}`));
  }
}

/** There is one cluster at a time: first the one with the older runtime, and then the one for all the rest. */
async function runOnCluster(): Promise<void> {
  if (all) {
    await step(CONTAINERD_1_7, ["--project=cluster"], ["cluster/enforcement-"], { [RUNTIME_VARIABLE]: CONTAINERD_1_7 });
  }
  const [clusterFiles, guestFiles] = [testFilesIn("cluster"), testFilesIn("guest")];
  const beside = clusterFiles.filter((file) => BESIDE_GUEST.includes(basename(file)));
  const alone = clusterFiles.filter((file) => !beside.includes(file));
  const rolling = guestFiles.filter(changesValues);
  // One of node-a's files runs on the guest too.
  const steady = [...guestFiles.filter((file) => !rolling.includes(file)), ...beside];

  const { cluster, stop } = await startCluster();
  try {
    const env = { [CLUSTER_VARIABLE]: JSON.stringify(cluster.handle) };
    await step("whole cluster", projects("e2e", "cluster"), [...testFilesIn("e2e"), ...alone], env);
    await cluster.restore();
    await cluster.installAgent();
    await Promise.all([
      step(NODE_A.name, projects("cluster"), beside, { ...env, [ONLY_NODE_VARIABLE]: NODE_A.name }),
      step(NODE_B.name, projects("guest"), steady, { ...env, [ONLY_NODE_VARIABLE]: NODE_B.name }),
    ]);
    const left = rolling.filter((file) => all || !file.endsWith(".long.test.ts"));
    if (left.length > 0) await step(`${NODE_B.name} with rollouts`, projects("guest"), left, env);
  } catch (error) {
    console.error(`the cluster failed between its tests: ${messageOf(error)}`);
    outcomes.push({ name: "the cluster", code: 1, seconds: 0 });
  } finally {
    await stop({ keepLogs: outcomes.some(({ code }) => code !== 0) });
  }
}

/** The cluster's tests mostly wait, so what needs no cluster is done meanwhile. */
async function runEverything(): Promise<void> {
  if (obstacleTo("cluster")) return runWithoutCluster();
  const binDir = await installTools(console.error);
  const builds = await mkdtemp(join(tmpdir(), "nodealloc-builds-"));
  process.env[BUILDS_VARIABLE] = builds;
  await Promise.all([runOnCluster(), runWithoutCluster(() => buildAhead(binDir, builds))]).finally(() =>
    rm(builds, { recursive: true, force: true }),
  );
}

await runScript(async () => {
  await installMissingPackages(PROJECTS, console.error);
  const leftOut = PROJECTS.filter(obstacleTo).map((project) => `${project}: ${obstacleTo(project)}`);
  if (leftOut.length > 0 && process.env.CI === "true") {
    throw new Error(`under CI=true no tests may be left out, and these cannot run:\n  ${leftOut.join("\n  ")}`);
  }
  if (vitestArguments.length > 0) return runVitest([...projects(...PROJECTS), ...vitestArguments]);
  await runEverything();

  for (const { name, code, seconds } of outcomes) {
    console.error(`${name}: ${code === 0 ? "passed" : "FAILED"} in ${seconds} s`);
  }
  if (!all) leftOut.push("*.long.test.ts, the guest under crun, and containerd 1.7: `npm test -- --all` adds them");
  if (!process.env.NODEALLOC_CHECKPOINT_VECTORS) {
    leftOut.push("published checkpoint files: NODEALLOC_CHECKPOINT_VECTORS names no folder of them");
  }
  if (all && !hasRelease()) leftOut.push(`the upgrade from release ${RELEASE}: this copy lacks that commit`);
  if (leftOut.length > 0) console.error(`These tests were left out:\n  ${leftOut.join("\n  ")}`);
  return Math.max(...outcomes.map(({ code }) => code));
});
