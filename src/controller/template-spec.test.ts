import { expect, test } from "vitest";
import { GUARANTEE_SELECTOR } from "../workloads/claim-template.ts";
import { cpus, memory, nic, node } from "../workloads/testing/nodes.ts";
import { amountsInName, TEMPLATE_PREFIX } from "./template-name.ts";
import { isSameSpec, kindsOfNode, LEFT_OUT, templateSpec } from "./template-spec.ts";

const specOf = (words, ...nodes) => templateSpec(TEMPLATE_PREFIX + words, nodes);
const selectorsOf = ({ spec }) =>
  Object.fromEntries(
    spec.devices.requests.map(({ name, exactly }) => [
      name,
      (exactly.selectors ?? []).map(({ cel }) => cel.expression),
    ]),
  );

test("a name gives each container's amounts, and the requests that the policy refers to", () => {
  const words =
    "cpus-2-memory-1024mi-hugepages-2mi-64mi-hugepages-1gi-2048mi-egress-200m-ingress-64000-iops-3000.memory-16mi";
  expect(amountsInName(TEMPLATE_PREFIX + words).map(({ request, text }) => `${request} ${text}`)).toEqual([
    "cpu 2",
    "memory 1Gi",
    "hugepages-2mi 2Mi=64Mi",
    "hugepages-1gi 1Gi=2Gi",
    "nic 200M",
    "nic 64k",
    "disk 3000",
    "memory-2 16Mi",
  ]);
});

test.each(["", "memory", "memory-64mi.", "memory-64mi-x", "widgets-100", "cpus-0", "memory-1ki", "cpus-1-2-3"])(
  "the name %j is refused",
  (words) => {
    expect(() => amountsInName(TEMPLATE_PREFIX + words)).toThrow(expect.objectContaining({ code: "invalid" }));
  },
);

test("all containers share one NUMA node, with the NIC if it has one", () => {
  const aligned = (device) =>
    specOf("cpus-1-egress-1g.memory-64mi", node("a", cpus(), memory(true), device)).spec.devices.constraints;
  expect(aligned(nic(true, 0))).toMatchObject([{ requests: ["cpu", "nic", "memory-2"] }]);
  expect(aligned(nic(true))).toMatchObject([{ requests: ["cpu", "memory-2"] }]);
});

test("where only some NICs have a NUMA node, a pod takes an aligned one or one that has none", () => {
  const fleet = [node("metal", memory(true), nic(true, 0)), node("cloud", memory(true), nic(true))];
  const { requests, constraints } = specOf("memory-64mi-egress-1g", ...fleet).spec.devices;
  expect(constraints).toMatchObject([{ requests: ["memory", "nic/aligned"] }]);
  expect(requests[1].firstAvailable.map(({ name, selectors }) => [name, selectors.at(-1).cel.expression])).toEqual([
    ["aligned", GUARANTEE_SELECTOR],
    ["no-numa-node", '!has(device.attributes["resource.kubernetes.io"].numaNode)'],
  ]);
  expect(specOf("egress-1g", ...fleet).spec.devices).toEqual({
    requests: [expect.objectContaining({ exactly: expect.anything() })],
  });
});

test("a guarantee is selected where some node can keep it", () => {
  const [capped, modern] = [node("capped", memory(false)), node("modern", memory(true))];
  expect(selectorsOf(specOf("memory-64mi", capped, modern))).toEqual({ memory: [GUARANTEE_SELECTOR] });
  expect(selectorsOf(specOf("memory-64mi", capped))).toEqual({ memory: [] });
});

test("an odd number of CPUs goes to a node that does not round it, and is otherwise left out", () => {
  const [paired, single] = [node("paired", cpus(2), memory(true)), node("single", cpus(1), memory(false))];
  expect(selectorsOf(specOf("cpus-3-memory-64mi", paired, single))).toEqual({
    cpu: [GUARANTEE_SELECTOR, '3 % device.attributes["nodealloc.dev"].threadsPerCore == 0'],
    memory: [],
  });
  expect(selectorsOf(specOf("cpus-4", paired, single))).toEqual({ cpu: [GUARANTEE_SELECTOR] });
  const without = specOf("cpus-3-memory-64mi", paired);
  expect(selectorsOf(without)).toEqual({ memory: [GUARANTEE_SELECTOR] });
  expect(without.metadata.annotations[LEFT_OUT]).toContain("Set resources.requests.cpu to 4.");
});

test("what no node offers is left out if kubelet gives it anyway, and a rate is waited for", () => {
  const spec = specOf("cpus-2-memory-64mi-egress-1g", node("a", memory(true)));
  expect(Object.keys(selectorsOf(spec))).toEqual(["memory", "nic"]);
  expect(spec.metadata.annotations[LEFT_OUT]).toMatch(/lacks cpu: 2, because no node offers cpu.nodealloc.dev/);
});

test("nodes that are alike count once, and one that is partly published does not count", () => {
  const slice = (name, resourceSliceCount, device) => ({
    pool: { name, generation: 1, resourceSliceCount },
    devices: [device],
  });
  const slices = [slice("a", 1, cpus()), slice("b", 1, cpus()), slice("c", 2, memory(true))];
  expect(kindsOfNode(slices).map(({ devices }) => devices)).toEqual([[cpus()]]);
  expect(kindsOfNode([...slices, slice("c", 2, cpus())])).toHaveLength(2);
});

test("a stored template may differ from ours by the server's defaults and spelling, and by nothing else", () => {
  const wanted = specOf("egress-1g", node("a", nic(false)));
  const stored = (exactly = {}, devices = {}, metadata = { creationTimestamp: null }) => {
    const own = { deviceClassName: "bandwidth.nodealloc.dev", capacity: { requests: { egress: "1e9" } } };
    const requests = [{ name: "nic", exactly: { ...own, allocationMode: "ExactCount", count: 1, ...exactly } }];
    return { metadata, spec: { devices: { requests, ...devices } } };
  };
  expect(isSameSpec(stored(), wanted)).toBe(true);
  for (const other of [
    stored({ adminAccess: true }),
    stored({ count: 2 }),
    stored({ capacity: { requests: { egress: "2G" } } }),
    stored({}, { config: [{ opaque: { driver: "nodealloc.dev", parameters: { requests: "x" } } }] }),
    stored({}, { config: [{ opaque: { driver: "nodealloc.dev", parameters: { requests: { a: null } } } }] }),
    stored({}, {}, { labels: { team: "other" } }),
    stored({}, {}, { annotations: { requests: "text" } }),
  ]) {
    expect(isSameSpec(other, wanted), JSON.stringify(other)).toBe(false);
  }
});
