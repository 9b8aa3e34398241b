import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { afterEach, beforeEach, describe, expect, type Mock, test, vi } from "vitest";
import { ContainerState } from "../../generated/nri_pb.ts";
import { silentLogger } from "../../support/logger.ts";
import { NriClient, probeRuntime } from "./client.ts";
import { ScriptedRuntime } from "./testing/scripted-runtime.ts";

let directory: string;
let runtime: ScriptedRuntime;
let client: NriClient | undefined;
let handler: Record<string, Mock>;
let synchronized: Mock;
let disconnected: Mock;

const eventually = (check) => vi.waitFor(check, { timeout: 30_000, interval: 5 });
const pod = (id, more = {}) => ({ id, uid: `uid-${id}`, name: `pod-${id}`, namespace: "ns", pid: 7, ...more });
const running = (id, podSandboxId) => ({ id, podSandboxId, name: id, state: ContainerState.CONTAINER_RUNNING });
const network = (path) => ({ linux: { namespaces: [{ type: "network", path }] } });
const liveIds = () => synchronized.mock.lastCall[0].map(({ sandbox }) => sandbox.id);

function connect() {
  client = new NriClient({ socketPath: runtime.socketPath, handler, log: silentLogger, synchronized, disconnected });
}

beforeEach(async () => {
  directory = mkdtempSync(join(tmpdir(), "nri-"));
  runtime = new ScriptedRuntime(join(directory, "nri.sock"));
  await runtime.listen();
  const methods = ["runSandbox", "sandboxEnded", "createContainer", "containerStarted", "updateContainer"];
  handler = Object.fromEntries([...methods, "containerUpdated", "containerEnded"].map((name) => [name, vi.fn()]));
  synchronized = vi.fn();
  disconnected = vi.fn();
  client = undefined;
});

afterEach(async () => {
  await client?.stop();
  await runtime.close();
  rmSync(directory, { recursive: true });
});

test("registers, and subscribes only to events that every NRI release knows", async () => {
  connect();
  expect(await runtime.configure()).toBe(0b111_1100_1111);
  expect(runtime.registrations).toMatchObject([{ pluginName: "nodealloc", pluginIdx: "90" }]);
});

test("a split Synchronize counts only once it is whole", async () => {
  connect();
  await runtime.configure();
  const many = Array.from({ length: 3000 }, (_, index) => pod(`s${index}`));
  expect(await runtime.synchronize({ pods: many, containers: [running("early", "last")] }, true)).toBe(true);
  expect(synchronized).not.toHaveBeenCalled();
  expect(await runtime.synchronize({ pods: [pod("last")], containers: [running("late", "s0")] })).toBe(false);

  const [live, name] = synchronized.mock.lastCall;
  expect(name).toEqual({ name: "containerd", version: "9.9" });
  expect(live).toHaveLength(3001);
  expect([live[0], live[3000]]).toMatchObject([{ containers: [{ id: "late" }] }, { containers: [{ id: "early" }] }]);
});

test("half a Synchronize dies with its connection", async () => {
  connect();
  await runtime.configure();
  await runtime.synchronize({ pods: [pod("old")] }, true);
  runtime.dropPlugins();
  await runtime.accept({ pods: [pod("new")] });
  expect(liveIds()).toEqual(["new"]);
});

test.each([
  ["containerd", ["has-process", "has-container"]],
  ["cri-o", ["has-process", "has-container", "has-network"]],
])("stopped sandboxes in %s's list are not live", async (name, expected) => {
  runtime.name = name;
  writeFileSync(join(directory, "netns"), "");
  connect();
  await runtime.accept({
    pods: [
      pod("has-process"),
      pod("has-container", { pid: 0 }),
      pod("has-network", { pid: 0, ...network(join(directory, "netns")) }),
      pod("before-reboot", { pid: 0, ...network(join(directory, "gone")) }),
    ],
    containers: [running("a", "has-container"), { ...running("b", "before-reboot"), state: 1 }],
  });
  expect(liveIds()).toEqual(expected);
});

