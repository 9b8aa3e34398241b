// The guest has 128Mi of 2Mi pages and one CPU on each of its two NUMA nodes, and its NIC is on node 1.
import { cluster, guest, onNumaNode, request } from "../harness/index.ts";
import { buildProbe } from "../memory-probe/probe.ts";

export const NO_MEMORY = "refused Cannot allocate memory";
export const SLOW = { timeoutMs: 240_000, intervalMs: 1000 };

export const pages = (node, size) => request("pages", "hugepages-2mi", { size }, onNumaNode(node));

/** Returns the memory probe once the guest offers all its devices. */
export async function installWithProbe(name: string) {
  const probe = await buildProbe(name);
  await cluster.installAgent();
  await cluster.waitDevices(["memory-0", "memory-1", "hugepages-2mi-0", "hugepages-2mi-1"], guest.name, SLOW);
  return probe;
}
