// On a wire of 100M. Rates are in Mbit/s, and the bounds leave room for a busy machine.
import { rm } from "node:fs/promises";
import { join } from "node:path";
import { describe, expect, onTestFinished, test } from "vitest";
import { EGRESS_LIMIT } from "../../src/resources/bandwidth/caps.ts";
import { segmenterName } from "../../src/resources/bandwidth/link-names.ts";
import { lab } from "./bandwidth/fixture.ts";
import { floorClaim, NIC, Wire } from "./bandwidth/wire.ts";

const HELD = 30;
const SOON = { timeout: 30_000, interval: 500 };

async function open(path?, family?) {
  const wire = await Wire.open(lab, 100, path, family);
  onTestFinished(() => wire.close());
  await wire.startAgent(true);
  return wire;
}

const tree = () => lab.node.sh(`tc qdisc show dev ${NIC}; tc class show dev ${NIC}`);
const rules = () => lab.node.sh("nft list ruleset");
const floorRates = async () =>
  [...(await tree()).matchAll(/htb 6e61:\w\w+ .*? rate (\w+)/g)].map(([, rate]) => rate).sort();
const statusAfterSending = (wire, pod) => () => wire.send(pod.net, { omit: 0 }).then(() => lab.status(pod));

describe("a floor of 40M holds against a pod without a claim", () => {
  test("and with floors off, the same pod loses most of it", async () => {
    const wire = await open();
    const pod = await wire.pod(floorClaim("40M"));
    await wire.flood((await wire.pod()).net, "tcp");
    expect(await wire.send(pod.net)).toBeGreaterThan(HELD);
    await wire.startAgent(false);
    await lab.call("sweep", [pod.spec.claims[0].uid]);
    expect(await wire.send(pod.net)).toBeLessThan(HELD * 0.7);
  });

  test.each([
    ["routed", 6],
    ["bridged", 4],
    ["bridged", 6],
    ["snat", 4],
    ["vxlan", 4],
    ["vxlan", 6],
  ])("%s over IPv%i, and the counters say so", async (path, family) => {
    const wire = await open(path, family);
    const pod = await wire.pod(floorClaim("40M"));
    await wire.flood((await wire.pod()).net, "udp");
    expect(await wire.send(pod.net)).toBeGreaterThan(HELD);
    const message = expect.stringContaining('floor of 40M on "wire0", and the counters confirm it');
    await expect.poll(() => lab.status(pod), SOON).toMatchObject({ enforced: true, reason: "ShapedOnHost", message });
  });
});

test("it holds against the node itself, also one that gives its packets the pod's class or none", async () => {
  const wire = await open();
  const pod = await wire.pod(floorClaim("40M"));
  // Stands in for SO_PRIORITY, which iperf3 cannot set. Class 0 is htb's way past every class.
  const spoof = 'meta priority set numgen inc mod 2 map { 0 : "6e61:0", 1 : "6e61:10" }';
  await lab.node.sh(`nft 'table inet spoof { chain out { type filter hook output priority 0; ${spoof}; }; }'`);
  await wire.flood(lab.node, "udp");
  expect(await wire.send(pod.net)).toBeGreaterThan(HELD);
});

test("with every bit granted and flooded, the node still sends", async () => {
  const wire = await open();
  await wire.flood((await wire.pod(floorClaim("94M"))).net, "udp");
  expect(await wire.send(lab.node, { seconds: 2 })).toBeGreaterThan(1);
});

