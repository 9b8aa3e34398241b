import type { ObjectRef } from "../../src/model/cluster.ts";
import type { AgentProcess, Machine } from "./agent-process.ts";
import { NAMESPACE } from "./control-plane.ts";

interface Held extends ObjectRef {
  readonly pods: Set<string>;
  devices: string[];
  prepared: boolean;
  unpreparing?: boolean;
}

interface Unprepare {
  readonly uid: string;
  /** The agent may keep the claim, since during the call a pod ran on it or the agent could not tell. */
  mayBeKept: boolean;
}

const refOf = ({ uid, namespace, name }: ObjectRef) => ({ uid, namespace, name });

/** Kubelet's DRA manager: it keys claims by name, prepares each once, and unprepares after its last pod. */
export class Kubelet {
  readonly held = new Map<string, Held>();
  /** The claims for which the agent has answered a prepare and has not been asked to unprepare. */
  readonly acknowledged = new Set<string>();
  /** Pods whose claim has been prepared for their next sandbox. */
  readonly cleared = new Set<string>();
  /** Calls under way, by pod; aborting one is its deadline passing. */
  readonly calls = new Map<string, AbortController>();
  /** Those that the agent has not answered yet. Several can concern one claim. */
  readonly unprepares = new Set<Unprepare>();
  onUnprepared: (unprepare: Unprepare) => void = () => {};

  constructor(private readonly machine: Machine) {
    machine.kubeletFile = () => [...this.held.values()].map((claim) => ({ ...claim, podUids: [...claim.pods] }));
  }

  /** One call for all of the pod's claims that are not prepared yet. */
  prepare(agent: AgentProcess, podUid: string) {
    const claims = this.machine.api.sharesOf.get(podUid).map(({ claimName: name, claimUid: uid }) => {
      const fresh = { uid, namespace: NAMESPACE, name, pods: new Set<string>(), devices: [], prepared: false };
      const claim: Held = this.held.get(name) ?? fresh;
      return claim.uid === uid && !claim.unpreparing ? claim : undefined;
    });
    if (claims.includes(undefined)) return;
    for (const claim of claims) this.held.set(claim.name, claim).get(claim.name).pods.add(podUid);
    const wanted = claims.filter(({ prepared }) => !prepared);
    if (wanted.length === 0) {
      this.cleared.add(podUid);
      return;
    }
    this.#call(podUid, async (signal) => {
      const answers = await Promise.allSettled(wanted.map((claim) => agent.manager.prepare(refOf(claim), signal)));
      if (signal.aborted || answers.some(({ status }) => status === "rejected")) return;
      // It fails a call whose claim it has unprepared meanwhile.
      if (claims.some((claim) => claim.unpreparing)) return;
      wanted.forEach((claim, at) => {
        Object.assign(claim, { prepared: true, devices: answers[at].value.grants.map(({ device }) => device) });
        this.acknowledged.add(claim.uid);
      });
      this.cleared.add(podUid);
    });
  }

  /** One claim of a pod whose sandbox has stopped. */
  unprepare(agent: AgentProcess, podUid: string) {
    const claim = this.claimOf(podUid);
    this.cleared.delete(podUid);
    if (claim.pods.size > 1) claim.pods.delete(podUid);
    else this.unprepareClaim(agent, claim, podUid);
  }

  unprepareClaim(agent: AgentProcess, claim: Held, podUid: string) {
    this.abortCall(podUid);
    Object.assign(claim, { prepared: false, unpreparing: true });
    this.acknowledged.delete(claim.uid);
    const unprepare = { uid: claim.uid, mayBeKept: false };
    this.unprepares.add(unprepare);
    this.#call(podUid, async (signal) => {
      await agent.manager.unprepare(refOf(claim)).finally(() => this.unprepares.delete(unprepare));
      this.onUnprepared(unprepare);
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
