// `top` and `claims`, which list what the nodes' NodeAllocations say.

import { hasStatus } from "../../kube/api-error.ts";
import type { CommandClient } from "../../kube/command-client.ts";
import { claimsIn, NODES, PODS, podsIn } from "../../kube/paths.ts";
import type { WireClaim, WireObject, WirePod } from "../../kube/wire.ts";
import { remedyFor } from "../../model/reasons.ts";
import type { Figures } from "../../model/usage.ts";
import { amountFlags, deviceTypeOf, deviceTypes } from "../../resources/registry.ts";
import { percent } from "../../resources/usage.ts";
import type { ClaimDeviceStatus, ClaimStatus, DeviceStatus } from "../../status/schema.ts";
import { sum } from "../../support/arithmetic.ts";
import { invalid, messageOf } from "../../support/errors.ts";
import { DRIVER } from "../../support/names.ts";
import { formatQuantity, parseQuantity } from "../../support/quantity.ts";
import { listSome } from "../../support/short-list.ts";
import { connect } from "../cluster/access.ts";
import { byField, ClusterFacts, type NodeReport, readReports } from "../cluster/facts.ts";
import type { ClusterFlags } from "../cluster/flags.ts";
import { entryFromStatus } from "../cluster/own-claims.ts";
import { grantedAmounts, guaranteeCell, rounded } from "../shared/grants.ts";
import { paint, print, printNames, remark, tableOf } from "../shared/output.ts";
import { askNodes } from "../usage/agents.ts";

interface ListFlags extends ClusterFlags {
  readonly node?: string;
  readonly driver?: string;
  /** For the labels of nodes in `top`, and of pods in `claims`. */
  readonly selector?: string;
  readonly headers: boolean;
}

/** Returns whether the object of a name or UID has these labels. */
async function labelled(
  client: CommandClient,
  collection: string,
  labelSelector: string | undefined,
  by: "name" | "uid",
): Promise<(key: string) => boolean> {
  if (!labelSelector) return () => true;
  const keys = new Set(await client.list(collection, { labelSelector }, ({ metadata }: WireObject) => metadata[by]));
  return (key) => keys.has(key);
}

/** The rows of one node or of all. Whatever makes them incomplete or old is remarked on. */
async function collectRows<Row>(
  client: CommandClient,
  node: string | undefined,
  kind: "claims" | "devices",
  rowsOf: (report: NodeReport) => Row[],
): Promise<Row[]> {
  const [nodes, daemonSets] = await Promise.all([
    readReports(client, byField("metadata.name", node), (report) => ({
      name: report.node,
      rows: rowsOf(report),
      cut: Boolean(report.status.omitted?.[kind]),
      unready: report.status.conditions.some(({ type, status }) => type === "Ready" && status !== "True"),
    })),
    new ClusterFacts(client).daemonSets(),
  ]);
  if (node && nodes.length === 0) {
    throw invalid(`there is no NodeAllocation for node ${node}: check its name, and that the agent runs there`);
  }
  const cut = nodes.filter((each) => each.cut).map(({ name }) => name);
  const unready = nodes.filter((each) => each.unready).map(({ name }) => name);
  // A killed agent cannot say so in its NodeAllocation.
  const down = (daemonSets ?? []).reduce((sum, { status }) => sum + (status?.numberUnavailable ?? 0), 0);
  if (cut.length > 0) remark(`Warning: some ${kind} were left out for size on ${listSome(cut)}.`);
  if (unready.length > 0 || down > 0) {
    const where = unready.length >= down ? listSome(unready) : `${down} of the nodes`;
    remark(`Warning: the agent is not ready on ${where}, so the figures may be old. Run \`kubectl nodealloc doctor\`.`);
  }
  return nodes.flatMap(({ rows }) => rows);
}

export type NodeClaim = ClaimStatus & { readonly node: string };

