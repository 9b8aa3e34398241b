import { existsSync, rmSync } from "node:fs";
import { join } from "node:path";
import { beforeEach, describe, expect, test, vi } from "vitest";
import { startAgent } from "../../enforcement/testing/engine-rig.ts";
import { allocations } from "../testing/workloads.ts";
import { disk } from "./definition.ts";
import { Machine, writeIoFile } from "./testing/machine.ts";

vi.mock("node:fs/promises", async (original) => {
  const fs = await original();
  const writeFile = async (file, text, ...rest) => writeIoFile(String(file), text) || fs.writeFile(file, text, ...rest);
  return { ...fs, writeFile };
});

let machine: Machine;
beforeEach(() => {
  machine = new Machine();
});
const discover = (...args) => machine.resource(...args).discover(allocations(machine.claims));
const namesOf = ({ devices }) => devices.map(({ name, attributes }) => `${name} ${attributes.id}`);
const setQos = (text) => writeIoFile(join(machine.sysfsDir, "fs/cgroup/io.cost.qos"), text);

describe("discovery", () => {
  test("a disk is published with four fifths of its capacity, its ID and its NUMA node", async () => {
    machine.disk("nvme0n1", "259:0", {
      wwid: `nvme.${"1d0f".repeat(30)}`,
      "device/serial": "vol 01  ",
      "../numa_node": 1,
    });
    const [device] = (await discover([{ name: "nvme0n1", iops: "200k", throughput: "2G", maxPerClaim: 50 }])).devices;
    expect(device).toMatchObject({
      name: "disk-nvme0n1",
      attributes: {
        type: "disk",
        id: expect.stringMatching(/^nvme\.1d0f.{55}$/),
        serial: "vol_01",
        "dra.net/numaNode": 1,
      },
      capacities: {
        iops: { total: 200_000n, allocatable: 160_000n, guaranteed: true, policy: { default: 50n, max: 50n } },
      },
    });
  });

  test.each(["sdb", "/dev/sdb", "sd[b-z]", "second", "wwn-0x5", "/dev/disk/by-id/wwn-*"])(
    "%s names a disk",
    async (name) => {
      machine.link("disk/by-id/wwn-0x5", "sdb");
      const inventory = await discover([{ name }]);
      expect([namesOf(inventory), inventory.findings]).toEqual([["disk-sdb second"], []]);
    },
  );

  test.each([
    ["sdx", "the node has sda, sdb"],
    ["/dev/sda1", "sda1 lies on sda, so name that"],
    ["/dev/mapper/vg-data", "dm-0 lies on sda, sdb, so name that"],
    ["loop0", "io.cost cannot act on loop0, and the node has sda, sdb"],
  ])("%s is no disk, and the finding says so", async (name, advice) => {
    machine.write("block/sda/sda1", { partition: 1 }).write("block/loop0", { dev: "7:0", "mq/0": "" });
    machine.write("block/dm-0", { dev: "253:0", "slaves/sda1": "", "slaves/sdb": "" }).link("mapper/vg-data", "dm-0");
    const message = `disk.devices names "${name}", which is no disk here: ${advice}`;
    expect(await discover([{ name }])).toEqual({ devices: [], findings: [{ reason: "DiskNotFound", message }] });
  });

  test("two paths to one volume keep their names as IDs", async () => {
    machine.disk("sdb", "8:16", { "device/wwid": "first" });
    expect(namesOf(await discover())).toEqual(["disk-sda sda", "disk-sdb sdb"]);
  });

  test.each([
    ["sys/fs/cgroup/cgroup.controllers", "cgroup v1"],
    ["sys/fs/cgroup/io.cost.qos", "no io.cost"],
    ["proc/self/ns/pid", "shares its kernel"],
  ])("without %s nothing is offered, and doctor says why", async (file, why) => {
    rmSync(join(machine.root, file));
    const said = { message: expect.stringContaining(why) };
    expect(await discover()).toMatchObject({ devices: [], findings: [said] });
    expect(await discover([])).toMatchObject({ devices: [], findings: [], notOffered: said });
    expect(disk.nodeChecks(machine).disks()).toMatchObject([said]);
  });
});

