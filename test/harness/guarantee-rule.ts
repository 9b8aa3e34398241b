// Holds each claim that says `Guaranteed` to what the kernel shows, in every state that a test brings it to.
import { setTimeout as sleep } from "node:timers/promises";
import { toClaimView } from "../../src/kube/views.ts";
import type { WireClaim } from "../../src/kube/wire.ts";
import type { Cluster } from "./cluster.ts";
import { KernelView, kernelScript } from "./kernel-guarantees.ts";
import type { TestNamespace } from "./namespace.ts";
import type { TestNode } from "./test-node.ts";

/** The agent reads back every 30 s, and then repairs or says so. Kubelet's word on a pod lags too. */
const GRACE_MS = { host: 45_000, guest: 90_000 };
const PAUSE_MS = 2000;
/** The pause is at least this many times as long as a look, which leaves the emulated node to the test. */
const PAUSE_PER_LOOK = 15;

interface Contradiction {
  /** The grant, and the agent that has yet to put it right. */
  readonly key: string;
  readonly text: string;
  readonly graceMs: number;
}

/**
 * The process that answers for the node's conditions. They are as old as its last look, so nothing is held against a node
 * whose agent is away, suspended or only observing, and a new agent has the whole grace period.
 */
async function agentAtWork(cluster: Cluster, node: TestNode): Promise<string | undefined> {
  const [pids, allocation] = await Promise.all([node.agentPids(), cluster.find("NodeAllocation", node.name)]);
  if (pids.length !== 1 || allocation?.status?.mode !== "manage") return undefined;
  const { code, stdout } = await node.tryExec(["cat", `/proc/${pids[0]}/stat`]);
  return code === 0 && !/\) [TZ] /.test(stdout) ? String(pids[0]) : undefined;
}

async function look(cluster: Cluster, namespace: TestNamespace): Promise<Contradiction[]> {
  const guaranteed = (await namespace.list("ResourceClaim")).flatMap((claim) => {
    const { allocation = [], guarantees = [] } = toClaimView(claim as WireClaim);
    return guarantees
      .filter(({ status }) => status === "True")
      .flatMap(({ device, shareId }) => allocation.filter((each) => each.device === device && each.shareId === shareId))
      .map((grant) => ({ claim, grant }));
  });
  const found: Contradiction[] = [];
  for (const node of cluster.guest.powered ? [cluster.node, cluster.guest] : [cluster.node]) {
    const here = guaranteed.filter(({ grant }) => grant.pool === node.name);
    if (here.length === 0) continue;
    const pods = await cluster.list("Pod", { fieldSelector: `spec.nodeName=${node.name}` });
    const script = kernelScript(here.map(({ grant }) => grant.device));
    const kernel = new KernelView(await node.sh(script, { timeoutMs: 60_000 }), pods, await cluster.devices(node.name));
    const taken = here.flatMap(({ claim, grant }) => {
      const how = kernel.howTaken(claim, grant);
      return how
        ? { grant, text: `claim ${claim.metadata.name} says that ${grant.device} is Guaranteed, but ${how}` }
        : [];
    });
    const agent = taken.length > 0 && (await agentAtWork(cluster, node));
    const graceMs = node === cluster.guest ? GRACE_MS.guest : GRACE_MS.host;
    if (agent) found.push(...taken.map(({ grant, text }) => ({ key: `${grant.shareId}/${agent}`, text, graceMs })));
  }
  return found;
}

export interface GuaranteeWatch {
  /** Looks now, and waits out what it finds, so that a state which is about to end is judged too. */
  settle(): Promise<void>;
  /** Settles, and gives the breaches: contradictions that outlasted the grace period. */
  stop(): Promise<string[]>;
}

/** `graceMs` is for this rule's own test. */
export function watchGuarantees(cluster: Cluster, namespace: TestNamespace, graceMs?: number): GuaranteeWatch {
  const breaches = new Map<string, string>();
  const ended = new AbortController();
  let firstSeen = new Map<string, number>();

  /** Returns whether a contradiction is still within its grace period. */
  const judge = async (): Promise<boolean> => {
    const began = Date.now();
    const found = await look(cluster, namespace);
    firstSeen = new Map(found.map(({ key }) => [key, firstSeen.get(key) ?? Date.now()]));
    for (const each of found) {
      if (began - (firstSeen.get(each.key) ?? began) >= (graceMs ?? each.graceMs)) breaches.set(each.key, each.text);
    }
    return found.some(({ key }) => !breaches.has(key));
  };
  const watching = (async (): Promise<void> => {
    for (
      let pauseMs = PAUSE_MS;
      await sleep(pauseMs, true, { signal: ended.signal, ref: false }).catch(() => false);
    ) {
      const began = Date.now();
      // Tests stop the API server and cut the guest's power, and the agent can then say nothing either.
      const looked = await judge().then(
        () => true,
        () => firstSeen.clear(),
      );
      pauseMs = looked ? Math.max(PAUSE_MS, PAUSE_PER_LOOK * (Date.now() - began)) : PAUSE_MS;
    }
  })();

  const settle = async (): Promise<void> => {
    while (await judge()) await sleep(PAUSE_MS / 2);
  };
  return {
    settle: () => settle().catch(() => firstSeen.clear()),
    async stop() {
      ended.abort();
      await watching;
      // By now everything runs again, so a failure is this rule's own, and must not pass in silence.
      await settle().catch((error: Error) => breaches.set("", `the rule cannot look: ${error.stack}`));
      return [...breaches.values()];
    },
  };
}
