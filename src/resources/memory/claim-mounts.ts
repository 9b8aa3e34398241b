import { execFile } from "node:child_process";
import { existsSync } from "node:fs";
import { mkdir, readdir, readFile, rm, statfs, writeFile } from "node:fs/promises";
import { join, resolve } from "node:path";
import { promisify } from "node:util";
import type { ClaimInfo } from "../../model/claim-info.ts";
import type { GrantMount } from "../../model/enforcer.ts";
import { hasCode, ifMissing, invalid, messageOf, unavailable } from "../../support/errors.ts";
import { KeyedLock } from "../../support/keyed-lock.ts";
import { budgetsOf } from "./budgets.ts";
import { isHugePages, pageSizeOf } from "./kinds.ts";

const HUGETLBFS_MAGIC = 0x958458f6n;
const COMMAND_TIMEOUT_MS = 30_000;

/** The kernel's side of a hugetlbfs mount. Sizes are in bytes. */
export interface Hugetlbfs {
  /** The size of the mount at `directory`; `undefined` when there is none. */
  sizeAt(directory: string): Promise<bigint | undefined>;
  mount(directory: string, pageSize: bigint, size: bigint): Promise<void>;
  unmount(directory: string): Promise<void>;
}

async function run(program: string, args: readonly string[]): Promise<void> {
  try {
    await promisify(execFile)(program, args, { timeout: COMMAND_TIMEOUT_MS });
  } catch (cause) {
    const why = (cause as { stderr?: string }).stderr?.trim() || messageOf(cause);
    throw unavailable(`cannot ${program} hugetlbfs at ${args.at(-1)}`, cause, why);
  }
}

export const kernelHugetlbfs: Hugetlbfs = {
  async sizeAt(directory) {
    const found = await statfs(directory, { bigint: true }).catch(ifMissing(undefined));
    return found && BigInt.asUintN(32, found.type) === HUGETLBFS_MAGIC ? found.blocks * found.bsize : undefined;
  },

  // Any user of the container may write, as in an emptyDir; on the host, the parent directory is root's alone.
  mount: (directory, pageSize, size) =>
    run("mount", [
      "-t",
      "hugetlbfs",
      "-o",
      `nosuid,nodev,mode=1777,pagesize=${pageSize},size=${size}`,
      "nodealloc",
      directory,
    ]),

  // Lazily, so that a process on the host with a file open cannot hold up an unprepare.
  unmount: (directory) => run("umount", ["-l", directory]),
};

/** Holds the UID of the pod whose files the claim's mounts contain. */
const USER_FILE = "pod";

interface WantedMount extends GrantMount {
  readonly pageSize: bigint;
  readonly size: bigint;
}

function orIfAbsent<T>(fallback: T): (error: unknown) => T {
  return (error) => {
    if (hasCode(error, "ENOENT") || hasCode(error, "ENOTDIR")) return fallback;
    throw error;
  };
}

async function entriesOf(directory: string): Promise<string[]> {
  const names = await readdir(directory).catch(orIfAbsent<string[]>([]));
  return names.map((name) => join(directory, name));
}

function child(directory: string, name: string): string {
  if (/^\.{0,2}$|\//.test(name)) throw invalid(`${JSON.stringify(name)} cannot name a directory`);
  return join(directory, name);
}

/** One hugetlbfs for each request and page size, as large as the grant, in `hugepages/<claim UID>/`. */
export class ClaimMounts {
  private readonly root: string;
  /** Sweeps run beside prepares, and a claim may come back while its leftovers are being removed. */
  private readonly sweeping = new KeyedLock();

  constructor(
    stateDir: string,
    private readonly hugetlbfs: Hugetlbfs,
  ) {
    this.root = resolve(stateDir, "hugepages");
  }

  async ensure(claim: ClaimInfo): Promise<GrantMount[]> {
    await this.sweeping.run([claim.uid], async () => {});
    const wanted = this.wanted(claim);
    if (wanted.length === 0) {
      await this.remove(claim.uid);
      return [];
    }
    // A named claim can be allocated again, with another page size or amount.
    const kept = new Set([this.userFile(claim), ...wanted.map((mount) => mount.hostPath)]);
    for (const path of await entriesOf(child(this.root, claim.uid))) {
      if (!kept.has(path)) await this.discard(path);
    }
    for (const { hostPath, pageSize, size } of wanted) {
      if ((await this.hugetlbfs.sizeAt(hostPath)) === size) continue;
      await this.discard(hostPath);
      await mkdir(hostPath, { recursive: true, mode: 0o700 });
      await this.hugetlbfs.mount(hostPath, pageSize, size);
    }
    return wanted.map(({ request, hostPath, containerPath }) => ({ request, hostPath, containerPath }));
  }

  /**
   * Files hold their pages after their pod has gone. Those of a claim's earlier pod are deleted, or the next one
   * could read them and take the whole grant again beside them.
   */
  async handTo(claim: ClaimInfo, podUid: string): Promise<void> {
    const wanted = this.wanted(claim);
    if (wanted.length === 0) return;
    const user = await readFile(this.userFile(claim), "utf8").catch(orIfAbsent(""));
    if (user === podUid) return;
    // With no earlier user on record, the files may be this pod's own.
    if (user !== "") {
      const files = await Promise.all(wanted.map((mount) => entriesOf(mount.hostPath)));
      await Promise.all(files.flat().map((file) => rm(file, { recursive: true, force: true })));
    }
    await mkdir(child(this.root, claim.uid), { recursive: true, mode: 0o700 });
    await writeFile(this.userFile(claim), podUid);
  }

  async remove(uid: string): Promise<void> {
    const directory = child(this.root, uid);
    // Each prepare of plain memory gets here, and must not queue in the thread pool behind other claims' syncs.
    if (!existsSync(directory)) return;
    for (const path of await entriesOf(directory)) await this.discard(path);
    await rm(directory, { recursive: true, force: true });
  }

  async sweep(held: () => ReadonlySet<string>): Promise<string[]> {
    const removed: string[] = [];
    for (const uid of await readdir(this.root).catch(orIfAbsent<string[]>([]))) {
      if (held().has(uid)) continue;
      await this.sweeping.run([uid], () => this.remove(uid));
      removed.push(join(this.root, uid));
    }
    return removed;
  }

  /** Removing the mount point also detaches the copies in other mount namespaces, which would keep the pages. */
  private async discard(path: string): Promise<void> {
    while ((await this.hugetlbfs.sizeAt(path)) !== undefined) await this.hugetlbfs.unmount(path);
    await rm(path, { recursive: true, force: true });
  }

  private userFile(claim: ClaimInfo): string {
    return join(child(this.root, claim.uid), USER_FILE);
  }

  private wanted(claim: ClaimInfo): WantedMount[] {
    return budgetsOf(claim).flatMap(({ request, kind, bytes }) => {
      if (!isHugePages(kind)) return [];
      return {
        request,
        hostPath: child(child(this.root, claim.uid), `${request}.${kind}`),
        containerPath: `/run/nodealloc/${claim.alias}/${request}/${kind}`,
        pageSize: pageSizeOf(kind),
        size: bytes,
      };
    });
  }
}
