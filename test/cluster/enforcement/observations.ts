/** What the enforcement tests ask for, and how they see from inside a pod whether it holds. */

import { expect, onTestFinished } from "vitest";
import {
  cluster,
  container,
  type KubeObject,
  request,
  type TestNamespace,
  testNode,
  waitFor,
} from "../../harness/index.ts";
import { receivedIn } from "../../harness/iperf.ts";

export const MIB = 2 ** 20;
export const MEMORY = request("mem", "memory", { size: "64Mi" });
export const BANDWIDTH = request("nic", "bandwidth", { egress: "20M" });
export const UNREFERENCED = { resources: { claims: [] } };

export const PRINT_MEMORY_LIMIT =
  "cat /sys/fs/cgroup/memory.max 2>/dev/null || cat /sys/fs/cgroup/memory/memory.limit_in_bytes";

export async function memoryLimitOf(ns: TestNamespace, pod: string, container = "main"): Promise<number> {
  return Number(await ns.inPod(pod, container).sh(PRINT_MEMORY_LIMIT));
}

// Both nodes' tests may run at once, and all receivers are on node-a.
let nextPort = testNode === cluster.node ? 5310 : 5510;

/** Starts a receiver on the node for the rest of the test, and returns the command that sends to it. */
export async function startReceiver(): Promise<string> {
  const port = nextPort++;
  const receiver = await cluster.node.spawn(`receiver-${port}`, [
    "iperf3",
    "-s",
    "-B",
    cluster.node.address,
    "-p",
    `${port}`,
  ]);
  onTestFinished(() => receiver.stop());
  await waitFor("iperf3 to listen", () => cluster.node.exec(["ss", "-Hltn", `sport = :${port}`]));
  return `iperf3 --client ${cluster.node.address} --port ${port} --time 2 --json`;
}

/** Uncapped, a pod sends some gigabits a second; so even on a busy machine, twice the cap tells the two apart. */
export function isCapped(report: string): boolean {
  const rate = receivedIn(report).bits_per_second;
  expect(rate).toBeGreaterThan(0);
  return rate < 40e6;
}

export async function sendsCapped(ns: TestNamespace, pod: string): Promise<boolean> {
  return isCapped(await ns.inPod(pod, "main").sh(await startReceiver()));
}

/** Waits until each device of the pod's claim has `Enforced` with this status, and returns the first's condition. */
export function waitEnforced(ns: TestNamespace, pod: string, status = "True", alias?: string): Promise<KubeObject> {
  return waitFor(`the claim of ${pod} to have Enforced=${status}`, async () => {
    const devices: KubeObject[] = (await ns.claimOf(pod, alias)).status.devices ?? [];
    const found = devices.map(({ conditions }) => conditions.find(({ type }: KubeObject) => type === "Enforced"));
    if (found.length > 0 && found.every((condition) => condition?.status === status)) return found[0];
    throw new Error(JSON.stringify(found));
  });
}

export function mainOf(pod: KubeObject): KubeObject | undefined {
  return pod.status.containerStatuses?.find(({ name }: KubeObject) => name === "main");
}

/** The reasons of the pod's Events that the enforcement layer gives. */
export async function enforcementEvents(ns: TestNamespace, pod: string): Promise<string[]> {
  const ours = /^(StartRefused|UpdateRefused|NotEnforced|EnforcedLate|DriftRepaired)$/;
  return (await ns.events(pod)).map(({ reason }) => reason).filter((reason) => ours.test(reason));
}

/** Ends the pod's `main` when it runs `UNTIL_TOLD`, and waits for its next start. */
export async function restartMain(ns: TestNamespace, pod: string): Promise<void> {
  const { restartCount } = mainOf(await ns.get("Pod", pod)) ?? {};
  await ns.inPod(pod, "main").tryExec(["touch", "/tmp/end"]);
  await ns.waitUntil("Pod", pod, (now) => mainOf(now)?.restartCount > restartCount && mainOf(now)?.state.running);
}

export const UNTIL_TOLD = "trap exit TERM; until [ -e /tmp/end ]; do sleep 0.2; done";

/** Holds the pod after kubelet's prepare, and before the creation of `main`, until `release`. */
export function heldBack(hold: KubeObject = {}): KubeObject {
  return {
    restartPolicy: "Never",
    initContainers: [container("hold", { command: ["sh", "-c", UNTIL_TOLD], ...hold })],
  };
}

export async function waitHeld(ns: TestNamespace, pod: string): Promise<void> {
  await ns.waitUntil("Pod", pod, ({ status }) => status.initContainerStatuses?.[0].state.running);
}

export async function release(ns: TestNamespace, pod: string): Promise<void> {
  await ns.inPod(pod, "hold").tryExec(["touch", "/tmp/end"]);
}

/** Resizes `main` in place. The 1.34 API server allows that only where no container references a claim. */
export async function resizeMain(ns: TestNamespace, pod: string, resources: KubeObject): Promise<void> {
  const patch = { spec: { containers: [{ name: "main", resources }] } };
  await ns.kubectl(["patch", "pod", pod, "--subresource=resize", "--patch", JSON.stringify(patch)]);
}

/** Kills the agent. Kubelet restarts it at once, so its lock is taken, which keeps the new one standing by. */
export async function killAndKeepAway(): Promise<() => Promise<void>> {
  const holder = await testNode.spawn("hold-lock", ["flock", "--no-fork", "/var/lib/nodealloc/lock", "sleep", "600"]);
  onTestFinished(() => holder.stop());
  // Not from /proc/locks, which in a PID namespace hides a lock whose taker has exited, and its waiters with it.
  const isWaiting = 'p=/proc/$(cat /run/harness/hold-lock.pid); ls -l $p/fd | grep lock && grep "State:.S" $p/status';
  await waitFor("our turn at the lock", () => testNode.sh(isWaiting));
  await testNode.signalAgent("KILL");
  return () => holder.stop();
}

/** What the kernel lets a container use: its CPUs, and its NUMA nodes. */
export const PRINT_CPUSET = "echo $(grep _allowed_list /proc/self/status | cut -f2)";
