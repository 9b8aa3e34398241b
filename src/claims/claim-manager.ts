import { setMaxListeners } from "node:events";
import { isDeepStrictEqual } from "node:util";
import type { ClaimInfo } from "../model/claim-info.ts";
import type { ClaimReader } from "../model/claim-reader.ts";
import { claimNamesOf, type ObjectName, type ObjectRef, type PodView } from "../model/cluster.ts";
import type { Device } from "../model/device.ts";
import type { Allocations } from "../model/resource.ts";
import { hasCode, messageOf } from "../support/errors.ts";
import { qualifiedName } from "../support/names.ts";
import { WorkQueue } from "../support/work-queue.ts";
import { Shortage } from "./admission.ts";
import { sync } from "./checkpoint-writer.ts";
import { type Entry, type HeldEntry, type Tombstone, writeFailed } from "./claim-state.ts";
import { collectOrphans } from "./garbage-collection.ts";
import { findUnread, restore } from "./lost-records.ts";
import { NodeState } from "./node-state.ts";
import type { Ports, StoredClaims } from "./ports.ts";
import { prepare } from "./prepare.ts";
import { reconcile } from "./reconciler.ts";
import { StateReader } from "./state-reader.ts";
import { type Released, releaseByHand, unprepare } from "./unprepare.ts";

/** Lets the answer to kubelet go out first. */
const AFTER_REPLY_MS = 5;
const RETRY_MS = 5000;
const LONGEST_BACKOFF_MS = 300_000;

/** The core's one entrance. Call `restore`, `setDevices` and `start` in that order, then `tick` every few seconds. */
export class ClaimManager {
  readonly reader: ClaimReader;
  readonly #state: NodeState;
  /** Claims to reconcile, by `namespace/name`. */
  readonly #queue: WorkQueue<string>;
  readonly #stopping = new AbortController();
  readonly #unsubscribes: (() => void)[] = [];
  readonly #unfollows = new Map<string, () => void>();

