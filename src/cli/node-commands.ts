// The commands that run, steer and remove the agent of a node, and the one that runs the cluster's controller.

import { type Command, InvalidArgumentError, Option } from "commander";
import type { CleanupOptions } from "../agent/cleanup.ts";
import type { AgentOptions, ListenAddress } from "../agent/options.ts";
import { tuneV8 } from "../agent/v8-flags.ts";
import type { ControllerOptions } from "../controller/run-controller.ts";
import { invalid, NodeallocError } from "../support/errors.ts";
import { escapeControls } from "../support/safe-text.ts";
import { nodeFlags } from "./shared/node-flags.ts";

const DEFAULT_LISTEN = "127.0.0.1:9477";

function parseListen(text: string): ListenAddress {
  const [, bracketed, plain, port] = /^(?:\[([^\]]+)\]|([^:]*)):(\d{1,5})$/.exec(text) ?? [];
  if (!port || Number(port) > 65_535)
    throw new InvalidArgumentError(`Expected HOST:PORT, such as ${DEFAULT_LISTEN} or [::]:9477.`);
  return { host: bracketed ?? plain ?? "", port: Number(port) };
}

function listenOption(fallback: string): Option {
  return new Option("--listen <host:port>", "where to serve /metrics, /healthz and /readyz")
    .default(parseListen(fallback), fallback)
    .argParser(parseListen);
}

function logLevelOption(): Option {
  return new Option("--log-level <level>", "the least that is logged")
    .choices(["debug", "info", "warn", "error"])
    .default("info");
}

function parseNodeName(text: string): string {
  if (/^[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?$/.test(text)) return text;
  throw new InvalidArgumentError("Expected a Node's name: lower-case letters, digits, dashes and dots.");
}

async function whyNoAnswer(stateDir: string): Promise<string> {
  const { isLocked } = await import("../checkpoint/state-lock.ts");
  return (await isLocked(stateDir))
    ? `the agent on ${stateDir} has no control socket yet; check that the directory is writable, and try again in 10 s`
    : `no agent is running on ${stateDir}; without one, use nodealloc cleanup`;
}

function parseSeconds(text: string): number {
  if (/^\d{1,5}$/.test(text)) return Number(text);
  throw new InvalidArgumentError("Expected a whole number of seconds.");
}

export function addNodeCommands(program: Command): void {
  const agent = program
    .command("agent")
    .description("run the agent of one node")
    .option("--config <file>", "the configuration, as YAML or JSON")
    .addOption(
      new Option("--node-name <name>", "this node's name")
        .env("NODE_NAME")
        .argParser(parseNodeName)
        .makeOptionMandatory(),
    )
    .option("--kubeconfig <file>", "how to reach the API server (default: $KUBECONFIG, or the pod's service account)");
  for (const flag of Object.values(nodeFlags)) agent.addOption(flag());
  agent
    .addOption(listenOption(DEFAULT_LISTEN))
    .option("--usage-listen <host:port>", "where to answer `kubectl nodealloc usage` (default: nowhere)", parseListen)
    .addOption(logLevelOption())
    .option("--ready-file <path>", "a path that exists exactly while the agent is ready, for a probe")
    .action(async (options: AgentOptions) => {
      tuneV8();
      const { runAgent } = await import("../agent/agent.ts");
      await runAgent(options);
    });

  const cordons = [
    ["cordon", true, "make this node's agent take no new claims; it goes on enforcing and unpreparing"],
    ["uncordon", false, "let this node's agent take new claims again"],
  ] as const;
  for (const [name, cordoned, description] of cordons) {
    program
      .command(name)
      .description(description)
      .addOption(nodeFlags.stateDir())
      .action(async ({ stateDir }: { stateDir: string }) => {
        const { setCordon } = await import("../agent/control.ts");
        console.log(await setCordon(stateDir, cordoned));
      });
  }

  program
    .command("release")
    .description("make this node's agent give back one stuck claim")
    .argument("<claim>", "the claim's UID, or NAMESPACE/NAME")
    .addOption(nodeFlags.stateDir())
    .option("--force", "release it although a pod may still run on it")
    .action(async (claim: string, { stateDir, force }: { stateDir: string; force?: boolean }) => {
      const { askAgent } = await import("../agent/control.ts");
      const released = await askAgent(stateDir, "release", { claim, force: String(force === true) });
      if (released === undefined) throw new NodeallocError("unavailable", await whyNoAnswer(stateDir));
      console.log(`Released ${released}.`);
    });

  const cleanup = program
    .command("cleanup")
    .description("remove all of nodealloc's state from this node, once its agent has stopped");
  for (const flag of Object.values(nodeFlags)) cleanup.addOption(flag());
  cleanup
    .option("--wait <seconds>", "how long to wait for a running agent to stop", parseSeconds, 60)
    .option("--force", "go on although pods may still run on claims; they lose their limits")
    .action(async (options: CleanupOptions) => {
      const { cleanUp } = await import("../agent/cleanup.ts");
      await cleanUp(options, (line) => console.log(escapeControls(line)));
    });
}

export function addControllerCommand(program: Command): void {
  program
    .command("controller")
    .description("make the claim templates of pods that have the label nodealloc.dev/guarantee")
    .option("--kubeconfig <file>", "how to reach the API server (default: $KUBECONFIG, or the pod's service account)")
    .addOption(listenOption("127.0.0.1:9479"))
    .addOption(logLevelOption())
    .option("--keep-unused <seconds>", "how long a template stays after its last pod", parseSeconds, 600)
    .option("--no-wake-pods", "do not annotate a pod that came before its template; Kubernetes 1.36 does not need it")
    .action(async (options: ControllerOptions) => {
      const { runController } = await import("../controller/run-controller.ts");
      const failure = await runController(options);
      if (failure) throw invalid(failure);
    });
}
