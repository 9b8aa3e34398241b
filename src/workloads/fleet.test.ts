import { expect, test } from "vitest";
import { splitIntoSlices } from "../kube/slice-plan.ts";
import { amountFlags } from "../resources/registry.ts";
import { insists, plainRequests } from "./claim-template.ts";
import { claimForFleet, nodesOfSlices, nodesOpenTo, unroundedQuantity } from "./fleet.ts";
import { Ledger } from "./ledger.ts";
import { fitOnNode } from "./node-fit.ts";
import { cpus, memory, nic, node } from "./testing/nodes.ts";

const amountsOf = (texts) =>
  amountFlags().flatMap((flag) => (texts[flag.name] ? { flag, ...flag.parse(texts[flag.name]) } : []));
const ALL = { cpus: "2", memory: "1Gi", egress: "100M" };

function choose(texts, nodes, options = {}, holder = {}) {
  const { claim, unguaranteed } = claimForFleet(
    [{ container: "main", amounts: amountsOf(texts), ...holder }],
    nodes,
    options,
  );
  return [
    ...plainRequests(claim)
      .filter(insists)
      .map(({ name }) => name),
    ...unguaranteed.map(({ deviceClass, why }) => `${deviceClass.split(".")[0]} ${why}`),
  ];
}

const modern = node("modern", cpus(), memory(true), nic(true));
const v1 = node("v1", cpus(), memory(false), nic(true));
const cloud = node("cloud", cpus(), memory(true), nic(false));

test("a device is published as guaranteed when one of its capacities is", () => {
  const capacity = (guaranteed) => ({ unit: "count", allocatable: 1n, guaranteed, policy: { default: 1n, min: 1n } });
  const devices = [
    { name: "a", attributes: {}, capacities: { egress: capacity(true), ingress: capacity(undefined) } },
    { name: "b", attributes: {}, capacities: { egress: capacity(undefined) } },
  ];
  expect(splitIntoSlices("n", devices, 2)[0].devices.map(({ attributes }) => attributes.guaranteed)).toEqual([
    { bool: true },
    { bool: false },
  ]);
});

test("a claim selects each guarantee that some node keeps, and names those that none does", () => {
  expect(choose(ALL, [v1, cloud, modern])).toEqual(["cpu", "memory", "nic"]);
  expect(choose(ALL, [v1])).toEqual(["cpu", "nic", "memory nowhere"]);
  expect(choose(ALL, [node("older agent", memory(undefined))])).toEqual([
    "cpu unseen",
    "memory nowhere",
    "bandwidth unseen",
  ]);
});

test("where no node keeps all, it selects what one node does, and rather what it had before", () => {
  expect(choose(ALL, [v1, cloud])).toEqual(["cpu", "memory", "bandwidth notTogether"]);
  const earlier = ["bandwidth.nodealloc.dev"];
  expect(choose(ALL, [v1, cloud], { earlier })).toEqual(["cpu", "nic", "memory notTogether"]);
  expect(choose(ALL, [], { earlier })).toEqual(["nic", "cpu unseen", "memory unseen"]);
});

test("a node that is too small for the claim does not count", () => {
  const nodes = [node("small", memory(true, "2Gi")), node("large", memory(false, "64Gi"))];
  expect(choose({ memory: "1Gi" }, nodes)).toEqual(["memory"]);
  expect(choose({ memory: "8Gi" }, nodes)).toEqual(["memory notTogether"]);
  expect(choose({ memory: "1Ti" }, nodes)).toEqual(["memory"]);
});

test("a DaemonSet selects only what all its nodes keep", () => {
  expect(choose(ALL, [modern, v1], { onEveryNode: true })).toEqual(["cpu", "nic", "memory notEverywhere"]);
});

test("ingress alone selects nothing, and a holder's own word goes first", () => {
  expect(choose({ ingress: "10M" }, [modern], {}, { guaranteed: true })).toEqual([]);
  expect(choose({ ingress: "10M" }, [modern])).toEqual([]);
  expect(choose({ egress: "10M", ingress: "10M" }, [modern])).toEqual(["nic"]);
  expect(choose(ALL, [], {}, { guaranteed: true })).toEqual(["cpu", "memory", "nic"]);
  expect(choose(ALL, [modern], {}, { guaranteed: false })).toEqual([]);
});

const metal = node("metal", memory(true), nic(true, 0));
const claimWithNic = (nodes, holder = {}) =>
  claimForFleet([{ container: "main", amounts: amountsOf({ egress: "1M", memory: "1Gi" }), ...holder }], nodes).claim;

test("a NIC is aligned as far as those that the claim can get have a NUMA node, unless its holder decides", () => {
  const aligned = (nodes, holder) => claimWithNic(nodes, holder).constraints?.[0].requests;
  expect(aligned([metal, cloud])).toEqual(["memory", "nic"]);
  expect(aligned([metal, cloud], { guaranteed: false })).toEqual(["memory", "nic/aligned"]);
  expect(aligned([cloud])).toBeUndefined();
  expect(aligned([])).toBeUndefined();
  expect(aligned([metal, modern], { align: true })).toEqual(["memory", "nic"]);
  expect(aligned([metal, modern], { align: false })).toBeUndefined();
});

test("the claim for a mixed fleet fits a NIC that is aligned or has no NUMA node, and no other", () => {
  const claim = claimWithNic([metal, modern]);
  expect(claim.requests[1].firstAvailable.map(({ name }) => name)).toEqual(["aligned", "no-numa-node"]);
  expect(plainRequests(claim).every(insists)).toBe(true);
  const apart = node("apart", memory(true), nic(true, 1));
  for (const requests of [claim.requests, claim.requests.toReversed()]) {
    const lacks = (each) => fitOnNode(each, new Map(), { ...claim, requests }, new Ledger()).lacks;
    expect([metal, modern, apart].map(lacks)).toEqual([
      [],
      [],
      ["has no one NUMA node with room for memory and nic (--no-align lifts that)"],
    ]);
  }
});

test("a cordon does not close a node to a template, and a pool's own taint does", () => {
  const tainted = (name, key) => ({ name, taints: [{ key, effect: "NoSchedule" }] });
  const nodes = [tainted("cordoned", "node.kubernetes.io/unschedulable"), tainted("gpu", "nvidia.com/gpu")];
  expect(nodesOpenTo({ containers: [] }, nodes).map(({ name }) => name)).toEqual(["cordoned"]);
});

test("only the newest generation of a pool counts", () => {
  const slice = (generation, name) => ({ pool: { name: "n", generation }, devices: [{ name }] });
  expect(nodesOfSlices([slice(2, "a"), slice(1, "old"), slice(2, "b")])).toEqual([
    { name: "n", devices: [{ name: "a" }, { name: "b" }] },
  ]);
});

test.each([
  ["1", [1], "1"],
  ["1", [1, 2], "2"],
  ["3", [2, 4], "4"],
  ["3", [2, 3], "6"],
])("%s CPUs on cores of %j threads become %s", (asked, steps, expected) => {
  const nodes = steps.map((step) => node(`n${step}`, cpus(step)));
  expect(unroundedQuantity(amountsOf({ cpus: asked })[0], nodes)).toBe(expected);
});
