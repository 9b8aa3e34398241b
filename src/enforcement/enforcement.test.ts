import {
  existsSync,
  mkdirSync,
  readdirSync,
  readFileSync,
  rmSync,
  statSync,
  symlinkSync,
  truncateSync,
  utimesSync,
  writeFileSync,
} from "node:fs";
import { join } from "node:path";
import { afterEach, beforeEach, describe, expect, test, vi } from "vitest";
import { ContainerState } from "../generated/nri_pb.ts";
import { GRANTED_BYTES, sandbox, TestNode } from "./testing/test-node.ts";

let node: TestNode;

const eventually = (check) => vi.waitFor(check, { timeout: 30_000, interval: 5 });
const memory = (value) => ({ memory: { limit: { value } } });
const runningIn = (name) => ({
  id: `${name}-1`,
  name: "app",
  podSandboxId: `${name}-sandbox`,
  state: ContainerState.CONTAINER_RUNNING,
});
const statusBecomes = (uid, fields) => eventually(() => expect(node.agent.statusOf(uid)).toMatchObject(fields));

beforeEach(async () => {
  node = new TestNode();
  await node.runtime.listen();
});

afterEach(async () => {
  await node.close();
  expect(node.kernel.overlaps).toEqual([]);
});

test("a sandbox that vanishes with no event from the runtime is gone", async () => {
  await node.connect("required");
  const path = join(node.root, "netns");
  mkdirSync(path);
  const pod = { id: "s", uid: "a", name: "a", namespace: "ns", linux: { namespaces: [{ type: "network", path }] } };
  await node.runtime.tell("RunPodSandbox", { pod });
  expect(node.pods.stateOf("a")).toBe("pending");
  rmSync(path, { recursive: true });
  node.pods.endVanished();
  expect(node.pods.stateOf("a")).toBe("gone");
});

describe("the gate", () => {
  test("is open only while NRI is synchronized, and prepare waits for it", async () => {
    mkdirSync(join(node.root, "state"));
    symlinkSync("/proc/1/root/dev", join(node.root, "state/gate"));
    await node.startAgent("required");
    await node.runtime.configure();
    expect([node.gateIsOpen(), node.pods.stateOf("a")]).toEqual([false, "unknown"]);
    await expect(node.agent.whenReady(AbortSignal.timeout(1))).rejects.toMatchObject({ code: "unavailable" });

    const ready = node.agent.whenReady(new AbortController().signal);
    await node.runtime.synchronize({});
    await ready;
    expect(node.gateIsOpen()).toBe(true);

    node.runtime.dropPlugins();
    await node.runtime.configure();
    expect([node.gateIsOpen(), node.agent.availability().reason]).toEqual([false, "NriConnecting"]);
    await node.runtime.synchronize({});
    expect([node.gateIsOpen(), node.agent.counters().reconnects]).toEqual([true, 1]);
  });

  test("comes back when it is deleted", async () => {
    await node.connect("required");
    rmSync(join(node.root, "state"), { recursive: true });
    await node.agent.whenReady(new AbortController().signal);
    expect(node.gateIsOpen()).toBe(true);
  });

  test("has a spec written, and not changed, after each container that passed it and when it closes", async () => {
    await node.connect("required");
    await node.prepare("c", "shared", ["a"]);
    const spec = join(node.root, "cdi/nodealloc.dev-claim_c.json");
    const text = readFileSync(spec, "utf8");
    const writes = async (step) => {
      utimesSync(spec, 0, 0);
      await step();
      return statSync(spec).mtimeMs > 0;
    };
    expect(await writes(() => node.run("plain"))).toBe(false);
    expect(await writes(() => node.run("a", "c"))).toBe(true);
    expect(await writes(() => node.create("plain", "c").catch(() => {}))).toBe(true);
    expect(await writes(() => node.agent.stop())).toBe(true);
    expect(readFileSync(spec, "utf8")).toBe(text);
  });

  test("closes first at a stop, so that a container already past it is still answered", async () => {
    await node.connect("required");
    await node.prepare("c", "shared", ["a"]);
    const stopping = node.agent.stop();
    expect(node.gateIsOpen()).toBe(false);
    expect((await node.create("a", "c")).mounts).toHaveLength(1);
    await stopping;
    expect([node.cdiMounts("c").length, [...node.kernel.limited]]).toEqual([1, ["a/c"]]);
  });
});

