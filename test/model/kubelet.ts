import type { ObjectRef } from "../../src/claims/cluster.ts";
import type { AgentProcess, Machine } from "./agent-process.ts";
import { NAMESPACE } from "./control-plane.ts";

interface Held extends ObjectRef {
  readonly pods: Set<string>;
  devices: string[];
  prepared: boolean;
  unpreparing?: boolean;
}

/** Kubelet's DRA manager: it keys claims by name, prepares each once, and unprepares after its last pod. */
export class Kubelet {
  readonly held = new Map<string, Held>();
  /** The claims for which the agent has answered a prepare and has not been asked to unprepare. */
  readonly acknowledged = new Set<string>();
  /** Pods whose claim has been prepared for their next sandbox. */
  readonly cleared = new Set<string>();
  /** Calls under way, by pod; aborting one is its deadline passing. */
  readonly calls = new Map<string, AbortController>();
  onUnprepared: (uid: string) => void = () => {};

  constructor(private readonly machine: Machine) {
    machine.kubeletFile = () => [...this.held.values()].map((claim) => ({ ...claim, podUids: [...claim.pods] }));
  }

  prepare(agent: AgentProcess, podUid: string) {
    const name = this.machine.api.pods.get(podUid).claims[0].claimName;
    const { uid } = this.machine.api.claims.get(name);
    const claim = this.held.get(name) ?? {
      uid,
      namespace: NAMESPACE,
      name,
      pods: new Set(),
      devices: [],
      prepared: false,
    };
    if (claim.uid !== uid || claim.unpreparing) return;
    this.held.set(name, claim);
    claim.pods.add(podUid);
    if (claim.prepared) {
      this.cleared.add(podUid);
      return;
    }
    this.#call(podUid, async (signal) => {
      const info = await agent.manager.prepare({ uid, namespace: NAMESPACE, name }, signal);
      if (signal.aborted) return;
      Object.assign(claim, { prepared: true, devices: info.grants.map(({ device }) => device) });
      this.acknowledged.add(uid);
      this.cleared.add(podUid);
    });
  }

  /** For a pod whose sandbox has stopped. */
  unprepare(agent: AgentProcess, podUid: string) {
    const claim = this.claimOf(podUid);
    this.cleared.delete(podUid);
    if (claim.pods.size > 1) {
      claim.pods.delete(podUid);
      return;
    }
    Object.assign(claim, { prepared: false, unpreparing: true });
    this.acknowledged.delete(claim.uid);
    this.#call(podUid, async (signal) => {
      await agent.manager.unprepare({ uid: claim.uid, namespace: NAMESPACE, name: claim.name });
      this.onUnprepared(claim.uid);
      if (!signal.aborted) this.held.delete(claim.name);
    });
  }

  claimOf(podUid: string) {
    return [...this.held.values()].find(({ pods }) => pods.has(podUid));
  }

  abortCall(podUid: string) {
    this.calls.get(podUid)?.abort(new Error("deadline"));
    this.calls.delete(podUid);
  }

  restart({ loseFile = false } = {}) {
    for (const podUid of [...this.calls.keys()]) this.abortCall(podUid);
    this.cleared.clear();
    for (const claim of this.held.values()) claim.prepared = false;
    if (!loseFile) return;
    this.held.clear();
    this.acknowledged.clear();
  }

  #call(podUid: string, work: (signal: AbortSignal) => Promise<void>) {
    const call = new AbortController();
    this.calls.set(podUid, call);
    const over = () => void (this.calls.get(podUid) === call && this.calls.delete(podUid));
    work(call.signal).then(over, over);
  }
}
