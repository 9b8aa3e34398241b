import { createHash } from "node:crypto";
import { existsSync } from "node:fs";
import { mkdir, mkdtemp, rename, rm } from "node:fs/promises";
import { homedir } from "node:os";
import { join } from "node:path";

/** Holds the programs, image layers and logs of the test cluster. It is safe to delete between runs. */
export const CACHE_DIR: string =
  process.env.NODEALLOC_TEST_CACHE ?? join(process.env.XDG_CACHE_HOME ?? join(homedir(), ".cache"), "nodealloc-test");

/**
 * Returns the directory that `fill` made for these inputs, filling it on first use. It appears whole or not at all,
 * so an interrupted or concurrent run does no harm.
 */
export async function cached(
  name: string,
  inputs: unknown,
  fill: (dir: string) => Promise<void>,
  parent = CACHE_DIR,
): Promise<string> {
  const dir = join(parent, `${name}-${fingerprint(inputs)}`);
  if (existsSync(dir)) return dir;
  await mkdir(parent, { recursive: true });
  const draft = await mkdtemp(`${dir}.draft-`);
  try {
    await fill(draft);
    await rename(draft, dir).catch((error: unknown) => {
      if (!existsSync(dir)) throw error;
    });
  } finally {
    await rm(draft, { recursive: true, force: true });
  }
  return dir;
}

export function fingerprint(inputs: unknown): string {
  return createHash("sha256").update(JSON.stringify(inputs)).digest("hex").slice(0, 12);
}