describe("at Synchronize", () => {
  beforeEach(() => node.connect("required"));

  test("a new agent confirms what is enforced in silence, and reports what slipped through", async () => {
    for (const name of ["kept", "slipped", "waiting"]) await node.prepare(`${name}-claim`, "shared", [name]);
    await node.run("kept", "kept-claim");
    await node.startAgent("required");
    await node.runtime.accept({
      pods: ["kept", "slipped", "waiting"].map((name) => sandbox(name)),
      containers: ["kept", "slipped"].map(runningIn),
    });
    await eventually(() => expect(node.kernel.limited.size).toBe(3));
    for (const uid of ["kept-claim", "slipped-claim"]) await statusBecomes(uid, { enforced: true });
    expect(node.events()).toEqual(["slipped EnforcedLate"]);
  });

  test("a pod that ended meanwhile is undone", async () => {
    await node.prepare("c", "solitary", ["a"]);
    await node.run("a", "c");
    node.runtime.dropPlugins();
    await node.runtime.accept({ pods: [{ ...sandbox("a"), pid: 0 }] });
    expect(node.pods.stateOf("a")).toBe("gone");
    await eventually(() => expect([...node.kernel.limited]).toEqual([]));
  });

  test("two pods found running on a claim for one are both limited, and the later is reported", async () => {
    await node.prepare("c", "solitary", ["first", "second", "idle"]);
    await node.startAgent("required");
    await node.runtime.accept({
      pods: ["idle", "second", "first"].map((name) => sandbox(name)),
      containers: ["second", "first"].map(runningIn),
    });
    await statusBecomes("c", { reason: "ClaimInUse", message: expect.stringContaining("pod ns/first") });
    await expect(node.create("idle", "c")).rejects.toThrow("in use by pod ns/first");
    expect([...node.kernel.limited].sort()).toEqual(["first/c", "second/c"]);

    await node.runtime.tell("StopPodSandbox", { pod: sandbox("first") });
    await statusBecomes("c", { enforced: true });
  });
});

describe("the periodic resync", () => {
  beforeEach(() => node.connect("required", { timing: { settleMs: 1, periodMs: 10 } }));

  test("repairs drift each time, and reports it", async () => {
    await node.prepare("c", "shared", ["a"]);
    await node.run("a", "c");
    await statusBecomes("c", { enforced: true });
    for (const driftRepairs of [1, 2]) {
      node.kernel.limited.clear();
      await eventually(() => expect(node.agent.counters()).toMatchObject({ driftRepairs, lapses: 0 }));
    }
    expect(node.events()).toEqual(["a DriftRepaired", "a DriftRepaired"]);
  });

  test("announces a change of nothing but a guarantee", async () => {
    await node.prepare("c", "shared", ["a"]);
    await node.run("a", "c");
    await statusBecomes("c", { enforced: true });
    const seen = [];
    node.agent.subscribe((uid) => seen.push(node.agent.statusOf(uid)?.guarantees));
    node.kernel.guarantees = { d: { guaranteed: false, reason: "Capped", message: "" } };
    await eventually(() => expect(seen).toContainEqual(node.kernel.guarantees));
  });

  test("reports a lasting failure once, and sees it end", async () => {
    await node.prepare("c", "shared", ["a"]);
    await node.run("a", "c");
    node.kernel.fail(["readBack"], "unreadable");
    await eventually(() => expect(node.kernel.calls.filter((call) => call === "readBack").length).toBeGreaterThan(6));
    expect(node.events()).toEqual(["a NotEnforced"]);
    node.kernel.fail([], "");
    await statusBecomes("c", { enforced: true });
  });

  test("reports a pod that runs while its claim has no record", async () => {
    await node.run("a");
    node.blocked.set("a", "its record is being rebuilt");
    node.announce();
    await eventually(() => expect(node.events()).toEqual(["a NotEnforced"]));
  });
});