describe("floors", () => {
  test("nothing is touched before the first claim on a disk, and all is given back after the last", async () => {
    const resource = machine.resource();
    const agent = startAgent(machine, resource);
    await machine.start("web");
    await agent.resync();
    expect([machine.settings(), existsSync(machine.stateDir)]).toEqual([[], false]);

    const holder = await machine.start("db", resource, 800);
    expect(await agent.statuses(holder)).toMatchObject([
      { enforced: true, message: "a floor of 800 iops on sda", guarantees: { "disk-sda": { guaranteed: true } } },
    ]);
    expect(machine.floorOf(machine.pathOf("db"))).toBeGreaterThanOrEqual(800);
    expect(machine.floorOf("system.slice")).toBeGreaterThanOrEqual(45);
    expect([machine.settings("8:16"), machine.events]).toEqual([[], []]);

    machine.end(holder);
    await agent.resync();
    expect(machine.settings()).toEqual([]);
  });

  test.each(["enable=1 ctrl=auto", "enable=0 ctrl=user rlat=5000"])("another program's %s stays", async (theirs) => {
    const resource = machine.resource();
    const holder = await machine.start("db", resource, 100);
    setQos(`8:0 ${theirs}`);
    const before = machine.settings();
    const agent = startAgent(machine, resource);
    await expect(agent.apply(holder)).rejects.toThrow("another program has set io.cost for sda");
    expect(await agent.statuses(holder)).toMatchObject([{ enforced: false, reason: "DiskFloorNotSet" }]);
    expect(namesOf(await discover())).toEqual(["disk-sdb second"]);
    await agent.cleanUp();
    expect(machine.settings()).toEqual(before);
  });

  test("a controller that someone turns off is turned on again, and the holder is told", async () => {
    const resource = machine.resource();
    const [agent, holder] = [startAgent(machine, resource), await machine.start("db", resource, 100)];
    await agent.resync();
    setQos("8:0 enable=0");
    await agent.statuses(holder);
    expect(machine.floorOf(machine.pathOf("db"))).toBeGreaterThanOrEqual(100);
    expect(machine.events.map(({ reason }) => reason)).toEqual(["DriftRepaired"]);
  });

  test("a grant follows its disk through a reboot that renames it, and keeps the device's name", async () => {
    const entries = [{ name: "sda" }, { name: "sdb", iops: 100 }];
    const holder = await machine.start("db", machine.resource(entries), 500);
    machine.reboot();
    const [status] = await startAgent(machine, machine.resource(entries)).statuses(holder);
    expect(status.guarantees["disk-sda"]).toMatchObject({
      guaranteed: true,
      message: expect.stringContaining("on sdb"),
    });
    expect([machine.floorOf(".", "8:16"), machine.settings("8:0")]).toEqual([900, []]);
    expect(namesOf(await discover(entries))).toEqual([
      expect.stringMatching(/^disk-sda-\w{8} second$/),
      "disk-sda first",
    ]);
  });

  test("those names last until the next boot, so that a lost record can be rebuilt", async () => {
    await machine.start("db", machine.resource(), 500);
    machine.reboot();
    const names = namesOf(await discover());
    machine.claims = [];
    expect(namesOf(await discover())).toEqual(names);
    machine.reboot();
    expect(namesOf(await discover())).toEqual(["disk-sda first", "disk-sdb second"]);
  });

  test.each([
    ["no longer names the disk", [], { enforced: true, guarantees: { "disk-sda": { guaranteed: true } } }],
    ["states less", [{ name: "sda", iops: 500 }], { guarantees: { "disk-sda": { reason: "Overcommitted" } } }],
  ])("a grant outlasts a configuration that %s", async (_, entries, status) => {
    const holder = await machine.start("db", machine.resource(), 500);
    expect(await startAgent(machine, machine.resource(entries)).statuses(holder)).toMatchObject([status]);
  });

  test("a holder whose disk has gone is told", async () => {
    const resource = machine.resource();
    const [agent, holder] = [startAgent(machine, resource), await machine.start("db", resource, 100)];
    await agent.resync();
    rmSync(join(machine.sysfsDir, "block/sda"));
    const [status] = await agent.statuses(holder);
    expect(status).toMatchObject({ enforced: false, message: expect.stringContaining("first, is not attached") });
  });

  test("a holder whose cgroup has no io controller is not enforced", async () => {
    const resource = machine.resource();
    const holder = await machine.start("db", resource, 100);
    rmSync(join(machine.sysfsDir, "fs/cgroup", machine.pathOf("db"), "io.weight"));
    expect(await startAgent(machine, resource).statuses(holder)).toMatchObject([
      { enforced: false, reason: "DiskFloorNotSet" },
    ]);
  });

  test("an agent that cannot read the disks gives no floor back, and goes on with other resources", async () => {
    await machine.start("db", machine.resource(), 100);
    await startAgent(machine, machine.resource()).resync();
    const before = machine.settings();
    machine.write("../dev", { disk: "not a directory" });
    const written = [""];
    const setting = { name: "other", read: () => written.at(-1), write: async (_, value) => written.push(value) };
    const plan = () => ({ valuesFor: () => [], shared: () => [{ setting, path: "/", value: "set", harms: () => [] }] });
    await startAgent(machine, machine.resource(), { name: "other", enforcer: { plan } }).pass();
    expect([machine.settings(), written.at(-1)]).toEqual([before, "set"]);
  });

  test("a holder whose record is lost keeps its floor", async () => {
    const resource = machine.resource();
    const holder = await machine.start("db", resource, 700);
    await machine.start("web");
    await startAgent(machine, resource).resync();
    machine.claims = [];
    machine.pods = machine.pods.map((pod) => (pod === holder ? { ...pod, claims: [], mayLackRecord: true } : pod));
    await startAgent(machine, machine.resource()).resync();
    expect(machine.floorOf(machine.pathOf("db"))).toBeGreaterThanOrEqual(700);
    expect(machine.settings("8:16")).toEqual([]);
  });

  test("usage counts a pod's I/O on the granted disk with a large operation as several", async () => {
    const resource = machine.resource();
    const holder = await machine.start("db", resource, 100);
    const stat = "rbytes=104096 wbytes=8192 rios=1 wios=2 dbytes=0 dios=0";
    machine.cgroup(machine.pathOf("db"), { "io.stat": `8:16 ${stat}\n253:0 8:0 ${stat} cost.usage=2000000` });
    expect((await resource.measure([holder]))[0].figures).toEqual({
      disk_iops_granted: 100,
      disk_operations_total: expect.closeTo(4),
      disk_bytes_total: 112_288,
    });
  });
});
