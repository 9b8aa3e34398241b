// Runs every group of tests that this machine can, and names the rest. With --all it adds the slow ones. Under CI=true,
// a group that cannot run is a failure.
import { mkdtemp, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { basename, join } from "node:path";
import { stripVTControlCharacters } from "node:util";
import { messageOf } from "../src/support/errors.ts";
import { BUILDS_VARIABLE, builtImage, installedCommands } from "../test/deploy/builds.ts";
import { guestSystem } from "../test/harness/guest-disks.ts";
import { CLUSTER_VARIABLE, NODE_A, NODE_B, NODE_VARIABLE, SHARED_VARIABLE } from "../test/harness/layout.ts";
import { qemuProgram } from "../test/harness/qemu.ts";
import { hasRelease, RELEASE, releaseTree } from "../test/harness/release.ts";
import { installMissingPackages, obstacleTo, PROJECTS, type Project } from "../test/harness/requirements.ts";
import { CONTAINERD_1_7, RUNTIME_VARIABLE } from "../test/harness/runtime-programs.ts";
import { startCluster } from "../test/harness/start-cluster.ts";
import { testFilesIn } from "../test/harness/test-files.ts";
import { installTools } from "../test/harness/tools.ts";
import { runScript, runVitest } from "./run.ts";

/** The projects of vitest.config.ts that --all adds to a group. */
const SLOW: Partial<Record<Project, readonly string[]>> = {
  kernel: ["kernel-long"],
  cluster: ["cluster-long"],
  guest: ["guest-long", "guest-crun-long"],
};

/**
 * The files of test/cluster that share the cluster with the guest's: those that need node-a, and those that need no node.
 * Except in tests whose names have the mark [alone], they leave the control plane alone, change only those values of the
 * chart that reach the agent's pod, and assert nothing about the whole cluster.
 */
const ON_NODE_A = [
  ...["advice", "bandwidth", "claim-kinds", "cpus", "cpus-given-back", "egress-floors", "enforcement"],
  ...["enforcement-fail-closed", "enforcement-nri-off", "enforcement-refusals", "harness", "lost-records", "memory"],
  ...["memory-division", "nodeallocation", "recovery", "repair"],
];
const ON_NO_NODE = ["api-client", "api-watches", "policy-budget"];
/** These need not even the API server, so they share the cluster with the [alone] tests, which mostly wait. */
const ON_NO_SERVER = ["verify-on-kubelet"];
const ALONE = String.raw`\[alone\]`;
const NOT_ALONE = `--testNamePattern=^(?!.*${ALONE})`;
/** Of each run's failures. The later ones tend to follow from the first, and must not crowd out another run's. */
const LINES_REPEATED = 40;

const all = process.argv.includes("--all");
const vitestArguments = process.argv.slice(2).filter((argument) => argument !== "--all");

/** `failures` are repeated at the end, which is all that a CI page may show of a long run. */
let outcomes: { name: string; code: number; seconds: number; failures: string[] }[] = [];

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
  const failures: string[] = [];
  let toKeep = 0;
  const code = await runVitest([...selected, ...files], env, (line) => {
    console.log(`[${name}] ${line}`);
    const text = stripVTControlCharacters(line);
    if (/\bFAIL\b|Unhandled (Error|Rejection)|Uncaught Exception/.test(text)) toKeep = 12;
    if (toKeep-- > 0 && text.trim() && failures.length < LINES_REPEATED) failures.push(`[${name}] ${text}`);
  });
  outcomes.push({ name, code, seconds: Math.round((performance.now() - began) / 1000), failures });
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
  const files = testFilesIn("cluster");
  const [onNodeA = [], onNoNode = [], onNoServer = []] = [ON_NODE_A, ON_NO_NODE, ON_NO_SERVER].map((names) =>
    files.filter((file) => names.includes(basename(file).replace(/\..*/, ""))),
  );
  const sharing = [...onNodeA, ...onNoNode];
  const alone = files.filter((file) => !sharing.includes(file) && !onNoServer.includes(file));

  const { cluster, stop } = await startCluster();
  let emulatorFailed = false;
  try {
    const env = { [CLUSTER_VARIABLE]: JSON.stringify(cluster.handle) };
    await step("whole cluster", projects("e2e", "cluster"), [...testFilesIn("e2e"), ...alone], env);
    const share = (node: string, group: Project, files: string[]): Promise<void> =>
      step(node, projects(group), [NOT_ALONE, ...files], {
        ...env,
        [SHARED_VARIABLE]: "1",
        [NODE_VARIABLE]: node,
      });
    await Promise.all([
      step("alone", projects("cluster"), [`--testNamePattern=${ALONE}`, ...sharing], env),
      all && share("no-server", "cluster", onNoServer),
      // Without its kubelet the guest is no Node yet, so no test sees it.
      !obstacleTo("guest") && cluster.guest.boot({ kubelet: false }),
    ]);
    await cluster.restore();
    await cluster.installAgent();
    await Promise.all([
      share(NODE_B.name, "guest", []),
      share(NODE_A.name, "cluster", onNodeA),
      share("no-node", "cluster", onNoNode),
    ]);
    emulatorFailed = await cluster.guest.diedOfEmulation();
  } catch (error) {
    console.error(`the cluster failed between its tests: ${messageOf(error)}`);
    outcomes.push({ name: "the cluster", code: 1, seconds: 0, failures: [] });
  } finally {
    await stop({ keepLogs: outcomes.some(({ code }) => code !== 0) });
  }
  if (emulatorFailed) await repeatGuestTests();
}

/** All of them, on a new cluster, and only once. Their first run no longer counts. */
async function repeatGuestTests(): Promise<void> {
  console.error('QEMU crashed the guest with "Oops: int3", so its tests run again');
  outcomes = outcomes.filter(({ name }) => name !== NODE_B.name);
  await step(`${NODE_B.name}, again after QEMU crashed it`, projects("guest"), [NOT_ALONE]);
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

  for (const line of outcomes.flatMap(({ failures }) => failures)) console.error(line);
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
