import { beforeAll, expect, onTestFinished, test } from "vitest";
import { claim, claimTemplate, cluster, condition, container, freshNamespace, pod, waitFor } from "../harness/index.ts";
import {
  BANDWIDTH,
  isCapped,
  MEMORY,
  MIB,
  mainOf,
  memoryLimitOf,
  PRINT_MEMORY_LIMIT,
  restartMain,
  sendsCapped,
  startReceiver,
  UNREFERENCED,
  UNTIL_TOLD,
  waitEnforced,
} from "./enforcement/observations.ts";

const { node } = cluster;

/** Holds the pod after kubelet's prepare, and before the creation of `main`, until `release`. */
const HELD_BACK = {
  restartPolicy: "Never",
  initContainers: [container("hold", { command: ["sh", "-c", UNTIL_TOLD] })],
};
const waitHeld = (ns, name) =>
  ns.waitUntil("Pod", name, ({ status }) => status.initContainerStatuses?.[0].state.running);
const release = (ns, name) => ns.inPod(name, "hold").tryExec(["touch", "/tmp/end"]);

const waitAvailability = (reason) =>
  cluster.waitUntil("NodeAllocation", node.name, (object) => {
    return condition(object, "EnforcementAvailable")?.reason === reason;
  });

/** Kills the agent. Kubelet restarts it at once, so its lock is taken, which keeps the new one standing by. */
async function killAndKeepAway() {
  const holder = await node.spawn("hold-lock", ["flock", "--no-fork", "/var/lib/nodealloc/lock", "sleep", "600"]);
  onTestFinished(() => holder.stop());
  // Not from /proc/locks, which in a PID namespace hides a lock whose taker has exited, and its waiters with it.
  const isWaiting = 'p=/proc/$(cat /run/harness/hold-lock.pid); ls -l $p/fd | grep lock && grep "State:.S" $p/status';
  await waitFor("our turn at the lock", () => node.sh(isWaiting));
  await node.signalAgent("KILL");
  return () => holder.stop();
}

beforeAll(async () => {
  await cluster.installAgent({ config: { enforcement: "required" } });
  await cluster.waitDevices(["memory-0", "nic-uplink0"]);
});

test("with the agent killed after prepare, a Job waits and then runs enforced; what slipped by is capped", async () => {
  const ns = await freshNamespace();
  const [own, shared] = [claimTemplate("own", [MEMORY, BANDWIDTH]), claim("shared", [BANDWIDTH])];
  const script = `${PRINT_MEMORY_LIMIT}; ${await startReceiver()}`;
  const template = { spec: pod("job", { claims: [own], script, spec: HELD_BACK }).spec };
  await ns.apply(own, {
    apiVersion: "batch/v1",
    kind: "Job",
    metadata: { name: "job" },
    spec: { backoffLimit: 0, template },
  });
  await ns.runPod("sharer", { claims: [shared] });
  const jobPods = async () =>
    (await ns.list("Pod", { labelSelector: "job-name=job" })).map((each) => each.metadata.name);
  const name = await waitFor("the Job's pod", async () => (await jobPods())[0]);
  await waitHeld(ns, name);

  const bringBack = await killAndKeepAway();
  await release(ns, name);
  // Kubelet has prepared this claim already, and a container that does not reference it meets no gate.
  await ns.runPod("slipped", { claims: [shared], container: UNREFERENCED });
  await ns.runPod("no-claims");
  const waiting = await ns.waitUntil("Pod", name, (now) => mainOf(now)?.state.waiting?.message);
  expect(mainOf(waiting).state.waiting).toMatchObject({
    reason: "CreateContainerError",
    message: expect.stringContaining("/var/lib/nodealloc/gate/null"),
  });
  expect(await sendsCapped(ns, "sharer")).toBe(true);

  await bringBack();
  await ns.waitEvent("slipped", /^EnforcedLate: /);
  expect(await sendsCapped(ns, "slipped")).toBe(true);
  expect(mainOf(await ns.waitPhase(name, "Succeeded")).restartCount).toBe(0);
  expect(await jobPods()).toEqual([name]);
  const [limit, ...report] = (await ns.logs(name, "main")).split("\n");
  expect([Number(limit), isCapped(report.join("\n"))]).toEqual([64 * MIB, true]);
});

test("with the agent stalled, the container does not run; the agent then reconnects", async () => {
  const ns = await freshNamespace();
  const claims = [claimTemplate("mem", [MEMORY])];
  await ns.createPod("stalled", { claims, script: "echo it ran", spec: HELD_BACK });
  await waitHeld(ns, "stalled");

  const agent = await node.signalAgent("STOP");
  try {
    await release(ns, "stalled");
    const ended = await ns.waitUntil("Pod", "stalled", (now) => mainOf(now)?.state.terminated);
    expect(mainOf(ended).state.terminated).toMatchObject({
      reason: "StartError",
      message: expect.stringContaining("nodealloc-agent-did-not-apply-limits"),
    });
  } finally {
    await node.sh(`kill -CONT ${agent}`);
  }
  expect(await ns.logs("stalled", "main")).not.toContain("it ran");

  await ns.runPod("next", { claims });
  expect([await memoryLimitOf(ns, "next"), await node.agentPid()]).toEqual([64 * MIB, agent]);
});

test("with NRI off, required offers nothing and says why; bestEffort starts pods and says that they are not limited", async () => {
  const ns = await freshNamespace();
  const claims = [claimTemplate("mem", [MEMORY])];
  await ns.runPod("before", { claims, script: UNTIL_TOLD });
  await waitEnforced(ns, "before");

  await node.containerd.restart({ nri: false });
  onTestFinished(() => node.containerd.restore());
  const { message } = condition(await waitAvailability("NriUnavailable"), "EnforcementAvailable");
  expect(message).toMatch(/nri\.sock.*NRI (on|off)/);
  await waitFor("the devices to be withdrawn", async () => (await cluster.devices()).length === 0);
  expect((await waitEnforced(ns, "before", "False")).reason).toBe("RuntimeUnavailable");

  await cluster.installAgent({ config: { enforcement: "bestEffort" } });
  await ns.runPod("during", { claims });
  await ns.waitEvent("during", /^NotEnforced: .*NRI/);
  expect((await waitEnforced(ns, "during", "False")).reason).toBe("RuntimeUnavailable");
  expect(await memoryLimitOf(ns, "during")).not.toBe(64 * MIB);
  // Its CDI spec was written with the gates, which nothing would open now.
  await restartMain(ns, "before");
  expect(JSON.parse(await ns.inPod("before").readFile("/run/nodealloc/mem/mem.json")).request).toBe("mem");

  await node.containerd.restart();
  for (const name of ["before", "during"]) {
    await ns.waitEvent(name, /^EnforcedLate: /);
    await waitEnforced(ns, name);
    expect(await memoryLimitOf(ns, name)).toBe(64 * MIB);
  }
});
