import type * as z from "zod";
import type { Logger } from "../support/logger.ts";
import type { Unit } from "../support/quantity.ts";
import type { AmountFlag } from "./amount-flag.ts";
import type { Check, Result } from "./check.ts";
import type { Inventory } from "./device.ts";
import type { RecordEvent } from "./event.ts";
import type { EnforcementMode, Resource } from "./resource.ts";
import type { UsageDefinition } from "./usage.ts";

/** What else on the node hands out the same hardware. Asked each time. */
export interface NodeFacts {
  /** Whether kubelet's memory manager, or its CPU manager, has the static policy. */
  readonly kubeletOwnsMemory: () => boolean;
  readonly kubeletOwnsCpus: () => boolean;
  /** What kubelet lets pods request, in millicores and bytes. Absent until the Node has been read. */
  readonly kubeletAllocatable: () => { readonly cpu: bigint; readonly memory: bigint } | undefined;
  /** The DRA drivers that publish devices of this node. */
  readonly drivers: () => readonly string[];
}

/** What the agent gives every resource. */
export interface ResourceEnvironment extends NodeFacts {
  /** The host's /sys, with its cgroup mounts. */
  readonly sysfsDir: string;
  readonly stateDir: string;
  readonly enforcement: EnforcementMode;
  readonly recordEvent: RecordEvent;
  readonly log: Logger;
}

/** The devices that have one value of the attribute `type`. */
export interface DeviceType {
  readonly type: string;
  readonly unit: Unit;
  /** Many devices of the type do not know their NUMA node, so a claim aligns them only once it has seen some that do. */
  readonly mayLackNumaNode?: boolean;
  /** A pod needs one particular device of the type, wherever that is, so only `set --align` aligns it. */
  readonly alignedOnRequest?: boolean;
  /** How the names of their DeviceClasses begin. */
  readonly classPrefix: string;
  /** What `why` advises when no node has such a device, and when one lacks its NUMA node. */
  readonly hints?: { readonly none?: string; readonly noNumaNode?: string };
  /** Attributes that promise a guarantee, each with what `why` advises when a claim asks for it and no device has it. */
  readonly features?: Readonly<Record<string, string>>;
}

export interface Total {
  readonly granted: bigint;
  readonly allocatable: bigint;
}

/** A node's totals. Each is `undefined` where there is nothing of the kind. */
export interface Totals {
  ofDevices(type: string, capacity: string): Total | undefined;
  /** By the resource's name in the tables of kubelet's memory manager. */
  ofKubelet(resource: RegExp): Total | undefined;
}

/** A field of the NodeAllocation's summary, and its printer column. */
export interface Column {
  readonly name: string;
  readonly field: string;
  readonly description: string;
  readonly unit: Unit;
  /** Shown only by `-o wide`. */
  readonly wide?: boolean;
  total(totals: Totals): Total | undefined;
}

/** All that the rest of the program knows of a resource. */
export interface ResourceDefinition<Settings = unknown> {
  /** The name of its `Resource`, and its key in the configuration. */
  readonly name: string;
  /** Must give defaults for a key that is absent. */
  readonly settings: z.ZodType<Settings>;
  /** Does no I/O. */
  create(settings: Settings, environment: ResourceEnvironment): Resource;

  readonly deviceTypes: readonly DeviceType[];
  /** The DeviceClass that every install has. */
  readonly deviceClass: string;
  readonly columns: readonly Column[];
  /** The dashboard's panel of totals. `devices` is a regular expression for their names, and `unit` is Grafana's. */
  readonly panel: { readonly title: string; readonly unit: string; readonly devices: string };
  readonly flags?: readonly AmountFlag[];
  /** For what its `measure` returns. */
  readonly usage?: UsageDefinition;
  /** What `doctor` checks on a node, by name. */
  nodeChecks(node: { readonly sysfsDir: string }): Readonly<Record<string, Check>>;
  /** Stands in for `discover` in `doctor`. A resource needs it if its `discover` changes more than its `stateDir`. */
  preview?(settings: Settings, environment: ResourceEnvironment): Promise<Inventory>;
  /** What `doctor` says of a policy of one of kubelet's managers that is in the resource's way. */
  checkKubeletPolicy?(manager: "memory" | "cpu", policy: string): Result | undefined;
}
