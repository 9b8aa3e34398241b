import { NodeallocError } from "../errors.ts";
import { encode } from "./go/encode.ts";
import { slice } from "./go/types.ts";
import { DRA_LAYOUTS, type DraLayout, newestClaim, type StoredClaim } from "./layouts/dra.ts";
import { convert } from "./layouts/layout.ts";
import type { DraClaim, DraDevice } from "./reading.ts";
import { StateFile } from "./state-file.ts";

/** A whole `dra_manager_state` of generation 1.31 or later. One without a place for share IDs leaves them out. */
export function writeDraFile(claims: readonly DraClaim[], generation = "1.35"): string {
  const layout = DRA_LAYOUTS.find((each) => each.generation === generation);
  if (!layout) throw new RangeError(`there is no DRA generation ${generation}`);
  return layout.write(layout.contentOf(inGenerationOf(layout, claims)));
}

/** Adds claims to an intact file of generation 1.31 or later, and leaves its own entries as they are. */
export function extendDraFile(text: string, claims: readonly DraClaim[], kubeletMinor?: number): string {
  const part = new StateFile(Buffer.from(text)).part();
  if (part instanceof NodeallocError) throw part;
  const own = part.opened.layout as DraLayout;
  const stored = own.claimsOf(part.opened.value);
  // Without claims, a file is the same in several generations and says nothing of its reader.
  if (stored.length === 0) return writeDraFile(claims, generationFor(own.wrapping === "struct" ? 31 : kubeletMinor));
  return own.write(own.contentOf([...stored, ...inGenerationOf(own, claims)]));
}

/** A file without claims, to take the place of a damaged one. Throws if its kubelet may be older than 1.31. */
export function freshDraFile(damaged: StateFile, kubeletMinor: number | undefined): string {
  if (kubeletMinor === undefined && /^\s*\{\s*"version"/.test(damaged.text)) {
    throw new NodeallocError("invalid", "a kubelet from before 1.32 wrote this file: add --kubelet-version");
  }
  if (kubeletMinor !== undefined && kubeletMinor < 31) {
    throw new NodeallocError("unsupported", "DRA files from before 1.31 are read and verified only");
  }
  return writeDraFile([], generationFor(kubeletMinor));
}

/** Every kubelet from 1.32 on reads the newest generation, and skips the keys that it does not know. */
function generationFor(kubeletMinor = Number.POSITIVE_INFINITY): string {
  return kubeletMinor >= 35 ? "1.35" : kubeletMinor >= 32 ? "1.32" : "1.31";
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
