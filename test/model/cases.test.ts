// Single histories, each with the outcome that users expect. The model test covers their interleavings.
import fc from "fast-check";
import { beforeEach, describe, expect, test, vi } from "vitest";
import { decodeRecord, seal } from "../../src/checkpoint/record.ts";
import { MAX_CLAIMS } from "../../src/claims/admission.ts";
import { ROOM_WAIT_MS } from "../../src/claims/prepare.ts";
import { device, GRACE_MS, recordPath } from "./agent-process.ts";
import { NAMESPACE } from "./control-plane.ts";
import { histories, play } from "./history.ts";
import { DIAGRAM, watchTransitions } from "./transitions.ts";
import { flush } from "./turns.ts";
import { World } from "./world.ts";

let world: World;
const api = () => world.machine.api;
const runtime = () => world.machine.runtime;
const reader = () => world.agent.manager.reader;
const claimOf = (pod) => ({
  uid: api().sharesOf.get(pod.uid)[0].claimUid,
  namespace: NAMESPACE,
  name: pod.claims[0].claimName,
});
const held = (pod) => reader().get(claimOf(pod).uid);
const reasons = () => world.machine.events.map(({ reason }) => reason);

beforeEach(async () => {
  world = await World.create();
  runtime().connect();
  await world.settle();
});

/** Starts a call, and shows how it has ended so far. */
function track(work: Promise<unknown>) {
  const call = { outcome: "pending" };
  work.then(
    () => Object.assign(call, { outcome: "ok" }),
    (error) => Object.assign(call, { outcome: error.message }),
  );
  return call;
}
const prepare = (pod) => track(world.agent.manager.prepare(claimOf(pod), new AbortController().signal));
const unprepare = (pod) => track(world.agent.manager.unprepare(claimOf(pod)));

async function run(deviceName: string, size: bigint, claimName?: string) {
  const pod = api().schedule(deviceName, size, claimName);
  await world.run(pod.uid);
  api().updatePod(pod.uid, { started: runtime().running.has(pod.uid) });
  await world.settle();
  return pod;
}

async function forceDelete(pod) {
  api().deletePod(pod.uid);
  api().collect();
  await world.settle();
}

async function pass(milliseconds: number) {
  world.agent.clock.advance(milliseconds);
  await Promise.all([world.agent.manager.tick(), world.settle()]);
}

async function restart() {
  await world.restartAgent();
  runtime().connect();
}

/** Lets all I/O finish, except that of one kind, which fails. */
async function failing(kind: string) {
  for (await flush(); world.agent.turns.parked.length > 0; await flush()) {
    const parked = world.agent.turns.take(world.agent.turns.parked[0]);
    if (parked.kind === kind) parked.fail(new Error(`${kind} is down`));
    else parked.resume();
  }
}

test("a record that a killed agent renamed and never synced is durable before kubelet is answered from it", async () => {
  const pod = api().schedule("d0", 1n);
  await world.settle();
  world.machine.disk.durable.delete(recordPath(claimOf(pod).uid));
  await restart();
  const call = prepare(pod);
  await world.settle();
  expect(call.outcome).toBe("ok");
  expect(world.machine.disk.durable.has(recordPath(claimOf(pod).uid))).toBe(true);
});

test("a force-deleted pod cannot start while the write that drops it from a shared claim is under way", async () => {
  await run("d0", 1n, "x");
  const late = api().schedule("d0", 1n, "x");
  await world.settle();
  expect(reader().admissionOf(late.uid).claims).toHaveLength(1);
  api().deletePod(late.uid);
  api().collect();
  const isWriting = () => world.agent.turns.parked.some(({ kind }) => kind === "disk");
  for (await flush(); !isWriting(); await flush()) {
    const [parked] = world.agent.turns.parked;
    (parked ? world.agent.turns.take(parked).resume : world.agent.cluster.deliveries()[0])();
  }
  expect(reader().admissionOf(late.uid).claims).toEqual([]);
});

