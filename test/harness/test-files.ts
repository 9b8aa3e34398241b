import { readdirSync, readFileSync } from "node:fs";
import { repositoryPath } from "./layout.ts";

/** The paths of the test files in a folder of test/. */
export function testFilesIn(folder: string): string[] {
  const dir = repositoryPath(`test/${folder}`);
  return readdirSync(dir)
    .filter((name) => name.endsWith(".test.ts"))
    .map((name) => `${dir}/${name}`);
}

/** Whether a test file has the agent run with other values than the defaults, which is a rollout on every node. */
export function changesValues(path: string): boolean {
  return /installAgent\([^)]|uninstallAgent|installRelease|runChaos/.test(readFileSync(path, "utf8"));
}
