// On ext4 above LVM, on a disk that QEMU holds to 400 operations a second. A holder of 200 must get four fifths of that
// even while other tests use the machine; `npm run bench -- disk` has the exact figures.
import { readFile } from "node:fs/promises";
import { beforeAll, expect, onTestFinished, test } from "vitest";
import { enforcementEvents, killAndKeepAway } from "../cluster/enforcement/observations.ts";
import { askWhy, usageOf, why } from "../cluster/explain/commands.ts";
import {
  diskPod,
  diskSettings,
  FIO_IN_POD,
  FLOODS,
  flood,
  iopsIn,
  job,
  MIXED_FLOOD,
  mountDisks,
  NAME_DISKS,
  randomReads,
} from "../harness/disk-load.ts";
import { cluster, freshNamespace, guest, repositoryPath, waitFor } from "../harness/index.ts";
import { SLOW } from "./huge-pages.ts";

const SOON = { timeout: 90_000, interval: 500 };
const KEPT = 160;

beforeAll(() => mountDisks(guest));

test("measure-disk.sh finds the disk beneath a volume and its capacity, and leaves nothing behind", async () => {
  await guest.writeFile("/run/measure-disk.sh", await readFile(repositoryPath("deploy/measure-disk.sh"), "utf8"));
  const measure = (...args) => guest.tryExec(["sh", "/run/measure-disk.sh", ...args], SLOW);
  const directory = "/mnt/fast/-a b:c";
  await guest.exec(["mkdir", "-p", directory]);
  const { stdout, stderr } = await measure(directory, "2", "8M");
  const [, name, iops, kibibytes] = /^\{name: (\w+), iops: (\d+), throughput: (\d+)Ki\}\n$/.exec(stdout) ?? [];
  expect(name, stderr).toBe((await guest.sh(`${NAME_DISKS}; echo $fast`)).trim());
  for (const ofTruth of [iops / 400, (kibibytes * 1024) / 40e6]) expect(ofTruth).toSatisfy((x) => x > 0.7 && x < 1.3);
  expect(await guest.exec(["ls", "-A", directory])).toBe("");
  expect(await measure("/run")).toMatchObject({ code: 1, stderr: expect.stringContaining("on no local disk") });
});

