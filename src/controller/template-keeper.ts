// Keeps a template for each size that a labelled pod names. Every write can be repeated, and each deletion names a
// UID, so replicas need no leader.
import type { ApiClient } from "../kube/api-client.ts";
import { ApiError, hasStatus } from "../kube/api-error.ts";
import { objectPath, podsIn, templatesIn } from "../kube/paths.ts";
import { retryDelay } from "../kube/timing.ts";
import type { WireObject, WirePod } from "../kube/wire.ts";
import type { ObjectRef } from "../model/cluster.ts";
import type { RecordEvent } from "../model/event.ts";
import type { Reason } from "../model/reasons.ts";
import { attempt, messageOf, NodeallocError } from "../support/errors.ts";
import type { Logger } from "../support/logger.ts";
import { DRIVER, qualifiedName } from "../support/names.ts";
import { WorkQueue } from "../support/work-queue.ts";
import { CLAIM, CONTROLLER } from "../workloads/labelled.ts";
import type { Node } from "../workloads/node-fit.ts";
import { TEMPLATE_PREFIX } from "./template-name.ts";
import { isSameSpec, LEFT_OUT, type TemplateSpec, templateSpec } from "./template-spec.ts";

export const MANAGED_BY = "app.kubernetes.io/managed-by";
/** The chart's policy that keeps others from making our templates. It owns them, so that they go with it. */
export const OWNER = "nodealloc-guarantee-templates";

const WOKEN_FOR = `${DRIVER}/template-uid`;
/** Most pods have their claim by then, from kube-controller-manager's first retries. */
const WAKE_AFTER_MS = 250;
/** Replicas of two versions may disagree about a template, and must not replace it in a tight loop. */
const REPLACE_EVERY_MS = 5000;

export interface LabelledPod extends ObjectRef {
  readonly template: string;
  readonly createdAt: number;
  readonly hasClaim: boolean;
  readonly isScheduled: boolean;
  readonly wokenFor: string | undefined;
}

export interface StoredTemplate extends ObjectRef {
  readonly createdAt: number;
  readonly isOurs: boolean;
  readonly isTerminating: boolean;
  readonly ownerUid: string | undefined;
  readonly spec: unknown;
}

export type WireTemplate = WireObject & { readonly spec?: unknown };

/** Nothing for a pod that needs no template of ours. */
export function toLabelledPod({ metadata, spec, status }: WirePod): LabelledPod | undefined {
  const template = spec?.resourceClaims?.find(({ name }) => name === CLAIM)?.resourceClaimTemplateName;
  if (!template?.startsWith(TEMPLATE_PREFIX) || metadata.deletionTimestamp) return undefined;
  const { namespace = "", name, uid, creationTimestamp = "" } = metadata;
  return {
    namespace,
    name,
    uid,
    template,
    createdAt: Date.parse(creationTimestamp),
    hasClaim: status?.resourceClaimStatuses?.some((claim) => claim.name === CLAIM) ?? false,
    isScheduled: Boolean(spec?.nodeName),
    wokenFor: metadata.annotations?.[WOKEN_FOR],
  };
}

/** Nothing for a template whose name is not one of ours. */
export function toStoredTemplate({ metadata, spec }: WireTemplate): StoredTemplate | undefined {
  const { namespace = "", name, uid, creationTimestamp = "" } = metadata;
  if (!name.startsWith(TEMPLATE_PREFIX)) return undefined;
  return {
    namespace,
    name,
    uid,
    createdAt: Date.parse(creationTimestamp),
    isOurs: metadata.labels?.[MANAGED_BY] === CONTROLLER,
    isTerminating: Boolean(metadata.deletionTimestamp),
    ownerUid: metadata.ownerReferences?.find((owner) => owner.name === OWNER)?.uid,
    spec,
  };
}

export interface TemplateKeeperOptions {
  readonly client: Pick<ApiClient, "send" | "find" | "timing">;
  readonly log: Logger;
  readonly recordEvent: RecordEvent;
  readonly fleet: () => readonly Node[];
  readonly ownerUid: () => string | undefined;
  readonly keepUnusedMs: number;
  readonly wakePods: boolean;
}

/** One name in one namespace. */
interface Entry {
  readonly namespace: string;
  readonly name: string;
  readonly pods: Map<string, LabelledPod>;
  /** The UIDs of new pods that have not yet been told what their claim lacks. */
  readonly untold: Set<string>;
  stored?: StoredTemplate;
  /** Counts the news of `stored`, so that a slow answer does not overwrite what the watch has said since. */
  changes: number;
  unusedSince?: number;
  replacedAt?: number;
}

export class TemplateKeeper {
  readonly #entries = new Map<string, Entry>();
  readonly #queue: WorkQueue<string>;
  readonly #wakes: WorkQueue<string>;

