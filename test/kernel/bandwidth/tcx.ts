import { join } from "node:path";
import { repositoryPath } from "../../harness/layout.ts";
import { run } from "../../harness/process.ts";

/** Compiles tcx.c into `dir`, and returns the program's path. */
export async function buildTcxLoader(dir: string): Promise<string> {
  const program = join(dir, "tcx");
  await run(["gcc", "-Wall", "-o", program, repositoryPath("test/kernel/bandwidth/tcx.c")]);
  return program;
}
