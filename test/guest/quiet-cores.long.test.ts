// A rollout takes the guest long, so one holder lives through all of it, and the feature is turned off last.
import { expect, onTestFinished, test } from "vitest";
import {
  enforcementEvents,
  killAndKeepAway,
  mainOf,
  resizeMain,
  restartMain,
  UNTIL_TOLD,
} from "../cluster/enforcement/observations.ts";
import {
  hostLoad,
  hostMasks,
  interruptsOn,
  masksOn,
  NIC_STEERING,
  otherThreadsOn,
  PIN_NIC,
} from "../harness/core-probe.ts";
import {
  claimTemplate,
  cluster,
  condition,
  container,
  freshNamespace,
  guest,
  onNumaNode,
  request,
} from "../harness/index.ts";
import { SLOW } from "./huge-pages.ts";

const SOON = { timeout: 90_000, interval: 500 };
const [HOLDER, PAIR] = [
  [4, 5],
  [2, 3],
];
const PARTITIONED = /partition keeps the host's processes off too. Interrupts are kept off, except \d+ .* are kept off/;
const coreOn = (numaNode) => [claimTemplate(`core-${numaNode}`, [request("core", "cpu", {}, onNumaNode(numaNode))])];
const sized = (memory) => ({ requests: { cpu: "2", memory }, limits: { memory } });

async function movableUnderLoad() {
  const before = await interruptsOn(guest, HOLDER);
  await guest.sh(hostLoad(3));
  return (await interruptsOn(guest, HOLDER)).movable - before.movable;
}

/** It balances every second, and each pass prints a line of dashes. */
async function startIrqbalance() {
  await guest.sh("mkdir -p /run/irqbalance");
  const service = await guest.spawn("irqbalance", ["stdbuf", "-oL", "irqbalance", "--debug", "--interval=1"]);
  onTestFinished(() => service.stop());
  const passes = async () => (await service.log()).split(/^-{70,}$/m).length;
  const afterPasses = async (count) => {
    const due = (await passes()) + count;
    await service.until(`to make ${count} passes`, async () => (await passes()) >= due);
  };
  return { service, afterPasses };
}

const setMasks = (masks) =>
  guest.sh(
    Object.entries(masks)
      .map(([file, value]) => `echo ${value} >${file} || true`)
      .join("\n"),
  );

