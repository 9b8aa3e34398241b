// What a change to a workload leaves behind: pods that its controller will not replace, and templates.
import { setTimeout as sleep } from "node:timers/promises";
import { objectPath, podsIn, TEMPLATES, templatesIn } from "../kube/paths.ts";
import { failuresOf, isReady, isTrue, statusesOf } from "../kube/pod-status.ts";
import type { WireObject, WirePod } from "../kube/wire.ts";
import { NodeallocError } from "../support/errors.ts";
import { listSome } from "../support/short-list.ts";
import { CREATED_BY, FIELD_MANAGER } from "./claim-template.ts";
import { type Client, listPods } from "./cluster-reader.ts";
import { workloadPath, workloadsIn } from "./kinds.ts";
import { ANNOTATION } from "./settings.ts";
import {
  containerNamed,
  MUTABLE_KINDS,
  type PodTemplate,
  podTemplateOf,
  templatesNamedBy,
  type Workload,
} from "./workload.ts";

const POLL_MS = 500;
const CONTROLLER_WAIT_MS = 30_000;

/** How a container fails whose grant is too small, or cannot be enforced. */
const GRANT_FAILURES = ["OOMKilled", "StartError", "CreateContainerError", "RunContainerError"];

/** Nothing runs in it, so deleting it interrupts no work, and its claim may be why. */
function isHeldByGrant(pod: WirePod): boolean {
  if (isReady(pod) || statusesOf(pod).some(({ state }) => state?.running)) return false;
  const failures = failuresOf(pod);
  const { phase, conditions } = pod.status ?? {};
  if (failures.length === 0) return phase === "Pending" && !isTrue(conditions, "PodReadyToStartContainers");
  return failures.some(
    ({ container, reason, ended }) =>
      GRANT_FAILURES.includes(ended?.reason ?? reason) &&
      pod.spec &&
      containerNamed({ spec: pod.spec }, container)?.resources?.claims,
  );
}

/** Whether a StatefulSet's pod is down over a claim that `set` gave it and that the workload no longer has. */
export function isStuck(workload: Workload, pod: WirePod): boolean {
  const { ordinals, updateStrategy: { type, rollingUpdate } = {} } = workload.spec ?? {};
  const wanted = templatesNamedBy(podTemplateOf(workload).spec);
  return (
    type !== "OnDelete" &&
    ordinalOf(pod) >= (ordinals?.start ?? 0) + (rollingUpdate?.partition ?? 0) &&
    pod.metadata.annotations?.[ANNOTATION] !== undefined &&
    templatesNamedBy(pod.spec).some((name) => !wanted.includes(name)) &&
    isHeldByGrant(pod)
  );
}

/** Of a StatefulSet's pod. */
export function ordinalOf({ metadata }: WirePod): number {
  return Number(/-(\d+)$/.exec(metadata.name)?.[1] ?? 0);
}

type StatefulSet = Workload & {
  readonly status?: { readonly observedGeneration?: number; readonly updateRevision?: string };
};

/**
 * A StatefulSet replaces no pod while one is not ready, so the change that would mend a stuck pod never reaches it.
 * This deletes those, and returns their names.
 */
export async function deleteStuckPods(client: Client, workload: Workload): Promise<string[]> {
  const { name = "", namespace = "", uid } = workload.metadata;
  const listStuck = async (): Promise<WirePod[]> =>
    (await listPods(client, workload)).filter(
      (pod) => pod.metadata.ownerReferences?.some((owner) => owner.uid === uid) && isStuck(workload, pod),
    );
  if (workload.kind !== "StatefulSet" || (await listStuck()).length === 0) return [];
  // Until the controller has seen the change, it would make the same pod again.
  for (const deadline = Date.now() + CONTROLLER_WAIT_MS; Date.now() < deadline; await sleep(POLL_MS)) {
    const { metadata, status } = await client.get<StatefulSet>(workloadPath("StatefulSet", namespace, name));
    if (status?.observedGeneration !== metadata.generation) continue;
    // A pod may have started meanwhile.
    const outdated = (await listStuck()).filter(
      (pod) => pod.metadata.labels?.["controller-revision-hash"] !== status?.updateRevision,
    );
    for (const pod of outdated) await client.delete(objectPath(podsIn(namespace), pod.metadata.name), pod.metadata.uid);
    return outdated.map((pod) => pod.metadata.name);
  }
  throw new NodeallocError(
    "unavailable",
    `kube-controller-manager has not taken up the change to ${name}; when it has, run this again`,
  );
}

