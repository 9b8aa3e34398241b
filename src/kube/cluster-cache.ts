import {
  type ClaimView,
  type Cluster,
  type ClusterListener,
  claimNamesOf,
  isSettled,
  type ObjectName,
  type PodView,
} from "../model/cluster.ts";
import { invalid, messageOf } from "../support/errors.ts";
import { Listeners } from "../support/listeners.ts";
import type { Logger } from "../support/logger.ts";
import { qualifiedName } from "../support/names.ts";
import { WorkQueue } from "../support/work-queue.ts";
import type { ApiClient } from "./api-client.ts";
import { hasStatus } from "./api-error.ts";
import { DRA_UNAVAILABLE, failure, type Health, HealthSource, starting } from "./health.ts";
import { ListWatch, ObjectWatch, type WatchState } from "./list-watch.ts";
import { claimsIn, DRA_API, objectPath, PODS, podsIn, selecting } from "./paths.ts";
import { retryDelay } from "./timing.ts";
import { toClaimView, toPodView } from "./views.ts";
import type { WireClaim, WireList, WireObject, WirePod } from "./wire.ts";

const NOT_LISTED = starting("the first list of this node's pods");
const WATCHING: Health = { ok: true, reason: "AsExpected", message: "watching this node's pods and their claims" };

/** This node's pods and the claims that they name. Its cost does not depend on the rest of the cluster. */
export class ClusterCache extends HealthSource implements Cluster {
  private readonly client: ApiClient;
  private readonly nodeName: string;
  private readonly onThisNode: string;
  private readonly podWatch: ListWatch<WirePod, PodView>;
  private readonly claims: ClaimWatches;
  private readonly listeners: Listeners<ClusterListener>;
  private readonly podsByUid = new Map<string, PodView>();
  private readonly podsByClaim = new Map<string, { uids: Set<string>; release: () => void }>();
  private announcedList = false;

  constructor({ client, nodeName, logger }: { client: ApiClient; nodeName: string; logger: Logger }) {
    super("watches", logger, NOT_LISTED);
    this.client = client;
    this.nodeName = nodeName;
    this.onThisNode = selecting({ "spec.nodeName": nodeName });
    this.listeners = new Listeners(logger);
    this.claims = new ClaimWatches({
      client,
      logger,
      isSettled: (name, view) => this.podsByClaim.has(qualifiedName(name)) && isSettled(view, this.podsNaming(name)),
      onChange: (name) => this.listeners.each((listener) => listener.claimChanged?.(name)),
      onState: () => this.report(this.assess()),
    });
    this.podWatch = new ListWatch({
      client,
      logger,
      path: PODS,
      fieldSelector: this.onThisNode,
      convert: toPodView,
      onChange: (pod, previous) => this.podChanged(pod, previous),
    });
    this.podWatch.subscribe(() => {
      if (this.synced && !this.announcedList) {
        this.announcedList = true;
        this.listeners.each((listener) => listener.podsListed?.());
      }
      this.report(this.assess());
    });
  }

  start(): void {
    this.podWatch.start();
    this.claims.start();
  }

  stop(): void {
    this.podWatch.stop();
    this.claims.stop();
  }

  watchStates(): { pods: WatchState; claims: WatchState } {
    return { pods: this.podWatch.state(), claims: this.claims.state() };
  }

  get synced(): boolean {
    return this.podWatch.synced;
  }

  pod(uid: string): PodView | undefined {
    return this.podsByUid.get(uid);
  }

  pods(): readonly PodView[] {
    return [...this.podsByUid.values()];
  }

  podsNaming(claim: ObjectName): readonly PodView[] {
    return [...(this.podsByClaim.get(qualifiedName(claim))?.uids ?? [])].flatMap((uid) => this.pod(uid) ?? []);
  }

  claim(name: ObjectName): ClaimView | null | undefined {
    return this.claims.get(name);
  }

  follow(name: ObjectName): () => void {
    return this.claims.hold(name);
  }

