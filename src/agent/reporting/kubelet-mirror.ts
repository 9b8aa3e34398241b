// Follows kubelet's three state files and its pod-resources socket. It only ever reads.

import { once } from "node:events";
import { type FSWatcher, watch } from "node:fs";
import { stat } from "node:fs/promises";
import { basename, dirname, join } from "node:path";
import { isDeepStrictEqual } from "node:util";
import { Worker } from "node:worker_threads";
import { status } from "@grpc/grpc-js";
import { type PodResources, readPodResources } from "../../kubelet/pod-resources.ts";
import type { KubeletClaim } from "../../model/kubelet-claim.ts";
import { loadStateBytes } from "../../state-files/load.ts";
import { readStateFile } from "../../state-files/read.ts";
import {
  type DraClaim,
  FILE_NAMES,
  type Readable,
  type Reading,
  type State,
  type StateKind,
  type StateOf,
} from "../../state-files/reading.ts";
import { tableFaults } from "../../state-files/verify/memory-tables.ts";
import type { Source } from "../../status/inputs.ts";
import { sortedBy } from "../../status/stable-form.ts";
import { hasCode, messageOf } from "../../support/errors.ts";
import { Listeners } from "../../support/listeners.ts";
import type { Logger } from "../../support/logger.ts";
import { DRIVER } from "../../support/names.ts";
import { WorkQueue } from "../../support/work-queue.ts";
import { tuneV8 } from "../v8-flags.ts";

/** Kubelet rewrites a whole file twice for each pod, so a burst is read twice a second and no more. */
const SETTLE_MS = 500;
/** Reading takes CPU time, so a file of many hundreds of claims is read less often still. */
const MAX_BYTES_PER_MS = 200;
/** Kubelet admits a pod, and picks its devices, a moment after the API server tells us of it. */
const ADMISSION_MS = 1000;
/** The socket has no watch, and a watch of the directory can be lost without notice. */
const POLL_MS = 60_000;
const RETRY_MS = 5000;

interface Reader {
  readonly path: string;
  readonly source: Source<unknown>;
  read(): Promise<void>;
}

export type KubeletMirror = ReturnType<typeof createKubeletMirror>;

export function createKubeletMirror({ kubeletDir, log }: { kubeletDir: string; log: Logger }) {
  const stopping = new AbortController();
  const dra = new StateFileSource(kubeletDir, "dra");
  const memory = new StateFileSource(kubeletDir, "memory");
  const cpu = new StateFileSource(kubeletDir, "cpu");
  const devicePlugins = new DevicePluginSource(kubeletDir, stopping.signal);
  const listeners = new Listeners(log);
  const tried = new Set<string>();
  let watcher: FSWatcher | undefined;
  let watchFailed = false;
  const isStatic = { memory: false, cpu: false };

  const files = [dra, memory, cpu];
  const queue: WorkQueue<Reader> = new WorkQueue<Reader>({
    async process(reader) {
      const before = reader.source;
      await reader.read();
      const unwatched = watchFailed && reader !== devicePlugins;
      queue.addAfter(unwatched || mayBeRestarting(reader.source, before) ? RETRY_MS : POLL_MS, reader);
      afterReading(reader, before);
    },
  }).start();

  function afterReading(reader: Reader, before: Source<unknown>): void {
    if (reader === memory) isStatic.memory = namesStaticPolicy(memory) ?? isStatic.memory;
    if (reader === cpu) isStatic.cpu = namesStaticPolicy(cpu) ?? isStatic.cpu;
    tried.add(reader.path);
    const { health, message, content } = reader.source;
    const healthChanged = health !== before.health || message !== before.message;
    if (healthChanged) logHealth(reader, log);
    if (healthChanged || content !== before.content) listeners.each((listener) => listener());
  }

  function written(name: string | null): void {
    const file = files.find(({ path }) => basename(path) === name);
    if (file) queue.addAfter(Math.max(SETTLE_MS, (file.bytes?.length ?? 0) / MAX_BYTES_PER_MS), file);
  }

  function pollInstead(err: unknown): void {
    log.warn({ err, path: kubeletDir }, "cannot watch kubelet's directory; polling its state files instead");
    watchFailed = true;
    for (const file of files) queue.addAfter(RETRY_MS, file);
  }

  return {
    /** Resolves once each file has been read, or has failed to be. It does not wait for kubelet's socket. */
    async start() {
      try {
        // The directory, since each write replaces the file by a rename.
        watcher = watch(kubeletDir, { persistent: false }, (_, name) => written(name));
        watcher.on("error", pollInstead);
      } catch (error) {
        pollInstead(error);
      }
      queue.add(devicePlugins);
      await Promise.all(files.map((file) => queue.run(file)));
    },
    async stop() {
      stopping.abort();
      watcher?.close();
      await queue.stop();
    },
    sources: () => ({ dra: dra.source, memory: memory.source, cpu: cpu.source, devicePlugins: devicePlugins.source }),
    /** Whether every source has been tried. */
    get settled() {
      return tried.size > files.length;
    },
    /** As that manager's file last said, even if it has since been damaged or removed. */
    policyIsStatic: (manager: "memory" | "cpu") => isStatic[manager],
    async readOurClaims() {
      await queue.run(dra);
      return dra.verified && !stopping.signal.aborted ? dra.source.content?.state.claims.flatMap(ourPartOf) : undefined;
    },
    /** Tells the mirror that device-plugin assignments may be about to change. */
    podsChanged: () => queue.addAfter(ADMISSION_MS, devicePlugins),
    subscribe: (listener: () => void) => listeners.add(listener),
  };
}

