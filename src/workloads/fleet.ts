// The claim that suits a fleet: which requests are aligned, and which select devices that guarantee their grants.
// It looks at what nodes have, never at what is free, so a template does not change with the load. A pod therefore
// waits for a guarantee when the nodes that give it are full, and does not slip to a cap.
import type { WireDevice } from "../kube/slice-plan.ts";
import type { WireSlice } from "../kube/wire.ts";
import { max } from "../support/arithmetic.ts";
import { formatQuantity } from "../support/quantity.ts";
import {
  type Amount,
  type DeviceClaim,
  deviceClaim,
  type Holder,
  insists,
  type NumaCoverage,
  plainRequests,
  type Request,
} from "./claim-template.ts";
import { Ledger } from "./ledger.ts";
import {
  devicesFor,
  devicesOfClass,
  fitOnNode,
  granted,
  isGuaranteed,
  type Node,
  numaNodeOf,
  typeOfClass,
} from "./node-fit.ts";
import { millis, ONE } from "./pod-resources.ts";
import { whyExcluded } from "./selectors.ts";
import type { PodSpec } from "./workload.ts";

/** A class whose request could select a guarantee, and does not. */
export interface Unguaranteed {
  readonly deviceClass: string;
  /** The flag's name, such as `egress`. */
  readonly amount: string;
  /**
   * `unseen`: no device of the class is known. `nowhere`: none is guaranteed. `notTogether`: some are, but on no node
   * that can keep the rest of the claim too. `notEverywhere`: some node that needs a pod has none.
   */
  readonly why: "unseen" | "nowhere" | "notTogether" | "notEverywhere";
}

export interface FleetClaim {
  readonly claim: DeviceClaim;
  /** The classes whose requests select a guarantee because the fleet has it. Pass them as `earlier` next time. */
  readonly selected: readonly string[];
  readonly unguaranteed: readonly Unguaranteed[];
}

export interface FleetOptions {
  /** For a DaemonSet, whose pod cannot go to another node. */
  readonly onEveryNode?: boolean;
  /** These are given up last, and not at all while no device of their class is known. */
  readonly earlier?: readonly string[];
}

/** From the specs of our driver's slices. A pool is named after its node, and only its newest generation counts. */
export function nodesOfSlices(slices: readonly WireSlice["spec"][]): { name: string; devices: WireDevice[] }[] {
  const pools = new Map<string, { generation: number; devices: WireDevice[] }>();
  for (const { pool, devices = [] } of slices) {
    const known = pools.get(pool.name);
    if (known && known.generation > pool.generation) continue;
    const usable = devices.filter(({ taints = [] }) => taints.every(({ effect }) => effect === "None"));
    const earlier = known?.generation === pool.generation ? known.devices : [];
    pools.set(pool.name, { generation: pool.generation, devices: [...earlier, ...usable] });
  }
  return [...pools].map(([name, { devices }]) => ({ name, devices }));
}

/** Those of a cordon, a node's conditions and autoscalers. */
const PASSING_TAINT = /^(node\.(cloudprovider\.)?kubernetes\.io\/|karpenter\.sh\/|ToBeDeletedByClusterAutoscaler$)/;

/** The nodes that a pod may use. Taints that come and go are left aside, since a template must not change with them. */
export function nodesOpenTo(spec: PodSpec, nodes: readonly Node[]): Node[] {
  return nodes.filter(
    (node) => !whyExcluded(spec, { ...node, taints: node.taints?.filter(({ key }) => !PASSING_TAINT.test(key)) }),
  );
}

/**
 * Selects as many guarantees as one of `nodes` can keep together. Of equally many, those that the holders name first
 * win. With no nodes it selects only what a holder insists on.
 */
