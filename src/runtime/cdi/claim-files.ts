import { existsSync, readFileSync } from "node:fs";
import { chmod, mkdir, readdir, rename, rm, writeFile } from "node:fs/promises";
import { dirname, join } from "node:path";
import { CDI_KIND, type ClaimInfo, requestsOf } from "../../claims/claim-info.ts";
import type { GrantMount } from "../../claims/enforcer.ts";
import { hasCode, messageOf, NodeallocError } from "../../errors.ts";
import { qualifiedName } from "../../names.ts";
import { gateLinkPath } from "./gates.ts";
import { grantDocument } from "./grant-view.ts";
import { renderSpec } from "./spec.ts";

export interface Directories {
  readonly stateDir: string;
  readonly cdiDir: string;
}

const SPEC_PREFIX = `${CDI_KIND.replace("/", "-")}_`;
const SPEC_SUFFIX = /\.json(\.tmp)?$/;
// What is safe both as one part of a path and in a CDI device name.
const SAFE_NAME = /^[A-Za-z0-9]([\w.-]*[A-Za-z0-9])?$/;
const MAX_ID_LENGTH = 128;

export function isSafeId(id: string): boolean {
  return id.length <= MAX_ID_LENGTH && SAFE_NAME.test(id);
}

/** Throws `invalid` unless the claim's names can stand in paths and CDI IDs. */
export function checkNames(claim: ClaimInfo): void {
  const unsafe = SAFE_NAME.test(claim.alias)
    ? [claim.uid, ...requestsOf(claim)].find((id) => !isSafeId(id))
    : claim.alias;
  if (unsafe !== undefined) {
    throw new NodeallocError("invalid", `claim ${qualifiedName(claim)}: ${JSON.stringify(unsafe)} cannot name a file`);
  }
}

// Synchronous, because the file is small and cached: a trip through the thread pool would cost ten times as much.
function holds(path: string, text: string): boolean {
  try {
    return readFileSync(path, "utf8") === text;
  } catch {
    return false;
  }
}

// The runtime notices a rename within the directory, and ignores `.tmp`. No fsync: prepare redoes this after a reboot.
async function replace(path: string, text: string): Promise<void> {
  const temporary = `${path}.tmp`;
  await mkdir(dirname(path), { recursive: true });
  await writeFile(temporary, text);
  // Containers read it under any user, whatever our umask.
  await chmod(temporary, 0o644);
  await rename(temporary, path).catch(async (error: unknown) => {
    // A runtime makes a directory of a mount source that it finds missing.
    if (!hasCode(error, "EISDIR")) throw error;
    await rm(path, { recursive: true });
    await rename(temporary, path);
  });
}

async function namesIn(directory: string): Promise<string[]> {
  try {
    return await readdir(directory);
  } catch (error) {
    if (hasCode(error, "ENOENT")) return [];
    throw error;
  }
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

  #enforcedFlag(uid: string): string {
    return `${this.#grantsDir}/${uid}/enforced`;
  }

  /** Writes only the files that differ, the spec last, so that it never names a file that is not there. */
  async ensure(claim: ClaimInfo, mounts: readonly GrantMount[], gated: boolean): Promise<void> {
    checkNames(claim);
    const grantFile = (request: string): string => this.grantFile(claim.uid, request);
    for (const request of requestsOf(claim)) await this.#write(grantFile(request), grantDocument(claim, request));
    const gateLink = gated ? this.#gateLink : undefined;
    await this.#write(this.#specFile(claim.uid), renderSpec({ claim, mounts, gateLink, grantFile }));
  }

  async #write(path: string, text: string): Promise<void> {
    if (holds(path, text)) return;
    try {
      await replace(path, text);
    } catch (cause) {
      throw new NodeallocError("unavailable", `cannot write ${path}: ${messageOf(cause)}`, { cause });
    }
  }

  /** Notes that the kernel may hold state for the claim, for a later agent that runs with enforcement off. */
  async flagEnforced(uid: string): Promise<void> {
    if (!this.wasEnforced(uid)) await this.#write(this.#enforcedFlag(uid), "");
  }

  wasEnforced(uid: string): boolean {
    return existsSync(this.#enforcedFlag(uid));
  }

  /** Without its spec the runtime creates no container that references the claim. */
  async removeSpec(uid: string): Promise<void> {
    await rm(this.#specFile(uid), { force: true });
  }

  /** Returns the paths that were there. */
  async remove(uid: string): Promise<string[]> {
    const spec = this.#specFile(uid);
    const paths = [spec, `${spec}.tmp`, `${this.#grantsDir}/${uid}`].filter((path) => existsSync(path));
    for (const path of paths) await rm(path, { recursive: true, force: true });
    return paths;
  }

  /** Every UID that has a file of ours, half-written ones included. */
  async uids(): Promise<Set<string>> {
    const specs = (await namesIn(this.#cdiDir))
      .filter((name) => name.startsWith(SPEC_PREFIX) && SPEC_SUFFIX.test(name))
      .map((name) => name.slice(SPEC_PREFIX.length).replace(SPEC_SUFFIX, ""));
    return new Set([...specs, ...(await namesIn(this.#grantsDir))].filter(isSafeId));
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
