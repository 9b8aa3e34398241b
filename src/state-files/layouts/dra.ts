import { type Decoded, type GoType, map, named, pointer, slice, string, struct } from "../go/types.ts";
import type { DraClaim, DraDevice } from "../reading.ts";
import { CLAIM, claim127, claim128, claim130, identity, viewOldClaim } from "./dra-before-1.31.ts";
import { checksumField, envelopeLayout, type Layout, structLayout } from "./layout.ts";

const API_VERSION = "checkpoint.dra.kubelet.k8s.io/v1";

const location = { PoolName: ["PoolName", string], DeviceName: ["DeviceName", string] } as const;
const use = { RequestNames: ["RequestNames", slice(string)], CDIDeviceIDs: ["CDIDeviceIDs", slice(string)] } as const;

const device131 = struct("state.Device", { ...location, ...use });
const driver131 = struct("state.DriverState", { Devices: ["Devices", slice(device131)] });
const claim131 = struct(CLAIM, { ...identity, DriverState: ["DriverState", map(string, driver131)] });

const device135 = struct("state.Device", { ...location, ShareID: ["ShareID", pointer(string)], ...use });
const driver135 = struct("state.DriverState", {
  Devices: ["Devices", slice(device135)],
  SkipNodeOperations: ["skipNodeOperations?", slice(string)],
});

/** The claims of any generation from 1.31 on decode as this one. */
export const newestClaim = struct(CLAIM, { ...identity, DriverState: ["DriverState", map(string, driver135)] });
export type StoredClaim = Decoded<typeof newestClaim>;

export interface DraLayout extends Layout {
  readonly claim: GoType;
  claimsOf(content: unknown): readonly unknown[];
  contentOf(claims: readonly unknown[]): unknown;
}

export const DRA_LAYOUTS: readonly DraLayout[] = [
  bare("1.27", claim127, viewOldClaim),
  bare("1.28", claim128, viewOldClaim),
  bare("1.30", claim130, viewOldClaim),
  bare("1.31", claim131, viewClaim),
  enveloped("1.32", claim131),
  enveloped("1.35", newestClaim),
];

function bare<C>(generation: string, claim: GoType<C>, viewOf: (claim: C) => DraClaim): DraLayout {
  const content = struct("state.DRAManagerCheckpoint", {
    Version: ["version", string],
    Entries: ["entries?", named("state.ClaimInfoStateList", slice(claim))],
    Checksum: checksumField,
  });
  const claimsOf = (root: Decoded<typeof content>): readonly C[] => root.Entries ?? [];
  const layout = structLayout(
    { generation, content, view: (root) => ({ kind: "dra", claims: claimsOf(root).map(viewOf) }) },
    { Version: "v1" },
  );
  const contentOf = (Entries: readonly unknown[]): unknown => ({ Version: "v1", Entries, Checksum: 0n });
  return Object.assign(layout, { claim, claimsOf, contentOf });
}

function enveloped<C extends Viewable>(generation: string, claim: GoType<C>): DraLayout {
  const content = struct("state.CheckpointData", {
    Kind: ["kind", string],
    APIVersion: ["apiVersion", string],
    List: ["ClaimInfoStateList", slice(claim)],
  });
  const claimsOf = (root: Decoded<typeof content>): readonly C[] => root.List ?? [];
  const layout = envelopeLayout({
    generation,
    content,
    view: (root) => ({ kind: "dra", claims: claimsOf(root).map(viewClaim) }),
  });
  const contentOf = (List: readonly unknown[]): unknown => ({ Kind: "DRACheckpoint", APIVersion: API_VERSION, List });
  return Object.assign(layout, { claim, claimsOf, contentOf });
}

type Viewable = Decoded<typeof claim131>;

export function viewClaim(claim: Viewable): DraClaim {
  const devices = [...(claim.DriverState ?? [])].flatMap(([driver, { Devices }]) =>
    (Devices ?? []).map((device) => viewDevice(driver, device)),
  );
  return {
    uid: claim.ClaimUID,
    namespace: claim.Namespace,
    name: claim.ClaimName,
    podUids: [...(claim.PodUIDs?.keys() ?? [])],
    drivers: [...(claim.DriverState?.keys() ?? [])],
    devices,
    cdiIds: [...new Set(devices.flatMap((device) => device.cdiIds))],
  };
}

function viewDevice(driver: string, device: Decoded<typeof device131> & { ShareID?: string | null }): DraDevice {
  return {
    driver,
    pool: device.PoolName,
    name: device.DeviceName,
    ...(device.ShareID ? { shareId: device.ShareID } : {}),
    requests: device.RequestNames ?? [],
    cdiIds: device.CDIDeviceIDs ?? [],
  };
}
