import { type Command, CommanderError } from "commander";
import { NodeallocError } from "../../support/errors.ts";
import { escapeControls } from "../../support/safe-text.ts";

const EXIT_FAILED = 1;
const EXIT_WRONG_CALL = 2;

/** The arguments are at fault, not the file: exit status 2. */
export class WrongCall extends Error {}

/** The parser of a flag that may be repeated. */
export function repeated(value: string, earlier: readonly string[] = []): string[] {
  return [...earlier, value];
}

/** Runs the command that the arguments name, and sets the exit code. `program` must have `exitOverride` on. */
export async function runProgram(program: Command): Promise<void> {
  // A reader such as `head` may leave early.
  process.stdout.on("error", (error: NodeJS.ErrnoException) => {
    if (error.code !== "EPIPE") throw error;
  });
  try {
    await program.parseAsync();
  } catch (error) {
    if (error instanceof CommanderError) {
      process.exitCode = error.exitCode === 0 ? 0 : EXIT_WRONG_CALL;
    } else if (error instanceof NodeallocError) {
      console.error(`${program.name()}: ${error.message.split("\n").map(escapeControls).join("\n")}`);
      process.exitCode = EXIT_FAILED;
    } else {
      throw error;
    }
  }
}
