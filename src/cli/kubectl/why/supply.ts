// Whether any device could serve a request. CEL selectors are not evaluated, so this errs towards "it could".
import type { V1DeviceSubRequest } from "@kubernetes/client-node";
import type { WireDevice } from "../../../kube/slice-plan.ts";
import { type Wire, wireAmount } from "../../../kube/wire.ts";
import { DRIVER, qualifiedName } from "../../../names.ts";
import { listSome } from "../../../short-list.ts";
import type { DeviceStatus } from "../../../status/schema.ts";
import type { NodeReport, WireDeviceClass } from "../../cluster-facts.ts";
import { rounded } from "../amounts.ts";
import { withheld } from "./agent-trouble.ts";
import type { Cause, Evidence } from "./evidence.ts";

export type Choice = Omit<Wire<V1DeviceSubRequest>, "name"> & { readonly adminAccess?: boolean };

interface Offer {
  readonly device: WireDevice;
  readonly report: NodeReport | undefined;
  /** Absent when no NodeAllocation shows the device. */
  readonly use: DeviceStatus | undefined;
}

export function shortageOf(claim: string, choice: Choice, evidence: Evidence): Cause | undefined {
  const className = choice.deviceClassName;
  const deviceClass = evidence.classes?.find(({ metadata }) => metadata.name === className);
  if (!evidence.classes) return undefined;
  if (!deviceClass) {
    const known = evidence.classes.map(({ metadata }) => metadata.name);
    return {
      reason: "DeviceClassMissing",
      because: `claim ${claim} names the DeviceClass ${className}, which does not exist`,
      fix: `Install its driver, or correct the name${known.length > 0 ? `; the cluster has ${listSome(known)}` : ""}.`,
    };
  }
  const driver = requiredValue(deviceClass, /device\.driver/);
  if (!driver || !evidence.slices) return undefined;
  const nodes = selectedNodes(evidence);
  if (nodes?.size === 0) return undefined;
  const offers = offersOf(deviceClass, driver, nodes, evidence);
  if (offers.length === 0)
    return driver === DRIVER ? noneOfOurs(className, nodes, evidence) : noneOfTheirs(driver, nodes);
  return tooLarge(claim, choice, offers) ?? (choice.adminAccess ? undefined : full(claim, choice, offers));
}