  constructor(private readonly options: TemplateKeeperOptions) {
    const shared = { backoff: retryDelay(options.client.timing), concurrency: 8 };
    this.#queue = new WorkQueue({
      ...shared,
      process: (key, signal) => this.#sync(key, signal),
      onError: (error, key) => this.#reportFailure(key, error),
    });
    this.#wakes = new WorkQueue({
      ...shared,
      process: (key, signal) => this.#wake(key, signal),
      onError: (err, template) => options.log.warn({ err, template }, "cannot annotate a waiting pod"),
    });
  }

  /** Only once every watch has listed, since a template would seem unused before that. */
  start(): void {
    this.#queue.start();
    this.#wakes.start();
  }

  async stop(): Promise<void> {
    await Promise.all([this.#queue.stop(), this.#wakes.stop()]);
  }

  podChanged(pod: LabelledPod | undefined, previous: LabelledPod | undefined): void {
    const either = pod ?? previous;
    if (!either) return;
    const entry = this.#touch(either.namespace, either.template);
    if (pod) {
      entry.pods.set(pod.uid, pod);
      entry.unusedSince = undefined;
      if (!previous && !pod.isScheduled) entry.untold.add(pod.uid);
    } else {
      entry.pods.delete(either.uid);
      entry.untold.delete(either.uid);
    }
  }

  templateChanged(template: StoredTemplate | undefined, previous?: StoredTemplate): void {
    const either = template ?? previous;
    if (!either) return;
    const entry = this.#touch(either.namespace, either.name);
    entry.changes++;
    if (template || entry.stored?.uid === either.uid) entry.stored = template;
  }

  /** The fleet or the owner has changed. A pod that waited for either skips its back-off. */
  reviewAll(): void {
    for (const key of this.#entries.keys()) void this.#queue.run(key);
  }

  counts(): { templates: number; failing: number; pods: number; waiting: number } {
    const entries = [...this.#entries.values()];
    const pods = entries.flatMap((entry) => [...entry.pods.values()]);
    return {
      templates: entries.filter(({ stored }) => stored).length,
      failing: this.#queue.failures().size,
      pods: pods.length,
      waiting: pods.filter(({ hasClaim }) => !hasClaim).length,
    };
  }

  #touch(namespace: string, name: string): Entry {
    const key = qualifiedName({ namespace, name });
    const entry = this.#entries.get(key) ?? { namespace, name, pods: new Map(), untold: new Set(), changes: 0 };
    this.#entries.set(key, entry);
    this.#queue.add(key);
    return entry;
  }

  async #sync(key: string, signal: AbortSignal): Promise<void> {
    const entry = this.#entries.get(key);
    if (!entry) return;
    const fleet = this.options.fleet();
    const ownerUid = this.options.ownerUid();
    if (entry.stored && !entry.stored.isOurs) {
      const message = `Someone else made the template ${entry.name}. Recreate the pod if its claim came from that one.`;
      this.#tell(entry.pods.values(), "ForeignTemplate", message);
      await this.#remove(entry, "it is not ours", signal);
    }
    if (entry.pods.size === 0) return this.#syncUnused(key, entry, signal);
    if (!ownerUid) throw new NodeallocError("unavailable", `the ValidatingAdmissionPolicy ${OWNER} is missing`);
    if (fleet.length === 0) {
      // Kubelet removes a node's slices at each start, so what was known of the fleet is the better guess.
      if (entry.stored) return this.#wakeSoon(key);
      throw new NodeallocError("unavailable", "no agent has published devices yet; see `kubectl nodealloc doctor`");
    }

    const wanted = templateSpec(entry.name, fleet);
    if (entry.stored && !isCurrent(entry.stored, wanted, ownerUid)) {
      const wait = (entry.replacedAt ?? Number.NEGATIVE_INFINITY) + REPLACE_EVERY_MS - performance.now();
      if (wait > 0) return this.#queue.addAfter(wait, key);
      entry.replacedAt = performance.now();
      await this.#remove(entry, "it does not match its name and today's nodes", signal);
    }
    if (!entry.stored) return this.#create(entry, wanted, ownerUid, signal);

    const leftOut = wanted.metadata?.annotations[LEFT_OUT];
    const untold = [...entry.untold].flatMap((uid) => entry.pods.get(uid) ?? []);
    if (leftOut) this.#tell(untold, "LeftOutOfClaim", leftOut);
    entry.untold.clear();
    this.#wakeSoon(key);
  }

  /** A pod that comes while the deletion is under way queues the name again, and so gets a new template. */
  async #syncUnused(key: string, entry: Entry, signal: AbortSignal): Promise<void> {
    if (!entry.stored) return void this.#entries.delete(key);
    entry.unusedSince ??= performance.now();
    const left = entry.unusedSince + this.options.keepUnusedMs - performance.now();
    if (left <= 0) return this.#remove(entry, "no pod uses it", signal);
    // The next pod would get its claim before we see that pod, so an unused template must be right too.
    const fleet = this.options.fleet();
    const wanted = fleet.length > 0 ? attempt(() => templateSpec(entry.name, fleet)) : undefined;
    if (wanted && !isCurrent(entry.stored, wanted, this.options.ownerUid())) {
      return this.#remove(entry, "it does not match its name and today's nodes", signal);
    }
    this.#queue.addAfter(left, key);
  }

  /** Whatever is then stored, by us or by another, is judged in the next pass. */
  async #create(entry: Entry, spec: TemplateSpec, ownerUid: string, signal: AbortSignal): Promise<void> {
    const { client, log } = this.options;
    const { namespace, name, changes } = entry;
    const owner = { apiVersion: "admissionregistration.k8s.io/v1", kind: "ValidatingAdmissionPolicy", name: OWNER };
    const metadata = { name, labels: { [MANAGED_BY]: CONTROLLER }, ownerReferences: [{ ...owner, uid: ownerUid }] };
    let stored: WireTemplate | undefined;
    try {
      stored = await client.send<WireTemplate>("POST", templatesIn(namespace), { metadata, spec }, { signal });
      log.info({ template: qualifiedName(entry) }, "made a template");
    } catch (error) {
      // A full quota is reported before the name is found to be taken.
      if (hasStatus(error, 403, 409)) {
        stored = await client.find<WireTemplate>(objectPath(templatesIn(namespace), name), { signal });
      }
      if (!stored) throw error;
    }
    if (entry.changes === changes) this.templateChanged(toStoredTemplate(stored));
  }

  async #remove(entry: Entry, why: string, signal: AbortSignal): Promise<void> {
    const { stored, namespace, name } = entry;
    if (!stored) return;
    const path = objectPath(templatesIn(namespace), name);
    const answer = await this.options.client
      .send<Partial<WireTemplate>>("DELETE", path, { preconditions: { uid: stored.uid } }, { signal })
      .catch((error: unknown) => (hasStatus(error, 404, 409) ? undefined : Promise.reject(error)));
    const finalizers = answer?.metadata?.finalizers ?? [];
    if (finalizers.length > 0) {
      throw new NodeallocError("unavailable", `the one that is there must go first: remove ${finalizers.join(", ")}`);
    }
    if (answer) this.options.log.info({ template: qualifiedName(entry), why }, "removed a template");
    this.templateChanged(undefined, stored);
  }

  #wakeSoon(key: string): void {
    if (this.options.wakePods) this.#wakes.addAfter(WAKE_AFTER_MS, key);
  }

  /**
   * Before 1.36, kube-controller-manager does not watch templates. It retries a pod that came first after up to
   * 17 minutes, or when the pod changes.
   */
  async #wake(key: string, signal: AbortSignal): Promise<void> {
    const { pods, stored } = this.#entries.get(key) ?? {};
    if (!pods || !stored) return;
    const patch = { metadata: { annotations: { [WOKEN_FOR]: stored.uid } } };
    // The times are in whole seconds.
    const early = [...pods.values()].filter(
      (pod) => !pod.hasClaim && pod.wokenFor !== stored.uid && pod.createdAt <= stored.createdAt + 1000,
    );
    await Promise.all(
      early.map(({ namespace, name }) =>
        this.options.client
          .send("PATCH", `${objectPath(podsIn(namespace), name)}/status`, patch, { signal })
          .catch((error: unknown) => (hasStatus(error, 404) ? undefined : Promise.reject(error))),
      ),
    );
  }

  #reportFailure(key: string, error: unknown): void {
    const cause = error instanceof ApiError ? error.detail : messageOf(error);
    this.options.log.warn({ template: key, cause }, "cannot keep a template");
    const entry = this.#entries.get(key);
    const waiting = [...(entry?.pods.values() ?? [])].filter(({ hasClaim }) => !hasClaim);
    this.#tell(waiting, "TemplateFailed", `Cannot make the template ${entry?.name}: ${cause}`);
  }

  #tell(pods: Iterable<LabelledPod>, reason: Reason, message: string): void {
    for (const pod of pods) this.options.recordEvent({ type: "Warning", reason, message, pod });
  }
}

function isCurrent(stored: StoredTemplate, wanted: TemplateSpec | Error, ownerUid: string | undefined): boolean {
  return (
    !(wanted instanceof Error) &&
    !stored.isTerminating &&
    stored.ownerUid === ownerUid &&
    isSameSpec(stored.spec, wanted)
  );
}
