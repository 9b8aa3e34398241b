#!/usr/bin/env node
import { Command, CommanderError } from "commander";
import manifest from "../../package.json" with { type: "json" };
import { NodeallocError } from "../errors.ts";
import { addAgentCommand } from "./agent.ts";
import { addCheckpointCommand } from "./checkpoint.ts";
import { addCleanupCommand } from "./cleanup.ts";
import { addCordonCommands } from "./cordon.ts";
import { addDoctorCommand } from "./doctor.ts";
import { addReleaseCommand } from "./release.ts";

const EXIT_FAILED = 1;
const EXIT_WRONG_CALL = 2;

// A command's file declares its flags and imports its work only when it runs, so `--help` answers at once.
const program = new Command("nodealloc")
  .description("Grants and enforces NUMA memory, huge pages and NIC bandwidth through DRA, and shows every claim")
  .version(manifest.version)
  .showHelpAfterError("(add --help for usage)")
  .exitOverride();
addAgentCommand(program);
addCordonCommands(program);
addReleaseCommand(program);
addCleanupCommand(program);
addCheckpointCommand(program);
addDoctorCommand(program);

try {
  await program.parseAsync();
} catch (error) {
  if (error instanceof CommanderError) {
    process.exitCode = error.exitCode === 0 ? 0 : EXIT_WRONG_CALL;
  } else if (error instanceof NodeallocError) {
    console.error(`nodealloc: ${error.message}`);
    process.exitCode = EXIT_FAILED;
  } else {
    throw error;
  }
}
