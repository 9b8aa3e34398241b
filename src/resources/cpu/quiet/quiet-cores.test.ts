import { mkdirSync, readdirSync, rmSync, statSync, symlinkSync } from "node:fs";
import { createServer } from "node:net";
import { join } from "node:path";
import { beforeEach, describe, expect, onTestFinished, test, vi } from "vitest";
import { type EngineRig, startAgent } from "../../../enforcement/testing/engine-rig.ts";
import { allocations, claim } from "../../testing/workloads.ts";
import { grant } from "../testing/machine.ts";
import { OwnMachine } from "../testing/own-machine.ts";

const refused = vi.hoisted(() => new Set());
vi.mock("node:fs/promises", async (original) => {
  const fs = await original();
  const writeFile = (file, value, options) => {
    const isReadOnly = /smp_affinity$/.test(file) && !(statSync(file).mode & 0o200);
    const isRefused = isReadOnly || [...refused].some((name) => String(file).endsWith(name));
    return isRefused
      ? Promise.reject(Object.assign(new Error("refused"), { code: "EPERM" }))
      : fs.writeFile(file, value, options);
  };
  return { ...fs, writeFile };
});

let machine: OwnMachine;
let agent: EngineRig;
const restart = (settings = {}) => (agent = startAgent(machine, machine.resource(settings)));
const messageOf = async (pod) => Object.values((await agent.statuses(pod))[0].guarantees)[0].message;
const masks = (...names) => names.map((name) => machine.mask(name));
const stateOf = (pod, container) =>
  ["cpuset.cpus.partition", "cpuset.cpus.exclusive"].map((file) => machine.readPod(pod, file, container)).join(" ");
const ofKubepods = () => machine.readCgroup("kubepods.slice/cpuset.cpus.exclusive");
const storedFiles = () => readdirSync(join(machine.stateDir, "cpu"));

beforeEach(() => {
  refused.clear();
  machine = new OwnMachine().setMask("24", "0-7").setMask("25", "5").setMask("26", "1");
  machine.write("../proc/irq/25", { node: 1 }).fixedInterrupt("30", "4-5", "4").fixedInterrupt("31", "5-6", "6");
  machine.run("web");
  restart();
});

test("a holder gets a partition, all that can move leaves its core, and its claim counts the rest", async () => {
  const holder = machine.hold("db", "4-5", ["app", "proxy"]);
  expect(await messageOf(holder)).toBe(
    "No other pod can run on the granted CPUs. A cpuset partition keeps the host's processes off too. " +
      "Interrupts are kept off, except 1 that the kernel does not move. Unbound workqueues are kept off.",
  );
  expect([ofKubepods(), stateOf("db"), stateOf("db", "app"), stateOf("db", "proxy")]).toEqual([
    "4-5",
    "member 4-5",
    "root 4-5",
    "member ",
  ]);
  expect(masks("default", "workqueues", "24", "25", "26")).toEqual(["0-3,6-7", "0-3,6-7", "0-3,6-7", "6-7", "1"]);
  expect(masks("rps", "rpsOff")).toEqual(["2-3", ""]);
  expect(machine.calls).not.toContain("system.slice");
});

test.each([
  ["its release", (holder) => machine.release(holder)],
  ["quietCores is turned off", () => restart({ quietCores: false })],
  ["CPUs are turned off", () => restart({ enabled: false })],
])("all is given back after %s", async (_, end) => {
  const holder = machine.hold("db", "4-5");
  await agent.resync();
  end(holder);
  await agent.resync();
  expect([ofKubepods(), stateOf("db"), stateOf("db", "app")]).toEqual(["", "member ", "member "]);
  expect(masks("default", "workqueues", "24", "25", "26")).toEqual(["0-7", "0-7", "0-7", "5", "1"]);
  expect(masks("rps", "rpsOff")).toEqual(["2-5", ""]);
  expect(storedFiles().filter((name) => !/^(cpuset.cpus|cpu.max).json$/.test(name))).toEqual([]);
});

test("a cleanup gives all back, and says so", async () => {
  machine.hold("db", "4-5");
  await agent.resync();
  restart();
  expect(await agent.cleanUp()).toEqual(expect.arrayContaining(["our setting of the host's interrupts"]));
  expect([...masks("workqueues", "25"), stateOf("db", "app")]).toEqual(["0-7", "5", "member "]);
  expect([machine.readPod("web", "cpuset.cpus"), storedFiles()]).toEqual(["0-7", []]);
});

test("a node that shares its kernel is left alone, and says so", async () => {
  const link = join(machine.root, "proc/self/ns/pid");
  rmSync(link);
  symlinkSync("pid:[4026532301]", link);
  expect(await messageOf(machine.hold("db", "4-5"))).toContain("can, because the node shares its kernel");
  expect([...masks("default", "workqueues", "25"), ofKubepods()]).toEqual(["0-7", "0-7", "5", ""]);
});

test("a mask that cannot be written is reported, and costs the claim neither its guarantee nor the others", async () => {
  refused.add("workqueue/cpumask");
  const holder = machine.hold("db", "4-5");
  expect(await messageOf(holder)).toMatch(/Interrupts are kept off.*workqueues are not kept off/);
  expect((await agent.statuses(holder))[0]).toMatchObject({
    enforced: true,
    guarantees: { "cpu-1": { guaranteed: true } },
  });
  refused.clear();
  expect(await messageOf(holder)).toMatch(/workqueues are kept off/);
});

