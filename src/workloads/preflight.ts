// Everything that is checked before a workload is changed. It stores nothing.

import { isReady } from "../kube/pod-status.ts";
import type { WirePod } from "../kube/wire.ts";
import { sum } from "../support/arithmetic.ts";
import { listSome } from "../support/short-list.ts";
import { tryAdmission } from "./admission.ts";
import { claimAlias, type DeviceClaim, insists, plainRequests } from "./claim-template.ts";
import type { ClaimUse, ClusterReader } from "./cluster-reader.ts";
import type { Edit } from "./edit.ts";
import { Ledger } from "./ledger.ts";
import { ordinalOf } from "./leftovers.ts";
import { chargeNode, type Node, nodeRequests } from "./node-fit.ts";
import { containersTotal, formatMillis, millis, podTotals, SIDES, stated } from "./pod-resources.ts";
import { chargeQuotas, type Quota } from "./quota.ts";
import {
  ONE_BY_ONE,
  type Outcome,
  type Pace,
  paceOf,
  playRollout,
  type Replica,
  type Rollout,
  spreadTerms,
} from "./rollout.ts";
import { matchesNode, whyExcluded } from "./selectors.ts";
import { ANNOTATION, amountsOf, readSettings } from "./settings.ts";
import { delays, gitOps, lostGuarantees, movedThresholds, outgrownLimits, owners } from "./side-effects.ts";
import {
  containerNamed,
  containersOf,
  type PodSpec,
  type PodTemplate,
  podTemplateOf,
  templatesNamedBy,
  type Workload,
} from "./workload.ts";

export interface Verdict {
  /** Reasons not to make the change. */
  readonly obstacles: readonly string[];
  readonly warnings: readonly string[];
}

type Play = (pace: Pace, claim?: DeviceClaim) => Promise<Outcome>;

/** Beyond this many nodes, one list of all pods is cheaper than a list for each. */
const MAX_NODE_LISTS = 20;

/** What is wrong in any cluster. */
export function faultsOfPod({ workload, template }: Edit): string[] {
  const { spec } = podTemplateOf(workload);
  const beyond = SIDES.flatMap((side) =>
    Object.entries(spec.resources?.[side] ?? {}).flatMap(([resource, allowed]) => {
      const limits = side === "limits" ? spec.containers.map((each) => stated(each, side, resource) ?? 0n) : [];
      const needed = [containersTotal(spec, "requests", resource), ...limits].find(
        (each) => each > (millis(allowed) ?? each),
      );
      return needed
        ? `the pod's own ${side}.${resource} is ${allowed}, and its containers need ${formatMillis(resource, needed)}; raise it`
        : [];
    }),
  );
  const bypass =
    template && spec.nodeName
      ? ["the pod has a nodeName, so no scheduler would allocate its claim; use a nodeSelector"]
      : [];
  return [...beyond, ...bypass, ...(beyond.length > 0 ? [] : uncoveredGrants(workload))];
}

/** An agent refuses such a pod. An init container's request does not add to the others', though its grant does. */
function uncoveredGrants(workload: Workload): string[] {
  const requests = podTotals(podTemplateOf(workload).spec, "requests");
  const amounts = [...readSettings(workload).values()].flatMap(amountsOf);
  return [...new Set(amounts.flatMap(({ containerResource }) => containerResource ?? []))].flatMap((resource) => {
    const own = amounts.filter(({ containerResource }) => containerResource === resource);
    const [requested, claimed] = [requests.get(resource) ?? 0n, sum(own.map(({ quantity }) => millis(quantity) ?? 0n))];
    return requested < claimed
      ? `the pod requests ${formatMillis(resource, requested)} of ${resource} and its grants come to ` +
          `${formatMillis(resource, claimed)}, so an agent would refuse it; raise a request, or grant less`
      : [];
  });
}

/** For a new pod that could not be checked. That is harmless only if the old pods stay until the new ones run. */
function blindRollout(workload: Workload, pods: readonly WirePod[] | undefined): string[] {
  const { kind, spec } = workload;
  const present = pods?.length ?? (kind === "DaemonSet" ? 1 : (spec?.replicas ?? 0));
  if (present === 0 || spec?.updateStrategy?.type === "OnDelete" || paceOf(workload, present).unavailable === 0)
    return [];
  return [
    "its rollout stops a pod before the new one runs, and it takes the rights to create pods and to list " +
      "ResourceSlices to know that the new one can",
  ];
}

/** Checks the edits of one command. Each is checked with the room that those before it leave. */
export class Preflight {
  readonly #promised = new Ledger();

  constructor(private readonly reader: ClusterReader) {}

