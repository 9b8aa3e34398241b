import { decodeRecord } from "../../src/checkpoint/record.ts";
import type { EnforcementMode } from "../../src/model/resource.ts";
import { AgentProcess, CAPACITY, device, GRACE_MS, Machine, type Plant, recordPath } from "./agent-process.ts";
import type { Share } from "./control-plane.ts";
import { Guarantees } from "./guarantees.ts";
import { Kubelet } from "./kubelet.ts";

/** A broken rule of the design. */
export class Violation extends Error {}

function must(holds: boolean, rule: string): void {
  if (!holds) throw new Violation(rule);
}

/** A node, its kubelet and its agent, with the rules that must hold between them. */
export class World {
  readonly machine: Machine;
  readonly kubelet: Kubelet;
  agent: AgentProcess;
  /** Claims whose record the history has damaged or deleted. Only these may be Unknown. */
  readonly tampered = new Set<string>();
  readonly seen = {
    containers: 0,
    reallocations: 0,
    unprepares: 0,
    severalClaims: 0,
    unpreparesInOutage: 0,
    unpreparesWithoutRecord: 0,
    lastingLosses: 0,
  };
  /**
   * Under `bestEffort` and `none`, the pods for which the agent promises nothing: they started without its consent, or
   * neither the runtime nor the watch could tell it that they run.
   */
  readonly #unprotected = new Set<string>();
  /**
   * As `pod/claim`, the uses that no record, note or kubelet's file showed at the agent's start, until the record is
   * rebuilt. Only the API server is left to tell of them, so a pod that is force-deleted meanwhile is unprotected.
   */
  readonly #untraced = new Set<string>();
  #violation: unknown;

  static async create(mode: EnforcementMode = "required", plant: Plant = {}) {
    const world = new World(mode, plant);
    await world.restartAgent();
    return world;
  }

  private constructor(
    mode: EnforcementMode,
    private readonly plant: Plant,
  ) {
    this.machine = new Machine(mode);
    this.kubelet = new Kubelet(this.machine);
    this.kubelet.onUnprepared = ({ uid, mayBeKept }) => {
      this.seen.unprepares++;
      const { disk, runtime } = this.machine;
      const left = this.agent.manager.reader.get(uid) || runtime.specs.has(uid) || disk.durable.has(recordPath(uid));
      if (left && !mayBeKept) this.#violation = new Violation(`an acknowledged unprepare left something of ${uid}`);
    };
  }

  async restartAgent() {
    for (const podUid of [...this.kubelet.calls.keys()]) this.kubelet.abortCall(podUid);
    // The old process is dead, but the aborts must not be mistaken for the new one's doing.
    await new Promise(setImmediate);
    this.kubelet.unprepares.clear();
    this.#noteUntraced();
    this.agent = await AgentProcess.start(this.machine, this.plant);
  }

  publish(...names: string[]) {
    this.machine.devices = names.map((name) => device(name));
    this.agent.manager.setDevices(this.machine.devices);
  }

  async cutPower(luck: number) {
    this.kubelet.restart();
    await new Promise(setImmediate);
    this.machine.disk.cutPower(luck);
    this.machine.runtime.cutPower();
    this.machine.guarantees = new Guarantees();
    await this.restartAgent();
  }

  startContainer(podUid: string) {
    const { api, runtime, mode } = this.machine;
    const shares = api.sharesOf.get(podUid);
    const claimUids = shares.map(({ claimUid }) => claimUid);
    void runtime.startContainer(podUid, claimUids, () => {
      this.seen.containers++;
      if (shares.length > 1) this.seen.severalClaims++;
      if (shares.some(({ shareId, claimUid }) => shareId.slice(5) !== claimUid.slice(5))) this.seen.reallocations++;
      const { claims } = this.agent.manager.reader.admissionOf(podUid);
      const isCurrent = shares.every(({ shareId }) => claims.some(({ grants }) => grants[0].shareId === shareId));
      const isLimited = claimUids.every((uid) => runtime.limits.has(`${podUid}/${uid}`));
      if (mode !== "required" && !(isCurrent && runtime.connected)) this.#unprotected.add(podUid);
      else if (!isCurrent) this.#violation = new Violation(`${podUid} started on a stale allocation`);
      else if (mode === "required" && !isLimited) this.#violation = new Violation(`${podUid} started without limits`);
    });
  }

