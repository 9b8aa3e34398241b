import { expect, test } from "vitest";
import { repositoryPath } from "../harness/layout.ts";
import { tryRun } from "../harness/process.ts";
import { actionlintProgram } from "./tools.ts";

test("actionlint accepts the kind workflow", async () => {
  const workflow = repositoryPath(".github/workflows/kind.yaml");
  expect(await tryRun([await actionlintProgram(), workflow])).toMatchObject({ code: 0, stdout: "" });
});