  async check(edit: Edit): Promise<Verdict> {
    const { reader } = this;
    const { workload, template } = edit;
    const { namespace = "" } = workload.metadata;
    const [pods, autoscalers = [], classes] = await Promise.all([
      workload.kind === "CronJob" ? [] : reader.pods(workload),
      workload.kind === "CronJob" || workload.kind === "DaemonSet" ? [] : reader.autoscalers(namespace),
      template && reader.classNames(),
    ]);
    const own = pods?.filter((pod) => isPodOf(workload, pod));
    const admission = await tryAdmission(reader, edit, own?.[0]);
    const quotas = await reader.quotas(namespace);
    const missing = new Set(
      (template ? plainRequests(template.spec.spec.devices) : [])
        .map(({ exactly }) => exactly.deviceClassName)
        .filter((name) => classes && !classes.includes(name)),
    );
    const room = await this.#checkRoom(edit, admission.pod, own, quotas ?? []);
    const faults = faultsOfPod(edit);
    const limits = await outgrownLimits(reader, workload, admission.pod, own ?? []);
    const failures = [
      ...faults,
      // The server's words for the same fault would add nothing.
      ...admission.refusals.filter((refusal) => faults.length === 0 || !/pod-level|pod limits|aggregate/.test(refusal)),
      ...(quotas && own ? [] : admission.overQuota),
      ...[...missing].map((name) => `the cluster has no DeviceClass ${name}; \`kubectl nodealloc doctor\` says why`),
      ...room.obstacles,
      ...limits.obstacles,
    ];
    const surprises = [...owners(workload, true), ...movedThresholds(edit, autoscalers), ...lostGuarantees(edit)];
    const warnings = [
      ...room.warnings,
      ...limits.warnings,
      ...delays(workload, own ?? []),
      ...owners(workload, false),
      ...gitOps(workload),
    ];
    if (template) {
      const isChecked = admission.isAnswered && (await reader.nodes(true))?.every(({ devices }) => devices);
      return { obstacles: [...failures, ...surprises, ...(isChecked ? [] : blindRollout(workload, own))], warnings };
    }
    // Taking the claim away is how one recovers, so only harm to a pod that runs stands in its way.
    return own?.some(({ status }) => status?.phase === "Running") !== false
      ? { obstacles: failures, warnings: [...surprises, ...warnings] }
      : { obstacles: [], warnings: [...failures, ...surprises, ...warnings] };
  }

