import { existsSync } from "node:fs";
import { createServer, type Server as Listener } from "node:net";
import type { MessageInitShape } from "@bufbuild/protobuf";
import { type handleUnaryCall, Server, ServerCredentials, type ServerUnaryCall, status } from "@grpc/grpc-js";
import { DRAResourceHealth, HealthStatus } from "../generated/dra_health_pb.ts";
import {
  type DeviceSchema,
  DRAPlugin,
  type NodePrepareResourcesRequest,
  type NodeUnprepareResourcesRequest,
} from "../generated/dra_pb.ts";
import { Registration } from "../generated/registration_pb.ts";
import { type ClaimInfo, cdiDeviceId } from "../model/claim-info.ts";
import type { ObjectRef } from "../model/cluster.ts";
import type { Device } from "../model/device.ts";
import { messageOf, NodeallocError } from "../support/errors.ts";
import { addService, type Implementation } from "../support/grpc.ts";
import type { Logger } from "../support/logger.ts";
import { DRIVER, qualifiedName } from "../support/names.ts";
import { clip } from "../support/safe-text.ts";
import { listenOnSocket } from "../support/unix-socket.ts";
import type { PluginSockets } from "./socket-paths.ts";

export const MAX_MESSAGE_BYTES = 1024 * 1024;
const DRAIN_MS = 2000;
/** Kubelet calls a device Unknown 30 s after it last heard of it. */
const RESEND_MS = 10_000;
/** Kubelet sends one pod's claims in a call. */
export const MAX_CLAIMS_PER_CALL = 1024;
/** Kubelet waits 45 s. Giving up sooner lets our reason, not its timeout, reach the pod's events. */
const LONGEST_PREPARE_MS = 30_000;
const DEADLINE_MARGIN = 0.9;

interface ClaimHandler {
  prepare(claim: ObjectRef, signal: AbortSignal): Promise<ClaimInfo>;
  unprepare(claim: ObjectRef): Promise<void>;
}

type CallObserver = (method: "prepare" | "unprepare", seconds: number, failedClaims: number) => void;

type Call = ServerUnaryCall<NodePrepareResourcesRequest | NodeUnprepareResourcesRequest, unknown>;
type Result = { devices?: MessageInitShape<typeof DeviceSchema>[]; error?: string };

export interface PluginServerOptions {
  readonly sockets: PluginSockets;
  readonly handler: ClaimHandler;
  readonly nodeName: string;
  readonly observe: CallObserver;
  readonly onRegistration: () => void;
  readonly log: Logger;
}

/** Serves kubelet: registration, DRA and health. */
export class PluginServer {
  /** Kubelet's last word; absent until it has spoken. */
  registration: { readonly registered: boolean; readonly error: string } | undefined;
  readonly health: HealthService;
  readonly #server = new Server({ "grpc.max_receive_message_length": MAX_MESSAGE_BYTES, "grpc.enable_channelz": 0 });
  readonly #injector = this.#server.createConnectionInjector(ServerCredentials.createInsecure());
  #listeners: Listener[] = [];

  constructor(private readonly options: PluginServerOptions) {
    const { sockets, log } = options;
    this.health = new HealthService(options.nodeName);
    addService(this.#server, Registration, {
      getInfo: (_call, reply) => {
        const supportedVersions = ["v1.DRAPlugin", "v1alpha1.DRAResourceHealth"];
        reply(null, { type: "DRAPlugin", name: DRIVER, endpoint: sockets.dra, supportedVersions });
      },
      notifyRegistrationStatus: ({ request }, reply) => {
        if (request.pluginRegistered) log.info({ socket: sockets.dra }, "kubelet has registered the driver");
        else log.error({ cause: request.error }, "kubelet refused to register the driver");
        this.registration = { registered: request.pluginRegistered, error: request.error };
        options.onRegistration();
        reply(null, {});
      },
    });
    addService(this.#server, DRAPlugin, draService(options.handler, options.observe));
    addService(this.#server, DRAResourceHealth, this.health.implementation);
  }

  /** The DRA socket first: kubelet dials it as soon as it has found the other. */
  async start(): Promise<void> {
    for (const path of [this.options.sockets.dra, this.options.sockets.registration]) {
      const listener = createServer((connection) => this.#injector.injectConnection(connection));
      this.#listeners.push(listener);
      await listenOnSocket(listener, path);
    }
  }

  /** Registers anew if someone has removed a socket. */
  async restoreSockets(): Promise<void> {
    const { sockets, log, onRegistration } = this.options;
    if (existsSync(sockets.dra) && existsSync(sockets.registration)) return;
    log.warn({ ...sockets }, "a socket has been removed; registering again");
    this.#closeListeners();
    this.registration = undefined;
    onRegistration();
    await this.start();
  }

  /** Deregisters, and gives the calls under way a moment to finish. */
  async stop(): Promise<void> {
    this.#closeListeners();
    this.health.endStreams();
    await new Promise<void>((resolve) => {
      const timer = setTimeout(resolve, DRAIN_MS);
      this.#server.tryShutdown(() => {
        clearTimeout(timer);
        resolve();
      });
    });
    this.#server.forceShutdown();
  }

