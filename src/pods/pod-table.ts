import { isDeepStrictEqual } from "node:util";
import type { ClaimInfo } from "../model/claim-info.ts";
import type { LiveSandbox, Sandbox } from "../model/sandbox.ts";
import { SetIndex } from "../support/set-index.ts";
import { Pod, type PodState } from "./pod.ts";

export interface PodListener {
  /** The runtime has listed its sandboxes, so no pod is `unknown` any more. */
  synchronized(): void;
  ended(pod: Pod): void;
}

/** Every sandbox and container on the node, with or without claims. It is what the runtime has said, and no more. */
export class PodTable {
  readonly #bySandbox = new Map<string, Pod>();
  readonly #byUid = new Map<string, Pod>();
  /** By claim UID, in order of arrival. */
  readonly #users = new SetIndex<Pod>();
  readonly #listeners: PodListener[] = [];
  #synchronized = false;

  get synchronized(): boolean {
    return this.#synchronized;
  }

  stateOf(podUid: string): PodState {
    return this.#synchronized ? (this.byUid(podUid)?.state ?? "gone") : "unknown";
  }

  /** Ends those of `pods` whose sandbox has gone without an event from the runtime. It looks at the file system. */
  endVanished(pods: readonly Pod[] = this.all()): void {
    for (const pod of pods) if (pod.state !== "gone" && pod.hasVanished) this.end(pod);
  }

  byUid(podUid: string): Pod | undefined {
    return this.#byUid.get(podUid);
  }

  bySandbox(id: string): Pod | undefined {
    return this.#bySandbox.get(id);
  }

  all(): Pod[] {
    return [...this.#bySandbox.values()];
  }

  usersOf(claimUid: string): Pod[] {
    return [...this.#users.get(claimUid)];
  }

  subscribe(listener: PodListener): void {
    this.#listeners.push(listener);
  }

  /** Replaces the table's content with the runtime's list. */
  synchronize(sandboxes: readonly LiveSandbox[]): void {
    const listed = new Set(sandboxes.map(({ sandbox }) => sandbox.id));
    for (const pod of this.all()) if (!listed.has(pod.sandbox.id)) this.end(pod);
    // Should a pod have two sandboxes, the one with containers comes last and stays.
    for (const { sandbox, containers } of sandboxes.toSorted((a, b) => a.containers.length - b.containers.length)) {
      const pod = this.add(sandbox);
      pod.sandbox = sandbox;
      pod.replaceContainers(containers);
    }
    this.#synchronized = true;
    for (const listener of this.#listeners) listener.synchronized();
  }

  /** Every pod is `unknown` until the next `synchronize`. */
  disconnect(): void {
    this.#synchronized = false;
  }

  /** Returns the sandbox's pod, new or not. A pod's earlier sandbox ends. */
  add(sandbox: Sandbox): Pod {
    const known = this.#byUid.get(sandbox.pod.uid);
    if (known?.sandbox.id === sandbox.id) return known;
    if (known) this.end(known);
    const pod = new Pod(sandbox);
    this.#bySandbox.set(sandbox.id, pod);
    this.#byUid.set(sandbox.pod.uid, pod);
    return pod;
  }

  /** The pod keeps its own list of claims, for removing their limits. */
  end(pod: Pod): void {
    pod.state = "gone";
    this.#bySandbox.delete(pod.sandbox.id);
    this.#byUid.delete(pod.sandbox.pod.uid);
    for (const uid of pod.claims.keys()) this.#users.delete(uid, pod);
    for (const listener of this.#listeners) listener.ended(pod);
  }

  bind(pod: Pod, claims: readonly ClaimInfo[]): void {
    for (const claim of pod.state === "gone" ? [] : claims) {
      const before = pod.claims.get(claim.uid);
      if (before !== claim && !isDeepStrictEqual(before?.grants, claim.grants)) pod.generation++;
      pod.claims.set(claim.uid, claim);
      this.#users.add(claim.uid, pod);
    }
  }

  unbind(claimUid: string): void {
    for (const pod of this.usersOf(claimUid)) {
      this.#users.delete(claimUid, pod);
      pod.claims.delete(claimUid);
      pod.statuses.delete(claimUid);
    }
  }
}