  subscribe(listener: ClusterListener): () => void {
    return this.listeners.add(listener);
  }

  async readClaim({ namespace, name }: ObjectName, signal: AbortSignal): Promise<ClaimView | undefined> {
    const claim = await this.client.find<WireClaim>(objectPath(claimsIn(namespace), name), { signal });
    return claim === undefined ? undefined : converted("claim", claim, toClaimView);
  }

  async readPod({ namespace, name }: ObjectName, signal: AbortSignal): Promise<PodView | "elsewhere" | undefined> {
    const pod = await this.client.find<WirePod>(objectPath(podsIn(namespace), name), { signal });
    if (pod === undefined) return undefined;
    const view = converted("pod", pod, toPodView);
    return pod.spec?.nodeName === this.nodeName ? view : "elsewhere";
  }

  async listPods(signal: AbortSignal): Promise<readonly PodView[]> {
    const list = await this.client.get<WireList<WirePod>>(PODS, { signal, query: { fieldSelector: this.onThisNode } });
    return list.items.flatMap((pod) => {
      try {
        return [converted("pod", pod, toPodView)];
      } catch (error) {
        // Leaving out a pod that has claims would make them look unused.
        if (pod.spec?.resourceClaims?.length || pod.status?.extendedResourceClaimStatus) throw error;
        return [];
      }
    });
  }

  private podChanged(pod: PodView | undefined, previous: PodView | undefined): void {
    const uid = (pod ?? previous)?.uid ?? "";
    if (pod) this.podsByUid.set(uid, pod);
    else this.podsByUid.delete(uid);

    const [before, named] = [claimsNamedBy(previous), claimsNamedBy(pod)];
    for (const [key, name] of named) {
      const users = this.podsByClaim.get(key) ?? { uids: new Set<string>(), release: this.claims.hold(name) };
      this.podsByClaim.set(key, users);
      users.uids.add(uid);
    }
    const unused: (() => void)[] = [];
    for (const key of before.keys()) {
      const users = this.podsByClaim.get(key);
      if (!users || named.has(key)) continue;
      users.uids.delete(uid);
      if (users.uids.size > 0) continue;
      this.podsByClaim.delete(key);
      unused.push(users.release);
    }
    // Listeners go first, so one that follows the claim of a deleted pod takes over its watch.
    this.listeners.each((listener) => listener.podChanged?.(pod, previous));
    for (const release of unused) release();
    for (const name of new Map([...before, ...named]).values()) this.claims.reconsider(name);
  }

  private assess(): Health {
    if (this.podWatch.error) return failure("watch this node's pods", this.podWatch.error);
    if (!this.synced) return NOT_LISTED;
    if (!this.claims.served) return DRA_UNAVAILABLE;
    return this.claims.error ? failure("watch a claim", this.claims.error) : WATCHING;
  }
}

function claimsNamedBy(pod: PodView | undefined): Map<string, ObjectName> {
  return new Map((pod ? claimNamesOf(pod) : []).map((name) => [qualifiedName(name), name]));
}

function converted<Raw extends WireObject, View>(kind: string, raw: Raw, convert: (raw: Raw) => View): View {
  try {
    return convert(raw);
  } catch (cause) {
    const name = `${raw?.metadata?.namespace}/${raw?.metadata?.name}`;
    throw invalid(`cannot read ${kind} ${name}: ${messageOf(cause)}`, { cause });
  }
}

interface ClaimWatchesOptions {
  readonly client: ApiClient;
  readonly logger: Logger;
  /** Whether the view that was last read will do, until `reconsider`. */
  isSettled(name: ObjectName, view: ClaimView | null): boolean;
  onChange(name: ObjectName): void;
  /** `served` or `error` has changed. */
  onState(): void;
}

type ClaimWatch = ObjectWatch<WireClaim, ClaimView>;

interface Entry {
  readonly name: ObjectName;
  readonly watch: ClaimWatch;
  users: number;
}

