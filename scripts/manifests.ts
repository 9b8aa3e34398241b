// Writes the generated files of deploy/. A test fails when they are out of date.
import { mkdir, writeFile } from "node:fs/promises";
import { dirname, join } from "node:path";
import { repositoryPath } from "../test/harness/layout.ts";
import { installTools } from "../test/harness/tools.ts";
import { chartFiles, manifestFiles } from "./deploy/generated-files.ts";

async function write(files: Record<string, string>): Promise<void> {
  for (const [path, content] of Object.entries(files)) {
    await mkdir(dirname(repositoryPath(path)), { recursive: true });
    await writeFile(repositoryPath(path), content);
  }
}

await write(await chartFiles());
await write(await manifestFiles(join(await installTools(console.error, ["helm"]), "helm")));
