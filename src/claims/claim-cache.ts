import type { ClaimInfo } from "../model/claim-info.ts";
import type { ObjectName } from "../model/cluster.ts";
import { deepFreeze } from "../support/json-values.ts";
import { qualifiedName } from "../support/names.ts";
import { SetIndex } from "../support/set-index.ts";
import type { Entry, HeldEntry, UnknownEntry } from "./claim-state.ts";

/** One entry for each claim, by UID, name and pod. It keeps the ledger in step. */
export class ClaimCache {
  readonly ledger = new Ledger();
  readonly #entries = new Map<string, Entry>();
  readonly #byName = new SetIndex<Entry>();
  readonly #byPod = new SetIndex<HeldEntry>();
  readonly #held = new Set<HeldEntry>();
  readonly #unknown = new Set<UnknownEntry>();

  constructor(private readonly changed: (uid: string) => void) {}

  get heldCount(): number {
    return this.#held.size;
  }

  get(uid: string): Entry | undefined {
    return this.#entries.get(uid);
  }

  getHeld(uid: string): HeldEntry | undefined {
    const entry = this.get(uid);
    return entry?.info && entry;
  }

  all(): Entry[] {
    return [...this.#entries.values()];
  }

  held(): HeldEntry[] {
    return [...this.#held];
  }

  unknown(): UnknownEntry[] {
    return [...this.#unknown];
  }

  /** More than one while a claim that was deleted and made again waits for its unprepare. */
  named(name: ObjectName): Entry[] {
    return [...this.#byName.get(qualifiedName(name))];
  }

  ofPod(podUid: string): HeldEntry[] {
    return [...this.#byPod.get(podUid)];
  }

  /** Takes the result of a transition. A free claim with nothing to remember is not kept. */
  set<Next extends Entry>(next: Next): Next {
    const { uid } = next.claim;
    const before = this.#entries.get(uid);
    if (before === next) return next;
    if (before) this.#index(before, "delete");
    if (next.state === "Free" && !next.tombstone && !next.dirty && !next.refusedTo) {
      this.#entries.delete(uid);
    } else {
      this.#index(deepFreeze(next), "add");
      this.#entries.set(uid, next);
    }
    this.changed(uid);
    return next;
  }

  #index(entry: Entry, action: "add" | "delete"): void {
    this.#byName[action](qualifiedName(entry.claim), entry);
    if (entry.state === "Unknown") this.#unknown[action](entry);
    if (!entry.info) return;
    this.#held[action](entry);
    for (const pod of entry.info.pods) this.#byPod[action](pod.uid, entry);
    this.ledger[action](entry.info);
  }
}

export type Amounts = Record<string, bigint>;

/** What a claim takes from each device. A claim can hold one device several times. */
export function chargesOf(claim: ClaimInfo): Map<string, Amounts> {
  const charges = new Map<string, Amounts>();
  for (const grant of claim.grants) {
    if (!grant.adminAccess) charges.set(grant.device, sum(charges.get(grant.device) ?? {}, grant.amounts, 1n));
  }
  return charges;
}

function sum(base: Readonly<Amounts>, amounts: Readonly<Amounts>, sign: bigint): Amounts {
  const result = { ...base };
  for (const [name, amount] of Object.entries(amounts)) result[name] = (result[name] ?? 0n) + sign * amount;
  return result;
}

/** Who holds how much of each device. Never stored: it follows from the claims. */
class Ledger {
  readonly #holders = new SetIndex<ClaimInfo>();
  readonly #allocated = new Map<string, Readonly<Amounts>>();

  add(claim: ClaimInfo): void {
    for (const [device, amounts] of chargesOf(claim)) {
      this.#holders.add(device, claim);
      this.#allocated.set(device, Object.freeze(sum(this.allocated(device), amounts, 1n)));
    }
  }

  /** Takes the very object that was added. */
  delete(claim: ClaimInfo): void {
    for (const [device, amounts] of chargesOf(claim)) {
      this.#holders.delete(device, claim);
      if (this.#holders.get(device).size === 0) this.#allocated.delete(device);
      else this.#allocated.set(device, Object.freeze(sum(this.allocated(device), amounts, -1n)));
    }
  }

  allocated(device: string): Readonly<Amounts> {
    return this.#allocated.get(device) ?? {};
  }

  holders(device: string): ClaimInfo[] {
    return [...this.#holders.get(device)];
  }

  devicesInUse(): string[] {
    return this.#holders.keys();
  }
}
