// A neighbour tries to take a holder's CPUs, memory and egress, and those of a plain twin. The guest is emulated, so
// rates are low, and what a pod gets is counted rather than timed.
import { expect, onTestFinished } from "vitest";
import { cgroupOf } from "../cluster/enforcement/container-cgroup.ts";
import { MIB } from "../cluster/enforcement/observations.ts";
import { cluster, guest, waitFor } from "../harness/index.ts";
import { Wire } from "../harness/wire.ts";
import { SLOW } from "./huge-pages.ts";

/** Half of the wire. */
export const EGRESS = "5M";
const CACHED_MIB = 128;
const PORTS = { holder: 5501, plain: 5502, noisy: 5503 };

/** The script of the pod in this role. The server refuses a new pod until it has noticed that the old one is gone. */
export function sending(role) {
  const streams = role === "noisy" ? 16 : 1;
  const send = `iperf3 -c ${Wire.FAR} -p ${PORTS[role]} -C reno -P ${streams} -t 900 -i 0 >/dev/null`;
  const script = `trap exit TERM; for try in $(seq 30); do ${send} && break; sleep 1; done & wait`;
  // In the twin's QoS class, since the twin alone would have the protection that a holder there leaves unused.
  return { script, ...(role === "noisy" && { container: { resources: { requests: { memory: "16Mi" } } } }) };
}

export async function addWire() {
  const wire = await Wire.add(guest, 10);
  onTestFinished(() => wire.remove(), 60_000);
  await Promise.all(Object.values(PORTS).map((port) => wire.serve(port, "-i", "0")));
}

/** With no values but the image and the NIC. */
export async function installForWire() {
  await cluster.installAgent({
    config: { bandwidth: { interfaces: [{ name: Wire.NIC, speed: "10M", numaNode: 1 }] } },
  });
  await cluster.waitDevices(["cpu-1", "memory-1", `nic-${Wire.NIC}`], guest.name, SLOW);
}

/** How many CPUs each may use, and on how many of those the neighbour can run. */
async function contestCpus(ns, names) {
  const usable = async (name) => {
    const tryEach = "for cpu in 0 1 2 3 4 5 6 7; do ! taskset -c $cpu true 2>/dev/null || echo $cpu; done";
    return (await ns.inPod(name).sh(tryEach)).match(/\d/g);
  };
  const [noisy, ...others] = await Promise.all(["noisy", ...names].map(usable));
  return others.map((cpus) => ({ cpus: cpus.length, taken: cpus.filter((cpu) => noisy.includes(cpu)).length }));
}

/** The holes of a file fill the page cache like data. */
const readHoles = (mebibytes) =>
  `rm -f /data; truncate -s ${mebibytes}M /data; exec dd if=/data of=/dev/null bs=1M 2>/dev/null`;

/**
 * The multi-generational LRU stays with one cgroup for as long as that has cold pages, so it is chance whether a
 * neighbour that streams takes anybody else's. The classic LRU takes from all that are not protected.
 */
async function useClassicLru() {
  const SWITCH = "/sys/kernel/mm/lru_gen/enabled";
  const before = await guest.sh(`cat ${SWITCH}; echo n >${SWITCH}`);
  onTestFinished(() => guest.sh(`echo ${before} >${SWITCH}`), 60_000);
}

/** The MiB of its data that each still has in memory, once the neighbour has pushed out half of one's. */
async function contestMemory(ns, names) {
  await useClassicLru();
  const [stats] = await Promise.all([
    Promise.all(names.map(async (name) => `${await cgroupOf(await ns.get("Pod", name))}/memory.stat`)),
    ...names.map((name) => ns.inPod(name).sh(readHoles(CACHED_MIB))),
  ]);
  const cached = async () =>
    (await guest.sh(`sed -n 's/^file //p' ${stats.join(" ")}`)).match(/\d+/g).map((bytes) => Math.round(bytes / MIB));
  expect(Math.min(...(await cached()))).toBeGreaterThanOrEqual(CACHED_MIB);
  await ns.inPod("noisy").sh(`(${readHoles(32_000)}) >/dev/null 2>&1 & echo $! >/tmp/pid`);
  const isHalved = async () => {
    const mebibytes = await cached();
    if (Math.min(...mebibytes) < CACHED_MIB / 2) return true;
    throw new Error(`${names} still have ${mebibytes} MiB`);
  };
  await waitFor("the neighbour to take memory", isHalved, { ...SLOW, intervalMs: 1500 });
  // Its cache goes too, so that in a later contest the others can read their data before memory is short.
  await ns.inPod("noisy").sh("kill $(cat /tmp/pid); rm /data");
  return cached();
}

const HOLDERS_SHARE = 0.45;

/**
 * Each role's share of the next 4 MiB that arrive beyond the wire. While the emulator stalls the holder, its floor is lent,
 * so it gets three tries. Without a floor it has less than half of that share in each.
 */
async function contestWire(tries = 3) {
  const received = async () => {
    const sockets = await guest.sh("ss -N far -HtinO state established");
    return Object.values(PORTS).map((port) =>
      [...sockets.matchAll(new RegExp(`:${port} .*bytes_received:(\\d+)`, "g"))].reduce((sum, [, n]) => sum + +n, 0),
    );
  };
  const allSend = async () => {
    const bytes = await received();
    return bytes.every((each) => each > 20_000) && bytes;
  };
  const before = await waitFor("all three pods to send", allSend, SLOW);
  const shares = async () => {
    const bytes = (await received()).map((each, at) => each - before[at]);
    const total = bytes.reduce((sum, each) => sum + each);
    return total > 4 * MIB && bytes.map((each) => each / total);
  };
  const found = await waitFor("4 MiB to arrive", shares, { ...SLOW, intervalMs: 2000 });
  return found[0] < HOLDERS_SHARE && tries > 1 ? contestWire(tries - 1) : found;
}

/** Beside the pods `plain` and `noisy`, which run `sending` too. */
export async function expectOnlyTheHolderToKeep(ns, holder, cpuCount) {
  const names = [holder, "plain"];
  const [cpus, shares] = await Promise.all([contestCpus(ns, names), contestWire()]);
  const cached = await contestMemory(ns, names);
  const above = (least) => expect.toSatisfy((value) => value >= least, `at least ${least}`);
  const below = (most) => expect.toSatisfy((value) => value < most, `below ${most}`);
  expect(names.map((_, at) => ({ ...cpus[at], share: shares[at], cached: cached[at] }))).toEqual([
    { cpus: cpuCount, taken: 0, share: above(HOLDERS_SHARE), cached: above(CACHED_MIB) },
    { cpus: 8 - cpuCount, taken: 8 - cpuCount, share: below(0.2), cached: below(CACHED_MIB / 2) },
  ]);
}
