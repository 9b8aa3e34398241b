import { beforeAll, expect, onTestFinished, test } from "vitest";
import { claim, claimTemplate, cluster, condition, freshNamespace, request, waitFor } from "../harness/index.ts";
import { inAgent as agentContainer, agentNamespace, agentPods } from "./chart/agent-pods.ts";
import { killAndKeepAway, waitEnforced } from "./enforcement/observations.ts";

const STATE = "/var/lib/nodealloc";
const RECORDS = `${STATE}/claims`;
const VALUES = { config: { orphans: { gracePeriod: "5s" } } };
const net = claimTemplate("net", [request("nic", "bandwidth", { egress: "100M" })]);

const status = (holds: (status) => unknown) =>
  cluster.waitUntil("NodeAllocation", "node-a", (object) => object.status && holds(object.status));
const stateOf = (status, uid: string) => status.claims?.find((each) => each.uid === uid)?.state;
const reasonOf = (status, type: string) => condition({ status }, type)?.reason;
const nodeEvent = (reason: string, text = "") =>
  waitFor(`a ${reason} event`, async () =>
    (await cluster.list("Event", { fieldSelector: `reason=${reason},involvedObject.name!=node-b` })).find(
      ({ message }) => message.includes(text),
    ),
  );
const metric = async (name: string) =>
  Number(
    new RegExp(`^${name} (.+)$`, "m").exec(
      await cluster.node.sh("busybox wget -qO- http://127.0.0.1:9477/metrics"),
    )?.[1],
  );
const inAgent = async (...args: string[]) => (await agentContainer()).tryExec(["nodealloc", ...args]);
const shapingLinks = async () =>
  JSON.parse(await cluster.node.exec(["ip", "-j", "link", "show", "type", "ifb"])).filter(({ ifname }) => ifname)
    .length;

async function restartAgent() {
  for (const { metadata } of await agentPods()) await agentNamespace.deletePod(metadata.name);
  await cluster.waitForAgent();
}

async function runWithClaims(ns, names: string[]): Promise<string[]> {
  await Promise.all(names.map((name) => ns.runPod(name, { claims: [net] })));
  const uids = await Promise.all(names.map(async (name) => (await ns.claimOf(name)).metadata.uid));
  await status((now) => uids.every((uid) => stateOf(now, uid) === "Enforced"));
  return uids;
}

beforeAll(async () => {
  await cluster.installAgent(VALUES);
  await cluster.waitDevices(["memory-0", "nic-uplink0"]);
});

test("damaged, missing and foreign records, and then a lost directory, are rebuilt while the pods run on", async () => {
  const ns = await freshNamespace();
  const names = ["empty", "cut", "flipped", "missing", "foreign"];
  const uids = await runWithClaims(ns, names);
  const [empty, cut, flipped, missing, foreign] = uids.map((uid) => `${RECORDS}/${uid}.json`);
  const links = await shapingLinks();

  for (const [damage, copies] of [
    [
      `cp ${empty} ${foreign}; : >${empty}; truncate -s 200 ${cut}; sed -i s/100000000/100000001/ ${flipped}; rm ${missing}`,
      4,
    ],
    [`rm -r ${RECORDS}`, 4],
  ]) {
    await cluster.node.sh(damage);
    await cluster.node.sh("ip link add nae0123456789ab type ifb; echo {} >/run/cdi/nodealloc.dev-claim_stray.json");
    await restartAgent();
    await waitFor("five records to be rebuilt", async () => (await metric("nodealloc_records_rebuilt_total")) === 5);
    await status(
      (now) =>
        reasonOf(now, "Ready") === "AsExpected" &&
        reasonOf(now, "CheckpointIntact") === "AsExpected" &&
        uids.every((uid) => stateOf(now, uid) === "Enforced"),
    );
    expect(
      (await cluster.node.list(`${STATE}/damaged`)).filter((name) => uids.includes(name.split(".")[0])),
    ).toHaveLength(copies);
    expect((await cluster.node.nodealloc(["checkpoint", "verify", STATE])).code).toBe(0);
    await waitFor("the leftover link to go", async () => (await shapingLinks()) === links);
  }
  await nodeEvent("StraysRemoved", "nodealloc.dev-claim_stray.json");
  await nodeEvent("CheckpointDamaged", "has been lost");
  expect(await shapingLinks()).toBe(links);
  for (const name of names)
    expect((await ns.get("Pod", name)).status.containerStatuses[0]).toMatchObject({ restartCount: 0, ready: true });
});

