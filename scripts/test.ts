// Runs every group of tests that this machine can, and names the rest. Under CI=true, leaving one out is a failure.
import { installMissingPackages, obstacleTo, PROJECTS } from "../test/harness/requirements.ts";
import { runScript, runVitest } from "./run.ts";

await runScript(async () => {
  await installMissingPackages(PROJECTS, console.error);
  const leftOut = PROJECTS.filter(obstacleTo).map((project) => `  ${project}: ${obstacleTo(project)}`);
  if (leftOut.length > 0 && process.env.CI === "true") {
    throw new Error(`under CI=true no tests may be left out, and these cannot run:\n${leftOut.join("\n")}`);
  }
  const projects = PROJECTS.filter((project) => !obstacleTo(project)).map((project) => `--project=${project}`);
  const code = await runVitest([...projects, ...process.argv.slice(2)]);
  if (leftOut.length > 0) console.error(`These tests were left out:\n${leftOut.join("\n")}`);
  return code;
});
