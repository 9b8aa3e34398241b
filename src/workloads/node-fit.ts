// Whether one node has room for a pod, as the scheduler would judge its requests and its claim on our devices.

import type { WireDevice } from "../kube/slice-plan.ts";
import { wireAmount } from "../kube/wire.ts";
import { GUARANTEED, NUMA_NODE } from "../model/device.ts";
import type { DeviceType } from "../model/resource-definition.ts";
import { deviceTypes } from "../resources/registry.ts";
import { excess, max, roundUp } from "../support/arithmetic.ts";
import { DRIVER } from "../support/names.ts";
import { formatRounded } from "../support/quantity.ts";
import { alignedSubrequest, type DeviceClaim, insists, plainRequests, type Request } from "./claim-template.ts";
import { Ledger } from "./ledger.ts";
import { formatMillis, millis, ONE, podTotals } from "./pod-resources.ts";
import type { NodeIdentity } from "./selectors.ts";
import { containersOf, type PodSpec } from "./workload.ts";

/** What the user may not read is absent, and is then taken to suffice. */
export interface Node extends NodeIdentity {
  readonly allocatable?: Readonly<Record<string, string>>;
  readonly devices?: readonly WireDevice[];
}

/** What a pod would take, or else each thing that it lacks, as a clause to follow the node's name. */
export interface Fit {
  readonly takes: Ledger;
  readonly lacks: readonly string[];
}

const HOST_PORT = "host port ";
/** The search for an assignment of devices is exponential in the worst case. Beyond this it is taken to exist. */
const MAX_STEPS = 10_000;

/** By resource. */
export function nodeRequests(spec: PodSpec): Map<string, bigint> {
  const requests = podTotals(spec, "requests").set("pods", ONE);
  for (const { hostPort, containerPort, protocol = "TCP", hostIP } of containersOf({ spec }).flatMap(
    ({ ports }) => ports ?? [],
  )) {
    const port = hostPort || (spec.hostNetwork && containerPort);
    if (port) requests.set(`${HOST_PORT}${hostIP ? `${hostIP}:` : ""}${port}/${protocol}`, ONE);
  }
  return requests;
}

export function chargeNode(node: string, requests: ReadonlyMap<string, bigint>): Ledger {
  const ledger = new Ledger();
  for (const [resource, amount] of requests) ledger.charge(amount, node, resource);
  return ledger;
}

export function fitOnNode(
  node: Node,
  requests: ReadonlyMap<string, bigint>,
  claim: DeviceClaim | undefined,
  used: Ledger,
): Fit {
  const lacks = [...requests].flatMap(([resource, amount]) => {
    if (!node.allocatable) return [];
    if (resource.startsWith(HOST_PORT)) return used.get(node.name, resource) > 0n ? `has its ${resource} in use` : [];
    const allocatable = millis(node.allocatable?.[resource]);
    // Another driver may serve an extended resource through a claim.
    if (allocatable === undefined && resource.includes("/")) return [];
    const free = excess(allocatable ?? 0n, used.get(node.name, resource));
    const format = (value: bigint): string => formatMillis(resource, value);
    return amount > free
      ? `has ${format(free)} of allocatable ${resource} left where ${format(amount)} is requested`
      : [];
  });
  const devices = claim && node.devices ? fitClaim(node, claim, used) : { takes: new Ledger(), lacks: [] };
  return { takes: devices.takes.add(chargeNode(node.name, requests)), lacks: [...devices.lacks, ...lacks] };
}

export function typeOfClass(deviceClass: string): DeviceType | undefined {
  return deviceTypes().find(({ classPrefix }) => deviceClass.startsWith(classPrefix));
}

/** As the chart's classes select them. */
export function devicesOfClass({ devices = [] }: Node, deviceClass: string): WireDevice[] {
  const { type, classPrefix } = typeOfClass(deviceClass) ?? {};
  return devices.filter(({ attributes }) => {
    const size = attributes?.pageSize?.string?.toLowerCase();
    return attributes?.type?.string === type && deviceClass === `${classPrefix}${size ? `-${size}` : ""}.${DRIVER}`;
  });
}

export const isGuaranteed = (device: WireDevice): boolean => device.attributes?.[GUARANTEED]?.bool === true;

/** Those of its class that a request's selector takes. */
export function devicesFor(node: Node, request: Request): WireDevice[] {
  const devices = devicesOfClass(node, request.exactly.deviceClassName);
  return insists(request) ? devices.filter(isGuaranteed) : devices;
}

