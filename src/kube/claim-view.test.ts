import { expect, test } from "vitest";
import { toClaimView } from "./views.ts";

const metadata = { namespace: "ns", name: "c", uid: "u1" };
const spec = {
  devices: {
    requests: [
      { name: "mem", exactly: { deviceClassName: "memory.nodealloc.dev" } },
      { name: "net", firstAvailable: [{ name: "fast", deviceClassName: "bandwidth.nodealloc.dev" }] },
      { name: "gpu", exactly: { deviceClassName: "gpu.example.com" } },
    ],
  },
};
const ours = { driver: "nodealloc.dev", pool: "n" };
const results = [
  { ...ours, request: "mem", device: "memory-0", shareID: "s1", consumedCapacity: { size: "1Gi" } },
  { ...ours, request: "net/fast", device: "nic-a", adminAccess: true },
  { driver: "gpu.example.com", pool: "n", request: "gpu", device: "gpu-0" },
];
const config = (source, requests, parameters, driver = "nodealloc.dev") => ({
  source,
  requests,
  opaque: { driver, parameters },
});

test("results get their class, amounts and the parameters that apply to them", () => {
  const configs = [
    config("FromClass", undefined, "all"),
    config("FromClaim", ["net"], "parent"),
    config("FromClaim", ["net/fast"], "sub"),
    config("FromClaim", ["net/slow"], "unchosen"),
    config("FromClaim", [], "foreign", "gpu.example.com"),
  ];
  const view = toClaimView({ metadata, spec, status: { allocation: { devices: { results, config: configs } } } });
  const [mem, net, gpu] = view.allocation;
  expect(mem).toEqual({
    ...ours,
    request: "mem",
    className: "memory.nodealloc.dev",
    device: "memory-0",
    shareId: "s1",
    adminAccess: false,
    consumed: { size: 2n ** 30n },
    parameters: [{ source: "class", value: "all" }],
  });
  expect(net).toMatchObject({
    request: "net",
    subrequest: "fast",
    className: "bandwidth.nodealloc.dev",
    adminAccess: true,
  });
  expect(net.parameters.map(({ value }) => value)).toEqual(["all", "parent", "sub"]);
  expect(gpu.parameters).toEqual([]);
  expect(gpu.consumed).toBeUndefined();
});

test("only a controlling pod is an owner, and only pods are listed as consumers", () => {
  const owned = (owner) =>
    toClaimView({ metadata: { ...metadata, ownerReferences: [{ apiVersion: "v1", uid: "p", ...owner }] }, spec });
  expect(owned({ kind: "Pod", controller: true }).ownerPodUid).toBe("p");
  expect(owned({ kind: "Pod" }).ownerPodUid).toBeUndefined();
  expect(owned({ kind: "Pod", controller: true, apiVersion: "example.com/v1" }).ownerPodUid).toBeUndefined();

  const reservedFor = [
    { resource: "pods", name: "a", uid: "1" },
    { apiGroup: "scheduling.k8s.io", resource: "podgroups", name: "g", uid: "2" },
  ];
  const view = toClaimView({ metadata, spec, status: { reservedFor } });
  expect(view).toMatchObject({ reservedFor: [{ name: "a", uid: "1" }], reservedForGroup: true });
  expect(view.allocation).toBeUndefined();
});

test("parameters nested as deeply as their size limit allows are frozen", () => {
  const deep = JSON.parse(`${"[".repeat(5000)}${"]".repeat(5000)}`);
  const devices = { results, config: [config("FromClaim", [], { deep })] };
  const view = toClaimView({ metadata, spec, status: { allocation: { devices } } });
  expect(Object.isFrozen(view.allocation[0].parameters[0].value.deep[0][0])).toBe(true);
});
