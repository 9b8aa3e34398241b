import {
  boundContainers,
  type ClaimInfo,
  chargedGrants,
  type Grant,
  type Holder,
  type PodUse,
} from "../../model/claim-info.ts";
import { type Member, peakOf, phasesOf } from "../../model/phases.ts";
import { excess, max, sum } from "../../support/arithmetic.ts";
import { bytesText, isHugePages, type Kind, RESOURCE } from "./kinds.ts";

/** All that one request of a claim was granted of one kind. */
export interface Budget {
  readonly claim: ClaimInfo;
  readonly request: string;
  readonly kind: Kind;
  readonly bytes: bigint;
  /** Empty on a kernel without NUMA. */
  readonly numaNodes: readonly number[];
  /** Absent for `strict`. */
  readonly placement?: string;
}

function kindOf({ details }: Grant): Kind {
  return details.pageSize === undefined ? "memory" : `hugepages-${details.pageSize}`;
}

function bytesOf(grants: readonly Grant[]): bigint {
  return sum(grants.map((grant) => grant.amounts.size ?? 0n));
}

export function budgetsOf(claim: ClaimInfo): Budget[] {
  const grants = chargedGrants(claim, RESOURCE);
  return grants.flatMap((grant) => {
    const kind = kindOf(grant);
    const alike = grants.filter((other) => other.request === grant.request && kindOf(other) === kind);
    if (alike[0] !== grant) return [];
    const numaNodes = alike.flatMap(({ details }) => (details.numaNode === undefined ? [] : Number(details.numaNode)));
    return {
      claim,
      request: grant.request,
      kind,
      bytes: bytesOf(alike),
      numaNodes,
      placement: grant.details.placement,
    };
  });
}

export function memoryBudgets(budgets: readonly Budget[]): Budget[] {
  return budgets.filter(({ kind }) => kind === "memory");
}

export function claimUidsOf(budgets: readonly Budget[]): string[] {
  return [...new Set(budgets.map(({ claim }) => claim.uid))];
}

export function grantedOf(budgets: readonly Budget[], kind: Kind): bigint {
  return sum(budgets.filter((budget) => budget.kind === kind).map((budget) => budget.bytes));
}

export function bytesOnDevice(claim: ClaimInfo, device: string): bigint {
  return bytesOf(chargedGrants(claim, RESOURCE).filter((grant) => grant.device === device));
}

/**
 * What a pod's own `resources` state on top of its budgets of the same kind. A bound container that also states an
 * amount is taken to mean the same bytes, so they count once.
 */
export function statedBeyond<T extends Member>(
  budgets: readonly Budget[],
  pod: { readonly uid: string; readonly containers: readonly T[] },
  stated: (container: T) => bigint,
): bigint {
  const bound = new Set(budgets.flatMap((budget) => boundContainers(budget, pod.uid)));
  const granted = sum(budgets.map((budget) => budget.bytes));
  const needs = phasesOf(pod.containers).map((phase) => {
    const inside = phase.filter(({ name }) => bound.has(name));
    const outside = phase.filter(({ name }) => !bound.has(name));
    return sum(outside.map(stated)) + excess(sum(inside.map(stated)), granted);
  });
  return needs.reduce(max, 0n);
}

// Quotas, the scheduler and eviction count a pod's requests, and know nothing of its grants.

/** For huge pages a limit is also a request. */
function requestOf(pod: PodUse, kind: Kind): bigint {
  if (isHugePages(kind)) return pod.limits?.[kind] ?? peakOf(pod.containers, ({ limits }) => limits[kind]);
  return pod.memoryRequest ?? peakOf(pod.containers, ({ memoryRequest }) => memoryRequest);
}

/** Says which grant is above the pod's requests, if one is. By default it looks at every kind. */
export function whyUncovered({ pod, claims }: Holder, only?: Kind): string | undefined {
  const budgets = claims.flatMap(budgetsOf);
  for (const kind of only ? [only] : new Set(budgets.map((budget) => budget.kind))) {
    const [requested, granted] = [requestOf(pod, kind), grantedOf(budgets, kind)];
    if (requested >= granted) continue;
    const field = `resources.${isHugePages(kind) ? "limits" : "requests"}.${kind}`;
    return `pod ${pod.name} requests ${bytesText(requested)} of ${kind}, and its claims come to ${bytesText(granted)}; set ${field} to that`;
  }
  return undefined;
}

export function whyRefused(holder: Holder): string | undefined {
  const why = whyUncovered(holder);
  return why && `this node has memory.requireRequests: ${why}`;
}
