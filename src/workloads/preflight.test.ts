// Clusters of several nodes, which the test cluster cannot be. test/cluster/set.test.ts has the real API server.
import { expect, test } from "vitest";
import { ApiError } from "../kube/api-error.ts";
import { ClusterReader } from "./cluster-reader.ts";
import { editWorkload } from "./edit.ts";
import { Preflight } from "./preflight.ts";

const HOST = "kubernetes.io/hostname";
const labels = { app: "db" };
const on = (...values) => ({ nodeSelectorTerms: [{ matchExpressions: [{ key: HOST, operator: "In", values }] }] });
const device = (type, numa, capacity) => ({
  name: `${type}-${numa}`,
  attributes: { type: { string: type }, "resource.kubernetes.io/numaNode": { int: numa } },
  capacity,
});
const memory = (numa, value) => device("memory", numa, { size: { value } });
const SMALL = [memory(0, "1Gi")];
const LARGE = [memory(0, "4Gi")];

function workload(kind, podSpec = {}, spec = {}, name = "db") {
  const template = { metadata: { labels }, spec: { containers: [{ name: "main" }], ...podSpec } };
  return {
    kind,
    metadata: { name, namespace: "shop", uid: name },
    spec: { selector: { matchLabels: labels }, template, ...spec },
  };
}

/** A workload with a running pod on each of these nodes. */
function running(kind, nodes, podSpec = {}, spec = {}, name = "db") {
  const object = workload(kind, podSpec, { replicas: nodes.length, ...spec }, name);
  const pods = nodes.map((nodeName, at) => ({
    metadata: {
      name: `${name}-${at}`,
      uid: `${name}-${at}`,
      labels: { ...labels, "pod-template-hash": "1" },
      ownerReferences: [{ name: `${name}-1`, uid: name }],
    },
    spec: { ...object.spec.template.spec, nodeName },
    status: { phase: "Running", conditions: [{ type: "Ready", status: "True" }] },
  }));
  return { object, pods };
}

/** Everything that it says of each workload, as one text. `nodes` has each node's devices. */
async function check(nodes, workloads, options = {}) {
  const { amounts = { memory: "2Gi" }, remove, guaranteed, usage, taints = {}, forbidden = /^$/, ...more } = options;
  const pods = [...workloads.flatMap((each) => each.pods ?? []), ...(more.pods ?? [])];
  const lists = {
    nodes: Object.keys(nodes).map((name) => ({
      metadata: { name, labels: { [HOST]: name } },
      spec: taints[name],
      status: { allocatable: { cpu: "4", memory: "8Gi", pods: "110" } },
    })),
    resourceslices: Object.entries(nodes).map(([name, devices]) => ({
      spec: { pool: { name, generation: 1 }, devices },
    })),
    deviceclasses: ["memory", "cpu"].map((name) => ({ metadata: { name: `${name}.nodealloc.dev` } })),
    ...more,
    pods,
  };
  const allow = (path) => {
    if (forbidden.test(path))
      throw new ApiError(path, 403, { message: 'x is forbidden: User "u" cannot list resource "x"' });
  };
  const client = {
    async list(path, query, pick = (each) => each) {
      allow(path);
      if (path.includes("metrics.k8s.io") && usage === null) throw new ApiError(path, 404, {});
      if (path.includes("metrics.k8s.io"))
        return usage ?? pods.map(({ metadata }) => ({ metadata, containers: [{ name: "main" }] }));
      const [, node] = /nodeName=(\w+)/.exec(query.fieldSelector ?? "") ?? [];
      return (lists[path.split("/").at(-1)] ?? []).filter(({ spec }) => !node || spec.nodeName === node).map(pick);
    },
    find: async (path) =>
      allow(path) ?? {
        spec: path.includes("volumeclaims") ? { volumeName: "local" } : { nodeAffinity: { required: on("a") } },
      },
    post: async (path, object) => allow(path) ?? object,
  };
  const reader = new ClusterReader(client);
  const preflight = new Preflight(reader);
  const lines = [];
  for (const { object } of workloads) {
    const { obstacles, warnings } = await preflight.check(
      editWorkload(object, { amounts, remove, guaranteed }, await reader.nodes(true)),
    );
    lines.push(...obstacles.map((each) => `${object.metadata.name} refused: ${each}`), ...warnings);
  }
  return [...lines, ...[...reader.unchecked.keys()].map((right) => `may not ${right}`)].join("\n");
}

