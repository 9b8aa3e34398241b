// The slow builds of the working tree that cluster tests install. `npm test` makes them while other tests wait.
import { join } from "node:path";
import { cached } from "../harness/cache.ts";
import { buildImage } from "./build-image.ts";
import { installPackage, packageSources } from "./install-package.ts";
import { nodeProgram } from "./tools.ts";

/** Names a directory that lasts for one `npm test`. */
export const BUILDS_VARIABLE = "NODEALLOC_TEST_BUILDS";
export const BUILT_IMAGE = "nodealloc.test/built:0.2.0";

const once = (name: string, scratchDir: string, fill: (dir: string) => Promise<void>): Promise<string> =>
  cached(name, [], fill, process.env[BUILDS_VARIABLE] ?? scratchDir);

/** Returns an archive of the Dockerfile's image. */
export async function builtImage(binDir: string, scratchDir: string): Promise<string> {
  const dir = await once("image", scratchDir, (draft) => buildImage(BUILT_IMAGE, join(draft, "image.tar"), binDir));
  return join(dir, "image.tar");
}

/** Returns the `nodealloc` command as installed from each source. */
export async function installedCommands(scratchDir: string): Promise<{ git: string; tarball: string }> {
  const dir = await once("packages", scratchDir, async (draft) => {
    const { git, tarball } = await packageSources(draft);
    // A git URL is built as it is installed, so it gets the older Node.js.
    await Promise.all([
      nodeProgram(20).then((node) => installPackage(git, join(draft, "git"), node)),
      nodeProgram(24).then((node) => installPackage(tarball, join(draft, "tarball"), node)),
    ]);
  });
  const command = (source: string): string => join(dir, source, "node_modules/.bin/nodealloc");
  return { git: command("git"), tarball: command("tarball") };
}