  /** Takes a pod as far as it gets without a fault or a wait. */
  async run(podUid: string) {
    const { runtime } = this.machine;
    this.kubelet.prepare(this.agent, podUid);
    await this.settle();
    if (!this.kubelet.cleared.has(podUid) || runtime.asking) return;
    void runtime.runSandbox(podUid);
    await this.settle();
    if (!runtime.asking) this.startContainer(podUid);
    await this.settle();
  }

  /** A kubelet that has lost its file unprepares a shared claim under the pods that it has forgotten. */
  unprepare(podUid: string) {
    this.kubelet.unprepare(this.agent, podUid);
    this.#noteExcuses();
  }

  /** As kubelet does when it deletes a pod that had failed to join the claim. */
  unprepareInUse(claimName: string) {
    const claim = this.kubelet.held.get(claimName);
    if (!this.machine.runtime.connected) this.seen.unpreparesInOutage++;
    if (!this.agent.manager.reader.get(claim.uid)) this.seen.unpreparesWithoutRecord++;
    this.kubelet.unprepareClaim(this.agent, claim, [...claim.pods][0]);
    this.#noteExcuses();
  }

  settle(watches = true) {
    return this.agent.settle({ watches, afterEach: () => this.check() });
  }

  describe() {
    const { api, runtime, events, mode } = this.machine;
    const { reader } = this.agent.manager;
    const held = reader
      .held()
      .map(({ info, state }) =>
        [info.uid, state, info.grants[0].shareId, ...info.pods.map(({ uid }) => uid)].join(" "),
      );
    const running = [...runtime.running].map((uid) => `${uid} ${api.sharesOf.get(uid).map(Object.values).join(" ")}`);
    const troubled = reader.troubled().map(({ uid, problem }) => `${uid} ${problem.message}`);
    return JSON.stringify({ mode, held, troubled, running, events: events.map(({ reason }) => reason) });
  }

  /** The rules that hold after every step. */
  check() {
    if (this.#violation) throw this.#violation;
    this.#noteExcuses();
    const { api, runtime, mode } = this.machine;
    const { reader } = this.agent.manager;
    for (const uid of this.kubelet.acknowledged) {
      const isUnknown = this.tampered.has(uid) && reader.protectedUids().has(uid);
      must(reader.get(uid) !== undefined || isUnknown, `acknowledged claim ${uid} is lost`);
    }
    const pods = [...runtime.running].filter((uid) => !this.#unprotected.has(uid));
    for (const podUid of pods) this.#checkRunningPod(podUid);
    const shares = pods.flatMap((podUid) => api.sharesOf.get(podUid));
    for (const { device, allocated } of reader.devices()) {
      must(this.#hasUnprotected || totalOn(device.name, shares) <= CAPACITY, `${device.name} is granted twice`);
      must((allocated.size ?? 0n) >= 0n, `${device.name} has a negative figure`);
    }
    if (mode !== "required" || this.plant.resource) return;
    const uses = pods.flatMap((podUid) => api.sharesOf.get(podUid).map((share) => ({ podUid, ...share })));
    const violation = this.machine.guarantees.violation(uses);
    must(violation === undefined, violation);
  }

  /** Once the faults stop and the pods go, nothing may be left, and all capacity can be granted again. */
  async windDown() {
    const { api, disk, runtime, mode } = this.machine;
    runtime.connect();
    for (const _round of [1, 2]) await this.#pass(11_000);
    this.#checkLossesAreContained();
    this.publish("d0", "d1");
    for (const podUid of [...runtime.sandboxes]) runtime.stopSandbox(podUid);
    for (const podUid of [...api.pods.keys()]) api.deletePod(podUid);
    api.collect();
    for (const podUid of [...this.kubelet.calls.keys()]) this.kubelet.abortCall(podUid);
    for (const { pods } of [...this.kubelet.held.values()]) {
      for (const podUid of [...pods]) {
        this.unprepare(podUid);
        await this.settle();
      }
    }
    for (let round = 0; round < 3; round++) await this.#pass(GRACE_MS);

    const { reader } = this.agent.manager;
    must(this.kubelet.held.size === 0, "an unprepare failed with no fault");
    must(reader.held().length + reader.troubled().length === 0, "a claim has leaked");
    must(
      reader.devices().every(({ allocated }) => !allocated.size),
      "capacity has leaked",
    );
    must(reader.protectedUids().size === 0, "a claim without a record has leaked");
    // A claim whose record was deleted and that nobody asks about again leaves its file to the sweep for leftovers.
    const leftovers = [...runtime.specs.keys(), ...[...runtime.limits].map((key) => key.split("/")[1])];
    must(
      leftovers.every((uid) => this.tampered.has(uid)),
      "a CDI file or a limit has leaked",
    );
    await Promise.all([this.agent.manager.sweep(), this.settle()]);
    must(runtime.specs.size === 0 && (mode === "none" || runtime.limits.size === 0), "leftovers cannot be swept");
    must(this.machine.guarantees.isUntouched, "a CPU or a floor has leaked");
    must(this.agent.cluster.followed.size === 0, "a watch has leaked");
    must(![...disk.visible.keys()].some((path) => /claims\/.*json$/.test(path)), "a record has leaked");

    const pod = api.schedule("d0", CAPACITY);
    this.kubelet.prepare(this.agent, pod.uid);
    await this.settle();
    must(this.kubelet.cleared.has(pod.uid), "a free device cannot be granted");
  }

  /** What such a pod has run on is counted although it does not fit. */
  get #hasUnprotected() {
    return this.#unprotected.size > 0;
  }

  #checkRunningPod(podUid: string) {
    const { api, runtime, mode } = this.machine;
    const { reader } = this.agent.manager;
    for (const { claimUid, shareId } of api.sharesOf.get(podUid)) {
      const held = reader.get(claimUid)?.info.grants[0].shareId;
      const isUnknown = this.tampered.has(claimUid) && reader.mayLackRecord(podUid);
      must(held ? held === shareId : isUnknown, `${shareId} was freed under a running pod`);
      const key = `${podUid}/${claimUid}`;
      if (held && runtime.limits.has(key)) this.#untraced.delete(key);
      const isLimited = runtime.limits.has(key) || this.#untraced.has(key);
      must(mode !== "required" || isLimited, `the limits of ${shareId} were lifted under a running pod`);
    }
  }

  /** At rest, a lost record that cannot be rebuilt concerns no pod but its own. */
  #checkLossesAreContained() {
    const { api, runtime } = this.machine;
    const { reader } = this.agent.manager;
    for (const podUid of runtime.sandboxes) {
      // Of a damaged record, only the UID may be known.
      const own = api.sharesOf.get(podUid).flatMap(({ claimName, claimUid }) => [claimName, claimUid]);
      const isOwn = reader.troubled().some(({ state, name, uid }) => state === "Unknown" && own.includes(name || uid));
      if (isOwn) this.seen.lastingLosses++;
      must(isOwn || !reader.mayLackRecord(podUid), `another claim's lost record affects ${podUid}`);
    }
  }