test("what a firewall rule or a CNI's filter drops is still dropped, whenever the filter came", async () => {
  const wire = await open();
  const pod = await wire.pod(floorClaim("40M"));
  await lab.node.sh("ip link add name void type ifb");
  await wire.far.sh("nft 'table inet t { chain in { type filter hook input priority 0; udp dport 9 counter; }; }'");
  const arrives = async () => {
    const count = async () => /packets (\d+)/.exec(await wire.far.sh("nft list table inet t"))[1];
    const before = await count();
    // The second datagram follows the same queues, and its answer shows that the first is no longer on its way.
    await pod.net.sh(`bash -c 'echo >/dev/udp/${wire.address}/9; ! echo >/dev/tcp/${wire.address}/1' 2>/dev/null`);
    return (await count()) !== before;
  };
  expect(await arrives()).toBe(true);
  await lab.node.sh("nft 'table inet fw { chain f { type filter hook forward priority 0; udp dport 9 drop; }; }'");
  expect(await arrives()).toBe(false);
  await lab.node.sh("nft delete table inet fw");
  const drop = "protocol ip u32 match ip protocol 17 0xff action mirred egress redirect dev void";
  for (const pref of ["pref 1", ""]) {
    await lab.node.sh(`tc filter add dev ${pod.link} ingress ${pref} ${drop}`);
    await lab.status(pod);
    expect(await arrives()).toBe(false);
    await lab.node.sh(`tc filter del dev ${pod.link} ingress`);
    await lab.status(pod);
  }
});

test("pods on one claim share one class, and each class goes with its last pod", async () => {
  const wire = await open();
  const shared = floorClaim("20M");
  const pods = [await wire.pod(shared), await wire.pod(shared), await wire.pod(floorClaim("5M"), floorClaim("2M"))];
  const left = [await floorRates()];
  for (const pod of pods) left.push(await lab.call("removeFromPod", pod.spec).then(floorRates));
  expect(left).toEqual([["20Mbit", "7Mbit"], ["20Mbit", "7Mbit"], ["7Mbit"], []]);
});

test("an unprepared claim leaves its pod's class, and the last one takes the class and the pod's entry along", async () => {
  const wire = await open();
  const claims = [floorClaim("5M"), floorClaim("2M")];
  await wire.pod(floorClaim("1M"));
  const pod = await wire.pod(...claims);
  expect(await rules()).toContain(pod.link);
  const left = [];
  for (const { uid } of claims) left.push(await lab.call("removeClaim", uid).then(floorRates));
  expect(left).toEqual([["1Mbit", "2Mbit"], ["1Mbit"]]);
  expect(await rules()).not.toContain(pod.link);
  expect(await tree()).toMatch(/htb 6e61:2 .* rate 92Mbit/);
});

test("borrowing follows the claim and then the annotation, and a wrong value leaves the last good one", async () => {
  const wire = await open();
  const pod = await wire.pod(floorClaim("10M", { egressLimit: "30000000", maxEgressLimit: "60000000" }));
  const annotated = async (annotations) =>
    (await lab.call("readBack", { ...pod.spec, annotations })).values().next().value;
  const cap = (rate) => ({ enforced: true, message: expect.stringMatching(`^egress ${rate} is capped.*floor of 10M`) });
  expect(await wire.send(pod.net)).toSatisfy((rate) => rate > 20 && rate < 31);
  expect(await annotated({ [EGRESS_LIMIT]: "60M" })).toMatchObject({ ...cap("60M"), repaired: false });
  expect(await wire.send(pod.net)).toSatisfy((rate) => rate > 40 && rate < 62);

  for (const wrong of ["61M", "61M", "5M", "fast"])
    expect(await annotated({ [EGRESS_LIMIT]: wrong })).toMatchObject(cap("60M"));
  expect(
    (await lab.call("events")).map(({ reason, message }) => `${reason} ${message.replace(/.*capped at 60M: /, "")}`),
  ).toEqual([
    "EgressLimitRefused 61M is above the DeviceClass's maxEgressLimit of 60M",
    "EgressLimitRefused 5M is below the 10M of egress that is granted",
    expect.stringContaining('EgressLimitRefused "fast" is not a quantity'),
  ]);
  // A new agent has not seen the pod yet.
  await wire.startAgent(true);
  expect([await annotated(undefined), await annotated({})]).toMatchObject([cap("60M"), cap("30M")]);
});

