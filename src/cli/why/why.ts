import { isRunning } from "../../kube/pod-status.ts";
import type { WirePod } from "../../kube/wire.ts";
import { escapeControls } from "../../support/safe-text.ts";
import { listSome } from "../../support/short-list.ts";
import { connect } from "../cluster/access.ts";
import { ClusterFacts } from "../cluster/facts.ts";
import type { ClusterFlags } from "../cluster/flags.ts";
import { readSubject, type Subject, selectPods } from "../cluster/subjects.ts";
import { print, sentence } from "../shared/output.ts";
import type { AskOptions } from "../usage/agents.ts";
import { diagnose, MAX_PODS_EXPLAINED } from "./diagnose.ts";
import { type Diagnosis, gatherEvidence } from "./evidence.ts";
import { linesOfUse, type Use } from "./held-back.ts";
import { measureUse } from "./neighbours.ts";

interface Explanation extends Diagnosis {
  readonly pod: string;
  readonly node?: string;
  /** For a pod that runs. */
  readonly use?: Use;
}

interface WhyFlags extends ClusterFlags, Pick<AskOptions, "window" | "agentNamespace"> {
  readonly selector?: string;
}

/** 1 and 2 mean that the command itself failed, as for every command. */
const EXIT_STATUS = { well: 0, claimAtFault: 3, notYetWell: 4 } as const;

interface Answer {
  readonly exitStatus: number;
  readonly json: object;
  readonly lines: readonly string[];
}

/** Without `named`, a pod's name or `TYPE/NAME`, it explains the pods that the selector chooses. */
export async function showWhy(named: string | undefined, flags: WhyFlags): Promise<void> {
  const client = connect(flags);
  const facts = new ClusterFacts(client);
  const { namespace } = client.target;
  const subject = await (named === undefined ? selectPods(client, flags.selector) : readSubject(client, named));
  const [pod] = subject.kind === "Pod" ? subject.pods : [];
  const { json, lines, exitStatus } = await (pod ? aboutPod(facts, pod, flags) : aboutPods(facts, subject, flags));
  const unreadable = [...facts.gaps].sort();
  const gaps = unreadable.length > 0 ? [`This may be incomplete: you may not read ${unreadable.join(", ")}.`] : [];
  print(flags.output, { namespace, ...json, unreadable }, () => [...lines, ...gaps].map(escapeControls).join("\n"));
  process.exitCode = exitStatus;
}

function exitStatusFor(pods: readonly WirePod[], explanations: readonly Diagnosis[]): number {
  if (explanations.some(({ problem }) => problem)) return EXIT_STATUS.claimAtFault;
  const isUp = (pod: WirePod): boolean => isRunning(pod) || pod.status?.phase === "Succeeded";
  const isUnsettled = ({ reason }: Diagnosis): boolean => reason === "Unconfirmed" || reason === "Terminating";
  const isWell = pods.length > 0 && pods.every(isUp) && !explanations.some(isUnsettled);
  return isWell ? EXIT_STATUS.well : EXIT_STATUS.notYetWell;
}

async function explain(facts: ClusterFacts, pods: readonly WirePod[], flags: WhyFlags): Promise<Explanation[]> {
  const evidence = await Promise.all(pods.map((pod) => gatherEvidence(facts, pod)));
  const uses = await measureUse(facts, evidence, flags);
  return evidence.map((each) => {
    const { metadata, spec } = each.pod;
    return { pod: metadata.name, node: spec?.nodeName, ...diagnose(each), use: uses.get(metadata.uid) };
  });
}

function linesOf({ summary, fix }: Diagnosis): string[] {
  return fix ? [summary, `What to do: ${fix}`] : [summary];
}

async function aboutPod(facts: ClusterFacts, pod: WirePod, flags: WhyFlags): Promise<Answer> {
  const explanations = await explain(facts, [pod], flags);
  const lines = explanations.flatMap((each) => [...linesOf(each), ...(each.use ? linesOfUse(each.use) : [])]);
  return { json: explanations[0] ?? {}, lines, exitStatus: exitStatusFor([pod], explanations) };
}

/** Pods that do not run come first, and those with the same reason share one explanation. */
async function aboutPods(
  facts: ClusterFacts,
  { kind, name, pods, failure }: Subject,
  flags: WhyFlags,
): Promise<Answer> {
  const chosen = pods.toSorted((a, b) => Number(isRunning(a)) - Number(isRunning(b))).slice(0, MAX_PODS_EXPLAINED);
  const explanations = await explain(facts, chosen, flags);
  const omitted = pods.length - chosen.length;
  const lines = explanations.flatMap((explanation) => {
    const [first, ...others] = explanations.filter(({ reason }) => reason === explanation.reason);
    if (explanation !== first) return [];
    const likewise = others.length > 0 ? [`Likewise: ${listSome(others.map(({ pod }) => pod))}.`] : [];
    return [...linesOf(explanation), ...likewise];
  });
  const [telling, ...alike] = explanations.filter(({ use }) => use?.heldBack.length);
  const { use } = telling ?? explanations.find((each) => each.use) ?? {};
  if (use) lines.push(...linesOfUse(use));
  if (alike.length > 0) lines.push(`Held back too: ${listSome(alike.map(({ pod }) => pod))}.`);
  if (failure) lines.unshift(sentence(`${kind} ${name} cannot create pods: ${failure}`));
  else if (pods.length === 0 && !kind) lines.push("No pod of this namespace has those labels.");
  else if (pods.length === 0) lines.push(`${kind} ${name} has no pods. If it should, see \`kubectl describe\`.`);
  if (omitted > 0) lines.push(`${omitted} more pods were not looked at.`);
  const exitStatus = exitStatusFor(pods, explanations) || (failure ? EXIT_STATUS.notYetWell : EXIT_STATUS.well);
  return { json: { kind, name, failure, pods: explanations, omitted }, lines, exitStatus };
}
