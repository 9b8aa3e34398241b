// Cases that are hard to stage on one node. The usual ones are in test/cluster/explain.long.test.ts.

import fc from "fast-check";
import { expect, test } from "vitest";
import { REASONS } from "../../model/reasons.ts";
import { GUARANTEE_SELECTOR } from "../../workloads/claim-template.ts";
import { diagnose } from "./diagnose.ts";
import { breachOfRule } from "./testing/rule.ts";

const DRIVER = "nodealloc.dev";
const now = Date.parse("2026-01-01T00:10:00Z");
const selecting = (name, expression) => ({ metadata: { name }, spec: { selectors: [{ cel: { expression } }] } });
const classes = [
  selecting("memory", `device.driver == "${DRIVER}" && device.attributes["${DRIVER}"].type == "memory"`),
];
const published = (name, type) => ({
  name,
  allowMultipleAllocations: true,
  attributes: { type: { string: type } },
  capacity: { size: { value: "4Gi", requestPolicy: { default: "256Mi" } } },
});
const slice = (node) => ({
  driver: DRIVER,
  nodeName: node,
  pool: { name: node },
  devices: [published("memory-0", "memory"), published("hugepages-2mi-0", "hugepages")],
});
const report = (node, free, more = {}) => ({
  node,
  status: {
    mode: "manage",
    conditions: [{ type: "Ready", status: "True" }],
    devices: [{ driver: DRIVER, pool: node, name: "memory-0", type: "memory", capacity: { size: { free } } }],
    claims: [],
    ...more,
  },
});
const agent = (node, ready = true) => ({
  namespace: "sys",
  name: `agent-${node}`,
  node,
  ready,
  state: "CrashLoopBackOff",
});
const asking = (requests) => ({ deviceClassName: "memory", ...(requests && { capacity: { requests } }) });

function pending(request, more = {}, spec = {}) {
  const conditions = [
    { type: "PodScheduled", message: "0/2 nodes are available: 2 cannot allocate all claims. preemption: no" },
  ];
  return diagnose({
    now,
    pod: { metadata: { namespace: "ns", name: "p", uid: "p" }, spec, status: { phase: "Pending", conditions } },
    claims: [
      { alias: "c", claimName: "c", object: { metadata: { name: "c" }, spec: { devices: { requests: [request] } } } },
    ],
    events: [],
    classes,
    slices: [slice("a"), slice("b")],
    reports: [report("a", "0"), report("b", "128Mi")],
    agents: [agent("a"), agent("b")],
    ...more,
  });
}

