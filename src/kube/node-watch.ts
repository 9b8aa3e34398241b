import { deepFreeze } from "../support/json-values.ts";
import { Listeners } from "../support/listeners.ts";
import type { Logger } from "../support/logger.ts";
import type { ApiClient } from "./api-client.ts";
import { failure, type Health, starting } from "./health.ts";
import { ObjectWatch } from "./list-watch.ts";
import { NODES } from "./paths.ts";
import { type WireNode, type WireObject, wireAmount, wireMillis } from "./wire.ts";

export interface NodeView {
  readonly uid: string;
  readonly labels: Readonly<Record<string, string>>;
  /** In millicores and bytes. */
  readonly allocatable?: { readonly cpu: bigint; readonly memory: bigint };
}

function toNodeView({ metadata, status }: WireNode): NodeView {
  const { cpu, memory } = status?.allocatable ?? {};
  const allocatable = cpu && memory && { cpu: wireMillis(cpu), memory: wireAmount(memory) };
  return deepFreeze({ uid: metadata.uid, labels: { ...metadata.labels }, ...(allocatable && { allocatable }) });
}

/** The Node that the agent runs on, which owns all that the agent creates. */
export class NodeWatch {
  readonly name: string;
  private readonly watch: ObjectWatch<WireNode, NodeView>;
  private readonly listeners: Listeners;

  constructor({ client, nodeName, logger }: { client: ApiClient; nodeName: string; logger: Logger }) {
    this.name = nodeName;
    this.listeners = new Listeners(logger);
    const tell = (): void => this.listeners.each((listener) => listener());
    this.watch = new ObjectWatch({
      client,
      logger,
      collection: NODES,
      name: nodeName,
      convert: toNodeView,
      onChange: tell,
      onError: () => this.node === undefined && tell(),
    });
  }

  /** `null` when there is no such Node, `undefined` when that is not known yet. */
  get node(): NodeView | null | undefined {
    return this.watch.value;
  }

  /** Why `node` is absent. */
  get absence(): Health {
    const message = `there is no Node named ${this.name}; check --node-name`;
    if (this.node === null) return { ok: false, reason: "NodeMissing", message };
    return this.watch.error ? failure(`read Node ${this.name}`, this.watch.error) : starting(`Node ${this.name}`);
  }

  /** Calls back when `node` or `absence` has changed. */
  subscribe(listener: () => void): () => void {
    return this.listeners.add(listener);
  }

  start(): void {
    this.watch.start();
  }

  stop(): void {
    this.watch.stop();
  }
}

/** Without `blockOwnerDeletion`, which would need the right to update Nodes' finalizers. */
export function ownedByNode(name: string, uid: string): object[] {
  return [{ apiVersion: "v1", kind: "Node", name, uid, controller: true }];
}

export function owningNodeUid({ metadata }: WireObject): string | undefined {
  return metadata.ownerReferences?.find((owner) => owner.kind === "Node")?.uid;
}
