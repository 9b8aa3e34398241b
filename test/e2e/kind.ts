import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtemp } from "node:fs/promises";
import { tmpdir } from "node:os";
import { basename, join } from "node:path";
import type { Writable } from "node:stream";
import { Api } from "../harness/api.ts";
import { repositoryPath } from "../harness/layout.ts";
import { findProgram } from "../harness/programs.ts";
import type { Progress } from "../harness/tools.ts";
import type { Target } from "./target.ts";

export const PUBLIC_WORKLOAD_IMAGE = "busybox:1.37";
const AGENT_IMAGE = "nodealloc:dev";
const TUTORIAL_IMAGE = "nodealloc-tutorial:dev";

/**
 * Deletes the cluster when its input ends. It has a session of its own, so it does that however this process ends, and
 * a second Ctrl-C does not reach it. It is quiet, since a write to a pipe that has lost its reader would end it.
 */
const KEEPER = `read -r _
if ! kind delete cluster --quiet --name="$1" --kubeconfig="$2/kubeconfig"; then
  echo "If \\"kind get clusters\\" lists $1, its node still runs. Remove it with: kind delete cluster --name=$1" >&2
fi
rm -rf "$2"`;

export interface KindOptions {
  readonly progress: Progress;
  readonly signal: AbortSignal;
  /** Pods get an image with iperf3, iproute2 and Redis. */
  readonly tutorial?: boolean;
}

/** Makes a kind cluster under a name of its own, with the Dockerfile's image loaded. */
export async function startKind(options: KindOptions): Promise<{ target: Target; stop(): Promise<void> }> {
  const { progress, signal, tutorial } = options;
  const missing = ["docker", "kind", "kubectl", "helm"].filter((name) => !findProgram(name));
  if (missing.length > 0) throw new Error(`--kind needs these on PATH: ${missing.join(", ")}`);
  progress("building the image");
  await runAloud(["docker", "build", `--tag=${AGENT_IMAGE}`, "."], signal);
  if (tutorial) await runAloud(["docker", "build", `--tag=${TUTORIAL_IMAGE}`, "test/e2e/tutorial-image"], signal);

  const scratchDir = await mkdtemp(join(tmpdir(), "nodealloc-"));
  const name = basename(scratchDir).toLowerCase();
  const kubeconfig = join(scratchDir, "kubeconfig");
  const keeper = spawn("sh", ["-c", KEEPER, "sh", name, scratchDir], {
    detached: true,
    stdio: ["pipe", "ignore", "inherit"],
  });
  const deleted = once(keeper, "exit");
  const stop = async (): Promise<void> => {
    keeper.stdin.end();
    await deleted;
  };
  try {
    progress(`creating the kind cluster ${name}`);
    const create = ["create", "cluster", `--kubeconfig=${kubeconfig}`, "--config=deploy/kind.yaml", "--wait=5m"];
    // Kind holds the keeper's input too, so that it can make no node after the deletion.
    await runAloud(["kind", ...create, `--name=${name}`], signal, keeper.stdin);
    const images = tutorial ? [AGENT_IMAGE, TUTORIAL_IMAGE] : [AGENT_IMAGE];
    await runAloud(["kind", "load", "docker-image", `--name=${name}`, ...images], signal);
    const [node] = await new Api(kubeconfig).list("Node");
    const image = { repository: "nodealloc", tag: "dev", pullPolicy: "Never" };
    const workloadImage = tutorial ? TUTORIAL_IMAGE : PUBLIC_WORKLOAD_IMAGE;
    const access = { kubeconfig, path: process.env.PATH ?? "", scratchDir, nodeName: node?.metadata.name };
    return { target: { ...access, image, workloadImage, nic: "eth0" }, stop };
  } catch (error) {
    // Unlike `end`, this closes only our copy of the input.
    keeper.stdin.destroy();
    await deleted;
    throw error;
  }
}

/** These take minutes, so their output is shown. The program inherits `held`, and keeps it open while it runs. */
async function runAloud(argv: readonly string[], signal: AbortSignal, held?: Writable): Promise<void> {
  const [program = "", ...args] = argv;
  signal.throwIfAborted();
  const child = spawn(program, args, { cwd: repositoryPath("."), signal, stdio: ["ignore", 2, 2, held ?? "ignore"] });
  const [code] = await once(child, "exit");
  if (code !== 0) throw new Error(`${argv.join(" ")} failed`);
}