describe("the status says when the floor does not hold", () => {
  test("because the traffic leaves by another NIC, and not because it stays on the node", async () => {
    const wire = await open();
    const [pod, neighbour] = [await wire.pod(floorClaim("40M")), await wire.pod()];
    const local = await neighbour.net.address();
    await pod.net.sh(`bash -c 'for n in $(seq 600); do printf %1400s >/dev/udp/${local}/9; done' 2>/dev/null || true`);
    await expect
      .poll(statusAfterSending(wire, pod), SOON)
      .toMatchObject({ message: expect.stringContaining("counters confirm") });

    await lab.node.sh(
      "ip link add link uplink name other up type macvlan; ip route add 10.3.0.9 dev other; ip neigh add 10.3.0.9 lladdr 02:00:00:00:00:09 dev other",
    );
    const sendAstray = () => pod.net.sh("bash -c 'for n in $(seq 600); do printf %1400s >/dev/udp/10.3.0.9/9; done'");
    await expect
      .poll(() => sendAstray().then(() => lab.status(pod)), SOON)
      .toMatchObject({ enforced: false, reason: "FloorBypassed", message: expect.stringContaining("another NIC") });
    // That is no reason to keep its next container from starting, and it ends with the cause.
    await lab.call("apply", pod.spec);
    await expect.poll(statusAfterSending(wire, pod), SOON).toMatchObject({ enforced: true });
  });

  test("because eBPF routes it past netfilter", async () => {
    const wire = await open();
    const pod = await wire.pod(floorClaim("40M"));
    await lab.tcx(pod.link, "ingress", "forward", NIC);
    await expect
      .poll(statusAfterSending(wire, pod), SOON)
      .toMatchObject({ reason: "FloorBypassed", message: expect.stringContaining("netfilter") });
  });
});

test.each([
  "nft flush ruleset",
  "nft flush chain inet nodealloc classify",
  "nft flush map inet nodealloc links",
  `tc qdisc del dev ${NIC} root`,
  `tc filter del dev ${NIC} parent 6e61:`,
  `ip link del ${segmenterName(NIC)}`,
  `tc class change dev ${NIC} classid 6e61:10 htb rate 1mbit`,
  `tc class change dev ${NIC} classid 6e61:10 htb rate 39999kbit ceil 94mbit`,
])("after `%s` the floor is put back, and that is reported once", async (command) => {
  const wire = await open();
  const pod = await wire.pod(floorClaim("40M"));
  // The kernel numbers a new leaf qdisc afresh, and lists qdiscs by a hash of that number.
  const state = async () => [
    (await tree())
      .replace(/\b[89a-f]\w{3}:|refcnt \d+|stat \d+/g, "")
      .split("\n")
      .sort(),
    (await lab.node.sh(`tc filter show dev ${NIC}`)).match(/Redirect to device \S+/g),
    (await rules()).replace(/counter packets.*/g, ""),
  ];
  const before = await state();
  await lab.node.sh(command);
  await expect.poll(() => lab.status(pod), SOON).toMatchObject({ enforced: true, repaired: true });
  expect([await state(), (await lab.status(pod)).repaired]).toEqual([before, undefined]);
});

test("where the filter for small segments cannot be loaded, floors and caps go on, and a finding says why", async () => {
  const wire = await Wire.open(lab, 100);
  onTestFinished(() => wire.close());
  // tc reads the program from a file there.
  await lab.inEnforcer("mount -t tmpfs -o ro none /dev/shm");
  onTestFinished(() => lab.inEnforcer("umount /dev/shm"));
  expect(await wire.startAgent(true)).toMatchObject({
    devices: [{ attributes: { egressFloors: true } }],
    findings: [{ reason: "SmallSegmentsUncounted", message: expect.stringContaining("read-only") }],
  });
  const pod = await wire.pod(floorClaim("40M"));
  await wire.startAgent(true);
  expect(await lab.status(pod)).toSatisfy(({ enforced, repaired }) => enforced && !repaired);
});

test("a filter whose device is gone is not left to drop packets, even if no new one can be loaded", async () => {
  const wire = await open();
  await wire.pod(floorClaim("40M"));
  await lab.inEnforcer("mount -t tmpfs -o ro none /dev/shm");
  onTestFinished(() => lab.inEnforcer("umount /dev/shm"));
  await lab.node.sh(`ip link del ${segmenterName(NIC)}`);
  expect((await wire.startAgent(true)).findings).toMatchObject([{ reason: "SmallSegmentsUncounted" }]);
  expect(await lab.node.sh(`tc filter show dev ${NIC}`)).toBe("");
});