describe.each([
  ["StateChange", true],
  ["a method for each event", false],
])("with %s", (_, usesStateChange) => {
  beforeEach(async () => {
    runtime.usesStateChange = usesStateChange;
    runtime.timeoutMs = 2000;
    connect();
    await runtime.accept();
  });

  test("a pod's life reaches the handler", async () => {
    const sandbox = pod("s", { linux: { cgroupParent: "/kubepods/p", ...network("/run/netns/x").linux } });
    const container = { id: "c", name: "app", pid: 9, linux: { cgroupsPath: "/kubepods/p/c" } };
    await runtime.tell("RunPodSandbox", { pod: sandbox });
    for (const method of ["PostStartContainer", "PostUpdateContainer", "StopContainer", "RemoveContainer"]) {
      await runtime.tell(method, { pod: sandbox, container });
    }
    for (const method of ["StopPodSandbox", "RemovePodSandbox"]) await runtime.tell(method, { pod: sandbox });

    const described = {
      id: "s",
      pod: { namespace: "ns", name: "pod-s", uid: "uid-s" },
      networkNamespace: "/run/netns/x",
      cgroupParent: "/kubepods/p",
      pid: 7,
    };
    expect(handler.runSandbox.mock.calls).toEqual([[described, 1400]]);
    expect(handler.containerStarted.mock.calls).toEqual([
      ["s", { id: "c", name: "app", pid: 9, cgroupsPath: "/kubepods/p/c" }],
    ]);
    expect(handler.containerUpdated.mock.calls).toEqual([["s", "c"]]);
    expect(handler.containerEnded.mock.calls.flat()).toEqual(["s", "c", "s", "c"]);
    expect(handler.sandboxEnded.mock.calls.flat()).toEqual(["s", "s"]);
  });

  test("a refusal fails the operation and keeps the connection", async () => {
    handler.runSandbox.mockRejectedValueOnce(new Error("not this one"));
    await expect(runtime.tell("RunPodSandbox", { pod: pod("a") })).rejects.toThrow("not this one");
    await runtime.tell("RunPodSandbox", { pod: pod("b") });
    expect(disconnected).not.toHaveBeenCalled();
  });
});

test("an adjustment sets what was asked and nothing else", async () => {
  connect();
  await runtime.accept();
  const mount = { source: "/from", destination: "/to", options: ["bind"] };
  handler.createContainer.mockResolvedValue({ limits: { memoryNodes: "1", unified: { a: "1" } }, mounts: [mount] });
  const adjust = await runtime.createContainer({ pod: pod("s"), container: { id: "c" } });
  expect(adjust).toMatchObject({ mounts: [mount], linux: { resources: { cpu: { mems: "1" }, unified: { a: "1" } } } });
  expect(adjust.linux.resources.memory).toBeUndefined();
});

test("an unknown method is unimplemented, and an undecodable event blocks no pod", async () => {
  connect();
  await runtime.accept();
  await expect(runtime.callRaw("SomethingNew", new Uint8Array())).rejects.toMatchObject({ status: 12 });
  expect(await runtime.callRaw("CreateContainer", Uint8Array.of(0x0a, 0x7f))).toHaveLength(0);
  expect(handler.createContainer).not.toHaveBeenCalled();
});

test("waits for a runtime that is not there, and returns after each restart", async () => {
  await runtime.close();
  connect();
  await eventually(() => expect(disconnected).toHaveBeenCalledWith(expect.stringContaining("disable = false")));
  for (const id of ["first", "second", "third"]) {
    await runtime.listen();
    await runtime.accept({ pods: [pod(id)] });
    expect(liveIds()).toEqual([id]);
    await runtime.close();
  }
});

test("a refused registration is explained and tried again", async () => {
  runtime.refusesRegistration = "plugins are not welcome";
  connect();
  await eventually(() => expect(disconnected).toHaveBeenCalledWith(expect.stringContaining("not welcome")));
  runtime.refusesRegistration = undefined;
  await runtime.accept();
  expect(synchronized).toHaveBeenCalledOnce();
});

test("stop answers the request in hand", async () => {
  connect();
  await runtime.accept();
  let finish = (_) => {};
  handler.createContainer.mockReturnValue(new Promise((resolve) => (finish = resolve)));
  const creating = runtime.createContainer({ pod: pod("s"), container: { id: "c" } });
  await eventually(() => expect(handler.createContainer).toHaveBeenCalled());
  const stopping = client.stop();
  finish({ limits: { memoryLimit: 5n }, mounts: [] });
  expect((await creating).linux.resources.memory.limit.value).toBe(5n);
  await stopping;
});

describe("the probe", () => {
  test("lists live sandboxes under a name of its own, and hears of no start", async () => {
    const probing = probeRuntime(runtime.socketPath, 30_000);
    expect(await runtime.configure()).toBe(0b100);
    await runtime.synchronize({ pods: [pod("live"), pod("dead", { pid: 0 })] });
    expect(await probing).toMatchObject({ runtime: { name: "containerd" }, sandboxes: [{ id: "live" }] });
    expect(runtime.registrations[0].pluginName).toBe("nodealloc-probe");
  });

  test("fails, rather than list nothing, when the runtime is silent or away", async () => {
    await expect(probeRuntime(runtime.socketPath, 50)).rejects.toThrow("no list of pods came within 50 ms");
    await expect(probeRuntime(join(directory, "none.sock"))).rejects.toMatchObject({
      code: "unavailable",
      message: expect.stringContaining("there is no NRI socket"),
    });
  });
});