test("while a claim is being unprepared no pod gets it, and after a failure it is as before", async () => {
  const pod = await run("d0", 1n);
  runtime().stopSandbox(pod.uid);
  await world.settle();
  unprepare(pod);
  await flush();
  expect(reader().admissionOf(pod.uid)).toEqual({
    claims: [],
    annotations: {},
    blocked: "claim team/pod-1-own is being released",
    isNew: false,
  });
  await failing("disk");
  expect(reader().admissionOf(pod.uid)).toEqual({ claims: [held(pod).info], annotations: {}, isNew: false });
});

describe("pre-prepare", () => {
  test("a claim that its pod owns is then answered with the API server down", async () => {
    const pod = api().schedule("d0", 1n);
    await world.settle();
    expect(held(pod).state).toBe("Reserved");
    expect(reader().admissionOf(pod.uid).claims).not.toHaveLength(0);
    const call = prepare(pod);
    await failing("api");
    expect([call.outcome, held(pod).state]).toEqual(["ok", "Prepared"]);
  });

  test("a named claim is read live all the same", async () => {
    const pod = api().schedule("d0", 1n, "x");
    await world.settle();
    const call = prepare(pod);
    await failing("api");
    expect(call.outcome).toBe("api is down");
  });

  test("a reserved claim is evicted for the claim that kubelet asks for, and goes with its pod", async () => {
    const [early, other] = [api().schedule("d0", 4n), api().schedule("d1", 1n)];
    await world.settle();
    const call = prepare(api().schedule("d0", 4n));
    await world.settle();
    await forceDelete(other);
    expect([call.outcome, held(early), held(other), reasons()]).toEqual(["ok", undefined, undefined, []]);
  });

  test("what the cache hands out cannot change it", async () => {
    const { info } = held(await run("d0", 1n));
    expect(() => Object.assign(info.grants[0].amounts, { size: 9n })).toThrow(TypeError);
  });
});

describe("a contested device", () => {
  test("the call waits, and succeeds when the force-deleted holder is unprepared", async () => {
    const holder = await run("d0", 4n);
    await forceDelete(holder);
    const call = prepare(api().schedule("d0", 4n));
    await world.settle();
    expect(call.outcome).toBe("pending");
    runtime().stopSandbox(holder.uid);
    world.unprepare(holder.uid);
    await world.settle();
    expect(call.outcome).toBe("ok");
  });

  test("after ten seconds the refusal names the holder", async () => {
    await run("d0", 3n);
    const call = prepare(api().schedule("d0", 2n));
    await world.settle();
    await pass(ROOM_WAIT_MS);
    expect(call.outcome).toBe("it needs 2 size of d0, where 1 of 4 is free; held by team/pod-1-own (3, pod pod-1)");
    expect(reader().troubled()).toMatchObject([{ state: "Refused", problem: { reason: "InsufficientCapacity" } }]);
  });

  test.each([
    ["d0", 5n, /has only 4 in all/],
    ["gone", 1n, /no longer publishes/],
  ])("a claim on %s for %d is refused at once", async (name, size, message) => {
    const call = prepare(api().schedule(name, size));
    await world.settle();
    expect(call.outcome).toMatch(message);
  });

  test("admin access is not charged, and needs no room", async () => {
    await run("d0", 4n);
    const pod = api().schedule("d0", 4n);
    const view = api().claims.get(claimOf(pod).name);
    api().putClaim({ ...view, allocation: [{ ...view.allocation[0], adminAccess: true }] });
    const call = prepare(pod);
    await world.settle();
    expect([call.outcome, reader().devices()[0].allocated]).toEqual(["ok", { size: 4n }]);
  });

  test("a hanging read holds up neither another claim nor its own unprepare", async () => {
    const slow = api().schedule("d0", 1n);
    const slowCall = prepare(slow);
    await flush();
    const hung = world.agent.turns.take(world.agent.turns.parked[0]);
    const calls = [prepare(api().schedule("d0", 1n)), unprepare(slow)];
    await world.settle(false);
    expect(calls).toEqual([{ outcome: "ok" }, { outcome: "ok" }]);

    hung.resume();
    await world.settle(false);
    expect([slowCall.outcome, held(slow)]).toEqual(["kubelet unprepared the claim during this call", undefined]);
    const again = prepare(slow);
    await world.settle();
    expect(again.outcome).toBe("ok");
  });
});