test("nothing else runs on a granted core, whatever happens to its pod or the agent, until that is turned off", async () => {
  const ns = await freshNamespace();
  const atBoot = await hostMasks(guest);
  onTestFinished(() => setMasks(atBoot));
  const messageOf = async (name) => (await ns.guarantees(name))[0]?.message;
  const intruders = async (name, cpus) => otherThreadsOn(guest, cpus, await ns.get("Pod", name));
  const expectAlone = (after) =>
    expect.poll(() => intruders("holder", HOLDER), { ...SOON, message: after }).toEqual([]);
  const canEnter = async (name) => (await ns.inPod(name).tryExec(["taskset", "-c", "4-5", "true"])).code === 0;

  const irqbalance = await startIrqbalance();
  await irqbalance.afterPasses(2);
  // A container that references no claim can be resized.
  const ofHolder = { resources: { ...sized("64Mi"), claims: [] } };
  const pair = [container("main", { resources: { requests: { cpu: "2" } } }), container("second")];
  await Promise.all([
    ns.runPod("holder", { claims: coreOn(1), script: UNTIL_TOLD, container: ofHolder }, SLOW),
    ns.runPod("pair", { claims: coreOn(0), spec: { containers: pair } }, SLOW),
  ]);
  for (const name of ["holder", "pair"]) await expect.poll(() => messageOf(name), SOON).toMatch(PARTITIONED);
  expect([await intruders("holder", HOLDER), await intruders("pair", PAIR)]).toEqual([[], []]);
  expect(await ns.inPod("pair", "second").sh("grep Cpus_allowed_list /proc/self/status")).toContain("\t2-3");

  // Irqbalance has the CPUs on its own list, so it has no cause to undo our work.
  await irqbalance.service.untilPrinted("Banned CPUs: 0000003c");
  await irqbalance.afterPasses(3);
  expect([await masksOn(guest, [...PAIR, ...HOLDER]), await movableUnderLoad()]).toEqual([[], 0]);
  await irqbalance.service.stop();

  let bringBack = await killAndKeepAway();
  await guest.sh("systemctl daemon-reload; systemctl is-active dbus");
  await ns.runPod("late", {}, SLOW);
  expect([await canEnter("late"), await intruders("holder", HOLDER)]).toEqual([false, []]);
  const known = Object.keys(await hostMasks(guest));
  await guest.sh("modprobe ahci");
  onTestFinished(() => guest.sh("rmmod ahci"));
  const appeared = Object.keys(await hostMasks(guest)).filter((file) => !known.includes(file));
  expect([appeared.length, await masksOn(guest, HOLDER)]).toEqual([1, []]);
  await setMasks(atBoot);
  await guest.sh(`${PIN_NIC}; echo ff >${NIC_STEERING}`);
  const meant = { ...(await hostMasks(guest)), [appeared[0]]: "0-7" };
  await bringBack();
  await expect.poll(() => masksOn(guest, HOLDER), SOON).toEqual([]);
  expect(await movableUnderLoad()).toBe(0);

  await restartMain(ns, "holder");
  await expectAlone("a restart");
  await resizeMain(ns, "holder", sized("96Mi"));
  const isResized = (pod) => mainOf(pod).resources.limits.memory === "96Mi" && !condition(pod, "PodResizeInProgress");
  const { metadata } = await ns.waitUntil("Pod", "holder", isResized, SLOW);
  await expectAlone("a resize");
  for (const name of ["holder", "pair", "late"]) expect(await enforcementEvents(ns, name), name).toEqual([]);

  // A sibling that names the same CPUs makes the kernel undo a partition.
  const rival = `$(echo /sys/fs/cgroup/kubepods.slice/*/*${metadata.uid.replaceAll("-", "_")}.slice)/rival`;
  await guest.sh(`mkdir ${rival}; echo 3-5 >${rival}/cpuset.cpus`);
  await expect.poll(() => messageOf("holder"), SOON).toMatch(/processes can, .*"root invalid \(.*not exclusive\)"/);
  await guest.sh(`rmdir ${rival}`);
  await expect.poll(() => messageOf("holder"), SOON).toMatch(PARTITIONED);
  await expectAlone("a repair");

  // Beside a container without a grant, the pair can have no partition, as on an older kernel.
  const debug = { spec: { ephemeralContainers: [container("debug")] } };
  await ns.kubectl(["patch", "pod", "pair", "--subresource=ephemeralcontainers", "--patch", JSON.stringify(debug)]);
  await expect.poll(() => messageOf("pair"), SOON).toMatch(/The host's daemons are kept off/);
  expect(await intruders("pair", PAIR)).toEqual([]);
  expect((await ns.events("pair")).map(({ reason }) => reason)).not.toContain("GuaranteeLost");

  await cluster.installAgent({ config: { cpu: { quietCores: false } } });
  await expect.poll(() => hostMasks(guest), SOON).toEqual(meant);
  await expect.poll(() => messageOf("holder"), SOON).toMatch(/because cpu.quietCores is false/);
  for (const [name, cpus] of Object.entries({ holder: HOLDER, pair: PAIR })) {
    expect(await intruders(name, cpus)).toEqual(expect.arrayContaining(["systemd", "kubelet", "containerd"]));
  }
  expect([await movableUnderLoad(), await canEnter("late")]).toEqual([expect.toSatisfy((count) => count > 50), false]);
  bringBack = await killAndKeepAway();
  await ns.runPod("later", {}, SLOW);
  expect(await canEnter("later")).toBe(true);
  await bringBack();
  expect((await ns.list("Pod")).map((pod) => mainOf(pod).restartCount)).toEqual([1, 0, 0, 0]);
}, 900_000);
