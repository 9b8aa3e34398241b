import { connect } from "node:net";
import { setTimeout as sleep } from "node:timers/promises";
import { create, fromBinary, toBinary } from "@bufbuild/protobuf";
import * as nri from "../../generated/nri_pb.ts";
import { Event } from "../../generated/nri_pb.ts";
import { REASONS } from "../../model/reasons.ts";
import type { LiveSandbox, Sandbox } from "../../model/sandbox.ts";
import { hasCode, messageOf, NodeallocError } from "../../support/errors.ts";
import type { Logger } from "../../support/logger.ts";
import { EMPTY_REPLY, HANDLED_EVENTS, serveEvent } from "./events.ts";
import { Channel } from "./frames.ts";
import type { RuntimeHandler, RuntimeName } from "./handler.ts";
import { Snapshot } from "./messages.ts";
import { type Call, TtrpcPeer } from "./ttrpc.ts";

const FIRST_RETRY_MS = 50;
// Pods with claims wait for us, and an attempt costs one system call.
const LAST_RETRY_MS = 1000;
// The runtime takes new plugins one at a time, and gives each 5 s to register.
const HANDSHAKE_TIMEOUT_MS = 30_000;

export interface NriClientOptions {
  readonly socketPath: string;
  readonly handler: RuntimeHandler;
  readonly log: Logger;
  /** Told how long the runtime waited for the answer to each event. */
  readonly observe?: (seconds: number) => void;
  /** At each connection, with all that runs. Events missed in between are never replayed. */
  synchronized(sandboxes: readonly LiveSandbox[], runtime: RuntimeName): void;
  /** After each lost connection and each failed attempt, with the reason and the fix. */
  disconnected(explanation: string): void;
}

/** Stays connected to the runtime, from construction until `stop`. */
export class NriClient {
  readonly #stopping = new AbortController();
  readonly #done: Promise<void>;
  #session: TtrpcPeer | undefined;

  constructor(private readonly options: NriClientOptions) {
    this.#done = this.#keepConnected();
  }

  /** Answers the request in hand before it disconnects. */
  async stop(): Promise<void> {
    this.#stopping.abort();
    await this.#session?.end();
    await this.#done;
  }

  async #keepConnected(): Promise<void> {
    const { socketPath, handler, log, observe, synchronized, disconnected } = this.options;
    const { signal } = this.#stopping;
    let retryMs = FIRST_RETRY_MS;
    while (!signal.aborted) {
      const openedAt = performance.now();
      this.#session = openSession({
        socketPath,
        pluginName: "nodealloc",
        events: HANDLED_EVENTS,
        handshakeTimeoutMs: HANDSHAKE_TIMEOUT_MS,
        synchronized,
        serveEvent(call) {
          const began = performance.now();
          return serveEvent(handler, call, log).finally(() => observe?.((performance.now() - began) / 1000));
        },
      });
      const cause = await this.#session.closed;
      if (signal.aborted) return;
      disconnected(explainFailure(socketPath, cause));
      // Only a session that lasted earns a quick retry: each Synchronize holds up the node's pods.
      const lasted = performance.now() - openedAt > LAST_RETRY_MS;
      retryMs = lasted ? FIRST_RETRY_MS : Math.min(retryMs * 2, LAST_RETRY_MS);
      await sleep(retryMs, undefined, { signal }).catch(() => {});
    }
  }
}

export interface RuntimeProbe {
  readonly runtime: RuntimeName;
  /** The live ones only. */
  readonly sandboxes: readonly Sandbox[];
}

/**
 * Asks the runtime once what runs, and changes nothing, so it is safe beside a running agent.
 * Throws `unavailable`, with the fix, when NRI cannot be reached.
 */
