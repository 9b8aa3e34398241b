/**
 * Carries out the resources' plans. It compares each wanted value with the kernel's, writes it, reads it back, has
 * systemd told, notes drift, and gives back what is no longer wanted. One value's failure delays no other.
 */
import { ancestorsOf, cgroupPath } from "../linux/cgroup-path.ts";
import type { ClaimedPod, ContainerLimits, Plan, Setting, Wanted } from "../model/enforcer.ts";
import type { Resource } from "../model/resource.ts";
import type { Container } from "../model/sandbox.ts";
import type { Pod } from "../pods/pod.ts";
import { hasCode, invalid, messageOf, NodeallocError } from "../support/errors.ts";
import { KeyedLock } from "../support/keyed-lock.ts";
import { SetIndex } from "../support/set-index.ts";
import { WorkQueue } from "../support/work-queue.ts";
import type { Context } from "./context.ts";
import { giveBack } from "./give-back.ts";
import { Observer } from "./observer.ts";
import { nodeViewOf, plannedViewOf, unrecordedPods, viewOf } from "./pod-claims.ts";
import { Repairs } from "./repairs.ts";

/** A value that is wrong, and could not be put right. */
export interface Fault {
  readonly resource: Resource;
  readonly claimUids: readonly string[];
  readonly reason: Wanted["reason"];
  readonly message: string;
  /** Whether a holder's next container has to wait for it. */
  readonly blocking: boolean;
}

/** A wanted value, and what is known of it. */
interface Entry {
  readonly resource: Resource;
  /** Absent for a cgroup that pods share. */
  readonly pod: Pod | undefined;
  wanted: Wanted;
  /** What was last read, and what the runtime was last asked to set. */
  found?: string;
  handedOver?: string;
  /** What systemd may still have, and write, until it has been told. `undefined` among them stands for any value. */
  older?: readonly (string | undefined)[];
  fault?: Fault;
  /** It is to be read in the next pass, even if the same value is wanted. */
  stale: boolean;
  unwatch?: () => void;
}

type Planned = readonly [Resource, Wanted];

/** The runtime may be waiting for the answer to the event that asked for a pass, and more events may follow. */
const GATHER_MS = 20;

const keyOf = ({ name }: Setting, path: string): string => `${name} ${path}`;

export class Engine {
  readonly repairs: Repairs;
  readonly #entries = new Map<string, Entry>();
  readonly #byPod = new SetIndex<Entry, Pod | undefined>();
  readonly #faulty = new Set<Entry>();
  /** By pod UID, so that a pod's values are planned and written in one step. */
  readonly #lock = new KeyedLock();
  readonly #queue: WorkQueue;
  readonly #observer: Observer;
  /** Always the latest, so that no write follows an older plan than an earlier write did. */
  readonly #plans = new Map<Resource, Plan>();
  /** The pods that lacked a record when those were made. */
  #unrecorded: ReadonlySet<Pod> = new Set();
  #requested = 0;
  #completed = 0;
  #failedPasses = 0;
  /** Something may have been left on a cgroup that no file lists. */
  #search = true;