const volumes = [{ name: "data", persistentVolumeClaim: { claimName: "data-db-0" } }];
const tolerations = [{ key: "pool", operator: "Exists" }];
const tainted = { taints: { b: { taints: [{ key: "pool", value: "x", effect: "NoSchedule" }] } } };
const tooSmall = /refused: the new pod would not run.*nearest, a, gives a claim at most 1Gi of size/;

test.each([
  ["nothing", {}, {}, /^$/],
  ["a nodeSelector", { nodeSelector: { [HOST]: "a" } }, {}, tooSmall],
  [
    "node affinity",
    { affinity: { nodeAffinity: { requiredDuringSchedulingIgnoredDuringExecution: on("a") } } },
    {},
    tooSmall,
  ],
  ["a taint", {}, tainted, tooSmall],
  ["only a taint that it tolerates", { tolerations }, tainted, /^$/],
  ["a cordon", {}, { taints: { b: { unschedulable: true } } }, tooSmall],
  ["a local volume", { volumes }, {}, tooSmall],
  [
    "a rule that is not evaluated",
    { topologySpreadConstraints: [{ whenUnsatisfiable: "DoNotSchedule" }] },
    {},
    /^db refused: its pods may have to move to b.*topology spread/,
  ],
  ["a volume that the user may not read", { volumes }, { forbidden: /persistentvolumes/ }, tooSmall],
])("a pod that %s keeps from the only node with room", async (_, podSpec, more, said) => {
  expect(await check({ a: SMALL, b: LARGE }, [running("StatefulSet", ["a"], podSpec)], more)).toMatch(said);
});

test("every replica must fit, also under anti-affinity, and a DaemonSet on each of its nodes", async () => {
  const term = { topologyKey: HOST, labelSelector: { matchLabels: labels } };
  const apart = { affinity: { podAntiAffinity: { requiredDuringSchedulingIgnoredDuringExecution: [term] } } };
  const nodes = { a: LARGE, b: [] };
  expect(await check(nodes, [running("StatefulSet", ["a", "b"])])).toBe("");
  expect(await check(nodes, [running("StatefulSet", ["a", "b", "b"])])).toContain("only 2 of 3 new pods would run");
  expect(await check(nodes, [running("StatefulSet", ["b", "a"], apart)])).toContain("b, has no device of memory");
  expect(await check(nodes, [running("DaemonSet", ["a", "b"])])).toContain("b, has no device of memory");
});

test("what other pods request and other claims hold is not free", async () => {
  const resources = { requests: { memory: "7Gi" } };
  const pods = [{ metadata: { uid: "other" }, spec: { nodeName: "a", containers: [{ name: "main", resources }] } }];
  const results = [{ driver: "nodealloc.dev", pool: "a", device: "memory-0", consumedCapacity: { size: "3Gi" } }];
  const resourceclaims = [{ metadata: { name: "other" }, spec: {}, status: { allocation: { devices: { results } } } }];
  expect(await check({ a: LARGE }, [running("StatefulSet", ["a"])], { pods, resourceclaims })).toMatch(
    /1Gi of size free on memory-0 where 2Gi is asked; has 1Gi of allocatable memory left/,
  );
  const idle = [{ object: workload("Deployment") }];
  expect(await check({ a: LARGE }, idle, { resourceclaims })).toMatch(/^a pod made now would have to wait/);
});

test("the workloads of one command must fit together", async () => {
  const three = ["one", "two", "three"].map((name) => running("StatefulSet", ["a"], {}, {}, name));
  expect(await check({ a: LARGE }, three)).toMatch(/^three refused: [^\n]*$/);
});

