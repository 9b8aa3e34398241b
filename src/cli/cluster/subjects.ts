// The pods that a command is asked about: one by its name, a workload's, or those with some labels.
import type { CommandClient } from "../../kube/command-client.ts";
import { objectPath, podsIn } from "../../kube/paths.ts";
import type { WirePod } from "../../kube/wire.ts";
import { invalid } from "../../support/errors.ts";
import { quote } from "../../support/safe-text.ts";
import { kindAmong, notFound, workloadPath } from "../../workloads/kinds.ts";
import { formatSelector, type LabelSelector } from "../../workloads/selectors.ts";

export const POD_OWNERS = ["Deployment", "StatefulSet", "DaemonSet", "ReplicaSet", "Job"] as const;

interface WireWorkload {
  readonly spec: { readonly selector: LabelSelector };
  readonly status?: { readonly conditions?: readonly { readonly type: string; readonly message?: string }[] };
}

export interface Subject {
  /** Absent for pods that were chosen by their labels. */
  readonly kind?: "Pod" | (typeof POD_OWNERS)[number];
  readonly name?: string;
  readonly pods: readonly WirePod[];
  /** Why its controller cannot create pods. */
  readonly failure?: string;
}

/** `text` is a pod's name, or `TYPE/NAME`. */
export async function readSubject(client: CommandClient, text: string): Promise<Subject> {
  const { namespace } = client.target;
  const [, type = "pod", name = text] = /^([^/]+)\/(.*)$/s.exec(text) ?? [];
  if (/^(po|pods?)$/i.test(type)) {
    const pod = await client.find<WirePod>(objectPath(podsIn(namespace), name));
    if (!pod) throw notFound("pod", name, namespace);
    return { kind: "Pod", name, pods: [pod] };
  }
  const kind = kindAmong(POD_OWNERS, type);
  if (!kind) throw invalid(`${quote(type)} is not a pod or one of ${POD_OWNERS.join(", ")}`);
  const workload = await client.find<WireWorkload>(workloadPath(kind, namespace, name));
  if (!workload) throw notFound(kind, name, namespace);
  const failure = workload.status?.conditions?.find((condition) => condition.type === "ReplicaFailure")?.message;
  return { kind, name, failure, ...(await selectPods(client, formatSelector(workload.spec.selector))) };
}

export async function selectPods(client: CommandClient, labelSelector: string | undefined): Promise<Subject> {
  return { pods: await client.list<WirePod>(podsIn(client.target.namespace), { labelSelector }) };
}