interface Sweep {
  /** Absent for all. */
  readonly namespace: string | undefined;
  readonly isChosen: (template: WireObject) => boolean;
  /** 0 for no limit. */
  readonly timeoutMs: number;
  readonly report: (line: string) => void;
}

/** Deletes our templates that no workload names, each as soon as no pod has it and none will be made with it. */
export async function deleteTemplates(
  client: Client,
  { namespace, isChosen, timeoutMs, report }: Sweep,
): Promise<void> {
  const path = namespace === undefined ? TEMPLATES : templatesIn(namespace);
  let left = (await client.list<WireObject>(path, { labelSelector: `${CREATED_BY}=${FIELD_MANAGER}` })).filter(
    isChosen,
  );
  const deadline = Date.now() + (timeoutMs || Number.POSITIVE_INFINITY);
  for (let round = 0; left.length > 0; round++) {
    const waitingFor = new Set<string>();
    const waiting: WireObject[] = [];
    for (const each of new Set(left.map(({ metadata }) => metadata.namespace ?? ""))) {
      const { named, users } = await readUses(client, each);
      for (const template of left.filter(({ metadata }) => metadata.namespace === each && !named.has(metadata.name))) {
        const { name, uid } = template.metadata;
        const own = users.filter(({ templates }) => templates.includes(name));
        for (const user of own) waitingFor.add(`${each}/${user.name}`);
        if (own.length > 0) waiting.push(template);
        else {
          await client.delete(objectPath(templatesIn(each), name), uid);
          report(`Deleted the template ${each}/${name}.`);
        }
      }
    }
    left = waiting;
    if (left.length === 0) return;
    const names = listSome([...waitingFor]);
    if (Date.now() >= deadline)
      throw new NodeallocError(
        "unavailable",
        `templates are still used by ${names}; replace or delete those, and run this again`,
      );
    if (round === 0) report(`Waiting for ${names} to go.`);
    await sleep(Math.min(POLL_MS * (round + 1), 5000));
  }
}

type PodMaker = WireObject & {
  readonly spec: { readonly replicas?: number; readonly template: PodTemplate };
  readonly status?: { readonly conditions?: readonly { type: string; status: string }[] };
};

async function readUses(client: Client, namespace: string) {
  const named = await Promise.all(
    MUTABLE_KINDS.map((kind) =>
      client.list(workloadsIn(kind, namespace), {}, (raw: Workload) =>
        templatesNamedBy(podTemplateOf({ ...raw, kind }).spec),
      ),
    ),
  );
  const pods = await client.list(podsIn(namespace), {}, ({ metadata, spec, status }: WirePod) =>
    /Succeeded|Failed/.test(status?.phase ?? "")
      ? undefined
      : { name: `pod/${metadata.name}`, templates: templatesNamedBy(spec) },
  );
  const makers = await Promise.all(
    (["ReplicaSet", "Job"] as const).map((kind) =>
      client.list(workloadsIn(kind, namespace), {}, ({ metadata, spec, status }: PodMaker) =>
        spec.replicas === 0 ||
        status?.conditions?.some((each) => /^(Complete|Failed)$/.test(each.type) && each.status === "True")
          ? undefined
          : { name: `${kind.toLowerCase()}/${metadata.name}`, templates: templatesNamedBy(spec.template.spec) },
      ),
    ),
  );
  return { named: new Set(named.flat(2)), users: [...pods, ...makers.flat()] };
}