export async function probeRuntime(socketPath: string, timeoutMs = 10_000): Promise<RuntimeProbe> {
  let probe: RuntimeProbe | undefined;
  const session = openSession({
    socketPath,
    pluginName: "nodealloc-probe",
    // A plugin must subscribe to something, and no pod's start waits on this one.
    events: [Event.REMOVE_POD_SANDBOX],
    handshakeTimeoutMs: timeoutMs,
    synchronized(live, runtime) {
      probe = { runtime, sandboxes: live.map(({ sandbox }) => sandbox) };
      setImmediate(() => void session.end());
    },
    serveEvent: async () => EMPTY_REPLY,
  });
  const cause = await session.closed;
  if (!probe) throw new NodeallocError("unavailable", explainFailure(socketPath, cause), { cause });
  return probe;
}

const RUNTIME_SERVICE = "nri.pkg.api.v1alpha1.Runtime";
// Plugins run from the lowest index up. Late, so that we see the container as the others have left it.
const PLUGIN_INDEX = "90";

export interface SessionOptions {
  readonly socketPath: string;
  readonly pluginName: string;
  /** Not empty, which would subscribe to everything. */
  readonly events: readonly nri.Event[];
  /** The session ends unless it has been synchronized within this time. */
  readonly handshakeTimeoutMs: number;
  /** Called before the runtime is answered, and so before any event. */
  synchronized(sandboxes: readonly LiveSandbox[], runtime: RuntimeName): void;
  serveEvent(call: Call): Promise<Uint8Array>;
}

/** One connection to the runtime: registration, Configure, Synchronize, and then events until it closes. */
function openSession(options: SessionOptions): TtrpcPeer {
  let runtime: RuntimeName = { name: "", version: "" };
  let snapshot = new Snapshot();

  function configure(payload: Uint8Array): Uint8Array {
    const request = fromBinary(nri.ConfigureRequestSchema, payload);
    runtime = { name: request.runtimeName, version: request.runtimeVersion };
    const events = options.events.reduce((mask, event) => mask | (1 << (event - 1)), 0);
    return toBinary(nri.ConfigureResponseSchema, create(nri.ConfigureResponseSchema, { events }));
  }

  function synchronize(payload: Uint8Array): Uint8Array {
    const request = fromBinary(nri.SynchronizeRequestSchema, payload, { readUnknownFields: false });
    snapshot.add(request);
    if (!request.more) {
      options.synchronized(snapshot.live(runtime.name), runtime);
      clearTimeout(handshake);
      snapshot = new Snapshot();
    }
    return toBinary(nri.SynchronizeResponseSchema, create(nri.SynchronizeResponseSchema, { more: request.more }));
  }

  const peer = new TtrpcPeer(connect({ path: options.socketPath }), {
    serveOn: Channel.toPlugin,
    callOn: Channel.toRuntime,
    async serve(call) {
      if (call.method === "Configure") return configure(call.payload);
      if (call.method === "Synchronize") return synchronize(call.payload);
      return call.method === "Shutdown" ? EMPTY_REPLY : options.serveEvent(call);
    },
  });
  const handshake = setTimeout(
    () => peer.destroy(new Error(`no list of pods came within ${options.handshakeTimeoutMs} ms`)),
    options.handshakeTimeoutMs,
  );
  void peer.closed.then(() => clearTimeout(handshake));

  const registration = create(nri.RegisterPluginRequestSchema, {
    pluginName: options.pluginName,
    pluginIdx: PLUGIN_INDEX,
  });
  const payload = toBinary(nri.RegisterPluginRequestSchema, registration);
  peer
    .call({ service: RUNTIME_SERVICE, method: "RegisterPlugin", payload })
    .catch((error: unknown) => peer.destroy(new Error(`registration failed: ${messageOf(error)}`)));
  return peer;
}

/** Says why a session ended or never began, and what to do about it. */
function explainFailure(socketPath: string, cause: unknown): string {
  if (hasCode(cause, "ENOENT")) {
    return `there is no NRI socket at ${socketPath}. ${REASONS.NriUnavailable.remedy} Or correct --nri-socket`;
  }
  if (hasCode(cause, "ECONNREFUSED")) {
    return `nothing listens on ${socketPath}. The container runtime is down, or was restarted with NRI off`;
  }
  if (hasCode(cause, "EACCES")) return `no permission to open ${socketPath}. Run as root`;
  return `NRI at ${socketPath}: ${messageOf(cause)}. See the container runtime's log`;
}
