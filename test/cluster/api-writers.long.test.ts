import { readFileSync } from "node:fs";
import { writeFile } from "node:fs/promises";
import { load } from "js-yaml";
import { beforeAll, expect, onTestFinished, test } from "vitest";
import { ClaimStatusWriter } from "../../src/kube/claim-status-writer.ts";
import { EventRecorder } from "../../src/kube/event-recorder.ts";
import { NodeAllocationWriter } from "../../src/kube/node-allocation-writer.ts";
import { claim, cluster, repositoryPath, request } from "../harness/index.ts";
import { status } from "./api/fault-proxy.ts";
import { quietFor, rig, scratchNamespace, until } from "./api/rig.ts";

const crd = load(readFileSync(repositoryPath("crds/nodeallocations.yaml"), "utf8"));
async function installCrd() {
  if (!(await cluster.find(crd, crd.metadata.name))) await cluster.apply(crd);
  await cluster.waitCondition(crd, crd.metadata.name, "Established");
}
beforeAll(installCrd);

async function writing(extra = {}, isUnfinished = undefined) {
  const setup = await rig();
  const state = { claims: 0, builds: 0 };
  const missing = { health: "Missing" };
  const buildStatus = (stored) => {
    state.builds++;
    const lastTransitionTime = stored?.conditions[0].lastTransitionTime ?? new Date().toISOString();
    const members = Object.entries({
      mode: "observe",
      summary: { claims: state.claims, pods: 0, problems: 0, memory: undefined },
      conditions: [{ type: "Ready", status: "True", reason: "Test", message: "", lastTransitionTime }],
      devices: [],
      claims: [],
      kubelet: { dra: missing, memory: missing, cpu: missing, devicePlugins: missing },
      ...extra,
    });
    return Object.fromEntries(state.builds % 2 ? members : members.reverse());
  };
  const startWriter = () => setup.start(NodeAllocationWriter, { buildStatus, isUnfinished });
  const writer = startWriter();
  const shows = (claims, more = (_object) => true) =>
    cluster.waitUntil("NodeAllocation", setup.nodeName, (o) => o.status?.summary.claims === claims && more(o), {
      intervalMs: 50,
    });
  await shows(0);
  return { ...setup, state, writer, startWriter, shows };
}

test("the NodeAllocation's writes are merged, 2 s apart, and stop when nothing differs, also across a restart", async () => {
  const { proxy, state, writer, startWriter, shows } = await writing();
  for (let pod = 1; pod <= 100; pod++) {
    state.claims = pod;
    writer.markDirty();
    await quietFor(25);
  }
  await shows(100);
  const times = proxy.writes(/status$/).map(({ at }) => at);
  expect(times.length).toBeGreaterThanOrEqual(3);
  for (const [index, at] of times.slice(1).entries()) expect(at - times[index]).toBeGreaterThan(1990);

  writer.stop();
  const restarted = startWriter();
  await until("the first comparison", () => restarted.health.ok);
  const before = proxy.requests.length;
  for (const builds of [state.builds, state.builds + 1]) {
    restarted.markDirty();
    await until("another comparison", () => state.builds > builds);
  }
  await restarted.flush(AbortSignal.timeout(10_000));
  expect(proxy.requests).toHaveLength(before);
  expect(proxy.writes()).toHaveLength(times.length + 1);
});

test("a write carries only what changed, and undoes what someone else has written", async () => {
  const claims = Array.from({ length: 110 }, (_, n) => {
    return { uid: `uid-${n}`, namespace: "default", name: `claim-${n}`, state: "Prepared", pods: [], devices: [] };
  });
  const { nodeName, client, state, writer, shows } = await writing({ claims });
  await until("the write's answer", () => writer.health.ok);
  const bytes = () => client.stats().bytesSent + client.stats().bytesReceived;
  const before = bytes();
  claims.splice(0, 1, { ...claims[0], name: "other" });
  state.claims = 1;
  writer.markDirty();
  expect((await shows(1)).status.claims).toEqual(claims);
  expect(bytes() - before).toBeLessThan(JSON.stringify(claims).length / 2);

  await cluster.patch("NodeAllocation", `${nodeName}/status`, { status: { claims: claims.slice(50) } });
  expect((await shows(1, ({ status }) => status.claims.length === 110)).status.claims).toEqual(claims);
});