  constructor(private readonly ports: Ports) {
    const { signal } = this.#stopping;
    // Every read under way listens for the stop.
    setMaxListeners(Number.POSITIVE_INFINITY, signal);
    this.#state = new NodeState(ports);
    this.reader = new StateReader(this.#state);
    this.#queue = new WorkQueue<string>({
      clock: ports.clock,
      process: async (key) => {
        const [namespace = "", name = ""] = key.split("/");
        while (!signal.aborted && (await reconcile(this.#state, { namespace, name }, signal)));
      },
      // An invalid claim is tried less and less often, until it or the hardware changes.
      backoff: (failures, error) =>
        Math.min(RETRY_MS * 2 ** (hasCode(error, "invalid") ? failures : 0), LONGEST_BACKOFF_MS),
      onError: (error, claim) =>
        ports.log.warn({ claim, cause: messageOf(error) }, "cannot bring a claim up to date; will retry"),
    }).start();
  }

  get counters(): Readonly<NodeState["counters"]> {
    return this.#state.counters;
  }

  allocations(): Allocations {
    return this.#state.allocations();
  }

  restore(stored: StoredClaims): Promise<void> {
    return restore(this.#state, stored);
  }

  setDevices(devices: readonly Device[]): void {
    this.#state.hardware.replace(devices, this.#state.ledger.devicesInUse());
    this.#state.announce();
    for (const key of this.#queue.failures().keys()) void this.#queue.run(key);
  }

  /** Needs no API server. */
  async start(): Promise<void> {
    const { cluster, pods } = this.ports;
    const { cache } = this.#state;
    await this.#sync(cache.held());
    for (const { claim } of cache.held()) this.#follow(claim.uid);
    this.#unsubscribes.push(
      this.#state.subscribe((uid) => uid && this.#follow(uid)),
      cluster.subscribe({
        podChanged: (pod, previous) => {
          this.#reconcileClaimsOf(pod ?? previous);
          if (pod && !isDeepStrictEqual(pod.annotations, previous?.annotations)) this.#state.announce();
        },
        podsListed: () => this.#podsListed(),
        claimChanged: (name) => this.#reconcile(name),
      }),
    );
    pods.subscribe({
      synchronized: () => this.#reconcileAll(),
      ended: ({ sandbox }) => {
        for (const entry of cache.ofPod(sandbox.pod.uid).filter(dependsOnSandboxes)) this.#reconcile(entry.claim);
        // An Unknown claim stops holding anything back with its last sandbox.
        if (cache.unknown().length > 0) this.#state.announce();
        this.#retryShortages();
      },
    });
    if (cluster.synced) this.#podsListed();
  }

  /** Lets the changes under way finish. */
  async stop(): Promise<void> {
    this.#stopping.abort();
    for (const stop of [...this.#unsubscribes, ...this.#unfollows.values()]) stop();
    await this.#queue.stop();
    await this.#state.lock.drained();
  }

  prepare(claim: ObjectRef, signal: AbortSignal): Promise<ClaimInfo> {
    // The watch may have moved on while this call was reading.
    return prepare(this.#state, claim, signal).finally(() => this.#reconcileAfterReply(claim));
  }

  async unprepare(claim: ObjectRef): Promise<void> {
    await unprepare(this.#state, claim);
    this.#reconcileAfterReply(claim);
    this.#retryShortages();
  }

  release(which: string, force: boolean): Promise<Released> {
    return releaseByHand(this.#state, which, force);
  }

  /** Forgets what has expired, retries failed writes and collects orphans. Does no I/O when all is well. */
  async tick(): Promise<void> {
    const { cache } = this.#state;
    this.#forgetExpired();
    await this.#sync(cache.all().filter(({ dirty }) => dirty));
    for (const { claim } of cache.held().filter(dependsOnSandboxes)) this.#queue.add(qualifiedName(claim));
    await collectOrphans(this.#state, this.#stopping.signal);
  }

  /** Writes again each record that has been damaged or removed under us. */
  async checkRecords(): Promise<void> {
    const { cache, lock } = this.#state;
    for (const { claim } of [...cache.held(), ...cache.unknown()]) {
      if (this.#stopping.signal.aborted) return;
      await lock.run([claim.uid], async () => {
        if (await this.ports.store.hasLost(claim.uid)) cache.set(writeFailed(cache.get(claim.uid), claim));
      });
    }
    await this.#sync(cache.all().filter(({ dirty }) => dirty));
  }

  /** Returns the leftovers that it removed, or `undefined` while the UID of a running pod's claim may not be known. */
  async sweep(): Promise<readonly string[] | undefined> {
    return this.#state.unread?.size === 0 ? this.ports.setup.sweep() : undefined;
  }

  /** Puts back a claim's files if they are missing or wrong. */
  ensure(claim: ObjectRef): Promise<void> {
    return this.#sync([{ claim }]);
  }

  async #sync(entries: readonly Pick<Entry, "claim">[]): Promise<void> {
    for (const { claim } of entries) {
      if (this.#stopping.signal.aborted) return;
      await this.#state.lock
        .run([claim.uid], () => sync(this.#state, claim.uid))
        .catch((err: unknown) => {
          this.ports.log.error(
            { ...this.#state.about(claim), err },
            "cannot write a claim's record or files; will retry",
          );
        });
    }
  }

  #reconcile(claim: ObjectName): void {
    void this.#queue.run(qualifiedName(claim));
  }

  #reconcileAfterReply(claim: ObjectName): void {
    this.ports.clock.after(AFTER_REPLY_MS, () => this.#reconcile(claim));
  }

  #reconcileClaimsOf(pod: PodView | undefined): void {
    for (const name of pod ? claimNamesOf(pod) : []) this.#reconcile(name);
  }

  #reconcileAll(): void {
    for (const pod of this.ports.cluster.pods()) this.#reconcileClaimsOf(pod);
    for (const { claim } of this.#state.cache.held()) this.#reconcile(claim);
  }

  /** Capacity that has come free is no reason to ask a failing API server again. */
  #retryShortages(): void {
    for (const [key, error] of this.#queue.failures()) if (error instanceof Shortage) void this.#queue.run(key);
  }

  #podsListed(): void {
    findUnread(this.#state);
    this.#reconcileAll();
    this.#state.announce();
  }

  /** A claim that outlives its pod can be allocated again, so it stays watched for as long as we hold it. */
  #follow(uid: string): void {
    const info = this.#state.cache.get(uid)?.info;
    if (!info) {
      this.#unfollows.get(uid)?.();
      this.#unfollows.delete(uid);
    } else if (!info.ownerPodUid && !this.#unfollows.has(uid)) {
      this.#unfollows.set(uid, this.ports.cluster.follow(info));
    }
  }

  #forgetExpired(): void {
    const { cache, lock, pods } = this.#state;
    const { clock, cluster } = this.ports;
    const hasExpired = ({ podUids, expiresAt }: Tombstone): boolean =>
      Number.isFinite(expiresAt) ? clock.now() >= expiresAt : cluster.synced && ![...podUids].some(pods.isUnfinished);
    const busy = new Set(lock.keys());
    for (const entry of cache.all().filter(({ claim }) => !busy.has(claim.uid))) {
      if (entry.state === "Free" && entry.refusedTo?.some(({ uid }) => pods.isUnfinished(uid)) === false) {
        cache.set({ ...entry, problem: undefined, refusedTo: undefined });
      } else if (entry.tombstone && hasExpired(entry.tombstone)) {
        cache.set({ ...entry, tombstone: undefined });
        this.#reconcile(entry.claim);
      }
    }
  }
}

/** Whether the claim's next step may be waiting for a pod to stop. */
function dependsOnSandboxes({ state, info }: HeldEntry): boolean {
  return state !== "Prepared" || info.pods.length > 1;
}
