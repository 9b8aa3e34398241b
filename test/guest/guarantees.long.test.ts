// With deploy/guarantees.yaml. A rollout takes the guest long, so the last test is the one that turns it all off.
import { readFile } from "node:fs/promises";
import { load, loadAll } from "js-yaml";
import { beforeAll, expect, test } from "vitest";
import { cgroupOf } from "../cluster/enforcement/container-cgroup.ts";
import {
  enforcementEvents,
  killAndKeepAway,
  MIB,
  mainOf,
  PRINT_CPUSET,
  PRINT_MEMORY_LIMIT,
  waitEnforced,
} from "../cluster/enforcement/observations.ts";
import { masksOn, otherThreadsOn } from "../harness/core-probe.ts";
import { DISK_CONFIG, diskSettings } from "../harness/disk-load.ts";
import {
  claimTemplate,
  cluster,
  freshNamespace,
  guest,
  onNumaNode,
  repositoryPath,
  request,
} from "../harness/index.ts";
import { GUARANTEES_OFF } from "../harness/test-files.ts";
import { buildProbe, parseResults, waitClaimState } from "../memory-probe/probe.ts";
import { expectHugePageExampleToRun } from "./huge-page-example.ts";
import { NO_MEMORY, pages, SLOW } from "./huge-pages.ts";

const SOON = { timeout: 90_000, interval: 1000 };
const read = (path) => readFile(repositoryPath(path), "utf8");
let image: string;

beforeAll(async () => {
  const { config } = load(await read("deploy/guarantees.yaml"));
  config.bandwidth.interfaces[0].name = "uplink0";
  config.memory.systemReserved = [0, 1].map((numaNode) => ({ numaNode, memory: "512Mi" }));
  config.disk = { devices: [{ ...DISK_CONFIG.devices[0], name: "vdc" }] };
  await cluster.installAgent({
    config: { overrides: [{ nodeSelector: { "kubernetes.io/hostname": guest.name }, ...config }] },
  });
  ({ image } = await buildProbe("guarantees"));
  await cluster.waitDevices(["cpu-1"], guest.name, SLOW);
});

test("the huge page example runs", expectHugePageExampleToRun);

test("after a power cut, a pod runs again on its grants, enforced, with no manual step", async () => {
  const namespace = await freshNamespace();
  const requests = [
    request("heap", "memory", { size: "64Mi" }, onNumaNode(1)),
    pages(1, "16Mi"),
    request("cores", "cpu", { cpus: "2" }, onNumaNode(1)),
    request("nic", "bandwidth", { egress: "10M" }),
    request("io", "disk", { iops: "100" }),
  ];
  const resources = { requests: { cpu: 2, memory: "64Mi" }, limits: { "hugepages-2Mi": "16Mi" } };
  const first = await namespace.runPod(
    "survivor",
    { claims: [claimTemplate("all", requests)], image, container: { resources } },
    SLOW,
  );
  const record = `/var/lib/nodealloc/claims/${(await namespace.claimOf("survivor")).metadata.uid}.json`;
  const before = await guest.readFile(record);

  const logged = (await guest.agentLog()).length;
  await guest.cutPower();
  await guest.boot();

  const containerOf = ({ status }) => status.containerStatuses[0];
  const isBack = (pod) => containerOf(pod).ready && containerOf(pod).containerID !== containerOf(first).containerID;
  await namespace.waitUntil("Pod", "survivor", isBack, SLOW);
  const probes = ["anon anon 16", "file /run/nodealloc/all/pages/hugepages-2Mi/a 16", "above huge 18"];
  const [limit, cpuset, ...results] = (
    await namespace
      .inPod("survivor")
      .sh([PRINT_MEMORY_LIMIT, PRINT_CPUSET, ...probes.map((probe) => `memory-probe ${probe}`)].join("; "))
  ).split("\n");
  expect([Number(limit), cpuset]).toEqual([64 * MIB, "4-5 1"]);
  expect(parseResults(results.join("\n"))).toEqual({
    anon: { N1: 16 },
    file: { N1: 16 },
    above: NO_MEMORY,
  });
  expect(await guest.exec(["tc", "qdisc", "show"])).toMatch(/qdisc tbf 6e61: dev nae\S+ root .*rate 10Mbit/);
  await waitClaimState(namespace, "survivor", "Enforced");
  const others = async () => [...(await otherThreadsOn(guest, [4, 5], first)), ...(await masksOn(guest, [4, 5]))];
  await expect.poll(others, SOON).toEqual([]);
  // The boot has swapped the names of two disks.
  expect((await namespace.waitGuaranteed("survivor", "True", { device: "disk-vdc" })).message).toContain("on vdd");
  const paced = (await diskSettings(guest)).flatMap((line) => /qos:(\S+) enable=1/.exec(line)?.[1] ?? []);
  expect(paced).toEqual([(await guest.readFile("/sys/block/vdd/dev")).trim()]);
  expect(await guest.readFile(record)).toBe(before);
  expect((await guest.agentLog()).slice(logged)).not.toMatch(/a record cannot be used|rebuilt the record/);
});

