// What a kubectl user reaches for, with the real kubectl in front of the plugin.
import { describe, expect, test } from "vitest";
import { apiServer } from "./kubectl/mocks.ts";
import { finish, kubeconfig, plugin } from "./kubectl/programs.ts";

const DRIVER = "nodealloc.dev";
const meta = (name, labels) => ({ name, namespace: "shop", uid: `${name}-uid`, labels });
const running = { phase: "Running", containerStatuses: [{ state: { running: {} } }] };
const holder = (name, app, nodeName, status = running) => ({
  metadata: meta(name, { app }),
  spec: { nodeName, resourceClaims: [{ name: "c", resourceClaimName: app }] },
  status,
});
const PODS = [
  holder("web-1", "web", "a"),
  holder("web-2", "web", "b"),
  holder("db", "db", "a", { phase: "Pending" }),
  holder("lost", "absent", undefined, { phase: "Pending" }),
];
const device = (pool) => ({ driver: DRIVER, pool, name: "memory-0" });
const consumedCapacity = { size: "1Gi" };
const conditions = ["Enforced", "Guaranteed"].map((type) => ({ type, status: "True", reason: type, message: "" }));
const guarantee = { guaranteed: true, reason: "Guaranteed" };
const claim = (name) => ({
  metadata: meta(name),
  spec: {},
  status: {
    allocation: {
      devices: { results: [{ driver: DRIVER, pool: "a", device: "memory-0", request: "r", consumedCapacity }] },
    },
    devices: [{ driver: DRIVER, pool: "a", device: "memory-0", conditions }],
    reservedFor: PODS.map(({ metadata }) => metadata).filter(({ labels }) => labels.app === name),
  },
});
const size = { total: "9Gi", allocatable: "8Gi", allocated: "2Gi", free: "6Gi" };
const report = (node) => ({
  metadata: { ...meta(node), ownerReferences: [{ kind: "Node", uid: `${node}-uid` }] },
  status: {
    mode: "manage",
    offers: [],
    conditions: [{ type: "Ready", status: "True" }],
    devices: [{ ...device(node), state: "PartlyAllocated", claims: 1, numaNode: 0, capacity: { size } }],
    claims: PODS.filter(({ spec }) => spec.nodeName === node).map(({ metadata, status }) => ({
      ...meta(metadata.labels.app),
      state: status === running ? "Enforced" : "Prepared",
      pods: [metadata],
      devices: [{ ...device(node), consumed: consumedCapacity, guarantee }],
      ...(status === running && { enforcement: { enforced: true, reason: "Enforced", message: "read back" } }),
    })),
  },
});
const agent = (nodeName) => ({
  metadata: meta(`agent-${nodeName}`),
  spec: { nodeName, containers: [{ args: ["--usage-listen=:9478"] }] },
  status: { ...running, conditions: [{ type: "Ready", status: "True" }] },
});
const samples = [
  { claimUid: "web-uid", podUid: "web-1-uid", at: 0, figures: {} },
  ...[1, 2].map((size) => ({ podUid: `web-${size}-uid`, at: 0, figures: { memory_used_bytes: size * 2 ** 20 } })),
  { device: "memory-0", at: 0, figures: { size: 4.5 * 2 ** 30 } },
];

/** Selects by `metadata.name`, and by one label. */
function cluster(extra = {}) {
  const collections = {
    pods: PODS,
    resourceclaims: ["web", "db"].map(claim),
    nodeallocations: ["a", "b"].map(report),
    nodes: ["a", "b"].map((name) => ({
      metadata: meta(name, { pool: name }),
      status: { conditions: [{ type: "Ready", status: "True" }] },
    })),
    namespaces: [{ metadata: meta("shop") }],
    deployments: [{ metadata: meta("web"), spec: { selector: { matchLabels: { app: "web" } } } }],
    ...extra,
  };
  const more = ({ pathname, searchParams }) => {
    if (pathname.endsWith("/proxy/usage")) return { samples };
    const [, resource, name] =
      /^\/(?:api|apis\/[^/]+)\/v1\w*\/(?:namespaces\/shop\/)?(\w+)(?:\/([^/]+))?$/.exec(pathname) ?? [];
    const all = collections[resource] ?? [];
    if (typeof all === "number") return all;
    if (!resource) return undefined;
    if (name) return all.find(({ metadata }) => metadata.name === name) ?? 404;
    const [label, value] = searchParams.get("labelSelector")?.split("=") ?? [];
    const [, only] = searchParams.get("fieldSelector")?.split("metadata.name=") ?? [];
    if (resource === "pods" && label === "app.kubernetes.io/name")
      return { metadata: {}, items: ["a", "b"].map(agent) };
    const isChosen = ({ metadata }) => metadata.name === (only ?? metadata.name) && metadata.labels?.[label] === value;
    return { metadata: {}, items: all.filter(isChosen) };
  };
  return apiServer("mock", { more }).then((port) => ({
    files: { ".kube/config": kubeconfig("c", `https://127.0.0.1:${port}`, { context: { namespace: "shop" } }) },
  }));
}

