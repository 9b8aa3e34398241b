import fc from "fast-check";
import { expect, test } from "vitest";
import { amountFlags } from "../resources/registry.ts";
import { editWorkload } from "./edit.ts";
import { cpus, memory, nic, node } from "./testing/nodes.ts";

function deployment(spec = {}, metadata = { labels: { app: "web" } }) {
  const template = { metadata, spec: { containers: [{ name: "main" }], ...spec } };
  return { apiVersion: "apps/v1", kind: "Deployment", metadata: { name: "web" }, spec: { template } };
}

const set = (workload, amounts, more = {}) =>
  editWorkload(workload, { amounts, ...more }, [node("n", cpus(), nic(false, 0))]);
const remove = (workload) => set(workload, {}, { remove: true }).workload;
const podOf = ({ workload }) => workload.spec.template.spec;
const devicesOf = ({ template }) => template.spec.spec.devices;

test("one aligned template, both references and the matching requests and limits", () => {
  const resources = { requests: { cpu: "100m" }, limits: { memory: "64Mi" } };
  const amounts = { cpus: "2", memory: "1Gi", hugepages: "2Mi=64Mi", egress: "100M", ingress: "200M" };
  const edit = set(deployment({ containers: [{ name: "main", resources }] }), amounts);
  const { requests, constraints } = devicesOf(edit);
  expect(
    Object.fromEntries(requests.map(({ exactly }) => [exactly.deviceClassName, exactly.capacity.requests])),
  ).toEqual({
    "cpu.nodealloc.dev": { cpus: "2" },
    "memory.nodealloc.dev": { size: "1Gi" },
    "hugepages-2mi.nodealloc.dev": { size: "64Mi" },
    "bandwidth.nodealloc.dev": { egress: "100M", ingress: "200M" },
  });
  expect(constraints).toEqual([
    { matchAttribute: "resource.kubernetes.io/numaNode", requests: requests.map(({ name }) => name) },
  ]);
  expect(podOf(edit).resourceClaims).toEqual([
    { name: "main-grant", resourceClaimTemplateName: edit.template.metadata.name },
  ]);
  expect(podOf(edit).containers[0].resources).toEqual({
    claims: [{ name: "main-grant" }],
    requests: { cpu: "2", memory: "1Gi", "hugepages-2Mi": "64Mi" },
    limits: { cpu: "2", memory: "1Gi", "hugepages-2Mi": "64Mi" },
  });
});

test("a pod gets iops once, also with hostNetwork, and its disk is aligned only on request", () => {
  const both = deployment({ containers: [{ name: "a" }, { name: "b" }], hostNetwork: true });
  const devices = (more) => devicesOf(set(both, { cpus: "1", iops: "3k" }, { containers: "*", ...more }));
  expect(devices().requests.map(({ name, exactly }) => [name, exactly.capacity.requests])).toEqual([
    ["cpu", { cpus: "1" }],
    ["disk", { iops: "3000" }],
    ["b-cpu", { cpus: "1" }],
  ]);
  expect([devices().constraints, devices({ align: true }).constraints]).toMatchObject([
    undefined,
    [{ requests: ["cpu", "disk"] }],
  ]);
});

const two = { containers: [{ name: "a" }, { name: "b" }], initContainers: [{ name: "init" }] };
const holders = (edit) => podOf(edit).containers.flatMap(({ name, resources }) => (resources ? name : []));

test("without -c, only the container that kubectl exec picks gets the amounts", () => {
  const picking = (name) => deployment(two, { annotations: { "kubectl.kubernetes.io/default-container": name } });
  const edits = [deployment(two), picking("b"), picking("gone")].map((each) => set(each, { cpus: "2" }));
  expect(edits.map(holders)).toEqual([["a"], ["b"], ["a"]]);
  expect(edits[0].warnings).toEqual([expect.stringContaining("only a gets these amounts")]);
});

