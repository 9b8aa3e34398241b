// From the inputs to the NodeAllocation's status, with no I/O and no clock.

import type { ClaimView } from "../model/cluster.ts";
import type { Total, Totals } from "../model/resource-definition.ts";
import { RESOURCES } from "../resources/registry.ts";
import { sum } from "../support/arithmetic.ts";
import { DRIVER } from "../support/names.ts";
import { formatQuantity, formatRounded, parseQuantity, type Unit } from "../support/quantity.ts";
import { clip } from "../support/safe-text.ts";
import { type Condition, conditionsOf, isFlagCondition, withTransitionTimes } from "./conditions.ts";
import { type Flag, FlagTimer, findSuspicions, type TimedFlags } from "./flags.ts";
import { guaranteeStatus, lostGuarantees } from "./guarantees.ts";
import type { StatusInputs } from "./inputs.ts";
import { kubeletStatus } from "./kubelet-status.ts";
import { type AllocatedShare, claimsOnNode, deviceKey, type NodeClaim } from "./node-claims.ts";
import { deviceStatus, devicesOnNode, type NodeDevice } from "./node-devices.ts";
import { nodeOffers } from "./offers.ts";
import type {
  ClaimDeviceStatus,
  ClaimStatus,
  ConditionStatus,
  KubeletStatus,
  NodeAllocationStatus,
  SummaryStatus,
} from "./schema.ts";
import { mapRecord, problemOf, sortedBy } from "./stable-form.ts";

const MAX_FINDINGS = 32;

/** The status in full, with exact figures and no transition times. Metrics are read from this. */
export interface Report extends Omit<NodeAllocationStatus, "conditions" | "devices" | "omitted"> {
  readonly conditions: readonly Condition[];
  readonly devices: readonly NodeDevice[];
}

/** `flags` are those suspicions about `found` that have lasted. */
function buildReport(inputs: StatusInputs, found: readonly NodeClaim[], flags: readonly Flag[]): Report {
  const findings = sortedBy(inputs.managed?.findings() ?? [], ({ reason, message }) => [reason, message])
    .slice(0, MAX_FINDINGS)
    .map(problemOf);
  const devices = devicesOnNode(found, flags, inputs);
  const claims = claimStatuses(found, devices, flags, inputs);
  const conditions = conditionsOf(inputs, flags, findings);
  const kubelet = kubeletStatus(inputs);
  return {
    mode: inputs.managed ? "manage" : "observe",
    summary: summarize(claims, devices, conditions, kubelet),
    conditions,
    ...(findings.length > 0 && { findings }),
    ...(inputs.managed?.inventories && { offers: nodeOffers(inputs.managed.inventories()) }),
    devices,
    claims,
    kubelet,
  };
}

/** `now` shows only in a condition whose status none of `earlier` has. */
export function toStatus(report: Report, earlier: readonly ConditionStatus[], now: number): NodeAllocationStatus {
  return withinSize({
    ...report,
    conditions: withTransitionTimes(report.conditions, earlier, now),
    devices: report.devices.map(deviceStatus),
  });
}

/** Makes one report after another, and holds the little that must carry over. `now` is as for `FlagTimer`. */
export class Assessor {
  readonly #timer: FlagTimer;
  #remembered = new Map<string, ClaimView>();

  constructor(graceMs: number) {
    this.#timer = new FlagTimer(graceMs);
  }

  /** Takes over the flags in a status that an earlier agent wrote. */
  inherit(claims: readonly ClaimStatus[], now: number): void {
    this.#timer.inherit(claims, now);
  }

