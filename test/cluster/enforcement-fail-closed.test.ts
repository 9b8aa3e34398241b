import { beforeAll, expect, test } from "vitest";
import { claim, claimTemplate, cluster, freshNamespace, testNode as node, pod, waitFor } from "../harness/index.ts";
import {
  BANDWIDTH,
  heldBack,
  isCapped,
  killAndKeepAway,
  MEMORY,
  MIB,
  mainOf,
  memoryLimitOf,
  PRINT_MEMORY_LIMIT,
  release,
  sendsCapped,
  startReceiver,
  UNREFERENCED,
  UNTIL_TOLD,
  waitHeld,
} from "./enforcement/observations.ts";

const HELD_BACK = heldBack();

beforeAll(async () => {
  await cluster.installAgent();
  await cluster.waitDevices(["memory-0", "nic-uplink0"], node.name);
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

test("the gate holds for an app after its init container, a restart and a second pod, once others have passed it", async () => {
  const ns = await freshNamespace();
  // One claim for all, since the spec of another would make the runtime forget what it has looked up.
  const claims = [claim("shared", [BANDWIDTH])];
  await ns.runPod("restarts", { claims, script: UNTIL_TOLD });
  await ns.createPod("after-init", { claims, spec: heldBack({ resources: { claims: [{ name: "shared" }] } }) });
  await waitHeld(ns, "after-init");

  const bringBack = await killAndKeepAway();
  await release(ns, "after-init");
  await ns.inPod("restarts").tryExec(["touch", "/tmp/end"]);
  await ns.createPod("second", { claims });
  const restartCounts = { "after-init": 0, restarts: 1, second: 0 };
  for (const name of Object.keys(restartCounts)) {
    expect((await ns.waitEvent(name, /^Failed: /)).message, name).toContain("/var/lib/nodealloc/gate/null");
  }

  await bringBack();
  for (const [name, restartCount] of Object.entries(restartCounts)) {
    const running = await ns.waitUntil(
      "Pod",
      name,
      (now) => mainOf(now).restartCount >= restartCount && mainOf(now).ready,
    );
    expect(mainOf(running).restartCount, name).toBe(restartCount);
  }
});

test("with the agent stalled, the container does not run; the agent then reconnects", async () => {
  const ns = await freshNamespace();
  const claims = [claimTemplate("mem", [MEMORY])];
  await ns.createPod("stalled", { claims, script: "echo it ran", spec: HELD_BACK });
  await waitHeld(ns, "stalled");

  const agent = await node.signalAgent("STOP");
  try {
    await release(ns, "stalled");
    const stateOf = (now) => mainOf(now).state.terminated ?? mainOf(now).state.waiting;
    const stopped = await ns.waitUntil("Pod", "stalled", (now) => stateOf(now).message);
    expect(stateOf(stopped)).toMatchObject({
      // CRI-O sets up a container's mounts as it creates it, and kubelet retries that step.
      reason: node.runtime.name === "crio" ? "CreateContainerError" : "StartError",
      message: expect.stringContaining("nodealloc-agent-did-not-apply-limits"),
    });
    expect(await ns.logs("stalled", "main").catch(String)).not.toContain("it ran");
  } finally {
    await node.sh(`kill -CONT ${agent}`);
  }

  await ns.runPod("next", { claims });
  expect([await memoryLimitOf(ns, "next"), await node.agentPid()]).toEqual([64 * MIB, agent]);
});

test("with a read-only volume over /run, a container runs limited, is gated, and has its file under /dev", async () => {
  const ns = await freshNamespace();
  const readOnly = (mountPath, spec = {}) => ({
    claims: [claimTemplate("mem", [MEMORY])],
    container: { volumeMounts: [{ name: "run", mountPath, readOnly: true }] },
    spec: { volumes: [{ name: "run", emptyDir: {} }], ...spec },
  });
  await ns.createPod("web", readOnly("/run"));
  const { containerRuntimeVersion } = (await cluster.get("Node", node.name)).status.nodeInfo;
  if (containerRuntimeVersion.startsWith("containerd://1.7.24")) {
    // Its NRI cannot remove a mount, so the container keeps the one that stops it from running unlimited.
    await ns.waitEvent("web", /^Failed: .*nodealloc-agent-did-not-apply-limits/);
    return;
  }
  await ns.waitReady("web");
  expect(await memoryLimitOf(ns, "web")).toBe(64 * MIB);
  expect(JSON.parse(await ns.inPod("web").readFile("/dev/nodealloc/mem/mem.json")).request).toBe("mem");

  await ns.createPod("gated", readOnly("/run", HELD_BACK));
  await waitHeld(ns, "gated");
  const bringBack = await killAndKeepAway();
  await release(ns, "gated");
  await ns.waitEvent("gated", /^Failed: .*gate\/null/);
  await bringBack();
  await ns.waitReady("gated");
});