test("a renamed NIC is given back, and another program's link with a name like ours stays", async () => {
  const wire = await Wire.open(lab, 100);
  onTestFinished(() => wire.close());
  await lab.node.sh("ip link add name nas02420a000001 type bridge");
  const untouched = await lab.node.state();
  await wire.startAgent(true);
  const pod = await wire.pod(floorClaim("40M"));
  await lab.node.sh(`ip link set ${NIC} down; ip link set ${NIC} name renamed`);
  await rm(join(lab.dir, "sys/class/net", NIC), { recursive: true });
  await lab.call("discover");
  expect(await lab.node.sh("tc qdisc show dev renamed")).not.toContain("htb");
  await lab.call("sweep", []);
  await lab.node.sh(`ip link set renamed name ${NIC} up; ip link delete ${pod.link}`);
  expect([await lab.node.state(), await rules()]).toEqual([untouched, ""]);
});

test("a floor outlasts a fall of the NIC's capacity below it", async () => {
  const wire = await open();
  const pod = await wire.pod(floorClaim("40M"));
  await lab.call("restart", { settings: { interfaces: [{ name: NIC, speed: "20M", egressFloors: true }] } });
  await lab.call("discover");
  expect(await lab.status(pod)).toSatisfy(({ enforced, repaired }) => enforced && !repaired);
  expect(await tree()).toMatch(/htb 6e61:10 .* rate 40Mbit .*ceil 40Mbit/);
});

test("turning floors off takes all that counts frames out of a running pod, and that is no drift", async () => {
  const wire = await open();
  const pod = await wire.pod(floorClaim("40M"));
  expect(await pod.net.state()).toMatch(/overhead 24.*bpf/s);
  await wire.startAgent(false);
  expect(await lab.status(pod)).toSatisfy(({ enforced, repaired }) => enforced && !repaired);
  expect(await pod.net.state()).not.toMatch(/overhead|clsact|veth-/);
});

test("rates that tc rounds are not taken for drift", async () => {
  const wire = await open();
  const pods = [];
  for (const rate of ["999999", "1077k", "12345677"]) pods.push(await wire.pod(floorClaim(rate)));
  await wire.startAgent(true);
  for (const pod of pods) expect(await lab.status(pod)).toSatisfy(({ enforced, repaired }) => enforced && !repaired);
  expect(await floorRates()).toEqual(["1077Kbit", "12345Kbit", "999992bit"]);
});

test("a new agent changes nothing and reports nothing, and cleanup gives the NIC back as it was", async () => {
  const wire = await Wire.open(lab, 100);
  onTestFinished(() => wire.close());
  const untouched = await tree();
  expect((await wire.startAgent(true)).devices).toMatchObject([{ attributes: { egressFloors: true } }]);
  const pod = await wire.pod(floorClaim("40M"));
  const before = await tree();
  await wire.startAgent(true);
  expect([await tree(), (await lab.status(pod)).repaired]).toEqual([before, undefined]);

  await lab.call("restart");
  expect(await lab.call("sweep", [])).toEqual(
    expect.arrayContaining(['the htb qdisc of "wire0"', "the nftables table inet nodealloc"]),
  );
  expect([await tree(), await rules()]).toEqual([untouched, ""]);
});

test("another program's qdisc is never replaced: the NIC has no floors, and a claim that was granted one is refused", async () => {
  const wire = await open();
  const running = await wire.pod(floorClaim("40M"));
  await lab.node.sh(`tc qdisc replace dev ${NIC} root handle 5: pfifo`);
  const theirs = await tree();
  await expect.poll(() => lab.status(running), SOON).toMatchObject({ enforced: false, reason: "FloorBlocked" });
  expect(await wire.startAgent(true)).toMatchObject({
    devices: [{ attributes: { egressFloors: false } }],
    findings: [
      { reason: "EgressFloorsUnavailable", message: expect.stringContaining("another program's pfifo qdisc") },
    ],
  });
  await expect(wire.pod(floorClaim("10M"))).rejects.toThrow('egress has no floor on "wire0"');
  expect(await lab.status(await wire.pod(floorClaim("10M", { egressFloor: "" })))).toMatchObject({ enforced: true });
  await lab.call("restart");
  await lab.call("sweep", []);
  expect(await tree()).toBe(theirs);
});
