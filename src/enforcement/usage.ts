import { setImmediate } from "node:timers/promises";
import type { Device } from "../model/device.ts";
import type { Resource } from "../model/resource.ts";
import type { Figures, UsageSample } from "../model/usage.ts";
import type { Pod } from "../pods/pod.ts";
import { NodeallocError } from "../support/errors.ts";
import type { Context } from "./context.ts";
import { viewOf } from "./pod-claims.ts";

/** However often a pod's usage is asked for, the kernel is read no more often than this. */
const REUSE_MS = 500;

/** Claims and pods are by UID. One that is not on this node gives no sample. */
export interface Subjects {
  readonly claims?: readonly string[];
  readonly pods?: readonly string[];
  readonly devices?: readonly Device[];
}

type Measure = (resource: Resource) => Figures | undefined;

interface Reading {
  readonly at: number;
  readonly samples: readonly UsageSample[];
}

/** Reads what pods use, on demand. */
export class UsageReader {
  readonly #recent = new WeakMap<Pod, Reading>();
  readonly #recentInAll = new WeakMap<Pod | Device, Reading>();

  constructor(
    private readonly context: Context,
    private readonly oomKilledOf: (podUid: string) => readonly string[] = () => [],
  ) {}

  async read({ claims = [], pods: podUids = [], devices = [] }: Subjects): Promise<UsageSample[]> {
    const { pods } = this.context;
    if (!pods.synchronized) throw new NodeallocError("unavailable", "the agent is not connected to the runtime");
    const samples = await this.#ofClaims(claims);
    for (const pod of new Set(podUids.flatMap((uid) => pods.byUid(uid) ?? []))) {
      const measure = (each: Resource): Figures => ({ ...each.measureUse?.(pod), ...each.measureWaiting?.(pod) });
      samples.push(...this.#inAll(pod, { podUid: pod.sandbox.pod.uid }, measure));
      // Reading cgroups never waits, so kubelet and the runtime get their turn between pods.
      await setImmediate();
    }
    const ofDevices = devices.flatMap((device) =>
      this.#inAll(device, { device: device.name }, (each) =>
        each.name === device.resource ? each.measureDevice?.(device) : undefined,
      ),
    );
    return [...samples, ...ofDevices];
  }

  /** One sample for each of these claims and each pod that runs on it. */
  async #ofClaims(claimUids: readonly string[]): Promise<UsageSample[]> {
    const { pods, lock } = this.context;
    const users = [...new Set(claimUids.flatMap((uid) => pods.usersOf(uid)))];
    if (users.length === 0) return [];
    await lock.run(["usage/"], () => this.#measure(users.filter((pod) => !this.#isFresh(this.#recent.get(pod)))));
    const asked = new Set<string | undefined>(claimUids);
    return users.flatMap((pod) => this.#recent.get(pod)?.samples ?? []).filter(({ claimUid }) => asked.has(claimUid));
  }

  #isFresh(reading: Reading | undefined): reading is Reading {
    return reading !== undefined && this.context.clock.now() - reading.at < REUSE_MS;
  }

  #inAll(subject: Pod | Device, name: Partial<UsageSample>, measure: Measure): readonly UsageSample[] {
    const recent = this.#recentInAll.get(subject);
    if (this.#isFresh(recent)) return recent.samples;
    const samples = [{ ...name, at: Date.now(), figures: this.#figures(measure) }];
    this.#recentInAll.set(subject, { at: this.context.clock.now(), samples });
    return samples;
  }

  /** One resource's failure costs only its own figures. */
  #figures(measure: Measure): Figures {
    const { resources, log } = this.context;
    const figures = resources.map((resource) => {
      try {
        return measure(resource);
      } catch (err) {
        log.warn({ resource: resource.name, err }, "cannot read what pods use");
        return undefined;
      }
    });
    return Object.assign({}, ...figures);
  }

  async #measure(pods: readonly Pod[]): Promise<void> {
    const { resources, clock, log } = this.context;
    const at = Date.now();
    const figures = new Map<string, Figures>();
    const measuring = resources.map(async (resource) => {
      const views = pods
        .map((pod) => viewOf(this.context, pod, resource))
        .filter(({ claims }) => claims.length > 0)
        .map((view) => ({ ...view, oomKilled: this.oomKilledOf(view.sandbox.pod.uid) }));
      try {
        for (const each of (views.length > 0 && (await resource.measure?.(views))) || []) {
          const key = `${each.podUid}/${each.claimUid}`;
          figures.set(key, { ...figures.get(key), ...each.figures });
        }
      } catch (err) {
        log.warn({ resource: resource.name, err }, "cannot read what pods use");
      }
    });
    await Promise.all(measuring);
    for (const pod of pods) {
      const podUid = pod.sandbox.pod.uid;
      const waiting = this.#figures((resource) => resource.measureWaiting?.(pod));
      const samples = [...pod.claims.keys()].map((claimUid) => ({
        claimUid,
        podUid,
        at,
        figures: { ...waiting, ...figures.get(`${podUid}/${claimUid}`) },
      }));
      this.#recent.set(pod, { at: clock.now(), samples });
      await setImmediate();
    }
  }
}