  assess(sources: Omit<StatusInputs, "remembered">, now: number): TimedFlags & { readonly report: Report } {
    const inputs = { ...sources, remembered: this.#remembered };
    const claims = claimsOnNode(inputs);
    this.#remembered = new Map(claims.flatMap(({ uid, view }) => (view ? [[uid, view]] : [])));
    const flags = this.#timer.update(findSuspicions(claims, inputs), now);
    return { ...flags, report: buildReport(inputs, claims, flags.raised) };
  }
}

function claimStatuses(
  claims: readonly NodeClaim[],
  devices: readonly NodeDevice[],
  flags: readonly Flag[],
  { managed }: StatusInputs,
): ClaimStatus[] {
  const devicesByKey = new Map(devices.map((device) => [deviceKey(device), device]));
  const flagsByUid = new Map<string, Flag[]>();
  for (const flag of flags) flagsByUid.set(flag.claim.uid, [...(flagsByUid.get(flag.claim.uid) ?? []), flag]);

  return claims.map(({ uid, namespace, name, state, pods, shares, held, troubled }) => {
    const status = held && managed?.statusOf(uid);
    const problems = [
      held?.problem,
      troubled?.problem,
      status?.enforced === false ? status : undefined,
      lostGuarantees(shares),
      ...sortedBy(flagsByUid.get(uid) ?? [], (flag) => [flag.reason]),
    ].flatMap((problem) => (problem ? [problemOf(problem)] : []));
    return {
      uid,
      namespace,
      name,
      state,
      pods,
      devices: shares.map((share) => shareStatus(share, devicesByKey.get(deviceKey(share)))),
      ...(status && {
        enforcement: { enforced: status.enforced, reason: status.reason, message: clip(status.message) },
      }),
      ...(problems.length > 0 && { problems }),
    };
  });
}

function shareStatus(share: AllocatedShare, device: NodeDevice | undefined): ClaimDeviceStatus {
  const { driver, pool, name, request, shareId, adminAccess, takes, guarantee } = share;
  const format = (amount: bigint, capacity: string) =>
    formatQuantity(amount > 0n ? amount : 0n, device?.figures[capacity]?.unit ?? "bytes");
  return {
    driver,
    pool,
    name,
    ...(request && { request }),
    ...(shareId && { shareID: shareId }),
    ...(adminAccess && { adminAccess }),
    ...(typeof takes === "object" && { consumed: mapRecord(takes, format) }),
    ...(guarantee && { guarantee: guaranteeStatus(guarantee) }),
  };
}

/** The figures of the printer columns. */
export function summarize(
  claims: readonly ClaimStatus[],
  devices: readonly NodeDevice[],
  conditions: readonly Condition[],
  kubelet: KubeletStatus,
): SummaryStatus {
  const totals: Totals = {
    ofDevices: (type, capacity) => deviceTotal(devices, type, capacity),
    ofKubelet: (resource) => kubeletTotal(kubelet.memory, resource),
  };
  const columns = RESOURCES.flatMap((resource) => resource.columns).flatMap(({ field, unit, total }) => {
    const found = total(totals);
    return found ? [[field, format(found, unit)]] : [];
  });
  const others = devices.filter((device) => device.driver !== DRIVER);
  const drivers = [...new Set(devices.map((device) => device.driver))].join(",");
  return {
    claims: claims.length,
    pods: new Set(claims.flatMap((claim) => claim.pods.map((pod) => pod.uid))).size,
    problems:
      [...claims, ...devices].filter((entry) => entry.problems).length +
      conditions.filter((condition) => condition.status === "False" && !isFlagCondition(condition)).length,
    ...Object.fromEntries(columns),
    ...(others.length > 0 && { devices: `${others.filter((device) => device.claims > 0).length}/${others.length}` }),
    ...(drivers && { drivers: clip(drivers) }),
  };
}

function format({ granted, allocatable }: Total, unit: Unit): string {
  return `${formatRounded(granted, unit)}/${formatRounded(allocatable, unit)}`;
}

function deviceTotal(devices: readonly NodeDevice[], type: string, capacity: string): Total | undefined {
  const figures = devices.flatMap((device) => (device.type === type ? (device.figures[capacity] ?? []) : []));
  if (figures.length === 0) return undefined;
  return { granted: sum(figures.map((f) => f.allocated)), allocatable: sum(figures.map((f) => f.allocatable)) };
}

/** Counts live assignments only, where kubelet's tables also count those of pods that have ended. */
function kubeletTotal(
  { numaNodes = [], assignments = [] }: KubeletStatus["memory"],
  resource: RegExp,
): Total | undefined {
  const tables = numaNodes.flatMap((node) => Object.entries(node.capacity)).filter(([name]) => resource.test(name));
  const allocatable = sum(tables.map(([, table]) => parseQuantity(table.allocatable)));
  if (allocatable === 0n) return undefined;
  const live = assignments.filter((entry) => !entry.stale && resource.test(entry.resource));
  // The block of a whole pod contains those of its containers.
  const wholePods = new Set(
    live.filter((entry) => !entry.container).map((entry) => `${entry.podUID}/${entry.resource}`),
  );
  const counted = live.filter((entry) => !entry.container || !wholePods.has(`${entry.podUID}/${entry.resource}`));
  return { granted: sum(counted.map((entry) => parseQuantity(entry.size))), allocatable };
}

/** A third of what etcd takes by default, and room for about 1,000 claims. */
export const MAX_STATUS_BYTES = 512 * 1024;

const ROOM_FOR_OMITTED = 100;

const bytesOf = (value: unknown) => Buffer.byteLength(JSON.stringify(value));

/**
 * Leaves entries out until the status fits. Entries with a problem are kept first, then our own devices. After
 * those the lists take turns, so that a long one cannot crowd out the others.
 */
function withinSize(status: NodeAllocationStatus): NodeAllocationStatus {
  if (bytesOf(status) <= MAX_STATUS_BYTES) return status;
  const { claims, devices, kubelet } = status;
  const candidates = [
    ...claims.map((entry, turn) => ({ entry, turn, tier: entry.problems ? 0 : 2 })),
    ...devices.map((entry, turn) => ({ entry, turn, tier: entry.problems ? 0 : entry.driver === DRIVER ? 1 : 2 })),
    ...assignmentLists(kubelet).flatMap((list) => list.map((entry, turn) => ({ entry, turn, tier: 2 }))),
  ].sort((a, b) => a.tier - b.tier || a.turn - b.turn);

  const kept = new Set<object>();
  let room = MAX_STATUS_BYTES - bytesOf(keepOnly(status, kept)) - ROOM_FOR_OMITTED;
  for (const { entry } of candidates) {
    const size = bytesOf(entry) + ",".length;
    if (size > room) continue;
    room -= size;
    kept.add(entry);
  }
  const missing = (entries: readonly object[]) => entries.filter((entry) => !kept.has(entry)).length;
  const assignments = missing(assignmentLists(kubelet).flat());
  return { ...keepOnly(status, kept), omitted: { claims: missing(claims), devices: missing(devices), assignments } };
}

function assignmentLists({ memory, cpu, devicePlugins }: KubeletStatus): object[][] {
  return [memory, cpu, devicePlugins].map((source) => source.assignments ?? []);
}

function keepOnly(status: NodeAllocationStatus, kept: ReadonlySet<object>): NodeAllocationStatus {
  const filter = <T extends object>(entries: T[]) => entries.filter((entry) => kept.has(entry));
  const cut = <S extends { assignments?: object[] }>(source: S): S =>
    source.assignments ? { ...source, assignments: filter(source.assignments) } : source;
  const { dra, memory, cpu, devicePlugins } = status.kubelet;
  return {
    ...status,
    claims: filter(status.claims),
    devices: filter(status.devices),
    kubelet: { dra, memory: cut(memory), cpu: cut(cpu), devicePlugins: cut(devicePlugins) },
  };
}
