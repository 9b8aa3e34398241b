import { AgentProcess, CAPACITY, GRACE_MS, Machine, type Plant, recordPath } from "./agent-process.ts";
import { Kubelet } from "./kubelet.ts";

/** A broken rule of the design. */
export class Violation extends Error {}

function must(holds: boolean, rule: string): void {
  if (!holds) throw new Violation(rule);
}

/** A node, its kubelet and its agent, with the rules that must hold between them. */
export class World {
  readonly machine = new Machine();
  readonly kubelet = new Kubelet(this.machine);
  agent: AgentProcess;
  /** Claims whose record the history has damaged or deleted. Only these may be in doubt. */
  readonly tampered = new Set<string>();
  readonly seen = { sandboxes: 0, reallocations: 0, unprepares: 0 };
  readonly #unpreparedInUse = new Set<string>();
  #violation: unknown;

  static async create(plant: Plant = {}) {
    const world = new World(plant);
    await world.restartAgent();
    return world;
  }

  private constructor(private readonly plant: Plant) {
    this.kubelet.onUnprepared = (uid) => {
      this.seen.unprepares++;
      const { disk, files } = this.machine;
      const left = this.agent.manager.reader.get(uid) || files.has(uid) || disk.durable.has(recordPath(uid));
      if (left && !this.#unpreparedInUse.delete(uid))
        this.#violation = new Violation(`an acknowledged unprepare left something of ${uid}`);
    };
  }

  async restartAgent() {
    for (const podUid of [...this.kubelet.calls.keys()]) this.kubelet.abortCall(podUid);
    // The old process is dead, but the aborts must not be mistaken for the new one's doing.
    await new Promise(setImmediate);
    this.agent = await AgentProcess.start(this.machine, this.plant);
  }

  async cutPower(luck: number) {
    this.kubelet.restart();
    await new Promise(setImmediate);
    this.machine.disk.cutPower(luck);
    this.machine.files.clear();
    this.machine.sandboxes.clear();
    await this.restartAgent();
  }

  /** As the runtime does: it needs the claim's CDI file, and the agent's word that the pod may have it. */
  startSandbox(podUid: string) {
    const share = this.machine.api.shareOf.get(podUid);
    const { claims, blocked } = this.agent.manager.reader.standingOf(podUid);
    const claim = claims.find(({ uid }) => uid === share.claimUid);
    if (!this.agent.knowsRuntime || blocked || !claim || !this.machine.files.has(claim.uid)) return;
    must(claim.grants[0].shareId === share.shareId, `${podUid} started on a stale allocation`);
    this.machine.sandboxes.add(podUid);
    this.seen.sandboxes++;
    if (!share.shareId.endsWith(claim.uid.replace("claim", ""))) this.seen.reallocations++;
  }

  stopSandbox(podUid: string) {
    this.machine.sandboxes.delete(podUid);
    this.agent.manager.runtimeChanged(this.machine.api.shareOf.get(podUid).claimUid);
  }

  /** A kubelet that has lost its file unprepares a shared claim under the pods that it has forgotten. */
  unprepare(podUid: string) {
    const { uid, pods } = this.kubelet.claimOf(podUid);
    const forgotten = [...this.machine.sandboxes].filter((pod) => this.machine.api.shareOf.get(pod).claimUid === uid);
    for (const pod of pods.size === 1 ? forgotten : []) {
      // Only the runtime can tell the agent of them.
      if (this.agent.knowsRuntime) this.#unpreparedInUse.add(uid);
      else this.stopSandbox(pod);
    }
    this.kubelet.unprepare(this.agent, podUid);
  }

  settle(watches = true) {
    return this.agent.settle({ watches, afterEach: () => this.check() });
  }

  describe() {
    const { api, sandboxes, notices } = this.machine;
    const { reader } = this.agent.manager;
    const held = reader
      .held()
      .map(({ info, state }) =>
        [info.uid, state, info.grants[0].shareId, ...info.pods.map(({ uid }) => uid)].join(" "),
      );
    const running = [...sandboxes].map((uid) => `${uid} ${Object.values(api.shareOf.get(uid)).join(" ")}`);
    const troubled = reader.troubled().map(({ uid, problem }) => `${uid} ${problem.message}`);
    return JSON.stringify({ held, troubled, running, notices: notices.map(({ reason }) => reason) });
  }

  /** The rules that hold after every step. */
  check() {
    if (this.#violation) throw this.#violation;
    const { reader } = this.agent.manager;
    for (const uid of this.kubelet.acknowledged) {
      const doubted =
        this.tampered.has(uid) && reader.troubled().some((claim) => claim.uid === uid && claim.state === "Unknown");
      must(reader.get(uid) !== undefined || doubted, `acknowledged claim ${uid} is lost`);
    }
    const shares = [...this.machine.sandboxes].map((podUid) => this.machine.api.shareOf.get(podUid));
    for (const { claimUid, shareId } of shares) {
      const held = reader.get(claimUid)?.info.grants[0].shareId;
      must(held ? held === shareId : this.tampered.has(claimUid), `${shareId} was freed under a running pod`);
    }
    for (const { device, allocated } of reader.devices()) {
      const used = new Map(
        shares.filter((share) => share.device === device.name).map((share) => [share.shareId, share.size]),
      );
      must([...used.values()].reduce((sum, size) => sum + size, 0n) <= CAPACITY, `${device.name} is granted twice`);
      must((allocated.size ?? 0n) >= 0n, `${device.name} has a negative figure`);
    }
  }

  /** Once the faults stop and the pods go, nothing may be left, and all capacity can be granted again. */
  async windDown() {
    const { api, disk, files, sandboxes } = this.machine;
    this.agent.joinRuntime();
    await this.#pass(11_000);
    for (const podUid of [...sandboxes]) this.stopSandbox(podUid);
    for (const podUid of [...api.pods.keys()]) api.deletePod(podUid);
    api.collect();
    for (const podUid of [...this.kubelet.calls.keys()]) this.kubelet.abortCall(podUid);
    for (const { pods } of [...this.kubelet.held.values()]) {
      for (const podUid of [...pods]) this.kubelet.unprepare(this.agent, podUid);
    }
    for (let round = 0; round < 3; round++) await this.#pass(GRACE_MS);

    const { reader } = this.agent.manager;
    must(this.kubelet.held.size === 0, "an unprepare failed with no fault");
    must(reader.held().length + reader.troubled().length === 0, "a claim has leaked");
    must(
      reader.devices().every(({ allocated }) => !allocated.size),
      "capacity has leaked",
    );
    // A claim whose record was deleted and that nobody asks about again leaves its file to the sweep for strays.
    must(this.agent.manager.certain && reader.protectedUids().size === 0, "strays cannot be swept");
    must(
      [...files.keys()].every((uid) => this.tampered.has(uid)),
      "a CDI file has leaked",
    );
    must(this.agent.cluster.followed.size === 0, "a watch has leaked");
    must(![...disk.visible.keys()].some((path) => /claims\/.*json$/.test(path)), "a record has leaked");

    const pod = api.schedule("d0", CAPACITY);
    this.kubelet.prepare(this.agent, pod.uid);
    await this.settle();
    must(this.kubelet.cleared.has(pod.uid), "a free device cannot be granted");
  }

  async #pass(milliseconds: number) {
    await this.settle();
    this.agent.clock.advance(milliseconds);
    const tick = this.agent.manager.tick();
    await this.settle();
    await tick;
  }
}
