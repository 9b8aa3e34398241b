// Shows what kubelet's own managers have given out.

import type { PodResources } from "../kubelet/pod-resources.ts";
import type { PodView } from "../model/cluster.ts";
import type { CpuAssignment, CpuState, MemoryNode, MemoryState } from "../state-files/reading.ts";
import { timestamp } from "../support/json-values.ts";
import { qualifiedName } from "../support/names.ts";
import { formatQuantity } from "../support/quantity.ts";
import { clip } from "../support/safe-text.ts";
import type { Source, StatusInputs } from "./inputs.ts";
import { capacityStatus } from "./node-devices.ts";
import type { KubeletStatus } from "./schema.ts";
import { sortedBy } from "./stable-form.ts";

type Assignee = Pick<CpuAssignment, "podUid" | "container">;

type Holder = Omit<NonNullable<KubeletStatus["cpu"]["assignments"]>[number], "cpus">;

/** Kubelet gives a static pod a hash for its UID, where the API server gives a UUID. */
const STATIC_POD_UID = /^[0-9a-f]{32}$/;

export function kubeletStatus({ kubelet, cluster }: StatusInputs): KubeletStatus {
  const pods = cluster.pods();
  const byKubeletUid = new Map(pods.map((pod) => [pod.staticUid ?? pod.uid, pod]));
  const holderOf = ({ podUid, container }: Assignee): Holder => {
    const pod = podUid === undefined ? undefined : byKubeletUid.get(podUid);
    // A static pod runs whether or not the API server has its mirror.
    const gone = podUid !== undefined && cluster.synced && !STATIC_POD_UID.test(podUid);
    return {
      ...(podUid !== undefined && { podUID: podUid }),
      ...(pod && { namespace: pod.namespace, pod: pod.name }),
      ...(container !== undefined && { container }),
      ...((pod ? pod.finished : gone) && { stale: true }),
    };
  };
  return {
    dra: sourceStatus(kubelet.dra, () => ({})),
    memory: sourceStatus(kubelet.memory, (state) => memoryStatus(state, holderOf)),
    cpu: sourceStatus(kubelet.cpu, (state) => cpuStatus(state, holderOf)),
    devicePlugins: sourceStatus(kubelet.devicePlugins, (state) => devicePluginStatus(state, pods)),
  };
}

function sourceStatus<State, Shown>({ health, message, content }: Source<State>, show: (state: State) => Shown) {
  return {
    health,
    ...(message !== undefined && { message: clip(message) }),
    ...(content?.format !== undefined && { format: content.format }),
    ...(content?.changedAt !== undefined && { lastChangeTime: timestamp(content.changedAt) }),
    ...(content && show(content.state)),
  };
}

function inHolderOrder<T extends Holder & { resource?: string }>(assignments: readonly T[]): T[] {
  return sortedBy(assignments, (entry) => [entry.namespace, entry.pod, entry.podUID, entry.container, entry.resource]);
}

function memoryStatus(state: MemoryState, holderOf: (assignee: Assignee) => Holder) {
  const tablesOf = (node: MemoryNode) =>
    sortedBy(node.tables, (table) => [table.resource]).map(
      (table) => [table.resource, capacityStatus({ ...table, unit: "bytes", allocated: table.reserved })] as const,
    );
  return {
    policy: state.policy,
    numaNodes: state.nodes
      .map((node) => ({ id: node.id, capacity: Object.fromEntries(tablesOf(node)) }))
      .sort((a, b) => a.id - b.id),
    assignments: inHolderOrder(
      state.assignments.map((assignment) => ({
        ...holderOf(assignment),
        resource: assignment.resource,
        size: formatQuantity(assignment.size, "bytes"),
        numaNodes: [...assignment.numaNodes],
      })),
    ),
  };
}

function cpuStatus(state: CpuState, holderOf: (assignee: Assignee) => Holder) {
  return {
    policy: state.policy,
    ...(state.defaultCpus && { sharedCPUs: state.defaultCpus }),
    assignments: inHolderOrder(state.assignments.map((entry) => ({ ...holderOf(entry), cpus: entry.cpus }))),
  };
}

function devicePluginStatus(state: PodResources, pods: readonly PodView[]) {
  const byName = new Map(pods.map((pod) => [qualifiedName(pod), pod]));
  const held = new Map<string, Set<string>>([...state.allocatable.keys()].map((resource) => [resource, new Set()]));
  const assignments = state.assignments.flatMap(({ deviceIds, ...assignment }) => {
    const pod = byName.get(qualifiedName({ namespace: assignment.namespace, name: assignment.pod }));
    // Kubelets before 1.34 go on listing a pod that has ended, though its devices are free.
    if (pod?.finished) return [];
    const ids = held.get(assignment.resource) ?? new Set();
    for (const id of deviceIds) ids.add(id);
    held.set(assignment.resource, ids);
    return { ...(pod && { podUID: pod.staticUid ?? pod.uid }), ...assignment, deviceIDs: [...deviceIds].sort() };
  });
  const resources = Array.from(held, ([name, ids]) => {
    const healthy = [...(state.allocatable.get(name) ?? [])];
    const free = healthy.filter((id) => !ids.has(id)).length;
    return { name, allocatable: healthy.length, allocated: ids.size, free };
  });
  return { resources: sortedBy(resources, (resource) => [resource.name]), assignments: inHolderOrder(assignments) };
}
