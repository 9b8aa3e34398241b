import { existsSync, readFileSync, statSync } from "node:fs";
import { mkdir, rm } from "node:fs/promises";
import { dirname } from "node:path";
import { writeAtomically } from "../../support/disk.ts";
import { messageOf, NodeallocError } from "../../support/errors.ts";

interface TextFile {
  readonly path: string;
  readonly text: string;
}

/**
 * Replaces those files that differ. They are written side by side, and appear whole and in the order given.
 * No fsync: prepare redoes this after a reboot.
 */
export async function writeInOrder(files: readonly TextFile[]): Promise<void> {
  const writes: Promise<void>[] = [];
  for (const file of files) if (!isInPlace(file)) writes.push(writeAfter(writes.at(-1), file));
  // Even after a failure, no write may still be under way when the claim's next change begins.
  await Promise.allSettled(writes);
  for (const write of writes) await write;
}

// Synchronous, because the file is small and cached: a trip through the thread pool would cost ten times as much.
function isInPlace({ path, text }: TextFile): boolean {
  try {
    return existsSync(path) && readFileSync(path, "utf8") === text;
  } catch {
    return false;
  }
}

// The runtime notices a rename within the directory, and ignores `.tmp`.
async function writeAfter(earlier: Promise<void> | undefined, { path, text }: TextFile): Promise<void> {
  const beforeRename = async (): Promise<void> => {
    await earlier;
    // A runtime makes a directory of a mount source that it finds missing.
    if (statSync(path, { throwIfNoEntry: false })?.isDirectory()) await rm(path, { recursive: true });
  };
  try {
    if (!existsSync(dirname(path))) await mkdir(dirname(path), { recursive: true });
    // Containers read it under any user.
    await writeAtomically(path, text, { mode: 0o644, sync: false, beforeRename });
  } catch (cause) {
    throw new NodeallocError("unavailable", `cannot write ${path}: ${messageOf(cause)}`, { cause });
  }
}
