import { mkdtemp, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { basename, join } from "node:path";
import { repositoryPath } from "../harness/layout.ts";
import { run } from "../harness/process.ts";
import { findProgram } from "../harness/programs.ts";
import type { Progress } from "../harness/tools.ts";
import type { Target } from "./target.ts";

export const PUBLIC_WORKLOAD_IMAGE = "busybox:1.37";

/** Makes a kind cluster under a name of its own, with the Dockerfile's image loaded. */
export async function startKind(progress: Progress): Promise<{ target: Target; stop(): Promise<void> }> {
  const missing = ["docker", "kind", "kubectl", "helm"].filter((name) => !findProgram(name));
  if (missing.length > 0) throw new Error(`--kind needs these on PATH: ${missing.join(", ")}`);
  const scratchDir = await mkdtemp(join(tmpdir(), "nodealloc-"));
  const name = basename(scratchDir).toLowerCase();
  const kubeconfig = join(scratchDir, "kubeconfig");
  const slowly = (...argv: string[]): Promise<string> => run(argv, { cwd: repositoryPath("."), timeoutMs: 900_000 });
  const ours = [`--name=${name}`, `--kubeconfig=${kubeconfig}`];
  const stop = async (): Promise<void> => {
    await slowly("kind", "delete", "cluster", ...ours);
    await rm(scratchDir, { recursive: true });
  };
  try {
    progress("building the image");
    await slowly("docker", "build", "--tag=nodealloc:dev", ".");
    progress(`creating the kind cluster ${name}`);
    await slowly("kind", "create", "cluster", ...ours, "--config=deploy/kind.yaml", "--wait=5m");
    await slowly("kind", "load", "docker-image", `--name=${name}`, "nodealloc:dev");
  } catch (error) {
    await stop().catch(() => progress(`remove what is left with: kind delete cluster --name=${name}`));
    throw error;
  }
  const image = { repository: "nodealloc", tag: "dev", pullPolicy: "Never" };
  const access = { kubeconfig, path: process.env.PATH ?? "", scratchDir, nodeName: `${name}-control-plane` };
  return { target: { ...access, image, workloadImage: PUBLIC_WORKLOAD_IMAGE, nic: "eth0" }, stop };
}
