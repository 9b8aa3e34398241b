import { expect, test } from "vitest";
import { grantedAmounts, guaranteeCell } from "../shared/grants.ts";
import { usesColour } from "../shared/output.ts";
import { deviceRows, grantedBar, sumByNamespace } from "./listing.ts";

test.each([
  [0n, 1000n, "[....................]   0%"],
  [1n, 1000n, "[#...................]   0%"],
  [999n, 1000n, "[###################.]  99%"],
  [1000n, 1000n, "[####################] 100%"],
  [1500n, 1000n, "[####################] 150%"],
  [0n, 0n, "[....................]   0%"],
  [5n, 0n, "[####################] 100%"],
])("%s of %s is %s", (used, allocatable, bar) => {
  expect(grantedBar(used, allocatable)).toBe(bar);
});

const device = { node: "n", driver: "d", name: "x", claims: 1 };

test("a device without capacities is all or nothing, and unknown use is not shown as none", () => {
  expect(deviceRows({ ...device, state: "Allocated" })[0][4]).toContain("100%");
  const capacity = { memory: { total: "17Gi", allocated: "0", allocatable: "16Gi", free: "16Gi" } };
  expect(deviceRows({ ...device, pool: "p", state: "Unknown", capacity })).toEqual([
    ["n", "d", "x", "memory", "", "", "16Gi", "1", "Unknown", "", "", "p", "", "17Gi"],
  ]);
});

test("colour needs a terminal, and NO_COLOR turns it off", () => {
  expect([usesColour(true, {}), usesColour(false, {}), usesColour(true, { NO_COLOR: "1" })]).toEqual([
    true,
    false,
    false,
  ]);
});

test("a problem that each capacity has is named once", () => {
  const problems = ["egress", "ingress"].map((message) => ({ reason: "Overcommitted", message }));
  const [row] = deviceRows({ node: "a", driver: "d", name: "n", claims: 1, state: "Allocated", problems });
  expect(row).toContain("Allocated,Overcommitted");
});

const ours = (name, consumed, more) => ({ driver: "nodealloc.dev", name, consumed, ...more });
const claim = (namespace, uid, ...devices) => ({ namespace, uid, devices });

test.each([
  [true, { egress: "1M", ingress: "0" }, { guaranteed: true }, "guaranteed"],
  [true, { egress: "1M", ingress: "1M" }, { guaranteed: true }, "guaranteed(egress),capped(ingress)"],
  [true, { egress: "1M" }, { guaranteed: false }, "capped"],
  [true, { egress: "1M" }, { guaranteed: false, reason: "NotStarted" }, ""],
  [false, { egress: "1M" }, { guaranteed: false }, ""],
  [true, { egress: "1M" }, undefined, ""],
])("a grant is called no more than is known: %#", (enforced, consumed, guarantee, cell) => {
  const entry = { enforcement: { enforced }, devices: [ours("nic-eth0", consumed, { guarantee })] };
  expect(guaranteeCell(grantedAmounts(entry))).toBe(cell);
});

test("a namespace's grants add up; a shared claim counts once, and admin access not at all", () => {
  const gpu = claim("a", "3", { driver: "gpu.example.com", name: "memory-0" });
  const totals = sumByNamespace([
    claim("b", "0", ours("cpu-1", { cpus: "4" }), ours("hugepages-2mi-0", { size: "64Mi" })),
    claim("a", "1", ours("memory-0", { size: "1Gi" }), ours("nic-eth0", { egress: "100M" })),
    claim("a", "2", ours("memory-1", { size: "512Mi" })),
    gpu,
    gpu,
    claim("c", "4", ours("memory-0", { size: "1Gi" }, { adminAccess: true })),
  ]);
  expect(totals).toMatchObject([
    { namespace: "a", claims: 3, devices: 1, granted: { memory: "1536Mi", egress: "100M", cpus: "0" } },
    { namespace: "b", claims: 1, devices: 0, granted: { memory: "0", hugepages: "64Mi", cpus: "4" } },
  ]);
});
