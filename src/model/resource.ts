import type { ClaimInfo, Grant } from "./claim-info.ts";
import { chargedGrants } from "./claim-info.ts";
import type { AllocatedDevice, PodView } from "./cluster.ts";
import type { Device, Finding, Inventory } from "./device.ts";
import type { Enforcer } from "./enforcer.ts";
import type { LiveSandbox } from "./sandbox.ts";
import type { Figures, MeasuredPod, Measurement } from "./usage.ts";

export type EnforcementMode = "required" | "bestEffort" | "none";

/** What the node holds besides the claim being looked at. The lists are built on demand. */
export interface Allocations {
  /** The other claims, on any device. */
  claims(): readonly ClaimInfo[];
  /** The other claims that hold a share of this device. */
  claimsOn(device: string): readonly ClaimInfo[];
  /** This node's unfinished pods, with or without claims. */
  pods(): readonly PodView[];
}

/** One kind of thing that the driver grants. */
export interface Resource {
  /** Stored in each grant, so fixed once released. The resource may keep files in `<state-dir>/<name>`. */
  readonly name: string;
  /** Whether several running pods may use one claim on it. */
  readonly sharedByPods: boolean;
  /** The `kind` and the keys of its opaque parameters. No other resource is shown them. */
  readonly parameters?: { readonly kind: string; readonly keys: readonly string[] };

  /** Reads today's hardware. Throws when that cannot be read: unreadable is not empty. */
  discover(allocations: Allocations): Promise<Inventory>;
  /**
   * Checks a device's amounts and parameters, and returns the grant's details, which are stored and shown to the
   * container. Keys are lowerCamelCase. Pure; throws `invalid`.
   */
  describe(device: Device, allocated: AllocatedDevice, amounts: Grant["amounts"]): Grant["details"];
  /**
   * Checks what the ledger cannot, for a new claim that the ledger has room for. Synchronous, so that nothing
   * changes between the check and the charge. Throws `shortage` where waiting could help.
   */
  admit(claim: ClaimInfo, allocations: Allocations): void;
  /**
   * Picks what an admitted claim gets of its devices, such as which CPUs. Returns more details for each of the claim's
   * charged grants of this resource. Throws `shortage` when nothing fits.
   */
  choose?(claim: ClaimInfo, allocations: Allocations): readonly Grant["details"][];
  /** Reads from the kernel what `choose` once returned, for pods that run on a claim whose record is lost. */
  recover?(
    claim: ClaimInfo,
    pods: readonly LiveSandbox[],
    allocations: Allocations,
  ): readonly Grant["details"][] | undefined;
  /** What is wrong with claims already granted, such as pages that ordinary pods have since requested too. */
  review(allocations: Allocations): readonly Finding[];
  /** Reads what these pods use of their claims, and changes nothing. It runs beside any other call. */
  measure?(pods: readonly MeasuredPod[]): Promise<readonly Measurement[]>;
  /** What any pod uses in all, and how long it has waited. Its claims show the waiting too. */
  measureUse?(pod: LiveSandbox): Figures;
  measureWaiting?(pod: LiveSandbox): Figures;
  /** What all its users take of a device, by capacity: as `size`, or as a counter such as `cpus_total`. */
  measureDevice?(device: Device): Figures;

  readonly enforcer: Enforcer;
}

/** The claims on the device of any of these, each once. */
export function claimsOnAny(allocations: Allocations, pools: readonly { readonly device: string }[]): ClaimInfo[] {
  const claims = pools.flatMap(({ device }) => allocations.claimsOn(device));
  return [...new Map(claims.map((claim) => [claim.uid, claim])).values()];
}

/** The resource, if any, that keeps a claim to one running pod at a time. */
export function exclusiveResourceOf(claim: ClaimInfo, resources: readonly Resource[]): Resource | undefined {
  return resources.find(({ name, sharedByPods }) => !sharedByPods && chargedGrants(claim, name).length > 0);
}