export function claimForFleet(
  holders: readonly Holder[],
  nodes: readonly Node[],
  { onEveryNode = false, earlier = [] }: FleetOptions = {},
): FleetClaim {
  const open = holders.flatMap(({ amounts, guaranteed }) => (guaranteed === undefined ? amounts : []));
  const names = new Map(open.filter(({ flag }) => !flag.isAlwaysCap).map((each) => [each.deviceClass, each.flag.name]));
  const classes = [...names.keys()];
  const published = (deviceClass: string): WireDevice[] => nodes.flatMap((node) => devicesOfClass(node, deviceClass));
  const unseen = classes.filter((each) => published(each).length === 0);
  const offered = classes.filter((each) => published(each).some(isGuaranteed));
  const claimWith = (selected: readonly string[]): DeviceClaim =>
    deviceClaim(holders, selected, (request) => numaCoverage(request, nodes));

  const plain = claimWith([]);
  const hosts = nodes.filter((node) => canHold(node, plain));
  const isKept = (selected: readonly string[]): boolean => {
    const claim = claimWith(selected);
    // What is too large for every node of today is judged by the kinds of devices alone.
    if (hosts.length === 0)
      return nodes.some((node) =>
        plainRequests(claim)
          .filter(insists)
          .every((each) => devicesFor(node, each).length > 0),
      );
    return onEveryNode ? hosts.every((node) => canHold(node, claim)) : hosts.some((node) => canHold(node, claim));
  };
  const isEarlier = (deviceClass: string): boolean => earlier.includes(deviceClass);
  const best = subsets(offered)
    .sort((a, b) => b.filter(isEarlier).length - a.filter(isEarlier).length || b.length - a.length)
    .find(isKept);

  const selected = classes.filter((each) => best?.includes(each) || (unseen.includes(each) && isEarlier(each)));
  const unguaranteed = [...names].flatMap(([deviceClass, amount]): Unguaranteed | [] => {
    if (selected.includes(deviceClass)) return [];
    if (offered.includes(deviceClass))
      return { deviceClass, amount, why: onEveryNode ? "notEverywhere" : "notTogether" };
    return { deviceClass, amount, why: unseen.includes(deviceClass) ? "unseen" : "nowhere" };
  });
  return { claim: claimWith(selected), selected, unguaranteed };
}

/** Those with the first item come first. */
function subsets([first, ...rest]: readonly string[]): string[][] {
  if (first === undefined) return [[]];
  const others = subsets(rest);
  return [...others.map((each) => [first, ...each]), ...others];
}

const canHold = (node: Node, claim: DeviceClaim): boolean =>
  node.devices !== undefined && fitOnNode(node, new Map(), claim, new Ledger()).lacks.length === 0;

/** While no device is known, the request's type of device decides. */
function numaCoverage(request: Request, nodes: readonly Node[]): NumaCoverage {
  const type = typeOfClass(request.exactly.deviceClassName);
  if (type?.alignedOnRequest) return "none";
  const devices = nodes.flatMap((node) => devicesFor(node, request));
  if (devices.length === 0) return type?.mayLackNumaNode ? "none" : "all";
  const placed = devices.filter((device) => numaNodeOf(device) !== undefined);
  if (placed.length === 0) return "none";
  return placed.length === devices.length ? "all" : "some";
}

/** Steps that have no common multiple nearby are given up on after this many rounds. */
const MAX_ROUNDS = 16;

/**
 * The least quantity from this one up that no device of these nodes rounds. The scheduler would grant more than any
 * other, and an agent refuses a grant above the pod's request.
 */
export function unroundedQuantity(amount: Amount, nodes: readonly Node[]): string {
  const { deviceClass, flag, quantity, containerResource } = amount;
  if (!containerResource) return quantity;
  const devices = nodes.flatMap((node) => devicesOfClass(node, deviceClass));
  const asked = (millis(quantity) ?? 0n) / ONE;
  let value = asked;
  for (let round = 0; round < MAX_ROUNDS; round++) {
    const requests = { [flag.capacity]: String(value) };
    const request: Request = { name: "", exactly: { deviceClassName: deviceClass, capacity: { requests } } };
    const most = devices.reduce((least, device) => max(least, granted(request, device, flag.capacity)), value);
    if (most === value) break;
    value = most;
  }
  return value === asked ? quantity : formatQuantity(value, typeOfClass(deviceClass)?.unit ?? "count");
}
