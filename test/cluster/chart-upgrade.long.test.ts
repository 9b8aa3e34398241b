import { expect, onTestFinished, test } from "vitest";
import { claimTemplate, cluster, freshNamespace, request, waitFor } from "../harness/index.ts";
import { receivedIn } from "../harness/iperf.ts";
import { agentNamespace, agentPods, onRelease, releaseRevision } from "./chart/agent-pods.ts";
import { runExample } from "./chart/manifests.ts";
import { memoryLimitOf, sendsCapped, waitEnforced } from "./enforcement/observations.ts";

const CAP = 10e6;
/** An uncapped veth carries a hundred times the cap, and a loaded machine blurs a second's bounds. */
const TOLERATED = 3 * CAP;
const MEMORY = 64 * 2 ** 20;
const claims = [
  claimTemplate("grant", [request("nic", "bandwidth", { egress: "10M" }), request("heap", "memory", { size: "64Mi" })]),
];

async function serveIperf(port) {
  const server = await cluster.node.spawn(`iperf-${port}`, ["iperf3", "--server", `--port=${port}`]);
  onTestFinished(() => server.stop());
  await waitFor("iperf3 to listen", () => cluster.node.exec(["ss", "-Hltn", `sport = ${port}`]));
  return `iperf3 --client ${cluster.node.address} --port ${port} --json --get-server-output`;
}

/** Runs short pods in turn until told to stop. Each reports its memory limit and its rate, from its first moment. */
async function churn(namespace, port, progress) {
  const limit = "cat /sys/fs/cgroup/memory.max 2>/dev/null || cat /sys/fs/cgroup/memory/memory.limit_in_bytes";
  const script = `${limit}; exec ${await serveIperf(port)} --time 1`;
  while (!progress.stop) {
    const name = `churn-${progress.started++}`;
    await namespace.createPod(name, { claims, script, spec: { restartPolicy: "Never" } });
    const { status } = await namespace.waitUntil("Pod", name, (pod) => /Succeeded|Failed/.test(pod.status.phase));
    expect(status.phase, JSON.stringify(status)).toBe("Succeeded");
    const [memory, ...report] = (await namespace.logs(name)).split("\n");
    expect(Number(memory)).toBe(MEMORY);
    expect(receivedIn(report.join("")).bits_per_second).toBeLessThan(TOLERATED);
    await namespace.delete("Pod", name);
    progress.finished++;
  }
}

test("upgrade, a broken upgrade and rollback fail no pod, lapse no cap and touch no slice", async () => {
  await cluster.installAgent();
  await cluster.waitDevices(["memory-0", "nic-uplink0"]);
  await cluster.waitCondition("NodeAllocation", "node-a", "SlicesPublished");
  const first = await releaseRevision();
  const slices = () => cluster.list("ResourceSlice", { fieldSelector: "spec.driver=nodealloc.dev" });
  const namespace = await freshNamespace();
  // The sender counts what enters its socket, so a large buffer would look like a burst.
  const script = `${await serveIperf(5301)} --time 600 --interval 1 --window 128K & echo $! >/tmp/pid; wait; exec sleep 600`;
  await namespace.runPod("steady", { claims, script });
  const slicesBefore = await slices();

  const progress = { started: 0, finished: 0, stop: false };
  const agents = new Set();
  const letPodsRun = async () => {
    agents.add(await cluster.node.agentPid());
    const target = progress.finished + 1;
    await waitFor("another pod to run", () => progress.stop || progress.finished >= target);
  };
  const releases = async () => {
    await letPodsRun();
    await cluster.installAgent({ logLevel: "debug" });
    await letPodsRun();

    // The values schema cannot tell that this figure is in Mbit/s; the agent can.
    const config = { bandwidth: { interfaces: [{ name: "uplink0", speed: "10000" }] } };
    await cluster.installAgent({ config }, { wait: false });
    const failed = async () => (await agentPods())[1].status.containerStatuses[0].lastState.terminated;
    expect((await waitFor("the new agent to fail", failed)).message).toContain("speed");
    await onRelease("rollback", first);
    await cluster.waitForAgent();
    await letPodsRun();
  };
  const outcomes = await Promise.allSettled(
    [releases(), churn(namespace, 5302, progress), churn(namespace, 5303, progress)].map((task) =>
      task.finally(() => Object.assign(progress, { stop: true })),
    ),
  );
  for (const { reason } of outcomes) if (reason) throw reason;

  expect(agents.size).toBe(3);
  expect(await slices()).toEqual(slicesBefore);
  const events = await namespace.list("Event");
  expect(events.filter(({ reason }) => /NotEnforced|EnforcedLate|DriftRepaired/.test(reason))).toEqual([]);

  await namespace.inPod("steady").sh("kill $(cat /tmp/pid)");
  const { intervals } = await waitFor("iperf3's report", async () => JSON.parse(await namespace.logs("steady")));
  const rates = intervals.slice(1, -1).map(({ sum }) => sum.bits_per_second);
  expect(rates.length).toBeGreaterThan(5);
  expect(Math.max(...rates)).toBeLessThan(TOLERATED);
  expect(rates.reduce((sum, rate) => sum + rate) / rates.length).toBeGreaterThan(CAP / 4);
});

