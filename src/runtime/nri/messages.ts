/** Between NRI's messages and the core's types. */
import { existsSync } from "node:fs";
import { create } from "@bufbuild/protobuf";
import * as nri from "../../generated/nri_pb.ts";
import type { ContainerLimits } from "../../model/enforcer.ts";
import type { Container, LiveSandbox, Sandbox } from "../../model/sandbox.ts";

export function toSandbox(pod: nri.PodSandbox): Sandbox {
  const network = pod.linux?.namespaces.find((namespace) => namespace.type === "network");
  // An entry with no path is a namespace that the runtime made for the sandbox's own process.
  const ownNetwork = network && pod.pid > 0 ? `/proc/${pod.pid}/ns/net` : undefined;
  return {
    id: pod.id,
    pod: { namespace: pod.namespace, name: pod.name, uid: pod.uid },
    networkNamespace: network?.path || ownNetwork,
    cgroupParent: pod.linux?.cgroupParent ?? "",
    pid: pod.pid || undefined,
  };
}

export function toContainer(container: nri.Container, resources: nri.LinuxResources | undefined): Container {
  const limit = resources?.memory?.limit?.value ?? 0n;
  const quota = resources?.cpu?.quota?.value ?? 0n;
  return {
    id: container.id,
    name: container.name,
    cgroupsPath: container.linux?.cgroupsPath ?? "",
    pid: container.pid || undefined,
    memoryLimit: limit > 0n ? limit : undefined,
    cpuQuota: quota > 0n ? quota : undefined,
    oomScoreAdj: container.linux?.oomScoreAdj?.value,
  };
}

export function optional(value: bigint | undefined): { value: bigint } | undefined {
  return value === undefined ? undefined : { value };
}

/** Sets only what `limits` names, since two plugins that set one field conflict. */
export function toResources({
  memoryLimit,
  memoryNodes,
  cpus,
  cpuQuota,
  hugePageLimits = {},
  unified = {},
}: ContainerLimits): nri.LinuxResources | undefined {
  const hugepageLimits = Object.entries(hugePageLimits).map(([pageSize, limit]) => ({ pageSize, limit }));
  const entries = hugepageLimits.length + Object.keys(unified).length;
  const quota = optional(cpuQuota);
  const cpu = (memoryNodes ?? cpus ?? quota) === undefined ? undefined : { cpus, mems: memoryNodes, quota };
  if (memoryLimit === undefined && !cpu && entries === 0) return undefined;
  return create(nri.LinuxResourcesSchema, {
    memory: memoryLimit === undefined ? undefined : { limit: { value: memoryLimit } },
    cpu,
    hugepageLimits,
    unified,
  });
}

/** Collects the parts of one Synchronize. A container may come in another part than its sandbox. */
export class Snapshot {
  readonly #sandboxes: Sandbox[] = [];
  readonly #running = new Map<string, Container[]>();

  add({ pods, containers }: nri.SynchronizeRequest): void {
    for (const pod of pods) this.#sandboxes.push(toSandbox(pod));
    for (const container of containers) {
      const { state, podSandboxId } = container;
      if (state !== nri.ContainerState.CONTAINER_RUNNING && state !== nri.ContainerState.CONTAINER_PAUSED) continue;
      const siblings = this.#running.get(podSandboxId) ?? [];
      this.#running.set(podSandboxId, [...siblings, toContainer(container, container.linux?.resources)]);
    }
  }

  /**
   * Runtimes list stopped sandboxes too, those from before a reboot among them, and NRI has no field to say so.
   * containerd gives a live one a PID. CRI-O may run no process for it, but keeps its network namespace.
   */
  live(runtimeName: string): LiveSandbox[] {
    const keepsNetwork = ({ networkNamespace }: Sandbox): boolean =>
      runtimeName !== "containerd" && networkNamespace !== undefined && existsSync(networkNamespace);
    return this.#sandboxes
      .map((sandbox) => ({ sandbox, containers: this.#running.get(sandbox.id) ?? [] }))
      .filter(({ sandbox, containers }) => sandbox.pid !== undefined || containers.length > 0 || keepsNetwork(sandbox));
  }
}
