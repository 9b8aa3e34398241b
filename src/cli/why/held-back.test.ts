import { expect, test } from "vitest";
import { judgeUse, linesOfUse } from "./held-back.ts";

const MIB = 2 ** 20;
const LABEL = { "nodealloc.dev/guarantee": "true" };
const starved = { cpus_used: 0.2, cpu_wait: 0.85, memory_used_bytes: 100 * MIB };
const neighbours = Object.entries({ "a/small": 0.01, "b/batch": 1.5, "c/build": 0.4 }).map(([name, cpus_used]) => ({
  name,
  figures: { cpus_used, disk_iops_used: 300 * cpus_used, egress_used_bits_per_second: 1e8 * cpus_used },
}));

function judge(figures, { resources, labels, ...more } = {}) {
  const pod = { metadata: { name: "web", labels }, spec: { containers: [{ name: "app", resources }] } };
  return judgeUse({ pod, figures, neighbours, seesAll: true, seconds: 1, ...more });
}

const cpus = (threadsPerCore) => ({
  name: "cpu-0",
  attributes: { type: { string: "cpu" }, guaranteed: { bool: true } },
  capacity: {
    cpus: { value: "8", requestPolicy: { validRange: { min: `${threadsPerCore}`, step: `${threadsPerCore}` } } },
  },
});

test("a pod that waits for a CPU is told who has them, and what to write", () => {
  expect(linesOfUse(judge(starved)).join("\n")).toBe(`Over 1 s, web was short of cpus.
It waited for a CPU 85% of the time. The heaviest other users of the CPUs: b/batch (1.50), c/build (0.40).
What would help: put this in the pod's template, and let the pod be replaced.
  metadata:
    labels:
      nodealloc.dev/guarantee: 'true'
  spec:
    containers:
      - name: app
        resources:
          requests:
            cpu: '1'
          limits:
            cpu: '1'`);
});

test.each([
  ["whole cores", { devices: [cpus(2)] }, { cpu: "2" }],
  ["no less than it requests", { resources: { requests: { cpu: "2500m" } } }, { cpu: "3" }],
  [
    "room for its memory, whose request would become its limit",
    { resources: { requests: { memory: "64Mi" } } },
    { cpu: "1", memory: "256Mi" },
  ],
  ["no other memory than its limit", { resources: { limits: { memory: "1Gi" } } }, { cpu: "1" }],
])("the advice has %s", (_, more, requests) => {
  expect(judge(starved, more).patch.spec.containers[0].resources).toEqual({ requests, limits: requests });
});

test("the advice goes to a sidecar that is the pod's default container", () => {
  const metadata = { name: "web", annotations: { "kubectl.kubernetes.io/default-container": "db" } };
  const spec = { containers: [{ name: "app" }], initContainers: [{ name: "db", restartPolicy: "Always" }] };
  expect(judge(starved, { pod: { metadata, spec } }).patch.spec).toEqual({
    initContainers: [{ name: "db", resources: { requests: { cpu: "1" }, limits: { cpu: "1" } } }],
  });
});

test("the disk and the network are asked for by annotation", () => {
  const figures = { io_wait: 0.9, disk_iops_used: 120, egress_used_bits_per_second: 3e6 };
  const { patch } = judge({ ...figures, tcp_segments_per_second: 200, tcp_retransmits_per_second: 20 });
  expect(patch).toEqual({
    metadata: { labels: LABEL, annotations: { "nodealloc.dev/egress": "10M", "nodealloc.dev/iops": "300" } },
  });
});

test.each([
  ["is idle", { cpus_used: 0.01, cpu_wait: 0.01 }, {}, /^Over 1 s, web was not held back\.$/],
  ["has the disk to itself", { io_wait: 0.9, disk_iops_used: 5000 }, {}, /not held back.*its own work or the host\.$/],
  ["is throttled", { ...starved, cpu_throttled: 0.8 }, {}, /because of its own limit\.\nWhat would help/],
  ["may not see others", starved, { seesAll: false, neighbours: [] }, /time\. You may not see the pods of other/],
  ["is on a node without CPUs to grant", starved, { devices: [] }, /node cannot guarantee cpus[^\n]*$/],
  ["leaves its grant idle", { cpus_granted: 4, cpus_used: 0.1 }, {}, /cpus is mostly idle: it used 0\.10 of 4\.00\.$/],
  ["fills its core with one thread", { cpus_granted: 1, cpus_used: 1, cpu_wait: 0 }, {}, /not held back\.$/],
  ["has more threads than its grant", { cpus_granted: 2, cpus_used: 2, cpu_wait: 0.5 }, {}, /too small.*\n.*--cpus 3,/],
  [
    "sends at its cap",
    { egress_granted_bits_per_second: 1e8, egress_used_bits_per_second: 96e6 },
    { labels: LABEL },
    /egress: 200M/,
  ],
])("a pod that %s", (_, figures, more, text) => {
  expect(linesOfUse(judge(figures, more)).join("\n")).toMatch(text);
});
