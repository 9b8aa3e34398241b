// `usage`: finds the pods that hold our devices, or all that run, and shows what their agents have measured.
import { setTimeout as sleep } from "node:timers/promises";
import { hasStatus } from "../../kube/api-error.ts";
import type { CommandClient } from "../../kube/command-client.ts";
import { CLAIMS, claimsIn, PODS, podsIn } from "../../kube/paths.ts";
import type { WireClaim, WirePod } from "../../kube/wire.ts";
import type { Figures, PodColumn } from "../../model/usage.ts";
import { usageDefinitions } from "../../resources/registry.ts";
import { cellOf } from "../../resources/usage.ts";
import { messageOf } from "../../support/errors.ts";
import { DRIVER } from "../../support/names.ts";
import { connect } from "../cluster/access.ts";
import { byField } from "../cluster/facts.ts";
import type { ClusterFlags } from "../cluster/flags.ts";
import { claimEntry } from "../cluster/own-claims.ts";
import { readSubject } from "../cluster/subjects.ts";
import { grantedAmounts, guaranteeCell } from "../shared/grants.ts";
import { print, printNames, remark, tableOf } from "../shared/output.ts";
import { type AskOptions, askNodes, type Unanswered } from "./agents.ts";

interface UsageFlags extends ClusterFlags, Pick<AskOptions, "window" | "agentNamespace"> {
  readonly allPods?: boolean;
  /** A column's header, in lower case. */
  readonly sortBy?: string;
  readonly allNamespaces?: boolean;
  /** A pod's name, or `TYPE/NAME`. */
  readonly subject?: string;
  /** For the pods' labels. */
  readonly selector?: string;
  readonly node?: string;
  readonly watch?: boolean;
  readonly headers: boolean;
}

interface Usage {
  /** `figures` is absent for a pod that has no sandbox yet, and on a node that did not answer. */
  readonly items: readonly (Row & { readonly figures?: Figures })[];
  readonly unanswered: readonly Unanswered[];
}

/** A node behind a firewall never answers, and must not hold up the others for long. */
const NODE_TIMEOUT_MS = 10_000;
const WATCH_PAUSE_MS = 4000;

export async function showUsage(flags: UsageFlags): Promise<void> {
  const client = connect(flags);
  const namespace = flags.allNamespaces ? undefined : client.target.namespace;
  const showOnce = async (): Promise<Usage> => {
    const rows = await (flags.allPods ? findRunning : findHolders)(client, namespace, flags);
    if (flags.output === "name") {
      printNames("pod", [...new Map(rows.map(({ podUid, pod }) => [podUid, pod])).values()]);
      return { items: rows, unanswered: [] };
    }
    const usage = await readUsage(client, rows, flags);
    print(flags.output, usage, () => tableOfUsage(usage, namespace, flags));
    for (const { node, reason } of usage.unanswered) remark(`Warning: node ${node} did not answer: ${reason}`);
    return usage;
  };
  const { unanswered } = await showOnce();
  if (unanswered.length > 0 && !flags.watch) process.exitCode = 1;
  // A reader such as `head` ends the watch.
  while (flags.watch && !process.stdout.errored && !process.stdout.destroyed) {
    await sleep(WATCH_PAUSE_MS);
    if (flags.output !== "json") process.stdout.write(flags.output === "yaml" ? "---\n" : "\n");
    await showOnce().catch((error: unknown) => {
      if (!hasStatus(error, 0, 429, 500, 503, 504)) throw error;
      remark(`Warning: ${messageOf(error)}`);
    });
  }
}

async function readUsage(client: CommandClient, rows: readonly Row[], flags: UsageFlags): Promise<Usage> {
  const questions = new Map<string, { claims: string[]; pods: string[] }>();
  for (const { node, claimUid, podUid } of rows) {
    const question = questions.get(node) ?? { claims: [], pods: [] };
    questions.set(node, question);
    if (claimUid) question.claims.push(claimUid);
    else question.pods.push(podUid);
  }
  const { figuresOf, unanswered } = await askNodes(client, questions, { ...flags, timeoutMs: NODE_TIMEOUT_MS });
  const items = rows.map((row) => ({ ...row, figures: figuresOf(row.node, row) }));
  const [, sortedBy] = podColumns().find(([header]) => header.toLowerCase() === flags.sortBy) ?? [];
  const rank = ({ figures }: Usage["items"][number]): number => (sortedBy && figures?.[sortedBy.figure]) ?? -1;
  return { items: items.sort((a, b) => rank(b) - rank(a)), unanswered };
}