describe("a named claim", () => {
  test("allocated again, with no call from kubelet, starts its new pod only on the new allocation", async () => {
    const first = await run("d0", 4n, "x");
    await forceDelete(first);
    const second = await run("d1", 2n, "x");
    expect(reader().admissionOf(second.uid).blocked).toMatch(/pod pod-1 may still be running/);
    runtime().stopSandbox(first.uid);
    await world.settle();
    expect(reader().admissionOf(second.uid)).toMatchObject({ claims: [{ grants: [{ device: "d1" }] }] });
    expect(
      reader()
        .devices()
        .map(({ allocated }) => allocated),
    ).toEqual([{}, { size: 2n }]);
  });

  test("allocated again to a device that is gone, is retried less and less often, and at once when it is back", async () => {
    const first = await run("d0", 4n, "x");
    await forceDelete(first);
    runtime().stopSandbox(first.uid);
    world.agent.manager.setDevices([device("d0")]);
    const second = await run("d1", 2n, "x");
    const reads = vi.spyOn(world.agent.cluster, "readClaim");
    for (let tick = 0; tick < 120; tick++) await pass(5000);
    expect(reads.mock.calls.length).toBeLessThan(10);
    expect(held(second).problem.message).toMatch(/no longer publishes/);
    world.agent.manager.setDevices(world.machine.devices);
    await pass(5000);
    expect(held(second).info.grants).toMatchObject([{ device: "d1" }]);
  });

  test("deleted and made again under the same name, is a new claim beside the old one", async () => {
    const first = await run("d0", 1n, "x");
    await forceDelete(first);
    api().deleteClaim("x");
    const second = api().schedule("d0", 2n, "x");
    const [late, call] = [prepare(first), prepare(second)];
    await world.settle();
    expect([late.outcome, call.outcome]).toEqual([expect.not.stringMatching(/^(ok|pending)$/), "ok"]);
    runtime().stopSandbox(first.uid);
    world.kubelet.unprepare(world.agent, first.uid);
    await world.settle();
    expect([held(first), held(second).state, reader().devices()[0].allocated]).toEqual([
      undefined,
      "Prepared",
      { size: 2n },
    ]);
  });

  test("shared, is counted once, and lists its current pods", async () => {
    const [first, second] = [await run("d0", 3n, "x"), await run("d0", 3n, "x")];
    expect(held(first).info.pods).toHaveLength(2);
    await forceDelete(first);
    runtime().stopSandbox(first.uid);
    await world.settle();
    expect([held(second).info.pods.map(({ uid }) => uid), reader().devices()[0].allocated]).toEqual([
      [second.uid],
      { size: 3n },
    ]);
  });

  test("allocated again to a device that a force-deleted pod holds, keeps its new pod waiting", async () => {
    const [first, holder] = [await run("d0", 4n, "x"), await run("d1", 4n)];
    for (const pod of [first, holder]) await forceDelete(pod);
    runtime().stopSandbox(first.uid);
    const second = await run("d1", 4n, "x");
    await pass(1000);
    expect(runtime().sandboxes).toContain(second.uid);
    expect(runtime().running).not.toContain(second.uid);
    expect(reader().devices()[1].allocated).toEqual({ size: 4n });
  });

  test.each(["connected", "away"])("unprepared under a running pod with NRI %s, is reported and kept", async (nri) => {
    const pod = await run("d0", 3n, "x");
    world.kubelet.restart({ loseFile: true });
    if (nri === "away") runtime().disconnect();
    const call = unprepare(pod);
    await world.settle();
    expect([call.outcome, reasons(), runtime().limits.size]).toEqual(["ok", ["UnpreparedInUse"], 1]);
    expect(reader().devices()[0].allocated).toEqual({ size: 3n });
    runtime().connect();
    runtime().stopSandbox(pod.uid);
    await world.settle();
    expect(held(pod)).toBeUndefined();
  });
});

