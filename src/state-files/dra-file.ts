import { encode } from "./go/encode.ts";
import { slice } from "./go/types.ts";
import { DRA_LAYOUTS, newestClaim, type StoredClaim } from "./layouts/dra.ts";
import { convert } from "./layouts/layout.ts";
import type { DraClaim, DraDevice } from "./reading.ts";

/** A whole `dra_manager_state` of generation 1.31 or later. One without a place for share IDs leaves them out. */
export function writeDraFile(claims: readonly DraClaim[], generation = "1.35"): string {
  const layout = DRA_LAYOUTS.find((each) => each.generation === generation);
  if (!layout) throw new RangeError(`there is no DRA generation ${generation}`);
  const { value } = convert(encode(slice(newestClaim), claims.map(storedClaim)), slice(layout.claim));
  return layout.write(layout.contentOf(value ?? []));
}

export function storedClaim(claim: DraClaim): StoredClaim {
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