test("only a user who may read NodeAllocations is sent to the commands that need them", () => {
  const small = { exactly: asking({ size: "64Mi" }) };
  expect(pending(small).fix).toContain("nodealloc top");
  for (const slices of [undefined, [slice("a")], []]) {
    expect(pending(small, { reports: undefined, agents: undefined, slices }).fix).toMatch(/^[^`]+\.$/);
  }
});

test("a device is called full only when every device that the pod could use is", () => {
  expect(pending({ exactly: asking() })).toMatchObject({
    reason: "DeviceFull",
    summary: expect.stringContaining("memory-0 on b has 128Mi of size free where 256Mi is asked"),
  });
  const small = { exactly: asking({ size: "64Mi" }) };
  expect(pending(small).reason).toBe("Unallocatable");
  const nodes = ["a", "b"].map((name) => ({ name, labels: { name } }));
  expect(pending(small, { nodes }, { nodeSelector: { name: "a" } }).reason).toBe("DeviceFull");
  expect(pending({ exactly: asking() }, { reports: [report("a", "0")] }).reason).toBe("Unallocatable");
  expect(pending({ exactly: { ...asking(), adminAccess: true } }).reason).toBe("Unallocatable");
  expect(pending({ firstAvailable: [asking(), asking({ size: "64Mi" })] }).reason).toBe("Unallocatable");
});

test("a class whose selector we cannot follow gets the scheduler's word, not a guess", () => {
  const either = [selecting("memory", 'device.driver == "x.example.com" || device.driver == "nodealloc.dev"')];
  expect(pending({ exactly: asking() }, { classes: either }).summary).toBe(
    "Pod ns/p is pending because the scheduler says: 0/2 nodes are available: 2 cannot allocate all claims.",
  );
});

test.each([
  ["UnknownCapacity", { exactly: asking({ memory: "1Gi" }) }, {}],
  ["RequestTooLarge", { exactly: asking({ size: "1e200" }) }, {}],
  ["AgentDown", { exactly: asking() }, { slices: [], agents: [agent("a", false)] }],
  ["ObserveMode", { exactly: asking() }, { slices: [], reports: [report("a", "0", { mode: "observe" })] }],
  ["NoDevices", { exactly: asking() }, { slices: [] }],
])("a pending pod: %s", (reason, request, more) => {
  expect(pending(request, more)).toMatchObject({ reason, problem: true });
});

const guaranteeing = (node, guaranteed) => {
  const each = slice(node);
  for (const device of each.devices) device.attributes.guaranteed = { bool: guaranteed };
  return each;
};
const insisting = (size, deviceClassName = "memory") => ({
  exactly: { ...asking({ size }), deviceClassName, selectors: [{ cel: { expression: GUARANTEE_SELECTOR } }] },
});

test("a pod that insists on a guarantee is told why there is none, or that only a cap has room", () => {
  const offers = [{ name: "memory", state: "Capped", devices: ["memory-0"], message: "this node has cgroup v1" }];
  const reports = [report("a", "0"), report("b", "128Mi", { offers })];
  const ask = (size, a, b) =>
    pending(insisting(size), { reports, slices: [guaranteeing("a", a), guaranteeing("b", b)] });
  expect(ask("64Mi", false, false)).toMatchObject({
    reason: "OnlyCapped",
    fix: expect.stringMatching(/On b: this node has cgroup v1\. To accept a cap/),
  });
  expect(ask("64Mi", true, false)).toMatchObject({
    reason: "DeviceFull",
    summary: expect.stringMatching(/asks for a guarantee.*memory-0 on a has 0/),
    fix: expect.stringContaining("To accept a cap"),
  });
  expect(ask("1Gi", true, false).fix).not.toContain("accept a cap");
  expect(ask("64Mi", false, true).reason).toBe("Unallocatable");
  expect(pending(insisting("64Mi")).fix).toContain("upgrade them");
});

test("guarantees that are on different nodes are named with their nodes", () => {
  const slices = [guaranteeing("a", false), guaranteeing("b", true)];
  slices[0].devices[1].attributes.guaranteed.bool = true;
  slices[1].devices[1].attributes.guaranteed.bool = false;
  const pages = selecting(
    "pages",
    `device.driver == "${DRIVER}" && device.attributes["${DRIVER}"].type == "hugepages"`,
  );
  const requests = [
    { name: "heap", ...insisting("64Mi") },
    { name: "pages", ...insisting("64Mi", "pages") },
  ];
  const claims = [{ alias: "c", claimName: "c", object: { metadata: { name: "c" }, spec: { devices: { requests } } } }];
  expect(pending(undefined, { slices, claims, classes: [...classes, pages] })).toMatchObject({
    reason: "OnlyCapped",
    summary: expect.stringContaining("(heap on b; pages on a)"),
  });
});

function bound(status, { entry = {}, conditions = [], metadata = {}, ...more } = {}) {
  const held = {
    uid: "c",
    name: "c",
    state: "Prepared",
    pods: [{ uid: "p" }],
    devices: [{ driver: DRIVER }],
    ...entry,
  };
  const allocation = { devices: { results: [{ request: "r", driver: DRIVER, pool: "a", device: "memory-0" }] } };
  const object = {
    metadata: { namespace: "ns", name: "c", uid: "c" },
    spec: {},
    status: { allocation, reservedFor: [{ resource: "pods", uid: "p" }] },
  };
  return diagnose({
    now,
    pod: {
      metadata: { namespace: "ns", name: "p", uid: "p", ...metadata },
      spec: { nodeName: "a", containers: [] },
      status,
    },
    claims: [{ alias: "c", claimName: "c", object }],
    events: [],
    nodes: [{ name: "a", ready: true }],
    reports: [report("a", "0", { claims: [held], conditions })],
    agents: [agent("a")],
    ...more,
  });
}

const running = { phase: "Running", containerStatuses: [{ name: "main", state: { running: {} } }] };
const stalled = { exitCode: 128, reason: "StartError", message: "/proc/nodealloc-agent-did-not-apply-limits/c/r" };
const oom = { exitCode: 137, reason: "OOMKilled" };
const restarting = (terminated, reason = "CrashLoopBackOff") => ({
  phase: "Running",
  containerStatuses: [{ name: "main", state: { waiting: { reason } }, lastState: { terminated } }],
});
const enforced = { entry: { state: "Enforced" } };
const belowRequest = { events: [{ reason: "GrantBelowRequest", message: "container main requests 1Gi" }] };
const waiting = (reason, message) => ({
  phase: "Pending",
  containerStatuses: [{ state: { waiting: { reason, message } } }],
});
const sandboxed = { phase: "Pending", conditions: [{ type: "PodReadyToStartContainers", status: "True" }] };
const failed = [{ reason: "FailedPrepareDynamicResources", message: "no room" }];
const overdue = { deletionTimestamp: "2026-01-01T00:00:00Z", deletionGracePeriodSeconds: 30 };
const lapse = { problems: [{ reason: "NotPinned", message: "cpuset.mems is 0-1" }] };

test.each([
  ["Unconfirmed", running, {}],
  ["Unconfirmed", running, { reports: undefined }],
  ["NotPinned", running, { entry: lapse }],
  [
    "EnforcementOff",
    running,
    { conditions: [{ type: "EnforcementAvailable", status: "True", reason: "EnforcementOff" }] },
  ],
  [
    "NriUnavailable",
    running,
    { conditions: [{ type: "EnforcementAvailable", status: "False", reason: "NriUnavailable" }] },
  ],
  ["AgentDown", running, { entry: { state: "Enforced" }, agents: [agent("a", false)] }],
  ["Enforced", running, { entry: { state: "Enforced" }, agents: [agent("a", false), agent("a")] }],
  ["AgentDown", waiting("CreateContainerError", "CDI device injection failed"), { agents: [] }],
  ["RuntimeRefused", waiting("CreateContainerError", "unresolvable CDI devices x"), {}],
  ["NotClaims", waiting("ErrImagePull", "no image nodealloc/app"), { events: failed }],
  ["PrepareFailed", { phase: "Pending" }, { events: failed }],
  ["Starting", sandboxed, { events: failed }],
  ["NodeNotReady", running, { metadata: overdue, nodes: [{ name: "a", ready: false }] }],
  ["NotClaims", running, { metadata: { ...overdue, deletionGracePeriodSeconds: 0, finalizers: ["x"] } }],
  ["AgentDown", running, { metadata: overdue, agents: [] }],
  ["AgentStalled", restarting(stalled), enforced],
  ["AgentStalled", restarting(stalled, "RunContainerError"), enforced],
  ["AgentStalled", { phase: "Failed", initContainerStatuses: [{ state: { terminated: stalled } }] }, {}],
  ["OutOfMemory", restarting(oom), enforced],
  ["GrantBelowRequest", restarting(oom), { ...enforced, ...belowRequest }],
  ["GrantBelowRequest", running, { ...enforced, ...belowRequest }],
  ["NotClaims", restarting({ exitCode: 1 }), enforced],
  ["Finished", { phase: "Failed", message: "The node was low on memory." }, {}],
  ["KubeletSkippedClaim", waiting("CreateContainerConfigError", "unable to get claim info for claim c"), {}],
  ["NodeNotReady", running, { ...enforced, nodes: [{ name: "a", ready: false }] }],
  ["Terminating", running, { metadata: { deletionTimestamp: "2026-01-01T00:10:20Z" } }],
])("a pod on a node: %s (%#)", (reason, status, more) => {
  expect(bound(status, more).reason).toBe(reason);
});

test("the advice is the reason's remedy, and then what is known of the case", () => {
  expect(pending({ exactly: asking({ size: "5Gi" }) }).fix).toBe(
    `${REASONS.RequestTooLarge.remedy} Ask for at most 4Gi.`,
  );
  const log = "The agent's log has more: `kubectl logs -n sys agent-a`.";
  expect(bound(running, { entry: lapse }).fix).toBe(`${REASONS.NotPinned.remedy} ${log}`);
  const ofLaterAgent = { problems: [{ reason: "FromTheFuture", message: "it is new" }] };
  expect(bound(running, { entry: ofLaterAgent })).toMatchObject({ reason: "FromTheFuture", fix: log });
});

test.each([
  ["ShapedInPod", "enforces c (the agent's message)."],
  ["ShapedOnHost", "enforces c."],
])("only a caveat's message is passed on: %s", (reason, ending) => {
  const entry = { state: "Enforced", enforcement: { enforced: true, reason, message: "the agent's message" } };
  expect(bound(running, { entry }).summary).toBe(`Pod ns/p runs on a, and the kernel ${ending}`);
});

const HELD = { guaranteed: true, reason: "Guaranteed" };
const granting = (memory, more) => ({
  entry: {
    state: "Enforced",
    enforcement: { enforced: true, reason: "Enforced" },
    devices: [
      { driver: DRIVER, name: "cpu-0", consumed: { cpus: "2" }, guarantee: HELD },
      { driver: DRIVER, name: "memory-0", consumed: { size: "1Gi" }, guarantee: memory },
      { driver: DRIVER, name: "nic-a", consumed: { egress: "1M", ingress: "1M" }, guarantee: HELD },
    ],
    ...more,
  },
});

test("a running pod is told which grants are guaranteed, and why the others are capped", () => {
  const capped = { guaranteed: false, reason: "GrantAboveRequest", message: "the request is too low" };
  expect(bound(running, granting(capped))).toEqual({
    reason: "Enforced",
    problem: false,
    summary:
      "Pod ns/p runs on a, and the kernel enforces c. Its grant of cpus, egress is guaranteed. " +
      "Its grant of memory is capped: the request is too low. Its grant of ingress is capped: no node can guarantee it.",
    fix: REASONS.GrantAboveRequest.remedy,
  });
  const problems = [{ reason: "GuaranteeLost", message: "memory-0: it is lost" }];
  expect(bound(running, granting({ ...capped, lost: true }, { problems }))).toMatchObject({
    reason: "GuaranteeLost",
    problem: true,
    summary: expect.stringMatching(/runs with its memory only capped because .*memory-0: it is lost/),
  });
});

test("a claim that kubelet has no record of is put down to either of the faults that cause it", () => {
  const { summary } = bound(waiting("CreateContainerConfigError", "unable to get claim info for claim c"), {});
  expect(summary).toMatch(/135901.*force-deleted.*140212/);
});

test("whatever a pod's status, it is said to run only if it does, and else gets a cause or a plain 'not known'", () => {
  const reasons = [
    "ContainerCreating",
    "PodInitializing",
    "CrashLoopBackOff",
    "CreateContainerError",
    "New",
    undefined,
  ];
  const ended = fc.constantFrom(stalled, oom, { exitCode: 0 }, { exitCode: 1 });
  const state = fc.oneof(
    fc.constantFrom({}, { running: {} }),
    fc.record({ waiting: fc.record({ reason: fc.constantFrom(...reasons) }) }),
    fc.record({ terminated: ended }),
  );
  const statuses = fc.array(fc.record({ name: fc.constant("c"), state, lastState: state }), { maxLength: 3 });
  const phase = fc.constantFrom("Pending", "Running", "Succeeded", "Failed", "Unknown");
  const status = fc.record(
    { phase, initContainerStatuses: statuses, containerStatuses: statuses },
    { requiredKeys: [] },
  );
  const setting = fc.constantFrom(
    {},
    enforced,
    { agents: [] },
    { claims: [] },
    { reports: undefined },
    { entry: lapse },
  );
  fc.assert(
    fc.property(status, setting, (status, more) => {
      expect(breachOfRule({ status }, bound(status, more))).toBeUndefined();
    }),
    { seed: 1, numRuns: 5000 },
  );
});

test("requests whose devices with room are on different NUMA nodes get the constraint named", () => {
  const attribute = "resource.kubernetes.io/numaNode";
  const on = (name, type, numaNode) => {
    const device = published(name, type);
    return { ...device, attributes: { ...device.attributes, [attribute]: { int: numaNode } } };
  };
  const nic = selecting("nic", `device.driver == "${DRIVER}" && device.attributes["${DRIVER}"].type == "nic"`);
  const requests = ["memory", "nic"].map((name) => ({ name, exactly: { deviceClassName: name } }));
  const object = {
    metadata: { name: "c" },
    spec: { devices: { requests, constraints: [{ matchAttribute: attribute }] } },
  };
  const withNicOn = (numaNode) =>
    pending(undefined, {
      claims: [{ object }],
      classes: [...classes, nic],
      slices: [
        {
          ...slice("a"),
          devices: [on("memory-0", "memory", 0), on("memory-1", "memory", 1), on("nic-a", "nic", numaNode)],
        },
      ],
    });
  expect(withNicOn(0)).toMatchObject({
    reason: "ConstraintUnmet",
    summary: expect.stringContaining("(memory: memory-1 on a has 1; nic: nic-a on a has 0)"),
  });
  expect(withNicOn(1).reason).toBe("Unallocatable");
});

test("guarantees that lie on different nodes are named, also for a request with alternatives", () => {
  const keeping = (node, type) => ({
    ...slice(node),
    devices: slice(node).devices.map((each) => ({
      ...each,
      attributes: { ...each.attributes, guaranteed: { bool: each.attributes.type.string === type } },
    })),
  });
  const pages = selecting(
    "pages",
    `device.driver == "${DRIVER}" && device.attributes["${DRIVER}"].type == "hugepages"`,
  );
  const selectors = [{ cel: { expression: GUARANTEE_SELECTOR } }];
  const ofPages = { deviceClassName: "pages", selectors };
  for (const form of [{ exactly: ofPages }, { firstAvailable: [ofPages, ofPages] }]) {
    const requests = [
      { name: "heap", exactly: { ...asking(), selectors } },
      { name: "pool", ...form },
    ];
    const claims = [
      { alias: "c", claimName: "c", object: { metadata: { name: "c" }, spec: { devices: { requests } } } },
    ];
    const slices = [keeping("a", "memory"), keeping("b", "hugepages")];
    expect(pending(undefined, { claims, slices, classes: [...classes, pages], reports: [] })).toMatchObject({
      reason: "OnlyCapped",
      summary: expect.stringContaining("(heap on a; pool on b)"),
    });
  }
});