  async #checkRoom(
    edit: Edit,
    pod: PodTemplate,
    pods: readonly WirePod[] | undefined,
    quotas: readonly Quota[],
  ): Promise<Verdict> {
    const { workload, template } = edit;
    const claim = template?.spec.spec.devices;
    const [nodes, claims] = await Promise.all([
      this.reader.nodes(Boolean(claim)),
      this.reader.claims(workload.metadata.namespace ?? "", Boolean(claim)),
    ]);
    const eligible = (nodes ?? []).filter((node) => !whyExcluded(pod.spec, node));
    const staying = (pods ?? []).filter(({ metadata }) => !metadata.deletionTimestamp);
    const isDaemonSet = workload.kind === "DaemonSet";
    const wanted = isDaemonSet ? staying.filter(({ spec }) => spec?.nodeName).length : (workload.spec?.replicas ?? 0);

    if (staying.length === 0 && nodes && eligible.length === 0)
      return {
        obstacles: [],
        warnings: ["no node suits its pods at present, so the claim has not been compared with any"],
      };
    const used = new Ledger().add(this.#promised);
    for (const { holds } of claims) used.add(holds);
    if (wanted === 0 || !pods)
      return this.#checkOnePod({ pod, claim, nodes, quotas, replicas: [], wanted: 1, used }, Boolean(pods));

    const holdings = holdingsOf(edit.original, claims, quotas);
    for (const each of pods) {
      used.add(chargeNode(each.spec?.nodeName ?? "", nodeRequests(each.spec as PodSpec)));
      if (!staying.includes(each)) used.add(holdings(each), -1n);
    }
    const pace = paceOf(workload, wanted);
    // The old pod is then gone before it is known whether the new one runs, so a doubt counts against the change.
    const stopsFirst = pace.surge === 0;
    const outdated = staying.filter((each) => !isRestoredBy(edit, each));
    const kept = staying.flatMap((each) => (outdated.includes(each) ? [] : (each.spec?.nodeName ?? [])));
    const replicas = await this.#replicas(workload, outdated, wanted - kept.length, holdings, stopsFirst);
    // Its controller adds the tolerations that its pods need where they already are.
    const reachable = isDaemonSet ? nodes?.map((node) => ({ ...node, taints: [] })) : nodes;
    const play = this.#player({ pod, claim, nodes: reachable, quotas, replicas, kept, wanted, used }, pods);
    const { stall, placed, added } = await play(pace);
    if (stall) {
      const why = await explainStall(workload, { stall, placed, added }, wanted, play);
      return { obstacles: [why + (await capAdvice(claim, pace, play))], warnings: [] };
    }
    this.#promised.add(added);
    const moves = replicas.flatMap(({ node }, at) => {
      const next = placed[kept.length + at];
      return node && next && next !== node ? next : [];
    });
    const unchecked = uncheckedMoves(edit, moves);
    return stopsFirst ? { obstacles: unchecked, warnings: [] } : { obstacles: [], warnings: unchecked };
  }

  /** For a workload with no rollout to play: it has no pods, or the user may not see them. */
  async #checkOnePod(one: Rollout, isIdle: boolean): Promise<Verdict> {
    const emptied = { ...one, used: new Ledger(), quotas: one.quotas.map((quota) => ({ ...quota, status: {} })) };
    const never = playRollout(emptied, ONE_BY_ONE).stall;
    if (never) {
      const advice = await capAdvice(one.claim, ONE_BY_ONE, async (pace, claim) =>
        playRollout({ ...emptied, claim }, pace),
      );
      return { obstacles: [`the new pod could never run, because ${never.why}${advice}`], warnings: [] };
    }
    const play = this.#player(one, []);
    const notNow = isIdle ? (await play(ONE_BY_ONE)).stall : undefined;
    if (!notNow) return { obstacles: [], warnings: [] };
    const advice = await capAdvice(one.claim, ONE_BY_ONE, play);
    return { obstacles: [], warnings: [`a pod made now would have to wait, because ${notNow.why}${advice}`] };
  }

  /** Plays a rollout, and reads the other pods of only those nodes that its outcome rests on. */
  #player(rollout: Rollout, own: readonly WirePod[]): Play {
    const counted = new Set(own.map(({ metadata }) => metadata.uid));
    const read = new Set<string>();
    let isAllRead = !rollout.nodes?.some(({ allocatable }) => allocatable);
    return async (pace, claim = rollout.claim) => {
      for (;;) {
        const outcome = playRollout({ ...rollout, claim }, pace);
        const unread = [...new Set([...outcome.placed, outcome.stall?.node ?? ""])].filter(
          (node) => node && !read.has(node),
        );
        if (isAllRead || unread.length === 0) return outcome;
        for (const node of unread) read.add(node);
        isAllRead = read.size > MAX_NODE_LISTS;
        const lists = await Promise.all((isAllRead ? [undefined] : unread).map((node) => this.reader.requestsOn(node)));
        isAllRead ||= lists.includes(undefined);
        for (const { uid, holds } of lists.flatMap((list) => list ?? [])) {
          if (!counted.has(uid)) rollout.used.add(holds);
          counted.add(uid);
        }
      }
    };
  }

  /** Controllers replace the pods that are not ready first, and a StatefulSet then goes down from its last. */
  async #replicas(
    { kind, metadata }: Workload,
    pods: readonly WirePod[],
    wanted: number,
    holdings: (pod: WirePod) => Ledger,
    stopsFirst: boolean,
  ): Promise<Replica[]> {
    const rank = (pod: WirePod): number => Number(Boolean(pod.spec?.nodeName)) + Number(isReady(pod));
    const ordered = pods
      .filter(({ spec }) => kind !== "DaemonSet" || spec?.nodeName)
      .sort((a, b) => rank(a) - rank(b) || ordinalOf(b) - ordinalOf(a));
    const replicas: Replica[] = kind === "StatefulSet" ? Array(Math.max(wanted - pods.length, 0)).fill({}) : [];
    for (const pod of ordered) {
      const node = pod.spec?.nodeName;
      const volumes = (pod.spec?.volumes ?? []).flatMap(
        ({ persistentVolumeClaim }) => persistentVolumeClaim?.claimName ?? [],
      );
      const affinities = await Promise.all(
        volumes.map((name) => this.reader.volumeAffinity(metadata.namespace ?? "", name)),
      );
      const whyNotOn = (other: Node): string | undefined => {
        if (kind === "DaemonSet" && other.name !== node) return "has its own pod of this DaemonSet";
        const at = affinities.findIndex((affinity) =>
          affinity ? !matchesNode(affinity.required, other) : stopsFirst && node && other.name !== node,
        );
        return at < 0 ? undefined : `${affinities[at] ? "cannot" : "may be unable to"} mount the volume ${volumes[at]}`;
      };
      replicas.push({ holds: holdings(pod), node, whyNotOn });
    }
    return replicas;
  }
}

/** Selectors of different workloads may overlap. */
function isPodOf({ kind, metadata }: Workload, pod: WirePod): boolean {
  const replicaSet = `${metadata.name?.slice(0, 242)}-${pod.metadata.labels?.["pod-template-hash"]}`;
  return (pod.metadata.ownerReferences ?? []).some(({ uid, name }) =>
    kind === "Deployment" ? name === replicaSet : uid === metadata.uid,
  );
}

