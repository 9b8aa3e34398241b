import { type ClaimInfo, type ClaimUse, useOf } from "../../src/model/claim-info.ts";
import type { ClaimedPod } from "../../src/model/enforcer.ts";
import { markerPath } from "../../src/runtime/cdi/gates.ts";
import type { NriClientOptions } from "../../src/runtime/nri/client.ts";
import { NAMESPACE } from "./control-plane.ts";

const BUDGET_MS = 1400;

const sandboxOf = (uid: string) => ({
  id: uid,
  pod: { uid, namespace: NAMESPACE, name: uid },
  cgroupParent: `/${uid}`,
});
const containerOf = (podUid: string) => ({ id: `${podUid}-main`, name: "main", cgroupsPath: "" });
const keysOf = ({ sandbox, claims }: ClaimedPod) => claims.map(({ uid }) => `${sandbox.pod.uid}/${uid}`);

/** The container runtime, with its CDI files and its kernel. Each pod has one container, which references all its claims. */
export class Runtime {
  /** CDI specs, by claim UID. */
  readonly specs = new Map<string, { claim: ClaimInfo; gated: boolean }>();
  /** By claim UID, the note of its pods and devices. */
  readonly notes = new Map<string, ClaimUse | undefined>();
  /** By pod UID. */
  readonly sandboxes = new Set<string>();
  /** The pods whose container runs. */
  readonly running = new Set<string>();
  /** `pod/claim` for each limit in the kernel. */
  readonly limits = new Set<string>();
  /** `cpuset.cpus`, by container ID. */
  readonly cpusets = new Map<string, string>();
  /** The pod about which the agent has been asked. NRI sends nothing else until it answers. */
  asking: string | undefined;
  #gateIsOpen = false;
  #plugin: NriClientOptions | undefined;
  #session: object | undefined;

  get connected() {
    return this.#session !== undefined;
  }

  get canConnect() {
    return this.#plugin !== undefined && !this.connected;
  }

  /** The I/O of a new agent process. The last one is dead. */
  mount(turn: () => Promise<void>) {
    this.#plugin = this.#session = this.asking = undefined;
    this.#gateIsOpen = false;
    const after =
      (act) =>
      (...args) =>
        turn().then(() => act(...args));
    const apply = (pod: ClaimedPod) => keysOf(pod).filter((key) => !this.limits.has(key) && this.limits.add(key));
    const remove = (keys: string[]) => keys.filter((key) => this.limits.delete(key));
    return {
      files: {
        // The note is written with the spec here, which is the latest that it can be.
        ensure: after((claim, _mounts, gated) => {
          this.notes.set(claim.uid, useOf(claim));
          this.specs.set(claim.uid, { claim, gated });
        }),
        removeSpec: after((uid) => this.specs.delete(uid)),
        uids: async () => [...new Set([...this.specs.keys(), ...this.notes.keys()])],
        grantedUids: async () => [...this.notes.keys()],
        remove: async (uid) => {
          this.notes.delete(uid);
          return this.specs.delete(uid) ? [uid] : [];
        },
        noteEnforced: async () => {},
        enforcedUse: async (uid) => this.notes.get(uid),
        wasEnforced: () => false,
        invalidateRuntimeCache: () => {},
        grantFile: () => "",
      },
      gate: { open: () => this.#setGate(true), close: () => this.#setGate(false) },
      connect: (plugin: NriClientOptions) => {
        this.#plugin = plugin;
      },
      enforcer: {
        prepareClaim: async () => [],
        applyToPod: after(apply),
        readBack: after((pod: ClaimedPod) => {
          const status = { enforced: true, reason: "Enforced", message: "", repaired: apply(pod).length > 0 };
          return new Map(pod.claims.map(({ uid }) => [uid, status]));
        }),
        sweep: after((held) => remove([...this.limits].filter((key) => !held().has(key.split("/")[1])))),
        removeFromPod: after((pod) => remove(keysOf(pod))),
        removeClaim: after(({ uid }) => remove([...this.limits].filter((key) => key.endsWith(`/${uid}`)))),
      },
    };
  }

  connect() {
    if (!this.canConnect) return;
    this.#session = {};
    const live = [...this.sandboxes].map((uid) => ({
      sandbox: sandboxOf(uid),
      containers: this.running.has(uid) ? [containerOf(uid)] : [],
    }));
    this.#plugin.synchronized(live, { name: "model", version: "1" });
  }

  /** An operation that was waiting for the agent's answer fails. */
  disconnect() {
    this.#session = this.asking = undefined;
    this.#plugin.disconnected("the runtime is away");
  }

  async runSandbox(podUid: string) {
    this.sandboxes.add(podUid);
    if (this.connected) await this.#ask(podUid, (handler) => handler.runSandbox(sandboxOf(podUid), BUDGET_MS));
  }

  /** Calls `started` in the same moment as the container starts, if it does. */
  async startContainer(podUid: string, claimUids: readonly string[], started: () => void) {
    const specs = claimUids.map((uid) => this.specs.get(uid));
    if (specs.some((spec) => !spec || (spec.gated && !this.#gateIsOpen))) return;
    const mounts = specs
      .filter(({ gated }) => gated)
      .map(({ claim }) => ({
        source: markerPath({ claimUid: claim.uid, request: "r" }),
        destination: claim.uid,
        options: [],
      }));
    const [sandbox, container] = [sandboxOf(podUid), containerOf(podUid)];
    const create = async (handler) => {
      const adjustment = await handler.createContainer(sandbox, container, mounts, BUDGET_MS);
      if (adjustment?.limits.cpus) this.cpusets.set(container.id, adjustment.limits.cpus);
    };
    if (this.connected ? !(await this.#ask(podUid, create)) : mounts.length > 0) return;
    this.running.add(podUid);
    if (this.connected) this.#plugin.handler.containerStarted(podUid, container);
    started();
  }

  stopSandbox(podUid: string) {
    this.sandboxes.delete(podUid);
    this.running.delete(podUid);
    if (this.connected) this.#plugin.handler.sandboxEnded(podUid);
  }

  cutPower() {
    for (const each of [this.specs, this.sandboxes, this.running, this.limits]) each.clear();
  }

  #setGate(open: boolean) {
    this.#gateIsOpen = open;
  }

  /** Whether the agent agreed, on the connection on which it was asked. */
  async #ask(podUid: string, question: (handler: NriClientOptions["handler"]) => Promise<unknown>) {
    const session = this.#session;
    this.asking = podUid;
    const [{ status }] = await Promise.allSettled([question(this.#plugin.handler)]);
    if (this.#session !== session) return false;
    this.asking = undefined;
    return status === "fulfilled";
  }
}
