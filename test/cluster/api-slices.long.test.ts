import { afterAll, beforeAll, expect, onTestFinished, test } from "vitest";
import { SlicePublisher } from "../../src/kube/slice-publisher.ts";
import { cluster } from "../harness/index.ts";
import { chartObjects, quietFor, rig, until } from "./api/rig.ts";

const MIB = 2n ** 20n;
const device = (name, allocatable = 1024n * MIB) => ({
  name,
  attributes: { type: "test", "dra.net/numaNode": 0, fast: true },
  capacities: {
    size: { unit: "bytes", allocatable, policy: { default: 16n * MIB, min: MIB, step: MIB } },
    // The server respells this one.
    odd: { unit: "bytes", allocatable: 1000n, policy: { default: 0n, min: 0n, max: 1000n } },
  },
});
const three = ["a", "b", "c"].map((name) => device(name));
const slicesOf = (node) => cluster.list("ResourceSlice", { fieldSelector: `spec.nodeName=${node}` });
const sliceCount = (node, count) => until(`${count} slices`, async () => (await slicesOf(node)).length === count);
const reason = (publisher, wanted) =>
  until(
    `the reason ${wanted}`,
    () => publisher.health.reason === wanted || Promise.reject(new Error(publisher.health.message)),
  );

// The policy and its binding as they are now, or else the chart's for as long as this file runs.
let policy = [];
let installedHere = false;
beforeAll(async () => {
  const rendered = await chartObjects("policy-single-device-requests.yaml");
  const found = await Promise.all(rendered.map((object) => cluster.find(object, object.metadata.name)));
  installedHere = !found[0];
  policy = rendered.map((object, index) => {
    const { name, labels, annotations } = (found[index] ?? object).metadata;
    return { ...object, metadata: { name, labels, annotations } };
  });
  if (installedHere) await cluster.apply(...policy);
});
afterAll(async () => {
  for (const object of installedHere ? policy : []) await cluster.delete(object, object.metadata.name);
});

async function publishing(devices, prepare = (_proxy) => {}) {
  const setup = await rig();
  prepare(setup.proxy);
  const publisher = setup.start(SlicePublisher);
  publisher.publish(devices);
  return { ...setup, publisher };
}

test("slices follow the devices and come back when deleted, with no write in a steady state or at a restart", async () => {
  const { publisher, proxy, nodeName, nodeUid, start } = await publishing(three);
  await reason(publisher, "AsExpected");
  const slices = await slicesOf(nodeName);
  expect(slices.map(({ spec }) => spec.devices.map(({ name }) => name))).toEqual([["a"], ["b"], ["c"]]);
  expect(slices[0].metadata.ownerReferences[0].uid).toBe(nodeUid);
  expect(slices[0].spec.pool).toEqual({ name: nodeName, generation: 1, resourceSliceCount: 3 });
  expect(slices[0].spec.devices[0]).toMatchObject({
    allowMultipleAllocations: true,
    attributes: { "dra.net/numaNode": { int: 0 } },
    capacity: { size: { value: "1Gi", requestPolicy: { default: "16Mi" } }, odd: { value: "1k" } },
  });

  publisher.publish(three.toReversed());
  publisher.stop();
  const restarted = start(SlicePublisher);
  await until(
    "its watch",
    () => proxy.requests.filter(({ path, watch }) => watch && path.endsWith("slices")).length > 1,
  );
  restarted.publish(three.toReversed());
  await reason(restarted, "AsExpected");
  expect(proxy.writes()).toHaveLength(3);

  await cluster.delete("ResourceSlice", slices[1].metadata.name);
  await sliceCount(nodeName, 3);
  restarted.publish([device("a", 512n * MIB), three[1], three[2]]);
  await until("the new size", async () => (await cluster.devices(nodeName))[0].capacity.size.value === "512Mi");
  expect(proxy.writes().map(({ method }) => method)).toEqual(["POST", "POST", "POST", "POST", "PUT"]);

  restarted.publish([]);
  await sliceCount(nodeName, 0);
  expect(proxy.writes()).toHaveLength(8);
});

