// Plays the part of the claim controller and the scheduler, so that the moment of each binding is known.
import { randomUUID } from "node:crypto";
import type { DraClaim } from "../src/state-files/reading.ts";
import { parseQuantity } from "../src/support/quantity.ts";
import type { KubeObject } from "../test/harness/api.ts";
import { claim, claimTemplate, pod, request } from "../test/harness/builders.ts";
import type { TestNamespace } from "../test/harness/namespace.ts";

/** One entry of an allocation's results, less its request. */
export type Slot = KubeObject & { driver: string; pool: string; device: string };

/** What `count` claims can hold at once: whole devices, or the least shares of shared ones. */
export function slotsIn(slices: readonly KubeObject[], count: number): Slot[] {
  const slots: Slot[] = [];
  for (const { spec } of slices.toSorted((a, b) => a.spec.devices[0].name.localeCompare(b.spec.devices[0].name))) {
    for (const { name, allowMultipleAllocations, capacity = {} } of spec.devices ?? []) {
      const whole = { driver: spec.driver, pool: spec.pool.name, device: name };
      if (!allowMultipleAllocations) {
        slots.push(whole);
        continue;
      }
      const shares = Object.entries<KubeObject>(capacity).map(([key, { value, requestPolicy }]) => {
        const stated = requestPolicy?.validRange?.min ?? requestPolicy?.default ?? value;
        // A share of nothing may be refused, as a bandwidth claim without a rate is.
        const least = parseQuantity(stated) > 0n ? stated : String(parseQuantity(value) / 10_000n);
        return { key, least, fits: Number(parseQuantity(value)) / Number(parseQuantity(least)) };
      });
      const consumedCapacity = Object.fromEntries(shares.map(({ key, least }) => [key, least]));
      const length = Math.floor(Math.min(count, ...shares.map(({ fits }) => fits)));
      slots.push(...Array.from({ length }, () => ({ ...whole, consumedCapacity })));
    }
  }
  if (slots.length < count)
    throw new Error(`the driver publishes room for ${slots.length} claims, and the run needs ${count}`);
  return slots.slice(0, count);
}

/** It covers the least share of memory. */
const container = { resources: { requests: { memory: "16Mi" } } };

export class Workload {
  #made = 0;

  constructor(
    private readonly namespace: TestNamespace,
    private readonly nodeName: string,
  ) {}

  /** Makes a pod, not yet bound, and its allocated claim. Returns kubelet's entry for it; both have one name. */
  async create(slot: Slot, kind: "owned" | "named"): Promise<DraClaim> {
    const { namespace } = this;
    const name = `p${this.#made++}`;
    const requests = [request("r", "bench.example.com")];
    const wanted = claim(name, requests);
    const claims = [kind === "owned" ? claimTemplate(name, requests) : wanted];
    const podUid = (await namespace.apply(pod(name, { claims, container }))).metadata.uid;
    if (kind === "owned") {
      wanted.metadata.annotations = { "resource.kubernetes.io/pod-claim-name": name };
      wanted.metadata.ownerReferences = [{ apiVersion: "v1", kind: "Pod", name, uid: podUid, controller: true }];
      await namespace.patch("Pod", `${name}/status`, {
        status: { resourceClaimStatuses: [{ name, resourceClaimName: name }] },
      });
    }
    const { uid } = (await namespace.apply(wanted)).metadata;
    const result = { request: "r", ...slot, ...(slot.consumedCapacity && { shareID: randomUUID() }) };
    const onNode = { matchFields: [{ key: "metadata.name", operator: "In", values: [this.nodeName] }] };
    const allocation = { devices: { results: [result] }, nodeSelector: { nodeSelectorTerms: [onNode] } };
    const reservedFor = [{ resource: "pods", name, uid: podUid }];
    await namespace.patch("ResourceClaim", `${name}/status`, { status: { allocation, reservedFor } });
    const devices = [{ driver: slot.driver, pool: slot.pool, name: slot.device, requests: ["r"], cdiIds: [] }];
    return { uid, namespace: namespace.name, name, podUids: [podUid], drivers: [slot.driver], devices, cdiIds: [] };
  }

  async bind({ namespace, name }: DraClaim): Promise<void> {
    const binding = { apiVersion: "v1", kind: "Binding", metadata: { name }, target: { name: this.nodeName } };
    await this.namespace.request("POST", `/api/v1/namespaces/${namespace}/pods/${name}/binding`, binding);
  }

  async remove({ name }: DraClaim): Promise<void> {
    await this.namespace.delete("Pod", name, { force: true });
    await this.namespace.delete("ResourceClaim", name);
  }

  async removeAll(): Promise<void> {
    await this.namespace.deleteAll("Pod", { gracePeriodSeconds: 0 });
    await this.namespace.deleteAll("ResourceClaim");
  }
}
