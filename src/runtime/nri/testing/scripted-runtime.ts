/** For tests: the runtime's end of NRI on a real socket, sending whatever a test tells it to. */
import { EventEmitter, once } from "node:events";
import { createServer, type Server } from "node:net";
import { create, type DescMessage, fromBinary, type MessageInitShape, toBinary } from "@bufbuild/protobuf";
import * as nri from "../../../generated/nri_pb.ts";
import { Channel } from "../frames.ts";
import { TtrpcPeer } from "../ttrpc.ts";

type SynchronizePart = Omit<MessageInitShape<typeof nri.SynchronizeRequestSchema>, "$typeName" | "more">;
type EventFields = Omit<MessageInitShape<typeof nri.EventRequestSchema>, "$typeName">;

const METHOD_OF_EVENT = {
  RunPodSandbox: nri.Event.RUN_POD_SANDBOX,
  StopPodSandbox: nri.Event.STOP_POD_SANDBOX,
  RemovePodSandbox: nri.Event.REMOVE_POD_SANDBOX,
  PostStartContainer: nri.Event.POST_START_CONTAINER,
  PostUpdateContainer: nri.Event.POST_UPDATE_CONTAINER,
  RemoveContainer: nri.Event.REMOVE_CONTAINER,
};

export class ScriptedRuntime {
  name = "containerd";
  /** As before NRI 0.12: events that return nothing go through `StateChange`. */
  usesStateChange = false;
  timeoutMs = 20_000;
  refusesRegistration: string | undefined;
  readonly registrations: nri.RegisterPluginRequest[] = [];
  readonly #registered = new EventEmitter();
  readonly #waiting: TtrpcPeer[] = [];
  readonly #peers: TtrpcPeer[] = [];
  #server: Server | undefined;
  #plugin: TtrpcPeer | undefined;

  constructor(readonly socketPath: string) {}

  async listen(): Promise<void> {
    this.#server = createServer((socket) => {
      const peer: TtrpcPeer = new TtrpcPeer(socket, {
        serveOn: Channel.toRuntime,
        callOn: Channel.toPlugin,
        serve: async ({ service, method, payload }) => {
          if (`${service}/${method}` !== "nri.pkg.api.v1alpha1.Runtime/RegisterPlugin") throw new Error(method);
          this.registrations.push(fromBinary(nri.RegisterPluginRequestSchema, payload));
          if (this.refusesRegistration) throw new Error(this.refusesRegistration);
          this.#waiting.push(peer);
          this.#registered.emit("plugin");
          return new Uint8Array();
        },
      });
      this.#peers.push(peer);
    }).listen(this.socketPath);
    await once(this.#server, "listening");
  }

  /** Waits for the next plugin and configures it. Returns its event mask. */
  async configure(): Promise<number> {
    if (this.#waiting.length === 0) await once(this.#registered, "plugin");
    this.#plugin = this.#waiting.shift();
    const request = { runtimeName: this.name, runtimeVersion: "9.9" };
    return fromBinary(nri.ConfigureResponseSchema, await this.#call("Configure", nri.ConfigureRequestSchema, request))
      .events;
  }

  /** Returns the plugin's `more`. */
  async synchronize(part: SynchronizePart, more = false): Promise<boolean> {
    const reply = await this.#call("Synchronize", nri.SynchronizeRequestSchema, { ...part, more });
    return fromBinary(nri.SynchronizeResponseSchema, reply).more;
  }

  async accept(part: SynchronizePart = {}): Promise<void> {
    await this.configure();
    await this.synchronize(part);
  }

  async tell(method: keyof typeof METHOD_OF_EVENT | "StopContainer", { pod, container }: EventFields): Promise<void> {
    if (this.usesStateChange && method !== "StopContainer") {
      await this.#call("StateChange", nri.StateChangeEventSchema, { event: METHOD_OF_EVENT[method], pod, container });
    } else {
      await this.#call(method, nri.EventRequestSchema, { pod, container });
    }
  }

  async createContainer(fields: EventFields): Promise<nri.ContainerAdjustment | undefined> {
    const reply = await this.#call("CreateContainer", nri.EventRequestSchema, fields);
    return fromBinary(nri.CreateContainerResponseSchema, reply).adjust;
  }

  async updateContainer(fields: EventFields): Promise<nri.ContainerUpdate[]> {
    const reply = await this.#call("UpdateContainer", nri.EventRequestSchema, fields);
    return fromBinary(nri.UpdateContainerResponseSchema, reply).update;
  }

  callRaw(method: string, payload: Uint8Array): Promise<Uint8Array> {
    if (!this.#plugin) throw new Error("no plugin has been configured");
    return this.#plugin.call({ service: "nri.pkg.api.v1alpha1.Plugin", method, payload, timeoutMs: this.timeoutMs });
  }

  dropPlugins(): void {
    this.#waiting.length = 0;
    for (const peer of this.#peers.splice(0)) peer.destroy(new Error("dropped"));
  }

  async close(): Promise<void> {
    const server = this.#server;
    this.#server = undefined;
    const closed = server && once(server.close(), "close");
    this.dropPlugins();
    await closed;
  }

  #call<S extends DescMessage>(method: string, schema: S, fields: MessageInitShape<S>): Promise<Uint8Array> {
    return this.callRaw(method, toBinary(schema, create(schema, fields)));
  }
}