test("from 1.36 a slice holds 128 devices and no policy is needed; a lost answer makes no duplicate", async () => {
  const many = Array.from({ length: 129 }, (_, n) => device(`d${n}`));
  const { publisher, proxy, nodeName } = await publishing(many, (faulty) => {
    faulty.fault = ({ path, write }) =>
      path === "/version"
        ? { rewrite: (version) => ({ ...version, minor: "36+" }) }
        : write && { loseAnswer: faulty.writes().length === 1 };
  });
  await reason(publisher, "AsExpected");
  expect((await slicesOf(nodeName)).map(({ spec }) => spec.devices.length)).toEqual([128, 1]);
  expect(proxy.writes()).toHaveLength(2);
  expect(proxy.requests.filter(({ path }) => path.includes("admission"))).toEqual([]);
});

test("below 1.36 the slices go while the policy's binding is missing", async () => {
  const { publisher, nodeName } = await publishing(three);
  await reason(publisher, "AsExpected");
  const binding = policy.find(({ kind }) => kind.endsWith("Binding"));
  // Under Helm's name, so that a later upgrade finds no other owner of its fields.
  const path = `/apis/${binding.apiVersion}/validatingadmissionpolicybindings/${binding.metadata.name}?fieldManager=helm`;
  const restore = () => cluster.request("PATCH", `${path}&force=true`, binding, "application/apply-patch+yaml");
  onTestFinished(restore);
  await cluster.delete(binding, binding.metadata.name);
  await reason(publisher, "AdmissionPolicyMissing");
  expect(await slicesOf(nodeName)).toEqual([]);
  await restore();
  await sliceCount(nodeName, 3);
});

test("a webhook's edit causes no endless writes, and a device that the server refuses holds no other back", async () => {
  const tagged = (slice) => {
    slice.spec.devices[0].attributes.added = { bool: true };
    return slice;
  };
  const { publisher, proxy, nodeName } = await publishing(three, (faulty) => {
    faulty.fault = ({ write, method }) => write && method !== "DELETE" && { rewriteBody: tagged };
  });
  await reason(publisher, "AsExpected");
  await quietFor(1500);
  expect(proxy.writes()).toHaveLength(3);

  publisher.publish([device("0-small", 1n), ...three, device("d")]);
  await reason(publisher, "ApiError");
  expect(publisher.health.message).toMatch(/422.*0-small/);
  expect(await slicesOf(nodeName)).toHaveLength(4);
});

test("a server that drops the fields only on the real write has that slice taken back", async () => {
  const exclusive = (slice) => ({ ...slice, spec: { ...slice.spec, devices: [{ name: "a" }] } });
  const { publisher, proxy, nodeName } = await publishing(three, (faulty) => {
    faulty.fault = ({ write, method }) => write && method === "POST" && { rewriteBody: exclusive };
  });
  await reason(publisher, "ConsumableCapacityDisabled");
  expect(await slicesOf(nodeName)).toEqual([]);
  expect(proxy.writes().map(({ method }) => method)).toEqual(["POST", "DELETE"]);
});

test("with the gate turned off the slices are withdrawn, none is ever made exclusive, and they return with it", async () => {
  const { publisher, proxy, nodeName } = await publishing(three);
  await reason(publisher, "AsExpected");
  onTestFinished(() => cluster.restore());
  await cluster.apiServer.restart({ featureGates: { DRAConsumableCapacity: false } });
  await reason(publisher, "ConsumableCapacityDisabled");
  expect(publisher.health.message).toContain("DRAConsumableCapacity");
  expect(await slicesOf(nodeName)).toEqual([]);
  expect(proxy.writes().filter(({ method }) => method !== "DELETE")).toHaveLength(3);

  await cluster.restore();
  await sliceCount(nodeName, 3);
  expect((await cluster.devices(nodeName)).every((each) => each.allowMultipleAllocations)).toBe(true);
});