describe("under bestEffort", () => {
  test("there are no gates, and a pod that cannot be limited starts with what can be set, and is told", async () => {
    await node.connect("bestEffort");
    await node.prepare("c", "shared", ["a"]);
    expect([node.gateIsOpen(), existsSync(node.cdiMounts("c")[0].source)]).toEqual([false, true]);
    node.kernel.fail(["applyToPod"], "no shaping here");
    await node.runSandbox("a");
    expect((await node.create("a", "c")).linux.resources).toMatchObject(memory(GRANTED_BYTES));
    expect(node.recorded).toMatchObject([{ reason: "NotEnforced", message: expect.stringContaining("no shaping") }]);
  });

  test("a second pod on a claim for one starts, and the claim is not Enforced", async () => {
    await node.connect("bestEffort");
    await node.prepare("c", "solitary", ["a", "b"]);
    for (const name of ["a", "b"]) await node.run(name, "c");
    await statusBecomes("c", { enforced: false, reason: "ClaimInUse" });
  });

  test("with NRI off, prepare goes on and each pod is told once, with the fix", async () => {
    await node.runtime.close();
    await node.startAgent("bestEffort", { connectingMs: 1 });
    await node.agent.whenReady(new AbortController().signal);
    await eventually(() => expect(node.agent.availability().message).toContain("Turn NRI on"));
    await node.prepare("c", "shared", ["a"]);
    await node.prepare("c", "shared", ["a", "b"]);
    await eventually(() => expect(node.events()).toEqual(["a NotEnforced", "b NotEnforced"]));
    expect(node.agent.statusOf("c")).toMatchObject({ enforced: false, reason: "RuntimeUnavailable" });

    await node.runtime.listen();
    await node.runtime.accept({ pods: [sandbox("a")], containers: [runningIn("a")] });
    await statusBecomes("c", { enforced: true });
  });
});

test("under none nothing is asked of the runtime or an enforcer", async () => {
  await node.startAgent("none");
  await node.agent.whenReady(AbortSignal.abort());
  await node.agent.remove("c", await node.prepare("c", "shared", ["a"]));
  expect([node.kernel.calls, node.runtime.registrations]).toEqual([[], []]);
  expect([node.pods.stateOf("a"), node.agent.availability().ready]).toEqual(["unknown", true]);
});

test("a change of mode under a live claim leaves files that work, and strands no limit", async () => {
  await node.connect("required");
  const claim = await node.prepare("c", "shared", ["a"]);
  await node.run("a", "c");
  const mountsAsItIs = [];
  for (const mode of ["bestEffort", "required", "none"]) {
    await node.startAgent(mode);
    mountsAsItIs.push(existsSync(node.cdiMounts("c")[0].source));
  }
  expect(mountsAsItIs).toEqual([true, false, true]);
  await node.agent.remove("c", claim);
  expect([...node.kernel.limited]).toEqual([]);
});

test("the next agent can tell a claim's latest pods and devices, unless their note is empty or cut short", async () => {
  await node.startAgent("required");
  await node.prepare("c", "shared", ["a"]);
  await node.prepare("c", "shared", ["a", "b"]);
  node.held.clear();
  await node.startAgent("required");
  expect([...(await node.agent.lastUses(() => true))]).toEqual([["c", { podUids: ["a", "b"], devices: ["d"] }]]);
  for (const length of [20, 0]) {
    truncateSync(join(node.root, "state/grants/c/enforced"), length);
    expect((await node.agent.lastUses(() => true)).size).toBe(0);
  }
});

test("the notes are read while the CDI directory cannot be listed", async () => {
  await node.startAgent("required");
  await node.prepare("c", "shared", ["a"]);
  const cdiDir = join(node.root, "cdi");
  rmSync(cdiDir, { recursive: true });
  writeFileSync(cdiDir, "");
  expect([...(await node.agent.lastUses(() => true)).keys()]).toEqual(["c"]);
});

test("what bears a UID goes without a record, and a UID that is a path touches nothing", async () => {
  await node.connect("required");
  await node.prepare("c", "shared", ["a"]);
  await node.run("a", "c");
  for (const uid of ["..", "", "../grants", "unknown"]) await node.agent.remove(uid, undefined);
  expect(readdirSync(join(node.root, "state/grants"))).toEqual(["c"]);
  await node.agent.remove("c", undefined);
  expect([node.cdiMounts("c"), [...node.kernel.limited]]).toEqual([undefined, []]);
});

test("the sweep removes leftovers, and spares a claim whose prepare begins meanwhile", async () => {
  await node.startAgent("required");
  for (const uid of ["held", "leftover", "returning"]) await node.prepare(uid, "shared", []);
  const returning = node.held.get("returning");
  for (const uid of ["leftover", "returning"]) node.held.delete(uid);
  node.kernel.limited.add("gone/leftover").add("a/held");

  const sweeping = node.agent.sweep();
  node.held.set("returning", returning);
  expect((await sweeping).filter((item) => item.includes("leftover"))).toHaveLength(3);
  expect(readdirSync(join(node.root, "state/grants"))).toEqual(["held", "returning"]);
  expect([readdirSync(join(node.root, "cdi")).length, [...node.kernel.limited]]).toEqual([2, ["a/held"]]);
});
