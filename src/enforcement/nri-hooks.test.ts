import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { afterEach, beforeEach, expect, test, vi } from "vitest";
import { GRANTED_BYTES, sandbox, TestNode } from "./testing/test-node.ts";

let node: TestNode;

const eventually = (check) => vi.waitFor(check, { timeout: 30_000, interval: 5 });
const memory = (value) => ({ memory: { limit: { value } } });
const statusBecomes = (uid, fields) => eventually(() => expect(node.agent.statusOf(uid)).toMatchObject(fields));

beforeEach(async () => {
  node = new TestNode();
  await node.runtime.listen();
  await node.connect("required");
});

afterEach(async () => {
  await node.close();
  expect(node.kernel.overlaps).toEqual([]);
});

test("a pod is limited before its first container, confirmed after, and undone at its end", async () => {
  const claim = await node.prepare("c", "solitary", ["a"]);
  const changes = [];
  node.agent.subscribe((uid) => changes.push(uid));
  await node.runSandbox("a");
  expect([...node.kernel.limited]).toEqual(["a/c"]);

  const { mounts, linux } = await node.create("a", "c");
  expect(linux.resources).toMatchObject({ ...memory(GRANTED_BYTES), cpu: { mems: "1" } });
  expect(mounts).toMatchObject([{ destination: "/run/nodealloc/c/r.json" }]);
  expect(JSON.parse(readFileSync(mounts[0].source, "utf8")).claim.uid).toBe("c");
  expect(node.agent.statusOf("c")).toBeUndefined();

  await node.tell("PostStartContainer", "a", "a-1");
  await statusBecomes("c", { enforced: true });
  expect(changes).toEqual(["c"]);
  expect(node.pods.stateOf("a")).toBe("running");

  await node.runtime.tell("StopPodSandbox", { pod: sandbox("a") });
  expect([node.agent.statusOf("c"), node.pods.stateOf("a")]).toEqual([undefined, "gone"]);
  await node.agent.remove("c", claim);
  expect(node.kernel.calls.slice(-2)).toEqual(["removeFromPod", "removeClaim"]);
  expect([node.cdiMounts("c"), readdirSync(join(node.root, "state/grants"))]).toEqual([undefined, []]);
  expect(node.events()).toEqual([]);
});

test("a container that references no claim gets its pod's limits, and no grant file", async () => {
  await node.prepare("c", "solitary", ["a"]);
  expect(await node.run("a")).toMatchObject({ mounts: [], linux: { resources: memory(GRANTED_BYTES) } });
});

test("a pod without claims costs no enforcer a call, and starts while one hangs", async () => {
  await node.prepare("c", "shared", ["a"]);
  const release = node.kernel.stall("readBack");
  await node.run("a", "c");
  await eventually(() => expect(node.kernel.calls).toContain("readBack"));
  node.kernel.calls.length = 0;
  expect(await node.run("plain")).toBeUndefined();
  expect(await node.runtime.updateContainer({ pod: sandbox("plain"), container: { id: "plain-1" } })).toEqual([]);
  await node.runtime.tell("StopPodSandbox", { pod: sandbox("plain") });
  expect(node.kernel.calls).toEqual([]);
  release();
});

test("a pod that copies a marker is refused, and learns nothing of the claim", async () => {
  await node.prepare("c", "shared", ["owner"]);
  await node.runSandbox("copier");
  await expect(node.create("copier", "c")).rejects.toThrow("not known to be reserved for this pod");
  expect([...node.kernel.limited]).toEqual([]);
  expect(node.events()).toEqual(["copier StartRefused"]);
  expect(node.recorded[0].message).not.toContain("owner");
});

test("a marker cannot reach another file by way of the pod's own claim", async () => {
  await node.prepare("c", "shared", ["a"]);
  await node.prepare("other", "shared", ["b"]);
  const [{ source }] = node.cdiMounts("c");
  const mounts = [{ source: source.replace(/r$/, "../other/r"), destination: "/x" }];
  await expect(node.create("a", undefined, { mounts })).rejects.toThrow("not known to be reserved");
});