test("an unfinished change shares a write with what follows, and is written even if nothing does", async () => {
  const { proxy, state, writer, shows } = await writing({}, ({ summary }) => summary.claims % 2 === 1);
  // Past the least time between two writes.
  await quietFor(2000);
  const { builds } = state;
  state.claims = 1;
  writer.markDirty();
  await until("a look at the change", () => state.builds > builds);
  state.claims = 2;
  writer.markDirty();
  await shows(2);
  expect(proxy.writes(/status$/)).toHaveLength(2);
  state.claims = 3;
  writer.markDirty();
  await shows(3);
});

test("a field that an older CRD prunes is not written again and again", async () => {
  const { proxy, state, writer } = await writing({ fromTheFuture: true });
  await until("the write's answer", () => writer.health.ok);
  const { builds } = state;
  writer.markDirty();
  await writer.flush(AbortSignal.timeout(10_000));
  expect(state.builds).toBeGreaterThan(builds);
  expect(proxy.writes(/status$/)).toHaveLength(1);
});

test("the NodeAllocation comes back when it, its Node or its CRD is recreated", async () => {
  const { nodeName, createNode, writer, shows } = await writing();
  const { uid } = (await shows(0)).metadata;
  await cluster.delete("NodeAllocation", nodeName);
  await shows(0, ({ metadata }) => metadata.uid !== uid);

  await cluster.delete("Node", nodeName);
  await until("the Node to be missed", () => writer.health.reason === "NodeMissing");
  const node = await createNode();
  await shows(0, ({ metadata }) => metadata.ownerReferences[0].uid === node.metadata.uid);

  await cluster.delete(crd, crd.metadata.name);
  await cluster.waitGone(crd, crd.metadata.name);
  onTestFinished(installCrd);
  await until("the CRD to be missed", () => writer.health.reason === "CrdMissing");
  await installCrd();
  await shows(0);
  await until("good health", () => writer.health.ok);
});

test("a 403 shows until it ends, and a 409 behind a silent watch is overcome", async () => {
  const { nodeName, proxy, state, writer, shows } = await writing();
  proxy.fault = ({ write }) => write && { status: 403, body: status(403, "no rights") };
  state.claims = 1;
  writer.markDirty();
  await until("the refusal", () => writer.health.reason === "Forbidden");
  expect(writer.health.message).toContain("no rights");

  proxy.muteWatches();
  proxy.fault = async ({ write }) => {
    if (!write || proxy.writes().some((each) => each.status === 409)) return;
    await cluster.patch("NodeAllocation", nodeName, { metadata: { labels: { team: "a" } } });
  };
  const { metadata } = await shows(1);
  expect(metadata.labels).toEqual({ team: "a" });
  // The server shows a write before its answer has passed the proxy.
  await expect
    .poll(() => proxy.writes().slice(-2), { timeout: 30_000 })
    .toMatchObject([{ status: 409 }, { status: 200 }]);
});

test("repeats make one Event, on the pod or the Node, even across an outage and an expiry", async () => {
  const [{ start, proxy, nodeName }, namespace] = await Promise.all([rig(), scratchNamespace()]);
  proxy.refusing = true;
  const { recordEvent } = start(EventRecorder, { limits: { repeatMs: 200 } });
  const pod = { namespace: namespace.name, name: "web", uid: "pod-uid" };
  const refusal = { type: "Warning", reason: "Refused", message: "x".repeat(5000), pod };
  for (let n = 0; n < 1000; n++) recordEvent(refusal);
  recordEvent({ type: "Normal", reason: "Released", message: "an orphan" });
  await until("a failed attempt", () => proxy.dials > 2);
  proxy.refusing = false;

  const counted = (count) =>
    until(`a count of ${count}`, async () => (await namespace.list("Event")).find((e) => e.count === count));
  const event = await counted(1000);
  expect(event).toMatchObject({
    involvedObject: { kind: "Pod", ...pod },
    reason: "Refused",
    source: { host: nodeName },
  });
  recordEvent(refusal);
  await counted(1001);
  await namespace.delete("Event", event.metadata.name);
  recordEvent(refusal);
  await counted(1002);
  expect(proxy.writes(new RegExp(namespace.name)).map(({ method }) => method)).toEqual([
    "POST",
    "PATCH",
    "PATCH",
    "POST",
  ]);
  const fieldSelector = `involvedObject.name=${nodeName},reason=Released`;
  expect(await cluster.list("Event", { fieldSelector })).toMatchObject([{ involvedObject: { kind: "Node" } }]);
});