/** The claims that nodes hold. For one namespace, rights in that namespace are enough. */
async function collectClaims(
  client: CommandClient,
  node: string | undefined,
  namespace: string | undefined,
): Promise<NodeClaim[]> {
  try {
    return await collectRows(client, node, "claims", (report) =>
      report.status.claims
        .filter((claim) => !namespace || claim.namespace === namespace)
        .map((claim) => ({ node: report.node, ...claim })),
    );
  } catch (error) {
    if (!namespace || !(error instanceof Error && hasStatus(error.cause, 403))) throw error;
  }
  const [claims, pods] = await Promise.all([
    client.list<WireClaim>(claimsIn(namespace)),
    client.list<WirePod>(podsIn(namespace), byField("spec.nodeName", node)),
  ]);
  remark(
    "You may not list NodeAllocations, so this is what the claims' own status says. A refused claim shows as Pending.",
  );
  const podsByUid = new Map(pods.map((pod) => [pod.metadata.uid, pod]));
  return claims.flatMap((claim) => {
    const users = (claim.status?.reservedFor ?? []).flatMap(({ uid }) => podsByUid.get(uid) ?? []);
    return [...new Set(users.flatMap(({ spec }) => spec?.nodeName ?? []))].flatMap((name) => {
      const onNode = users.filter(({ spec }) => spec?.nodeName === name);
      const entry = entryFromStatus(claim, onNode);
      return entry ? { node: name, ...entry } : [];
    });
  });
}

/** `busy` is by capacity: the fraction of its total that is in use, by holders and all others. */
type NodeDevice = DeviceStatus & { readonly node: string; readonly busy?: Figures };

/** Only an agent that enforces, and is new enough to list its offers, says by omission that a capacity is capped. */
function tellsCaps({ offers, conditions }: NodeReport["status"]): boolean {
  return offers !== undefined && !conditions.some(({ reason }) => reason === "EnforcementOff");
}

const TOP_HEADER = [
  "NODE",
  "DRIVER",
  "DEVICE",
  "CAPACITY",
  "SHARE",
  "GRANTED",
  "ALLOCATABLE",
  "CLAIMS",
  "STATE",
  "FREE",
  "BUSY",
];
const TOP_WIDE = ["POOL", "NUMA", "TOTAL"];
/** Each is asked twice, through the API server. */
const MOST_NODES_ASKED = 100;
const BAR_WIDTH = 20n;