/** Whether the edit goes back to the revision of a pod that a stalled rollout never replaced. Such a pod stays. */
function isRestoredBy({ original, workload }: Edit, { metadata, spec, status }: WirePod): boolean {
  const [before, after] = [podTemplateOf(original), podTemplateOf(workload)];
  const settings = metadata.annotations?.[ANNOTATION];
  return (
    spec !== undefined &&
    status?.phase === "Running" &&
    settings !== before.metadata?.annotations?.[ANNOTATION] &&
    settings === after.metadata?.annotations?.[ANNOTATION] &&
    Object.entries(after.metadata?.annotations ?? {}).every(([key, value]) => metadata.annotations?.[key] === value) &&
    templatesNamedBy(spec).join() === templatesNamedBy(after.spec).join() &&
    containersOf(after).every(({ name, image }) => containerNamed({ spec }, name)?.image === image)
  );
}

/** What an old pod frees that a new one could use. Its other claims are taken again by the new pod. */
function holdingsOf(
  original: Workload,
  claims: readonly ClaimUse[],
  quotas: readonly Quota[],
): (pod: WirePod) => Ledger {
  const aliases = [...readSettings(original).keys()].map(claimAlias);
  const others = (podTemplateOf(original).spec.resourceClaims ?? [])
    .map(({ name }) => name)
    .filter((name) => !aliases.includes(name));
  const byName = new Map(
    claims.filter(({ namespace }) => namespace === original.metadata.namespace).map((claim) => [claim.name, claim]),
  );
  return (pod) => {
    const spec = pod.spec as PodSpec;
    const own = (pod.status?.resourceClaimStatuses ?? []).flatMap(({ name, resourceClaimName = "" }) =>
      others.includes(name) ? [] : (byName.get(resourceClaimName) ?? []),
    );
    const holds = chargeQuotas(
      quotas,
      spec,
      own.flatMap(({ classes }) => classes),
    );
    for (const claim of own) holds.add(claim.holds);
    return holds.add(chargeNode(spec.nodeName ?? "", nodeRequests(spec)));
  };
}

/** A sentence to add where only the guarantees that the claim selects keep its pods from running. */
async function capAdvice(claim: DeviceClaim | undefined, pace: Pace, play: Play): Promise<string> {
  if (!claim || !plainRequests(claim).some(insists)) return "";
  const requests = plainRequests(claim).map(({ name, exactly }) => ({ name, exactly: { ...exactly, selectors: [] } }));
  const { stall } = await play(pace, { ...claim, requests });
  return stall ? "" : ". There is room where a grant is only a cap, which --no-guaranteed accepts";
}

async function explainStall(
  { kind }: Workload,
  { stall, placed }: Outcome,
  wanted: number,
  play: Play,
): Promise<string> {
  const ways: [Pace, string][] = [];
  if (kind !== "StatefulSet") ways.push([ONE_BY_ONE, "set its maxSurge to 0 and its maxUnavailable to 1"]);
  if (kind === "Deployment") ways.push([{ surge: 0, unavailable: wanted }, "set its strategy to Recreate"]);
  for (const [pace, advice] of ways) {
    if ((await play(pace)).stall) continue;
    return `the rollout would stall, because a new pod must run before an old one goes, and ${stall?.why}. Make room, or ${advice}`;
  }
  return placed.length === 0
    ? `the new pod would not run, because ${stall?.why}`
    : `only ${placed.length} of ${wanted} new pods would run. The next would not, because ${stall?.why}`;
}

/** These rules held where the old pods are, and are not evaluated for the nodes that they would move to. */
function uncheckedMoves({ workload, template }: Edit, destinations: readonly string[]): string[] {
  const pod = podTemplateOf(workload);
  const { affinity, topologySpreadConstraints = [], resourceClaims = [] } = pod.spec;
  const terms = [affinity?.podAffinity, affinity?.podAntiAffinity].flatMap(
    (each) => each?.requiredDuringSchedulingIgnoredDuringExecution ?? [],
  );
  const rules = [
    terms.length > spreadTerms(pod).length && "affinity to other pods",
    topologySpreadConstraints.some(({ whenUnsatisfiable }) => whenUnsatisfiable === "DoNotSchedule") &&
      "topology spread",
    resourceClaims.length > Number(Boolean(template)) && "other claims",
  ].filter(Boolean);
  const names = listSome(destinations.filter(Boolean));
  return rules.length > 0 && names
    ? [`its pods may have to move to ${names}, which has not been checked against their ${rules.join(" and ")}`]
    : [];
}
