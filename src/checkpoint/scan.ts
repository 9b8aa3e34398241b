import { join } from "node:path";
import { messageOf } from "../errors.ts";
import { type Decoded, decodeRecord } from "./codec.ts";
import type { Disk } from "./disk.ts";
import { type ClaimRecord, FORMAT_VERSION } from "./record.ts";

export interface RecordOwner {
  /** Absent to accept any node's records, as when reading a copy. */
  readonly node?: string;
  readonly driver: string;
}

export interface BadRecord {
  readonly uid: string;
  readonly path: string;
  readonly kind: "damaged" | "foreign" | "newer";
  readonly cause: string;
}

export interface Scan {
  readonly records: readonly ClaimRecord[];
  readonly bad: readonly BadRecord[];
}

export const RECORD_SUFFIX = ".json";

function faultOf(decoded: Decoded, uid: string, owner: RecordOwner): Pick<BadRecord, "kind" | "cause"> | undefined {
  if (decoded.kind === "damaged") return decoded;
  if (decoded.kind === "newer") {
    const cause = `it has format version ${decoded.formatVersion}, and this release reads up to ${FORMAT_VERSION}`;
    return { kind: "newer", cause };
  }
  const { node, driver, claim } = decoded.record;
  if (driver !== owner.driver) return { kind: "foreign", cause: `it belongs to driver ${JSON.stringify(driver)}` };
  if (node !== (owner.node ?? node)) return { kind: "foreign", cause: `it belongs to node ${JSON.stringify(node)}` };
  if (claim.uid !== uid) return { kind: "foreign", cause: `it holds claim ${JSON.stringify(claim.uid)}` };
  return undefined;
}

/** Reads every record of a `claims` directory, and changes nothing. Throws when the directory cannot be listed. */
export async function scanRecords(disk: Disk, directory: string, owner: RecordOwner): Promise<Scan> {
  const records: ClaimRecord[] = [];
  const bad: BadRecord[] = [];
  const names = (await disk.list(directory)).filter((name) => name.endsWith(RECORD_SUFFIX)).sort();
  for (const name of names) {
    const uid = name.slice(0, -RECORD_SUFFIX.length);
    const path = join(directory, name);
    const decoded = await disk
      .read(path)
      .then(decodeRecord, (error): Decoded => ({ kind: "damaged", cause: `it cannot be read: ${messageOf(error)}` }));
    const fault = faultOf(decoded, uid, owner);
    if (fault) bad.push({ uid, path, ...fault });
    else if (decoded.kind === "good") records.push(decoded.record);
  }
  return { records, bad };
}