export const numaNodeOf = (device: WireDevice): number | undefined => device.attributes?.[NUMA_NODE]?.int;

/** What the scheduler grants of a capacity: the amount or else the default, rounded up to the device's steps. */
export function granted({ exactly }: Request, device: WireDevice, capacity: string): bigint {
  const { value = "0", requestPolicy } = device.capacity?.[capacity] ?? {};
  const { min = "0", step = "1" } = requestPolicy?.validRange ?? {};
  const asked = wireAmount(exactly.capacity.requests[capacity] ?? requestPolicy?.default ?? value);
  const [least, stride] = [wireAmount(min), max(wireAmount(step), 1n)];
  return least + roundUp(excess(asked, least), stride);
}

function fitOnDevice(node: Node, request: Request, device: WireDevice, used: readonly Ledger[]): Fit {
  const takes = new Ledger();
  const format = (value: bigint): string =>
    formatRounded(value, typeOfClass(request.exactly.deviceClassName)?.unit ?? "count");
  const names = new Set([...Object.keys(request.exactly.capacity.requests), ...Object.keys(device.capacity ?? {})]);
  const lacks = [...names].flatMap((name) => {
    const { value = "0", requestPolicy } = device.capacity?.[name] ?? {};
    const amount = granted(request, device, name);
    const free = used.reduce((left, each) => excess(left, each.get(node.name, device.name, name)), wireAmount(value));
    const most = wireAmount(requestPolicy?.validRange?.max ?? value);
    takes.charge(amount, node.name, device.name, name);
    if (amount > most)
      return `gives a claim at most ${format(most)} of ${name} on ${device.name} where ${format(amount)} is asked`;
    return amount > free
      ? `has ${format(free)} of ${name} free on ${device.name} where ${format(amount)} is asked`
      : [];
  });
  return { takes, lacks };
}

function fitClaim(node: Node, claim: DeviceClaim, used: Ledger): Fit {
  const lacks = plainRequests(claim).flatMap((request) => {
    const { deviceClassName } = request.exactly;
    const fits = devicesFor(node, request).map((device) => fitOnDevice(node, request, device, [used]));
    if (fits.length === 0 && devicesOfClass(node, deviceClassName).length > 0)
      return `cannot guarantee a grant of ${deviceClassName}`;
    const hint = typeOfClass(deviceClassName)?.hints?.none?.replace(/\.$/, "");
    const [best] = fits.sort((a, b) => a.lacks.length - b.lacks.length);
    return best?.lacks ?? `has no device of ${deviceClassName}${hint ? ` (${hint})` : ""}`;
  });
  const takes = lacks.length === 0 ? assignDevices(node, claim, used) : undefined;
  if (takes || lacks.length > 0) return { takes: takes ?? new Ledger(), lacks: [...new Set(lacks)] };
  const aligned = (claim.constraints ?? [])
    .map(({ requests }) => requests.map((name) => name.split("/")[0]).join(" and "))
    .join(", or for ");
  const lack = assignDevices(node, { requests: claim.requests }, used)
    ? `has no one NUMA node with room for ${aligned} (--no-align lifts that)`
    : "has room for each container's grants, but not for all of them together";
  return { takes: new Ledger(), lacks: [lack] };
}

/** The first assignment in the devices' order that has room and meets the constraints. */
function assignDevices(node: Node, claim: DeviceClaim, used: Ledger): Ledger | undefined {
  const requests = plainRequests(claim);
  const groups = requests.map(
    ({ name }) =>
      claim.constraints?.find((each) => each.requests.includes(name) || each.requests.includes(alignedSubrequest(name)))
        ?.requests,
  );
  let steps = 0;
  const assign = (chosen: readonly WireDevice[], taken: Ledger): Ledger | undefined => {
    const request = requests[chosen.length];
    if (!request || ++steps > MAX_STEPS) return taken;
    const group = groups[chosen.length];
    const peer = chosen.find((device, at) => groups[at] === group && numaNodeOf(device) !== undefined);
    for (const device of devicesFor(node, request)) {
      const numaNode = numaNodeOf(device);
      const isApart = numaNode === undefined ? group?.includes(request.name) : numaNode !== numaNodeOf(peer ?? device);
      if (group && isApart) continue;
      const { takes, lacks } = fitOnDevice(node, request, device, [used, taken]);
      const all = lacks.length === 0 && assign([...chosen, device], takes.add(taken));
      if (all) return all;
    }
    return undefined;
  };
  return assign([], new Ledger());
}
