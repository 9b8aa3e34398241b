import { condition, type KubeObject } from "./api.ts";
import type { TestNamespace } from "./namespace.ts";
import { waitFor } from "./wait.ts";

export const AGENT_NAMESPACE = "nodealloc";
export const AGENT_RELEASE = "nodealloc";

/** The chart's values for a test. Node-a's `uplink0` is a veth, which the agent publishes only when told its speed. */
export function agentValues(image: object, values: KubeObject): KubeObject {
  const bandwidth = { interfaces: [{ name: "uplink0", speed: "10G" }], ...values.config?.bandwidth };
  return {
    minReadySeconds: 0,
    maxSurge: 2,
    ...values,
    image: { ...image, ...values.image },
    config: { ...values.config, bandwidth },
  };
}

const isReady = (pod: KubeObject): boolean =>
  !pod.metadata.deletionTimestamp && condition(pod, "Ready")?.status === "True";

/** Waits until this node has one agent's pod, and that is Ready. */
export async function waitForAgentOn(namespace: TestNamespace, node: string): Promise<void> {
  const selectors = { labelSelector: "app.kubernetes.io/component=agent", fieldSelector: `spec.nodeName=${node}` };
  const runsAlone = async (): Promise<boolean> => {
    const pods = await namespace.list("Pod", selectors);
    return pods.length === 1 && pods.every(isReady);
  };
  await waitFor(`the agent on ${node} to be Ready`, runsAlone, { timeoutMs: 300_000 });
}

/** Waits until the DaemonSets have rolled out and their old pods have gone. */
export async function waitForAgent(namespace: TestNamespace): Promise<void> {
  const rolledOut = async (): Promise<boolean> => {
    const sets = await namespace.list("DaemonSet");
    const pods = (await namespace.list("Pod")).filter(
      ({ metadata }) => metadata.ownerReferences?.[0]?.kind === "DaemonSet",
    );
    const wanted = sets.reduce((sum, { status }) => sum + status.desiredNumberScheduled, 0);
    const isCurrent = ({ metadata, status }: KubeObject): boolean =>
      status.observedGeneration === metadata.generation &&
      (status.updatedNumberScheduled ?? 0) === status.desiredNumberScheduled;
    if (wanted > 0 && sets.every(isCurrent) && pods.length === wanted && pods.every(isReady)) return true;
    throw new Error(`its pods are ${JSON.stringify(pods.map(({ status }) => status.containerStatuses ?? status))}`);
  };
  const onGuest = (await namespace.list("Node")).length > 1;
  await waitFor("the agent to be Ready", rolledOut, { timeoutMs: onGuest ? 300_000 : 90_000 });
}