test("several containers share one template, the pod gets the bandwidth once, and an init container only by name", () => {
  const edit = set(deployment(two), { memory: "64Mi", egress: "10M" }, { containers: "*" });
  expect(podOf(edit).resourceClaims).toHaveLength(1);
  expect(devicesOf(edit)).toMatchObject({
    requests: [{ name: "memory" }, { name: "nic" }, { name: "b-memory" }],
    constraints: [{ requests: ["memory", "nic"] }],
  });
  expect(podOf(edit).containers.map(({ resources }) => resources.claims)).toEqual([
    [{ name: "a-grant", request: "memory" }],
    [{ name: "a-grant", request: "b-memory" }],
  ]);
  expect([podOf(edit).initContainers, edit.warnings]).toEqual([[{ name: "init" }], []]);
  expect(podOf(set(deployment(two), { memory: "64Mi" }, { containers: "init" })).resourceClaims).toHaveLength(1);
  expect(() => set(deployment(two), { memory: "64Mi" }, { containers: "c" })).toThrow("it has a, b, init");
  const { warnings } = set(deployment(two), { memory: "64Mi", cpus: "1" }, { containers: "*" });
  expect(warnings).toEqual([expect.stringContaining("server-side apply")]);
});

test("beside a container that has only the pod's bandwidth, another names the claim once", () => {
  const first = set(deployment(two), { egress: "10M" });
  const edit = set(first.workload, { cpus: "1", memory: "64Mi" }, { containers: "b" });
  expect(podOf(edit).containers.map(({ resources }) => resources.claims)).toEqual([
    [{ name: "a-grant", request: "nic" }],
    [{ name: "a-grant" }],
  ]);
  expect(edit.warnings).toEqual([]);
});

test("a lower memory limit is named also when taking a grant away puts it back", () => {
  const small = deployment({ containers: [{ name: "main", resources: { limits: { memory: "256Mi" } } }] });
  const { workload, warnings } = set(small, { memory: "4Gi" });
  const said = ["container main could use 4Gi of memory, and will be killed above 256Mi"];
  expect(warnings).toEqual([]);
  expect(set(workload, {}, { remove: true }).warnings).toEqual(said);
  expect(set(workload, { memory: "0" }).warnings).toEqual(said);
});

test("a container keeps the names of its grants when another joins the claim", () => {
  const first = set(deployment(two), { cpus: "1" }, { containers: "b" });
  const edit = set(first.workload, { cpus: "2" }, { containers: "a" });
  expect(podOf(edit).containers[1].resources.claims).toEqual([{ name: "b-grant", request: "cpu" }]);
});

test("a workload with a template for each container, as the first release wrote it, gets one, and can be undone", () => {
  const container = (name) => ({
    name,
    resources: { claims: [{ name: `${name}-grant` }], requests: { memory: "64Mi" } },
  });
  const entry = { amounts: { memory: "64Mi" } };
  const old = deployment(
    {
      containers: ["a", "b"].map(container),
      resourceClaims: ["a", "b"].map((name) => ({
        name: `${name}-grant`,
        resourceClaimTemplateName: "web-0123456789",
      })),
    },
    { annotations: { "nodealloc.dev/set": JSON.stringify({ a: entry, b: entry }) } },
  );
  expect(podOf(set(old, { egress: "10M" })).resourceClaims).toHaveLength(1);
  expect(remove(old).spec.template).toEqual({ spec: { containers: two.containers } });
});

test("resources that someone has changed stay when another amount is set, and the misfit is named", () => {
  const first = set(deployment(), { memory: "256Mi" });
  const raised = { requests: { memory: "1Gi" }, limits: { memory: "1Gi" } };
  Object.assign(podOf(first).containers[0].resources, raised);
  const edit = set(first.workload, { egress: "10M" });
  expect(podOf(edit).containers[0].resources).toMatchObject(raised);
  expect(edit.warnings).toEqual([
    "container main has requests.memory of 1Gi, but its grant is 256Mi; --memory sets both",
  ]);
  expect(set(edit.workload, { memory: "1Gi" }).warnings).toEqual([]);
  expect(set(edit.workload, { memory: "512Mi" }).warnings).toEqual([expect.stringContaining("killed above 512Mi")]);
});

