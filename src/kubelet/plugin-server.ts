import { existsSync } from "node:fs";
import { createServer, type Server as Listener } from "node:net";
import { Server, ServerCredentials } from "@grpc/grpc-js";
import { DRAResourceHealth, HealthStatus } from "../generated/dra_health_pb.ts";
import { DRAPlugin } from "../generated/dra_pb.ts";
import { Registration } from "../generated/registration_pb.ts";
import type { Device } from "../model/device.ts";
import { addService, type Implementation } from "../support/grpc.ts";
import type { Logger } from "../support/logger.ts";
import { DRIVER } from "../support/names.ts";
import { listenOnSocket } from "../support/unix-socket.ts";
import { type CallObserver, type ClaimHandler, draService } from "./dra-service.ts";
import type { PluginSockets } from "./socket-paths.ts";

export const MAX_MESSAGE_BYTES = 1024 * 1024;
const DRAIN_MS = 2000;
/** Kubelet calls a device Unknown 30 s after it last heard of it. */
const RESEND_MS = 10_000;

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
