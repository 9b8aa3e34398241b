// What the checks read of a cluster, each once. What the user may not read is `undefined`, and told in `unchecked`.

import type {
  V1PersistentVolume,
  V1PersistentVolumeClaim,
  V1VolumeNodeAffinity,
  V2HorizontalPodAutoscaler,
} from "@kubernetes/client-node";
import { ApiError, hasStatus } from "../kube/api-error.ts";
import type { CommandClient } from "../kube/command-client.ts";
import {
  CLAIMS,
  claimsIn,
  DEVICE_CLASSES,
  NODES,
  namespaced,
  objectPath,
  PODS,
  podsIn,
  type Query,
  SLICES,
  selecting,
} from "../kube/paths.ts";
import {
  type Wire,
  type WireClaim,
  type WireNode,
  type WireObject,
  type WirePod,
  type WireSlice,
  wireAmount,
} from "../kube/wire.ts";
import { DRIVER } from "../support/names.ts";
import { nodesOfSlices } from "./fleet.ts";
import { Ledger } from "./ledger.ts";
import { chargeNode, type Node, nodeRequests } from "./node-fit.ts";
import type { Quota } from "./quota.ts";
import { formatSelector } from "./selectors.ts";
import type { Workload } from "./workload.ts";

export type Client = Pick<CommandClient, "get" | "find" | "list" | "post" | "patch" | "delete">;
export type Autoscaler = Wire<V2HorizontalPodAutoscaler>;

export interface PodMetrics {
  readonly metadata: { readonly name: string };
  readonly containers?: readonly { readonly name: string; readonly usage?: { readonly memory?: string } }[];
}

export interface ClaimUse {
  readonly namespace: string | undefined;
  readonly name: string;
  readonly classes: readonly string[];
  /** Of our devices. */
  readonly holds: Ledger;
}

const UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed";

/** Admission answers 403 too, in other words. */
export function isUnauthorized(error: unknown): error is ApiError {
  return hasStatus(error, 403) && /is forbidden: User ".*" cannot \w+ resource/.test(error.detail);
}

/** The unfinished pods that a workload's selector matches. */
export function listPods(client: Client, { metadata, spec }: Workload): Promise<WirePod[]> {
  const query = { labelSelector: formatSelector(spec?.selector ?? {}), fieldSelector: UNFINISHED };
  return client.list(podsIn(metadata.namespace ?? ""), query);
}

export class ClusterReader {
  /** Each is a right that the user lacks, with what is unknown for that. */
  readonly unchecked = new Map<string, string>();
  readonly #reads = new Map<string, Promise<unknown>>();

  constructor(readonly client: Client) {}

  async ifAllowed<T>(right: string, unknown: string, request: Promise<T>): Promise<T | undefined> {
    try {
      return await request;
    } catch (error) {
      if (!isUnauthorized(error)) throw error;
      this.unchecked.set(right, unknown);
      return undefined;
    }
  }

  #once<T>(key: string, read: () => Promise<T>): Promise<T> {
    if (!this.#reads.has(key)) this.#reads.set(key, read());
    return this.#reads.get(key) as Promise<T>;
  }