describe("garbage collection", () => {
  async function forgotten() {
    const pod = await run("d0", 4n);
    world.kubelet.restart({ loseFile: true });
    await forceDelete(pod);
    return pod;
  }

  test("an orphan is shown, then released after the grace period", async () => {
    const pod = await forgotten();
    runtime().stopSandbox(pod.uid);
    await pass(0);
    await pass(GRACE_MS - 1);
    expect(held(pod).state).toBe("Orphaned");
    await pass(1);
    expect([held(pod), reasons()]).toEqual([undefined, ["ClaimOrphaned", "OrphanReleased"]]);
  });

  test("an orphan is released at once when its capacity is needed", async () => {
    runtime().stopSandbox((await forgotten()).uid);
    const call = prepare(api().schedule("d0", 4n));
    await world.settle();
    expect(call.outcome).toBe("ok");
  });

  test.each(["still has a sandbox", "missing or unreadable", "API server cannot be read"])(
    "it is kept: %s",
    async (why) => {
      const pod = await forgotten();
      if (!why.includes("sandbox")) runtime().stopSandbox(pod.uid);
      if (why.includes("missing")) world.machine.kubeletFile = () => undefined;
      for (const _round of [1, 2]) {
        world.agent.clock.advance(GRACE_MS);
        await Promise.all([world.agent.manager.tick(), failing("api")]);
      }
      expect(held(pod).problem).toEqual({ reason: "SuspectedOrphan", message: expect.stringContaining(why) });
    },
  );
});

describe("after a restart", () => {
  test("a known, an unknown and a released claim are unprepared with the API server down", async () => {
    const pod = await run("d0", 1n);
    runtime().stopSandbox(pod.uid);
    world.kubelet.restart({ loseFile: true });
    await restart();
    const calls = [unprepare(pod), unprepare(pod), unprepare(api().schedule("d0", 1n))];
    await failing("api");
    expect([calls.map(({ outcome }) => outcome), reader().held()]).toEqual([["ok", "ok", "ok"], []]);
  });

  test("a damaged record blocks grants until it is rebuilt, and a copy is kept", async () => {
    const pod = await run("d0", 1n);
    world.tampered.add(claimOf(pod).uid);
    world.machine.disk.tamper(recordPath(claimOf(pod).uid), Buffer.from("{"));
    await restart();
    const call = prepare(api().schedule("d0", 1n));
    await world.settle(false);
    expect([call.outcome, reader().troubled()[0].state]).toEqual(["pending", "Unknown"]);
    await world.settle();
    await pass(1000);
    expect([call.outcome, held(pod).state, reasons()]).toEqual([
      "ok",
      "Prepared",
      ["CheckpointDamaged", "RecordRebuilt"],
    ]);
    expect([...world.machine.disk.durable.keys()].filter((path) => path.includes("damaged/"))).toHaveLength(1);
  });

  test("a record of a newer format is left untouched, and its claim still counts", async () => {
    const pod = await run("d0", 1n);
    const path = recordPath(claimOf(pod).uid);
    world.tampered.add(claimOf(pod).uid);
    world.machine.disk.tamper(path, seal({ formatVersion: 3 }));
    await restart();
    await world.settle();
    expect([held(pod).state, decodeRecord(world.machine.disk.visible.get(path))]).toEqual([
      "Prepared",
      { kind: "newer", cause: expect.stringContaining("format version 3") },
    ]);
  });

  test("claims on hardware that shrank or vanished are kept and shown, and new ones are refused", async () => {
    const pods = [await run("d0", 3n), await run("d1", 1n)];
    world.machine.devices = [device("d0", 2n)];
    await restart();
    const call = prepare(api().schedule("d0", 1n));
    await world.settle();
    await pass(ROOM_WAIT_MS);
    expect(call.outcome).toMatch(/0 of 2 is free/);
    expect(pods.map((pod) => held(pod).state)).toEqual(["Prepared", "Prepared"]);
    expect(reader().devices()[1]).toMatchObject({
      device: { name: "d1", fault: expect.stringContaining("vanished") },
      allocated: { size: 1n },
    });
    expect(world.agent.records.changes().map(({ message }) => message)).toEqual([
      expect.stringContaining("size of d0 has changed from 4 to 2"),
      expect.stringContaining("size of d1 has changed from 4 to 0"),
    ]);
  });

  test("after a power cut the CDI file is made again", async () => {
    const pod = await run("d0", 1n);
    await world.cutPower(0);
    runtime().specs.clear();
    runtime().connect();
    prepare(pod);
    await world.settle();
    expect(runtime().specs.has(claimOf(pod).uid)).toBe(true);
  });
});