function mayBeRestarting({ health }: Source<unknown>, before: Source<unknown>): boolean {
  return health === "Unreadable" || (health === "Missing" && before.health !== "Missing");
}

function logHealth({ path, source: { health, message } }: Reader, log: Logger): void {
  const level = health === "Healthy" || health === "Missing" ? "info" : "warn";
  log[level]({ path, health, cause: message }, "read a source of kubelet's state");
}

/** Two owners of a cpuset would fight, so even a file that we cannot read as a whole is asked. */
function namesStaticPolicy({ source, bytes }: StateFileSource<"memory"> | StateFileSource<"cpu">): boolean | undefined {
  if (source.health === "Healthy") return source.content?.state.policy.toLowerCase() === "static";
  return /"policyName\\?"\s*:\s*\\?"Static/i.test(bytes?.toString("latin1") ?? "") || undefined;
}

function ourPartOf({ uid, namespace, name, podUids, drivers, devices }: DraClaim): KubeletClaim[] {
  if (drivers.length > 0 && !drivers.includes(DRIVER)) return [];
  const ours = devices.filter((device) => device.driver === DRIVER).map((device) => device.name);
  return [{ uid, namespace, name, podUids, devices: ours }];
}

/** Kubelet writes its claims in a new order each time, also for a pod that has none. */
function inOrder(state: State): State {
  return state.kind === "dra" ? { ...state, claims: sortedBy(state.claims, ({ uid }) => [uid]) } : state;
}

function refusalOf({ refusals, state }: Readable): string | undefined {
  return refusals[0] ?? (state.kind === "memory" ? tableFaults(state)[0] : undefined);
}

/** One of kubelet's state files, as last read. */
class StateFileSource<Kind extends "dra" | "memory" | "cpu"> {
  readonly path: string;
  source: Source<StateOf<Kind>>;
  /** What the file held, whether it could be understood or not. */
  bytes: Buffer | undefined;
  /** Whether a checksum vouches for `source.content`, and that is what the file holds. */
  verified = false;

  constructor(
    kubeletDir: string,
    private readonly kind: Kind,
  ) {
    this.path = join(kubeletDir, FILE_NAMES[kind]);
    this.source = { health: "Unreadable", message: `${this.path} has not been read yet` };
  }