test("a holder keeps its floor through floods, which a pod without one does not, and is told when it cannot", async () => {
  const ns = await freshNamespace();
  const running = (options, ...loads) => ({
    ...options,
    script: `trap exit TERM; ${loads.map((load) => `${FIO_IN_POD} ${job(load, 600)} &`).join(" ")} wait`,
  });
  const measured = async (name, load) => iopsIn(await ns.inPod(name).sh(`${FIO_IN_POD} ${job(load, 4)}`, SLOW));
  const flooding = (cgroup, sign) =>
    waitFor("the flood", () => guest.sh(`grep -E '254:(32|48) .*${sign}' /sys/fs/cgroup/${cgroup}/io.stat`), SLOW);
  const cgroupOf = ({ metadata }) => `kubepods.slice/*/*${metadata.uid.replaceAll("-", "_")}.slice`;

  const [noisy] = await Promise.all([
    ns.runPod("noisy", running(diskPod(), FLOODS["Random reads"], FLOODS["Buffered writes"]), SLOW),
    ns.runPod("plain", diskPod(), SLOW),
  ]);
  await flooding(cgroupOf(noisy), "wbytes=[0-9]{7}.* rios=[0-9]{3}");
  // At this pace it takes minutes.
  const reading = "dd if=/mnt/fast/data of=/dev/null bs=4k iflag=direct";
  const reader = await ns.inPod("plain").sh(`${reading} >/dev/null 2>&1 </dev/null & echo $!`);
  const blamed = async () => JSON.parse(await askWhy("plain", "-n", ns.name, "-o", "json")).use.heldBack;
  await expect.poll(blamed, SOON).toContainEqual({ amount: "iops", neighbours: [`${ns.name}/noisy`] });
  await ns.inPod("plain").sh(`kill ${reader}`);
  expect(await measured("plain", randomReads(4))).toBeLessThan(KEPT / 2);
  expect(await diskSettings(guest)).toEqual([]);

  await Promise.all([
    ns.runPod("hopeful", running(diskPod(50, "slow"), randomReads(64, "slow")), SLOW),
    ns.runPod("astray", running(diskPod(20), randomReads(4, "slow")), SLOW),
  ]);
  await ns.runPod("holder", diskPod(200), SLOW);
  await ns.waitGuaranteed("holder", "True", SLOW);
  expect(await measured("holder", randomReads(4))).toBeGreaterThan(KEPT);
  expect((await usageOf(ns)).holder).toMatchObject({
    disk_iops_granted: 200,
    io_wait_seconds_total: expect.any(Number),
    memory_wait_seconds_total: expect.any(Number),
    disk_operations_total: expect.toSatisfy((count) => count > 4 * KEPT),
  });

  const slow = (await guest.sh(`${NAME_DISKS}; echo $slow`)).trim();
  const told = (name, reason) => ns.waitGuaranteed(name, "False", { ...SLOW, reason });
  expect((await told("astray", "IoOnOtherDisk")).message).toContain(`its I/O goes to ${slow}`);
  expect((await told("hopeful", "DiskSlowerThanStated")).message).toMatch(`${slow} delivered 2`);
  expect(await why(ns, "astray", "GuaranteeLost")).toContain(`its I/O goes to ${slow}`);
  expect((await ns.waitGuaranteed("holder")).message).toContain("the counters show its I/O there");
  await Promise.all(["astray", "hopeful"].map((name) => ns.deletePod(name)));

  // Another program takes the slow disk once that has been given back.
  const number = (await guest.readFile(`/sys/block/${slow}/dev`)).trim();
  const ofSlow = async () => (await diskSettings(guest)).filter((line) => line.includes(`:${number} `));
  await expect.poll(ofSlow, SOON).toEqual([]);
  const setQos = (value) => guest.sh(`echo '${number} ${value}' >/sys/fs/cgroup/io.cost.qos`);
  await setQos("enable=1 ctrl=auto");
  onTestFinished(() => setQos("enable=0"));
  const theirs = await ofSlow();

  const bringBack = await killAndKeepAway();
  await guest.sh("systemctl daemon-reload");
  const host = await guest.spawn("disk-flood", ["fio", ...job(randomReads(64), 600).split(" ")]);
  onTestFinished(() => host.stop("KILL"));
  const late = await ns.runPod("late", running(diskPod(), FLOODS["Large direct writes"]), SLOW);
  await flooding(cgroupOf(late), "wbytes=[0-9]{7}");
  await flooding("system.slice", "rios=[0-9]{3}");
  expect(await measured("holder", randomReads(4).replace("randread", "randwrite"))).toBeGreaterThan(KEPT);
  await bringBack();
  await Promise.all([host.stop("KILL"), ...["noisy", "late"].map((name) => ns.deletePod(name))]);
  await guest.sh("rm -f /mnt/fast/flood-*");
  await cluster.waitUntil(
    "NodeAllocation",
    guest.name,
    ({ status }) => /another program/.test(status.findings?.[0]?.message),
    SLOW,
  );

  await expect
    .poll(() => measured("plain", randomReads(4)), { ...SOON, message: "an idle floor is lent" })
    .toBeGreaterThan(280);

  // Each append costs the journal's two writes as well. In the tenth that a fixed pace leaves them, there are 10 to 15.
  await flood(ns.inPod("plain"), MIXED_FLOOD);
  const appends =
    "--filename=/mnt/fast/log-$RANDOM --size=64M --fallocate=none --create_on_open=1 --rw=write --fdatasync=1";
  await expect.poll(() => measured("holder", appends), SOON).toBeGreaterThan(35);
  await ns.deletePod("plain");
  expect(await enforcementEvents(ns, "holder")).toEqual([]);
  await ns.deletePod("holder");
  await expect.poll(() => diskSettings(guest), SOON).toEqual(theirs);
});
