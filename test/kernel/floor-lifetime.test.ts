// Floors are on by default, so a NIC must be as it was whenever no claim has egress on it.
import { mkdir, mkdtemp, rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { describe, expect, onTestFinished, test } from "vitest";
import { hasRelease } from "../harness/release.ts";
import { lab } from "./bandwidth/fixture.ts";
import { claim } from "./bandwidth/lab.ts";
import { start, stop } from "./bandwidth/net.ts";
import { DEVICE, floorClaim, NIC, Wire } from "./bandwidth/wire.ts";

async function open() {
  const wire = await Wire.open(lab, 100);
  onTestFinished(() => wire.close());
  return wire;
}

const uidsOf = ({ spec }) => spec.claims.map(({ uid }) => uid);
const guaranteeOf = async (pod) => Object.values((await lab.status(pod)).guarantees)[0];
const tree = () => lab.node.sh(`tc qdisc show dev ${NIC}`);
const everything = () =>
  lab.node.sh(`tc qdisc show dev ${NIC}; tc class show dev ${NIC}; tc filter show dev ${NIC}
    nft list ruleset; ip link show type ifb`);

async function end(pod) {
  await lab.call("removeFromPod", pod.spec);
  for (const uid of uidsOf(pod)) await lab.call("removeClaim", uid);
}

/** Puts a shell script in front of one of the enforcer's programs. It runs the real one as `real`. */
async function intercept(program: string, script: string) {
  const tools = await mkdtemp(join(lab.dir, "tools-"));
  const real = `real() { PATH=\${PATH#*:} ${program} "$@"; }`;
  await writeFile(join(tools, program), `#!/bin/sh\n${real}\n${script}\n`, { mode: 0o755 });
  await lab.call("setPath", `${tools}:${process.env.PATH}`);
  onTestFinished(() => lab.call("setPath", process.env.PATH));
}

test("with no claim for egress, floors are offered, and no link, qdisc or table so much as flickers", async () => {
  const wire = await open();
  const before = await everything();
  const watch = "ip monitor link & tc monitor & nft monitor & sleep 0.3; echo ready; wait";
  const monitor = await start(lab.node.enter("unshare", "--pid", "--kill-child", "sh", "-c", watch), "ready");
  onTestFinished(() => stop(monitor));
  let seen = "";
  monitor.stdout.on("data", (text) => {
    seen += text;
  });
  expect(await wire.startAgent()).toMatchObject({
    devices: [{ attributes: { egressFloors: true }, capacities: { egress: { guaranteed: true } } }],
    findings: [],
  });
  expect(await lab.call("sweep", [])).toEqual([]);
  await lab.node.sh("ip link add name marker type bridge");
  await expect.poll(() => seen).toContain("marker");
  expect(seen).not.toMatch(/nodealloc|^qdisc|table|: nas/m);

  const pod = await wire.pod(claim({ ingress: "10M" }));
  expect(await guaranteeOf(pod)).toMatchObject({ guaranteed: false, reason: "IngressOnly" });
  expect([await tree(), await lab.node.sh("nft list ruleset")]).toEqual([before.split("\n")[0].concat("\n"), ""]);
});

test.each([
  ["no queue", "", /^qdisc noqueue 0:/],
  ["one queue", "mode tap", /^qdisc \w+ 0: root/],
  ["several queues", "mode tap multi_queue", /^qdisc mq 0: root.*parent :1/s],
  // As after net.core.default_qdisc has changed, which a test cannot do to its host.
  ["a kind that is no longer the default", "mode tap", /^qdisc pfifo 6e60: root/, "root handle 6e60: pfifo"],
])(
  "a NIC with %s has the tree from its first claim to its last, and is then as it was",
  async (_, tap, kind, qdisc) => {
    const wire = await open();
    if (tap) await lab.node.sh(`ip link del ${NIC}; ip tuntap add ${NIC} ${tap}; ip link set ${NIC} up`);
    if (qdisc) await lab.node.sh(`tc qdisc add dev ${NIC} ${qdisc}`);
    await lab.node.sh(`tc qdisc add dev ${NIC} clsact; tc filter add dev ${NIC} egress u32 match u32 0 0 flowid 1:1`);
    const state = async () => `${await everything()}${await lab.node.sh(`tc filter show dev ${NIC} egress`)}`;
    const before = await state();
    expect(before).toMatch(kind);
    await wire.startAgent();
    for (const _round of [1, 2]) {
      const pods = [await wire.pod(floorClaim("10M")), await wire.pod(floorClaim("20M"))];
      await end(pods[0]);
      await wire.startAgent();
      expect(await everything()).toMatch(/htb 6e61: root.*small_segments.*table inet nodealloc.*: nas/s);
      expect(await guaranteeOf(pods[1])).toMatchObject({ guaranteed: true, reason: "Guaranteed" });
      await end(pods[1]);
      expect(await state()).toBe(before);
    }
    expect(await lab.call("sweep", [])).toEqual([]);
  },
);

test("each queue of a multiqueue NIC gets back a kind that is no longer the default", async () => {
  const wire = await open();
  await lab.node.sh(`ip link del ${NIC}; ip tuntap add ${NIC} mode tap multi_queue; ip link set ${NIC} up
    tc qdisc add dev ${NIC} root handle 6e60: mq
    for parent in $(tc qdisc show dev ${NIC} | grep -o 'parent [^ ]*' | cut -d' ' -f2); do
      echo qdisc replace dev ${NIC} parent $parent pfifo
    done | tc -batch -`);
  // The kernel numbers the queues' qdiscs afresh.
  const kinds = async () =>
    (await tree())
      .replace(/pfifo \w+:/g, "pfifo")
      .split("\n")
      .sort();
  const before = await kinds();
  await wire.startAgent();
  const pod = await wire.pod(floorClaim("10M"));
  expect(await tree()).toContain("htb");
  await end(pod);
  expect(await kinds()).toEqual(before);
});

test("a claim that comes while the last one goes has its floor when its pod starts", async () => {
  const wire = await open();
  const before = await everything();
  await wire.startAgent();
  let last = await wire.pod(floorClaim("1M"));
  for (const megabits of [2, 3, 4, 5, 6]) {
    const next = await lab.pod([floorClaim(`${megabits}M`)]);
    const startNext = async () => {
      // Each round starts a few calls further into the removal.
      for (let wait = 2; wait < megabits; wait++) await everything();
      await lab.call("apply", next.spec);
    };
    await Promise.all([end(last), startNext()]);
    expect(await everything()).toMatch(new RegExp(`rate ${megabits}Mbit.*small_segments.*${next.link}.*: nas`, "s"));
    last = next;
  }
  await end(last);
  expect(await everything()).toBe(before);
});

describe("after a crash", () => {
  test.each([
    ["with all in place", "true"],
    ["with only the table", `tc qdisc del dev ${NIC} root; ip link del $(ip -brief link | grep -o '^nas[^ ]*')`],
    ["with the table and the ifb device", `tc qdisc del dev ${NIC} root`],
    ["with a tree that has no classes", `tc qdisc del dev ${NIC} root; tc qdisc add dev ${NIC} root handle 6e61: htb`],
  ])("%s, the next agent completes it for a holder, and removes it once that has gone", async (_, undo) => {
    const wire = await open();
    const before = await everything();
    await wire.startAgent();
    const pod = await wire.pod(floorClaim("10M"));
    await lab.node.sh(undo);
    await wire.startAgent();
    expect(await everything()).toMatch(/rate 10Mbit.*small_segments.*table inet nodealloc/s);
    await lab.node.sh(undo);
    await pod.net.end();
    await wire.startAgent();
    await lab.call("sweep", []);
    expect(await everything()).toBe(before);
  });

  test("during which the holder ended, the tree goes when kubelet unprepares its claim", async () => {
    const wire = await open();
    const before = await everything();
    await wire.startAgent();
    const pod = await wire.pod(floorClaim("10M"));
    expect(await tree()).toContain("htb");
    await pod.net.end();
    await wire.startAgent();
    await lab.call("sweep", uidsOf(pod));
    await lab.call("removeClaim", uidsOf(pod)[0]);
    expect(await everything()).toBe(before);
  });

  test("that lost all files, a holder keeps its floor until it is known again", async () => {
    const wire = await open();
    const before = await everything();
    await wire.startAgent();
    const pod = await wire.pod(floorClaim("10M"));
    const held = await tree();
    await lab.loseCacheFiles();
    await wire.startAgent();
    await lab.call("sweep", uidsOf(pod));
    expect(await tree()).toBe(held);
    expect(await guaranteeOf(pod)).toMatchObject({ guaranteed: true });
    await end(pod);
    expect(await everything()).toBe(before);
  });
});

describe("where the default cannot apply, that is no problem, and a claim has its cap", () => {
  async function expectOnlyCapped(wire: Wire, cause: string) {
    const before = await tree();
    const capped = { reason: "EgressFloorsUnavailable", message: expect.stringContaining(cause) };
    const { devices, findings } = await wire.startAgent();
    expect([devices, findings]).toMatchObject([[{ attributes: { egressFloors: false }, capped }], []]);
    expect(devices[0].capacities.egress.guaranteed).toBeUndefined();
    const pod = await wire.pod(floorClaim("10M", { egressFloor: "" }));
    expect(await lab.status(pod)).toMatchObject({
      enforced: true,
      guarantees: { [DEVICE]: { guaranteed: false, ...capped } },
    });
    expect([await tree(), await lab.node.sh("nft list ruleset")]).toEqual([before, ""]);
    expect(await pod.net.state()).not.toMatch(/overhead|bpf/);
    expect((await wire.startAgent(true)).findings).toMatchObject([capped]);
  }

  test("under another program's qdisc", async () => {
    const wire = await open();
    await lab.node.sh(`tc qdisc add dev ${NIC} root pfifo`);
    await expectOnlyCapped(wire, "another program's pfifo qdisc");
  });

  test("without nftables", async () => {
    const wire = await open();
    await intercept("nft", "echo 'Protocol not supported' >&2; exit 1");
    await expectOnlyCapped(wire, "sch_htb and nf_tables");
  });

  test("when another program takes the NIC from a holder, whose qdisc then outlasts the claim", async () => {
    const wire = await open();
    await wire.startAgent();
    const pod = await wire.pod(floorClaim("10M"));
    await lab.node.sh(`tc qdisc replace dev ${NIC} root handle 5: pfifo`);
    const theirs = await tree();
    await lab.call("apply", pod.spec);
    expect(await lab.status(pod)).toMatchObject({
      enforced: true,
      guarantees: { [DEVICE]: { guaranteed: false, reason: "FloorBlocked" } },
    });
    await end(pod);
    expect(await everything()).toBe(theirs);
  });
});

test("an agent that may not make a namespace for its trial still offers floors", async () => {
  const wire = await open();
  const before = await everything();
  await intercept("unshare", "exit 1");
  expect((await wire.startAgent()).devices).toMatchObject([{ attributes: { egressFloors: true } }]);
  expect(await everything()).toBe(before);
});

test("a NIC that has sent more than the speed that it reports is not slowed to that, after a restart either", async () => {
  const wire = await open();
  const nic = join(lab.dir, "sys/class/net", NIC);
  await mkdir(join(nic, "device"));
  await writeFile(join(nic, "speed"), "20");
  onTestFinished(() => rm(nic, { recursive: true }));
  await lab.call("restart");
  const discovered = async () => (await lab.call("discover")).devices[0];
  expect(await discovered()).toMatchObject({ attributes: { egressFloors: true } });
  const stopSending = await wire.stream(lab.node);
  const capped = {
    reason: "LinkSpeedUnreliable",
    message: expect.stringMatching(/to 20M, but it has sent .*name: wire0, speed/),
  };
  await expect.poll(discovered, { timeout: 30_000, interval: 500 }).toMatchObject({ capped });
  await stopSending();
  await lab.call("restart");
  await lab.call("discover");
  expect(await guaranteeOf(await wire.pod(floorClaim("5M")))).toMatchObject({ guaranteed: false, ...capped });
  expect(await wire.send(lab.node)).toBeGreaterThan(40);
});

test.skipIf(!hasRelease())(
  "an upgrade gives floors to holders that had only caps, on a NIC that is all granted",
  async () => {
    const wire = await open();
    const before = await everything();
    await lab.runVersion("release");
    onTestFinished(() => lab.runVersion("current"));
    await wire.startAgent();
    const pods = [];
    for (const rate of ["54M", "40M"]) pods.push(await wire.pod(floorClaim(rate, { egressFloor: "" })));
    expect(await tree()).not.toContain("htb");
    await lab.runVersion("current");
    expect((await wire.startAgent()).findings).toEqual([]);
    for (const pod of pods) {
      const { repaired, ...status } = await lab.status(pod);
      expect([Boolean(repaired), status]).toMatchObject([
        false,
        { enforced: true, guarantees: { [DEVICE]: { guaranteed: true } } },
      ]);
      await lab.call("apply", pod.spec);
    }
    await wire.flood((await wire.pod()).net, "tcp");
    expect(await wire.send(pods[1].net)).toBeGreaterThan(30);
    for (const pod of pods) await end(pod);
    expect(await everything()).toBe(before);
  },
);