test("aligned grants need one NUMA node with room for all", async () => {
  const cpus = (numa) =>
    device("cpu", numa, { cpus: { value: "2", requestPolicy: { validRange: { min: "2", step: "2" } } } });
  const ask = (devices) =>
    check({ a: devices }, [running("StatefulSet", ["a"])], { amounts: { cpus: "1", memory: "2Gi" } });
  expect(await ask([cpus(0), memory(0, "1Gi"), memory(1, "4Gi")])).toContain(
    "no one NUMA node with room for cpu and memory",
  );
  expect(await ask([cpus(0), cpus(1), memory(0, "1Gi"), memory(1, "4Gi")])).toBe("");
});

const keeping = (each) => ({ ...each, attributes: { ...each.attributes, guaranteed: { bool: true } } });

test("when the nodes that guarantee are full, it names the full one and the way to a cap", async () => {
  const nodes = { a: [memory(0, "8Gi")], b: LARGE.map(keeping) };
  const three = () => [running("StatefulSet", ["a", "a", "a"])];
  expect(await check(nodes, [running("StatefulSet", ["a", "a"])])).toBe("");
  expect(await check(nodes, three())).toMatch(/only 2 of 3.*nearest, b, has 0 of size free.*--no-guaranteed accepts$/);
  expect(await check(nodes, three(), { guaranteed: false })).toBe("");
  expect(await check({ a: LARGE }, [{ object: workload("Deployment") }], { guaranteed: true })).toMatch(
    /could never run.*a, cannot guarantee a grant of memory.*--no-guaranteed accepts$/,
  );
  expect(await check({ b: SMALL.map(keeping) }, three())).not.toContain("--no-guaranteed");
});

test("a change that gives up a guarantee which the pods have is refused", async () => {
  const nodes = { a: [memory(0, "8Gi")], b: SMALL.map(keeping) };
  const { object, pods } = running("StatefulSet", ["b"]);
  const edit = editWorkload(object, { amounts: { memory: "1Gi" } }, [{ name: "b", devices: nodes.b }]);
  expect(await check(nodes, [{ object, pods }])).toBe("");
  expect(await check(nodes, [{ object: edit.workload, pods }])).toMatch(/refused: .*no longer insist.* of memory/);
});

test("a pod whose requests do not cover its grants is refused, as an agent would", async () => {
  const { object, pods } = running("StatefulSet", ["a"], { initContainers: [{ name: "init" }] });
  const { workload } = editWorkload(object, { amounts: { memory: "1Gi" }, containers: "init" });
  expect(await check({ a: LARGE }, [{ object: workload, pods }])).toContain(
    "refused: the pod requests 2Gi of memory and its grants come to 3Gi",
  );
});

test("a pod with no node yet is not moved, and anti-affinity among a workload's own pods is no unchecked rule", async () => {
  const spread = { topologySpreadConstraints: [{ whenUnsatisfiable: "DoNotSchedule" }] };
  expect(await check({ b: LARGE, a: LARGE }, [running("StatefulSet", ["a", undefined], spread)])).not.toContain(
    "refused",
  );
  const apartFrom = (matchLabels) => {
    const terms = [{ topologyKey: HOST, labelSelector: { matchLabels } }];
    const affinity = { podAntiAffinity: { requiredDuringSchedulingIgnoredDuringExecution: terms } };
    return check({ a: SMALL, b: LARGE }, [running("StatefulSet", ["a"], { affinity })]);
  };
  expect(await apartFrom(labels)).toBe("");
  expect(await apartFrom({ app: "cache" })).toContain("refused: its pods may have to move to b");
});

test("a host port lets no second pod surge on its node", async () => {
  const containers = [{ name: "main", ports: [{ containerPort: 80, hostPort: 80 }] }];
  const strategy = { type: "RollingUpdate", rollingUpdate: { maxSurge: "25%", maxUnavailable: "25%" } };
  expect(await check({ a: LARGE }, [running("Deployment", ["a"], { containers }, { strategy })])).toMatch(
    /would stall.*host port 80\/TCP in use/,
  );
});