test("records that are damaged or removed under a running agent are written again", async () => {
  const ns = await freshNamespace();
  const paths = (await runWithClaims(ns, ["cut", "missing"])).map((uid) => `${RECORDS}/${uid}.json`);
  const agent = await cluster.node.agentPid();
  await cluster.node.sh(`truncate -s 200 ${paths[0]}; rm ${paths[1]}`);
  for (const path of paths) await nodeEvent("CheckpointDamaged", `${path} cannot be used, and is written again`);
  await waitFor("both records", async () => (await cluster.node.list(RECORDS)).length === 2);
  await waitFor(
    "valid records",
    async () => (await cluster.node.nodealloc(["checkpoint", "verify", STATE])).code === 0,
  );
  expect(await cluster.node.agentPid()).toBe(agent);
});

test("started on a read-only state directory, the agent says so and publishes nothing, and recovers by itself", async () => {
  const ns = await freshNamespace();
  // Read-only as a disk is after an error: the file system itself, and not one mount of it.
  const disk = "/run/state-disk";
  await cluster.node.sh(`mkdir -p ${disk}; mount -t tmpfs disk ${disk}; cp -a ${STATE}/. ${disk}; rm ${disk}/*.sock ${disk}/gate
    mount --bind ${disk} ${STATE}; mount -o remount,ro ${disk}`);
  onTestFinished(async () => {
    await ns.deletePod("web");
    await cluster.node.sh(`umount --lazy ${STATE} ${disk}`);
    await restartAgent();
  });
  await restartAgent();
  const types = ["CheckpointIntact", "EnforcementAvailable", "SlicesPublished"];
  const failing = await status((now) => types.every((type) => reasonOf(now, type) === "WriteFailed"));
  for (const type of types)
    expect(condition(failing, type)).toMatchObject({ status: "False", message: expect.stringContaining("EROFS") });
  await waitFor("the slices to go", async () => (await cluster.devices()).length === 0);
  expect((await inAgent("release", "any")).stderr).toContain("check that the directory is writable");
  await ns.createPod("web", { claims: [net] });

  await cluster.node.sh(`mount -o remount,rw ${disk}`);
  await waitEnforced(ns, "web");
  await status((now) => now.conditions.every((each) => each.status === "True"));
  await waitFor("the control socket", async () => (await inAgent("release", "any")).stderr.includes("no claim"));
});

test("a full disk fails the prepare, shows why, and charges nothing", async () => {
  const ns = await freshNamespace();
  await cluster.waitDevices(["nic-uplink0"]);
  onTestFinished(() => cluster.node.sh(`umount ${RECORDS} 2>/dev/null || true`));
  await cluster.node.sh(`mount -t tmpfs -o size=4k tmpfs ${RECORDS}; echo >${RECORDS}/filler`);
  await ns.createPod("full", { claims: [net] });
  await ns.waitEvent("full", /ENOSPC/);
  await status((now) => reasonOf(now, "CheckpointIntact") === "WriteFailed");
  await cluster.node.sh(`umount ${RECORDS}`);
  await ns.deletePod("full");
  await status((now) => now.devices.find(({ name }) => name === "nic-uplink0").capacity.egress.allocated === "0");
  await runWithClaims(ns, ["later"]);
  await status((now) => reasonOf(now, "CheckpointIntact") === "AsExpected");
});