test("of two agents, the one with the lock is killed: the other takes over its claims, and grants new ones", async () => {
  await cluster.installAgent();
  const namespace = await freshNamespace();
  await namespace.runPod("before", { claims });
  const holder = await cluster.node.agentPid();
  // The old pod stays until the new one has been Ready for this long.
  await cluster.installAgent({ logLevel: "debug", minReadySeconds: 600 }, { wait: false });
  const logOf = async (index) => agentNamespace.logs((await agentPods())[index].metadata.name, "agent");
  await waitFor("the new agent to stand by", async () => (await logOf(1)).includes("standing by"));

  await cluster.node.sh(`kill -KILL ${holder}`);
  await waitFor("the new agent to register", async () => (await logOf(1)).includes("kubelet has registered"));
  await waitFor("the restarted one to stand by", async () => (await logOf(0)).includes("standing by"));
  await namespace.runPod("after", { claims });
  for (const name of ["before", "after"]) {
    await waitEnforced(namespace, name);
    expect([await memoryLimitOf(namespace, name), await sendsCapped(namespace, name)]).toEqual([MEMORY, true]);
  }
  await namespace.deletePod("before");
  expect(await cluster.node.list("/var/lib/nodealloc/claims")).toHaveLength(1);
});

test("a switch to observe waits for live claims: Helm refuses it, and a rollback keeps the old agent", async () => {
  await cluster.installAgent({ mode: "observe" });
  const observing = await releaseRevision();
  await cluster.installAgent();
  const namespace = await freshNamespace();
  await runExample(namespace, "bandwidth");
  const manager = await cluster.node.agentPid();

  for (const values of [{ mode: "observe" }, { cleanup: { enabled: true } }]) {
    await expect(cluster.installAgent(values)).rejects.toThrow(
      `1 are still allocated (the first is ${namespace.name}/`,
    );
  }

  await onRelease("rollback", observing);
  await waitFor("the observer to wait", async () =>
    (await agentNamespace.logs((await agentPods())[1].metadata.name, "preflight")).includes("Waiting for the"),
  );
  expect(await cluster.node.agentPids()).toEqual([manager]);
  await namespace.deletePod("bandwidth");

  await cluster.waitForAgent();
  await cluster.waitUntil("NodeAllocation", "node-a", ({ status }) => status.mode === "observe");
  expect(await cluster.node.list("/var/lib/nodealloc/claims")).toEqual([]);
  expect(await cluster.node.exec(["ip", "link", "show", "type", "ifb"])).toBe("");
  expect((await cluster.node.list("/var/run/cdi")).filter((name) => name.includes("nodealloc"))).toEqual([]);
});
