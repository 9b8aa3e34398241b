// Plays a rollout through on paper: each new pod needs room, and an old one goes only when the strategy lets it.
import { type DeviceClaim, insists, plainRequests } from "./claim-template.ts";
import { Ledger } from "./ledger.ts";
import { devicesFor, type Fit, fitOnNode, type Node, nodeRequests } from "./node-fit.ts";
import { chargeQuotas, type Quota, quotaLacks } from "./quota.ts";
import { matchesLabels, whyExcluded } from "./selectors.ts";
import type { PodTemplate, Workload } from "./workload.ts";

export interface Pace {
  readonly surge: number;
  readonly unavailable: number;
}

export const ONE_BY_ONE: Pace = { surge: 0, unavailable: 1 };

/** One pod of the workload. It may have no old pod yet, or no new one when there are too many. */
export interface Replica {
  /** What its old pod takes of nodes, devices and quotas. */
  readonly holds?: Ledger;
  /** Where its old pod runs. */
  readonly node?: string;
  /** For what ties it to some nodes: a clause to follow the name of any other. */
  readonly whyNotOn?: (node: Node) => string | undefined;
}

export interface Rollout {
  readonly pod: PodTemplate;
  readonly claim: DeviceClaim | undefined;
  /** In the order in which they are replaced. */
  readonly replicas: readonly Replica[];
  /** The nodes of the pods that are already as they should be. */
  readonly kept?: readonly string[];
  readonly wanted: number;
  /** Absent when nothing is known of them. */
  readonly nodes: readonly Node[] | undefined;
  readonly quotas: readonly Quota[];
  /** Of nodes and devices, all that is in use. Of quotas, what is beyond their status. */
  readonly used: Ledger;
}

interface Stall {
  readonly why: string;
  /** The one that comes nearest. */
  readonly node: string;
}

export interface Outcome {
  /** The node of each new pod that would run. */
  readonly placed: readonly string[];
  /** What the rollout adds to `used`. */
  readonly added: Ledger;
  /** Why the next pod would not run. Absent when all would. */
  readonly stall?: Stall;
}

export function paceOf({ kind, spec }: Workload, replicas: number): Pace {
  const { type, rollingUpdate } = spec?.strategy ?? spec?.updateStrategy ?? {};
  if (type === "Recreate") return { surge: 0, unavailable: replicas };
  if (type !== "RollingUpdate") return ONE_BY_ONE;
  const count = (value: number | string = 0, round: (exact: number) => number): number =>
    typeof value === "number" ? value : round((Number.parseInt(value, 10) * replicas) / 100);
  const surge = count(rollingUpdate?.maxSurge, Math.ceil);
  const unavailable = count(rollingUpdate?.maxUnavailable, kind === "DaemonSet" ? Math.ceil : Math.floor);
  return { surge, unavailable: surge + unavailable === 0 ? 1 : unavailable };
}

/** The topology keys by which the pod keeps away from others of its own workload, in this revision or in all. */
export function spreadTerms({ metadata, spec }: PodTemplate): { key: string; ownRevision: boolean }[] {
  return (spec.affinity?.podAntiAffinity?.requiredDuringSchedulingIgnoredDuringExecution ?? [])
    .filter(({ labelSelector }) => labelSelector && matchesLabels(labelSelector, metadata?.labels))
    .map(({ topologyKey, matchLabelKeys }) => ({ key: topologyKey, ownRevision: Boolean(matchLabelKeys?.length) }));
}

export function playRollout(rollout: Rollout, { surge, unavailable }: Pace): Outcome {
  const { pod, claim, replicas, kept = [], wanted, nodes, quotas } = rollout;
  const requests = nodeRequests(pod.spec);
  const asked = claim ? plainRequests(claim) : [];
  const charges = chargeQuotas(
    quotas,
    pod.spec,
    asked.map(({ exactly }) => exactly.deviceClassName),
  );
  const [used, added] = [new Ledger().add(rollout.used), new Ledger()];
  const old = replicas.filter(({ holds }) => holds);
  const placed = [...kept];
  const byName = new Map(nodes?.map((node) => [node.name, node]));
  const terms = spreadTerms(pod);

  const crowding = (node: Node): string[] =>
    terms.flatMap(({ key, ownRevision }) => {
      const domain = node.labels?.[key];
      const peers = [...placed, ...(ownRevision ? [] : old.map((each) => each.node ?? ""))];
      const isTaken = domain !== undefined && peers.some((name) => byName.get(name)?.labels?.[key] === domain);
      return isTaken ? `shares its ${key} with another of these pods, against their anti-affinity` : [];
    });

  /** A node that is closed to the pod is the farthest, then one that its peers have taken, then one that only caps. */
  const tryNode = (replica: Replica, node: Node): Fit & { node: string; distance: number } => {
    const excluded = replica.whyNotOn?.(node) ?? whyExcluded(pod.spec, node);
    if (excluded) return { node: node.name, takes: new Ledger(), lacks: [excluded], distance: 10_000 };
    const [{ takes, lacks }, crowded] = [fitOnNode(node, requests, claim, used), crowding(node)];
    const isCapped = node.devices && asked.some((each) => insists(each) && !devicesFor(node, each).length);
    const distance = lacks.length + (isCapped ? 10 : 0) + 100 * crowded.length;
    return { node: node.name, takes, lacks: [...lacks, ...crowded], distance };
  };

  /** Where the pod would run, or else the node that comes nearest. Its old pod's node is tried first. */
  const place = (replica: Replica): { takes: Ledger; node: string } | Stall => {
    const overQuota = quotaLacks(quotas, charges, used);
    const [first = { name: "" }] = nodes ?? [];
    let nearest = tryNode(replica, byName.get(replica.node ?? "") ?? first);
    for (const node of nodes ?? []) {
      if (nearest.distance === 0) break;
      const other = tryNode(replica, node);
      if (other.distance < nearest.distance) nearest = other;
    }
    const { node, takes, lacks } = nearest;
    if (lacks.length + overQuota.length === 0) return { takes: takes.add(charges), node };
    const noRoom = lacks.length > 0 ? [`no node can hold it: the nearest, ${node}, ${lacks.join("; ")}`] : [];
    return { why: [...overQuota, ...noRoom].join("; "), node };
  };

  const book = (ledger: Ledger, sign: bigint): void => {
    used.add(ledger, sign);
    added.add(ledger, sign);
  };
  while (placed.length < wanted) {
    const present = old.length + placed.length;
    const result = present < wanted + surge ? place(replicas[placed.length - kept.length] ?? {}) : undefined;
    if (result && "takes" in result) {
      book(result.takes, 1n);
      placed.push(result.node);
    } else if (!result || (old.length > 0 && present > wanted - unavailable)) {
      book(old.shift()?.holds ?? new Ledger(), -1n);
    } else {
      return { placed, added, stall: result };
    }
  }
  for (const { holds = new Ledger() } of old) book(holds, -1n);
  return { placed, added };
}
