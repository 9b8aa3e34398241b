import { once } from "node:events";
import { setTimeout as sleep } from "node:timers/promises";
import { isDeepStrictEqual } from "node:util";
import { isMapping } from "../support/json-values.ts";
import type { Logger } from "../support/logger.ts";
import { WorkQueue } from "../support/work-queue.ts";
import type { ApiClient, WriteMethod } from "./api-client.ts";
import { hasStatus } from "./api-error.ts";
import { failure, type Health, HealthSource, starting } from "./health.ts";
import { ObjectWatch } from "./list-watch.ts";
import { type NodeWatch, ownedByNode, owningNodeUid } from "./node-watch.ts";
import { NODE_ALLOCATION_VERSION, NODE_ALLOCATIONS, objectPath } from "./paths.ts";
import { retryDelay } from "./timing.ts";
import type { WireObject } from "./wire.ts";

export interface NodeAllocationWriterOptions {
  readonly client: ApiClient;
  readonly node: NodeWatch;
  readonly logger: Logger;
  /** Plain JSON, or `undefined` for "not yet". `stored` is the status in the API now, for its transition times. */
  buildStatus(stored: unknown): object | undefined;
  /** Whether more of this change is likely to follow, so that one write can carry both. */
  isUnfinished?(status: unknown, stored: unknown): boolean;
}

type WireNodeAllocation = WireObject & { readonly status?: unknown };

interface Stored {
  readonly resourceVersion: string;
  readonly nodeUid: string | undefined;
  readonly status: unknown;
}

const WRITE_INTERVAL_MS = 2000;
// Also keeps the building of a status out of the prepare that caused it.
const GATHER_MS = 250;
/** With the reading of kubelet's file before it, the status is still current within 3 s. */
const LONGEST_WAIT_MS = 2200;
const LOOK_AGAIN_MS = 750;
const TYPE = { apiVersion: NODE_ALLOCATION_VERSION, kind: "NodeAllocation" };

const NOT_READ = starting("the first read of the NodeAllocation");
const WRITTEN: Health = { ok: true, reason: "AsExpected", message: "the NodeAllocation is up to date" };
const CRD_MISSING: Health = {
  ok: false,
  reason: "CrdMissing",
  message: "the NodeAllocation CRD is not installed: apply the crds directory",
};

/** Keeps this node's NodeAllocation in existence, and its status equal to what `buildStatus` gives. */
export class NodeAllocationWriter extends HealthSource {
  private readonly watch: ObjectWatch<WireObject, string>;
  private readonly queue: WorkQueue;
  /** As last read or written. `undefined` calls for a read. */
  private stored: Stored | null | undefined;
  /** The watch has brought a version that is not known to be that of `stored`. */
  private mayDiffer = false;
  /** Since when a change may be waiting for its write. */
  private dirtySince: number | undefined;
  private flushing = false;

  constructor(private readonly options: NodeAllocationWriterOptions) {
    super("nodeallocation", options.logger, NOT_READ);
    const { client, node, logger } = options;
    this.queue = new WorkQueue({
      backoff: retryDelay(client.timing),
      gatherMs: GATHER_MS,
      process: async (_, signal) => this.report(await this.reconcile(signal)),
      onError: (error) => {
        // Even a write that seemed to fail may have been made.
        this.stored = undefined;
        this.report(troubleWith("write", error));
      },
    });
    this.watch = new ObjectWatch({
      client,
      logger,
      collection: NODE_ALLOCATIONS,
      name: node.name,
      metadataOnly: true,
      convert: ({ metadata }) => metadata.resourceVersion,
      onChange: () => {
        this.mayDiffer = !this.stored || this.stored.resourceVersion !== this.watch.value;
        if (this.mayDiffer || !this.health.ok) this.markDirty();
      },
      onError: () => this.markDirty(),
    });
    node.subscribe(() => this.markDirty());
  }

  /** Something that the status shows may have changed. Cheap, so call it freely. */
  markDirty(): void {
    this.dirtySince ??= performance.now();
    this.queue.add();
  }

  start(): void {
    this.watch.start();
    this.queue.start().add();
  }

  /** Writes a pending change now, or gives up when `signal` aborts. For shutdown; never throws. */
  async flush(signal: AbortSignal): Promise<void> {
    if (signal.aborted) return;
    this.flushing = true;
    await Promise.race([this.queue.flush(), once(signal, "abort")]);
  }

  stop(): void {
    this.watch.stop();
    void this.queue.stop();
  }