describe("a lost record", () => {
  async function loseRecord(pod, bytes?: Buffer) {
    world.tampered.add(claimOf(pod).uid);
    world.machine.disk.tamper(recordPath(claimOf(pod).uid), bytes);
    await restart();
    await world.settle();
  }

  async function outcomeOn(deviceName: string) {
    const pod = api().schedule(deviceName, 4n);
    const call = prepare(pod);
    await world.settle();
    await pass(ROOM_WAIT_MS);
    await forceDelete(pod);
    return call.outcome;
  }

  test.each([
    ["removed", undefined],
    ["damaged", Buffer.from("{")],
  ])("%s, of a force-deleted pod that kubelet unprepares too early, keeps its limits and device", async (_, bytes) => {
    const pod = await run("d0", 4n);
    await forceDelete(pod);
    await loseRecord(pod, bytes);
    world.unprepareInUse(claimOf(pod).name);
    await world.settle();
    expect([world.kubelet.held.size, runtime().limits.size]).toEqual([0, 1]);
    expect(world.machine.events.at(-1)).toMatchObject({ reason: "UnpreparedInUse", pod: { name: pod.name } });
    expect(await outcomeOn("d0")).toMatch(/may hold part of it/);

    // Kubelet's file no longer lists it, so only the agent can remember it.
    await restart();
    expect(await outcomeOn("d0")).toMatch(/may hold part of it/);
    expect([reader().mayLackRecord(pod.uid), runtime().limits.size]).toEqual([true, 1]);

    runtime().stopSandbox(pod.uid);
    await pass(0);
    expect([runtime().limits.size, world.machine.disk.durable.has(recordPath(claimOf(pod).uid))]).toEqual([0, false]);
    expect(await outcomeOn("d0")).toBe("ok");
  });

  test.each([
    ["its device is no longer published", () => Object.assign(world.machine, { devices: [device("d1")] })],
    ["its CPUs cannot be recovered", () => Object.assign(world.machine.guarantees, { canRecover: false })],
  ])("that cannot be rebuilt as %s concerns only its own pod and device", async (_, fault) => {
    const [pod, other] = [await run("d0", 1n), api().scheduleWith([])];
    await world.run(other.uid);
    fault();
    await loseRecord(pod);
    expect(reader().troubled()).toMatchObject([{ state: "Unknown", pods: [{ uid: pod.uid }] }]);
    expect([pod, other].map(({ uid }) => reader().mayLackRecord(uid))).toEqual([true, false]);
    expect(await outcomeOn("d1")).toBe("ok");

    runtime().specs.set("stray", {});
    const sweep = world.agent.manager.sweep();
    await world.settle();
    expect([await sweep, runtime().specs.has(claimOf(pod).uid)]).toEqual([["stray"], true]);
  });

  test.each([
    ["lists", Buffer.from("{")],
    ["has forgotten", Buffer.from("{")],
    ["has forgotten, and that has left no file,", undefined],
  ])("of a force-deleted pod that kubelet %s blocks only its device", async (has, bytes) => {
    const pod = await run("d0", 1n);
    await forceDelete(pod);
    if (has !== "lists") world.kubelet.restart({ loseFile: true });
    await loseRecord(pod, bytes);
    expect([await outcomeOn("d0"), await outcomeOn("d1")]).toEqual([expect.stringMatching(/may hold part/), "ok"]);
  });

  test.each(["current", "outdated", "lost"])(
    "of a claim that was allocated again behind kubelet's back blocks the new device, with its note %s",
    async (note) => {
      const first = await run("d0", 1n, "x");
      const { uid } = claimOf(first);
      const earlier = runtime().notes.get(uid);
      await forceDelete(first);
      runtime().stopSandbox(first.uid);
      const pod = await run("d1", 1n, "x");
      await forceDelete(pod);
      if (note !== "current") runtime().notes.set(uid, note === "lost" ? undefined : earlier);
      await loseRecord(pod);
      expect(world.machine.kubeletFile()).toMatchObject([{ uid, devices: ["d0"] }]);
      expect([runtime().running.has(pod.uid), await outcomeOn("d1")]).toEqual([
        true,
        expect.stringMatching(/may hold/),
      ]);
    },
  );

  test("is not mistaken for the record of an earlier claim of the same name", async () => {
    const earlier = await run("d1", 1n, "x");
    world.kubelet.restart({ loseFile: true });
    runtime().stopSandbox(earlier.uid);
    await forceDelete(earlier);
    api().deleteClaim("x");
    const pod = await run("d0", 1n, "x");
    world.kubelet.restart({ loseFile: true });
    world.tampered.add(claimOf(pod).uid);
    world.machine.disk.tamper(recordPath(claimOf(pod).uid), Buffer.from("{"));
    await restart();
    await Promise.all([world.agent.manager.tick(), world.settle(false)]);
    expect([reader().protectedUids().has(claimOf(pod).uid), runtime().limits.size]).toEqual([true, 1]);
    await world.settle();
    expect(held(pod).state).toBe("Prepared");
  });

  test("nothing is swept before the claims of running pods have been read", async () => {
    const pod = await run("d0", 1n);
    world.kubelet.restart({ loseFile: true });
    world.tampered.add(claimOf(pod).uid);
    world.machine.disk.tamper(recordPath(claimOf(pod).uid), undefined);
    await restart();
    const sweep = world.agent.manager.sweep();
    await world.settle(false);
    expect([await sweep, runtime().specs.has(claimOf(pod).uid)]).toEqual([undefined, true]);
  });

  test.each(["deleted", "terminating"])(
    "of a %s pod without a sandbox, whose unprepare kubelet did not see succeed, blocks nothing",
    async (end) => {
      const pod = await run("d0", 1n);
      runtime().stopSandbox(pod.uid);
      if (end === "deleted") await forceDelete(pod);
      else api().updatePod(pod.uid, { terminating: true });
      world.unprepare(pod.uid);
      world.kubelet.abortCall(pod.uid);
      await world.settle();
      await restart();
      await world.settle();
      expect(world.machine.kubeletFile()).toMatchObject([{ uid: claimOf(pod).uid, devices: ["d0"] }]);
      expect([reader().troubled(), await outcomeOn("d0")]).toEqual([[], "ok"]);
    },
  );
});