/** Claims cannot be selected by node, so each that somebody wants is read by name, and watched until it has settled. */
class ClaimWatches {
  /** False once the server has said that it lacks resource.k8s.io/v1. No claim is watched meanwhile. */
  served = true;
  private readonly watches = new Map<string, Entry>();
  private readonly failing = new Set<ClaimWatch>();
  private readonly discovery: WorkQueue;
  private running = false;

  constructor(private readonly options: ClaimWatchesOptions) {
    this.discovery = new WorkQueue({
      backoff: retryDelay(options.client.timing),
      process: (_, signal) => this.discover(signal),
    });
    options.client.onReconnect(() => this.served || this.discovery.add());
  }

  /** The failure of the watch that has been failing longest. */
  get error(): unknown {
    return this.failing.values().next().value?.error;
  }

  get(name: ObjectName): ClaimView | null | undefined {
    return this.watches.get(qualifiedName(name))?.watch.value;
  }

  /** Keeps a view of the claim until the result has been called for every `hold` of it. */
  hold({ namespace, name }: ObjectName): () => void {
    const key = qualifiedName({ namespace, name });
    const entry = this.watches.get(key) ?? this.create({ namespace, name });
    this.watches.set(key, entry);
    entry.users++;
    this.startOrStop(entry);
    let released = false;
    return () => {
      if (released) return;
      released = true;
      if (--entry.users === 0) this.watches.delete(key);
      this.startOrStop(entry);
    };
  }

  /** The pods that name the claim have changed. */
  reconsider(name: ObjectName): void {
    const entry = this.watches.get(qualifiedName(name));
    if (entry) this.startOrStop(entry);
  }

  /** The worst of all the watches. */
  state(): WatchState {
    const open = this.served ? [...this.watches.values()].filter((entry) => this.needsWatch(entry)) : [];
    const states = open.map(({ watch }) => watch.state());
    return {
      synced: states.every((state) => state.synced),
      ageMs: states.reduce((oldest, state) => Math.max(oldest, state.ageMs), 0),
      error: states.find((state) => state.error)?.error,
    };
  }

  start(): void {
    this.running = true;
    this.discovery.start().add();
    this.startOrStopWatches();
  }

  stop(): void {
    this.running = false;
    void this.discovery.stop();
    this.startOrStopWatches();
  }

  private create(name: ObjectName): Entry {
    const { client, logger, onChange, onState } = this.options;
    const watch: ClaimWatch = new ObjectWatch({
      client,
      logger,
      collection: claimsIn(name.namespace),
      name: name.name,
      convert: toClaimView,
      onChange: () => {
        this.reconsider(name);
        onChange(name);
      },
      onError: () => {
        if (watch.error) this.failing.add(watch);
        else this.failing.delete(watch);
        if (hasStatus(watch.error, 404)) this.discovery.add();
        onState();
      },
    });
    return { name, watch, users: 0 };
  }

  private async discover(signal: AbortSignal): Promise<void> {
    const { client, onState } = this.options;
    try {
      await client.get(DRA_API, { signal, background: true });
      this.served = true;
    } catch (error) {
      if (!hasStatus(error, 404)) throw error;
      this.served = false;
      this.discovery.addAfter(client.timing.recheckMs);
    }
    this.startOrStopWatches();
    onState();
  }

  private startOrStopWatches(): void {
    for (const entry of this.watches.values()) this.startOrStop(entry);
  }

  private startOrStop(entry: Entry): void {
    const isNeeded = this.needsWatch(entry);
    if (isNeeded && this.running && this.served) entry.watch.start();
    else entry.watch.stop();
    if (!isNeeded && this.failing.delete(entry.watch)) this.options.onState();
  }

  /** The pods that name a claim count as one user, so any more follow it for reasons of their own. */
  private needsWatch({ name, watch: { value }, users }: Entry): boolean {
    return users > 1 || (users === 1 && (value === undefined || !this.options.isSettled(name, value)));
  }
}
