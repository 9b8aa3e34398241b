import { type ChildProcessWithoutNullStreams, execFile, spawn } from "node:child_process";
import { Socket } from "node:net";
import { hasCode, NodeallocError } from "../../support/errors.ts";

export type Tool = "ip" | "tc";

export interface Program {
  readonly tool: Tool | "nft";
  readonly flags: readonly string[];
  /** The path of a network namespace; `undefined` for the agent's own, which is the host's. */
  readonly namespace: string | undefined;
}

/** Of one command. */
export interface Outcome {
  readonly output: string;
  readonly error?: string;
}

export const TIMEOUT_MS = 20_000;
const MAX_OUTPUT = 32 * 2 ** 20;

const oneLine = (text: string): string => text.trim().replace(/\s+/g, " ");

const fileOf = ({ tool, namespace }: Program): string => (namespace ? "nsenter" : tool);

function argumentsOf({ tool, flags, namespace }: Program, words: readonly string[]): string[] {
  return [...(namespace ? [`--net=${namespace}`, "--", tool] : []), ...flags, ...words];
}

const environment = () => ({ PATH: `${process.env.PATH ?? "/usr/bin:/bin"}:/usr/sbin:/sbin`, LC_ALL: "C" });

function notFinished(program: Program, cause: Error & { code?: unknown; signal?: unknown }): Error {
  const why = hasCode(cause, "ENOENT") ? "is not installed" : `did not finish (${cause.signal ?? cause.code})`;
  return new NodeallocError("unavailable", `${fileOf(program)} ${why}`, { cause });
}

function spawnProgram(program: Program, words: readonly string[]): ChildProcessWithoutNullStreams {
  return spawn(fileOf(program), argumentsOf(program, words), { env: environment() });
}

/**
 * Runs the task with the path of a network namespace that ends with it, or with `undefined` if the agent may not make
 * one. `ip` holds the namespace, and its first answer shows that it has got there.
 */
export async function inScratchNamespace<T>(task: (namespace: string | undefined) => Promise<T>): Promise<T> {
  const holder = spawn("unshare", ["--net", "ip", "-batch", "-"], { env: environment(), timeout: TIMEOUT_MS });
  const isHeld = new Promise<boolean>((resolve) => {
    holder.stdout.once("data", () => resolve(true));
    holder.on("error", () => resolve(false)).on("close", () => resolve(false));
  });
  holder.stdin.on("error", () => {}).write("link show\n");
  try {
    return await task((await isHeld) ? `/proc/${holder.pid}/ns/net` : undefined);
  } finally {
    holder.kill("SIGKILL");
  }
}

/** Starts the program for this one command, whose words may be any text. */
export function runAlone(program: Program, words: readonly string[]): Promise<Outcome> {
  const options = { env: environment(), timeout: TIMEOUT_MS, killSignal: "SIGKILL", maxBuffer: MAX_OUTPUT } as const;
  return new Promise((resolve, reject) => {
    execFile(fileOf(program), argumentsOf(program, words), options, (cause, output, stderr) => {
      if (cause && typeof cause.code !== "number") reject(notFinished(program, cause));
      else resolve({ output, error: cause ? oneLine(stderr) : undefined });
    });
  });
}

/** Bounds what a program can leak, and how long it remembers a link. */
const LIFETIME_MS = 10_000;
/** No such command exists. The complaint about it shows that all before it are done. */
const END_MARK = "end-of-batch";

/** One `ip` or `tc` that takes batch after batch, since starting it costs far more than its commands do. */
export class BatchProgram {
  readonly #child: ChildProcessWithoutNullStreams;
  readonly #lifetime = setTimeout(() => this.end(), LIFETIME_MS).unref();
  readonly #printed = { stdout: "", stderr: "" };
  #linesSent = 0;
  #failure: Error | undefined;
  #isOpen = true;
  #wake = (): void => {};

  constructor(private readonly program: Program) {
    this.#child = spawnProgram(program, ["-force", "-batch", "-"]);
    this.#child.on("error", (cause) => this.#fail(notFinished(program, cause)));
    // Without descriptors to spare there is the error, and no streams.
    if (!this.#child.stdout) return;
    this.#child.on("close", (code, signal) =>
      this.#fail(this.#complaint(oneLine(this.#printed.stderr) || `it ended (${signal ?? code})`)),
    );
    // A program that ends before it has read its input says why as it closes.
    this.#child.stdin.on("error", () => {});
    for (const name of ["stdout", "stderr"] as const) {
      this.#child[name].setEncoding("utf8").on("data", (text: string) => {
        this.#printed[name] += text;
        if (this.#printed[name].length > MAX_OUTPUT) this.#fail(this.#complaint("it printed too much"));
        this.#wake();
      });
    }
    // Between batches it must not keep the agent from exiting. It then ends with its input.
    this.#child.unref();
    for (const pipe of this.#child.stdio) if (pipe instanceof Socket) pipe.unref();
  }

  get isOpen(): boolean {
    return this.#isOpen;
  }

  /** A batch that it has been given still runs. */
  end(): void {
    this.#isOpen = false;
    clearTimeout(this.#lifetime);
    this.#child.stdin?.end();
  }

  /** Runs every line, failed or not. One batch at a time. A query that succeeds prints one array; a change, nothing. */
  async run(lines: readonly string[], areQueries: boolean): Promise<Outcome[]> {
    const firstLine = this.#linesSent + 1;
    this.#linesSent += lines.length + 1;
    const timer = setTimeout(() => this.#fail(this.#complaint(`no answer in ${TIMEOUT_MS / 1000} s`)), TIMEOUT_MS);
    try {
      this.#child.stdin?.write(`${[...lines, END_MARK].join("\n")}\n`);
      await this.#until(() => this.#printed.stderr.endsWith(`Command failed -:${this.#linesSent}\n`));
      const complaints = [...this.#printed.stderr.matchAll(/(.*?)Command failed -:(\d+)\n/gs)].slice(0, -1);
      const errors = new Map(complaints.map(([, text = "", line]) => [Number(line) - firstLine, oneLine(text)]));
      this.#printed.stderr = "";
      // A query that failed midway has printed something, which the next batch might take for its answer.
      if (areQueries && errors.size > 0) this.end();
      const outputs = await this.#arrays(areQueries ? lines.length - errors.size : 0);
      return lines.map((_, index) => {
        const error = errors.get(index);
        return error === undefined ? { output: outputs.shift() ?? "" } : { output: "", error };
      });
    } finally {
      clearTimeout(timer);
    }
  }

  /** They were written before the end mark, but come through another pipe. Each starts a line. */
  async #arrays(count: number): Promise<string[]> {
    const arrays = (): string[] => this.#printed.stdout.split(/^(?=\[)/m).filter(Boolean);
    await this.#until(() => count === 0 || (this.#printed.stdout.endsWith("]\n") && arrays().length >= count));
    const found = arrays();
    this.#printed.stdout = "";
    if (found.length === count) return found;
    // From here on, no answer could be matched with its question.
    throw this.#fail(this.#complaint(`it printed ${found.length} answers to ${count} questions`));
  }

  async #until(isDone: () => boolean): Promise<void> {
    while (!isDone()) {
      if (this.#failure) throw this.#failure;
      await new Promise<void>((resolve) => {
        this.#wake = resolve;
      });
    }
  }

  #complaint(why: string): Error {
    return new NodeallocError("unavailable", `${this.program.tool} failed: ${why}`);
  }

  #fail(error: Error): Error {
    this.#failure ??= error;
    this.end();
    this.#child.kill("SIGKILL");
    this.#wake();
    return this.#failure;
  }
}