  private async reconcile(signal: AbortSignal): Promise<Health> {
    const { node, buildStatus, isUnfinished } = this.options;
    const watchTrouble = (): Health | undefined =>
      this.watch.error ? troubleWith("watch", this.watch.error) : undefined;
    if (this.watch.value === undefined || hasStatus(this.watch.error, 404)) return watchTrouble() ?? NOT_READ;
    // Without its owner the object would be collected as fast as we made it.
    if (!node.node) return node.absence;
    const nodeUid = node.node.uid;

    const stored = await this.read(signal);
    const since = this.dirtySince;
    this.dirtySince = undefined;
    const built = buildStatus(stored?.status);
    if (!built) return starting("the node's status");
    // With a thousand claims each half takes tens of milliseconds, and kubelet must be heard in between.
    await sleep(1);
    // Drops `undefined` members, which the stored form cannot have.
    const status: unknown = JSON.parse(JSON.stringify(built));

    const wait = since === undefined || this.flushing ? 0 : since + LONGEST_WAIT_MS - performance.now();
    if (wait > 0 && this.health.ok && isUnfinished?.(status, stored?.status)) {
      this.dirtySince = since;
      this.queue.holdFor(Math.min(wait, LOOK_AGAIN_MS));
      this.queue.addAfter(wait);
    } else {
      await this.store(status, stored, nodeUid, signal);
    }
    return watchTrouble() ?? WRITTEN;
  }

  /** The watch brings only versions, so the whole object is read when it has one that we did not write. */
  private async read(signal: AbortSignal): Promise<Stored | null> {
    // The echo of a write can overtake its answer.
    if (this.mayDiffer && this.watch.value !== this.stored?.resourceVersion) this.stored = undefined;
    this.mayDiffer = false;
    if (this.stored !== undefined) return this.stored;
    const found = await this.options.client.find<WireNodeAllocation>(this.path, { signal });
    this.stored = found ? toStored(found, found.status) : null;
    return this.stored;
  }

  private async store(status: unknown, from: Stored | null, nodeUid: string, signal: AbortSignal): Promise<void> {
    const { client, node } = this.options;
    const write = async (method: WriteMethod, path: string, body: object, holds: unknown): Promise<Stored> => {
      const sent = client.send<WireObject>(method, path, body, { signal, as: "PartialObjectMetadata" });
      this.stored = toStored(await sent.finally(() => this.queue.holdFor(WRITE_INTERVAL_MS)), holds);
      return this.stored;
    };
    const ownerReferences = ownedByNode(node.name, nodeUid);
    const metadata = { name: node.name, ownerReferences };
    let stored = from ?? (await write("POST", NODE_ALLOCATIONS, { ...TYPE, metadata }, undefined));
    if (stored.nodeUid !== nodeUid) {
      const { resourceVersion } = stored;
      stored = await write("PATCH", this.path, { metadata: { resourceVersion, ownerReferences } }, stored.status);
    }
    const operations = diff(stored.status, status, "/status");
    if (operations.length === 0) return;
    // Positions in lists hold only for the version that they were counted in.
    const guard = { op: "replace", path: "/metadata/resourceVersion", value: stored.resourceVersion };
    await write("PATCH", `${this.path}/status`, [guard, ...operations], status);
  }

  private get path(): string {
    return objectPath(NODE_ALLOCATIONS, this.options.node.name);
  }
}

function toStored(object: WireObject, status: unknown): Stored {
  return { resourceVersion: object.metadata.resourceVersion, nodeUid: owningNodeUid(object), status };
}

function troubleWith(verb: string, error: unknown): Health {
  return hasStatus(error, 404) && !error.objectMissing ? CRD_MISSING : failure(`${verb} the NodeAllocation`, error);
}

export type Operation =
  | { readonly op: "add"; readonly path: string; readonly value: unknown }
  | { readonly op: "remove"; readonly path: string };

/** Keeps a patch far below the 10,000 operations that the API server takes. */
const MOST_FOR_A_LIST = 500;

/**
 * The JSON patch from one value of the member at `path` to another. Libraries compare lists by position, and would
 * resend a sorted list from the first new entry on. `add` also replaces a member, and works where a CRD has pruned it.
 */
export function diff(before: unknown, after: unknown, path: string): Operation[] {
  if (after === undefined) return before === undefined ? [] : [{ op: "remove", path }];
  if (isMapping(before) && isMapping(after)) {
    return Object.keys({ ...before, ...after }).flatMap((key) =>
      diff(before[key], after[key], `${path}/${key.replaceAll("~", "~0").replaceAll("/", "~1")}`),
    );
  }
  if (isDeepStrictEqual(before, after)) return [];
  const ofEntries = Array.isArray(before) && Array.isArray(after) && diffLists(before, after, path);
  return ofEntries && ofEntries.length <= MOST_FOR_A_LIST ? ofEntries : [{ op: "add", path, value: after }];
}

/** An entry that has changed is removed and added. */
function diffLists(before: readonly unknown[], after: readonly unknown[], path: string): Operation[] {
  const positions = new Map(before.map((entry, at) => [JSON.stringify(entry), at]));
  const kept = new Set<number>();
  let last = -1;
  const additions = after.flatMap((value, at): Operation[] => {
    const old = positions.get(JSON.stringify(value)) ?? -1;
    if (old <= last) return [{ op: "add", path: `${path}/${at}`, value }];
    kept.add(old);
    last = old;
    return [];
  });
  const removals = before.flatMap((_, at): Operation[] =>
    kept.has(at) ? [] : [{ op: "remove", path: `${path}/${at}` }],
  );
  return [...removals.reverse(), ...additions];
}
