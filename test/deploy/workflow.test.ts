import { expect, test } from "vitest";
import { repositoryPath } from "../harness/layout.ts";
import { tryRun } from "../harness/process.ts";
import { actionlintProgram } from "./tools.ts";

test.each(["ci.yaml", "release.yaml"])("actionlint accepts the GitHub workflow %s", async (name) => {
  const workflow = repositoryPath(`.github/workflows/${name}`);
  expect(await tryRun([await actionlintProgram(), workflow])).toMatchObject({ code: 0, stdout: "" });
});