  #list<Raw, Kept = Raw>(
    what: string,
    unknown: string,
    path: string,
    query: Query = {},
    pick?: (raw: Raw) => Kept | undefined,
  ): Promise<Kept[] | undefined> {
    return this.#once(JSON.stringify([path, query]), () =>
      this.ifAllowed(`list ${what}`, unknown, this.client.list(path, query, pick)),
    );
  }

  classNames(): Promise<string[] | undefined> {
    return this.#list(
      "DeviceClasses",
      "the claim's classes exist",
      DEVICE_CLASSES,
      {},
      ({ metadata }: WireObject) => metadata.name,
    );
  }

  /** Without `withDevices` it needs no right to slices. */
  nodes(withDevices: boolean): Promise<Node[] | undefined> {
    return this.#once(`nodes ${withDevices}`, async () => {
      const [nodes, devices] = await Promise.all([
        this.#list("Nodes", "a node suits the pod and has room for its requests", NODES, {}, toNode),
        withDevices ? this.#devices() : undefined,
      ]);
      const known = nodes ?? (devices?.size ? [...devices.keys()].map((name) => ({ name })) : undefined);
      return known?.map((node) => ({ ...node, devices: devices && (devices.get(node.name) ?? []) }));
    });
  }

  /** By node. */
  async #devices(): Promise<Map<string, Node["devices"]> | undefined> {
    const query = { fieldSelector: selecting({ "spec.driver": DRIVER }) };
    const slices = await this.#list(
      "ResourceSlices",
      "a node has such devices",
      SLICES,
      query,
      ({ spec }: WireSlice) => spec,
    );
    return slices && new Map(nodesOfSlices(slices).map(({ name, devices }) => [name, devices]));
  }

  /** Of this namespace, and `withDevices` of all others too. */
  async claims(namespace: string, withDevices: boolean): Promise<ClaimUse[]> {
    const list = (where: string, path: string, unknown: string) =>
      this.#list(`ResourceClaims ${where}`, unknown, path, {}, toClaimUse);
    return (
      (withDevices ? await list("in all namespaces", CLAIMS, "others have left enough of the devices") : undefined) ??
      (await list(`in ${namespace}`, claimsIn(namespace), "the old pods' claims are in the way")) ??
      []
    );
  }

  /** What each pod of one node, or of all, requests there. */
  requestsOn(node: string | undefined): Promise<{ uid: string; holds: Ledger }[] | undefined> {
    const fieldSelector = [
      UNFINISHED,
      node === undefined ? "spec.nodeName!=" : selecting({ "spec.nodeName": node }),
    ].join();
    return this.#list(
      "pods in all namespaces",
      "other pods have left room for its requests",
      PODS,
      { fieldSelector },
      ({ metadata, spec }: WirePod) =>
        spec && { uid: metadata.uid, holds: chargeNode(spec.nodeName ?? "", nodeRequests(spec)) },
    );
  }

  pods(workload: Workload): Promise<WirePod[] | undefined> {
    return this.ifAllowed(
      `list pods in ${workload.metadata.namespace}`,
      "the rollout can finish",
      listPods(this.client, workload),
    );
  }

  quotas(namespace: string): Promise<Quota[] | undefined> {
    return this.#list(
      "ResourceQuotas",
      "the rollout stays within them",
      namespaced("/api/v1", namespace, "resourcequotas"),
    );
  }

  autoscalers(namespace: string): Promise<Autoscaler[] | undefined> {
    const path = namespaced("/apis/autoscaling/v2", namespace, "horizontalpodautoscalers");
    return this.#list("HorizontalPodAutoscalers", "an autoscaler's threshold moves", path);
  }

  /** What `kubectl top` shows of a workload's pods. Many clusters have no such API, and then it is empty. */
  usage({ metadata, spec }: Workload): Promise<PodMetrics[]> {
    const path = namespaced("/apis/metrics.k8s.io/v1beta1", metadata.namespace ?? "", "pods");
    return this.client
      .list<PodMetrics>(path, { labelSelector: formatSelector(spec?.selector ?? {}) })
      .catch((error: unknown) => (error instanceof ApiError ? [] : Promise.reject(error)));
  }

  /** The nodes that can mount the volume of this PersistentVolumeClaim. */
  volumeAffinity(namespace: string, name: string): Promise<Wire<V1VolumeNodeAffinity> | undefined> {
    const read = async (): Promise<Wire<V1VolumeNodeAffinity>> => {
      const path = objectPath(namespaced("/api/v1", namespace, "persistentvolumeclaims"), name);
      const bound = (await this.client.find<Wire<V1PersistentVolumeClaim>>(path))?.spec?.volumeName;
      const volume = bound
        ? await this.client.find<Wire<V1PersistentVolume>>(objectPath("/api/v1/persistentvolumes", bound))
        : undefined;
      return volume?.spec?.nodeAffinity ?? {};
    };
    return this.#once(`volume ${namespace}/${name}`, () =>
      this.ifAllowed(
        "get PersistentVolumes and their claims",
        "the pod's volumes let it move to a node with room",
        read(),
      ),
    );
  }
}

function toNode({ metadata, spec, status }: WireNode): Node {
  const cordon = spec?.unschedulable ? [{ key: "node.kubernetes.io/unschedulable", effect: "NoSchedule" }] : [];
  return {
    name: metadata.name,
    labels: metadata.labels ?? {},
    taints: [...(spec?.taints ?? []), ...cordon],
    allocatable: status?.allocatable,
  };
}

function toClaimUse({ metadata: { namespace, name }, spec, status }: WireClaim): ClaimUse {
  const holds = new Ledger();
  for (const { driver, pool, device, adminAccess, consumedCapacity = {} } of status?.allocation?.devices?.results ??
    []) {
    if (driver !== DRIVER || adminAccess) continue;
    for (const [capacity, amount] of Object.entries(consumedCapacity))
      holds.charge(wireAmount(amount), pool, device, capacity);
  }
  return {
    namespace,
    name,
    holds,
    // A quota counts a class once for all the alternatives of a request.
    classes: (spec.devices?.requests ?? []).flatMap(
      ({ exactly, firstAvailable = [] }) =>
        exactly?.deviceClassName ?? [...new Set(firstAvailable.map(({ deviceClassName }) => deviceClassName))],
    ),
  };
}
