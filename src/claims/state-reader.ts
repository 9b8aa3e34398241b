import type { AdmissionResult, ClaimReader, DeviceUse, HeldClaim, TroubledClaim } from "../model/claim-reader.ts";
import { claimNamesOf, type ObjectName, refOf, reserves } from "../model/cluster.ts";
import type { Finding } from "../model/device.ts";
import { exclusiveResourceOf } from "../model/resource.ts";
import { qualifiedName } from "../support/names.ts";
import { type Entry, type HeldEntry, isUsable, podUidsOf } from "./claim-state.ts";
import type { NodeState } from "./node-state.ts";

export class StateReader implements ClaimReader {
  constructor(private readonly state: NodeState) {}

  get complete(): boolean {
    return this.state.unread?.size === 0 && this.state.cache.unknown().length === 0;
  }

  get(uid: string): HeldClaim | undefined {
    const entry = this.state.cache.getHeld(uid);
    return entry && this.#show(entry);
  }

  held(): HeldClaim[] {
    return this.state.cache.held().map((entry) => this.#show(entry));
  }

  troubled(): TroubledClaim[] {
    return this.state.cache.all().flatMap((entry): TroubledClaim[] => {
      const { problem } = entry;
      const claim = refOf(entry.claim);
      if (entry.state === "Refused" && problem) return [{ ...claim, state: "Refused", pods: entry.pods, problem }];
      if (entry.state !== "Unknown") return [];
      const pods = entry.podUids.flatMap((uid) => this.state.ports.cluster.pod(uid) ?? []).map(refOf);
      const message = `${entry.cause}; nothing is granted from what it might hold`;
      return [{ ...claim, state: "Unknown", pods, problem: { reason: "RecordLost", message } }];
    });
  }

  protectedUids(): Set<string> {
    const { cache, lock } = this.state;
    return new Set([...[...cache.held(), ...cache.unknown()].map(({ claim }) => claim.uid), ...lock.keys()]);
  }

  devices(): DeviceUse[] {
    const { hardware, ledger } = this.state;
    return hardware.list(ledger.devicesInUse()).map((device) => ({ device, allocated: ledger.allocated(device.name) }));
  }

  admissionOf(podUid: string): AdmissionResult {
    const entries = this.state.cache.ofPod(podUid);
    const pod = this.state.ports.cluster.pod(podUid);
    const unrecorded = (pod ? claimNamesOf(pod) : []).filter(
      ({ name }) => !entries.some(({ info }) => info.name === name),
    );
    const blocker =
      entries.find((entry) => !isUsable(entry)) ?? unrecorded.flatMap((name) => this.#joinedBy(podUid, name))[0];
    const claims = entries.filter(({ state }) => state !== "Unpreparing").map(({ info }) => info);
    return {
      claims,
      ...(blocker && { blocked: whyBlocked(blocker) }),
      ...(pod && { annotations: pod.annotations ?? {} }),
    };
  }

  mayLackRecord(podUid: string): boolean {
    const { cache, ports, unread } = this.state;
    if (!unread || cache.unknown().some(({ podUids }) => podUids.includes(podUid))) return true;
    const pod = unread.size > 0 ? ports.cluster.pod(podUid) : undefined;
    return pod !== undefined && claimNamesOf(pod).some((name) => unread.has(qualifiedName(name)));
  }

  subscribe(listener: (uid?: string) => void): () => void {
    return this.state.subscribe(listener);
  }

  /** Kubelet makes no call for a pod that joins a claim it has prepared, so the pod waits for the watch. */
  #joinedBy(podUid: string, name: ObjectName): Entry[] {
    const view = this.state.ports.cluster.claim(name);
    const mayBeItsClaim = (uid: string): boolean => !(view && view.uid !== uid && reserves(view, podUid));
    return this.state.cache
      .named(name)
      .filter((entry) => (entry.info || entry.state === "Unknown") && mayBeItsClaim(entry.claim.uid));
  }

  #show(entry: HeldEntry): HeldClaim {
    if (entry.state === "Unpreparing") return this.#show(entry.previous);
    const inUse = entry.state === "Reserved" && this.state.anyPodIs(podUidsOf(entry), "admitted", "running");
    const problem = entry.suspicion ?? entry.problem ?? this.#notShareable(entry);
    return { info: entry.info, state: inUse ? "Prepared" : entry.state, ...(problem && { problem }) };
  }

  #notShareable({ info }: HeldEntry): Finding | undefined {
    if (info.pods.length < 2) return undefined;
    const { cluster, resources } = this.state.ports;
    const exclusive = exclusiveResourceOf(info, resources);
    const pods = info.pods.filter(({ uid }) => cluster.pod(uid)?.finished === false).map(({ name }) => name);
    if (!exclusive || pods.length < 2) return undefined;
    return {
      reason: "NotShareable",
      message: `a ${exclusive.name} claim serves one pod at a time, and ${pods.join(", ")} use it`,
    };
  }
}

function whyBlocked(entry: Entry): string {
  const claim = `claim ${qualifiedName(entry.claim)}`;
  if (entry.state === "Unpreparing") return `${claim} is being released`;
  if (entry.state === "Unknown") return `${claim}: its record is being rebuilt (${entry.cause})`;
  return `${claim}: ${(entry.state !== "Prepared" && entry.problem?.message) || "not yet checked for this pod"}`;
}