test("a flood of events is bounded in rate and in memory, and one pod cannot crowd out another", async () => {
  const [{ start, proxy }, namespace] = await Promise.all([rig(), scratchNamespace()]);
  const recorder = start(EventRecorder, {
    limits: { burst: 5, refillMs: 600_000, remembered: 10, waitingPerObject: 3 },
  });
  const about = (name, message, where = namespace.name) =>
    recorder.recordEvent({ type: "Warning", reason: "Test", message, pod: { namespace: where, name, uid: name } });
  about("gone", "refused by the server", "no-such-namespace");
  for (let n = 0; n < 1000; n++) about("noisy", `message ${n}`);
  for (let n = 0; n < 1000; n++) about(`pod-${n}`, "message");
  expect(recorder.dropped).toBe(2001 - 10);
  await until("the burst", async () => (await namespace.list("Event")).length === 4);
  await quietFor(300);
  expect(proxy.writes()).toHaveLength(5);
  expect(recorder.dropped).toBe(2001 - 9);
  expect((await namespace.list("Event")).map((event) => event.involvedObject.name)).toEqual([
    "noisy",
    "noisy",
    "noisy",
    "pod-0",
  ]);
});

test("claim conditions are written on change only, beside another driver's, and never to a namesake", async () => {
  const [{ start, proxy, nodeName: pool }, namespace] = await Promise.all([rig(), scratchNamespace()]);
  const requests = ["a", "b", "gpu"].map((name) => request(name, "any.example.com"));
  const { uid } = (await namespace.apply(claim("c", requests))).metadata;
  const shares = ["1", "2"].map((digit) => `${digit.repeat(8)}-1111-4111-8111-111111111111`);
  const foreign = { driver: "gpu.example.com", pool, device: "gpu-0" };
  const ours = shares.map((shareID, n) => ({
    request: requests[n].name,
    driver: "nodealloc.dev",
    pool,
    device: "nic",
    shareID,
  }));
  const allocation = { devices: { results: [...ours, { ...foreign, request: "gpu" }] } };
  await namespace.patch("ResourceClaim", "c/status", { status: { allocation } });

  const ref = { namespace: namespace.name, name: "c", uid };
  const saying = (state, message) =>
    [...shares, "no-longer-allocated"].map((shareId) => ({
      pool,
      device: "nic",
      shareId,
      conditions: [{ type: "Enforced", status: state, reason: "Test", message }],
    }));
  const entries = (message) =>
    until(`the message ${message}`, async () => {
      const { devices } = (await namespace.get("ResourceClaim", "c")).status;
      return devices.at(-1).conditions[0].message === message && devices;
    });
  // The other driver writes between our read and our first write.
  proxy.fault = async ({ write }) => {
    if (!write || proxy.writes().length > 1) return;
    await namespace.patch("ResourceClaim", "c/status", { status: { devices: [{ ...foreign, data: { theirs: 1 } }] } });
  };
  const writer = start(ClaimStatusWriter);
  writer.set(ref, saying("False", "overtaken"));
  writer.set(ref, saying("True", "first"));
  const first = await entries("first");
  expect(first).toMatchObject([{ ...foreign, data: { theirs: 1 } }, { shareID: shares[0] }, { shareID: shares[1] }]);

  first[1].conditions[0].lastTransitionTime = "2020-01-01T00:00:00Z";
  await namespace.patch("ResourceClaim", "c/status", { status: { devices: first } });
  writer.set(ref, saying("True", "second"));
  expect((await entries("second"))[1].conditions[0].lastTransitionTime).toBe("2020-01-01T00:00:00Z");

  const reads = () => proxy.requests.filter(({ path, status: code }) => path.endsWith("/c") && code).length;
  const before = reads();
  writer.set(ref, saying("True", "second"));
  const restarted = start(ClaimStatusWriter);
  restarted.set(ref, saying("True", "second"));
  restarted.set({ ...ref, uid: "an-earlier-claim" }, saying("False", "wrong"));
  await until("both reads", () => reads() === before + 2);
  await quietFor(300);
  expect(proxy.writes().map((each) => each.status)).toEqual([409, 200, 200]);
  expect(reads()).toBe(before + 2);
});

