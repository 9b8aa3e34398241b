import type { Device } from "../../model/device.ts";
import type { Reason } from "../../model/reasons.ts";
import type { EnforcementMode } from "../../model/resource.ts";

export interface PublicationInputs {
  readonly devices: readonly Device[];
  readonly registered: boolean;
  readonly cordoned: boolean;
  readonly enforcement: EnforcementMode;
  /** Why the files of a new claim could not be written. */
  readonly writeObstacle?: string;
  readonly nri: { readonly ready: boolean; readonly reason: Reason; readonly message: string };
}

export interface Publication {
  /** Absent to leave the published slices as they are. */
  readonly devices?: readonly Device[];
  /** Why nothing is published. */
  readonly withheld?: { readonly reason: Reason; readonly message: string };
}

/** What the scheduler may allocate from. A restart or a short gap changes nothing, so it wipes no slice. */
export function choosePublication({
  devices,
  registered,
  cordoned,
  enforcement,
  nri,
  writeObstacle,
}: PublicationInputs): Publication {
  if (cordoned) {
    const message = "The agent is cordoned, by `nodealloc cordon` or its configuration, and takes no new claims";
    return { devices: [], withheld: { reason: "Cordoned", message } };
  }
  if (writeObstacle) return { devices: [], withheld: { reason: "WriteFailed", message: writeObstacle } };
  if (enforcement === "required" && !nri.ready) {
    return nri.reason === "NriConnecting"
      ? {}
      : { devices: [], withheld: { reason: nri.reason, message: nri.message } };
  }
  return registered ? { devices: devices.filter(({ fault }) => !fault) } : {};
}
