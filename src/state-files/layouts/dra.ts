import {
  custom,
  type Decoded,
  EMBEDDED,
  emptyStruct,
  type GoType,
  map,
  named,
  pointer,
  type StructOf,
  slice,
  string,
  struct,
  uint8,
} from "../go/types.ts";
import type { DraClaim, DraDevice } from "../reading.ts";
import { checksumField, envelopeLayout, type Layout, structLayout } from "./layout.ts";

/** The fields that claims have in every generation. */
const identity = {
  ClaimUID: ["ClaimUID", named("types.UID", string)],
  ClaimName: ["ClaimName", string],
  Namespace: ["Namespace", string],
  PodUIDs: ["PodUIDs", named("sets.Set[string]", map(string, emptyStruct))],
} as const;

function viewIdentity({ ClaimUID, Namespace, ClaimName, PodUIDs }: StructOf<typeof identity>) {
  return { uid: ClaimUID, namespace: Namespace, name: ClaimName, podUids: [...(PodUIDs?.keys() ?? [])] };
}

/** Kept, and hashed, as the exact bytes of its JSON. */
const rawExtension = custom<string>({
  zero: "null",
  fromJson: (source) => source,
  toJson: (source) => source,
  size: (source) => source.length,
  inMemory: struct("runtime.RawExtension", {
    Raw: ["-", slice(uint8)],
    Object: ["-", named("runtime.Object", slice(uint8))],
  }),
  expand: (source) => ({ Raw: source === "null" ? null : [...Buffer.from(source)], Object: null }),
});

const namedResource = struct("v1alpha2.NamedResourcesAllocationResult", { Name: ["name", string] });
const model = struct("v1alpha2.AllocationResultModel", { NamedResources: ["namedResources?", pointer(namedResource)] });

const result = struct("v1alpha2.DriverAllocationResult", {
  VendorRequestParameters: ["vendorRequestParameters", rawExtension],
  AllocationResultModel: [EMBEDDED, model],
});

const structuredData = struct("v1alpha2.StructuredResourceHandle", {
  VendorClassParameters: ["vendorClassParameters", rawExtension],
  VendorClaimParameters: ["vendorClaimParameters", rawExtension],
  NodeName: ["nodeName?", string],
  Results: ["results", slice(result)],
});

const HANDLE = "v1alpha2.ResourceHandle";
const opaqueHandle = { DriverName: ["driverName?", string], Data: ["data?", string] } as const;
const head = { DriverName: ["DriverName", string], ClassName: ["ClassName", string], ...identity } as const;
const CDIDevices = ["CDIDevices", map(string, slice(string))] as const;

const CLAIM = "state.ClaimInfoState";
const claim127 = struct(CLAIM, { ...head, CDIDevices });
const claim128 = withHandles(struct(HANDLE, opaqueHandle));
const claim130 = withHandles(
  struct(HANDLE, { ...opaqueHandle, StructuredData: ["structuredData?", pointer(structuredData)] }),
);

type OldClaim = Decoded<typeof claim127> & { readonly ResourceHandles?: readonly { DriverName: string }[] | null };

function withHandles(handle: GoType<{ DriverName: string }>): GoType<OldClaim> {
  return struct(CLAIM, { ...head, ResourceHandles: ["ResourceHandles", slice(handle)], CDIDevices });
}

function viewOldClaim(claim: OldClaim): DraClaim {
  const ofHandles = (claim.ResourceHandles ?? []).map((handle) => handle.DriverName);
  const drivers = new Set([claim.DriverName, ...ofHandles, ...(claim.CDIDevices?.keys() ?? [])]);
  // Kubelet names each annotation after the claim's driver, whichever plugin returned the IDs.
  const key = `cdi.k8s.io/${claim.DriverName}_${claim.ClaimUID.replaceAll("/", "_")}`;
  const cdiIds = [...(claim.CDIDevices?.values() ?? [])].flatMap((ids) => ids ?? []);
  return {
    ...viewIdentity(claim),
    drivers: [...drivers].filter((driver) => driver !== ""),
    devices: [],
    cdiIds,
    legacy: { className: claim.ClassName, annotations: cdiIds.length > 0 ? { [key]: cdiIds.join(",") } : {} },
  };
}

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
  return { ...layout, claim, claimsOf, contentOf };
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
  return { ...layout, claim, claimsOf, contentOf };
}

type Viewable = Decoded<typeof claim131>;

export function viewClaim(claim: Viewable): DraClaim {
  const devices = [...(claim.DriverState ?? [])].flatMap(([driver, { Devices }]) =>
    (Devices ?? []).map((device) => viewDevice(driver, device)),
  );
  return {
    ...viewIdentity(claim),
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