test("huge pages alone are repeated beside a CPU request of 0, which goes when it is not needed", () => {
  const both = set(deployment(), { hugepages: "2Mi=64Mi", memory: "64Mi" });
  const alone = set(both.workload, { memory: "0" });
  expect(podOf(alone).containers[0].resources).toEqual({
    claims: [{ name: "main-grant" }],
    requests: { cpu: "0", "hugepages-2Mi": "64Mi" },
    limits: { "hugepages-2Mi": "64Mi" },
  });
  expect(set(alone.workload, { memory: "64Mi" }).workload).toEqual(both.workload);
  expect(remove(alone.workload)).toEqual(deployment());
});

test("an amount that a node would round is rounded up with its request, also one that was set earlier", () => {
  const nodes = [node("plain", cpus(1), memory(true)), node("smt", cpus(2), memory(true))];
  const blind = editWorkload(deployment(two), { amounts: { cpus: "1" }, containers: "*" });
  expect(blind.warnings).toEqual(Array(2).fill(expect.stringContaining("for such nodes give --cpus 2")));
  const edit = editWorkload(blind.workload, { amounts: { memory: "1G" }, containers: "a" }, nodes);
  expect(podOf(edit).containers.map(({ resources }) => resources.requests)).toEqual([
    { cpu: "2", memory: "954Mi" },
    { cpu: "2" },
  ]);
  expect(devicesOf(edit).requests.map(({ exactly }) => exactly.capacity.requests)).toEqual([
    { cpus: "2" },
    { size: "954Mi" },
    { cpus: "2" },
  ]);
  expect(edit.notes.join("\n")).toMatch(/^--memory 1G is rounded up to 954Mi.*\n.*a claims and requests 2\n.*b claims/);
  expect(remove(edit.workload)).toEqual(deployment(two));
});

test("a later change keeps the guarantees, also where the cluster cannot be seen, and so does an override", () => {
  const nodes = [node("n", cpus(), memory(true))];
  const selecting = (edit) => devicesOf(edit).requests.flatMap(({ name, exactly }) => (exactly.selectors ? name : []));
  const first = editWorkload(deployment(), { amounts: { memory: "1Gi" } }, nodes);
  const local = editWorkload(first.workload, { amounts: { memory: "2Gi", cpus: "2" } });
  expect([selecting(first), selecting(local)]).toEqual([["memory"], ["memory"]]);
  expect(local.unguaranteed).toMatchObject([{ amount: "cpus", why: "unseen" }]);
  const capped = editWorkload(local.workload, { amounts: {}, guaranteed: false }, nodes);
  const later = editWorkload(capped.workload, { amounts: { cpus: "4" } }, nodes);
  expect([selecting(later), later.unguaranteed]).toEqual([[], []]);
});

test("a workload with the label is refused, but what was set on it can be removed", () => {
  const labelled = set(deployment(), { memory: "64Mi" }).workload;
  labelled.spec.template.metadata.labels["nodealloc.dev/guarantee"] = "true";
  expect(() => set(labelled, { egress: "1M" })).toThrow("would get two");
  expect(remove(labelled).spec.template.spec.resourceClaims).toBeUndefined();
});

test("an amount that is not named stays, and 0 takes one away", () => {
  const both = set(set(deployment(), { memory: "64Mi" }).workload, { egress: "10M" });
  expect(both.workload).toEqual(set(deployment(), { memory: "64Mi", egress: "10M" }).workload);
  expect(set(both.workload, { memory: "0" }).workload).toEqual(set(deployment(), { egress: "10M" }).workload);
});

