import { existsSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { decodeRecord } from "../../src/checkpoint/record.ts";
import type { KillPlan } from "./plan.ts";

/** Follows the records of the claims that pods run on, from outside the agent. */
export class RecordWatch {
  /** Claims whose record was missing or invalid under a running pod, through no doing of ours. */
  readonly lost = new Set<string>();
  damages = 0;
  readonly #inUse = new Set<string>();
  readonly #damaged = new Set<string>();

  constructor(private readonly directory: string) {}

  /** Returns what ends the watch. */
  follow(uids: readonly string[]): () => void {
    for (const uid of uids) this.#inUse.add(uid);
    this.check();
    return () => {
      this.check();
      for (const uid of uids) this.#inUse.delete(uid);
    };
  }

  /** False until a damaged record has been rebuilt. */
  isValid(uid: string): boolean {
    const path = this.#pathOf(uid);
    const decoded = existsSync(path) ? decodeRecord(readFileSync(path)) : undefined;
    return decoded?.kind === "good" && decoded.record.claim.grants.length > 0;
  }

  check(): void {
    for (const uid of this.#inUse) {
      if (this.isValid(uid)) this.#damaged.delete(uid);
      else if (!this.#damaged.has(uid)) this.lost.add(uid);
    }
  }

  /** Returns false when no pod runs on a valid record. */
  damage(how: NonNullable<KillPlan["damage"]>): boolean {
    const uid = [...this.#inUse].findLast((each) => this.isValid(each));
    if (!uid) return false;
    const path = this.#pathOf(uid);
    const bytes = readFileSync(path);
    const middle = bytes.length >> 1;
    bytes.writeUInt8(bytes.readUInt8(middle) ^ 1, middle);
    if (how === "remove") rmSync(path);
    else writeFileSync(path, bytes.subarray(0, { empty: 0, truncate: middle, flip: bytes.length }[how]));
    this.#damaged.add(uid);
    this.damages++;
    return true;
  }

  #pathOf(uid: string): string {
    return `${this.directory}/${uid}.json`;
  }
}
