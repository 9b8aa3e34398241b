#!/usr/bin/env node
import { Command, InvalidArgumentError, Option } from "commander";
import manifest from "../../../package.json" with { type: "json" };
import { usageDefinitions } from "../../resources/registry.ts";
import { CLAIM_STATES } from "../../status/states.ts";
import { addClusterFlags, parseTimeout } from "../cluster/flags.ts";
import { addDoctorFlags } from "../doctor/command.ts";
import { addSetFlags } from "../set/command.ts";
import { FORMATS } from "../shared/output.ts";
import { runProgram } from "../shared/run-program.ts";

function parseState(text: string): string {
  const state = CLAIM_STATES.find((known) => known.toLowerCase() === text.toLowerCase());
  if (!state) throw new InvalidArgumentError(`Expected one of ${CLAIM_STATES.join(", ")}.`);
  return state;
}

const AGENT_NAMESPACE_HELP = "where the agents run (default: any that you may list, or else nodealloc)";

const windowOption = (): Option =>
  new Option("--window <time>", "how long to measure, from 1s to 10m").default(1000, "1s").argParser((text) => {
    const milliseconds = parseTimeout(text);
    if (milliseconds >= 1000 && milliseconds <= 600_000) return milliseconds;
    throw new InvalidArgumentError("Expected from 1s to 10m.");
  });

const sortKeys = usageDefinitions().flatMap(({ podColumns }) =>
  Object.keys(podColumns).map((key) => key.toLowerCase()),
);

function parseSortKey(text: string): string {
  const key = sortKeys.find((known) => [known, `${known}s`].includes(text.toLowerCase()));
  if (!key) throw new InvalidArgumentError(`Expected one of ${sortKeys.join(", ")}.`);
  return key;
}

const program = new Command("kubectl nodealloc")
  .description(
    "Asks for cores, memory, bandwidth and disk I/O, shows who holds and uses each node's DRA devices, and explains stuck pods",
  )
  .version(manifest.version)
  .option("-n, --namespace <name>", "the namespace (default: the context's)")
  .configureHelp({ showGlobalOptions: true })
  .showHelpAfterError("(add --help for usage)")
  .exitOverride();
addClusterFlags(program, FORMATS).hook("preAction", (_, command) => {
  const { output, selector, allNamespaces } = command.optsWithGlobals();
  const name = command.name();
  if (output === "name" && (name === "why" || name === "doctor")) command.error(`error: ${name} has no -o name`);
  if (name === "set") return;
  if (command.args.length > 0 && (selector || allNamespaces))
    command.error("error: a name cannot be given with -l or -A");
  if (name === "why" && command.args.length === 0 && !selector)
    command.error("error: name a pod or a workload, or give -l");
});

addSetFlags(program.command("set"))
  .description("give the pods of a Deployment, StatefulSet, DaemonSet or CronJob a claim")
  .action(async (workloads: string[], _, command: Command) => {
    const { runSet } = await import("../set/set.ts");
    await runSet(workloads, command.optsWithGlobals());
  });

program
  .command("top")
  .description("show how much of each device of each node is granted, free and busy")
  .argument("[node]", "only this node")
  .option("-l, --selector <labels>", "only nodes with these labels, such as pool=fast")
  .option("--driver <name>", "only this driver's devices")
  .option("--by-namespace", "sum the grants of each namespace, or of the one named with -n")
  .option("--no-headers", "leave out the header line")
  .action(async (node: string | undefined, { byNamespace }, command: Command) => {
    const { showNamespaces, showTop } = await import("./listing.ts");
    await (byNamespace ? showNamespaces : showTop)({ ...command.optsWithGlobals(), node });
  });

program
  .command("usage")
  .description("show what pods use and wait for, beside their grants")
  .argument("[pod]", "only this pod, or the pods of a workload such as deploy/web")
  .option("-A, --all-namespaces", "in every namespace")
  .option("-l, --selector <labels>", "only pods with these labels, such as app=web")
  .option("--node <name>", "only on this node")
  .option("--all-pods", "one row for each running pod, with or without claims")
  .addOption(new Option("--sort-by <column>", "the largest first").choices(sortKeys).argParser(parseSortKey))
  .addOption(windowOption())
  .option("-w, --watch", "print it again and again")
  .option("--agent-namespace <name>", AGENT_NAMESPACE_HELP)
  .option("--no-headers", "leave out the header line")
  .action(async (subject: string | undefined, _, command: Command) => {
    const { showUsage } = await import("../usage/usage.ts");
    await showUsage({ ...command.optsWithGlobals(), subject });
  });

program
  .command("claims")
  .description("list the claims that nodes hold")
  .option("-A, --all-namespaces", "in every namespace")
  .option("--node <name>", "only on this node")
  .option("-l, --selector <labels>", "only those of pods with these labels, such as app=web")
  .option("--driver <name>", "only with a device of this driver")
  .addOption(new Option("--state <state>", "only in this state").choices(CLAIM_STATES).argParser(parseState))
  .option("--no-headers", "leave out the header line")
  .action(async (_, command: Command) => {
    const { showClaims } = await import("./listing.ts");
    await showClaims(command.optsWithGlobals());
  });

program
  .command("why")
  .description("say why a pod is pending, stuck, unenforced or held back by its neighbours, and what to do")
  .argument("[pod]", "the pod's name, or a workload such as deploy/web")
  .option("-l, --selector <labels>", "the pods with these labels, such as app=web")
  .addOption(windowOption())
  .option("--agent-namespace <name>", AGENT_NAMESPACE_HELP)
  .addHelpText(
    "after",
    "\nExit status: 0 if all is well, 3 if a claim is at fault, 4 if a pod is not well for another cause or not yet.",
  )
  .action(async (pod: string | undefined, _, command: Command) => {
    const { showWhy } = await import("../why/why.ts");
    await showWhy(pod, command.optsWithGlobals());
  });

addDoctorFlags(program.command("doctor"))
  .description("check the cluster; `nodealloc doctor` on a node checks that node too")
  .action(async (_, command: Command) => {
    const { runDoctor } = await import("../doctor/doctor.ts");
    await runDoctor(command.optsWithGlobals());
  });

if (process.argv[2] === "__complete") {
  void import("./completion.ts").then(({ printCompletions }) => printCompletions(program, process.argv.slice(3)));
} else {
  const switches = [program, ...program.commands].flatMap(({ options }) => options).filter(({ required }) => !required);
  // Habits of kubectl's users: `-o=yaml`, `--watch=true`, and `--dry-run` without a value.
  process.argv = process.argv.flatMap((word, at, words) => {
    if (word === "--dry-run" && !/^(none|client|server)$/.test(words[at + 1] ?? "")) return "--dry-run=client";
    const [, flag = "", value] = /^(.+)=(true|false)$/.exec(word) ?? [];
    if (switches.some(({ short, long }) => flag === short || flag === long)) {
      const opposite = switches.find(({ long }) => long === flag.replace("--", "--no-"))?.long;
      return value === "true" ? flag : (opposite ?? []);
    }
    return /^-[a-z]=/.test(word) ? [word.slice(0, 2), word.slice(3)] : word;
  });
  void runProgram(program);
}
