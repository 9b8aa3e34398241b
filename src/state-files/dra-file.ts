import { invalid, NodeallocError } from "../support/errors.ts";
import { slice } from "./go/types.ts";
import { encode } from "./go/write.ts";
import { DRA_LAYOUTS, type DraLayout, newestClaim, type StoredClaim } from "./layouts/dra.ts";
import { convert } from "./layouts/layout.ts";
import { StateFile } from "./read.ts";
import type { DraClaim, DraDevice } from "./reading.ts";

const READ_ONLY = new NodeallocError("unsupported", "DRA files from before 1.31 are read and verified only");

/** A whole `dra_manager_state` of generation 1.31 or later. One without a place for share IDs leaves them out. */
export function writeDraFile(claims: readonly DraClaim[], generation = "1.35"): string {
  const layout = DRA_LAYOUTS.find((each) => each.generation === generation);
  if (!layout) throw new RangeError(`there is no DRA generation ${generation}`);
  return layout.write(layout.contentOf(inGenerationOf(layout, claims)));
}

/** Adds claims to an intact file. Of a claim that it has already, only the pods are added. */
export function extendDraFile(text: string, claims: readonly DraClaim[], kubeletMinor?: number): string {
  const file = new StateFile(Buffer.from(text));
  const part = file.part();
  if (part instanceof NodeallocError) throw part;
  const own = part.opened.layout as DraLayout;
  const stored = own.claimsOf(part.opened.value) as readonly StoredClaim[];
  // Without claims, a file is the same in several generations and says little of its reader.
  if (stored.length === 0) return writeDraFile(claims, generationToWrite(file, kubeletMinor));
  if (isReadOnly(own)) throw READ_ONLY;
  const added = new Map(claims.map((claim) => [claim.uid, claim]));
  const kept = stored.map((claim) => {
    const pods = added.get(claim.ClaimUID)?.podUids.map((uid): [string, object] => [uid, {}]);
    added.delete(claim.ClaimUID);
    return pods ? { ...claim, PodUIDs: new Map([...(claim.PodUIDs ?? []), ...pods]) } : claim;
  });
  return own.write(own.contentOf([...kept, ...inGenerationOf(own, [...added.values()])]));
}

/** For a file that replaces `old`. Throws if its kubelet may be older than 1.31. */
export function generationToWrite(old: StateFile, kubeletMinor: number | undefined): string {
  if (kubeletMinor === undefined) {
    // Every kubelet from 1.31 on reads the newest generation, and skips the keys that it does not know.
    if (!/"version"\s*:/.test(old.text)) return "1.35";
    throw invalid("a kubelet from before 1.31 wrote this file: add --kubelet-version");
  }
  if (kubeletMinor < 31) throw READ_ONLY;
  return kubeletMinor >= 35 ? "1.35" : "1.32";
}

function inGenerationOf(layout: DraLayout, claims: readonly DraClaim[]): readonly unknown[] {
  return convert(encode(slice(newestClaim), claims.map(storedClaim)), slice(layout.claim)).value ?? [];
}

function storedClaim(claim: DraClaim): StoredClaim {
  const stored = (device: DraDevice) => ({
    PoolName: device.pool,
    DeviceName: device.name,
    ShareID: device.shareId ?? null,
    RequestNames: nilIfEmpty(device.requests),
    CDIDeviceIDs: nilIfEmpty(device.cdiIds),
  });
  const stateOf = (driver: string) => ({
    Devices: nilIfEmpty(claim.devices.filter((device) => device.driver === driver).map(stored)),
    SkipNodeOperations: null,
  });
  const drivers = [...claim.drivers, ...claim.devices.map((device) => device.driver)];
  return {
    ClaimUID: claim.uid,
    ClaimName: claim.name,
    Namespace: claim.namespace,
    PodUIDs: new Map(claim.podUids.map((uid) => [uid, {}])),
    DriverState: new Map(drivers.map((driver) => [driver, stateOf(driver)])),
  };
}

function nilIfEmpty<T>(items: readonly T[]): readonly T[] | null {
  return items.length > 0 ? items : null;
}

/** DRA files from before 1.31 lack the devices' names. */
export function isReadOnly({ generation }: Pick<DraLayout, "generation">): boolean {
  return ["1.27", "1.28", "1.30"].includes(generation);
}
