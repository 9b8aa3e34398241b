import { connect } from "node:net";
import { create, fromBinary, toBinary } from "@bufbuild/protobuf";
import * as nri from "../../generated/nri_pb.ts";
import { REASONS } from "../../model/reasons.ts";
import type { LiveSandbox } from "../../model/sandbox.ts";
import { hasCode, messageOf } from "../../support/errors.ts";
import { EMPTY_REPLY } from "./events.ts";
import { Channel } from "./frames.ts";
import type { RuntimeName } from "./handler.ts";
import { Snapshot } from "./messages.ts";
import { type Call, TtrpcPeer } from "./ttrpc.ts";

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
export function openSession(options: SessionOptions): TtrpcPeer {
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
export function explainFailure(socketPath: string, cause: unknown): string {
  if (hasCode(cause, "ENOENT")) {
    return `there is no NRI socket at ${socketPath}. ${REASONS.NriUnavailable.remedy} Or correct --nri-socket`;
  }
  if (hasCode(cause, "ECONNREFUSED")) {
    return `nothing listens on ${socketPath}. The container runtime is down, or was restarted with NRI off`;
  }
  if (hasCode(cause, "EACCES")) return `no permission to open ${socketPath}. Run as root`;
  return `NRI at ${socketPath}: ${messageOf(cause)}. See the container runtime's log`;
}
