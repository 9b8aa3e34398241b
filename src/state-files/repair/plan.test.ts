import fc from "fast-check";
import { describe, expect, test } from "vitest";
import { attempt, NodeallocError } from "../../support/errors.ts";
import { readStateFile, StateFile } from "../read.ts";
import { sampleDraFile, signedFile } from "../testing/sample-files.ts";
import { judge } from "../verify/verify.ts";
import { planRepair } from "./plan.ts";

const MIB = 2 ** 20;
const read = (text) => readStateFile(Buffer.from(text));
const kubelet = (minor, podLevel = false) => ({ kubelet: { minor, podLevel } });
const refused = (text) => ({ outcome: "refused", reason: expect.stringContaining(text) });

function plan(text, request = {}) {
  const file = new StateFile(Buffer.from(text));
  const planned = attempt(() => planRepair(file, judge(file, request), request));
  if (planned instanceof NodeallocError) return { outcome: "refused", reason: planned.message };
  return typeof planned === "string" ? { outcome: planned } : { outcome: "repair", ...planned };
}

/** Sizes are in MiB. Each node has 100 of huge pages, and 50 reserved for the system. */
function machineOf(...totals) {
  const hugePages = [{ pageSize: BigInt(2 * MIB), total: BigInt(100 * MIB) }];
  return { numa: true, nodes: totals.map((total, id) => ({ id, memoryTotal: BigInt(total * MIB), hugePages })) };
}

function nodeOf(total, reserved, numberOfAssignments, cells) {
  const table = (...figures) =>
    Object.fromEntries(
      ["total", "systemReserved", "allocatable", "reserved", "free"].map((key, at) => [key, figures[at] * MIB]),
    );
  const memory = table(total, 50, total - 150, reserved, total - 150 - reserved);
  return { numberOfAssignments, memoryMap: { memory, "hugepages-2Mi": table(100, 0, 100, 0, 100) }, cells };
}

const block = (size, ...numaAffinity) => [{ numaAffinity, type: "memory", size: size * MIB }];
const staticFile = (nodes, entries, generation = "v1", more = {}) =>
  signedFile("memory", generation, { policyName: "Static", machineState: { ...nodes }, entries, ...more });

describe("NUMA totals that moved", () => {
  const entries = { pod: { app: block(600, 0) } };
  const before = (generation) => staticFile([nodeOf(1000, 600, 1, [0]), nodeOf(1000, 0, 0, [1])], entries, generation);

  test.each(["v1", "v2", "v3"])("are repaired in %s, keeping generation and assignments", (generation) => {
    expect(plan(before(generation), { machine: machineOf(1000, 1000) })).toEqual({ outcome: "healthy" });
    expect(plan(before(generation), { machine: machineOf(958, 1042) })).toMatchObject({
      text: staticFile([nodeOf(958, 600, 1, [0]), nodeOf(1042, 0, 0, [1])], entries, generation),
      lost: [],
    });
  });

  test("are refused when the assignments no longer fit, to the byte", () => {
    expect(plan(before("v1"), { machine: machineOf(750, 1250) }).outcome).toBe("repair");
    expect(plan(before("v1"), { machine: machineOf(749, 1251) })).toEqual(
      refused("container app of pod pod holds 600Mi of memory, but NUMA node 0 is 1Mi short"),
    );
    expect(plan(before("v1"), { machine: machineOf(1000, 149) })).toEqual(refused("1Mi less memory than is set aside"));
  });

  test("an idle node may go, and one with assignments may not", () => {
    expect(read(plan(before("v1"), { machine: machineOf(1000) }).text).state.nodes).toHaveLength(1);
    const onSecond = staticFile([nodeOf(1000, 0, 0, [0]), nodeOf(1000, 8, 1, [1])], { pod: { app: block(8, 1) } });
    expect(plan(onSecond, { machine: machineOf(1000) })).toEqual(refused("there is no NUMA node 1"));
  });

  test("a block over two nodes spills as it does in kubelet", () => {
    const spanning = { pod: { app: block(1000, 0, 1) } };
    const file = staticFile([nodeOf(1000, 850, 1, [0, 1]), nodeOf(1000, 150, 1, [0, 1])], spanning);
    expect(plan(file, { machine: machineOf(958, 1042) }).text).toBe(
      staticFile([nodeOf(958, 808, 1, [0, 1]), nodeOf(1042, 192, 1, [0, 1])], spanning),
    );
  });

  test("for any machine, a repair keeps the assignments and needs no second one", () => {
    const total = fc.integer({ min: 100, max: 2000 });
    fc.assert(
      fc.property(total, total, (first, second) => {
        const request = { machine: machineOf(first, second), ...kubelet(34) };
        const { outcome, text } = plan(before("v1"), request);
        expect(outcome === "refused").toBe(first < 750 || second < 150);
        if (outcome !== "repair") return;
        expect(read(text).state.assignments).toEqual(read(before("v1")).state.assignments);
        expect(plan(text, request)).toEqual({ outcome: "healthy" });
      }),
      { seed: 1 },
    );
  });
});

