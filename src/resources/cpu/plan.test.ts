import { readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { beforeEach, describe, expect, onTestFinished, test, vi } from "vitest";
import { withoutGuarantee } from "../../enforcement/claim-status.ts";
import { type EngineRig, startAgent } from "../../enforcement/testing/engine-rig.ts";
import type { ClaimedPod } from "../../model/enforcer.ts";
import { allocations, claim, container } from "../testing/workloads.ts";
import { grant, Machine } from "./testing/machine.ts";

vi.mock("node:fs", async (original) => {
  const fs = await original();
  return { ...fs, readFileSync: vi.fn(fs.readFileSync) };
});

let machine: Machine;
let holder: ClaimedPod;
let agent: EngineRig;
const restart = (settings = {}) => startAgent(machine, machine.resource(settings));
const statusOf = async (pod = holder) => (await agent.statuses(pod))[0];
const cpusOf = (pod, name) => machine.readPod(pod, "cpuset.cpus", name);
const events = () => machine.events.splice(0).map(({ reason, pod }) => `${reason} ${pod.name}`);
const POD = "kubepods.slice/kubepods-poddb.slice";
const WEB = "kubepods.slice/kubepods-podweb.slice";
const SOON = { timeout: 10_000 };

/** The containers start as the runtime would have made them. */
beforeEach(async () => {
  machine = new Machine().usual();
  agent = restart();
  machine.run("web");
  const containers = [container("app"), container("proxy", { requests: [] })];
  holder = machine.run("db", [claim("db", [grant(1, "4-5")], containers)], { cpuQuota: 50_000n });
  machine.cgroup(POD, { "cpu.max": "70000 100000" });
  const running = holder.containers.splice(0);
  await agent.apply(holder);
  for (const each of running) {
    machine.cgroup(each.cgroupsPath, { "cpuset.cpus": (await agent.adjust(holder, each)).cpus });
    holder.containers.push(each);
  }
  await agent.resync();
});

test("a holder has its CPUs with no quota, everything else has the rest, and systemd knows", async () => {
  expect([cpusOf("web"), cpusOf("db"), cpusOf("db", "app"), cpusOf("db", "proxy")]).toEqual([
    "0-3,6-7",
    "0-7",
    "4-5",
    "0-3,6-7",
  ]);
  expect(await Promise.all(holder.containers.map((each) => agent.adjust(holder, each)))).toEqual([
    { cpus: "4-5", cpuQuota: 0n },
    { cpus: "0-3,6-7" },
  ]);
  expect(machine.readPod("db", "cpu.max")).toBe("max");
  expect(machine.told).toMatchObject({ "kubepods-podweb.slice AllowedCPUs": [0, 1, 2, 3, 6, 7] });
  expect(await statusOf()).toEqual({
    enforced: true,
    reason: "Enforced",
    message: "exclusive CPUs 4-5",
    guarantees: { "cpu-1": expect.objectContaining({ guaranteed: true }) },
    repaired: false,
    started: ["main"],
  });
  expect(machine.events).toEqual([]);
});

test("a new pod is confined before its first container, which itself is not changed", async () => {
  const pod = machine.run("new");
  expect(await agent.adjust({ ...pod, containers: [] }, pod.containers[0])).toEqual({});
  expect([cpusOf("new"), events()]).toEqual(["0-3,6-7", []]);
});

test("a pod that started while the agent was away is moved, and both it and the holder are told", async () => {
  machine.run("late");
  agent = restart();
  expect(await statusOf()).toMatchObject({ enforced: true });
  expect(cpusOf("late")).toBe("0-3,6-7");
  expect(machine.events[0].message).toContain("CPUs 4-5");
  expect(events()).toEqual(["EnforcedLate late", "EnforcedLate db"]);
  await agent.resync();
  expect(events()).toEqual([]);
});

test.each([
  [POD, "cpu.max", "10000 100000", "max", ["DriftRepaired db"]],
  [`${POD}/db-app.scope`, "cpu.max", "10000 100000", "max", ["DriftRepaired db"]],
  [`${POD}/db-app.scope`, "cpuset.cpus", "4", "4-5", ["DriftRepaired db"]],
  ["kubepods.slice/kubepods-podweb.slice", "cpuset.cpus", "0-7", "0-3,6-7", ["EnforcedLate web", "DriftRepaired db"]],
  ["kubepods.slice/kubepods-podweb.slice", "cpuset.cpus", "0", "0-3,6-7", ["DriftRepaired web"]],
])("a change of %s/%s to %s is repaired and reported", async (path, file, drifted, right, expected) => {
  machine.cgroup(path, { [file]: drifted });
  await agent.resync();
  expect([machine.readCgroup(`${path}/${file}`), events()]).toEqual([right, expected]);
});

test("the quota that kubelet writes on the pod in a resize is lifted, and is no drift", async () => {
  machine.cgroup(POD, { "cpu.max": "90000 100000" });
  await agent.adjust(holder, { ...holder.containers[0], cpuQuota: 70_000n });
  await agent.resync();
  expect([machine.readPod("db", "cpu.max"), events()]).toEqual(["max", []]);
});

test("a holder is not enforced while a neighbour cannot be moved, and the status does not name it", async () => {
  const effective = "kubepods.slice/kubepods-podweb.slice/cpuset.cpus.effective";
  rmSync(join(machine.sysfsDir, "fs/cgroup", effective));
  machine.cgroup("", { [effective]: "0-7" });
  machine.run("later");
  expect(await statusOf()).toMatchObject({
    enforced: false,
    reason: "NotExclusive",
    message: "a container of another pod can use CPUs 4-5",
  });
  expect(cpusOf("later")).toBe("0-3,6-7");
  await expect(agent.apply(holder)).rejects.toThrow("can use CPUs 4-5");
});

test("CPUs that go offline are named, and keep a new container from starting", async () => {
  machine.cgroup("kubepods.slice", { "cpuset.cpus": "0-4" });
  expect(await statusOf()).toMatchObject({ enforced: false, reason: "CpusUnavailable" });
  await expect(agent.apply(holder)).rejects.toThrow("CPUs 5 are offline");
});

describe("a lost record", () => {
  test("keeps its pod's CPUs exclusive, while other grants come and go", async () => {
    machine.claims = [claim("other", [grant(0, "2-3")])];
    Object.assign(holder, { mayLackRecord: true });
    agent = restart();
    await agent.resync();
    const late = machine.run("late");
    await agent.adjust({ ...late, containers: [] }, late.containers[0]);
    expect([cpusOf("web"), cpusOf("late"), cpusOf("db", "app")]).toEqual(["0-1,6-7", "0-1,6-7", "4-5"]);
    machine.claims = [];
    await agent.resync();
    expect([cpusOf("web"), cpusOf("db", "app"), machine.readPod("db", "cpu.max")]).toEqual(["0-3,6-7", "4-5", "max"]);
    machine.pods.splice(machine.pods.indexOf(holder), 1);
    await agent.resync();
    expect([cpusOf("web"), cpusOf("late")]).toEqual(["0-7", "0-7"]);
  });

  test("does not keep its pod from being told of an intruder", async () => {
    Object.assign(holder, { mayLackRecord: true });
    machine.claims = [];
    machine.run("late");
    await restart().resync();
    expect([cpusOf("late"), events()]).toEqual(["0-3,6-7", ["EnforcedLate late", "EnforcedLate db"]]);
  });

  test("is rebuilt with the CPUs that its pod has, even if they are now reserved", async () => {
    const resource = machine.resource({ systemReserved: "0,4-7" });
    await resource.discover(allocations());
    const lost = { ...holder.claims[0], grants: [grant(1, 2)] };
    expect(resource.recover(lost, [holder], allocations())).toEqual([{ cpuset: "4-5" }]);
  });

  test.each([
    ["the next agent", () => restart().resync()],
    ["a cleanup", () => restart({ enabled: false }).cleanUp()],
  ])("with the list of overridden cgroups emptied too, %s gives the CPUs back", async (_who, act) => {
    Object.assign(machine, { claims: [], pods: machine.pods.filter((pod) => pod !== holder) });
    writeFileSync(join(machine.stateDir, "cpu/cpuset.cpus.json"), "");
    await act();
    expect([cpusOf("web"), machine.told["kubepods-podweb.slice AllowedCPUs"]]).toEqual(["0-7", []]);
  });
});

describe("systemd", () => {
  const SCOPE = `${POD}/db-app.scope`;

  test("is not called for values that it has, by this agent or the next", async () => {
    machine.calls.length = 0;
    await agent.resync();
    await restart().resync();
    expect(machine.calls).toEqual([]);
  });

  test("gets a container's true memory limit with any other value, and before any slice is touched", async () => {
    machine.cgroup(SCOPE, { "memory.max": 2 ** 27 }).calls.length = 0;
    machine.told["db-app.scope MemoryMax"] = 2n ** 25n;
    await restart({ enabled: false }).resync();
    expect(machine.told["db-app.scope MemoryMax"]).toBe(2n ** 27n);
    expect(machine.calls.slice(0, 2)).toEqual(["db-app.scope", "db-proxy.scope"]);
  });

  test("may fail for one unit without delaying any value or any other unit, and is told later", async () => {
    const { set } = machine.systemd;
    machine.systemd.set = (unit, properties) =>
      unit.includes("web") ? Promise.reject(new Error("no reply")) : set(unit, properties);
    machine.run("zebra");
    // The fake kernel does not narrow a container's set with its pod's.
    holder.containers.pop();
    const second = machine.run("cache", [claim("cache", [grant(0, "2-3")])]);
    machine.cgroup("kubepods.slice/kubepods-podcache.slice", { "cpu.max": "70000 100000" });
    expect(await statusOf(second)).toMatchObject({ enforced: true });
    expect([cpusOf("web"), machine.readPod("cache", "cpu.max")]).toEqual(["0-1,6-7", "max"]);
    expect(machine.told["kubepods-podzebra.slice AllowedCPUs"]).toEqual([0, 1, 6, 7]);
    machine.systemd.set = set;
    await expect
      .poll(() => machine.told["kubepods-podweb.slice AllowedCPUs"], { timeout: 30_000 })
      .toEqual([0, 1, 6, 7]);
  });

  test("that hangs delays no value, and what it has not heard of stays listed", async () => {
    const listed = () => Object.keys(JSON.parse(readFileSync(join(machine.stateDir, "cpu/cpu.max.json"), "utf8")));
    const { get } = machine.systemd;
    let answer: () => void;
    const answered = new Promise<void>((resolve) => {
      answer = resolve;
    });
    onTestFinished(() => answer());
    machine.systemd.get = (...question) => answered.then(() => get(...question));
    machine.claims = [];
    await agent.pass();
    expect([cpusOf("web"), machine.readPod("db", "cpu.max"), listed()]).toEqual(["0-7", "70000", [POD, SCOPE]]);
    machine.run("cache", [claim("cache", [grant(0, "2-3")])]);
    await agent.pass();
    expect(cpusOf("web")).toBe("0-1,4-7");
    answer();
    await agent.resync();
    expect(listed().filter((path) => path.startsWith(POD))).toEqual([]);
  });

  test("that keeps failing for one unit is told of another at once", async () => {
    const { set } = machine.systemd;
    machine.systemd.set = (unit, properties) =>
      unit.includes("web") ? Promise.reject(new Error("no reply")) : set(unit, properties);
    machine.run("cache", [claim("cache", [grant(0, "2-3")])]);
    // Enough failures for the longest wait before a retry.
    for (let round = 0; round < 8; round++) await agent.resync();
    machine.run("zebra");
    await agent.pass();
    await expect.poll(() => machine.told["kubepods-podzebra.slice AllowedCPUs"], { timeout: 10_000 }).toBeDefined();
  });

  /** As at a reload, or when kubelet sets another property of the unit. */
  function rewriteBeforeItIsTold(path, files) {
    const { get } = machine.systemd;
    machine.systemd.get = (unit, property) => {
      if (path.endsWith(unit)) {
        machine.systemd.get = get;
        machine.cgroup(path, files);
      }
      return get(unit, property);
    };
  }

  test.each([
    ["its old value", "no drift", "0-3,6-7", []],
    ["a value that it never had", "drift", "0", ["DriftRepaired web"]],
  ])("that seems to write %s before it hears of a new one is corrected, and that is %s", async (_, __, cpus, drift) => {
    holder.containers.pop();
    machine.run("cache", [claim("cache", [grant(0, "2-3")])]).containers.pop();
    rewriteBeforeItIsTold(WEB, { "cpuset.cpus": cpus });
    await agent.pass();
    await expect.poll(() => machine.told["kubepods-podweb.slice AllowedCPUs"], SOON).toEqual([0, 1, 6, 7]);
    await agent.resync();
    expect([cpusOf("web"), events().filter((event) => event.startsWith("Drift"))]).toEqual(["0-1,6-7", drift]);
  });

  test("that writes our value again before it hears that we gave it back does not get to keep it", async () => {
    rewriteBeforeItIsTold(WEB, { "cpuset.cpus": "0-3,6-7" });
    await restart({ enabled: false }).cleanUp();
    expect([cpusOf("web"), machine.told["kubepods-podweb.slice AllowedCPUs"]]).toEqual(["0-7", []]);
  });

  test("is asked once for each property of a unit", async () => {
    const get = vi.spyOn(machine.systemd, "get");
    machine.run("zebra");
    await agent.resync();
    const asked = get.mock.calls.map((question) => question.join(" "));
    expect(asked).toContain("kubepods-podzebra.slice AllowedCPUs");
    expect(asked).toEqual([...new Set(asked)]);
  });
});

test("requireRequests refuses a pod that joins a claim, and none that has run, even before a reboot", async () => {
  agent = restart({ requireRequests: undefined });
  const waiting = (isNew) => ({ ...holder, containers: [], isNew });
  await expect(agent.apply(waiting(true))).rejects.toThrow("set resources.requests.cpu to 2");
  await agent.apply(waiting(false));
  expect(await statusOf()).toMatchObject({ enforced: true, reason: "GrantAboveRequest" });
});

test("once the last claim has gone, a set that another program gives a pod is left alone", async () => {
  Object.assign(machine, { claims: [], pods: machine.pods.filter((pod) => pod !== holder) });
  await agent.resync();
  expect([cpusOf("web"), readdirSync(join(machine.stateDir, "cpu"))]).toEqual(["0-7", []]);
  machine.cgroup(WEB, { "cpuset.cpus": "1" });
  await agent.resync();
  await restart().resync();
  expect(cpusOf("web")).toBe("1");
});

test("the reads of a resync grow with the pods, and not with pods times holders", async () => {
  const readsWith = async (holders) => {
    machine = new Machine().usual().cgroup("kubepods.slice", { "cpuset.cpus": "0-63" });
    for (let n = 1; n <= holders; n++) {
      machine.run(`holder${n}`, [claim(`holder${n}`, [grant(0, `${n}`)])]);
      for (const name of ["a", "b", "c"]) machine.run(`${name}${n}`);
    }
    agent = restart();
    await agent.resync();
    await agent.resync();
    readFileSync.mockClear();
    await agent.resync();
    return readFileSync.mock.calls.length;
  };
  const [few, many] = [await readsWith(5), await readsWith(20)];
  expect(few).toBeGreaterThan(20);
  expect(many).toBeLessThanOrEqual(4 * few);
});

test("isolated CPUs are granted only on request, and are never the shared core", async () => {
  machine.write("devices/system/cpu", { isolated: "0-1,6-7" });
  const offered = async (settings) => {
    const { devices, findings } = await machine.resource(settings).discover(allocations());
    return [
      ...devices.map(({ name, capacities }) => `${name} ${capacities.cpus.allocatable}`),
      ...findings.map(({ reason }) => reason),
    ];
  };
  expect(await offered({})).toEqual(["cpu-1 2", "IsolatedCpusWithheld"]);
  expect(await offered({ grantIsolated: true })).toEqual(["cpu-0 2", "cpu-1 4"]);
});

test.each([
  ["the setting is turned off", "CpusDisabled", () => restart({ enabled: false })],
  ["kubelet takes over", "CpuManagerStatic", () => Object.assign(machine, { kubeletOwnsCpus: true }) && restart()],
])(
  "when %s, the next agent gives back every CPU and quota, and touches nothing again",
  async (_when, reason, start) => {
    agent = start();
    await agent.resync();
    expect([cpusOf("web"), cpusOf("db", "app"), cpusOf("db", "proxy")]).toEqual(["0-7", "0-7", "0-7"]);
    expect([machine.readPod("db", "cpu.max"), machine.readPod("db", "cpu.max", "app")]).toEqual(["70000", "50000"]);
    expect(await statusOf()).toMatchObject({ enforced: false, reason });
    await agent.apply(holder);

    machine.cgroup("kubepods.slice/kubepods-podweb.slice", { "cpuset.cpus": "1" });
    await start().resync();
    expect(cpusOf("web")).toBe("1");
  },
);

test("a guarantee that is lost to cpu.enabled states the remedy once", async () => {
  agent = restart({ enabled: false });
  await agent.resync();
  expect(withoutGuarantee(await statusOf()).message.match(/to true/g)).toHaveLength(1);
});
