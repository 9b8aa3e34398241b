import * as fs from "node:fs";
import { mkdir, readdir, readFile, rename, stat, unlink } from "node:fs/promises";
import { promisify } from "node:util";
import { ifMissing } from "./errors.ts";

export interface WriteOptions {
  /** Set whatever the umask. Without it, the file is its owner's alone. */
  readonly mode?: number;
  readonly owner?: { readonly uid: number; readonly gid: number };
  /** Fails if the path exists, even as a link. */
  readonly exclusive?: boolean;
  /** False for a file that need not survive a power cut. */
  readonly sync?: boolean;
}

/** The file operations that durability rests on. Tests replace them to fail, and to lose what was not synced. */
export interface Disk {
  /** With its parents. */
  makeDirectory(path: string): Promise<void>;
  list(directory: string): Promise<string[]>;
  read(path: string): Promise<Buffer>;
  /** Resolves once the content is synced. The name is durable only after `syncDirectory`. */
  write(path: string, content: Buffer | string, options?: WriteOptions): Promise<void>;
  rename(from: string, to: string): Promise<void>;
  /** Succeeds for a missing file. */
  remove(path: string): Promise<void>;
  syncDirectory(path: string): Promise<void>;
}

/** Far above a claim with 32 devices and 256 pods. */
const MAX_RECORD_BYTES = 16 * 1024 * 1024;

// Each trip through the thread pool costs more than most of these calls, so only what may wait for the disk takes one.
const [open, writeFile, fsync] = [promisify(fs.open), promisify(fs.writeFile), promisify(fs.fsync)];
const [fchown, fchmod] = [promisify(fs.fchown), promisify(fs.fchmod)];
const { O_WRONLY, O_CREAT, O_EXCL, O_TRUNC, O_SYNC, O_DIRECTORY } = fs.constants;

export const realDisk: Disk = {
  async makeDirectory(path) {
    await mkdir(path, { recursive: true, mode: 0o700 });
  },
  list: (directory) => readdir(directory),
  async read(path) {
    const file = await stat(path);
    // Reading a pipe would never end.
    if (!file.isFile()) throw new Error("not a regular file");
    if (file.size > MAX_RECORD_BYTES) throw new Error(`${file.size} bytes, more than any record has`);
    return readFile(path);
  },
  async write(path, content, { mode, owner, exclusive, sync = true } = {}) {
    const file = await open(
      path,
      O_WRONLY | O_CREAT | (exclusive ? O_EXCL : O_TRUNC) | (sync ? O_SYNC : 0),
      mode ?? 0o600,
    );
    try {
      if (owner) await fchown(file, owner.uid, owner.gid);
      if (mode !== undefined && (fs.fstatSync(file).mode & 0o7777) !== mode) await fchmod(file, mode);
      await writeFile(file, content);
      // O_SYNC acts only on a write.
      if (sync && content.length === 0) await fsync(file);
    } finally {
      fs.closeSync(file);
    }
  },
  rename,
  remove: (path) => unlink(path).catch(ifMissing(undefined)),
  async syncDirectory(path) {
    const directory = fs.openSync(path, O_DIRECTORY);
    await fsync(directory).finally(() => fs.closeSync(directory));
  },
};

export const TEMPORARY_SUFFIX = ".tmp";

export interface AtomicWriteOptions extends WriteOptions {
  /** In the same directory. The default is the path with `.tmp` added. */
  readonly temporary?: string;
  /** Runs once the content is written. When it throws, the file stays as it was. */
  beforeRename?(): Promise<unknown>;
  readonly disk?: Disk;
}

/** Replaces a file so that a reader sees all of the old or all of the new. The caller syncs the directory. */
export async function writeAtomically(
  path: string,
  content: Buffer | string,
  { temporary = path + TEMPORARY_SUFFIX, beforeRename, disk = realDisk, ...options }: AtomicWriteOptions = {},
): Promise<void> {
  try {
    await disk.write(temporary, content, options);
    await beforeRename?.();
    await disk.rename(temporary, path);
  } catch (error) {
    await disk.remove(temporary).catch(() => {});
    throw error;
  }
}