describe("NUMA groups that overlap", () => {
  const file = staticFile([nodeOf(1000, 300, 2, [0]), nodeOf(1000, 0, 1, [0, 1])], {
    wide: { app: block(200, 0, 1) },
    narrow: { app: block(100, 0) },
  });

  test("may or may not load", () => {
    for (const machine of [undefined, machineOf(1000, 1000)]) {
      expect(judge(new StateFile(Buffer.from(file)), { ...kubelet(34), machine })).toMatchObject({
        loads: undefined,
        problems: [expect.stringContaining("NUMA node 0 is in two groups")],
      });
    }
  });

  test("are joined, with the user's consent, and every pod keeps its memory", () => {
    expect(plan(file, kubelet(34))).toEqual(refused("--accept-loss entries.narrow.numaAffinity"));
    expect(plan(file, { acceptLoss: ["entries.narrow.numaAffinity"] }).text).toBe(
      staticFile([nodeOf(1000, 300, 2, [0, 1]), nodeOf(1000, 0, 2, [0, 1])], {
        wide: { app: block(200, 0, 1) },
        narrow: { app: block(100, 0, 1) },
      }),
    );
  });
});

describe.each(["v2", "v3", "v4"])("CPU sets of generation %s", (generation) => {
  const entries = { one: { app: "1" }, two: { app: "2-3" } };
  const cpuFile = (defaultCpuSet, held = entries) =>
    signedFile("cpu", generation, { policyName: "static", defaultCpuSet, entries: held });
  const upTo = (last, more) => ({ cpus: { online: Array.from({ length: last + 1 }, (_, cpu) => cpu), ...more } });

  test.each([
    ["more CPUs online", "0", upTo(5), "0,4-5"],
    ["fewer CPUs online", "0,4-7", upTo(4), "0,4"],
    ["a CPU both shared and assigned", "0-1", {}, "0"],
    ["an empty default set", "", upTo(3), "0"],
    ["a default set that is no list", "x", upTo(3), "0"],
    ["strict reservation turned on", "0,4", upTo(4, { reserved: [0], strict: true }), "4"],
    ["strict reservation turned off", "4", { cpus: { reserved: [0] } }, "0,4"],
  ])("%s: repaired with every assignment", (_name, before, request, after) => {
    expect(plan(cpuFile(before), request)).toMatchObject({ text: cpuFile(after), lost: [] });
    expect(plan(cpuFile(after), request)).toEqual({ outcome: "healthy" });
  });

  test.each([
    ["has gone", upTo(2), "0,2"],
    ["is now reserved", upTo(3, { reserved: [3] }), "0,2-3"],
  ])("only the pod whose CPU %s loses its assignment", (_name, request, after) => {
    expect(plan(cpuFile("0"), request)).toEqual(refused("--accept-loss entries.two"));
    for (const key of ["entries.two", "entries"]) {
      expect(plan(cpuFile("0"), { ...request, acceptLoss: [key] }).text).toBe(cpuFile(after, { one: entries.one }));
    }
  });

  test("a fault that needs the machine is not repaired by dropping the assignments", () => {
    expect(plan(cpuFile("1"), kubelet(34))).toEqual(refused("add --sysfs-dir /sys"));
  });
});

