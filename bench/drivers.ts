// The drivers that a run compares, each as a shell command.
import { writeFile } from "node:fs/promises";
import { join } from "node:path";
import { build, type Plugin } from "esbuild";
import type { Cluster } from "../test/harness/cluster.ts";
import { repositoryPath } from "../test/harness/layout.ts";
import { shellWords } from "../test/harness/process.ts";

export interface DriverSpec {
  readonly label: string;
  /** Run by `sh` with NODE_NAME, KUBECONFIG, KUBELET_DIR, STATE_DIR and CDI_DIR set. It must be one simple command. */
  readonly command: string;
  readonly publishesSlices: boolean;
}

/** `name=command`, as typed after `--driver`. */
export function parseDriver(text: string): DriverSpec {
  const [, label, command] = /^([\w.-]+)=(.+)$/s.exec(text) ?? [];
  if (!label || !command) throw new Error(`--driver takes NAME=COMMAND, not ${JSON.stringify(text)}`);
  return { label, command, publishesSlices: true };
}

/** Bundled, as the agent is: loading from node_modules would take twice the memory. */
export async function bundle(
  cluster: Cluster,
  label: string,
  entry: string,
  plugins: Plugin[] = [],
): Promise<string[]> {
  const outfile = join(cluster.runDir, `${label.replace(/\W+/g, "-")}.cjs`);
  const minified = { minifyWhitespace: true, minifySyntax: true, supported: { "dynamic-import": false } };
  await build({ entryPoints: [repositoryPath(entry)], outfile, bundle: true, platform: "node", plugins, ...minified });
  return [process.execPath, outfile];
}

export async function floorDriver(cluster: Cluster, label = "floor", entry = "bench/floor.ts"): Promise<DriverSpec> {
  return { label, command: shellWords(await bundle(cluster, label, entry)), publishesSlices: false };
}

export async function nodeallocDriver(
  cluster: Cluster,
  enforcement: string,
  program?: readonly string[],
): Promise<DriverSpec> {
  const config = join(cluster.runDir, `bench-${enforcement}.json`);
  // A claim on each device would otherwise take one of the few cores that the measurement runs on.
  const devices = { cpu: { enabled: false }, bandwidth: { interfaces: [{ name: "uplink0", speed: "10G" }] } };
  await writeFile(config, JSON.stringify({ enforcement, ...devices }));
  const agent = shellWords([...(program ?? [await cluster.images.bundle()]), "agent", "--config", config]);
  const directories = '--kubelet-dir "$KUBELET_DIR" --state-dir "$STATE_DIR" --cdi-dir "$CDI_DIR"';
  return { label: `nodealloc (${enforcement})`, command: `${agent} ${directories}`, publishesSlices: true };
}