test("a container waits for a watch that lags", async () => {
  await node.prepare("c", "shared", ["first"]);
  await node.runSandbox("second");
  const subscribe = node.reader.subscribe;
  vi.spyOn(node.reader, "subscribe").mockImplementationOnce((listener) => {
    queueMicrotask(() => void node.prepare("c", "shared", ["first", "second"]));
    return subscribe(listener);
  });
  expect((await node.create("second", "c")).mounts).toHaveLength(1);
  expect([...node.kernel.limited]).toEqual(["second/c"]);
});

test("a blocked pod gets its sandbox, is refused each container with the reason, and does not pass for running", async () => {
  node.runtime.timeoutMs = 100;
  await node.prepare("other", "solitary", ["a"]);
  node.blocked.set("a", "the claim was allocated again");
  await node.runSandbox("a");
  await expect(node.create("a")).rejects.toThrow("nodealloc: the claim was allocated again");
  expect([node.pods.stateOf("a"), node.agent.counters().refusals]).toEqual(["pending", 1]);

  node.runtime.timeoutMs = 20_000;
  await node.startAgent("required");
  await node.runtime.accept({ pods: [sandbox("a")] });
  expect([node.pods.stateOf("a"), [...node.kernel.limited]]).toEqual(["pending", []]);

  node.blocked.clear();
  await node.create("a", "other");
  node.blocked.set("a", "its record is being rebuilt");
  expect(node.pods.stateOf("a")).toBe("starting");
});

test("a second pod on a claim that cannot be shared is refused by the holder's name until that ends", async () => {
  await node.prepare("c", "solitary", ["a", "b"]);
  await node.run("a", "c");
  await node.runSandbox("b");
  await expect(node.create("b", "c")).rejects.toThrow("claim ns/c is in use by pod ns/a");
  await statusBecomes("c", { enforced: true });
  expect([[...node.kernel.limited], node.pods.stateOf("b")]).toEqual([["a/c"], "pending"]);

  await node.runtime.tell("StopPodSandbox", { pod: sandbox("a") });
  await node.create("b", "c");
  expect([...node.kernel.limited]).toEqual(["b/c"]);
});

test("calls for pods that share a claim never overlap", async () => {
  const names = Array.from({ length: 20 }, (_, index) => `p${index}`);
  await node.prepare("c", "shared", names);
  await Promise.all(names.flatMap((name) => [node.run(name, "c"), node.prepare("c", "shared", names)]));
  expect(node.kernel.limited.size).toBe(20);
});

test("an enforcer's refusal fails the container and not the sandbox, whose end undoes the other limits", async () => {
  await node.prepare("c", "shared", ["a"]);
  node.kernel.fail(["applyToPod"], "hostNetwork cannot be capped");
  await node.runSandbox("a");
  await expect(node.create("a", "c")).rejects.toThrow("hostNetwork cannot be capped");
  expect(node.recorded).toMatchObject([{ reason: "StartRefused", message: "hostNetwork cannot be capped" }]);
  await node.runtime.tell("StopPodSandbox", { pod: sandbox("a") });
  await eventually(() => expect(node.kernel.calls).toContain("removeFromPod"));
});

test("a slow enforcer gets the container refused in time, and the retry finds the work done", async () => {
  await node.prepare("c", "shared", ["a"]);
  const release = node.kernel.stall("applyToPod");
  node.runtime.timeoutMs = 100;
  await node.runSandbox("a");
  await expect(node.create("a", "c")).rejects.toThrow("not in place within 70 ms");
  release();
  node.runtime.timeoutMs = 20_000;
  expect((await node.create("a", "c")).mounts).toHaveLength(1);
  expect(node.kernel.calls.filter((call) => call === "applyToPod")).toHaveLength(1);
});

test("beside another pod that is starting, a sandbox does not wait for its limits, and its container does", async () => {
  await node.prepare("c", "shared", ["a"]);
  await node.runSandbox("other");
  const release = node.kernel.stall("applyToPod");
  node.runtime.timeoutMs = 3_600_000;
  await node.runSandbox("a");
  await eventually(() => expect(node.kernel.calls).toContain("applyToPod"));
  const limitedAtCreation = node.create("a", "c").then(() => [...node.kernel.limited]);
  await eventually(() => expect(node.pods.stateOf("a")).toBe("starting"));
  release();
  expect(await limitedAtCreation).toEqual(["a/c"]);
});

