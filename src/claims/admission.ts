/** Every check that a claim passes before it is granted. */

import { type ClaimInfo, chargedGrants, type Grant, type PodUse } from "../model/claim-info.ts";
import type { AllocatedDevice, ClaimView } from "../model/cluster.ts";
import type { Resource } from "../model/resource.ts";
import type { LiveSandbox } from "../model/sandbox.ts";
import { excess } from "../support/arithmetic.ts";
import { hasCode, invalid, messageOf, NodeallocError } from "../support/errors.ts";
import { isMapping } from "../support/json-values.ts";
import { qualifiedName } from "../support/names.ts";
import { formatQuantity, type Unit } from "../support/quantity.ts";
import { listFirst } from "../support/short-list.ts";
import { ourDevices } from "./allocation.ts";
import { chargesOf } from "./claim-cache.ts";
import { type Entry, podUidsOf } from "./claim-state.ts";
import { whyFreeIsUnknown } from "./lost-records.ts";
import type { NodeState } from "./node-state.ts";

/** Over ten claims for each of the 250 pods that a large node runs. */
export const MAX_CLAIMS = 4096;

const DNS_LABEL = /^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$/;

/** A refusal that may end when a holder of one of `devices` lets go. */
export class Shortage extends NodeallocError {
  constructor(
    readonly devices: readonly string[],
    message: string,
  ) {
    super("shortage", message);
  }
}

export interface Admitted {
  readonly info: ClaimInfo;
  /** A pod already runs on it. */
  readonly inUse: boolean;
}

/**
 * Turns a new allocation into what is recorded, or throws why it cannot be granted. Synchronous, so that the caller can
 * charge it before a pod or another claim comes between.
 */
export function admit(state: NodeState, view: ClaimView, users: readonly PodUse[]): Admitted {
  const before = state.cache.get(view.uid);
  const podUids = users.map(({ uid }) => uid);
  checkEarlierPodsHaveStopped(state, before, podUids);
  if (podUids.some(state.pods.isUnknown)) throw new Shortage([], "the runtime cannot be asked whether its pods run");
  const claim = describeClaim(state, view, users);
  const running = podUids.filter(state.pods.runs);
  // What a pod already runs on is a fact: it is counted even where it does not fit.
  if (running.length === 0) {
    // A claim whose record was lost has passed the other checks before.
    if (before?.state === "Unknown") checkRoom(state, claim, undefined);
    else checkNewGrant(state, claim, before?.info);
  }
  const sandboxes = running.flatMap((uid) => state.ports.pods.byUid(uid) ?? []);
  return { info: withChoices(state, claim, sandboxes), inUse: running.length > 0 };
}

function checkEarlierPodsHaveStopped(state: NodeState, entry: Entry | undefined, users: readonly string[]): void {
  const holder = podUidsOf(entry).find((uid) => !users.includes(uid) && state.pods.mayRun(uid));
  if (!holder) return;
  const name = entry?.info?.pods.find(({ uid }) => uid === holder)?.name ?? holder;
  throw new Shortage([], `pod ${name} may still be running on the claim's earlier allocation`);
}

/** `replaced` is the same claim's earlier allocation, whose capacity it may reuse. */
function checkNewGrant(state: NodeState, claim: ClaimInfo, replaced: ClaimInfo | undefined): void {
  if (state.ports.isCordoned()) {
    throw new NodeallocError("unavailable", `the agent on ${state.ports.nodeName} is cordoned and takes no new claims`);
  }
  if (!replaced && state.cache.heldCount >= MAX_CLAIMS) {
    throw new NodeallocError("unsupported", `this node already holds ${MAX_CLAIMS} claims, which is the limit`);
  }
  for (const device of chargesOf(claim).keys()) {
    const fault = state.hardware.get(device)?.fault;
    if (fault) throw new NodeallocError("unavailable", `${device} is unhealthy and takes no new claims: ${fault}`);
  }
  checkRoom(state, claim, replaced);
  for (const resource of state.ports.resources) {
    if (chargedGrants(claim, resource.name).length === 0) continue;
    askResource(claim, () => resource.admit(claim, state.allocations(claim.uid)));
  }
}

/** Adds each resource's choice to the grants: the one that `running` pods have, or else a new one. */
function withChoices(state: NodeState, claim: ClaimInfo, running: readonly LiveSandbox[]): ClaimInfo {
  const chosen = new Map<Grant, Grant["details"] | undefined>();
  for (const resource of state.ports.resources) {
    const grants = chargedGrants(claim, resource.name);
    if (grants.length === 0) continue;
    const others = state.allocations(claim.uid);
    const recovered = running.length > 0 ? resource.recover?.(claim, running, others) : undefined;
    const details = recovered ?? askResource(claim, () => resource.choose?.(claim, others));
    for (const [at, grant] of grants.entries()) chosen.set(grant, details?.[at]);
  }
  const grants = claim.grants.map((grant) => ({ ...grant, details: { ...grant.details, ...chosen.get(grant) } }));
  return { ...claim, grants };
}