describe("a failing disk", () => {
  test.each([
    ["damaged", Buffer.from("{")],
    ["removed", undefined],
  ])("that has %s a record gets it again from memory, and is reported once", async (_, bytes) => {
    const pod = await run("d0", 3n);
    const { disk } = world.machine;
    const path = recordPath(claimOf(pod).uid);
    const valid = disk.durable.get(path);
    disk.tamper(path, bytes);
    for (const _round of [1, 2]) await Promise.all([world.agent.manager.checkRecords(), world.settle()]);
    expect([disk.durable.get(path), reasons()]).toEqual([valid, ["CheckpointDamaged"]]);
  });

  test("fails the call, charges nothing, and a retry succeeds", async () => {
    const pod = api().schedule("d0", 4n);
    const call = prepare(pod);
    await failing("disk");
    expect([call.outcome, reader().devices()[0].allocated]).toEqual([
      expect.stringMatching(/cannot write the record .*disk is down/),
      {},
    ]);
    const again = prepare(pod);
    await world.settle();
    expect(again.outcome).toBe("ok");
  });

  test("fails an unprepare, and the claim stays held", async () => {
    const pod = await run("d0", 1n);
    runtime().stopSandbox(pod.uid);
    const call = unprepare(pod);
    await failing("disk");
    expect([call.outcome, held(pod).state]).toEqual([expect.stringMatching(/cannot remove the record/), "Prepared"]);
  });
});

