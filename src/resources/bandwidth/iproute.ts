import { execFile } from "node:child_process";
import { hasCode, NodeallocError } from "../../errors.ts";

export type Tool = "ip" | "tc";
/** The words after the tool's name. */
export type Command = readonly string[];
/** The path of a network namespace; `undefined` for the agent's own, which is the host's. */
export type Namespace = string | undefined;

interface Outcome {
  readonly output: string;
  readonly error?: string;
}

const TIMEOUT_MS = 20_000;
const MAX_OUTPUT = 32 * 2 ** 20;
// A batch file has comments, quotes and line continuations, and no way to escape them.
const PLAIN_WORD = /^[\w.:/@=+-]+$/;
const GONE = /Cannot find device|does not exist|No such device/;

function run(namespace: Namespace, tool: Tool, args: readonly string[], input = "") {
  const [program = tool, ...rest] = [...(namespace ? ["nsenter", `--net=${namespace}`, "--"] : []), tool, ...args];
  const env = { PATH: `${process.env.PATH ?? "/usr/bin:/bin"}:/usr/sbin:/sbin`, LC_ALL: "C" };
  const options = { env, timeout: TIMEOUT_MS, killSignal: "SIGKILL", maxBuffer: MAX_OUTPUT } as const;
  return new Promise<{ stdout: string; stderr: string; failed: boolean }>((resolve, reject) => {
    const child = execFile(program, rest, options, (cause, stdout, stderr) => {
      if (!cause || typeof cause.code === "number") return resolve({ stdout, stderr, failed: cause !== null });
      const why = hasCode(cause, "ENOENT") ? "is not installed" : `did not finish (${cause.signal ?? cause.code})`;
      reject(new NodeallocError("unavailable", `${program} ${why}`, { cause }));
    });
    // A program that ends before it has read its input says why in its exit status.
    child.stdin?.on("error", () => {}).end(input);
  });
}

const oneLine = (text: string): string => text.trim().replace(/\s+/g, " ");

/** Runs every command, failed or not, in one process where their words allow it. */
async function runAll(namespace: Namespace, tool: Tool, flags: string[], commands: readonly Command[]) {
  const outcomes: Outcome[] = [];
  if (commands.length === 0) return outcomes;
  if (!commands.every((command) => command.every((word) => PLAIN_WORD.test(word)))) {
    for (const command of commands) {
      const { stdout, stderr, failed } = await run(namespace, tool, [...flags, ...command]);
      outcomes.push({ output: stdout, error: failed ? oneLine(stderr) : undefined });
    }
    return outcomes;
  }
  const script = commands.map((command) => `${command.join(" ")}\n`).join("");
  const { stdout, stderr, failed } = await run(namespace, tool, [...flags, "-force", "-batch", "-"], script);
  const errors = new Map<number, string>();
  for (const [, message = "", line] of stderr.matchAll(/(.*?)Command failed -:(\d+)\n/gs)) {
    errors.set(Number(line) - 1, oneLine(message));
  }
  // Each query that succeeds prints one array, which starts a line.
  const outputs = stdout.split(/^(?=\[)/m).filter(Boolean);
  const miscounted = flags.length > 0 && outputs.length + errors.size !== commands.length;
  if ((failed && errors.size === 0) || miscounted) {
    throw new NodeallocError("unavailable", `${tool} failed: ${oneLine(stderr) || "its output is incomplete"}`);
  }
  return commands.map((_, index): Outcome => {
    const error = errors.get(index);
    return error === undefined ? { output: outputs.shift() ?? "" } : { output: "", error };
  });
}

function check(tool: Tool, commands: readonly Command[], outcomes: readonly Outcome[], harmless?: RegExp): void {
  const index = outcomes.findIndex(({ error }) => error !== undefined && !harmless?.test(error));
  if (index < 0) return;
  const command = JSON.stringify([tool, ...(commands[index] ?? [])].join(" "));
  throw new NodeallocError("unavailable", `${command} failed: ${outcomes[index]?.error}`);
}

/** The JSON text that each query printed; empty for a device that does not exist. */
export async function query(
  namespace: Namespace,
  tool: Tool,
  commands: readonly Command[],
  flags: readonly string[],
): Promise<string[]> {
  const outcomes = await runAll(namespace, tool, ["-json", ...flags], commands);
  check(tool, commands, outcomes, GONE);
  return outcomes.map(({ output }) => output);
}

export async function change(namespace: Namespace, tool: Tool, commands: readonly Command[]): Promise<void> {
  check(tool, commands, await runAll(namespace, tool, [], commands));
}

/** As `change`, for deletions: a device that has gone meanwhile is no failure. */
export async function remove(namespace: Namespace, tool: Tool, commands: readonly Command[]): Promise<void> {
  check(tool, commands, await runAll(namespace, tool, [], commands), GONE);
}