test("of equal cores, the allocator takes the one with the fewest interrupts that cannot move", async () => {
  machine.fixedInterrupt("32", "5", "5");
  const chosen = async (settings) => {
    const resource = machine.resource(settings);
    await resource.discover();
    return resource.choose(claim("db", [grant(1, 2)]), allocations());
  };
  expect([await chosen({}), await chosen({ quietCores: false })]).toEqual([[{ cpuset: "6-7" }], [{ cpuset: "4-5" }]]);
});

describe("a partition", () => {
  test("is the pod's where its containers share CPUs, until one without a grant starts", async () => {
    const holder = machine.hold("db", "4-5", ["app", "backup"]);
    await agent.resync();
    expect([stateOf("db"), stateOf("db", "app")]).toEqual(["root 4-5", "member "]);
    const path = "kubepods.slice/kubepods-poddb.slice/db-debug.scope";
    await agent.adjust(holder, { id: "debug", name: "debug", cgroupsPath: `/${path}` });
    expect(machine.readPod("db", "cpuset.cpus.partition")).toBe("member");
  });

  test("that is invalid is made anew, or else reported in the kernel's words", async () => {
    const holder = machine.hold("db", "4-5");
    await agent.resync();
    const invalid = "root invalid (Cpu list in cpuset.cpus not exclusive)";
    const spoil = () => machine.cgroup(holder.containers[0].cgroupsPath, { "cpuset.cpus.partition": invalid });
    machine.events.length = 0;
    spoil();
    await agent.resync();
    expect([stateOf("db", "app"), machine.events.map(({ reason }) => reason)]).toEqual(["root 4-5", ["DriftRepaired"]]);
    refused.add("cpuset.cpus.partition");
    spoil();
    expect(await messageOf(holder)).toContain(
      `processes can, because the kernel has the cpuset partition as "${invalid}"`,
    );
  });

  test("does not hide its CPUs from the agent, and a pod that it kept out is confined without an alarm", async () => {
    const holder = machine.hold("db", "4-5");
    await agent.resync();
    machine.events.length = 0;
    machine.run("late");
    for (const path of ["", "kubepods.slice", "kubepods.slice/kubepods-podlate.slice"]) {
      rmSync(join(machine.sysfsDir, "fs/cgroup", path, "cpuset.cpus.effective"));
      machine.cgroup(path, { "cpuset.cpus.effective": "0-3,6-7" });
    }
    expect((await agent.statuses(holder))[0]).toMatchObject({ enforced: true });
    expect([machine.readPod("late", "cpuset.cpus"), machine.events]).toEqual(["0-3,6-7", []]);
    expect(machine.told["kubepods-podlate.slice AllowedCPUs"]).toEqual([0, 1, 2, 3, 6, 7]);
    const { devices } = await machine.resource().discover();
    expect(devices.map(({ capacities }) => capacities.cpus.allocatable)).toEqual([2n, 4n]);
  });
});

test.each([
  ["on an older kernel", () => new OwnMachine(false), ["app"], "needs cgroup v2 and Linux 6.11"],
  ["on Linux 6.8", () => new OwnMachine(true, "poddb.slice"), ["app"], "gets no exclusive CPUs"],
  ["for shared CPUs beside a sidecar", () => new OwnMachine(), ["app", "backup", "proxy"], "containers that share"],
])("%s, systemd keeps the host's units off, within what the operator allowed them", async (_, make, names, why) => {
  machine = make().cgroup("system.slice", { "cpuset.cpus": "0-1,4" });
  const holder = machine.hold("db", "4-5", names);
  await restart().resync();
  expect(await messageOf(holder)).toMatch(new RegExp(`The host's daemons are kept off, .*${why}`));
  const told = () => ["system.slice", "init.scope"].map((unit) => machine.told[`${unit} AllowedCPUs`].join());
  expect(told()).toEqual(["0,1", "0,1,2,3,6,7"]);
  machine.release(holder);
  await agent.resync();
  expect([...told(), machine.readCgroup("init.scope/cpuset.cpus")]).toEqual(["0,1,4", "", "0-7"]);
});

test("irqbalance is told of the granted CPUs beside its own, also after its restart, and then of none", async () => {
  const heard = [];
  mkdirSync(join(machine.root, "run/irqbalance"), { recursive: true });
  const start = async (pid) => {
    const server = createServer({ allowHalfOpen: true }, (socket) =>
      socket.once("data", (data) => {
        if (String(data) !== "setup") heard.push(`${pid} ${data}`);
        socket.end(String(data) === "setup" ? "SLEEP 10 BANNED 00000002" : "");
      }),
    );
    onTestFinished(() => void server.close());
    await new Promise((resolve) => server.listen(join(machine.root, `run/irqbalance/irqbalance${pid}.sock`), resolve));
    return server;
  };
  const first = await start(7);
  const holder = machine.hold("db", "4-5");
  await agent.resync();
  await agent.resync();
  await new Promise((resolve) => first.close(resolve));
  await start(8);
  await agent.resync();
  machine.release(holder);
  await agent.resync();
  expect(heard).toEqual(["7 settings cpus 1,4-5", "8 settings cpus 1,4-5", "8 settings cpus NULL"]);
  expect(storedFiles()).toEqual([]);
});
