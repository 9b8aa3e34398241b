import { cp, mkdir, symlink } from "node:fs/promises";
import { dirname, join, relative } from "node:path";
import { pathToFileURL } from "node:url";
import { repositoryPath } from "../harness/layout.ts";
import { run } from "../harness/process.ts";

const NOT_IN_A_CLONE = /^(\.git|node_modules|dist|coverage|src\/generated)$/;

/** Makes the two things that npm can install from, out of a copy of the working tree: packing rebuilds `dist`. */
export async function packageSources(dir: string): Promise<{ tarball: string; git: string }> {
  const copy = join(dir, "source");
  const root = repositoryPath(".");
  await cp(root, copy, { recursive: true, filter: (path) => !NOT_IN_A_CLONE.test(relative(root, path)) });
  const git = (...args: string[]): Promise<string> =>
    run(["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-C", copy, ...args]);
  await git("init");
  await git("add", ".");
  await git("commit", "--no-gpg-sign", "--message=Snapshot");

  await symlink(repositoryPath("node_modules"), join(copy, "node_modules"));
  const packed = await run(["npm", "pack", "--silent", `--pack-destination=${dir}`], { cwd: copy });
  return { tarball: join(dir, packed.trim().split("\n").at(-1) ?? ""), git: `git+${pathToFileURL(copy)}` };
}

/** PATH with this Node.js first, and without the checkout's own programs. */
export function pathWith(node: string): string {
  const dirs = (process.env.PATH ?? "").split(":").filter((dir) => !dir.includes("node_modules"));
  return [dirname(node), ...dirs, "/usr/sbin", "/sbin"].join(":");
}

/** Installs into a new project under this Node.js. */
export async function installPackage(source: string, project: string, node: string): Promise<void> {
  await mkdir(project);
  const install = ["npm", "install", "--no-audit", "--no-fund", "--prefer-offline", `--prefix=${project}`, source];
  await run(install, { cwd: project, env: { PATH: pathWith(node) } });
}