async function createDatabase(ns) {
  const [template, pod] = loadAll(await read("deploy/examples/database.yaml"));
  const dedicated = { cel: { expression: 'device.attributes["nodealloc.dev"].dedicated' } };
  template.spec.spec.devices.requests.find(({ name }) => name === "memory").exactly.selectors.push(dedicated);
  Object.assign(pod.spec.containers[0], { image, args: undefined });
  pod.spec.containers[0].resources.limits = { cpu: "2" };
  await ns.apply(template, pod);
}

/** Read on the node, which is quicker here than an exec. */
async function kernelOf(ns, name) {
  const cgroup = await cgroupOf(await ns.get("Pod", name));
  const pod = cgroup.replace(/(?<=\.slice)\/[^/]+\.scope.*/, "");
  const files = {
    cpus: `${cgroup}/cpuset.cpus.effective`,
    mems: `${cgroup}/cpuset.mems.effective`,
    quota: `${cgroup}/cpu.max`,
    podQuota: `${pod}/cpu.max`,
    min: `${cgroup}/memory.min`,
    podMin: `${pod}/memory.min`,
    parentMin: `${pod}/../memory.min`,
    parentLow: `${pod}/../memory.low`,
    oomScoreAdj: `/proc/$(head -n 1 ${cgroup}/cgroup.procs)/oom_score_adj`,
  };
  return async () => {
    const lines = (await guest.sh(`cat ${Object.values(files).join(" ")}`)).split("\n");
    return Object.fromEntries(Object.keys(files).map((key, at) => [key, lines[at].split(" ")[0]]));
  };
}

/** The neighbour fills NUMA node 1 if it can, and the database then uses its grant. Returns whether both survive. */
async function bothSurvive(ns) {
  const fill = "taskset -c 6-7 memory-probe filled anon 1100 hold >/tmp/filled 2>&1 & echo $! >/tmp/pid";
  await ns.inPod("neighbour").sh(`rm -f /tmp/filled; ${fill}; until [ -s /tmp/filled ]; do sleep 1; done`);
  expect(parseResults(await ns.inPod("database").sh("memory-probe used anon 900"))).toEqual({ used: { N1: 900 } });
  return (
    (
      await ns
        .inPod("neighbour")
        .tryExec(["sh", "-c", "grep VmRSS /proc/$(cat /tmp/pid)/status && kill $(cat /tmp/pid)"])
    ).code === 0
  );
}