test("the CNI plugin's annotations become a claim, and come back with --remove", () => {
  const annotations = { "kubernetes.io/egress-bandwidth": "10M", "kubernetes.io/ingress-bandwidth": "1G" };
  const workload = deployment({}, { annotations });
  const edit = set(workload, {}, { fromAnnotations: true });
  expect(devicesOf(edit).requests[0].exactly.capacity.requests).toEqual({ egress: "10M", ingress: "1G" });
  expect(Object.keys(edit.workload.spec.template.metadata.annotations)).toEqual(["nodealloc.dev/set"]);
  expect(set(edit.workload, {}, { fromAnnotations: true })).toMatchObject({ changed: false, warnings: [] });
  expect(remove(edit.workload)).toEqual(workload);
  expect(set(workload, { egress: "20M" }).warnings).toEqual([expect.stringContaining("limits it too")]);
});

test("--remove leaves a request that someone has changed since, and never puts one above its limit", () => {
  const edit = set(deployment(), { memory: "64Mi" });
  podOf(edit).containers[0].resources.requests.memory = "32Mi";
  expect(remove(edit.workload).spec.template.spec).toEqual({
    containers: [{ name: "main", resources: { requests: { memory: "32Mi" } } }],
  });
  const lowered = set(deployment({ containers: [{ name: "main", resources: { requests: { memory: "2Gi" } } }] }), {
    memory: "1Gi",
  });
  podOf(lowered).containers[0].resources.limits.memory = "1500Mi";
  expect(remove(lowered.workload).spec.template.spec.containers[0].resources).toEqual({
    requests: { memory: "1Gi" },
    limits: { memory: "1500Mi" },
  });
});

test("bandwidth is refused for a pod on the host's network", () => {
  expect(() => set(deployment({ hostNetwork: true }), { egress: "10M" })).toThrow("uses hostNetwork");
});

test("after any commands, the last one again changes nothing, and --remove gives the original back", () => {
  const maybe = (members) => fc.record(members, { requiredKeys: [], noNullPrototype: true });
  const amounts = maybe({
    cpus: fc.constantFrom("0", "1", "2"),
    memory: fc.constantFrom("0", "64Mi", "1Gi"),
    hugepages: fc.constantFrom("0", "2Mi=64Mi", "1Gi=1Gi"),
    egress: fc.constantFrom("0", "10M"),
    iops: fc.constantFrom("0", "500"),
  });
  const commands = fc.array(fc.tuple(amounts, fc.constantFrom(undefined, "*", "a", "b")), {
    minLength: 1,
    maxLength: 5,
  });
  const own = { claims: [{ name: "gpu" }], requests: { memory: "64Mi" }, limits: { cpu: 1, memory: "2Gi" } };
  const original = deployment({
    containers: [{ name: "a", resources: own }, { name: "b" }],
    resourceClaims: [{ name: "gpu", resourceClaimName: "gpu" }],
  });
  const property = fc.property(commands, (steps) => {
    let workload = original;
    for (const [asked, containers] of steps) {
      workload = set(workload, asked, { containers }).workload;
      expect(set(workload, asked, { containers }).changed).toBe(false);
      expect(workload.spec.template.spec.resourceClaims.length).toBeLessThanOrEqual(2);
    }
    expect(remove(workload)).toEqual(original);
  });
  fc.assert(property, { seed: 1, numRuns: 500 });
});

test.each([
  ["memory", "512m", "did you mean 512Mi?"],
  ["memory", "512", "did you mean 512Mi?"],
  ["memory", "8", "did you mean 8Gi?"],
  ["memory", "0.5", "did you mean 0.5Gi?"],
  ["memory", "0", /least grant of 16Mi$/],
  ["memory", "2GB", "did you mean 2Gi"],
  ["egress", "100MB", "800M"],
  ["ingress", "100m", "100M"],
  ["cpus", "1500m", "did you mean 2?"],
  ["hugepages", "3Mi", "did you mean 4Mi?"],
  ["hugepages", "32", "did you mean 64Mi?"],
])("--%s %s suggests what was meant", (name, text, suggestion) => {
  const flag = amountFlags().find((each) => each.name === name);
  expect(() => flag.parse(text)).toThrow(suggestion);
});