  constructor(
    private readonly context: Context,
    /** The claim has a new fault or repair, or one fault fewer. */
    private readonly claimChanged: (claimUid: string) => void,
  ) {
    this.repairs = new Repairs(context, claimChanged);
    this.#observer = new Observer(context, () => this.request(), claimChanged);
    const onError = (err: unknown): void => context.log.warn({ err }, "cannot reconcile the node; will retry");
    this.#queue = new WorkQueue({
      clock: context.clock,
      gatherMs: GATHER_MS,
      process: () => this.#pass(),
      onError,
    }).start();
  }

  async stop(): Promise<void> {
    await this.#queue.stop();
    this.#observer.stop();
    for (const entry of this.#entries.values()) entry.unwatch?.();
  }

  /** Asks for a pass, which reads only the values that are wanted anew, and those of these pods. */
  request(pods: readonly (Pod | undefined)[] = []): void {
    for (const pod of pods) for (const entry of this.#byPod.get(pod)) entry.stale = true;
    this.#requested++;
    this.#queue.add();
  }

  /** Asks for a pass that reads every value. */
  requestAll(): void {
    this.#search = true;
    this.request(this.#byPod.keys());
  }

  /** Resolves after the passes that have been asked for. */
  async caughtUp(): Promise<void> {
    if (this.#completed < this.#requested) await this.#queue.run();
  }

  /** Reads the pod's values of one resource again, and returns its plan. Throws if that fails for the pod. */
  async settle(pod: Pod, resource: Resource): Promise<Plan> {
    await this.caughtUp();
    const failures = await this.#convergePod(pod, resource);
    this.context.host.tellSystemd();
    const plan = this.#plans.get(resource);
    if (plan && !failures.has(resource)) return plan;
    throw failures.get(resource) ?? new NodeallocError("unavailable", "the kernel was not asked");
  }

  /** Sets what the container needs of its pod, and returns what the runtime is to set on the container itself. */
  async adjust(pod: Pod, container: Container): Promise<ContainerLimits | undefined> {
    // Such a pod has been confined, or is about to be. Moving its memory may take longer than the runtime waits.
    if (pod.claims.size === 0 && pod.containers.length > 0) return undefined;
    if (pod.containers.some(({ id }) => id === container.id)) this.repairs.resized(pod);
    this.#replan();
    return this.#lock.run([pod.sandbox.pod.uid], async () => {
      const containers = [...pod.containers.filter(({ name }) => name !== container.name), container];
      const [planned, failures] = this.#planPod(pod, { containers, starting: container });
      for (const [resource, wanted] of planned.filter(([, each]) => each.container !== container)) {
        const entry = this.#track(pod, resource, wanted);
        await this.#converge(entry);
        if (entry.fault?.blocking) failures.set(resource, new NodeallocError("unavailable", entry.fault.message));
      }
      for (const error of failures.values()) throw error;
      const events = [...this.#plans].flatMap(([resource, plan]) => {
        const view = { ...viewOf(this.context, pod, resource), containers, starting: container };
        return (view.claims.length > 0 && plan.eventsAtStart?.(view)) || [];
      });
      for (const event of events) this.context.reporter.announce(event);
      const limits = planned.flatMap(([, wanted]) => (wanted.container === container ? this.#handOver(wanted) : []));
      return limits.length > 0 ? limits.reduce(mergeLimits) : undefined;
    });
  }

  faultsOf(claimUid: string): Fault[] {
    return [...this.#faulty].flatMap(({ fault }) => (fault?.claimUids.includes(claimUid) ? fault : []));
  }

  /** While NRI is away it does nothing, since it does not know which pods there are. */
  async #pass(): Promise<void> {
    const { pods, host, timing } = this.context;
    const requested = this.#requested;
    const failures: unknown[] = [];
    if (pods.synchronized) {
      this.#observer.beforePass();
      this.#replan();
      const unrecorded = this.#unrecorded;
      for (const pod of this.#byPod.keys()) if (pod?.state === "gone") this.#keepOnly(pod, []);
      // Parents first, since they bound what a pod can have.
      const unplanned = await this.#convergeShared();
      failures.push(...unplanned.values());
      for (const pod of pods.all()) failures.push(...(await this.#convergePod(pod)).values());
      await this.#giveBack(unrecorded, unplanned).catch((error: unknown) => failures.push(error));
      host.tellSystemd();
      this.#observer.afterPass();
    }
    this.#completed = requested;
    // Not the queue's own back-off, which would hold up every other change too.
    this.#failedPasses = pods.synchronized && failures.length + this.#faulty.size > 0 ? this.#failedPasses + 1 : 0;
    if (this.#failedPasses > 0)
      this.#queue.addAfter(Math.min(timing.settleMs * 2 ** this.#failedPasses, timing.periodMs));
    if (failures.length > 0) throw failures[0];
  }

  #handOver({ setting, path, value }: Wanted): ContainerLimits {
    const entry = this.#entries.get(keyOf(setting, path));
    if (entry) entry.handedOver = value;
    return setting.forRuntime?.(value) ?? {};
  }

  #replan(): void {
    this.#unrecorded = unrecordedPods(this.context);
    for (const resource of this.context.resources) {
      const plan = resource.enforcer.plan?.(nodeViewOf(this.context, resource, this.#unrecorded));
      if (plan) this.#plans.set(resource, plan);
    }
  }

  /** Returns the values that the resources want, and the errors of those that could not say. */
  #planPod(pod: Pod, fields: Partial<ClaimedPod> = {}): [Planned[], Map<Resource, unknown>] {
    const planned = new Map<string, Planned>();
    const failures = new Map<Resource, unknown>();
    for (const [resource, plan] of this.#plans) {
      try {
        const view = plannedViewOf(this.context, pod, resource, this.#unrecorded);
        for (const wanted of plan.valuesFor(Object.assign(view, fields))) {
          const key = keyOf(wanted.setting, wanted.path);
          const [rival, theirs] = planned.get(key) ?? [];
          if (!rival || theirs?.optional) planned.set(key, [resource, wanted]);
          else if (!wanted.optional) throw invalid(`the resources ${rival.name} and ${resource.name} both set ${key}`);
        }
      } catch (error) {
        failures.set(resource, error);
      }
    }
    return [[...planned.values()], failures];
  }

  /** Reads all the values of `reread`, and of other resources only those that are due. */
  #convergePod(pod: Pod, reread?: Resource): Promise<Map<Resource, unknown>> {
    return this.#lock.run([pod.sandbox.pod.uid], async () => {
      if (pod.state === "gone") return new Map();
      const [planned, failures] = this.#planPod(pod);
      const entries = await this.#convergeAll(pod, planned, reread);
      // What a failed plan wanted before is kept.
      if (failures.size === 0) this.#keepOnly(pod, entries);
      return failures;
    });
  }

  /** Returns the errors of the resources that could not say what they want. Those keep what they have. */
  async #convergeShared(): Promise<Map<Resource, unknown>> {
    const failures = new Map<Resource, unknown>();
    const planned = [...this.#plans].flatMap(([resource, plan]) => {
      try {
        return (plan.shared?.() ?? []).map((wanted): Planned => [resource, wanted]);
      } catch (error) {
        failures.set(resource, error);
        return [];
      }
    });
    const kept = [...this.#byPod.get(undefined)].filter(({ resource }) => failures.has(resource));
    this.#keepOnly(undefined, [...kept, ...(await this.#convergeAll(undefined, planned))]);
    return failures;
  }

  async #convergeAll(pod: Pod | undefined, planned: readonly Planned[], reread?: Resource): Promise<Entry[]> {
    const entries: Entry[] = [];
    // What is in force in a container can change with its pod's values.
    let hasWritten = false;
    for (const [resource, wanted] of planned) {
      const entry = this.#track(pod, resource, wanted);
      entries.push(entry);
      const isDue = hasWritten || resource === reread || entry.stale || entry.fault !== undefined;
      if (isDue) hasWritten = (await this.#converge(entry)) || hasWritten;
    }
    return entries;
  }

  #track(pod: Pod | undefined, resource: Resource, wanted: Wanted): Entry {
    const key = keyOf(wanted.setting, wanted.path);
    const known = this.#entries.get(key);
    if (known && known.pod === pod && known.resource === resource) {
      known.stale ||= known.wanted.value !== wanted.value;
      return Object.assign(known, { wanted });
    }
    if (known) this.#forget(known);
    const entry: Entry = { resource, pod, wanted, stale: true };
    this.#entries.set(key, entry);
    this.#byPod.add(pod, entry);
    return entry;
  }

  #keepOnly(pod: Pod | undefined, wanted: readonly Entry[]): void {
    for (const entry of this.#byPod.get(pod)) if (!wanted.includes(entry)) this.#forget(entry);
  }

  #forget(entry: Entry): void {
    entry.unwatch?.();
    this.#setFault(entry, undefined);
    this.#entries.delete(keyOf(entry.wanted.setting, entry.wanted.path));
    this.#byPod.delete(entry.pod, entry);
    this.#search = true;
  }

  /** Makes one value hold, or notes why it does not. Returns whether it changed what is in force. */
  #converge(entry: Entry): Promise<boolean> {
    const { host, log } = this.context;
    return host.locked(entry.wanted.path, async () => {
      const { wanted, found: last, fault } = entry;
      const { setting, path } = wanted;
      if (this.#entries.get(keyOf(setting, path)) !== entry) return false;
      entry.stale = false;
      try {
        this.#watch(entry);
        const replaced = await this.#enforce(entry);
        await this.#note(entry, last, replaced);
        this.#setFault(entry, undefined);
        return replaced !== undefined;
      } catch (err) {
        if (!fault) log.warn({ path, setting: setting.name, err }, "cannot set a cgroup's value");
        this.#setFault(entry, faultOf(entry, err));
        return false;
      }
    });
  }

  /** Tells of a repair, and has systemd hear of what it may not know. `last` is what the previous read found. */
  async #note(entry: Entry, last: string | undefined, replaced: string | undefined): Promise<void> {
    const { host } = this.context;
    const { pod, wanted, handedOver, fault } = entry;
    if (!host.isTelling(wanted.path, wanted.setting)) entry.older = [];
    if (replaced !== undefined) {
      const confirmed = last !== undefined && mayBeSystemds(entry, replaced) ? replaced : last;
      this.repairs.note({ pod, wanted, replaced, handedOver, confirmed: fault ? undefined : confirmed });
    }
    if (replaced === undefined && !fault && entry.found === last) return;
    entry.older = [...(entry.older ?? []), last, replaced ?? last];
    await host.noteValue(wanted.path, wanted.setting, () => this.#afterSystemd(entry));
  }

  /** Systemd may have written its older value before it was told, and then seemed to agree. That is no drift. */
  async #afterSystemd(entry: Entry): Promise<void> {
    const found = entry.wanted.setting.read(entry.wanted.path);
    if (found === undefined || found === entry.found) return;
    if (mayBeSystemds(entry, found)) entry.found = found;
    entry.stale = true;
    this.request();
  }

  /** Reads, writes if need be, and reads back. Returns the value that it replaced, if any. */
  async #enforce(entry: Entry): Promise<string | undefined> {
    const { setting, path, value, accepts = (found) => found === value, remembered } = entry.wanted;
    const found = setting.read(path);
    entry.found = found;
    if (found === undefined) return undefined;
    if (remembered) await this.#remember(entry, found);
    else if (setting.places && !entry.wanted.container)
      await this.context.host.earlierValues(entry.resource.name, setting).create();
    if (accepts(found)) return undefined;
    // The cgroup may go during the write, so what counts is what is there afterwards.
    const error = await setting.write(path, value).catch((thrown: unknown) => thrown);
    entry.found = setting.read(path);
    if (entry.found === undefined) return undefined;
    if (accepts(entry.found)) return found;
    throw error ?? new NodeallocError("unavailable", `${setting.name} is ${entry.found}, not ${value}`);
  }

  async #remember({ resource, wanted }: Entry, found: string): Promise<void> {
    const { setting, path, value, original } = wanted;
    const earlier = this.context.host.earlierValues(resource.name, setting);
    const theirs = setting.neutral ? undefined : [found, original].find((each) => each !== undefined && each !== value);
    await earlier.set(path, theirs ?? (await earlier.all()).get(path) ?? value);
  }

  /** Only what holders have and share is watched, so the watches do not grow with the pods that claim nothing. */
  #watch(entry: Entry): void {
    const { host, timing } = this.context;
    const { setting, path } = entry.wanted;
    if (entry.unwatch || !setting.files || entry.pod?.claims.size === 0) return;
    entry.unwatch = host.watch(setting.files(path), () => {
      // A write of ours that failed must not cause the next.
      if (entry.fault) return;
      if (setting.urgent) return void this.#converge(entry);
      entry.stale = true;
      // The runtime may be in the middle of an update.
      this.#queue.addAfter(timing.settleMs);
    });
  }

  #setFault(entry: Entry, fault: Fault | undefined): void {
    // A claim is enforced without an optional value, but its message may speak of that.
    const concerned = (each: Fault | undefined): readonly string[] =>
      each && entry.wanted.optional ? [...(entry.pod?.claims.keys() ?? [])] : (each?.claimUids ?? []);
    const [before, after] = [concerned(entry.fault), concerned(fault)];
    entry.fault = fault;
    if (fault) this.#faulty.add(entry);
    else this.#faulty.delete(entry);
    if (before.join() !== after.join()) for (const uid of [...before, ...after]) this.claimChanged(uid);
  }

  /** A pod keeps all that it has if it may lack a record, or did when the pass began. */
  async #giveBack(unrecordedAtStart: ReadonlySet<Pod>, unplanned: ReadonlyMap<Resource, unknown>): Promise<void> {
    const { host } = this.context;
    const resources = this.context.resources.filter((resource) => !unplanned.has(resource));
    const unrecorded = [...unrecordedAtStart, ...unrecordedPods(this.context)];
    const spared = new Set(unrecorded.map(({ sandbox }) => cgroupPath(sandbox.cgroupParent)));
    const search = this.#search;
    this.#search = spared.size + unplanned.size > 0;
    await giveBack(resources, host, {
      search,
      isWanted: (resource, { name }) =>
        [...this.#entries.values()].some((each) => each.resource === resource && each.wanted.setting.name === name),
      isKept: (resource, setting, path) =>
        this.#entries.get(keyOf(setting, path))?.resource === resource ||
        (spared.size > 0 && [path, ...ancestorsOf(path)].some((each) => spared.has(each))),
      released: (setting, path) => {
        // Another resource's value takes its place.
        const next = this.#entries.get(keyOf(setting, path));
        if (!next) return false;
        this.#forget(next);
        this.request();
        return true;
      },
    }).catch((error: unknown) => {
      this.#search = true;
      throw error;
    });
  }
}

function mayBeSystemds({ older = [] }: Entry, value: string): boolean {
  return older.includes(value) || older.includes(undefined);
}

function faultOf({ resource, wanted, found = "" }: Entry, error: unknown): Fault {
  const { container, reason, optional } = wanted;
  return {
    resource,
    reason,
    claimUids: optional ? [] : wanted.harms(found),
    message: wanted.explain?.(found) ?? `${container ? `container ${container.name}: ` : ""}${messageOf(error)}`,
    // Keeping a container from starting mends no other container, and only a container can free what its pod holds.
    blocking: !optional && !container && !hasCode(error, "shortage"),
  };
}

function mergeLimits(a: ContainerLimits, b: ContainerLimits): ContainerLimits {
  const hugePageLimits = (a.hugePageLimits || b.hugePageLimits) && { ...a.hugePageLimits, ...b.hugePageLimits };
  const unified = (a.unified || b.unified) && { ...a.unified, ...b.unified };
  return { ...a, ...b, ...(hugePageLimits && { hugePageLimits }), ...(unified && { unified }) };
}
