import { existsSync } from "node:fs";
import { readdir, rm, rmdir } from "node:fs/promises";
import { join } from "node:path";
import {
  RECORDS_DIRECTORY,
  type Scan,
  SET_ASIDE_DIRECTORY,
  STARTED_MARKER,
  scanRecords,
} from "../checkpoint/record-store.ts";
import { LOCK_FILE, lockState } from "../checkpoint/state-lock.ts";
import { giveBackAll } from "../enforcement/give-back.ts";
import { Host } from "../enforcement/host.ts";
import { pluginSockets } from "../kubelet/socket-paths.ts";
import { ClaimFiles } from "../runtime/cdi/claim-files.ts";
import { probeRuntime } from "../runtime/nri/client.ts";
import { realDisk } from "../support/disk.ts";
import { invalid, NodeallocError, unavailable } from "../support/errors.ts";
import { silentLogger } from "../support/logger.ts";
import { DRIVER, qualifiedName } from "../support/names.ts";
import { loadConfig } from "./config/load.ts";
import { CORDON_FILE, controlSocket } from "./control.ts";
import { LABELS_FILE } from "./manage/node-config.ts";
import type { NodePaths } from "./options.ts";
import { createKubeletMirror } from "./reporting/kubelet-mirror.ts";
import { createResources, NO_AGENT } from "./resources.ts";

export interface CleanupOptions extends NodePaths {
  readonly wait: number;
  readonly force?: boolean;
}

type Say = (line: string) => void;

/** Removes what the agent has made on this node, and nothing else. Safe to run again after a failure. */
export async function cleanUp(options: CleanupOptions, say: Say): Promise<void> {
  const { stateDir } = options;
  const sockets = [...Object.values(pluginSockets(options.kubeletDir)), controlSocket(stateDir)];
  const lock = await lockState(stateDir, options.wait);
  if (!lock) throw new NodeallocError("unavailable", `an agent is running on ${stateDir}; stop it first`);
  try {
    const records = join(stateDir, RECORDS_DIRECTORY);
    const ours = existsSync(records) || existsSync(join(stateDir, STARTED_MARKER));
    const scan = existsSync(records)
      ? await scanRecords(realDisk, records, { driver: DRIVER })
      : { records: [], bad: [] };
    const obstacles = await findObstacles(options, scan);
    if (obstacles.length > 0 && !options.force) {
      const advice = "Nothing was removed. Delete those pods while the agent runs, or add --force.";
      throw invalid([...obstacles, advice].join("\n"));
    }
    for (const obstacle of obstacles) say(`forced: ${obstacle}`);

    // The records go last: until then they say what is left to undo.
    const resources = createResources(loadConfig(undefined).base, options, NO_AGENT);
    for (const { enforcer } of resources) {
      for (const removed of (await enforcer.sweep?.(() => new Set())) ?? []) say(`removed ${removed}`);
    }
    const host = new Host({ ...options, log: silentLogger });
    for (const removed of await giveBackAll(resources, host).finally(() => host.stop())) say(`removed ${removed}`);
    for (const removed of await new ClaimFiles(options).removeAll()) say(`removed ${removed}`);
    const notes = resources.map(({ name }) => name);
    const own = ours
      ? [...notes, RECORDS_DIRECTORY, SET_ASIDE_DIRECTORY, STARTED_MARKER, CORDON_FILE, LABELS_FILE]
      : [];
    for (const path of [...sockets, ...own.map((name) => join(stateDir, name))].filter(existsSync)) {
      await rm(path, { recursive: true });
      say(`removed ${path}`);
    }
    await rm(join(stateDir, LOCK_FILE));
    if (ours) await removeEmptyDirectories(stateDir, say);
    say("This node holds no state of nodealloc.");
  } catch (error) {
    if (error instanceof NodeallocError) throw error;
    throw unavailable("the cleanup stopped part-way", error);
  } finally {
    lock.release();
  }
}

/** Kubelet's file and the runtime each know whether a pod runs on a claim, and one of them must be able to say. */
async function findObstacles({ kubeletDir, nriSocket }: NodePaths, scan: Scan): Promise<string[]> {
  const mirror = createKubeletMirror({ kubeletDir, log: silentLogger });
  const listed = await mirror.readOurClaims().finally(() => mirror.stop());
  const runtime = await probeRuntime(nriSocket).catch(() => undefined);
  const obstacles = (listed ?? [])
    .filter(({ uid, devices }) => devices.length > 0 || scan.records.some(({ claim }) => claim.uid === uid))
    .map((claim) => `kubelet still holds claim ${qualifiedName(claim)}, and needs the agent to end its pods`);
  for (const { claim } of scan.records) {
    const running = runtime?.sandboxes.find(({ pod }) => claim.pods.some(({ uid }) => uid === pod.uid));
    if (running) obstacles.push(`pod ${qualifiedName(running.pod)} still runs on claim ${qualifiedName(claim)}`);
  }
  const unknown = scan.bad.length + (runtime ? 0 : scan.records.length);
  if (!listed && unknown > 0)
    obstacles.push(
      `kubelet's state file in ${kubeletDir} cannot be read, so pods may still run on ${unknown} of the claims`,
    );
  return obstacles;
}

async function removeEmptyDirectories(stateDir: string, say: Say): Promise<void> {
  for (const name of await readdir(stateDir)) {
    await rmdir(join(stateDir, name)).catch(() => say(`left ${join(stateDir, name)}, which is not ours`));
  }
}
