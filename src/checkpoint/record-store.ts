import { basename, dirname, join } from "node:path";
import { digest } from "../support/digest.ts";
import { type Disk, realDisk, TEMPORARY_SUFFIX, writeAtomically } from "../support/disk.ts";
import { hasCode, ifMissing, invalid, messageOf, unavailable } from "../support/errors.ts";
import { whyUnwritable } from "../support/writable.ts";
import { type ClaimRecord, type Decoded, decodeRecord, seal } from "./record.ts";

export const RECORDS_DIRECTORY = "claims";
export const RECORD_SUFFIX = ".json";
export const SET_ASIDE_DIRECTORY = "damaged";
export const STARTED_MARKER = "started";

export interface RecordOwner {
  /** Absent to accept any node's records, as when reading a copy. */
  readonly node?: string;
  readonly driver: string;
}

export interface BadRecord {
  readonly uid: string;
  readonly path: string;
  readonly kind: "damaged" | "foreign" | "newer";
  readonly cause: string;
}

export interface Scan {
  readonly records: readonly ClaimRecord[];
  readonly bad: readonly BadRecord[];
}

export interface Opened extends Scan {
  /** `lost`: an agent has run on this state directory, yet its records' directory was gone. */
  readonly directory: "found" | "new" | "lost";
  /** False when the directory could not be synced, so a power cut may still undo what was read. */
  readonly durable: boolean;
}

/** One file a claim. Only the holder of the state lock may use it, and calls for one UID must not overlap. */
export class RecordStore {
  readonly #directory: string;
  readonly #syncDirectory: () => Promise<void>;
  /** The records that were valid when they were last read or written. */
  readonly #valid = new Set<string>();
  readonly #bad = new Map<string, BadRecord>();

  constructor(
    private readonly stateDir: string,
    private readonly owner: RecordOwner,
    private readonly disk: Disk = realDisk,
  ) {
    this.#directory = join(stateDir, RECORDS_DIRECTORY);
    this.#syncDirectory = groupCommit(() => disk.syncDirectory(this.#directory));
  }