const podColumns = (): [string, PodColumn][] => usageDefinitions().flatMap((usage) => Object.entries(usage.podColumns));

/** A column that no row has a figure for is left out, unless the table is wide. */
function tableOfUsage({ items, unanswered }: Usage, namespace: string | undefined, flags: UsageFlags): string {
  const silent = new Set(unanswered.map(({ node }) => node));
  const ofResources = flags.allPods
    ? podColumns().map(([header, column]) => [header, cellOf(column)] as const)
    : usageDefinitions().flatMap(({ columns }) => Object.entries(columns));
  const rows = items.map(
    ({ figures, ...holder }): Record<string, string> => ({
      ...(!namespace && { NAMESPACE: holder.namespace }),
      POD: holder.pod,
      ...(holder.claim && { CLAIM: holder.claim }),
      NODE: holder.node,
      ...(holder.claim && { GRANT: (figures && holder.grant) || "" }),
      ...Object.fromEntries(ofResources.map(([header, cell]) => [header, cell(figures ?? {})])),
      NOTE: figures ? "" : silent.has(holder.node) ? "the node did not answer" : "not running",
    }),
  );
  const header = Object.keys(rows[0] ?? {}).filter(
    (column) => flags.output === "wide" || rows.some((row) => row[column]),
  );
  const cells = rows.map((row) => header.map((column) => row[column] ?? ""));
  const where = namespace ? ` in namespace ${namespace}; -A shows all namespaces` : "";
  const none = flags.subject
    ? `${flags.subject} holds no nodealloc claims on a node.`
    : `No pods with nodealloc claims found${where}. --all-pods shows the others.`;
  return tableOf(header, cells, flags.headers, flags.allPods ? `No running pods found${where}.` : none);
}

/** A pod on a node and, unless all pods are shown, one of its claims on our devices. */
interface Row {
  readonly namespace: string;
  readonly claim?: string;
  readonly claimUid?: string;
  readonly pod: string;
  readonly podUid: string;
  readonly node: string;
  /** Whether it is guaranteed or capped, by the claim's status. Empty where that says neither. */
  readonly grant?: string;
}

async function findPods<Kept>(
  client: CommandClient,
  namespace: string | undefined,
  { subject, selector, node }: UsageFlags,
  keep: (pod: WirePod, node: string) => Kept | undefined,
): Promise<Kept[]> {
  const pick = (pod: WirePod): Kept | undefined =>
    pod.spec?.nodeName && pod.spec.nodeName === (node ?? pod.spec.nodeName) ? keep(pod, pod.spec.nodeName) : undefined;
  if (subject !== undefined)
    return (await readSubject(client, subject)).pods.map(pick).filter((each) => each !== undefined);
  const query = { ...byField("spec.nodeName", node), labelSelector: selector };
  return client.list(namespace ? podsIn(namespace) : PODS, query, pick);
}

function findRunning(client: CommandClient, namespace: string | undefined, flags: UsageFlags): Promise<Row[]> {
  return findPods(client, namespace, flags, ({ metadata, status }, node) =>
    status?.phase === "Running"
      ? { namespace: metadata.namespace ?? "", pod: metadata.name, podUid: metadata.uid, node }
      : undefined,
  );
}

async function findHolders(client: CommandClient, namespace: string | undefined, flags: UsageFlags): Promise<Row[]> {
  const [pods, claims] = await Promise.all([
    findPods(client, namespace, flags, ({ metadata }, node) => [metadata.uid, node] as const),
    client.list(namespace ? claimsIn(namespace) : CLAIMS, {}, (object: WireClaim) => {
      const { metadata, status } = object;
      const isOurs = status?.allocation?.devices?.results?.some((each) => each.driver === DRIVER && !each.adminAccess);
      if (!isOurs) return undefined;
      const grant = guaranteeCell(grantedAmounts(claimEntry(object)));
      const claim = { namespace: metadata.namespace ?? "", claim: metadata.name, claimUid: metadata.uid, grant };
      return { claim, users: status?.reservedFor ?? [] };
    }),
  ]);
  const nodes = new Map(pods);
  return claims.flatMap(({ claim, users }) =>
    users.flatMap(({ name, uid }) => {
      const nodeName = nodes.get(uid);
      return nodeName ? { ...claim, pod: name, podUid: uid, node: nodeName } : [];
    }),
  );
}