  #closeListeners(): void {
    for (const listener of this.#listeners.reverse()) listener.close();
    this.#listeners = [];
  }
}

type Stream = Parameters<Implementation<typeof DRAResourceHealth>["nodeWatchResources"]>[0];

/** Streams the devices' health to kubelet, which shows it in each container's `allocatedResourcesStatus`. */
class HealthService {
  readonly #streams = new Set<Stream>();
  #devices: readonly Pick<Device, "name" | "fault">[] = [];

  readonly implementation: Implementation<typeof DRAResourceHealth> = {
    nodeWatchResources: (stream) => {
      const timer = setInterval(() => this.#send(stream), RESEND_MS).unref();
      const forget = (): void => {
        clearInterval(timer);
        this.#streams.delete(stream);
      };
      stream.once("cancelled", forget).once("close", forget);
      this.#streams.add(stream);
      this.#send(stream);
    },
  };

  constructor(private readonly pool: string) {}

  update(devices: readonly Device[]): void {
    const next = devices.map(({ name, fault }) => ({ name, fault }));
    if (JSON.stringify(next) === JSON.stringify(this.#devices)) return;
    this.#devices = next;
    for (const stream of this.#streams) this.#send(stream);
  }

  endStreams(): void {
    for (const stream of this.#streams) stream.end();
  }

  #send(stream: Stream): void {
    // Each message is the full list, so one that a stalled reader has no room for is not missed.
    if (stream.writableEnded || stream.writableNeedDrain) return;
    stream.write({
      devices: this.#devices.map(({ name, fault }) => ({
        device: { poolName: this.pool, deviceName: name },
        health: fault ? HealthStatus.UNHEALTHY : HealthStatus.HEALTHY,
        lastUpdatedTime: BigInt(Math.floor(Date.now() / 1000)),
        message: fault,
      })),
    });
  }
}

/** Kubelet's prepare and unprepare calls. Each claim gets a result of its own, so a bad one fails alone. */
function draService(handler: ClaimHandler, observe: CallObserver): Implementation<typeof DRAPlugin> {
  const serve =
    (
      method: "prepare" | "unprepare",
      work: (call: Call) => Promise<[string, Result][]>,
    ): handleUnaryCall<Call["request"], { claims: Record<string, Result> }> =>
    (call, reply) => {
      const count = call.request.claims.length;
      if (count > MAX_CLAIMS_PER_CALL) {
        observe(method, 0, count);
        reply({
          code: status.INVALID_ARGUMENT,
          details: `${count} claims in one call; the limit is ${MAX_CLAIMS_PER_CALL}`,
        });
        return;
      }
      const began = performance.now();
      void work(call).then((results) => {
        reply(null, { claims: Object.fromEntries(results) });
        observe(method, (performance.now() - began) / 1000, results.filter(([, { error }]) => error).length);
      });
    };

  return {
    nodePrepareResources: serve("prepare", (call) =>
      withinDeadline(call, (signal) =>
        eachClaim(call, async (claim) => ({ devices: devicesOf(await handler.prepare(claim, signal)) })),
      ),
    ),
    // Not cut short by a deadline: once begun, an unprepare is best finished.
    nodeUnprepareResources: serve("unprepare", (call) =>
      eachClaim(call, (claim) => handler.unprepare(claim).then(() => ({}))),
    ),
  };
}

function eachClaim(call: Call, work: (claim: ObjectRef) => Promise<Result>): Promise<[string, Result][]> {
  return Promise.all(
    call.request.claims.map(async ({ uid, namespace, name }): Promise<[string, Result]> => {
      try {
        return [uid, await work({ uid, namespace, name })];
      } catch (error) {
        return [uid, { error: clip(`claim ${qualifiedName({ namespace, name })}: ${messageOf(error)}`) }];
      }
    }),
  );
}

async function withinDeadline<Value>(call: Call, work: (signal: AbortSignal) => Promise<Value>): Promise<Value> {
  const limit = new AbortController();
  const abort = (): void => limit.abort(new NodeallocError("unavailable", "kubelet's call ran out of time"));
  const timer = setTimeout(
    abort,
    Math.min(LONGEST_PREPARE_MS, (Number(call.getDeadline()) - Date.now()) * DEADLINE_MARGIN),
  );
  call.once("cancelled", abort);
  try {
    return await work(limit.signal);
  } finally {
    clearTimeout(timer);
    call.off("cancelled", abort);
  }
}

/** A request's one CDI device covers all its grants, so only the first of them carries the ID. */
function devicesOf({ uid, grants }: ClaimInfo): MessageInitShape<typeof DeviceSchema>[] {
  return grants.map(({ request, pool, device, shareId }, index) => ({
    requestNames: [request],
    poolName: pool,
    deviceName: device,
    cdiDeviceIds: grants.findIndex((grant) => grant.request === request) === index ? [cdiDeviceId(uid, request)] : [],
    shareId,
  }));
}
