import type { V1DaemonSet, V1DeviceClass } from "@kubernetes/client-node";
import { hasStatus } from "../../kube/api-error.ts";
import type { CommandClient } from "../../kube/command-client.ts";
import { owningNodeUid } from "../../kube/node-watch.ts";
import {
  DAEMON_SETS,
  DEVICE_CLASSES,
  NODE_ALLOCATIONS,
  NODES,
  PODS,
  podsIn,
  type Query,
  SLICES,
  selecting,
} from "../../kube/paths.ts";
import { failuresOf, isReady, isTrue } from "../../kube/pod-status.ts";
import type { Wire, WireNode, WireObject, WirePod, WireSlice } from "../../kube/wire.ts";
import type { NodeAllocationStatus } from "../../status/schema.ts";
import { NodeallocError } from "../../support/errors.ts";

export const AGENT_LABELS = "app.kubernetes.io/name=nodealloc,app.kubernetes.io/component=agent";

export interface NodeReport {
  readonly node: string;
  readonly status: NodeAllocationStatus;
  readonly nodeUid?: string;
}

export interface NodeFacts {
  readonly name: string;
  readonly ready: boolean;
  readonly labels: Readonly<Record<string, string>>;
  readonly kubeletVersion: string;
  readonly runtimeVersion: string;
}

export interface AgentPod {
  readonly namespace: string;
  readonly name: string;
  readonly node: string | undefined;
  /** Absent when it does not serve usage. */
  readonly usagePort?: string;
  readonly ready: boolean;
  /** What kubectl's STATUS column would say. */
  readonly state: string;
  /** It cannot be scheduled, or a container of it has failed. */
  readonly failing: boolean;
}

export type WireDeviceClass = Wire<V1DeviceClass> & WireObject;
export type WireDaemonSet = Wire<V1DaemonSet> & WireObject;

type WireReport = WireObject & { readonly status?: NodeAllocationStatus };

function toReport(report: WireReport): NodeReport | undefined {
  return report.status && { node: report.metadata.name, status: report.status, nodeUid: owningNodeUid(report) };
}

/** Reads NodeAllocations, keeping what `pick` returns. Throws, with the fix, when they cannot be read. */
export async function readReports<T>(
  client: CommandClient,
  query: Query,
  pick: (report: NodeReport) => T,
): Promise<T[]> {
  try {
    return await client.list(NODE_ALLOCATIONS, query, (raw: WireReport) => {
      const report = toReport(raw);
      return report && pick(report);
    });
  } catch (cause) {
    if (!hasStatus(cause, 403, 404)) throw cause;
    const message =
      cause.status === 403
        ? "you may not read NodeAllocations: ask to be bound to the ClusterRole nodealloc-reader"
        : "this cluster has no NodeAllocations: install nodealloc";
    throw new NodeallocError("unsupported", message, { cause });
  }
}

/** Cluster-wide objects, each read once. What the user may not read is `undefined`, and named in `gaps`. */
export class ClusterFacts {
  readonly gaps = new Set<string>();
  private readonly reads = new Map<string, Promise<unknown>>();

  constructor(readonly client: CommandClient) {}

  /** Empty when the CRD is not installed. */
  reports(node?: string): Promise<NodeReport[] | undefined> {
    return this.list("NodeAllocations", NODE_ALLOCATIONS, byField("metadata.name", node), toReport);
  }

  nodes(name?: string): Promise<NodeFacts[] | undefined> {
    return this.list("Nodes", NODES, byField("metadata.name", name), ({ metadata, status }: WireNode) => ({
      name: metadata.name,
      ready: isTrue(status?.conditions, "Ready"),
      labels: metadata.labels ?? {},
      kubeletVersion: status?.nodeInfo?.kubeletVersion ?? "",
      runtimeVersion: status?.nodeInfo?.containerRuntimeVersion ?? "",
    }));
  }

  /** Of all namespaces by default. */
  agents(node?: string, namespace?: string): Promise<AgentPod[] | undefined> {
    const query = { ...byField("spec.nodeName", node), labelSelector: AGENT_LABELS };
    return this.list("the agent's pods", namespace ? podsIn(namespace) : PODS, query, (pod: WirePod) => {
      const { metadata, spec, status } = pod;
      const unscheduled = status?.conditions?.find(({ reason }) => reason === "Unschedulable");
      const failure = (failuresOf(pod)[0] ?? unscheduled)?.reason;
      return {
        namespace: metadata.namespace ?? "",
        name: metadata.name,
        node: spec?.nodeName,
        usagePort: /--usage-listen[= ]\S*:(\d+)/.exec(spec?.containers[0]?.args?.join(" ") ?? "")?.[1],
        ready: isReady(pod) && !metadata.deletionTimestamp,
        state: metadata.deletionTimestamp ? "Terminating" : (failure ?? status?.phase ?? "Unknown"),
        failing: failure !== undefined && !metadata.deletionTimestamp,
      };
    });
  }

  daemonSets(): Promise<WireDaemonSet[] | undefined> {
    const query = { labelSelector: "app.kubernetes.io/name=nodealloc" };
    return this.list("DaemonSets", DAEMON_SETS, query, (raw: WireDaemonSet) => raw);
  }

  classes(): Promise<WireDeviceClass[] | undefined> {
    return this.list("DeviceClasses", DEVICE_CLASSES, {}, (raw: WireDeviceClass) => raw);
  }

  slices(node?: string): Promise<WireSlice["spec"][] | undefined> {
    return this.list("ResourceSlices", SLICES, byField("spec.nodeName", node), ({ spec }: WireSlice) => spec);
  }

  list<Raw, Kept>(
    what: string,
    path: string,
    query: Query,
    pick: (raw: Raw) => Kept | undefined,
  ): Promise<Kept[] | undefined> {
    const key = JSON.stringify([what, path, query]);
    const read =
      this.reads.get(key) ??
      this.client.list(path, query, pick).catch((error: unknown) => {
        if (hasStatus(error, 404)) return [];
        if (!hasStatus(error, 403)) throw error;
        this.gaps.add(what);
        return undefined;
      });
    this.reads.set(key, read);
    return read as Promise<Kept[] | undefined>;
  }
}

export function byField(field: string, value: string | undefined): Query {
  return value === undefined ? {} : { fieldSelector: selecting({ [field]: value }) };
}
