// Asks the agents for their figures, twice, through the API server's proxy.
import { setTimeout as sleep } from "node:timers/promises";
import PQueue from "p-queue";
import { ApiError, hasStatus } from "../../kube/api-error.ts";
import type { CommandClient } from "../../kube/command-client.ts";
import { podsIn } from "../../kube/paths.ts";
import { type Figures, MAX_UIDS_ASKED, type UsageQuestion, type UsageSample } from "../../model/usage.ts";
import { usageDefinitions } from "../../resources/registry.ts";
import { messageOf, NodeallocError } from "../../support/errors.ts";
import { type AgentPod, ClusterFacts } from "../cluster/facts.ts";

export interface AskOptions {
  /** The milliseconds between the two readings that a rate takes. */
  readonly window: number;
  readonly agentNamespace?: string;
  /** For each request. The default suits a command that has more to show than these figures. */
  readonly timeoutMs?: number;
}

export interface Unanswered {
  readonly node: string;
  readonly reason: string;
}

type Measured = Pick<UsageSample, "claimUid" | "podUid" | "device">;

export interface Answers {
  /** With the rates. */
  figuresOf(node: string, measured: Measured): Figures | undefined;
  readonly unanswered: readonly Unanswered[];
}

const REQUESTS_AT_ONCE = 100;
const TIMEOUT_MS = 4000;

const keyOf = ({ claimUid, podUid, device }: Measured): string => `${claimUid}/${podUid}/${device}`;

/** `questions` are by node. Throws when the user lacks a right. */
export async function askNodes(
  client: CommandClient,
  questions: ReadonlyMap<string, UsageQuestion>,
  { window, agentNamespace, timeoutMs = TIMEOUT_MS }: AskOptions,
): Promise<Answers> {
  const [only] = questions.size === 1 ? questions.keys() : [];
  const agents = questions.size > 0 ? await findAgents(client, only, agentNamespace) : [];
  const figures = new Map<string, Figures>();
  const unanswered: Unanswered[] = [];
  const queue = new PQueue({ concurrency: REQUESTS_AT_ONCE });

  async function ask(node: string, question: UsageQuestion): Promise<string | undefined> {
    // During an upgrade there are two, with one address.
    const onNode = agents.filter((each) => each.node === node);
    const serving = onNode.filter(({ usagePort }) => usagePort);
    const agent = serving.find(({ ready }) => ready) ?? serving[0];
    if (!agent)
      return onNode.length > 0 ? "its agent does not serve usage; see the chart's usage.enabled" : "it has no agent";
    const readNow = (): Promise<UsageSample[]> => queue.add(() => read(client.withTimeout(timeoutMs), agent, question));
    try {
      const before = new Map((await readNow()).map((sample) => [keyOf(sample), sample]));
      await sleep(window);
      for (const sample of await readNow())
        figures.set(`${node}/${keyOf(sample)}`, withRates(sample, before.get(keyOf(sample))).figures);
      return undefined;
    } catch (error) {
      if (hasStatus(error, 403)) throw missingRight("get pods/proxy", agent.namespace);
      const cause = error instanceof ApiError ? error.detail : messageOf(error);
      return agent.ready ? cause : `its agent is not ready (${agent.state}), and ${cause}`;
    }
  }

  const asked = Array.from(questions, async ([node, question]) => {
    const reason = await ask(node, question);
    if (reason) unanswered.push({ node, reason });
  });
  await Promise.all(asked).finally(() => queue.clear());
  return {
    figuresOf: (node, measured) => figures.get(`${node}/${keyOf(measured)}`),
    unanswered: unanswered.sort((a, b) => (a.node < b.node ? -1 : 1)),
  };
}

function missingRight(right: string, namespace: string): NodeallocError {
  const role = "ask to be bound to the Role nodealloc-usage-reader there";
  const elsewhere = "If the agents run in another namespace, name it with --agent-namespace";
  return new NodeallocError("unsupported", `you may not ${right} in namespace ${namespace}: ${role}. ${elsewhere}`);
}

async function findAgents(
  client: CommandClient,
  node: string | undefined,
  namespace: string | undefined,
): Promise<AgentPod[]> {
  const facts = new ClusterFacts(client);
  const fallback = namespace ?? "nodealloc";
  const agents = (await facts.agents(node, namespace)) ?? (await facts.agents(node, fallback));
  if (!agents) throw missingRight("list pods", fallback);
  return agents;
}

async function read(client: CommandClient, agent: AgentPod, question: UsageQuestion): Promise<UsageSample[]> {
  const path = `${podsIn(agent.namespace)}/${agent.name}:${agent.usagePort}/proxy/usage`;
  const samples: UsageSample[] = [];
  for (const [kind, all] of Object.entries(question)) {
    const uids = [...new Set<string>(all)];
    for (let from = 0; from < uids.length; from += MAX_UIDS_ASKED) {
      const query = { [kind]: uids.slice(from, from + MAX_UIDS_ASKED).join(",") };
      samples.push(...(await client.get<{ samples: UsageSample[] }>(path, query)).samples);
    }
  }
  return samples;
}

/** A counter that has started again gives no rate. A device's counter gives the use of the capacity that it is named for. */
export function withRates(now: UsageSample, before: UsageSample | undefined): UsageSample {
  const seconds = (now.at - (before?.at ?? now.at)) / 1000;
  const increases = Object.entries(now.figures).flatMap(([name, value]) => {
    const increase = Number(value) - Number(before?.figures[name]);
    return seconds > 0 && increase >= 0 && name.endsWith("_total") ? [[name, increase / seconds] as const] : [];
  });
  const rates = now.device
    ? increases.map(([name, rate]) => ({ [name.replace(/_total$/, "")]: rate }))
    : usageDefinitions().map((usage) => usage.rates?.(now.figures, Object.fromEntries(increases)));
  return { ...now, figures: Object.assign({}, now.figures, ...rates) };
}
