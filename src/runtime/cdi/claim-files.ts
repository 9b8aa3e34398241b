import { existsSync, lstatSync, readdirSync, readFileSync, statSync, writeFileSync } from "node:fs";
import { mkdir, readdir, rm, rmdir, unlink } from "node:fs/promises";
import { dirname, join } from "node:path";
import * as z from "zod";
import { CDI_KIND, type ClaimInfo, type ClaimUse, requestsOf, useOf } from "../../model/claim-info.ts";
import type { GrantMount } from "../../model/enforcer.ts";
import { readCacheFile } from "../../support/cache-file.ts";
import { writeAtomically } from "../../support/disk.ts";
import { hasCode, ifMissing, invalid, unavailable } from "../../support/errors.ts";
import { silentLogger } from "../../support/logger.ts";
import { qualifiedName } from "../../support/names.ts";
import { gateLinkPath } from "./gates.ts";
import { grantDocument, renderSpec } from "./spec.ts";

export interface Directories {
  readonly stateDir: string;
  readonly cdiDir: string;
}

const SPEC_PREFIX = `${CDI_KIND.replace("/", "-")}_`;
const SPEC_SUFFIX = /\.json(\.tmp)?$/;
// What is safe both as one part of a path and in a CDI device name.
const SAFE_NAME = /^[A-Za-z0-9]([\w.-]*[A-Za-z0-9])?$/;
const MAX_ID_LENGTH = 128;

const useSchema = z.object({ podUids: z.array(z.string()), devices: z.array(z.string()) });

export function isSafeId(id: string): boolean {
  return id.length <= MAX_ID_LENGTH && SAFE_NAME.test(id);
}

/** Throws `invalid` unless the claim's names can stand in paths and CDI IDs. */
export function checkNames(claim: ClaimInfo): void {
  const unsafe = SAFE_NAME.test(claim.alias)
    ? [claim.uid, ...requestsOf(claim)].find((id) => !isSafeId(id))
    : claim.alias;
  if (unsafe !== undefined) {
    throw invalid(`claim ${qualifiedName(claim)}: ${JSON.stringify(unsafe)} cannot name a file`);
  }
}

function namesIn(directory: string): Promise<string[]> {
  return readdir(directory).catch(ifMissing([]));
}

/** For a file or a directory of files, where `rm` takes four times as many trips through the thread pool. */
async function removeQuickly(path: string): Promise<void> {
  if (!lstatSync(path).isDirectory()) return unlink(path);
  await Promise.all(readdirSync(path).map((name) => unlink(join(path, name))));
  await rmdir(path);
}

/** The CDI spec and the grant files of each claim. Calls for one UID must not overlap. */
export class ClaimFiles {
  readonly #cdiDir: string;
  readonly #grantsDir: string;
  readonly #gateLink: string;

  constructor({ stateDir, cdiDir }: Directories) {
    this.#cdiDir = cdiDir;
    this.#grantsDir = join(stateDir, "grants");
    this.#gateLink = gateLinkPath(stateDir);
  }

  grantFile(uid: string, request: string): string {
    return `${this.#grantsDir}/${uid}/${request}.json`;
  }

  #specFile(uid: string): string {
    return `${this.#cdiDir}/${SPEC_PREFIX}${uid}.json`;
  }

  #note(uid: string): string {
    return `${this.#grantsDir}/${uid}/enforced`;
  }

  /** The spec goes last, so that it never names a file that is not there. */
  async ensure(claim: ClaimInfo, mounts: readonly GrantMount[], gated: boolean): Promise<void> {
    checkNames(claim);
    const grantFile = (request: string): string => this.grantFile(claim.uid, request);
    const gateLink = gated ? this.#gateLink : undefined;
    await writeInOrder([
      ...requestsOf(claim).map((request) => ({ path: grantFile(request), text: grantDocument(claim, request) })),
      { path: this.#specFile(claim.uid), text: renderSpec({ claim, mounts, gateLink, grantFile }) },
    ]);
  }

  /**
   * Makes the runtime read its CDI specs again, by writing one of ours without changing it. The runtime keeps the gate
   * device's numbers from its first lookup, and until then lets every later container through without another.
   */
  invalidateRuntimeCache(): void {
    try {
      const name = readdirSync(this.#cdiDir).find((each) => each.startsWith(SPEC_PREFIX) && each.endsWith(".json"));
      if (name) writeFileSync(join(this.#cdiDir, name), "{", { flag: "r+" });
    } catch (error) {
      // A spec that has just gone has the same effect.
      if (!hasCode(error, "ENOENT")) throw error;
    }
  }

  /**
   * Notes that the kernel may hold state for the claim, for a later agent that runs with enforcement off, and for which
   * pods and devices, for one that finds the record lost.
   */
  noteEnforced(claim: ClaimInfo): Promise<void> {
    return writeInOrder([{ path: this.#note(claim.uid), text: JSON.stringify(useOf(claim)) }]);
  }

  wasEnforced(uid: string): boolean {
    return existsSync(this.#note(uid));
  }

  /** `undefined` unless the note is there and whole. */
  enforcedUse(uid: string): Promise<ClaimUse | undefined> {
    return readCacheFile(this.#note(uid), useSchema, silentLogger);
  }

  /** Without its spec the runtime creates no container that references the claim. */
  async removeSpec(uid: string): Promise<void> {
    await unlink(this.#specFile(uid)).catch(ifMissing(undefined));
  }

  /** Returns the paths that were there. */
  async remove(uid: string): Promise<string[]> {
    const spec = this.#specFile(uid);
    const paths = [spec, `${spec}.tmp`, `${this.#grantsDir}/${uid}`].filter((path) => existsSync(path));
    for (const path of paths) await removeQuickly(path).catch(() => rm(path, { recursive: true, force: true }));
    return paths;
  }

  /** Every UID that has a file of ours, half-written ones included. */
  async uids(): Promise<Set<string>> {
    const specs = (await namesIn(this.#cdiDir))
      .filter((name) => name.startsWith(SPEC_PREFIX) && SPEC_SUFFIX.test(name))
      .map((name) => name.slice(SPEC_PREFIX.length).replace(SPEC_SUFFIX, ""));
    return new Set([...specs.filter(isSafeId), ...(await this.grantedUids())]);
  }

  /** Those that have a grant file or a note, which can be told while the CDI directory is broken. */
  async grantedUids(): Promise<string[]> {
    return (await namesIn(this.#grantsDir)).filter(isSafeId);
  }

  /** Removes every CDI spec and grant file of ours, and the gate link. Returns the claims' paths. */
  async removeAll(): Promise<string[]> {
    await rm(this.#gateLink, { force: true });
    const removed: string[] = [];
    for (const uid of await this.uids()) removed.push(...(await this.remove(uid)));
    await rm(this.#grantsDir, { recursive: true, force: true });
    return removed;
  }
}

interface TextFile {
  readonly path: string;
  readonly text: string;
}

/**
 * Replaces those files that differ. They are written side by side, and appear whole and in the order given.
 * No fsync: prepare redoes this after a reboot.
 */
async function writeInOrder(files: readonly TextFile[]): Promise<void> {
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
    throw unavailable(`cannot write ${path}`, cause);
  }
}