export async function showTop(flags: ListFlags): Promise<void> {
  const client = connect(flags);
  const isChosen = await labelled(client, NODES, flags.selector, "name");
  const found = await collectRows(client, flags.node, "devices", ({ node, nodeUid, status }) =>
    status.devices
      .filter(({ driver }) => isChosen(node) && (!flags.driver || driver === flags.driver))
      .map((device) => ({
        item: { node, ...device },
        nodeUid,
        isEnforced: device.driver === DRIVER && tellsCaps(status),
      })),
  );
  if (flags.output === "name")
    return printNames(`nodeallocation.${DRIVER}`, [...new Set(found.map(({ item }) => item.node))]);
  const ours = found.flatMap(({ item, nodeUid }) =>
    item.driver === DRIVER && nodeUid ? [[item.node, nodeUid] as const] : [],
  );
  const busyOf = await measureDevices(client, new Map(ours));
  const items = found.map(({ item }) => ({ ...item, busy: item.driver === DRIVER ? busyOf(item) : undefined }));
  const rows = (): string[][] => items.flatMap((item, at) => deviceRows(item, found[at]?.isEnforced));
  const header = flags.output === "wide" ? [...TOP_HEADER, ...TOP_WIDE] : TOP_HEADER;
  // Painted afterwards, since the table escapes its cells and counts their characters.
  print(flags.output, { items }, () =>
    tableOf(header, rows(), flags.headers, "No devices found.").replace(/(?<=\[)#+(?=\.*\] )/g, (filled) =>
      paint(filled.length >= 18 ? "red" : filled.length >= 14 ? "yellow" : "green", filled),
    ),
  );
}

/** `nodes` has the UID of each. The grants are worth showing without this, so a failure is only remarked on. */
async function measureDevices(
  client: CommandClient,
  nodes: ReadonlyMap<string, string>,
): Promise<(device: NodeDevice) => NodeDevice["busy"]> {
  if (nodes.size > MOST_NODES_ASKED) {
    remark(`BUSY is measured on at most ${MOST_NODES_ASKED} nodes; name a node, or choose fewer with -l.`);
    return () => undefined;
  }
  const questions = new Map([...nodes].map(([node, uid]) => [node, { nodes: [uid] }]));
  const answers = await askNodes(client, questions, { window: 1000 }).catch((error: unknown) => {
    remark(`BUSY is not measured: ${messageOf(error)}.`);
  });
  const [silent] = answers?.unanswered ?? [];
  if (answers && silent)
    remark(`BUSY is not measured on ${listSome(answers.unanswered.map(({ node }) => node))}: ${silent.reason}.`);
  return ({ node, name, capacity = {} }) => {
    const figures = answers?.figuresOf(node, { device: name });
    const shares = Object.entries(capacity).flatMap(([key, { total }]) => {
      const used = figures?.[key];
      return used === undefined || parseQuantity(total) === 0n ? [] : [[key, used / Number(parseQuantity(total))]];
    });
    return figures && Object.fromEntries(shares);
  };
}

/** One row for each capacity, or one for a device that has none. It has the cells of the wide table. */
export function deviceRows(device: NodeDevice, isEnforced = false): string[][] {
  const state = [device.state, ...new Set(device.problems?.map(({ reason }) => reason))].join(",");
  const identity = [device.node, device.driver, device.name];
  const row = (figures: string[], free = "", busy?: number): string[] => [
    ...identity,
    ...figures,
    String(device.claims),
    state,
    free,
    busy === undefined ? "" : percent(busy),
    device.pool,
    String(device.numaNode ?? ""),
  ];
  const known = (bar: string): string => (device.state === "Unknown" ? "" : bar);
  const capacities = Object.entries(device.capacity ?? {});
  if (capacities.length === 0) {
    const bar = device.state === "PartlyAllocated" ? "" : grantedBar(device.claims > 0 ? 1n : 0n, 1n);
    return [row(["", known(bar), "", ""])];
  }
  return capacities.map(([name, { total, allocated, allocatable, free, guaranteed }]) => {
    const bar = grantedBar(parseQuantity(allocated), parseQuantity(allocatable));
    const label = guaranteed ? `${name} (guaranteed)` : isEnforced ? `${name} (capped)` : name;
    const figures = [label, known(bar), known(rounded(allocated, device)), rounded(allocatable, device)];
    return [...row(figures, known(rounded(free, device)), device.busy?.[name]), rounded(total, device)];
  });
}

/** Empty only when nothing is granted, and full only when nothing is left. */
export function grantedBar(granted: bigint, allocatable: bigint): string {
  const share = (scale: bigint): bigint =>
    allocatable > 0n ? (granted * scale) / allocatable : granted > 0n ? scale : 0n;
  const filled = Math.min(Math.max(Number(share(BAR_WIDTH)), granted > 0n ? 1 : 0), Number(BAR_WIDTH));
  return `[${"#".repeat(filled).padEnd(Number(BAR_WIDTH), ".")}] ${String(share(100n)).padStart(3)}%`;
}

interface NamespaceTotal {
  readonly namespace: string;
  readonly claims: number;
  /** By the name of `set`'s flag. */
  readonly granted: Readonly<Record<string, string>>;
  /** Devices of other drivers. */
  readonly devices: number;
}

export async function showNamespaces(flags: ListFlags): Promise<void> {
  const client = connect(flags);
  const isChosen = await labelled(client, NODES, flags.selector, "name");
  const claims = (await collectClaims(client, flags.node, flags.namespace)).filter(({ node }) => isChosen(node));
  const items = sumByNamespace(claims, flags.driver);
  if (flags.output === "name")
    return printNames(
      "namespace",
      items.map(({ namespace }) => namespace),
    );
  const header = ["NAMESPACE", "CLAIMS", ...amountFlags().map(({ name }) => name.toUpperCase()), "DEVICES"];
  const rows = items.map((each) =>
    [each.namespace, each.claims, ...Object.values(each.granted), each.devices].map(String),
  );
  print(flags.output, { items }, () => tableOf(header, rows, flags.headers, "No claims found."));
}

/** A claim that pods on several nodes share counts once, and admin access not at all. */
export function sumByNamespace(claims: readonly NodeClaim[], driver?: string): NamespaceTotal[] {
  const byNamespace = new Map<string, Map<string, NodeClaim["devices"]>>();
  for (const { namespace, uid, devices } of claims) {
    const held = devices.filter((device) => !device.adminAccess && device.driver === (driver ?? device.driver));
    if (held.length > 0) byNamespace.set(namespace, (byNamespace.get(namespace) ?? new Map()).set(uid, held));
  }
  const totals = [...byNamespace].map(([namespace, byClaim]) => {
    const devices = [...byClaim.values()]
      .flat()
      .map((each) => ({ ...each, type: deviceTypeOf(each.driver, each.name)?.type }));
    const granted = amountFlags().map(({ name, deviceType, capacity }) => {
      const amounts = devices.flatMap(({ type, consumed }) =>
        type === deviceType ? (consumed?.[capacity] ?? []) : [],
      );
      const unit = deviceTypes().find(({ type }) => type === deviceType)?.unit ?? "count";
      return [name, formatQuantity(sum(amounts.map(parseQuantity)), unit)];
    });
    return {
      namespace,
      claims: byClaim.size,
      granted: Object.fromEntries(granted),
      devices: devices.filter(({ type }) => !type).length,
    };
  });
  return totals.sort((a, b) => (a.namespace < b.namespace ? -1 : 1));
}

interface ClaimsFlags extends ListFlags {
  readonly allNamespaces?: boolean;
  readonly state?: string;
}

const CLAIMS_HEADER = ["NAMESPACE", "NAME", "NODE", "STATE", "PODS", "DEVICES", "GRANT", "PROBLEMS"];

export async function showClaims(flags: ClaimsFlags): Promise<void> {
  const client = connect(flags);
  const namespace = flags.allNamespaces ? undefined : client.target.namespace;
  const isChosen = await labelled(client, namespace ? podsIn(namespace) : PODS, flags.selector, "uid");
  const wanted = (claim: ClaimStatus): boolean =>
    (!flags.selector || claim.pods.some(({ uid }) => isChosen(uid))) &&
    (!flags.state || claim.state === flags.state) &&
    (!flags.driver || claim.devices.some(({ driver }) => driver === flags.driver));
  const items = (await collectClaims(client, flags.node, namespace)).filter(wanted);
  if (flags.output === "name") {
    // A claim that pods on several nodes share has a row for each node.
    return printNames("resourceclaim.resource.k8s.io", [
      ...new Map(items.map(({ uid, name }) => [uid, name])).values(),
    ]);
  }
  const header = flags.output === "wide" ? [...CLAIMS_HEADER, "UID", "MESSAGE"] : CLAIMS_HEADER;
  print(flags.output, { items }, () => {
    const rows = items.map((claim) => [
      claim.namespace,
      claim.name,
      claim.node,
      claim.state,
      listSome(claim.pods.map((pod) => pod.name ?? pod.uid)),
      claim.devices.map(describeDevice).join(" "),
      guaranteeCell(grantedAmounts(claim)),
      problemsOf(claim).join(","),
      claim.uid,
      (claim.problems?.[0] ?? whyCapped(claim) ?? claim.enforcement)?.message ?? "",
    ]);
    const shown = (cells: string[]): string[] => cells.slice(namespace ? 1 : 0);
    const none = namespace ? `No claims found in namespace ${namespace}; -A shows all namespaces.` : "No claims found.";
    return tableOf(shown(header), rows.map(shown), flags.headers, none);
  });
}

function whyCapped(claim: ClaimStatus): ClaimDeviceStatus["guarantee"] {
  return grantedAmounts(claim).find(({ guarantee }) => guarantee?.guaranteed === false)?.guarantee;
}

/** A claim can be enforced and still call for a remedy, as one below its container's request does. */
function problemsOf({ problems = [], enforcement }: ClaimStatus): string[] {
  const caveats = enforcement?.enforced && remedyFor(enforcement.reason) ? [enforcement] : [];
  return [...new Set([...problems, ...caveats].map(({ reason }) => reason))];
}

function describeDevice({ driver, name, consumed = {}, adminAccess }: ClaimDeviceStatus): string {
  const amounts = Object.entries(consumed).filter(([, amount]) => amount !== "0");
  const details = adminAccess ? "admin" : amounts.map((pair) => pair.join("=")).join(",");
  return `${driver}/${name}${details && `(${details})`}`;
}
