import {
  custom,
  type Decoded,
  EMBEDDED,
  emptyStruct,
  type GoType,
  map,
  named,
  pointer,
  slice,
  string,
  struct,
  uint8,
} from "../go/types.ts";
import type { DraClaim } from "../reading.ts";

/** The fields that claims have in every generation. */
export const identity = {
  ClaimUID: ["ClaimUID", named("types.UID", string)],
  ClaimName: ["ClaimName", string],
  Namespace: ["Namespace", string],
  PodUIDs: ["PodUIDs", named("sets.Set[string]", map(string, emptyStruct))],
} as const;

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

export const CLAIM = "state.ClaimInfoState";
export const claim127 = struct(CLAIM, { ...head, CDIDevices });
export const claim128 = withHandles(struct(HANDLE, opaqueHandle));
export const claim130 = withHandles(
  struct(HANDLE, { ...opaqueHandle, StructuredData: ["structuredData?", pointer(structuredData)] }),
);

type OldClaim = Decoded<typeof claim127> & { readonly ResourceHandles?: readonly { DriverName: string }[] | null };

function withHandles(handle: GoType<{ DriverName: string }>): GoType<OldClaim> {
  return struct(CLAIM, { ...head, ResourceHandles: ["ResourceHandles", slice(handle)], CDIDevices });
}

export function viewOldClaim(claim: OldClaim): DraClaim {
  const byPlugin = [...(claim.CDIDevices ?? [])].map(([plugin, ids]) => ({ plugin, ids: ids ?? [] }));
  const ofHandles = (claim.ResourceHandles ?? []).map((handle) => handle.DriverName);
  const drivers = new Set([claim.DriverName, ...ofHandles, ...byPlugin.map(({ plugin }) => plugin)]);
  // Kubelet names each annotation after the claim's driver, whichever plugin returned the IDs.
  const key = `cdi.k8s.io/${claim.DriverName}_${claim.ClaimUID.replaceAll("/", "_")}`;
  const cdiIds = byPlugin.flatMap(({ ids }) => ids);
  return {
    uid: claim.ClaimUID,
    namespace: claim.Namespace,
    name: claim.ClaimName,
    podUids: [...(claim.PodUIDs?.keys() ?? [])],
    drivers: [...drivers].filter((driver) => driver !== ""),
    devices: [],
    cdiIds,
    legacy: { className: claim.ClassName, annotations: cdiIds.length > 0 ? { [key]: cdiIds.join(",") } : {} },
  };
}
