import { once } from "node:events";
import { stat } from "node:fs/promises";
import { dirname, join } from "node:path";
import { isDeepStrictEqual } from "node:util";
import { Worker } from "node:worker_threads";
import { loadStateBytes } from "../../state-files/load.ts";
import { readStateFile } from "../../state-files/read.ts";
import {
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
import { tuneV8 } from "../v8-flags.ts";

/** Kubelet writes its claims in a new order each time, also for a pod that has none. */
function inOrder(state: State): State {
  return state.kind === "dra" ? { ...state, claims: sortedBy(state.claims, ({ uid }) => [uid]) } : state;
}

function refusalOf({ refusals, state }: Readable): string | undefined {
  return refusals[0] ?? (state.kind === "memory" ? tableFaults(state)[0] : undefined);
}

/** One of kubelet's state files, as last read. */
export class StateFileSource<Kind extends "dra" | "memory" | "cpu"> {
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
