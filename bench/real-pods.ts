// What the suites that use the real kubelet share.
import { type PodOptions, pod } from "../test/harness/builders.ts";
import { Cluster } from "../test/harness/cluster.ts";
import { DISK_CONFIG, mountDisks } from "../test/harness/disk-load.ts";
import type { TestNamespace } from "../test/harness/namespace.ts";
import type { KubeletOptions, TestNode } from "../test/harness/test-node.ts";

/** Gives kubelet its usual period. */
export async function prepareKubelet(cluster: Cluster): Promise<void> {
  await cluster.node.kubelet.restart({ config: { syncFrequency: "1m" } });
}

/** Kubelet does not start on the state file of another CPU policy. */
export async function changeCpuPolicy(node: TestNode, config: KubeletOptions["config"]): Promise<void> {
  await node.kubelet.stop();
  await node.sh("rm /var/lib/kubelet/cpu_manager_state");
  await node.kubelet.start({ config });
}

/** The cluster as its guest sees it, with the throttled disks mounted, and an agent that offers these. */
export async function onGuestWithDisks(host: Cluster, devices = DISK_CONFIG.devices): Promise<Cluster> {
  const cluster = new Cluster(host.handle, host.guest.name);
  await host.installAgent();
  if (!cluster.guest.powered) await cluster.guest.boot();
  await Promise.all([cluster.installAgent({ config: { disk: { devices } } }), mountDisks(cluster.guest)]);
  return cluster;
}

/** Returns the function that deletes them. */
export async function startPods(
  namespace: TestNamespace,
  prefix: string,
  count: number,
  options: PodOptions,
): Promise<() => Promise<unknown>> {
  const names = Array.from({ length: count }, (_, index) => `${prefix}-${index}`);
  await namespace.apply(...(options.claims ?? []));
  await Promise.all(names.map((name) => namespace.apply(pod(name, options))));
  for (const name of names) await namespace.waitReady(name, { timeoutMs: 300_000 });
  return () => Promise.all(names.map((name) => namespace.deletePod(name)));
}
