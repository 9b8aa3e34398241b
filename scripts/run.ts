import { spawn } from "node:child_process";
import { once } from "node:events";
import { createInterface } from "node:readline";
import { InvalidArgumentError } from "commander";
import { messageOf } from "../src/support/errors.ts";
import { repositoryPath } from "../test/harness/layout.ts";

/** Sets the exit code from `script`, and prints a failure without its stack. */
export async function runScript(script: () => Promise<number>): Promise<void> {
  process.exitCode = await script().catch((error: unknown) => {
    console.error(`error: ${messageOf(error)}`);
    return 1;
  });
}

/**
 * Like `runScript`, for a script that must clean up. Ctrl-C, SIGTERM and a closed terminal abort its signal, and the
 * process ends when the script has.
 */
export function runInterruptibly(script: (signal: AbortSignal) => Promise<number>): Promise<never> {
  const interrupted = new AbortController();
  for (const name of ["SIGINT", "SIGTERM", "SIGHUP"]) process.on(name, () => interrupted.abort());
  const unlessInterrupted = (error: unknown): number | Promise<never> =>
    interrupted.signal.aborted ? 130 : Promise.reject(error);
  // A wait that was under way would otherwise go on asking the cluster that has gone.
  return runScript(() => script(interrupted.signal).catch(unlessInterrupted)).then(() => process.exit());
}

/** Returns the exit code. With `onLine`, that gets the output. */
export async function runVitest(
  args: readonly string[],
  env?: NodeJS.ProcessEnv,
  onLine?: (line: string) => void,
  signal?: AbortSignal,
): Promise<number> {
  const vitest = spawn(process.execPath, [repositoryPath("node_modules/vitest/vitest.mjs"), "run", ...args], {
    cwd: repositoryPath("."),
    env: { ...process.env, ...env },
    signal,
    stdio: onLine ? ["ignore", "pipe", "pipe"] : "inherit",
  });
  for (const output of [vitest.stdout, vitest.stderr]) if (output && onLine) createInterface(output).on("line", onLine);
  const [code] = await once(vitest, "exit");
  return code ?? 1;
}

/** Parses a flag's value. */
export function atLeast(least: number): (text: string) => number {
  return (text) => {
    if (/^\d+$/.test(text) && Number(text) >= least) return Number(text);
    throw new InvalidArgumentError(`Give a whole number from ${least}.`);
  };
}
