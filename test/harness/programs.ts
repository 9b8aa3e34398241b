import { existsSync } from "node:fs";
import { delimiter, join } from "node:path";

/** Finds a program on PATH, or in the administrator's directories, which `sudo` may leave out of it. */
export function findProgram(name: string): string | undefined {
  const dirs = [...(process.env.PATH ?? "").split(delimiter), "/usr/sbin", "/sbin"];
  return dirs.map((dir) => join(dir, name)).find((path) => existsSync(path));
}

export function requireProgram(name: string): string {
  const path = findProgram(name);
  if (!path) throw new Error(`${name} is not on PATH; docs/contributing.md lists the packages that the tests need`);
  return path;
}