describe("an operator", () => {
  test("cordons: new claims are refused, and those held are prepared and unprepared", async () => {
    const pod = await run("d0", 1n);
    world.machine.cordoned = true;
    const calls = [prepare(api().schedule("d0", 1n)), prepare(pod)];
    await world.settle();
    runtime().stopSandbox(pod.uid);
    world.unprepare(pod.uid);
    await world.settle();
    expect([calls.map(({ outcome }) => outcome), reader().held()]).toEqual([
      [expect.stringContaining("cordoned"), "ok"],
      [],
    ]);
  });

  test("releases a claim in use only by force, and the watch does not bring it back", async () => {
    const pod = await run("d0", 1n);
    await expect(world.agent.manager.release("team/pod-1-own", false)).rejects.toThrow(/pod team\/pod-1 still uses it/);
    await expect(world.agent.manager.release("team/other", true)).rejects.toThrow(/holds no claim/);
    const forced = track(world.agent.manager.release(claimOf(pod).uid, true));
    await world.agent.settle();
    world.agent.clock.advance(GRACE_MS);
    await Promise.all([world.agent.manager.tick(), world.agent.settle()]);
    expect([forced.outcome, held(pod)]).toEqual(["ok", undefined]);
  });
});

test("past the limit on claims, the refusal is quick and says so", async () => {
  const { info } = held(await run("d0", 1n));
  const claims = Array.from({ length: MAX_CLAIMS - 1 }, (_, index) => ({
    ...info,
    uid: `held-${index}`,
    name: `held-${index}`,
    grants: [],
    pods: [],
  }));
  await Promise.all([world.agent.manager.restore({ claims, devices: [], unknown: [] }), world.settle()]);
  const call = prepare(api().schedule("d0", 1n));
  await world.settle();
  expect(call.outcome).toBe(`this node already holds ${MAX_CLAIMS} claims, which is the limit`);
});

test("the diagram in docs/architecture.md has the transitions that claims make, and no other", async () => {
  const made = watchTransitions();
  const failToUnprepare = async (pod) => {
    unprepare(pod);
    await failing("disk");
  };
  const join = () => run("d0", 1n, "x");
  const mayBeUsedAgain = async () => {
    runtime().disconnect();
    await pass(GRACE_MS);
    runtime().connect();
  };
  // Random histories seldom do anything to an orphan but release it.
  for (const steps of [
    [failToUnprepare, join],
    [mayBeUsedAgain, failToUnprepare, join],
    [(pod) => [runtime().disconnect(), unprepare(pod)]],
  ]) {
    world = await World.create();
    runtime().connect();
    const pod = await join();
    world.kubelet.restart({ loseFile: true });
    runtime().stopSandbox(pod.uid);
    api().deletePod(pod.uid);
    await world.settle();
    await pass(0);
    for (const step of steps) await step(pod);
    await world.settle();
  }
  for (const history of fc.sample(histories, { seed: 1, numRuns: 1000 })) {
    if (DIAGRAM.some((arrow) => !made.has(arrow))) await play(history);
  }
  expect([...made].sort()).toEqual(DIAGRAM.toSorted());
});
