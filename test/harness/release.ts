import { spawnSync } from "node:child_process";
import { cp, symlink, unlink } from "node:fs/promises";
import { join } from "node:path";
import { cached } from "./cache.ts";
import { repositoryPath } from "./layout.ts";
import { run } from "./process.ts";

/** The commit of the release that upgrades are tested from. */
export const RELEASE = "ad354ee";

/** False in a shallow clone, and in a copy without git's history. */
export function hasRelease(): boolean {
  return spawnSync("git", ["cat-file", "-e", `${RELEASE}^{commit}`], { cwd: repositoryPath(".") }).status === 0;
}

/** The release's source tree. Its `app/` holds the commands, built with today's dependencies. */
export function releaseTree(): Promise<string> {
  return cached("release", [RELEASE, process.version], async (dir) => {
    await run(["git", "archive", `--output=${dir}/source.tar`, RELEASE], { cwd: repositoryPath(".") });
    await run(["tar", "-xf", "source.tar"], { cwd: dir });
    await symlink(repositoryPath("node_modules"), join(dir, "node_modules"));
    await run(["npm", "run", "generate"], { cwd: dir });
    await run([process.execPath, "--import", "tsx", "scripts/bundle.ts", "app/dist"], { cwd: dir });
    await unlink(join(dir, "node_modules"));
    await cp(join(dir, "package.json"), join(dir, "app/package.json"));
    await run(["chmod", "-R", "a+rX", "app"], { cwd: dir });
  });
}