test("a claim that kubelet has forgotten is shown as an orphan, then released with its links and files", async () => {
  const ns = await freshNamespace();
  const links = await shapingLinks();
  const [uid] = await runWithClaims(ns, ["forgotten"]);
  await cluster.node.kubelet.stop();
  await cluster.node.sh("rm /var/lib/kubelet/dra_manager_state");
  await ns.deletePod("forgotten", { force: true });
  await cluster.node.kubelet.start();

  await nodeEvent("ClaimOrphaned", ns.name);
  await nodeEvent("OrphanReleased", ns.name);
  await status((now) => !stateOf(now, uid) && reasonOf(now, "Ready") === "AsExpected");
  expect(await metric("nodealloc_orphans_released_total")).toBe(1);
  expect([await cluster.node.sh(`find ${STATE} /run/cdi -name '*${uid}*'`), await shapingLinks()]).toEqual(["", links]);
  await cluster.waitDevices(["memory-0", "nic-uplink0"]);
});

test("a link that goes down takes no new claims, and its pod's owner is told three ways", async () => {
  await cluster.node.kubelet.restart({ config: { featureGates: { ResourceHealthStatus: true } } });
  onTestFinished(() => cluster.restore());
  const ns = await freshNamespace();
  // Kubelet 1.34 reports health only for a claim that the pod calls by the claim's own name.
  const claimName = "named";
  await ns.runPod("web", { claims: [claim(claimName, [request("nic", "bandwidth", { egress: "100M" })])] });
  const claimSays = (type: string, value: string) =>
    ns.waitUntil(
      "ResourceClaim",
      claimName,
      ({ status }) => condition({ status: status.devices?.[0] }, type)?.status === value,
    );
  await claimSays("Enforced", "True");

  const [{ link: peer }] = JSON.parse(await cluster.node.exec(["ip", "-j", "link", "show", "uplink0"]));
  onTestFinished(() => cluster.node.exec(["ip", "link", "set", peer, "up"]));
  await cluster.node.exec(["ip", "link", "set", peer, "down"]);
  await ns.waitEvent("web", /DeviceUnhealthy: .*nic-uplink0/);
  await claimSays("Ready", "False");
  await ns.waitUntil(
    "Pod",
    "web",
    ({ status }) => status.containerStatuses[0].allocatedResourcesStatus?.[0].resources?.[0].health === "Unhealthy",
  );
  await waitFor(
    "the NIC to be withdrawn",
    async () => !JSON.stringify(await cluster.devices()).includes("nic-uplink0"),
  );

  await cluster.node.exec(["ip", "link", "set", peer, "up"]);
  await claimSays("Ready", "True");
  await cluster.waitDevices(["memory-0", "nic-uplink0"]);
});

test("a label selects a smaller NIC under a live claim, which is kept and shown", async () => {
  const ns = await freshNamespace();
  const overrides = [{ nodeSelector: { slow: "yes" }, bandwidth: { interfaces: [{ name: "uplink0", speed: "50M" }] } }];
  await cluster.installAgent({ config: { ...VALUES.config, overrides } });
  const [uid] = await runWithClaims(ns, ["web"]);
  onTestFinished(async () => {
    await cluster.kubectl(["label", "node", "node-a", "slow-"]);
    await status((now) => now.devices?.some(({ capacity }) => capacity?.egress?.allocatable === "9400M"));
  });
  await cluster.kubectl(["label", "node", "node-a", "slow=yes"]);

  const { status: now } = await status(
    (now) => now.findings?.some(({ reason }) => reason === "ChangedSinceGranted") && stateOf(now, uid) === "Enforced",
  );
  expect(now.devices.find(({ name }) => name === "nic-uplink0").capacity.egress).toMatchObject({
    allocatable: "47M",
    allocated: "100M",
    free: "0",
  });
});

