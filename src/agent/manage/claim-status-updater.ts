import type { ClaimStatusWriter } from "../../kube/claim-status-writer.ts";
import type { ClaimInfo } from "../../model/claim-info.ts";
import type { ClaimReader } from "../../model/claim-reader.ts";
import type { EnforcementStatus } from "../../model/enforcer.ts";
import type { RecordEvent } from "../../model/event.ts";

const NOT_ENFORCING: EnforcementStatus = {
  enforced: false,
  reason: "EnforcementOff",
  message: "The agent runs with enforcement: none, so this grant is counted and not enforced",
};
const ADMIN_ACCESS: EnforcementStatus = {
  enforced: false,
  reason: "AdminAccess",
  message: "Admin access is neither charged nor enforced",
};

export interface ClaimStatusUpdaterOptions {
  readonly claims: ClaimReader;
  /** Absent under `enforcement: none`. */
  readonly statusOf?: (claimUid: string) => EnforcementStatus | undefined;
  readonly writer: Pick<ClaimStatusWriter, "set" | "setLast" | "forget">;
  readonly recordEvent: RecordEvent;
}

/** Tells a pod's owner, who may not read NodeAllocations, how their grants are: in the claim's status, and by Events. */
export class ClaimStatusUpdater {
  #faults = new Map<string, string>();

  constructor(private readonly options: ClaimStatusUpdaterOptions) {}

  /** Waits for the first status, so that a claim's usual life costs one write. */
  claimChanged(uid: string): void {
    const { claims, statusOf, writer } = this.options;
    const held = claims.get(uid);
    if (held?.state !== "Prepared") {
      writer.forget(uid);
      return;
    }
    const status = statusOf ? statusOf(uid) : NOT_ENFORCING;
    if (!status && !held.info.grants.every(({ adminAccess }) => adminAccess)) return;
    const devices = held.info.grants.map(({ pool, device, shareId, adminAccess }) => {
      const fault = this.#faults.get(device);
      const { enforced, reason, message } = adminAccess || !status ? ADMIN_ACCESS : status;
      const ready = fault
        ? ({ status: "False", reason: "DeviceUnhealthy", message: fault } as const)
        : ({ status: "True", reason: "AsExpected", message: "The grant is recorded on the node" } as const);
      const conditions = [
        { type: "Ready", ...ready },
        { type: "Enforced", status: enforced ? "True" : "False", reason, message },
      ] as const;
      return { pool, device, shareId, conditions };
    });
    writer.set(held.info, devices);
  }

  /** The claim stays allocated, so its status would otherwise go on saying that it is enforced. */
  releasedByHand(info: ClaimInfo): void {
    const why = { status: "False", reason: "ReleasedByHand", message: "An operator released it on the node" } as const;
    const conditions = ["Ready", "Enforced"].map((type) => ({ type, ...why }));
    this.options.writer.setLast(
      info,
      info.grants.map(({ pool, device, shareId }) => ({ pool, device, shareId, conditions })),
    );
  }

  devicesChanged(): void {
    const { claims } = this.options;
    const before = this.#faults;
    this.#faults = new Map(
      claims.devices().flatMap(({ device }) => (device.fault ? [[device.name, device.fault] as const] : [])),
    );
    for (const { info } of claims.held()) {
      for (const device of new Set(info.grants.map((grant) => grant.device))) {
        const fault = this.#faults.get(device);
        if (fault && !before.has(device))
          this.#warn(info, `Device ${device} of claim ${info.name} is unhealthy: ${fault}`);
      }
      this.claimChanged(info.uid);
    }
  }

  #warn({ namespace, pods }: ClaimInfo, message: string): void {
    for (const { uid, name } of pods) {
      this.options.recordEvent({ type: "Warning", reason: "DeviceUnhealthy", message, pod: { uid, namespace, name } });
    }
  }
}