/** The string that a class's selectors demand of a field, where they are simple enough to tell. */
function requiredValue({ spec }: WireDeviceClass, field: RegExp): string | undefined {
  const expression = (spec.selectors ?? []).map(({ cel }) => cel?.expression ?? "").join(" && ");
  if (/\|\||!\(|\?/.test(expression)) return undefined;
  return new RegExp(`${field.source}\\s*==\\s*["']([^"']+)["']`).exec(expression)?.[1];
}

/** `undefined` for any node. */
function selectedNodes({ pod, nodes }: Evidence): Set<string> | undefined {
  const wanted = Object.entries(pod.spec?.nodeSelector ?? {});
  const matching = nodes?.filter(({ labels }) => wanted.every(([key, value]) => labels[key] === value));
  return matching && new Set(matching.map(({ name }) => name));
}

function offersOf(
  deviceClass: WireDeviceClass,
  driver: string,
  nodes: Set<string> | undefined,
  evidence: Evidence,
): Offer[] {
  const reports = new Map(evidence.reports?.map((report) => [report.node, report]));
  const demands = (driver === DRIVER ? ["type", "pageSize"] : []).map(
    (name) => [name, requiredValue(deviceClass, new RegExp(`\\]\\.${name}`))] as const,
  );
  return (evidence.slices ?? [])
    .filter((slice) => slice.driver === driver && (!nodes || !slice.nodeName || nodes.has(slice.nodeName)))
    .flatMap(({ nodeName = "", pool, devices = [] }) => {
      const report = reports.get(nodeName);
      return devices
        .filter(({ attributes }) => demands.every(([name, value]) => !value || attributes?.[name]?.string === value))
        .map((device) => ({
          device,
          report,
          use: report?.status.devices.find(
            (use) => use.driver === driver && use.pool === pool.name && use.name === device.name,
          ),
        }));
    });
}

function noneOfTheirs(driver: string, nodes: Set<string> | undefined): Cause {
  return {
    reason: "NoDevices",
    because: `driver ${driver} offers no devices on ${nodes ? listSome([...nodes]) : "any node"}`,
    fix: "Check that the driver's pods run and have registered with kubelet, which deletes the slices of a driver that is away.",
  };
}

function noneOfOurs(className: string, nodes: Set<string> | undefined, evidence: Evidence): Cause {
  const reports = evidence.reports?.filter(({ node }) => !nodes || nodes.has(node)) ?? [];
  const withAgents = [...reports.map(({ node }) => node), ...(evidence.agents ?? []).flatMap(({ node }) => node ?? [])];
  const names = new Set([...withAgents.filter((node) => !nodes || nodes.has(node)), ...(nodes ?? [])]);
  for (const node of names) {
    const cause = withheld(node, evidence);
    if (cause) return { ...cause, because: `no device of ${className} is on offer: ${cause.because}` };
  }
  const findings = reports.flatMap(({ node, status }) =>
    (status.findings ?? []).map(({ message }) => `${node}: ${message}`),
  );
  const hint = className.startsWith("hugepages")
    ? "Reserve pages of that size on a node."
    : className.startsWith("bandwidth")
      ? "Name a NIC and its speed under bandwidth.interfaces in the configuration."
      : "Check the agent's configuration.";
  return {
    reason: "NoDevices",
    because: `no node that it may run on has a device of ${className}`,
    fix: `${hint} ${findings.length > 0 ? `The agents report: ${findings.slice(0, 3).join("; ")}.` : "Run `kubectl nodealloc doctor`."}`,
  };
}

/** What the request would take of each capacity of this device. */
function asked({ capacity }: Choice, device: WireDevice): [name: string, amount: string][] {
  const defaults = Object.entries(device.capacity ?? {}).flatMap(([name, { requestPolicy }]) =>
    requestPolicy?.default === undefined ? [] : [[name, requestPolicy.default]],
  );
  return Object.entries({ ...Object.fromEntries(defaults), ...capacity?.requests });
}

function tooLarge(claim: string, choice: Choice, offers: readonly Offer[]): Cause | undefined {
  for (const [name, amount] of Object.entries(choice.capacity?.requests ?? {})) {
    const limits = offers.flatMap(({ device }) => {
      const capacity = device.capacity?.[name] ?? device.capacity?.[name.slice(name.indexOf("/") + 1)];
      return capacity ? [capacity.requestPolicy?.validRange?.max ?? capacity.value] : [];
    });
    if (limits.length === 0) {
      const known = new Set(offers.flatMap(({ device }) => Object.keys(device.capacity ?? {})));
      return {
        reason: "UnknownCapacity",
        because: `claim ${claim} asks for ${name}, which no device of ${choice.deviceClassName} has`,
        fix: `Correct the claim: the devices have ${listSome([...known]) || "no capacities"}.`,
      };
    }
    const largest = limits.reduce((best, limit) => (wireAmount(limit) > wireAmount(best) ? limit : best));
    if (wireAmount(amount) <= wireAmount(largest)) continue;
    return {
      reason: "RequestTooLarge",
      because: `claim ${claim} asks for ${amount} of ${name}, and no device gives one claim more than ${largest}`,
      fix: "Ask for less, or split the amount over several requests.",
    };
  }
  return undefined;
}

function full(claim: string, choice: Choice, offers: readonly Offer[]): Cause | undefined {
  const lacks = offers.map((offer) => ({ ...offer, ...lackOf(choice, offer) }));
  const roomy = lacks.filter(({ lack }) => !lack);
  const count = choice.count ?? 1;
  if (roomy.length >= count || roomy.some(({ device }) => device.allowMultipleAllocations)) return undefined;
  const nearest = lacks.filter(({ lack }) => lack).sort((a, b) => Number((b.free ?? 0n) - (a.free ?? 0n)))[0];
  if (!nearest?.use || !nearest.report) return undefined;
  const { use, report, lack } = nearest;
  const holders = report.status.claims
    .filter(({ devices }) =>
      devices.some((held) => held.driver === use.driver && held.name === use.name && !held.adminAccess),
    )
    .map(qualifiedName);
  return {
    reason: "DeviceFull",
    because:
      `${count > 1 ? `fewer than ${count} devices of ${choice.deviceClassName} have` : `no device of ${choice.deviceClassName} has`} ` +
      `room for claim ${claim}: ${use.name} on ${report.node} ${lack}${holders.length > 0 ? `, and is held by ${listSome(holders)}` : ""}`,
    fix: `Wait for a holder to end, ask for less, or add a node. \`kubectl nodealloc claims -A --node ${report.node}\` lists the holders.`,
  };
}

function lackOf(choice: Choice, { device, use }: Offer): { lack?: string; free?: bigint } {
  if (!use) return {};
  if (use.state === "Unavailable") return { lack: "is faulty or tainted" };
  if (!device.allowMultipleAllocations) return use.state === "Allocated" ? { lack: "is taken" } : {};
  for (const [name, amount] of asked(choice, device)) {
    const free = use.capacity?.[name]?.free;
    if (free === undefined || wireAmount(amount) <= wireAmount(free)) continue;
    return { lack: `has ${rounded(free, use)} of ${name} free where ${amount} is asked`, free: wireAmount(free) };
  }
  return {};
}