const shop = await cluster();

describe.concurrent("kubectl nodealloc", () => {
  test.for([
    ["top -o wide -l pool=b", 0, /^NODE .* FREE +BUSY +POOL +NUMA +TOTAL\nb .* 6Gi +50% +b +0 +9Gi\n$/],
    ["top", 0, /memory-0 +size \(capped\)/],
    ["claims", 0, /^NAME .* GRANT .*\n(web .* Enforced .* guaranteed +-\n|db .* Prepared .*\) +- +-\n){3}$/],
    ["usage web-1", 0, /^POD .* GRANT.*\nweb-1 .* guaranteed/],
    ["top -o name", 0, /^nodeallocation.nodealloc.dev\/a\nnodeallocation.nodealloc.dev\/b\n$/],
    ["top --by-namespace -o=name", 0, /^namespace\/shop\n$/],
    ["claims -owide -l app=web", 0, /^NAME .* UID +MESSAGE\n(web .* web-uid +read back\n){2}$/],
    ["claims -o name -l app=web", 0, /^resourceclaim.resource.k8s.io\/web\n$/],
    ["usage web-1 -o wide", 0, /^POD .* MEMORY .* EGRESS .*\nweb-1 .*\n$/],
    ["usage deploy/web -o name", 0, /^pod\/web-1\npod\/web-2\n$/],
    ["usage --all-pods --sort-by=Memory -l app=web", 0, /^POD +NODE +MEMORY\nweb-2 +b +2Mi\nweb-1 +a +1Mi\n$/],
    ["usage --sort-by=.metadata.name", 2, /Expected one of cpu, cpu-wait, memory/],
    ["usage --window=100ms", 2, /from 1s to 10m/],
    ["usage typo", 1, /no pod typo in namespace shop/],
    ["usage web-1 -l app=web", 2, /a name cannot be given with -l/],
    ["why web-1", 0, /the kernel enforces web/],
    ["why -l app=web", 0, /web-1 runs.*\nLikewise: web-2/],
    ["why lost", 3, /claim absent does not exist/],
    ["why db", 4, /is starting/],
    ["why -l app=none", 4, /No pod/],
    ["why", 2, /name a pod/],
  ])("%s exits with %i", async ([line, status, output]) => {
    const { code, stdout, stderr } = await plugin(line.split(" "), shop);
    expect(stdout + stderr).toMatch(output);
    expect(code).toBe(status);
  });

  test.for([
    ["u", ["usage", ":4"]],
    ["claims --sta", ["--state", ":4"]],
    ["top -o=w", ["wide", ":4"]],
    ["top --context ", ["c", ":4"]],
    ["top -n ", ["shop", ":4"]],
    ["top --no-headers ", ["a", "b", ":4"]],
    ["why -nshop web", ["web-1", "web-2", ":4"]],
    ["set d", ["deployment/", "daemonset/", ":6"]],
    ["set --cpus 1 deploy/", ["deploy/web", ":4"]],
    ["set -f ", [":0"]],
    ["why --context typo ", [":4"]],
  ])("completes %j", async ([line, words]) => {
    const { stdout } = await finish(["kubectl", "__completeNoDesc", "nodealloc", ...line.split(" ")], shop);
    expect(stdout.trim().split("\n")).toEqual(words);
  });
});

const lease = (renewTime) => [{ metadata: meta("cluster-autoscaler"), spec: { renewTime } }];
const autoscalers = [
  ["holds its Lease", await cluster({ leases: lease(new Date(Date.now() + 3_600_000)) }), "warn"],
  ["shows only its status", await cluster({ configmaps: [{ metadata: meta("cluster-autoscaler-status") }] }), "warn"],
  ["has left an old Lease", await cluster({ leases: lease("2020-01-01T00:00:00Z") }), "pass"],
  ["cannot be looked for", await cluster({ leases: 403 }), "skip"],
];

test.concurrent.for(autoscalers)("doctor, where the Cluster Autoscaler %s", async ([, setting, status]) => {
  const { checks } = JSON.parse((await plugin(["doctor", "-o", "json"], setting)).stdout);
  expect(checks.filter(({ check }) => check === "autoscaler")).toMatchObject([{ status }]);
});