test("the example database keeps its core and its memory against a neighbour, until the guarantees are turned off", async () => {
  const ns = await freshNamespace();
  await ns.runPod("neighbour", { image }, SLOW);
  await createDatabase(ns);
  const config = [{ opaque: { driver: "nodealloc.dev", parameters: { placement: "preferred" } } }];
  const claims = [claimTemplate("near", [request("heap", "memory", { size: "32Mi" }, onNumaNode(1))], { config })];
  await ns.runPod("near", { claims, container: { resources: { requests: { memory: "32Mi" } } } }, SLOW);
  await ns.waitReady("database", SLOW);
  expect((await waitEnforced(ns, "database")).message).toMatch(
    /exclusive CPUs 4-5; 1Gi of memory on NUMA node 1; protected; .* dedicated; /,
  );

  const [database, neighbour, near] = await Promise.all(
    ["database", "neighbour", "near"].map((name) => kernelOf(ns, name)),
  );
  const canTake = async () => (await ns.inPod("neighbour").tryExec(["taskset", "-c", "4-5", "true"])).code === 0;
  const [min, parentLow] = [1024, 1056].map((size) => String(size * MIB));
  // The database is idle, and the grant of `near` is small.
  const parents = { parentLow, parentMin: expect.toSatisfy((bytes) => Number(bytes) <= 64 * MIB) };
  const held = [
    { cpus: "4-5", mems: "1", quota: "max", podQuota: "max", min, podMin: min, ...parents, oomScoreAdj: "-997" },
    expect.objectContaining({ cpus: "0-3,6-7", mems: "0" }),
    expect.objectContaining({ cpus: "6-7", mems: "0-1" }),
  ];
  const kernel = () => Promise.all([database(), neighbour(), near()]);
  await expect.poll(kernel, SOON).toEqual(held);
  expect([await canTake(), await bothSurvive(ns)]).toEqual([false, true]);
  expect(await enforcementEvents(ns, "database")).toEqual([]);

  // With no agent to repair anything, and with its records lost.
  const bringBack = await killAndKeepAway();
  await guest.sh("rm /var/lib/nodealloc/claims/*; systemctl daemon-reload; systemctl is-active dbus");
  await ns.runPod("late", {}, SLOW);
  const late = await kernelOf(ns, "late");
  expect([await kernel(), await late()]).toMatchObject([held, { cpus: "0-3,6-7", mems: "0-1" }]);
  await bringBack();
  await ns.waitEvent("late", /^EnforcedLate: .*NUMA/, SLOW);
  await expect.poll(late, SOON).toMatchObject({ cpus: "0-3,6-7", mems: "0" });
  await ns.waitEvent("database", /^(EnforcedLate|DriftRepaired): /);
  expect(await kernel()).toEqual(held);

  await cluster.installAgent(GUARANTEES_OFF);
  const open = { cpus: "0-7", min: "0", podMin: "0", parentMin: "0", parentLow: "0" };
  const givenBack = [
    { ...open, quota: "200000", podQuota: "200000", oomScoreAdj: expect.stringMatching(/^\d+$/) },
    { cpus: "0-7", mems: "0-1" },
    { cpus: "4-7" },
  ];
  await expect.poll(kernel, SOON).toMatchObject(givenBack);
  expect((await waitEnforced(ns, "database", "False")).reason).toBe("CpusDisabled");
  // The first reload may come before systemd has been told, and bring our values back for a moment. The second may not.
  const reload = () => guest.sh("systemctl daemon-reload; systemctl is-active dbus");
  await reload();
  // Holders are still pinned to their NUMA node, so that setting keeps its file, with nothing left to give back.
  const toGiveBack = () => guest.sh("cd /var/lib/nodealloc; grep -r '' cpu memory");
  await expect.poll(toGiveBack, SOON).toBe("memory/cpuset.mems.json:{}\n");
  await reload();
  expect(await kernel()).toMatchObject(givenBack);
  expect((await ns.list("Pod")).map((pod) => mainOf(pod).restartCount)).toEqual([0, 0, 0, 0]);
  expect([await canTake(), await bothSurvive(ns)]).toEqual([true, false]);
});
