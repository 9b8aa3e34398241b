import type { CoreV1Event, V1Deployment } from "@kubernetes/client-node";
import { hasStatus } from "../../kube/api-error.ts";
import { claimsIn, eventsIn, objectPath, selecting, templatesIn } from "../../kube/paths.ts";
import { claimsOf } from "../../kube/views.ts";
import type { Wire, WireClaim, WireObject, WirePod, WireSlice } from "../../kube/wire.ts";
import type { PodClaim } from "../../model/cluster.ts";
import { type Reason, remedyFor } from "../../model/reasons.ts";
import type { ClaimStatus } from "../../status/schema.ts";
import { CLAIM, CONTROLLER, LABEL } from "../../workloads/labelled.ts";
import { ANNOTATION } from "../../workloads/settings.ts";
import {
  type AgentPod,
  byField,
  type ClusterFacts,
  type NodeFacts,
  type NodeReport,
  type WireDeviceClass,
} from "../cluster/facts.ts";
import { entryFromStatus } from "../cluster/own-claims.ts";

/** All that an explanation rests on. What the user may not read, or the pod's stage does not need, is absent. */
export interface Evidence {
  readonly now: number;
  readonly pod: WirePod;
  readonly claims: readonly (PodClaim & { readonly object?: WireClaim })[];
  /** The pod's, newest first. */
  readonly events: readonly { readonly reason: string; readonly message: string }[];
  readonly classes?: readonly WireDeviceClass[];
  /** Of the pod's node or, until it has one, of all nodes. */
  readonly nodes?: readonly NodeFacts[];
  readonly reports?: readonly NodeReport[];
  readonly agents?: readonly AgentPod[];
  readonly slices?: readonly WireSlice["spec"][];
  readonly label?: LabelEvidence;
}

export interface Diagnosis {
  readonly reason: Reason;
  /** Whether the pod is held up or unprotected because of a claim. */
  readonly problem: boolean;
  /** One sentence, and for a running pod those that say which grants are guaranteed. */
  readonly summary: string;
  readonly fix?: string;
}

export interface Cause {
  readonly reason: Reason;
  /** A clause that can follow "because". */
  readonly because: string;
  /** What this case adds to the reason's remedy. */
  readonly hint?: string;
}

export function adviceFor({ reason, hint }: Omit<Cause, "because">): string {
  return [remedyFor(reason), hint].filter(Boolean).join(" ");
}

/** Leaves out the sentences that recommend a command which is of no use to this reader. */
export function withoutCommands(advice: string, commands: RegExp): string {
  const isUseless = (text: string): boolean => commands.test(/`(?:kubectl )?nodealloc ([^`]*)`/.exec(text)?.[1] ?? "");
  return advice
    .split(/(?<=\.) (?=[A-Z`])/)
    .filter((text) => !isUseless(text))
    .join(" ");
}

export async function gatherEvidence(facts: ClusterFacts, pod: WirePod): Promise<Evidence> {
  const { namespace = "", uid } = pod.metadata;
  const named = claimsOf(pod);
  const label = await gatherLabelEvidence(facts, pod);
  if (named.length === 0) return { now: Date.now(), pod, claims: [], events: [], label };
  const node = pod.spec?.nodeName;
  const readClaim = async (claim: PodClaim): Promise<Evidence["claims"][number]> => ({
    ...claim,
    object: claim.claimName ? await facts.client.find(objectPath(claimsIn(namespace), claim.claimName)) : undefined,
  });
  const [claims, events = [], classes, nodes, reports, agents, slices] = await Promise.all([
    Promise.all(named.map(readClaim)),
    facts.list("Events", eventsIn(namespace), { fieldSelector: selecting({ "involvedObject.uid": uid }) }, toEvent),
    node ? undefined : facts.classes(),
    node || pod.spec?.nodeSelector ? facts.nodes(node) : undefined,
    facts.reports(node),
    facts.agents(node),
    facts.slices(node),
  ]);
  const newestFirst = events.toReversed().sort((a, b) => b.at - a.at);
  return { now: Date.now(), pod, claims, events: newestFirst, classes, nodes, reports, agents, slices, label };
}

function toEvent(event: Wire<CoreV1Event>): { reason: string; message: string; at: number } {
  const time = event.series?.lastObservedTime ?? event.lastTimestamp ?? event.eventTime ?? "";
  return { reason: event.reason ?? "", message: event.message ?? "", at: Date.parse(time) || 0 };
}

