import { Command } from "commander";
import manifest from "../../package.json" with { type: "json" };
import { addCheckpointCommand } from "./checkpoint/command.ts";
import { addDoctorCommand } from "./doctor/command.ts";
import { addControllerCommand, addNodeCommands } from "./node-commands.ts";
import { runProgram } from "./shared/run-program.ts";

// A command's file declares its flags and imports its work only when it runs, so `--help` answers at once.
const program = new Command("nodealloc")
  .description(
    "Grants and enforces cores, NUMA memory, huge pages, NIC bandwidth and disk I/O through DRA, and shows every claim",
  )
  .version(manifest.version)
  .showHelpAfterError("(add --help for usage)")
  .exitOverride();
addNodeCommands(program);
addControllerCommand(program);
addCheckpointCommand(program);
addDoctorCommand(program);

void runProgram(program);