function askResource<Answer>(claim: ClaimInfo, ask: () => Answer): Answer {
  try {
    return ask();
  } catch (error) {
    throw hasCode(error, "shortage") ? new Shortage([...chargesOf(claim).keys()], messageOf(error)) : error;
  }
}

/** Whether the capacity is known to be free. */
function checkRoom(state: NodeState, claim: ClaimInfo, replaced: ClaimInfo | undefined): void {
  const reused = replaced && chargesOf(replaced);
  for (const [device, amounts] of chargesOf(claim)) {
    const obstacle = whyFreeIsUnknown(state, device, claim);
    if (obstacle) throw new Shortage([device], `nothing can be granted from ${device} yet: ${obstacle}`);
    for (const [name, { unit, allocatable }] of Object.entries(state.hardware.get(device)?.capacities ?? {})) {
      const wanted = amounts[name] ?? 0n;
      const held = (state.ledger.allocated(device)[name] ?? 0n) - (reused?.get(device)?.[name] ?? 0n);
      if (wanted === 0n || held + wanted <= allocatable) continue;
      const show = (value: bigint): string => formatQuantity(value, unit);
      const need = `it needs ${show(wanted)} ${name} of ${device}`;
      if (wanted > allocatable) throw invalid(`${need}, which has only ${show(allocatable)} in all`);
      const free = excess(allocatable, held);
      const holders = describeHolders(state, claim, device, name, unit);
      throw new Shortage([device], `${need}, where ${show(free)} of ${show(allocatable)} is free; held by ${holders}`);
    }
  }
}

function describeHolders(state: NodeState, asker: ClaimInfo, device: string, capacity: string, unit: Unit): string {
  const holders = state
    .allocations(asker.uid)
    .claimsOn(device)
    .map((claim) => ({ claim, amount: chargesOf(claim).get(device)?.[capacity] ?? 0n }))
    .filter(({ amount }) => amount > 0n)
    .sort((a, b) => Number(b.amount - a.amount));
  const named = holders.map(({ claim, amount }) => {
    if (claim.namespace !== asker.namespace) return `a claim of another namespace (${formatQuantity(amount, unit)})`;
    const pod = claim.pods[0] ? `, pod ${claim.pods[0].name}` : "";
    return `${qualifiedName(claim)} (${formatQuantity(amount, unit)}${pod})`;
  });
  return listFirst(named);
}

/** Throws `invalid` for devices, amounts or parameters that this node does not have. */
function describeClaim(state: NodeState, view: ClaimView, pods: readonly PodUse[]): ClaimInfo {
  const { uid, namespace, name, ownerPodUid } = view;
  return {
    uid,
    namespace,
    name,
    alias: ownerPodUid && view.alias && DNS_LABEL.test(view.alias) ? view.alias : name,
    ...(ownerPodUid ? { ownerPodUid } : {}),
    grants: ourDevices(view).map((allocated) => describeGrant(state, allocated)),
    pods,
  };
}

function describeGrant({ ports, hardware }: NodeState, allocated: AllocatedDevice): Grant {
  const { request, subrequest, className, pool, shareId, adminAccess } = allocated;
  const refuse = (why: string): NodeallocError =>
    invalid(`request ${request} was allocated ${allocated.device} ${why}`);
  if (pool !== ports.nodeName) throw refuse(`of node ${pool}, and this is node ${ports.nodeName}`);
  const device = hardware.get(allocated.device);
  const resource = ports.resources.find(({ name }) => name === device?.resource);
  if (!device || !resource) throw refuse("which this node no longer publishes; recreate the pod to schedule it again");

  const whole = Object.entries(device.capacities).map(([key, { allocatable }]) => [key, allocatable] as const);
  const amounts = { ...(allocated.consumed ?? Object.fromEntries(whole)) };
  for (const [key, amount] of Object.entries(amounts)) {
    if (!Object.hasOwn(device.capacities, key)) throw refuse(`with a capacity ${key} that it does not have`);
    if (amount < 0n) throw refuse(`with a negative ${key}`);
  }
  const parameters = withoutParametersOf(
    ports.resources.filter((other) => other !== resource),
    allocated.parameters,
  );
  return {
    request,
    ...(subrequest ? { subrequest } : {}),
    className,
    resource: resource.name,
    pool,
    device: device.name,
    ...(shareId ? { shareId } : {}),
    adminAccess,
    amounts,
    details: resource.describe(device, { ...allocated, parameters }, amounts),
  };
}

/** Parameters that name no request reach all of a claim's, whichever resource they were written for. */
function withoutParametersOf(
  others: readonly Resource[],
  entries: AllocatedDevice["parameters"],
): AllocatedDevice["parameters"] {
  const foreign = others.flatMap(({ parameters }) => parameters ?? []);
  return entries.flatMap(({ source, value }) => {
    if (!isMapping(value)) return { source, value };
    if ("kind" in value && foreign.some(({ kind }) => kind === value.kind)) return [];
    const own = "kind" in value ? () => true : (key: string) => !foreign.some(({ keys }) => keys.includes(key));
    return { source, value: Object.fromEntries(Object.entries(value).filter(([key]) => own(key))) };
  });
}