test("a claim whose status the server refuses is shown, and delays no other claim or Event", async () => {
  const [{ start, proxy, nodeName: pool }, namespace] = await Promise.all([
    rig({ minBackoffMs: 600_000, maxBackoffMs: 600_000 }),
    scratchNamespace(),
  ]);
  const device = { pool, device: "nic" };
  const allocation = { devices: { results: [{ request: "r", driver: "nodealloc.dev", ...device }] } };
  const conditions = [{ type: "Enforced", status: "True", reason: "Test", message: "" }];
  const writer = start(ClaimStatusWriter);
  async function write(name) {
    const { metadata } = await namespace.apply(claim(name, [request("r", "any.example.com")]));
    await namespace.patch("ResourceClaim", `${name}/status`, { status: { allocation } });
    writer.set(metadata, [{ ...device, conditions }]);
    return metadata;
  }
  proxy.fault = ({ write, path }) =>
    write && /bad\/status|broken\/events/.test(path) && { status: path.endsWith("events") ? 500 : 422 };

  const bad = await write("bad");
  await until("the refusal to show", () => !writer.health.ok);
  await write("good");
  await namespace.waitUntil("ResourceClaim", "good", (object) => object.status.devices);
  expect(writer.health.message).toContain(`${namespace.name}/bad: the API server answered 422`);
  expect(proxy.writes(/bad/)).toHaveLength(1);
  writer.forget(bad.uid);
  await until("the refusal to be gone", () => writer.health.ok);

  const { recordEvent } = start(EventRecorder);
  for (const name of ["broken", namespace.name]) {
    recordEvent({ type: "Normal", reason: "Test", message: "", pod: { namespace: name, name: "p", uid: name } });
  }
  await until("the second Event", async () => (await namespace.list("Event")).some(({ reason }) => reason === "Test"));
});

test("a claim gets its status however the JSON inside it is written, and another driver's data stays", async () => {
  const [{ start, nodeName: pool }, namespace] = await Promise.all([rig(), scratchNamespace()]);
  const claims = `/apis/resource.k8s.io/v1/namespaces/${namespace.name}/resourceclaims`;
  const [ours, theirs] = ["nodealloc.dev", "gpu.example.com"].map((driver) => ({ driver, pool, device: "d" }));
  const conditions = [{ type: "Enforced", status: "True", reason: "Test", message: "größer" }];
  const writer = start(ClaimStatusWriter);
  const written = [
    '{"a": 1, "b": [1, 2]}',
    '{\r\n\t"a": "<é&>"\n}',
    '{"b":1.0,"a":12345678901234567890,"b":"\\u00e9"}',
  ];
  for (const [index, json] of written.entries()) {
    const name = `c${index}`;
    const stored = await namespace.apply(claim(name, [request("r", "any.example.com")]));
    const results = [ours, theirs].map((device) => ({ request: "r", ...device }));
    const config = [{ source: "FromClass", opaque: { driver: ours.driver, parameters: "JSON" } }];
    const status = { allocation: { devices: { results, config } }, devices: [{ ...theirs, data: "JSON" }] };
    const input = JSON.stringify({ ...stored, status }).replaceAll('"JSON"', json);
    await cluster.kubectl(["replace", "--raw", `${claims}/${name}/status`, "--filename=-"], { input });
    const theirData = async () => /"data":\{.*?\}/.exec(await cluster.request("GET", `${claims}/${name}`))[0];
    const before = await theirData();

    writer.set(stored.metadata, [{ ...ours, conditions }]);
    const { devices } = await until("the write or its refusal", async () => {
      const now = (await namespace.get("ResourceClaim", name)).status;
      return (now.devices.length > 1 || !writer.health.ok) && now;
    });
    expect(devices, writer.health.message).toMatchObject([theirs, { ...ours, conditions }]);
    expect(await theirData()).toBe(before);
  }
});

test("a claim that has gone is no failure, and a refused read of one is shown in the server's words", async () => {
  const { start, proxy, tokenFile } = await rig();
  const writer = start(ClaimStatusWriter);
  writer.set({ namespace: "default", name: "gone", uid: "1" }, []);
  writer.set({ namespace: "default", name: "after", uid: "2" }, []);
  await until("both reads", () => proxy.requests.some(({ path, status: code }) => path.endsWith("/after") && code));
  expect(writer.health.ok).toBe(true);

  await writeFile(tokenFile, "expired");
  proxy.fault = ({ token }) => token !== "expired" && { status: 401 };
  writer.set({ namespace: "default", name: "unread", uid: "3" }, []);
  await until("the refusal to show", () => !writer.health.ok);
  expect(writer.health.message).toMatch(/answered 401: Unauthorized$/);
});
