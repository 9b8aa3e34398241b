// The devices that could serve a request. CEL selectors are not evaluated, so this errs towards "it could".
import type { V1DeviceSubRequest } from "@kubernetes/client-node";
import type { WireDevice } from "../../kube/slice-plan.ts";
import { type Wire, wireAmount } from "../../kube/wire.ts";
import type { DeviceStatus } from "../../status/schema.ts";
import { DRIVER } from "../../support/names.ts";
import { matchesLabels } from "../../workloads/selectors.ts";
import type { NodeReport, WireDeviceClass } from "../cluster/facts.ts";
import { rounded } from "../shared/grants.ts";
import type { Evidence } from "./evidence.ts";

export type Choice = Omit<Wire<V1DeviceSubRequest>, "name"> & { readonly adminAccess?: boolean };

export interface Candidate {
  readonly device: WireDevice;
  /** Empty for a device that is not tied to one node. */
  readonly node: string;
  readonly report: NodeReport | undefined;
  /** Absent when no NodeAllocation shows the device. */
  readonly use: DeviceStatus | undefined;
}

export interface Supply {
  readonly driver: string;
  /** The nodes that the pod may run on; `undefined` for any. */
  readonly nodes: Set<string> | undefined;
  readonly candidates: readonly Candidate[];
}

/** `undefined` when we cannot tell. */
export function supplyOf({ deviceClassName }: Choice, evidence: Evidence): Supply | undefined {
  const deviceClass = evidence.classes?.find(({ metadata }) => metadata.name === deviceClassName);
  const driver = deviceClass && requiredValue(deviceClass, /device\.driver/);
  const nodes = selectedNodes(evidence);
  if (!driver || !evidence.slices || nodes?.size === 0) return undefined;
  return { driver, nodes, candidates: candidatesOf(deviceClass, driver, nodes, evidence) };
}

/** The string that a class's selectors demand of a field, where they are simple enough to tell. */
function requiredValue({ spec }: WireDeviceClass, field: RegExp): string | undefined {
  const expression = (spec.selectors ?? []).map(({ cel }) => cel?.expression ?? "").join(" && ");
  if (/\|\||!\(|\?/.test(expression)) return undefined;
  return new RegExp(`${field.source}\\s*==\\s*["']([^"']+)["']`).exec(expression)?.[1];
}

function selectedNodes({ pod, nodes }: Evidence): Set<string> | undefined {
  const matching = nodes?.filter(({ labels }) => matchesLabels({ matchLabels: pod.spec?.nodeSelector }, labels));
  return matching && new Set(matching.map(({ name }) => name));
}

function candidatesOf(
  deviceClass: WireDeviceClass,
  driver: string,
  nodes: Set<string> | undefined,
  evidence: Evidence,
): Candidate[] {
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
          node: nodeName,
          report,
          use: report?.status.devices.find(
            (use) => use.driver === driver && use.pool === pool.name && use.name === device.name,
          ),
        }));
    });
}

/** What the request would take of each capacity of this device. */
function asked({ capacity }: Choice, device: WireDevice): [name: string, amount: string][] {
  const defaults = Object.entries(device.capacity ?? {}).flatMap(([name, { requestPolicy }]) =>
    requestPolicy?.default === undefined ? [] : [[name, requestPolicy.default]],
  );
  return Object.entries({ ...Object.fromEntries(defaults), ...capacity?.requests });
}

/** What keeps a device from serving the request now, if anything does. */
export function lackOf(choice: Choice, { device, use }: Candidate): { lack?: string; free?: bigint } {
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