test("a claim that reaches a running pod late is applied and reported", async () => {
  await node.run("a");
  await node.prepare("c", "shared", ["a"]);
  await statusBecomes("c", { enforced: true });
  expect([...node.kernel.limited]).toEqual(["a/c"]);
  expect(node.events()).toEqual(["a EnforcedLate"]);
});

test("a resize stays within the grant, and an update of something else keeps the resized limit", async () => {
  await node.prepare("c", "solitary", ["a"]);
  await node.run("a", "c");
  const update = async (linuxResources) => {
    const request = { pod: sandbox("a"), container: { id: "a-1", name: "app" }, linuxResources };
    const [{ containerId, linux }] = await node.runtime.updateContainer(request);
    return [containerId, linux.resources.memory.limit.value, linux.resources.cpu.mems];
  };
  expect(await update(memory(5000n))).toEqual(["a-1", GRANTED_BYTES, "1"]);
  expect(await update(memory(400n))).toEqual(["a-1", 400n, "1"]);
  await node.tell("PostUpdateContainer", "a", "a-1");
  // The runtime fails this one, so no PostUpdateContainer follows.
  await update(memory(1n));
  expect(await update(memory(0n))).toEqual(["a-1", 400n, "1"]);

  node.kernel.whenPlanned = () => {
    throw new Error("no");
  };
  await expect(update(memory(5000n))).rejects.toThrow("nodealloc: no");
  expect(node.events()).toEqual(["a UpdateRefused"]);
});

test("each restart of a container is limited, and late events for old IDs change nothing", async () => {
  await node.prepare("c", "solitary", ["a"]);
  await node.run("a", "c");
  for (const n of [2, 3, 4, 5, 6]) {
    expect((await node.create("a", "c", { id: `a-${n}` })).linux.resources).toMatchObject(memory(GRANTED_BYTES));
    await node.tell("PostStartContainer", "a", `a-${n}`);
    for (const late of ["StopContainer", "PostStartContainer", "RemoveContainer"])
      await node.tell(late, "a", `a-${n - 1}`);
  }
  await node.runtime.tell("RemovePodSandbox", { pod: sandbox("a", "an-earlier-sandbox") });
  const seen = [];
  node.kernel.whenPlanned = (pod) => seen.push(pod.containers);
  await node.create("a", "c", { id: "a-sidecar", name: "sidecar" });
  expect(seen).toMatchObject([[{ id: "a-6" }, { id: "a-sidecar" }]]);
  expect([...node.kernel.limited]).toEqual(["a/c"]);
});

test("a failed read-back does not count as Enforced, and the next container must have its limits", async () => {
  await node.prepare("c", "shared", ["a"]);
  await node.runSandbox("a");
  await node.create("a", "c");
  node.kernel.fail(["readBack", "applyToPod"], "tc is gone");
  await node.tell("PostStartContainer", "a", "a-1");
  await statusBecomes("c", { enforced: false, reason: "ReadBackFailed", message: "tc is gone" });
  await expect(node.create("a", "c", { id: "a-2", name: "second" })).rejects.toThrow("tc is gone");
  expect(node.events()).toEqual(["a NotEnforced", "a StartRefused"]);
});

test("a claim being unprepared is not applied again, and a pod still on it is told", async () => {
  const claim = await node.prepare("c", "shared", ["a", "b"]);
  await node.run("a", "c");
  // What the claim cache answers meanwhile is tested with the model.
  node.held.delete("c");
  node.blocked.set("b", "claim ns/c is being released");
  await node.agent.remove("c", claim);
  node.announce();
  await expect(node.run("b")).rejects.toThrow("claim ns/c is being released");
  expect([...node.kernel.limited]).toEqual([]);
  expect(node.events()).toEqual(["a NotEnforced", "b StartRefused"]);

  node.blocked.clear();
  await node.prepare("c", "shared", ["a", "b"]);
  await eventually(() => expect([...node.kernel.limited]).toEqual(["a/c", "b/c"]));
});

test("withdraw removes the spec and leaves a running pod its limits", async () => {
  await node.prepare("c", "shared", ["a"]);
  await node.run("a", "c");
  await node.agent.withdraw("c");
  expect([node.cdiMounts("c"), [...node.kernel.limited]]).toEqual([undefined, ["a/c"]]);
});
