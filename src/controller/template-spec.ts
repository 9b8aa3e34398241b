// What a template of the label holds, given its name and the devices that the agents publish.
import { isDeepStrictEqual } from "node:util";
import type { WireSlice } from "../kube/wire.ts";
import { DRIVER } from "../support/names.ts";
import type { Amount, DeviceClaim } from "../workloads/claim-template.ts";
import { claimForFleet, nodesOfSlices, unroundedQuantity } from "../workloads/fleet.ts";
import { devicesOfClass, type Node, typeOfClass } from "../workloads/node-fit.ts";
import { millis } from "../workloads/pod-resources.ts";
import { amountsInName } from "./template-name.ts";

/** On the claim too, since it outlasts an Event. */
export const LEFT_OUT = `${DRIVER}/left-out`;

export interface TemplateSpec {
  readonly metadata?: { readonly annotations: Readonly<Record<string, string>> };
  readonly spec: { readonly devices: DeviceClaim };
}

export type SliceView = Pick<WireSlice["spec"], "driver" | "pool" | "devices">;

/** One node of each kind. A pool that is only partly published would seem to lack devices, and is passed over. */
export function kindsOfNode(slices: readonly SliceView[]): Node[] {
  const counts = new Map<string, number>();
  const key = ({ pool }: SliceView): string => `${pool.name}/${pool.generation}`;
  for (const slice of slices) counts.set(key(slice), (counts.get(key(slice)) ?? 0) + 1);
  const whole = slices.filter((slice) => (counts.get(key(slice)) ?? 0) >= slice.pool.resourceSliceCount);
  return [...new Map(nodesOfSlices(whole).map((node) => [JSON.stringify(node.devices), node])).values()];
}

/**
 * The pod already has what its `resources` state, from kubelet. So such an amount that no node can grant as it stands
 * is left out, and the pod starts with the rest. Throws `invalid` for a name that spells no amounts.
 */
export function templateSpec(name: string, fleet: readonly Node[]): TemplateSpec {
  const amounts: Amount[] = [];
  const leftOut = new Set<string>();
  let nodes = fleet;
  for (const amount of amountsInName(name)) {
    const offering = nodes.filter((node) => devicesOfClass(node, amount.deviceClass).length > 0);
    // The agent refuses a grant that the scheduler has rounded up past the pod's request.
    const exact = offering.filter((node) => unroundedQuantity(amount, [node]) === amount.quantity);
    if (amount.containerResource && exact.length === 0) {
      leftOut.add(whyLeftOut(amount, offering));
      continue;
    }
    const isRoundedSomewhere = exact.length < offering.length;
    amounts.push(isRoundedSomewhere ? { ...amount, selector: amount.flag.unroundedOn?.(amount.quantity) } : amount);
    if (isRoundedSomewhere) nodes = exact;
  }
  const { claim } = claimForFleet([{ container: "", amounts }], nodes);
  return {
    ...(leftOut.size > 0 && { metadata: { annotations: { [LEFT_OUT]: [...leftOut].join(" ") } } }),
    spec: { devices: claim },
  };
}

function whyLeftOut(amount: Amount, offering: readonly Node[]): string {
  const { containerResource, quantity, deviceClass } = amount;
  const lack = `The claim lacks ${containerResource}: ${quantity}, because`;
  if (offering.length === 0) {
    return `${lack} no node offers ${deviceClass}. ${typeOfClass(deviceClass)?.hints?.none ?? ""}`.trim();
  }
  const whole = unroundedQuantity(amount, offering);
  return `${lack} the nodes would round that up. Set resources.requests.${containerResource} to ${whole}.`;
}

const SERVER_DEFAULTS: Readonly<Record<string, unknown>> = { allocationMode: "ExactCount", count: 1 };

/** Without the API server's defaults, its empty fields and its spelling of quantities. */
function comparable(spec: unknown): unknown {
  const revive = (key: string, value: unknown): unknown => {
    const isEmpty = typeof value === "object" && Object.keys(value ?? {}).length === 0;
    if (isEmpty || SERVER_DEFAULTS[key] === value) return undefined;
    if (key !== "requests" || Array.isArray(value)) return value;
    return Object.fromEntries(
      Object.entries(value as object).map(([capacity, text]) => [capacity, millis(text) ?? text]),
    );
  };
  return JSON.parse(JSON.stringify(spec), revive);
}

/** Any field that we did not write, such as `adminAccess` or a driver's configuration, makes a difference. */
export function isSameSpec(stored: unknown, wanted: TemplateSpec): boolean {
  return isDeepStrictEqual(comparable(stored), comparable(wanted));
}
