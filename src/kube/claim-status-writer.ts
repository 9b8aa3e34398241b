import { isDeepStrictEqual } from "node:util";
import { create } from "@bufbuild/protobuf";
import {
  type AllocatedDeviceStatus,
  AllocatedDeviceStatusSchema,
  ClaimEnvelopeSchema,
  type Condition,
  ConditionSchema,
  type DeviceRequestAllocationResult,
  type ResourceClaimStatus,
} from "../generated/kube_api_pb.ts";
import type { ObjectRef } from "../model/cluster.ts";
import type { Finding } from "../model/device.ts";
import type { Logger } from "../support/logger.ts";
import { DRIVER, qualifiedName } from "../support/names.ts";
import { clip } from "../support/safe-text.ts";
import { WorkQueue } from "../support/work-queue.ts";
import type { ApiClient } from "./api-client.ts";
import { hasStatus, isRefusalOfObject, unlessMissing } from "./api-error.ts";
import { failure, type Health, HealthSource } from "./health.ts";
import { claimsIn, objectPath } from "./paths.ts";
import { encodeObject } from "./protobuf.ts";
import { Backoff, retryDelay } from "./timing.ts";

export interface DeviceCondition extends Finding {
  readonly type: string;
  readonly status: "True" | "False" | "Unknown";
}

/** All the conditions of one share of one of our devices. */
export interface DeviceConditions {
  readonly pool: string;
  readonly device: string;
  readonly shareId?: string;
  readonly conditions: readonly DeviceCondition[];
}

interface Wanted {
  readonly claim: ObjectRef;
  readonly devices: readonly DeviceConditions[];
  /** Written although the claim is forgotten, and only then dropped. */
  readonly last?: boolean;
}

// A starting pod goes through several states in a moment, and only the last is worth a write.
const GATHER_MS = 500;
const CONFLICT_ATTEMPTS = 3;
const WRITTEN: Health = { ok: true, reason: "AsExpected", message: "the claims' device conditions are up to date" };

/** Writes conditions into our entries of claims' `status.devices`, in the background and only on change. */
export class ClaimStatusWriter extends HealthSource {
  private readonly client: ApiClient;
  private readonly queue: WorkQueue<string>;
  private readonly wanted = new Map<string, Wanted>();
  /** For failures that every claim would meet. A claim that the server refuses backs off alone. */
  private readonly outage: Backoff;

  constructor({ client, logger }: { client: ApiClient; logger: Logger }) {
    super("claim-status", logger, WRITTEN);
    this.client = client;
    this.outage = new Backoff(client.timing);
    this.queue = new WorkQueue({
      gatherMs: GATHER_MS,
      concurrency: 1,
      backoff: retryDelay(client.timing),
      process: (uid, signal) => this.process(uid, signal),
      onError: (error) => {
        if (!isRefusalOfObject(error)) this.queue.holdFor(this.outage.next(error));
        this.reportFailures();
      },
    });
  }

  /** Costs nothing when it repeats the last call for this claim. */
  set({ namespace, name, uid }: ObjectRef, devices: readonly DeviceConditions[]): void {
    if (isDeepStrictEqual(this.wanted.get(uid)?.devices, devices)) return;
    this.wanted.set(uid, { claim: { namespace, name, uid }, devices: structuredClone(devices) });
    this.queue.add(uid);
  }

  /** For a claim that we let go of while it stays allocated. */
  setLast(claim: ObjectRef, devices: readonly DeviceConditions[]): void {
    this.set(claim, devices);
    this.wanted.set(claim.uid, { claim, devices, last: true });
  }

  /** Writes nothing: the server drops the entries when the claim is deallocated. */
  forget(uid: string): void {
    if (this.wanted.get(uid)?.last) return;
    if (!this.wanted.delete(uid)) return;
    this.queue.forget(uid);
    if (!this.health.ok) this.reportFailures();
  }

  start(): void {
    this.queue.start();
  }

  stop(): void {
    void this.queue.stop();
  }

  private async process(uid: string, signal: AbortSignal): Promise<void> {
    const wanted = this.wanted.get(uid);
    if (!wanted) return;
    await this.write(wanted, signal);
    this.outage.reset();
    if (wanted.last && this.wanted.get(uid) === wanted) this.wanted.delete(uid);
    if (!this.health.ok) this.reportFailures(uid);
  }

  /** Reports the first claim that cannot be written, apart from the one that just was. */
  private reportFailures(written?: string): void {
    for (const [uid, error] of this.queue.failures()) {
      const claim = this.wanted.get(uid)?.claim;
      if (!claim || uid === written) continue;
      this.report(failure(`write the status of claim ${qualifiedName(claim)}`, error));
      return;
    }
    this.report(WRITTEN);
  }

  /**
   * The server refuses a write that changes one byte of the opaque parameters in the allocation. A patch of any kind
   * encodes them again, and a read as JSON does too, so the claim makes its round trip as protobuf.
   */
  private async write({ claim: { namespace, name, uid }, devices }: Wanted, signal: AbortSignal): Promise<void> {
    const path = objectPath(claimsIn(namespace), name);
    for (let attempt = 1; ; attempt++) {
      const envelope = await unlessMissing(this.client.getProtobuf(ClaimEnvelopeSchema, path, { signal }));
      const { metadata, status } = envelope?.claim ?? {};
      if (!envelope || !status || metadata?.uid !== uid) return;
      if (!setConditions(status, devices)) return;
      // The claim carries the version that was read, which guards other drivers' entries.
      const body = encodeObject(ClaimEnvelopeSchema, envelope);
      try {
        await unlessMissing(this.client.send("PUT", `${path}/status`, body, { signal, as: "PartialObjectMetadata" }));
        return;
      } catch (error) {
        if (!hasStatus(error, 409) || attempt === CONFLICT_ATTEMPTS) throw error;
      }
    }
  }
}

/** Returns whether anything changed. Shares that the claim no longer has are left out: the server would refuse them. */
function setConditions(claimStatus: ResourceClaimStatus, devices: readonly DeviceConditions[]): boolean {
  const now = { seconds: BigInt(Math.floor(Date.now() / 1000)) };
  let changed = false;
  for (const { pool, device, shareId, conditions } of devices) {
    const isThis = (other: AllocatedDeviceStatus | DeviceRequestAllocationResult): boolean =>
      other.driver === DRIVER && other.pool === pool && other.device === device && other.shareId === (shareId ?? "");
    if (!claimStatus.allocation?.devices?.results.some(isThis)) continue;
    const stored = claimStatus.devices.find(isThis);
    const entry = stored ?? create(AllocatedDeviceStatusSchema, { driver: DRIVER, pool, device, shareId });
    if (!stored) claimStatus.devices.push(entry);
    const before = entry.conditions;
    entry.conditions = conditions.map(({ type, status, reason, message }) => {
      const same = before.find((old) => old.type === type && old.status === status);
      const lastTransitionTime = same?.lastTransitionTime ?? now;
      return create(ConditionSchema, { type, status, reason, message: clip(message), lastTransitionTime });
    });
    changed ||= !isDeepStrictEqual(before.map(inWords), entry.conditions.map(inWords));
  }
  return changed;
}

function inWords({ type, status, reason, message }: Condition): string[] {
  return [type, status, reason, message];
}