  /** A bad record stays where it is until it is replaced or removed, so a crash cannot make us forget that a record is missing. */
  async open({ replaceLost = true } = {}): Promise<Opened> {
    await this.disk.makeDirectory(this.stateDir);
    const present = await this.disk.list(this.stateDir);
    const hasRecords = present.includes(RECORDS_DIRECTORY);
    const hasMarker = present.includes(STARTED_MARKER);
    if (!hasRecords && hasMarker && !replaceLost) return { records: [], bad: [], durable: true, directory: "lost" };
    if (!hasRecords) await this.#makeDirectory();
    // A full or read-only disk must not stop a start, so the housekeeping may fail.
    await this.#tidy(hasMarker).catch(() => {});
    // A process that was killed between a rename and its sync left a record that reads well and is not yet durable.
    const durable = await Promise.all([this.#syncDirectory(), this.#syncParents()]).then(
      () => true,
      () => false,
    );
    const scan = await scanRecords(this.disk, this.#directory, this.owner);
    for (const record of scan.records) this.#valid.add(record.claim.uid);
    for (const record of scan.bad) this.#bad.set(record.uid, record);
    return { ...scan, durable, directory: hasRecords ? "found" : hasMarker ? "lost" : "new" };
  }

  /** Reads a record that was valid again, and says what is wrong with it now. Each fault is returned once. */
  async recheck(uid: string): Promise<BadRecord | undefined> {
    if (!this.#valid.has(uid)) return undefined;
    const read = await readRecord(this.disk, this.#pathOf(uid), this.owner);
    if ("claim" in read) return undefined;
    this.#valid.delete(uid);
    return read;
  }

  /** How many records a later release wrote. */
  get newerRecords(): number {
    return [...this.#bad.values()].filter(({ kind }) => kind === "newer").length;
  }

  /** Why no record can be written, as far as that shows without a write. */
  writeObstacle(): string | undefined {
    return whyUnwritable(this.stateDir, this.#directory);
  }

  /** Copies a bad record into `damaged/`, where nothing reads or removes it, and returns the copy's path. */
  async setAside(record: BadRecord): Promise<string> {
    const bytes = await this.disk.read(record.path);
    const directory = join(this.stateDir, SET_ASIDE_DIRECTORY);
    // Named by content, so an agent that keeps restarting makes one copy.
    const path = join(directory, `${record.uid}.${digest(bytes, 8)}.json`);
    await this.disk.makeDirectory(directory);
    await this.disk.write(path, bytes);
    await this.disk.syncDirectory(directory);
    return path;
  }

  /** A record of a newer format is not overwritten: it stays as the claim's record until the claim is removed. */
  async save(record: ClaimRecord): Promise<void> {
    const { uid } = record.claim;
    if (this.#bad.get(uid)?.kind === "newer") return;
    const path = this.#pathOf(uid);
    try {
      await this.#write(path, seal(record));
      this.#valid.add(uid);
      this.#bad.delete(uid);
      await this.#syncDirectory();
    } catch (error) {
      throw unavailable(`cannot write the record ${path}`, error);
    }
  }

  async remove(uid: string): Promise<void> {
    const path = this.#pathOf(uid);
    try {
      const bad = this.#bad.get(uid);
      if (bad?.kind === "newer") await this.setAside(bad).catch(ifMissing(undefined));
      await this.disk.remove(path);
      this.#valid.delete(uid);
      this.#bad.delete(uid);
      await this.#syncDirectory().catch(ifMissing(undefined));
    } catch (error) {
      throw unavailable(`cannot remove the record ${path}`, error);
    }
  }

  #pathOf(uid: string): string {
    if (uid.includes("/")) throw invalid(`${JSON.stringify(uid)} is not a claim's UID`);
    return join(this.#directory, uid + RECORD_SUFFIX);
  }

  async #write(path: string, bytes: Buffer): Promise<void> {
    const write = (): Promise<void> => writeAtomically(path, bytes, { disk: this.disk });
    try {
      await write();
    } catch (error) {
      if (!hasCode(error, "ENOENT")) throw error;
      await this.#makeDirectory();
      await write();
    }
  }

  async #makeDirectory(): Promise<void> {
    await this.disk.makeDirectory(this.#directory);
    await this.#syncParents();
  }

  async #syncParents(): Promise<void> {
    await this.disk.syncDirectory(this.stateDir);
    await this.disk.syncDirectory(dirname(this.stateDir));
  }

  async #tidy(hasMarker: boolean): Promise<void> {
    for (const name of await this.disk.list(this.#directory)) {
      if (name.endsWith(TEMPORARY_SUFFIX)) await this.disk.remove(join(this.#directory, name));
    }
    if (hasMarker) return;
    await this.disk.write(join(this.stateDir, STARTED_MARKER), Buffer.alloc(0));
    await this.disk.syncDirectory(this.stateDir);
  }
}

function whyForeign({ node, driver, claim }: ClaimRecord, uid: string, owner: RecordOwner): string | undefined {
  if (driver !== owner.driver) return `it belongs to driver ${JSON.stringify(driver)}`;
  if (node !== (owner.node ?? node)) return `it belongs to node ${JSON.stringify(node)}`;
  return claim.uid === uid ? undefined : `it holds claim ${JSON.stringify(claim.uid)}`;
}

async function readRecord(disk: Disk, path: string, owner: RecordOwner): Promise<ClaimRecord | BadRecord> {
  const uid = basename(path).slice(0, -RECORD_SUFFIX.length);
  const decoded = await disk
    .read(path)
    .then(decodeRecord, (error): Decoded => ({ kind: "damaged", cause: `it cannot be read: ${messageOf(error)}` }));
  if (decoded.kind !== "good") return { uid, path, ...decoded };
  const cause = whyForeign(decoded.record, uid, owner);
  return cause ? { uid, path, kind: "foreign", cause } : decoded.record;
}

/** Reads every record of a `claims` directory, and changes nothing. Throws when the directory cannot be listed. */
export async function scanRecords(disk: Disk, directory: string, owner: RecordOwner): Promise<Scan> {
  const records: ClaimRecord[] = [];
  const bad: BadRecord[] = [];
  const names = (await disk.list(directory)).filter((name) => name.endsWith(RECORD_SUFFIX)).sort();
  for (const name of names) {
    const read = await readRecord(disk, join(directory, name), owner);
    if ("claim" in read) records.push(read);
    else bad.push(read);
  }
  return { records, bad };
}

/**
 * Shares one slow `commit` among the callers that arrive while another is running. A caller is only ever answered by
 * a commit that began after its call, since an earlier one may have missed its change.
 */
function groupCommit(commit: () => Promise<void>): () => Promise<void> {
  let latest: Promise<void> = Promise.resolve();
  let waiting: Promise<void> | undefined;
  const begin = (): Promise<void> => {
    waiting = undefined;
    return commit();
  };
  return () => {
    waiting ??= latest.then(begin, begin);
    latest = waiting;
    return waiting;
  };
}