  /** Never throws. `source` stays the same object while the file's bytes do. */
  async read(): Promise<void> {
    try {
      const bytes = await loadStateBytes(this.path);
      if (this.bytes?.equals(bytes)) return;
      const { mtimeMs } = await stat(this.path);
      this.#interpret(bytes, await readWithoutStalling(bytes, this.kind), mtimeMs);
    } catch (error) {
      // Without its directory, the file's absence says nothing of what kubelet holds.
      const missing = hasCode(error, "ENOENT") && (await stat(dirname(this.path)).then(Boolean, () => false));
      this.bytes = undefined;
      this.verified = false;
      if (missing) this.source = { health: "Missing", message: `${this.path} does not exist` };
      else this.#fail("Unreadable", messageOf(error));
    }
  }

  #interpret(bytes: Buffer, reading: Reading<StateOf<Kind>>, changedAt: number): void {
    this.bytes = bytes;
    this.verified = reading.status === "readable" && reading.checksum === "verified";
    if (reading.status !== "readable") {
      this.#fail(reading.status === "damaged" ? "Damaged" : "Unsupported", reading.cause);
    } else if (reading.checksum === "mismatch") {
      this.#fail("Damaged", "its checksum does not match its content");
    } else {
      const before = this.source.content;
      const isSame = before && isDeepStrictEqual(inOrder(before.state), inOrder(reading.state));
      this.source = {
        health: "Healthy",
        ...(!this.verified && { message: `${this.path} carries no checksum, so its content is not verified` }),
        content: { state: reading.state, format: reading.generation, changedAt: isSame ? before.changedAt : changedAt },
      };
      const refusal = refusalOf(reading);
      if (refusal) this.#fail("Damaged", `kubelet would refuse it at its next start: ${refusal}`);
    }
  }

  #fail(health: Source<unknown>["health"], cause: string): void {
    const { content } = this.source;
    this.source = { health, message: `${this.path}: ${cause}`, ...(content && { content }) };
  }
}

/** About 250 claims, which hold the event loop for some 30 ms. A thread costs more than that to start. */
const MOST_ON_THE_LOOP = 128 * 1024;

async function readWithoutStalling<Kind extends StateKind>(bytes: Buffer, kind: Kind): Promise<Reading<StateOf<Kind>>> {
  if (bytes.length <= MOST_ON_THE_LOOP) return readStateFile(bytes, kind);
  // A node that is out of threads is better served late than not at all.
  return readInThread(bytes, kind).catch(() => readStateFile(bytes, kind));
}

async function readInThread<Kind extends StateKind>(bytes: Buffer, kind: Kind): Promise<Reading<StateOf<Kind>>> {
  // The build puts it beside the bundle.
  const worker = new Worker(join(__dirname, "reader-thread.js"), { workerData: { bytes, kind } });
  // V8 resets one of the flags whenever it sets up a new heap.
  worker.once("online", tuneV8);
  const [reading] = await once(worker, "message");
  return reading;
}

/** What kubelet's pod-resources socket last said of device plugins. */
class DevicePluginSource {
  readonly path: string;
  source: Source<PodResources>;

  constructor(
    kubeletDir: string,
    private readonly signal: AbortSignal,
  ) {
    this.path = join(kubeletDir, "pod-resources", "kubelet.sock");
    this.source = { health: "Unreadable", message: `${this.path} has not been read yet` };
  }

  /** Never throws. */
  async read(): Promise<void> {
    try {
      await stat(this.path);
      const state = await readPodResources(this.path, this.signal);
      const source = { health: "Healthy", content: { state } } as const;
      if (!isDeepStrictEqual(source, this.source)) this.source = source;
    } catch (error) {
      if (this.signal.aborted) return;
      const { content } = this.source;
      this.source = hasCode(error, "ENOENT")
        ? { health: "Missing", message: `${this.path} does not exist` }
        : { health: "Unreadable", message: `${this.path}: ${causeOf(error)}`, ...(content && { content }) };
    }
  }
}

/** gRPC's own messages hold times, which would change the status at each retry. */
function causeOf(error: unknown): string {
  const code = (error as { code?: unknown }).code;
  return typeof code === "number" ? `the call to kubelet failed with ${status[code]}` : messageOf(error);
}
