import { createSocket } from "node:dgram";
import { readFileSync, statSync } from "node:fs";
import { isIPv6 } from "node:net";
import { Iproute } from "../../linux/iproute/iproute.ts";
import type { Sandbox } from "../../model/sandbox.ts";
import { attempt, hasCode, NodeallocError } from "../../support/errors.ts";
import { qualifiedName } from "../../support/names.ts";
import { hostNetworkRefusal } from "./grants.ts";
import { type Link, readPodLinks } from "./kernel-state.ts";
import type { Direction } from "./rate.ts";

/** A pod's network namespace. The inode tells when the path has come to mean another. */
export interface PodNamespace {
  readonly path: string;
  readonly inode: number;
}

interface PodProcess {
  readonly namespace: PodNamespace;
  readonly pid?: number;
  readonly link: { readonly index: number; readonly name: string };
}

/** The bytes that the pod's link has carried. */
export type LinkBytes = Readonly<Record<Direction, number>>;

const OWN_NAMESPACE = "/proc/self/ns/net";
const DISCARD_PORT = 9;
const PROBE_TIMEOUT_MS = 50;

// These reads of procfs and nsfs never wait, and cost far less than a trip to the thread pool.
function inodeOf(path: string): number | undefined {
  try {
    const { dev, ino } = statSync(path);
    // Where a namespace was never mounted, or no longer is, there may be a plain file.
    return dev === statSync(OWN_NAMESPACE).dev ? ino : undefined;
  } catch (error) {
    if (hasCode(error, "ENOENT") || hasCode(error, "ESRCH") || hasCode(error, "EACCES")) return undefined;
    throw error;
  }
}

export function isAlive(namespace: PodNamespace): boolean {
  return inodeOf(namespace.path) === namespace.inode;
}

/** Finds the namespace in the agent's own mounts, in the host's, or through the sandbox's process. */
export function findNamespace(sandbox: Sandbox): PodNamespace {
  const pod = qualifiedName(sandbox.pod);
  const { networkNamespace: hostPath, pid } = sandbox;
  const paths = [
    // /var/run is an absolute link, which under /proc/1/root would lead back to the agent's own /run.
    ...(hostPath ? [hostPath, `/proc/1/root${hostPath.replace(/^\/var\/run\//, "/run/")}`] : []),
    // No path need not mean `hostNetwork`: containerd 2.3 has none for the sandboxes that an earlier version made.
    ...(pid ? [`/proc/${pid}/ns/net`] : []),
  ];
  if (paths.length === 0) throw hostNetworkRefusal(pod);
  for (const path of paths) {
    const inode = inodeOf(path);
    if (inode === inodeOf(OWN_NAMESPACE)) throw hostNetworkRefusal(pod);
    if (inode !== undefined) return { path, inode };
  }
  throw new NodeallocError(
    "unavailable",
    `cannot open ${JSON.stringify(paths[0])}, the network namespace of pod ${pod}`,
  );
}

export function globalAddresses(link: Link): string[] {
  return link.addr_info?.flatMap(({ scope, local }) => (scope === "global" && local ? [local] : [])) ?? [];
}

/** The link that the runtime asked the CNI for. */
export function primaryLink(links: readonly Link[]): Link | undefined {
  const isAddressed = (link: Link) => !link.flags.includes("LOOPBACK") && globalAddresses(link).length > 0;
  return links.find((link) => link.ifname === "eth0") ?? links.find(isAddressed);
}

/** A file of /proc/net as the pod sees it. `undefined` once the process has ended; the caller has a slower way. */
export function readProcNet(file: string, { pid, namespace }: Omit<PodProcess, "link">): string[] | undefined {
  if (!pid) return undefined;
  try {
    const lines = readFileSync(`/proc/${pid}/net/${file}`, "utf8").split("\n");
    return statSync(`/proc/${pid}/ns/net`).ino === namespace.inode ? lines : undefined;
  } catch {
    return undefined;
  }
}

/** Likewise for any pod that has a network of its own. */
export function readOwnProcNet(file: string, sandbox: Sandbox): string[] | undefined {
  const namespace = attempt(() => findNamespace(sandbox));
  return namespace instanceof Error ? undefined : readProcNet(file, { pid: sandbox.pid, namespace });
}

/** One of TCP's counters, such as `RetransSegs`, from the lines of /proc/net/snmp. */
export function tcpCounter(snmp: readonly string[] | undefined, name: string): number | undefined {
  const [names, values] = snmp?.filter((line) => line.startsWith("Tcp:")) ?? [];
  return names && values ? Number(values.split(" ")[names.split(" ").indexOf(name)]) : undefined;
}

/** The index of the pod's link of this name, if it is up. Such a link is always in some multicast group. */
export function indexIfUp(pod: PodProcess, name: string): number | undefined {
  const row = readProcNet("dev_mcast", pod)
    ?.map((line) => line.split(/\s+/))
    .find(([, link]) => link === name);
  return row && Number(row[0]);
}

/** Read on the pod's end: packets that eBPF hands straight to the pod are not counted on the host's. */
export async function readLinkBytes(pod: PodProcess): Promise<LinkBytes> {
  const line = readProcNet("dev", pod)?.find((each) => each.trimStart().startsWith(`${pod.link.name}:`));
  const figures = line?.split(":")[1]?.trim().split(/\s+/);
  if (figures) return { ingress: Number(figures[0]), egress: Number(figures[8]) };
  const links = await Iproute.in(pod.namespace.path, readPodLinks);
  const stats = links.find((link) => link.ifindex === pod.link.index)?.stats64;
  if (!stats) throw new NodeallocError("unavailable", `the pod's link ${JSON.stringify(pod.link.name)} is gone`);
  return { ingress: stats.rx.bytes, egress: stats.tx.bytes };
}

/**
 * Sends the pod one empty datagram, which its kernel answers with "port unreachable". That gives the counters
 * something to compare before the first container sends anything. Any outcome will do.
 */
export async function sendProbe(link: Link): Promise<void> {
  const [address] = globalAddresses(link);
  if (address === undefined) return;
  const socket = createSocket(isIPv6(address) ? "udp6" : "udp4");
  await new Promise<void>((resolve) => {
    const timer = setTimeout(resolve, PROBE_TIMEOUT_MS);
    socket.on("error", () => {
      clearTimeout(timer);
      resolve();
    });
    socket.once("connect", () => socket.send(""));
    socket.connect(DISCARD_PORT, address);
  });
  socket.close();
}