test("a quota counts only for the pods in its scope, and counts devices", async () => {
  const quota = (hard, scopes) => ({
    resourcequotas: [{ metadata: { name: "team", uid: "team" }, spec: { hard, scopes } }],
  });
  const ask = (more) => check({ a: LARGE }, [running("StatefulSet", ["a"])], more);
  expect(await ask(quota({ "limits.memory": "1Gi" }, ["Terminating"]))).toBe("");
  expect(await ask(quota({ "limits.memory": "1Gi" }, ["NotBestEffort"]))).toContain("1Gi of limits.memory left");
  expect(await ask(quota({ "memory.nodealloc.dev.deviceclass.resource.k8s.io/devices": "0" }))).toContain(
    "has 0 of memory.nodealloc.dev",
  );
});

test("without pods, only what could never run is refused", async () => {
  expect(await check({ a: SMALL }, [{ object: workload("Deployment") }])).toContain("could never run");
  expect(await check({ a: SMALL }, [{ object: workload("Deployment", { nodeSelector: { pool: "empty" } }) }])).toMatch(
    /^no node suits/,
  );
  expect(await check({ a: LARGE }, [{ object: workload("Deployment", { nodeName: "a" }) }])).toContain(
    "refused: the pod has a nodeName",
  );
});

test("it says what would delay the rollout or undo the change", async () => {
  const { object, pods } = running("StatefulSet", ["a"], {}, { updateStrategy: { type: "OnDelete" } });
  object.metadata.labels = { "kustomize.toolkit.fluxcd.io/name": "apps" };
  pods[0].status.conditions = [];
  expect(await check({ a: LARGE }, [{ object, pods }])).toMatch(
    /^its update strategy is OnDelete.*until db-0 is ready.*next sync/s,
  );
});

test("a missing right is named, and the checks that do not need it are still made", async () => {
  const ask = (forbidden) => check({ a: SMALL }, [running("StatefulSet", ["a"])], { forbidden });
  expect(await ask(/nodes|v1\/pods/)).toMatch(/refused: .*at most 1Gi.*\nmay not list Nodes$/);
  expect(await ask(/./)).toMatch(/\nmay not list pods in shop\n.*may not create pods, even in a dry run/s);
});

const rolling = (maxUnavailable) => ({
  strategy: { type: "RollingUpdate", rollingUpdate: { maxSurge: 1, maxUnavailable } },
});

test.each([
  ["a StatefulSet", running("StatefulSet", ["a"]), true],
  ["a Deployment that is recreated", running("Deployment", ["a"], {}, { strategy: { type: "Recreate" } }), true],
  ["a Deployment that may lack a pod", running("Deployment", ["a"], {}, rolling(1)), true],
  ["a Deployment that keeps its pods", running("Deployment", ["a"], {}, rolling("25%")), false],
  ["a StatefulSet with no replicas", running("StatefulSet", []), false],
  ["a CronJob", { object: workload("CronJob", {}, { jobTemplate: workload("Job") }) }, false],
])("a new pod that cannot be checked is refused only if a running one would go first: %s", async (_, each, refused) => {
  for (const forbidden of [/slices/, /shop\/pods/, /./]) {
    const said = await check({ a: LARGE }, [each], { forbidden });
    expect([said.includes("refused: its rollout stops a pod"), said.includes("may not")]).toEqual([refused, true]);
  }
});

test("an unchecked move is only a warning where the old pod stays until the new one runs", async () => {
  const spread = { volumes, topologySpreadConstraints: [{ whenUnsatisfiable: "DoNotSchedule" }] };
  const web = running("Deployment", ["a"], spread, rolling(0));
  expect(await check({ a: SMALL, b: LARGE }, [web], { forbidden: /persistentvolumes/ })).toMatch(
    /^its pods may have to move to b/,
  );
});

