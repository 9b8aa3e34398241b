import type { ObjectRef } from "../model/cluster.ts";
import type { Device } from "../model/device.ts";
import type { Allocations } from "../model/resource.ts";
import { Liveness } from "../pods/liveness.ts";
import { KeyedLock } from "../support/keyed-lock.ts";
import { qualifiedName } from "../support/names.ts";
import { ClaimCache } from "./claim-cache.ts";
import type { DeviceTrace, Ports } from "./ports.ts";

/** What the parts of the core share. Nothing outside this folder sees it. */
export class NodeState {
  readonly cache = new ClaimCache((uid) => this.announce(uid));
  readonly ledger = this.cache.ledger;
  /** Held for every change to a claim, by UID. Tasks do local I/O only, so nothing can hold up an unprepare. */
  readonly lock = new KeyedLock();
  readonly pods: Liveness;
  readonly hardware = new Hardware();
  readonly counters = { rebuilt: 0, evicted: 0, orphansReleased: 0 };
  /** Claims without a record that pods used at the start, until each has been read. Absent until pods are listed. */
  unread: Set<string> | undefined;
  readonly #listeners = new Set<(uid?: string) => void>();

  constructor(readonly ports: Ports) {
    this.pods = new Liveness(ports.pods, ports.cluster, ports.enforcement);
  }

  subscribe(listener: (uid?: string) => void): () => void {
    this.#listeners.add(listener);
    return () => this.#listeners.delete(listener);
  }

  announce(uid?: string): void {
    for (const listener of [...this.#listeners]) listener(uid);
  }

  allocations(exceptUid?: string): Allocations {
    return {
      claims: () => this.cache.held().flatMap(({ info }) => (info.uid === exceptUid ? [] : info)),
      claimsOn: (device) => this.ledger.holders(device).filter((claim) => claim.uid !== exceptUid),
      pods: () => this.ports.cluster.pods().filter((pod) => !pod.finished),
    };
  }

  /** The fields that tie a log line to its claim and pods. */
  about(claim: ObjectRef): Record<string, unknown> {
    const pods = this.cache.getHeld(claim.uid)?.info.pods ?? this.ports.cluster.podsNaming(claim);
    const pod = pods.map(({ name }) => qualifiedName({ namespace: claim.namespace, name })).join(",");
    return { claim: qualifiedName(claim), claimUid: claim.uid, pod };
  }
}

/** Today's devices. */
class Hardware {
  #present = new Map<string, Device>();
  readonly #traces = new Map<string, DeviceTrace>();

  replace(devices: readonly Device[], inUse: readonly string[]): void {
    this.#present = new Map(devices.map((device) => [device.name, device]));
    for (const name of this.#traces.keys()) if (!inUse.includes(name)) this.#traces.delete(name);
    for (const device of devices) this.remember(device);
  }

  remember(device: DeviceTrace): void {
    this.#traces.set(device.name, device);
  }

  get(name: string): Device | undefined {
    return this.#present.get(name);
  }

  /** The present devices, then each of `inUse` that has vanished, with nothing to give. */
  list(inUse: readonly string[]): Device[] {
    const vanished = inUse.flatMap((name) => (this.#present.has(name) ? [] : (this.#traces.get(name) ?? [])));
    return [...this.#present.values(), ...vanished.map(emptied)];
  }
}

function emptied({ name, resource, attributes, capacities }: DeviceTrace): Device {
  const nothing = { total: 0n, systemReserved: 0n, allocatable: 0n, policy: { default: 0n, min: 0n } };
  return {
    name,
    resource,
    attributes,
    capacities: Object.fromEntries(Object.entries(capacities).map(([key, { unit }]) => [key, { unit, ...nothing }])),
    fault: "the device has vanished or is no longer published",
  };
}
