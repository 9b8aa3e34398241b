import { isDeepStrictEqual } from "node:util";
import { ourDevices } from "../../claims/allocation.ts";
import {
  judgeGuarantee,
  judgeUnrecorded,
  offersGuarantee,
  RECORD_LOST,
  RELEASED_BY_HAND,
  selectsGuarantee,
  statusOfGrant,
  storedGuarantee,
  withoutGuarantee,
} from "../../enforcement/claim-status.ts";
import type { Enforcement } from "../../enforcement/enforcement.ts";
import type { ClaimStatusWriter, DeviceCondition } from "../../kube/claim-status-writer.ts";
import type { ClaimInfo, Grant } from "../../model/claim-info.ts";
import type { ClaimReader, TroubledClaim } from "../../model/claim-reader.ts";
import type { Cluster, ObjectName } from "../../model/cluster.ts";
import type { Device, Finding } from "../../model/device.ts";
import type { GrantGuarantee } from "../../model/enforcer.ts";
import type { RecordEvent } from "../../model/event.ts";
import type { EnforcementMode } from "../../model/resource.ts";
import { RESOURCES } from "../../resources/registry.ts";
import { lostGuarantees } from "../../status/guarantees.ts";
import type { Clock } from "../../support/clock.ts";
import type { Logger } from "../../support/logger.ts";
import { qualifiedName } from "../../support/names.ts";

export interface ClaimStatusUpdaterOptions {
  readonly claims: Pick<ClaimReader, "get" | "held" | "troubled" | "devices">;
  readonly cluster: Pick<Cluster, "synced" | "claim" | "podsNaming">;
  readonly mode: EnforcementMode;
  readonly enforcement: Pick<Enforcement, "statusOf" | "isIdle">;
  readonly writer: Pick<ClaimStatusWriter, "set" | "setLast" | "forget">;
  readonly recordEvent: RecordEvent;
  readonly clock: Clock;
  readonly log: Logger;
}

/** Most pods start, and most claims are unprepared after their pod's end, within this time. That saves a write each. */
const NOT_STARTED_AFTER_MS = 10_000;

type UsedClaim = ClaimInfo | TroubledClaim;

interface GrantHistory {
  readonly grant: Grant;
  readonly selected: boolean;
  readonly offered: boolean;
  promised: boolean;
  /** Its pods have been told that it is lost. */
  told: boolean;
  guarantee?: GrantGuarantee | undefined;
}

/** What carries over from one look at a claim to the next. */
interface History {
  readonly grants: readonly GrantHistory[];
  /** Set while no container has started. */
  wait?: { over: boolean; readonly cancel: () => void } | undefined;
}

/** Tells a pod's owner, who may not read NodeAllocations, how their grants are: in the claim's status, and by Events. */
export class ClaimStatusUpdater {
  #devices = new Map<string, Device>();
  readonly #histories = new Map<string, History>();
  /** The claims without a record whose pods have been told so. */
  #toldUnrecorded = new Set<string>();

  constructor(private readonly options: ClaimStatusUpdaterOptions) {}