test("a claim whose record cannot be rebuilt stops saying that it is enforced, until its device is back", async () => {
  const ns = await freshNamespace();
  const overrides = [{ nodeSelector: { unplugged: "yes" }, bandwidth: { interfaces: [] } }];
  await cluster.installAgent({ config: { ...VALUES.config, overrides } });
  const [uid] = await runWithClaims(ns, ["web"]);
  await waitEnforced(ns, "web");
  const plugIn = () => cluster.kubectl(["label", "node", "node-a", "unplugged-"]);
  onTestFinished(async () => {
    await plugIn();
    await cluster.waitDevices(["nic-uplink0"]);
  });

  const letAgentStart = await killAndKeepAway();
  await cluster.node.sh(`rm ${RECORDS}/${uid}.json`);
  await cluster.kubectl(["label", "node", "node-a", "unplugged=yes"]);
  await letAgentStart();
  await ns.waitGuaranteed("web", "False", { reason: "RecordLost" });
  expect(condition({ status: (await ns.claimOf("web")).status.devices[0] }, "Enforced").status).toBe("Unknown");

  await plugIn();
  await waitEnforced(ns, "web");
});

test("[alone] cordon, release and cleanup each refuse what would hurt a running pod, unless forced", async () => {
  const ns = await freshNamespace();
  const links = await shapingLinks();
  const [ending, stuck] = await runWithClaims(ns, ["ending", "stuck", "last"]);

  expect(await inAgent("cordon")).toMatchObject({ code: 0, stdout: "The agent is cordoned.\n" });
  await status((now) => reasonOf(now, "SlicesPublished") === "Cordoned");
  await waitFor("the slices to go", async () => (await cluster.devices()).length === 0);
  await ns.deletePod("ending");
  await status((now) => !stateOf(now, ending));
  expect((await inAgent("uncordon")).code).toBe(0);
  await cluster.waitDevices(["memory-0", "nic-uplink0"]);

  expect(await inAgent("release", stuck)).toMatchObject({
    code: 1,
    stderr: expect.stringContaining(`pod ${ns.name}/stuck still uses it`),
  });
  expect((await inAgent("release", stuck, "--force")).code).toBe(0);
  expect(await cluster.node.exists(`${RECORDS}/${stuck}.json`)).toBe(false);
  expect(await waitEnforced(ns, "stuck", "False")).toMatchObject({ reason: "ReleasedByHand" });
  await nodeEvent("ReleasedByHand", stuck);

  const cleanup = (...flags: string[]) => cluster.node.nodealloc(["cleanup", "--wait", "0", ...flags]);
  expect(await cleanup()).toMatchObject({ code: 1, stderr: expect.stringContaining("an agent is running") });
  onTestFinished(() => cluster.installAgent(VALUES));
  await cluster.uninstallAgent();
  await waitFor("the agent to end", async () => (await cluster.node.agentPids()).length === 0);
  expect(await cleanup()).toMatchObject({ code: 1, stderr: expect.stringContaining(`pod ${ns.name}/last still runs`) });
  expect(await shapingLinks()).toBeGreaterThan(links);
  expect(await cleanup("--force")).toMatchObject({ code: 0 });
  expect([await cluster.node.sh(`find ${STATE} /run/cdi -mindepth 1`), await shapingLinks()]).toEqual(["", links]);
});

test("250 claims at once are prepared, and all given back", async () => {
  const ns = await freshNamespace();
  const claimsOf = (pod) =>
    Array.from({ length: 25 }, (_, index) => claim(`${pod}-part-${index}`, [request("m", "memory", { size: "4Mi" })]));
  const names = Array.from({ length: 10 }, (_, index) => `pod-${index}`);
  await Promise.all(names.map((name) => ns.runPod(name, { claims: claimsOf(name) })));
  await status((now) => now.claims?.filter(({ state }) => state === "Enforced").length === 250);
  expect(await cluster.node.list(RECORDS)).toHaveLength(250);

  await Promise.all(names.map((name) => ns.deletePod(name)));
  await status((now) => now.summary.claims === 0);
  expect(await cluster.node.list(RECORDS)).toEqual([]);
});