  #noteUntraced() {
    const { api, disk, runtime } = this.machine;
    for (const podUid of runtime.sandboxes) {
      for (const { claimUid } of api.sharesOf.get(podUid).filter(({ claimUid }) => this.tampered.has(claimUid))) {
        const bytes = disk.visible.get(recordPath(claimUid));
        const isRecorded = bytes && decodeRecord(bytes).record?.claim.pods.some(({ uid }) => uid === podUid);
        const listed = this.machine.kubeletFile()?.find(({ uid, devices }) => uid === claimUid && devices.length > 0);
        const isTraced = [listed, runtime.notes.get(claimUid)].some((use) => use?.podUids.includes(podUid));
        if (!isRecorded && !isTraced) this.#untraced.add(`${podUid}/${claimUid}`);
      }
    }
  }

  #noteExcuses() {
    const { api, runtime, mode } = this.machine;
    for (const key of this.#untraced) {
      const [podUid] = key.split("/");
      if (!api.pods.has(podUid) && runtime.running.has(podUid)) this.#unprotected.add(podUid);
    }
    for (const unprepare of this.kubelet.unprepares) {
      unprepare.mayBeKept ||= !runtime.connected || this.#usersOf(unprepare.uid, runtime.sandboxes).length > 0;
    }
    for (const podUid of mode === "required" || runtime.connected ? [] : runtime.running) this.#unprotected.add(podUid);
  }

  #usersOf(claimUid: string, pods: Iterable<string>) {
    return [...pods].filter((uid) => this.machine.api.sharesOf.get(uid).some((share) => share.claimUid === claimUid));
  }

  async #pass(milliseconds: number) {
    await this.settle();
    this.agent.clock.advance(milliseconds);
    const tick = this.agent.manager.tick();
    await this.settle();
    await tick;
  }
}

function totalOn(device: string, shares: readonly Share[]) {
  const sizes = new Map(shares.filter((share) => share.device === device).map(({ shareId, size }) => [shareId, size]));
  return [...sizes.values()].reduce((sum, size) => sum + size, 0n);
}