/** The node's entries for the pod's claims. They outlive the claims' objects. */
export function entriesOf({ pod, claims, reports }: Evidence): ClaimStatus[] {
  if (!reports) return claims.flatMap(({ object }) => (object && entryFromStatus(object, [pod])) ?? []);
  const isThePods = (entry: ClaimStatus): boolean =>
    entry.pods.some(({ uid }) => uid === pod.metadata.uid) ||
    claims.some(({ object }) => object?.metadata.uid === entry.uid);
  return reports.find(({ node }) => node === pod.spec?.nodeName)?.status.claims.filter(isThePods) ?? [];
}

export function driversOf(evidence: Evidence): string[] {
  const allocated = evidence.claims.flatMap(({ object }) => object?.status?.allocation?.devices?.results ?? []);
  return [
    ...new Set([...allocated, ...entriesOf(evidence).flatMap(({ devices }) => devices)].map(({ driver }) => driver)),
  ];
}

// What `why` and `doctor` read about the label. The admission policy adds a pod's claim, and the controller makes the
// claim's template.

export const POLICY = "nodealloc-guarantee";
const POLICY_APIS = ["v1", "v1beta1"].map((version) => `/apis/admissionregistration.k8s.io/${version}`);

export interface Controller {
  readonly namespace: string;
  readonly ready: number;
  readonly wanted: number;
}

/** How far the cluster is set up for the label. What the user may not read is absent. */
export interface LabelSetup {
  /** Whether the API server serves MutatingAdmissionPolicies. Every user may find that out. */
  readonly supported: boolean;
  /** When the policy and its binding were both there, or false if one is missing. */
  readonly policySince?: number | false;
  readonly controllers?: readonly Controller[];
}

interface LabelEvidence extends LabelSetup {
  readonly templateExists?: boolean;
}

export async function readLabelSetup(facts: ClusterFacts): Promise<LabelSetup> {
  const [api, controllers] = await Promise.all([
    findPolicyApi(facts),
    facts.list("the controller's Deployment", "/apis/apps/v1/deployments", named(CONTROLLER), toController),
  ]);
  if (!api) return { supported: false, controllers };
  const createdAt = ({ metadata }: WireObject): number => Date.parse(metadata.creationTimestamp ?? "");
  const [policy, binding] = await Promise.all(
    ["mutatingadmissionpolicies", "mutatingadmissionpolicybindings"].map((resource) =>
      facts.list("MutatingAdmissionPolicies", `${api}/${resource}`, named(POLICY), createdAt),
    ),
  );
  const times = policy && binding && [...policy, ...binding];
  return { supported: true, policySince: times && times.length === 2 && Math.max(...times), controllers };
}

const named = (name: string) => byField("metadata.name", name);

function toController({ metadata, spec, status }: Wire<V1Deployment>): Controller {
  return { namespace: metadata?.namespace ?? "", ready: status?.readyReplicas ?? 0, wanted: spec?.replicas ?? 1 };
}

async function findPolicyApi({ client }: ClusterFacts): Promise<string | undefined> {
  for (const api of POLICY_APIS) {
    const served = await client.get<{ resources: { name: string }[] }>(api).catch((error: unknown) => {
      if (!hasStatus(error, 404)) throw error;
    });
    if (served?.resources.some(({ name }) => name === "mutatingadmissionpolicies")) return api;
  }
  return undefined;
}

/** Whether the pod has the label, has not ended, and has a claim neither from the label nor from `set`. */
export function isLabelIgnored({ metadata, spec, status }: WirePod): boolean {
  const hasEnded = metadata.deletionTimestamp || status?.phase === "Succeeded" || status?.phase === "Failed";
  if (hasEnded || (metadata.labels?.[LABEL] ?? "false") === "false") return false;
  const isSet = ANNOTATION in (metadata.annotations ?? {});
  return !spec?.resourceClaims?.some(({ name }) => isSet || name === CLAIM);
}

/** The template that the policy named, until the pod's claim has been made from it. */
export function awaitedTemplate({ metadata, spec, status }: WirePod): string | undefined {
  if (metadata.labels?.[LABEL] !== "true") return undefined;
  if (status?.resourceClaimStatuses?.some(({ name }) => name === CLAIM)) return undefined;
  return spec?.resourceClaims?.find(({ name }) => name === CLAIM)?.resourceClaimTemplateName;
}

/** Reads nothing for a pod that has no label, or that has its claim. */
async function gatherLabelEvidence(facts: ClusterFacts, pod: WirePod): Promise<LabelEvidence | undefined> {
  const template = awaitedTemplate(pod);
  if (!template) return isLabelIgnored(pod) ? readLabelSetup(facts) : undefined;
  const [setup, found] = await Promise.all([
    readLabelSetup(facts),
    facts.list("ResourceClaimTemplates", templatesIn(pod.metadata.namespace ?? ""), named(template), () => true),
  ]);
  return { ...setup, templateExists: found && found.length > 0 };
}
