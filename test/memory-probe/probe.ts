import { join } from "node:path";
import { cluster, repositoryPath, run, type TestNamespace, testNode, waitFor } from "../harness/index.ts";

/** Compiles probe.c. The program is static, so it also runs on a node. */
export async function buildProbe(name: string): Promise<{ program: string; image: string }> {
  // The guest caches the host's files, so each test file has a path of its own.
  const program = join(cluster.runDir, `memory-probe-${testNode.name}-${name}`);
  const source = repositoryPath("test/memory-probe/probe.c");
  await run(["gcc", "-static", "-O2", "-Wall", "-Wextra", "-Werror", "-o", program, source]);
  return { program, image: await cluster.workloadImage({ "/usr/bin/memory-probe": program }) };
}

/** Mebibytes by NUMA node, such as `{ N1: 32 }`, or what went wrong. */
export type Result = Record<string, number> | string;

/** Reads lines of the form `LABEL RESULT`. */
export function parseResults(output: string): Record<string, Result> {
  const lines = [...output.matchAll(/^(\S+) (.*)$/gm)];
  return Object.fromEntries(lines.map(([, label, text = ""]) => [label, placementOf(text) ?? text]));
}

function placementOf(entry: string): Record<string, number> | undefined {
  const pageKibibytes = /kernelpagesize_kB=(\d+)/.exec(entry)?.[1];
  if (pageKibibytes === undefined) return undefined;
  const counts = [...entry.matchAll(/\b(N\d+)=(\d+)/g)];
  return Object.fromEntries(counts.map(([, node, pages]) => [node, (Number(pages) * Number(pageKibibytes)) / 1024]));
}

/** A container's script that runs the steps, says so, and stays. */
export function scriptOf(...steps: readonly string[]): string {
  return [...steps, "echo finished", "exec sleep 9999"].join("\n");
}

/** What the steps of `scriptOf` printed. A log is cheaper than `kubectl exec` on the emulated node. */
export async function resultsOf(
  namespace: TestNamespace,
  pod: string,
  container = "main",
): Promise<Record<string, Result>> {
  const finished = async (): Promise<string | false> => {
    const log = await namespace.logs(pod, container);
    return /^finished$/m.test(log) && log;
  };
  return parseResults(
    await waitFor(`${pod}/${container} to finish`, finished, { timeoutMs: 240_000, intervalMs: 1000 }),
  );
}

/** Waits until the NodeAllocation gives this state to the pod's first claim, and returns its entry. */
export async function waitClaimState(namespace: TestNamespace, pod: string, state: string): Promise<object> {
  const { metadata } = await namespace.claimOf(pod);
  const { spec } = await namespace.get("Pod", pod);
  return waitFor(`the claim of ${pod} to be ${state}`, async () => {
    const { status } = await cluster.get("NodeAllocation", spec.nodeName);
    const entry = status.claims.find(({ uid }: { uid: string }) => uid === metadata.uid);
    if (entry?.state !== state) throw new Error(`it is ${JSON.stringify(entry)}`);
    return entry;
  });
}