describe("a generation that the kubelet cannot read", () => {
  test("the CPU file of 2020 gets the checksum that 1.37 wants", () => {
    expect(plan('{"policyName":"none","defaultCpuSet":"","checksum":3242152201}', kubelet(37)).text).toBe(
      '{"policyName":"none","defaultCpuSet":"","checksum":1353318690}',
    );
  });

  test("a DRA file of generation 1.31 goes into the envelope, for kubelet 1.31 too", () => {
    expect(plan(sampleDraFile("1.31"), kubelet(34)).text).toBe(sampleDraFile("1.32"));
    expect(plan(sampleDraFile("1.31"), kubelet(31)).text).toBe(sampleDraFile("1.32"));
  });

  const cpu = { policyName: "static", defaultCpuSet: "0" };
  test.each([
    ["podEntries", signedFile("cpu", "v3", { ...cpu, podEntries: { pod: { cpuSet: "1" } } }), 35],
    ["entries", signedFile("cpu", "v1", { ...cpu, entries: { "0a1b": "1" } }), 37],
  ])("%s is lost only when the user names it", (key, text, minor) => {
    expect(plan(text, kubelet(minor))).toEqual(refused(`--accept-loss ${key}`));
    expect(plan(text, { ...kubelet(minor), acceptLoss: ["other"] }).outcome).toBe("refused");
    const repaired = plan(text, { ...kubelet(minor), acceptLoss: [key] });
    expect(repaired.lost).toEqual([key]);
    expect(plan(repaired.text, kubelet(minor))).toEqual({ outcome: "healthy" });
  });

  test("pod-level memory is kept where the kubelet has a place for it, and taken out of the tables where not", () => {
    const entries = { pod: { app: block(100, 0) } };
    const podLevel = { podEntries: { pod: { memoryBlocks: block(300, 0) } } };
    const file = staticFile([nodeOf(1000, 300, 1, [0])], entries, "v3", podLevel);
    expect(plan(file, kubelet(37, true))).toEqual({ outcome: "healthy" });
    expect(plan(file, kubelet(36, true)).text).toBe(staticFile([nodeOf(1000, 300, 1, [0])], entries, "v2", podLevel));
    expect(plan(file, kubelet(37))).toEqual(refused("--pod-level-resource-managers"));
    expect(plan(file, { ...kubelet(35), acceptLoss: ["podEntries"] }).text).toBe(
      staticFile([nodeOf(1000, 100, 1, [0])], entries),
    );
  });
});

describe("a changed policy", () => {
  test("is repaired while nothing is assigned", () => {
    expect(plan(staticFile([nodeOf(1000, 0, 0, [0])], {}), { policy: "None" }).text).toBe(
      '{"policyName":"None","machineState":{},"checksum":4236770233}',
    );
    expect(plan(signedFile("cpu", "v2", { policyName: "static", defaultCpuSet: "0-7" }), { policy: "none" }).text).toBe(
      '{"policyName":"none","defaultCpuSet":"","checksum":1353318690}',
    );
  });

  test("is refused, with the holders, while something is", () => {
    const file = staticFile([nodeOf(1000, 8, 1, [0])], { "pod-7": { app: block(8, 0) } });
    expect(plan(file, { policy: "None" })).toEqual(refused("pod-7"));
  });
});

describe("unconfirmed content", () => {
  const content = { policyName: "static", defaultCpuSet: "0", entries: { pod: { app: "1" } } };

  test("is signed only when told to", () => {
    const edited = signedFile("cpu", "v2", content).replace('"1"', '"2"');
    expect(plan(edited, kubelet(34))).toEqual(refused("--accept-unverified"));
    expect(read(plan(edited, { acceptUnverified: true }).text).checksum).toBe("verified");
  });

  test("of an unknown layout, or that kubelet would refuse anyway, is never signed", () => {
    const future = '{"policyName":"static","defaultCpuSet":"0","pods":{"a":"1"},"checksum":5}';
    expect(plan(future, { acceptUnverified: true })).toEqual(refused("unknown layout"));
    const garbled = signedFile("cpu", "v2", content).replace('"1"', '"x"');
    expect(plan(garbled, { acceptUnverified: true })).toEqual(refused("not a CPU list"));
  });

  test("in one half of a dual file is restored from the other, with unknown keys kept", () => {
    const file = signedFile("cpu", "v4", { ...content, later: 1 });
    expect(plan(file.replace('"app":"1"', '"app":"3"')).text).toBe(file);
    const plain = signedFile("cpu", "v4", content);
    expect(plan(plain.replace(/\d+\}$/, "1}"))).toMatchObject({ text: plain, lost: [] });
    const badData = plain.replace('\\"1\\"', '\\"3\\"');
    expect(plan(badData)).toEqual(refused("--accept-loss data"));
    expect(plan(badData, { acceptLoss: ["data"] }).text).toBe(plain);
  });

  test("in a DRA file calls for a rebuild, and in the others cannot be recovered", () => {
    expect(plan(sampleDraFile("1.32").slice(0, 100))).toEqual({ outcome: "rebuild" });
    expect(plan(sampleDraFile("1.32").replace("ml", "mm"))).toEqual({ outcome: "rebuild" });
    expect(plan(signedFile("cpu", "v2", content).slice(0, 60))).toEqual(refused("cannot be recovered"));
  });
});

test("a byte order mark is taken off", () => {
  expect(plan(`\ufeff${sampleDraFile("1.32")}`).text).toBe(sampleDraFile("1.32"));
});

test("Katalyst's and old DRA files are never written", () => {
  const network = signedFile("network", "0.5.21", { policyName: "static" }).replace("static", "statik");
  expect(plan(network, { acceptUnverified: true })).toEqual(refused("read and verified only"));
  expect(plan(sampleDraFile("1.28"), kubelet(30))).toEqual(refused("read and verified only"));
  expect(plan(sampleDraFile("1.32"), kubelet(30)).outcome).toBe("refused");
});
