import { DRIVER } from "../support/names.ts";
import type { WireSlice } from "./wire.ts";

/** The name of both the ValidatingAdmissionPolicy and its binding. */
export const SINGLE_DEVICE_POLICY = "nodealloc-single-device-requests";

export interface ServerVersion {
  readonly major: string;
  /** Some providers append a `+`. */
  readonly minor: string;
  readonly gitVersion: string;
}

function isAtLeast({ major, minor }: ServerVersion, wantedMinor: number): boolean {
  return Number.parseInt(major, 10) > 1 || Number.parseInt(minor, 10) >= wantedMinor;
}

/**
 * The 1.34 scheduler allocates only the first consumable device of a slice, and with one device a slice it crashes on
 * a request for several. It may run one minor version behind the API server.
 */
export function mayHaveSchedulerBug(version: ServerVersion): boolean {
  return !isAtLeast(version, 36);
}

/** To be created as a dry run: with the gate off the write succeeds and the consumable fields vanish. */
export function gateProbe(nodeName: string): object {
  return {
    apiVersion: "resource.k8s.io/v1",
    kind: "ResourceSlice",
    metadata: { generateName: "nodealloc-probe-" },
    spec: {
      driver: DRIVER,
      nodeName,
      pool: { name: nodeName, generation: 1, resourceSliceCount: 1 },
      devices: [{ name: "probe", allowMultipleAllocations: true }],
    },
  };
}

export function isConsumable({ spec }: WireSlice): boolean {
  return spec.devices?.every((device) => device.allowMultipleAllocations) ?? false;
}
