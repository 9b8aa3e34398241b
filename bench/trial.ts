// One run of one driver, on a Node of its own that has no kubelet but ours.
import { mkdirSync, mkdtempSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import PQueue from "p-queue";
import type { DraClaim } from "../src/state-files/reading.ts";
import type { Cluster } from "../test/harness/cluster.ts";
import type { TestNamespace } from "../test/harness/namespace.ts";
import { waitFor } from "../test/harness/wait.ts";
import { DriverProcess } from "./driver-process.ts";
import type { DriverSpec } from "./drivers.ts";
import { type Figures, median, millisecondsFor } from "./figures.ts";
import { Kubelet } from "./kubelet.ts";
import { apiWrites, writeDurably } from "./references.ts";
import { type Seat, seatsIn, Workload } from "./workload.ts";

export interface TrialOptions {
  /** Claims held while single calls are timed. */
  readonly held: number;
  readonly samples: number;
  readonly idleSeconds: number;
  readonly cycles: number;
}

/** The least that a real kubelet was seen to take from a pod's binding to its prepare. */
const HEAD_START_MS = 330;
const BURST = 110;
const CLAIMS_FOR_MEMORY = 128;
/** For the writes that follow a change to end. */
const SETTLE_MS = 5000;
const API_CONCURRENCY = 16;

const inParallel = <A, B>(items: readonly A[], work: (item: A) => Promise<B>): Promise<B[]> =>
  new PQueue({ concurrency: API_CONCURRENCY }).addAll(items.map((item) => () => work(item)));

export class Trial {
  readonly #figures: Figures = {};
  readonly #dir: string;
  readonly #nodeName: string;
  readonly #kubelet: Kubelet;
  readonly #workload: Workload;
  readonly #held: DraClaim[] = [];
  #seats: Seat[] = [];
  #driver: DriverProcess | undefined;

  constructor(
    private readonly cluster: Cluster,
    private readonly namespace: TestNamespace,
    private readonly spec: DriverSpec,
    private readonly options: TrialOptions,
  ) {
    this.#dir = mkdtempSync(join(cluster.runDir, "b"));
    this.#nodeName = `bench-${namespace.name}`;
    this.#kubelet = new Kubelet(join(this.#dir, "k"));
    this.#workload = new Workload(namespace, this.#nodeName);
  }

  async run(): Promise<Figures> {
    const { held, cycles } = this.options;
    const figures = this.#figures;
    await this.cluster.apply({ apiVersion: "v1", kind: "Node", metadata: { name: this.#nodeName } });
    try {
      const { driver, name, startMs } = await this.#start();
      figures["start until registered, ms"] = startMs;
      this.#seats = await this.#findSeats(name, Math.max(held + 1, CLAIMS_FOR_MEMORY));
      await sleep(SETTLE_MS);
      figures["resident memory, idle, MiB"] = driver.residentMiB();

      figures[`${BURST} prepares at once, until the last reply, ms`] = await this.#holdUpTo(BURST);
      await this.#holdUpTo(CLAIMS_FOR_MEMORY);
      await sleep(SETTLE_MS);
      figures[`resident memory, ${CLAIMS_FOR_MEMORY} claims, MiB`] = driver.residentMiB();

      while (this.#held.length < held) await this.#holdUpTo(Math.min(held, this.#held.length + BURST));
      await inParallel(this.#held.splice(held), (claim) => this.#release(claim));
      await this.#timeSingleCalls();
      await this.#idle(driver);
      if (cycles > 0) await this.#cycle(driver);

      await this.#stop();
      figures[`restart until registered, ${held} claims, ms`] = (await this.#start()).startMs;
      return figures;
    } finally {
      await this.#stop();
      await this.#workload.removeAll();
      await this.cluster.delete("Node", this.#nodeName);
    }
  }

  async #start(): Promise<{ driver: DriverProcess; name: string; startMs: number }> {
    const directories = { KUBELET_DIR: "k", STATE_DIR: "state", CDI_DIR: "cdi" };
    const paths = Object.entries(directories).map(([variable, name]) => [variable, join(this.#dir, name)] as const);
    for (const [, path] of paths) mkdirSync(path, { recursive: true });
    const environment = { NODE_NAME: this.#nodeName, ...Object.fromEntries(paths) };
    const logFile = join(this.cluster.handle.logDir, `${this.#nodeName}.log`);
    const began = performance.now();
    const driver = new DriverProcess(this.cluster, this.spec.command, environment, logFile);
    this.#driver = driver;
    const name = await this.#kubelet.register(() => driver.assertRunning());
    return { driver, name, startMs: performance.now() - began };
  }

  async #stop(): Promise<void> {
    await this.#driver?.stop();
    this.#kubelet.disconnect();
  }

  async #findSeats(driver: string, count: number): Promise<Seat[]> {
    const pool = this.#nodeName;
    if (!this.spec.publishesSlices) return Array.from({ length: count }, (_, n) => ({ driver, pool, device: `d${n}` }));
    const fieldSelector = `spec.nodeName=${pool},spec.driver=${driver}`;
    const seats = async () => seatsIn(await this.cluster.list("ResourceSlice", { fieldSelector }), count);
    return waitFor(`the slices of ${driver}`, seats, { timeoutMs: 60_000 });
  }

  /** Prepares the missing claims at once, and returns the time until the last reply. */
  async #holdUpTo(count: number): Promise<number> {
    const seats = this.#seats.slice(this.#held.length, count);
    const claims = await inParallel(seats, (seat) => this.#workload.create(seat, "owned"));
    this.#held.push(...claims);
    await inParallel(claims, (claim) => this.#workload.bind(claim));
    await sleep(HEAD_START_MS);
    const elapsed = await millisecondsFor(() => Promise.all(claims.map((claim) => this.#kubelet.prepare(claim))));
    this.#kubelet.record(this.#held);
    return elapsed;
  }

  /** Returns the time that the unprepare took. */
  async #release(claim: DraClaim): Promise<number> {
    const elapsed = await millisecondsFor(() => this.#kubelet.unprepare(claim));
    await this.#workload.remove(claim);
    return elapsed;
  }

  #createSpare(kind: "owned" | "named"): Promise<DraClaim> {
    return this.#workload.create(this.#seats[this.#held.length] as Seat, kind);
  }

  async #timeSingleCalls(): Promise<void> {
    const { held, samples } = this.options;
    const times = new Map<string, number[]>();
    const note = (label: string, elapsed: number) => times.set(label, [...(times.get(label) ?? []), elapsed]);
    const cases = [
      ["prepare", "owned", HEAD_START_MS],
      ["prepare of a named claim", "named", HEAD_START_MS],
      ["prepare with no head start", "owned", 0],
    ] as const;
    for (const [label, kind, headStartMs] of cases) {
      for (let sample = 0; sample < samples; sample++) {
        const claim = await this.#createSpare(kind);
        this.#kubelet.record([...this.#held, claim]);
        await this.#workload.bind(claim);
        if (headStartMs > 0) await sleep(headStartMs);
        note(label, await millisecondsFor(() => this.#kubelet.prepare(claim)));
        note("reference: one claim read", await millisecondsFor(() => this.namespace.get("ResourceClaim", claim.name)));
        note("reference: one durable write", await millisecondsFor(() => writeDurably(this.#dir)));
        note("unprepare", await this.#release(claim));
      }
    }
    this.#kubelet.record(this.#held);
    for (const label of [...times.keys()].sort()) {
      this.#figures[`${label}, median, ${held} held, ms`] = median(times.get(label) ?? []);
    }
  }

  async #idle(driver: DriverProcess): Promise<void> {
    const { idleSeconds, held } = this.options;
    if (idleSeconds === 0) return;
    await sleep(SETTLE_MS);
    const writes = await apiWrites(this.cluster);
    const cpuMs = driver.cpuMs();
    const elapsed = await millisecondsFor(() => sleep(idleSeconds * 1000));
    const label = `idle for ${idleSeconds} s, ${held} held`;
    this.#figures[`${label}: % of a core`] = (100 * (driver.cpuMs() - cpuMs)) / elapsed;
    this.#figures[`${label}: API writes`] = (await apiWrites(this.cluster)) - writes;
    this.#figures[`${label}: resident memory, MiB`] = driver.residentMiB();
  }

  /** The first tenth warms up. Each cycle has a claim of its own, or a leak by UID would not show. */
  async #cycle(driver: DriverProcess): Promise<void> {
    const { cycles } = this.options;
    const warmUp = Math.ceil(cycles / 10);
    for (let done = 1; done <= cycles; done++) {
      const claim = await this.#createSpare("owned");
      await this.#workload.bind(claim);
      await this.#kubelet.prepare(claim);
      await this.#release(claim);
      if (done !== warmUp && done !== cycles) continue;
      await sleep(SETTLE_MS);
      this.#figures[`after ${done} cycles: resident memory, MiB`] = driver.residentMiB();
      this.#figures[`after ${done} cycles: descriptors`] = driver.descriptors();
    }
  }
}
