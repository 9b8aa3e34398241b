import { AGENT_NAMESPACE, AGENT_RELEASE, cluster, type KubeObject } from "../../harness/index.ts";
import type { Machine } from "../../harness/machine.ts";

export const agentNamespace = cluster.namespace(AGENT_NAMESPACE);

/** A node's, oldest first. There are two during an upgrade. */
export async function agentPods(node = "node-a"): Promise<KubeObject[]> {
  const pods = await agentNamespace.list("Pod", {
    labelSelector: "app.kubernetes.io/component=agent",
    fieldSelector: `spec.nodeName=${node}`,
  });
  return pods.sort((a, b) => a.metadata.creationTimestamp.localeCompare(b.metadata.creationTimestamp));
}

export async function inAgent(): Promise<Machine> {
  return agentNamespace.inPod((await agentPods())[0]?.metadata.name, "agent");
}

export function onRelease(command: string, ...args: string[]): Promise<string> {
  return cluster.helm([command, AGENT_RELEASE, ...args, "--namespace", AGENT_NAMESPACE]);
}

export async function releaseRevision(): Promise<string> {
  return String(JSON.parse(await onRelease("status", "--output=json")).version);
}