test("only a controlling owner stands in the way, and another is named", async () => {
  const ask = (controller) => {
    const db = running("StatefulSet", ["a"]);
    db.object.metadata.ownerReferences = [{ kind: "Application", name: "shop", controller }];
    return check({ a: LARGE }, [db]);
  };
  expect(await ask(true)).toMatch(/^db refused: it belongs to the Application shop.*nodealloc.dev\/guarantee: "true"/);
  expect(await ask(undefined)).toMatch(/^it belongs to the Application shop/);
});

test("a StatefulSet that does not wait for an unready pod is not said to", async () => {
  const db = running("StatefulSet", ["a", "a"], {}, { podManagementPolicy: "Parallel" });
  db.pods[0].status.conditions = [];
  expect(await check({ a: LARGE }, [db])).toBe("db-0 is not ready, and the rollout may stop another pod meanwhile");
});

test("a StatefulSet's maxUnavailable frees the room of several pods at once", async () => {
  const containers = [{ name: "main", resources: { requests: { memory: "4Gi" } } }];
  const ask = (maxUnavailable) => {
    const updateStrategy = { type: "RollingUpdate", rollingUpdate: { maxUnavailable } };
    const db = running("StatefulSet", ["a", "a"], { containers }, { updateStrategy });
    db.pods[1].spec.containers = [{ name: "main" }];
    const resourcequotas = [
      {
        metadata: { name: "team", uid: "team" },
        spec: { hard: { "requests.memory": "4Gi" } },
        status: { used: { "requests.memory": "4Gi" } },
      },
    ];
    return check({ a: LARGE }, [db], { resourcequotas });
  };
  expect(await ask(undefined)).toContain("refused");
  expect(await ask(2)).toBe("");
});

test("going back after a rollout has stalled needs no room for the pods that were never replaced", async () => {
  const containers = [{ name: "main", image: "v1", ports: [{ containerPort: 80, hostPort: 80 }] }];
  const back = (image) => {
    const { object, pods } = running("Deployment", ["a"], { containers }, rolling(0));
    const stalled = editWorkload(object, { amounts: { memory: "2Gi" } }).workload;
    stalled.spec.template.spec.containers[0].image = image;
    const waiting = {
      metadata: { ...pods[0].metadata, ...stalled.spec.template.metadata, labels: pods[0].metadata.labels, uid: "new" },
      spec: stalled.spec.template.spec,
      status: { phase: "Pending" },
    };
    return check({ a: LARGE }, [{ object: stalled, pods: [...pods, waiting] }], { amounts: {}, remove: true });
  };
  expect(await back("v1")).toBe("");
  expect(await back("v2")).toContain("would stall");
});

test("a limit below what a container uses now is refused, also one that --remove puts back", async () => {
  const using = (memory, name = "db-0") => [{ metadata: { name }, containers: [{ name: "main", usage: { memory } }] }];
  const ask = (more) => check({ a: LARGE }, [running("StatefulSet", ["a"])], more);
  expect(await ask({ usage: using("3145728Ki") })).toMatch(/^db refused: container main of db-0 uses 3Gi .* 2Gi$/);
  expect(await ask({ usage: using("1Gi") })).toBe("");
  for (const more of [{ usage: using("3Gi", "other-0") }, { forbidden: /metrics/ }, { usage: null }])
    expect(await ask(more)).toMatch(/^`kubectl top` cannot tell whether container main fits in .* 2Gi;[^\n]*$/);

  const containers = [{ name: "main", resources: { limits: { memory: "256Mi" } } }];
  const { object, pods } = running("StatefulSet", ["a"], { containers });
  const raised = editWorkload(object, { amounts: { memory: "2Gi" } }).workload;
  pods[0].spec = { ...raised.spec.template.spec, nodeName: "a" };
  const removal = { amounts: {}, remove: true, usage: using("1Gi") };
  expect(await check({ a: LARGE }, [{ object: raised, pods }], removal)).toMatch(/refused: .* uses 1Gi .* 256Mi$/);
});
