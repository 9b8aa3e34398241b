// Measures the pods that `why` is asked about, and those beside them that the user may see.
import { PODS, podsIn } from "../../kube/paths.ts";
import { isRunning } from "../../kube/pod-status.ts";
import type { WirePod } from "../../kube/wire.ts";
import type { Figures } from "../../model/usage.ts";
import { messageOf } from "../../support/errors.ts";
import { DRIVER, qualifiedName } from "../../support/names.ts";
import { nodesOfSlices } from "../../workloads/fleet.ts";
import { byField, ClusterFacts } from "../cluster/facts.ts";
import { type Answers, type AskOptions, askNodes } from "../usage/agents.ts";
import type { Evidence } from "./evidence.ts";
import { judgeUse, notMeasured, type Use } from "./held-back.ts";

/** By the UID of each pod that runs. */
export async function measureUse(
  { client }: ClusterFacts,
  evidence: readonly Evidence[],
  options: AskOptions,
): Promise<Map<string, Use>> {
  // What may not be read for this is no gap in the diagnosis.
  const facts = new ClusterFacts(client);
  const running = evidence.filter(({ pod }) => isRunning(pod) && !pod.metadata.deletionTimestamp);
  const uses = new Map<string, Use>();
  const onNodes = [...new Set(running.map(({ pod }) => pod.spec?.nodeName ?? ""))].map(async (node) => {
    const here = running.filter(({ pod }) => pod.spec?.nodeName === node);
    const judge = await measureNode(facts, node, here, options).catch(
      (error: unknown) =>
        ({ pod }: Evidence) =>
          notMeasured(pod, messageOf(error)),
    );
    for (const each of here) uses.set(each.pod.metadata.uid, judge(each));
  });
  await Promise.all(onNodes);
  return uses;
}

const claimUidsOf = ({ claims }: Evidence): string[] => claims.flatMap(({ object }) => object?.metadata.uid ?? []);

async function measureNode(
  facts: ClusterFacts,
  node: string,
  asked: readonly Evidence[],
  options: AskOptions,
): Promise<(evidence: Evidence) => Use> {
  const pick = ({ metadata: { uid, name, namespace = "" }, status }: WirePod) =>
    status?.phase === "Running" ? { uid, name: qualifiedName({ namespace, name }) } : undefined;
  const list = (path: string) => facts.list("pods", path, byField("spec.nodeName", node), pick);
  const [everyPod, slices] = await Promise.all([list(PODS), facts.slices(node)]);
  const visible = everyPod ?? (await list(podsIn(facts.client.target.namespace))) ?? [];
  const pods = [...asked.map(({ pod }) => pod.metadata), ...visible].map(({ uid }) => uid);
  const answers = await askNodes(
    facts.client,
    new Map([[node, { pods, claims: asked.flatMap(claimUidsOf) }]]),
    options,
  );
  const devices = slices && (nodesOfSlices(slices.filter(({ driver }) => driver === DRIVER))[0]?.devices ?? []);
  return (evidence) => {
    const { pod } = evidence;
    const figures = figuresWithGrants(answers, node, evidence);
    if (!figures)
      return notMeasured(pod, `on node ${node}, ${answers.unanswered[0]?.reason ?? "the agent has no figures for it"}`);
    const neighbours = visible
      .filter(({ uid }) => uid !== pod.metadata.uid)
      .map(({ uid, name }) => ({ name, figures: answers.figuresOf(node, { podUid: uid }) ?? {} }));
    return judgeUse({
      pod,
      figures,
      neighbours,
      seesAll: everyPod !== undefined,
      devices,
      seconds: options.window / 1000,
    });
  };
}

/** A claim's figure is of the containers that it binds, and goes before the whole pod's. */
function figuresWithGrants(answers: Answers, node: string, evidence: Evidence): Figures | undefined {
  const podUid = evidence.pod.metadata.uid;
  const ofPod = answers.figuresOf(node, { podUid });
  const ofClaims = claimUidsOf(evidence).flatMap((claimUid) =>
    Object.entries(answers.figuresOf(node, { claimUid, podUid }) ?? {}),
  );
  return ofPod && { ...ofPod, ...Object.fromEntries(ofClaims.filter(([, value]) => value !== undefined)) };
}
