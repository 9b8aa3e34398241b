import { type Command, InvalidArgumentError, Option } from "commander";
import { parseCpuList } from "../../linux/cpu-list.ts";
import { parseKubeletMinor } from "../../state-files/verify/kubelet-readers.ts";
import { NodeallocError } from "../../support/errors.ts";
import { escapeControls, renderJson } from "../../support/safe-text.ts";
import { repeated, WrongCall } from "../shared/run-program.ts";
import type { RepairFlags } from "./repair.ts";
import type { Report } from "./report.ts";

export function addCheckpointCommand(program: Command): void {
  const checkpoint = program
    .command("checkpoint")
    .description("Read, verify and repair the state files of kubelet, Katalyst and nodealloc");

  subcommand(checkpoint, "inspect", "Show what a state file holds").action(
    reporting(async (path) => (await import("./inspect.ts")).inspect(path)),
  );

  withTarget(subcommand(checkpoint, "verify", "Say whether a state file is intact, and whether kubelet would load it"))
    .option("--node-name <name>", "the node that nodealloc's records must belong to")
    .action(reporting(async (path, flags) => (await import("./verify.ts")).verify(path, flags)));

  withTarget(subcommand(checkpoint, "repair", "Show how a state file can be repaired, and with --write, repair it"))
    .option("--write", "replace the file and keep a backup; kubelet must be stopped")
    .option("--accept-loss <keys>", "agree to lose what these JSON keys hold, such as podEntries", commaSeparated)
    .option("--accept-unverified", "use content that no checksum confirms")
    .optionsGroup("Rebuilding dra_manager_state:")
    .option("--rebuild", "rebuild even an intact file: adds the claims that kubelet has forgotten")
    .addOption(new Option("--node-name <name>", "the node whose pods to read").env("NODE_NAME"))
    .option("--kubeconfig <file>", "kubelet's own will do (default: $KUBECONFIG, the pod's account, ~/.kube/config)")
    .option("--cdi-dir <dir>", "where the CDI files are; repeatable (default: /etc/cdi and /var/run/cdi)", repeated)
    .option("--common-cdi-id <id>", "a CDI ID that its driver returns with every device; repeatable", repeated)
    .action(reporting(async (path, flags) => (await import("./repair.ts")).repair(path, flags)));
}

function subcommand(parent: Command, name: string, description: string): Command {
  return parent
    .command(name)
    .description(description)
    .argument("<path>", "a state file, - for standard input, or nodealloc's state directory")
    .addOption(new Option("-o, --output <format>", "the output's format").choices(["text", "json"]).default("text"))
    .addHelpText("after", "\nExit status: 0 if the file is good, 1 if it is bad, 2 for a wrong call.");
}

function withTarget(command: Command): Command {
  return command
    .option("--kubelet-version <version>", "the kubelet that is to load the file, such as 1.34", kubeletMinor)
    .option("--pod-level-resource-managers", "that kubelet has the feature gate PodLevelResourceManagers on")
    .option("--policy <name>", "the CPU or memory manager policy that kubelet is configured with")
    .option(
      "--sysfs-dir <dir>",
      "compare a memory or CPU file with the machine that this sysfs describes, usually /sys",
    )
    .option("--reserved-cpus <list>", "the CPUs that kubelet reserves, such as 0-1,16", cpuList)
    .option("--strict-cpu-reservation", "that kubelet has the CPU policy option strict-cpu-reservation");
}

function reporting(work: (path: string, flags: RepairFlags) => Promise<Report>) {
  return async (path: string, flags: RepairFlags & { output: "text" | "json" }, command: Command): Promise<void> => {
    try {
      const { good, json, lines } = await work(path, flags);
      console.log(flags.output === "json" ? renderJson(json) : lines.map(escapeControls).join("\n"));
      process.exitCode = good ? 0 : 1;
    } catch (error) {
      if (error instanceof WrongCall) command.error(`error: ${escapeControls(error.message)}`);
      throw error instanceof NodeallocError ? new NodeallocError(error.code, escapeControls(error.message)) : error;
    }
  };
}

function kubeletMinor(version: string): number {
  const minor = parseKubeletMinor(version);
  if (minor === undefined) throw new InvalidArgumentError("Give a version such as 1.34 or v1.34.3.");
  return minor;
}

function cpuList(list: string): number[] {
  const cpus = parseCpuList(list.trim().replace(/\s*,\s*/g, ","));
  if (!cpus?.length) throw new InvalidArgumentError("Give a list such as 0-1,16.");
  return cpus;
}

function commaSeparated(value: string, earlier: readonly string[] = []): string[] {
  return [...earlier, ...value.split(",").map((key) => key.trim())];
}
