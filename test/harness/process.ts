import { spawn } from "node:child_process";

export interface RunOptions {
  readonly input?: string | Buffer;
  readonly cwd?: string;
  /** Added to this process's environment. */
  readonly env?: NodeJS.ProcessEnv;
  /** Default: five minutes. */
  readonly timeoutMs?: number;
}

export interface Outcome {
  readonly code: number;
  readonly stdout: string;
  readonly stderr: string;
}

/** Runs a program without a shell. A failing exit code is an outcome; only a timeout or a missing program rejects. */
export function tryRun(argv: readonly string[], options: RunOptions = {}): Promise<Outcome> {
  const [program = "", ...args] = argv;
  const { timeoutMs = 300_000 } = options;
  return new Promise((resolve, reject) => {
    const child = spawn(program, args, { cwd: options.cwd, env: { ...process.env, ...options.env } });
    let stdout = "";
    let stderr = "";
    const timer = setTimeout(() => {
      child.kill("SIGKILL");
      reject(new Error(`${argv.join(" ")} did not end within ${timeoutMs} ms\n${stdout}${stderr}`));
    }, timeoutMs);
    child.stdout.setEncoding("utf8").on("data", (text: string) => {
      stdout += text;
    });
    child.stderr.setEncoding("utf8").on("data", (text: string) => {
      stderr += text;
    });
    // A program may end without reading its input; its exit code tells whether that matters.
    child.stdin.on("error", () => {}).end(options.input);
    child.on("error", (cause) => {
      clearTimeout(timer);
      reject(new Error(`cannot run ${program}: ${cause.message}`, { cause }));
    });
    child.on("close", (code) => {
      clearTimeout(timer);
      resolve({ code: code ?? 128, stdout, stderr });
    });
  });
}

/** Returns the standard output, or rejects with all that the program printed. */
export async function run(argv: readonly string[], options: RunOptions = {}): Promise<string> {
  return outputOf(argv, await tryRun(argv, options));
}

export function outputOf(argv: readonly string[], { code, stdout, stderr }: Outcome): string {
  if (code !== 0) throw new Error(`${argv.join(" ")} exited with ${code}\n${stderr}${stdout}`);
  return stdout;
}

/** Quotes words so that a POSIX shell reads them back unchanged. */
export function shellWords(words: readonly string[]): string {
  return words.map((word) => `'${word.replaceAll("'", `'\\''`)}'`).join(" ");
}