  stop(): void {
    for (const { wait } of this.#histories.values()) wait?.cancel();
  }

  guaranteesOf(uid: string): readonly (GrantGuarantee | undefined)[] {
    return this.#histories.get(uid)?.grants.map(({ guarantee }) => guarantee) ?? [];
  }

  /** Waits for a container's start, so that a claim's usual life costs one write. */
  claimChanged(uid: string): void {
    const { claims, mode, enforcement, writer, clock } = this.options;
    const held = claims.get(uid);
    const known = this.#histories.get(uid);
    // A claim that is allocated again has other grants, and nothing of the earlier ones carries over.
    if (
      held?.state !== "Prepared" ||
      !isDeepStrictEqual(
        known?.grants.map(({ grant }) => grant),
        held.info.grants,
      )
    ) {
      known?.wait?.cancel();
      this.#histories.delete(uid);
    }
    if (held?.state !== "Prepared") {
      writer.forget(uid);
      return;
    }
    const { info } = held;
    const history = this.#histories.get(uid) ?? this.#recall(info);
    if (!history) return;
    const [ofClaim, idle] = [enforcement.statusOf(uid), enforcement.isIdle(info)];
    const grants = history.grants.map((each) => {
      const [status, fault] = [statusOfGrant(each.grant, mode, ofClaim), this.#devices.get(each.grant.device)?.fault];
      each.guarantee = judgeGuarantee({ ...each, status, idle, fault });
      return { ...each, status, fault };
    });
    this.#noteLosses(info, history);

    const isStarting = grants.some(({ guarantee }) => guarantee?.reason === "NotStarted");
    if (isStarting && !grants.some(({ guarantee }) => guarantee?.lost)) {
      history.wait ??= {
        over: false,
        cancel: clock.after(NOT_STARTED_AFTER_MS, () => {
          if (history.wait) history.wait.over = true;
          this.claimChanged(uid);
        }),
      };
      if (!history.wait.over) return;
    } else {
      history.wait?.cancel();
      history.wait = undefined;
    }
    const devices = grants.flatMap(({ grant: { pool, device, shareId }, status, fault, guarantee }) => {
      if (!guarantee) return [];
      const conditions = [
        fault
          ? condition("Ready", false, { reason: "DeviceUnhealthy", message: fault })
          : condition("Ready", true, { reason: "AsExpected", message: "The grant is recorded on the node" }),
        ...(status ? [condition("Enforced", status.enforced, status)] : []),
        condition("Guaranteed", guarantee.guaranteed, guarantee),
      ];
      return { pool, device, shareId, conditions };
    });
    if (devices.length === grants.length) writer.set(info, devices);
  }

  /** The API server's copy of a claim has come or changed. */
  viewChanged(name: ObjectName): void {
    for (const { info } of this.options.claims.held()) {
      if (info.name === name.name && !this.#histories.has(info.uid)) this.claimChanged(info.uid);
    }
  }

  releasedByHand(info: ClaimInfo): void {
    const conditions = [
      condition("Ready", false, RELEASED_BY_HAND),
      condition("Enforced", false, RELEASED_BY_HAND),
      condition("Guaranteed", false, withoutGuarantee(RELEASED_BY_HAND)),
    ];
    this.options.writer.setLast(
      info,
      info.grants.map(({ pool, device, shareId }) => ({ pool, device, shareId, conditions })),
    );
  }

  /** Call it now and then, not at each change: most lost records are rebuilt at once, and their status stands. */
  reportLostRecords(): void {
    const { claims, cluster, writer } = this.options;
    const told = this.#toldUnrecorded;
    this.#toldUnrecorded = new Set();
    for (const claim of claims.troubled()) {
      const view = cluster.claim(claim);
      if (claim.state !== "Unknown" || view?.uid !== claim.uid) continue;
      const shares = ourDevices(view).map((share) => ({ ...share, guarantee: judgeUnrecorded(share, view) }));
      const devices = shares.map(({ pool, device, shareId, guarantee }) => {
        const conditions: DeviceCondition[] = [
          condition("Ready", false, RECORD_LOST),
          { ...condition("Enforced", false, RECORD_LOST), status: "Unknown" },
          condition("Guaranteed", false, guarantee),
        ];
        return { pool, device, shareId, conditions };
      });
      writer.set(claim, devices);
      if (!told.has(claim.uid))
        this.#tellLosses(
          claim,
          shares.map(({ device, guarantee }) => ({ name: device, guarantee })),
        );
      this.#toldUnrecorded.add(claim.uid);
    }
  }

  devicesChanged(): void {
    const { claims } = this.options;
    const before = this.#devices;
    this.#devices = new Map(claims.devices().map(({ device }) => [device.name, device]));
    for (const { info } of claims.held()) {
      for (const device of new Set(info.grants.map((grant) => grant.device))) {
        const fault = this.#devices.get(device)?.fault;
        if (!fault || before.get(device)?.fault) continue;
        this.#warn(info, {
          reason: "DeviceUnhealthy",
          message: `Device ${device} of claim ${info.name} is unhealthy: ${fault}`,
        });
      }
      this.claimChanged(info.uid);
    }
  }

  /** `undefined` until the claim has been read, since a write before that would erase what it was promised. */
  #recall(info: ClaimInfo): History | undefined {
    const { cluster, enforcement } = this.options;
    const found = cluster.claim(info);
    if (found === undefined && (!cluster.synced || cluster.podsNaming(info).length > 0)) return undefined;
    const view = found?.uid === info.uid ? found : undefined;
    // A pod that runs already was started under another offer, perhaps by a release that made none.
    const isStarting = enforcement.isIdle(info);
    const grants = info.grants.map((grant) => {
      const { guaranteed = false, lost = false } = storedGuarantee(grant, view) ?? {};
      const resource = RESOURCES.find(({ name }) => name === grant.resource);
      const offered = isStarting && offersGuarantee(grant, this.#devices.get(grant.device));
      return {
        grant,
        selected: selectsGuarantee(grant, view, resource),
        offered,
        promised: guaranteed || lost,
        told: lost,
      };
    });
    const history = { grants };
    this.#histories.set(info.uid, history);
    return history;
  }

  #noteLosses(info: ClaimInfo, { grants }: History): void {
    const untold = grants.flatMap(({ grant, guarantee, told }) => (told ? [] : { name: grant.device, guarantee }));
    for (const each of grants) {
      if (!each.guarantee?.guaranteed && !each.guarantee?.lost) continue;
      each.promised = true;
      each.told = each.guarantee.lost;
    }
    this.#tellLosses(info, untold);
  }

  #tellLosses(claim: UsedClaim, grants: Parameters<typeof lostGuarantees>[0]): void {
    const loss = lostGuarantees(grants);
    if (!loss) return;
    this.options.log.warn({ claim: qualifiedName(claim), claimUid: claim.uid, reason: loss.reason }, loss.message);
    this.#warn(claim, { ...loss, message: `claim ${qualifiedName(claim)}, device ${loss.message}` });
  }

  #warn({ namespace, pods }: UsedClaim, finding: Finding): void {
    for (const { uid, name } of pods) {
      this.options.recordEvent({ type: "Warning", ...finding, pod: { uid, namespace, name } });
    }
  }
}

function condition(type: string, isTrue: boolean, { reason, message }: Finding): DeviceCondition {
  return { type, status: isTrue ? "True" : "False", reason, message };
}
