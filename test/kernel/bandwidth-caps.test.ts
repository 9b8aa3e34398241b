import { mkdir, readdir, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { describe, expect, test } from "vitest";
import { hostIfbName } from "../../src/resources/bandwidth/link-names.ts";
import { bothWays, expectBothCapped, expectCapped, lab } from "./bandwidth/fixture.ts";
import { claim } from "./bandwidth/lab.ts";

const both = (rate = "20M") => claim({ egress: rate, ingress: rate });
const onHost = { enforced: true, reason: "ShapedOnHost", message: expect.any(String), guarantees: expect.any(Object) };
const undoInPod = "tc qdisc del dev eth0 root; tc qdisc del dev eth0 clsact; ip link del veth-nodealloc";

async function shapedPod(claims, options?) {
  const pod = await lab.pod(claims, options);
  await lab.call("apply", pod.spec);
  return pod;
}

describe("caps", () => {
  test("hold both ways for IPv4 and IPv6, even when the pod undoes all that it can reach", async () => {
    const pod = await shapedPod([claim({ egress: "20M", ingress: "10M" })]);
    await pod.net.sh(undoInPod);
    for (const family of [4, 6] as const) {
      const [egress, ingress] = await bothWays(pod, family);
      expectCapped(egress, 20);
      expectCapped(ingress, 10);
    }
    expect(await lab.status(pod)).toEqual({ ...onHost, repaired: true });
  });

  test("leave alone a direction that was not asked for", async () => {
    const pod = await shapedPod([claim({ egress: "5M", ingress: "0" })]);
    const [egress, ingress] = await bothWays(pod);
    expectCapped(egress, 5);
    expect(ingress).toBeGreaterThan(25);
  });

  test.each([
    ["10k", 1500, 1250],
    ["1234567", 9000, 154_320],
    ["400G", 1500, 50e9],
    ["1M", 65_000, 125_000],
  ])("of %s at MTU %i are exact, pass a full frame and do not look like drift", async (rate, mtu, bytesPerSecond) => {
    const pod = await shapedPod([both(rate)], { mtu });
    const buckets = JSON.parse(await lab.node.sh("tc -json qdisc")).filter(({ kind }) => kind === "tbf");
    expect(buckets.map(({ options }) => options.rate)).toEqual([bytesPerSecond, bytesPerSecond]);
    expect(buckets[0].options.burst).toBeGreaterThanOrEqual(mtu + 14);
    expect(await lab.status(pod)).toEqual(onHost);
  });

  test("add up a pod's grants and claims, and shrink when one claim goes", async () => {
    const claims = [claim({ egress: "3M" }, { egress: "5M" }), claim({ egress: "16M", ingress: "8M" })];
    const pod = await shapedPod(claims);
    const rates = async (net) => (await net.sh("tc qdisc")).match(/rate \w+/g).sort();
    expect(await rates(lab.node)).toEqual(["rate 24Mbit", "rate 8Mbit"]);
    expect([...(await lab.call("readBack", pod.spec)).values()]).toEqual([onHost, onHost]);

    await lab.call("removeClaim", claims[1].uid);
    expect(await rates(lab.node)).toEqual(["rate 8Mbit"]);
    expect(await rates(pod.net)).toEqual(["rate 8Mbit"]);
    pod.spec.claims = [claims[0]];
    expect(await lab.status(pod)).toEqual(onHost);
  });

  test("are refused for a pod on the host's network, which stays untouched", async () => {
    const { spec } = await lab.pod([both()]);
    const before = await lab.node.state();
    for (const [networkNamespace, pid] of [[], [undefined, lab.node.holder.pid], [lab.node.path, spec.sandbox.pid]]) {
      const pod = { ...spec, sandbox: { ...spec.sandbox, networkNamespace, pid } };
      await expect(lab.call("apply", pod)).rejects.toThrow(/uses hostNetwork/);
    }
    expect(await lab.node.state()).toBe(before);
  });

  test("treat odd names as text", async () => {
    const odd = { ...both(), uid: "x\nlink del uplink #" };
    const pod = await shapedPod([odd], { hostLink: `-a#"$(b)';\\` });
    expect(await lab.status(pod)).toEqual(onHost);
    await lab.call("removeClaim", odd.uid);
    expect(await lab.node.sh("tc qdisc")).not.toMatch(/clsact|tbf/);
    expect(await lab.node.sh("ip link")).toContain("uplink");
  });
});

describe("a shared claim", () => {
  test("has one cap for all its pods, which outlasts the first of them", async () => {
    const shared = both();
    const pods = [await shapedPod([shared]), await shapedPod([shared])];
    const flows = pods.flatMap((pod) => [
      { pod, direction: "egress" },
      { pod, direction: "ingress" },
    ]);
    const [out1, in1, out2, in2] = await lab.rates(...flows);
    expectCapped(out1 + out2, 20);
    expectCapped(in1 + in2, 20);
    for (const pod of pods) expect(await lab.status(pod)).toEqual(onHost);

    await lab.call("removeFromPod", pods[0].spec);
    expect(await lab.status(pods[1])).toEqual(onHost);
  });

  test("cannot also be added to another claim", async () => {
    const shared = both();
    const first = await shapedPod([shared]);
    const second = await lab.pod([shared, both("50M")]);
    const before = await second.net.state();
    await expect(lab.call("apply", second.spec)).rejects.toThrow(/shared with pod lab\/pod-\d+.*other claims/);
    expect(await second.net.state()).toBe(before);
    expect(await lab.status(first)).toEqual(onHost);
  });
});

describe("read-back", () => {
  test("repairs each kind of drift, once", async () => {
    const pod = await shapedPod([both()]);
    const ifb = hostIfbName(pod.spec.claims[0].uid, "egress");
    for (const damage of [
      `tc qdisc change dev ${ifb} root handle 6e61: tbf rate 1gbit burst 50000 limit 62500`,
      `tc qdisc change dev ${ifb} root handle 6e61: tbf rate 20mbit burst 100mb limit 62500`,
      `tc qdisc replace dev ${ifb} root handle 1: pfifo`,
      `ip link set ${ifb} down`,
      `ip link del ${ifb}`,
      `tc filter del dev ${pod.link} egress`,
      `tc filter add dev ${pod.link} ingress pref 65001 protocol all u32 match u32 0 0 flowid 1:1`,
      `tc qdisc del dev ${pod.link} clsact`,
    ]) {
      await lab.node.sh(damage);
      expect(await lab.status(pod), damage).toEqual({ ...onHost, repaired: true });
      expect(await lab.status(pod), damage).toEqual(onHost);
    }
    await pod.net.sh(undoInPod);
    await expectBothCapped(pod, 20);
  });

  test("takes no packet for a bypass that is still on its way from the cap to the pod", async () => {
    const pod = await shapedPod([both()]);
    const local = await pod.net.address();
    const received = async () => Number(await pod.net.sh("awk '/eth0:/ { print $2 }' /proc/net/dev"));
    const before = await received();
    // A slow queue behind the cap holds them up, as a busy CPU does for a moment.
    await lab.node.sh(`tc qdisc add dev ${pod.link} root tbf rate 24kbit burst 1600 limit 10000
      bash -c 'for n in 1 2 3 4 5; do printf %1400s >/dev/udp/${local}/9; done'`);
    while ((await received()) < before + 5 * 1400) expect(await lab.status(pod)).toEqual(onHost);
    expect(await lab.status(pod)).toEqual(onHost);
  });

  test("puts back the reserve inside the pod within ten rounds", async () => {
    const pod = await shapedPod([both()]);
    await pod.net.sh(undoInPod);
    const { results } = await lab.call("measure", "readBack", Array(10).fill(pod.spec));
    expect(results.filter((statuses) => [...statuses.values()][0].repaired)).toHaveLength(1);
    expect((await pod.net.sh("tc qdisc")).match(/tbf/g)).toHaveLength(2);
  });

  test.each([
    "ip link del veth-nodealloc",
    "ip link set veth-nodealloc down",
    "ip link del veth-nodealloc; ip link add veth-nodealloc up type ifb",
  ])("lets the pod receive again in the first round after `%s`", async (damage) => {
    const pod = await shapedPod([both()]);
    await pod.net.sh(damage);
    expect(await lab.status(pod)).toEqual({ ...onHost, repaired: true });
    expectCapped((await lab.rates({ pod, direction: "ingress" }))[0], 20);
  });

  test("follows a raised MTU, and calls that no drift for any pod of the claim", async () => {
    const shared = both("1M");
    const [pod, other] = [await shapedPod([shared]), await shapedPod([shared])];
    await Promise.all([lab.node.sh(`ip link set ${pod.link} mtu 9000`), pod.net.sh("ip link set eth0 mtu 9000")]);
    for (const each of [pod, other, pod]) expect(await lab.status(each)).toEqual(onHost);
    for (const net of [lab.node, pod.net]) {
      const buckets = JSON.parse(await net.sh("tc -json qdisc")).filter(({ kind }) => kind === "tbf");
      expect(buckets.map(({ options }) => options.burst >= 9014)).toEqual([true, true]);
    }
  });

  test("changes nothing after a restart, with its cache files or without, and caps a pod that slipped through", async () => {
    const pod = await shapedPod([both()]);
    await lab.call("restart", { settings: { enabled: false } });
    expect(await lab.status(pod)).toEqual(onHost);
    const notes = join(lab.dir, "state/bandwidth/pods");
    await writeFile(join(notes, (await readdir(notes))[0]), "{");
    await lab.call("restart");
    expect(await lab.status(pod)).toEqual(onHost);
    expect(await lab.status(await lab.pod([both()]))).toEqual({ ...onHost, repaired: true });
  });

  test("finds the pod through its process when the runtime names no namespace", async () => {
    const pod = await lab.pod([both()]);
    pod.spec.sandbox.networkNamespace = undefined;
    expect(await lab.status(pod)).toEqual({ ...onHost, repaired: true });
    await expectBothCapped(pod, 20);
  });

  test("works without a process in the pod, and says so when the namespace is gone", async () => {
    const pod = await lab.pod([both()]);
    pod.spec.sandbox.pid = undefined;
    await lab.call("apply", pod.spec);
    expect(await lab.status(pod)).toEqual(onHost);
    await pod.net.end();
    expect(await lab.status(pod)).toMatchObject({ enforced: false, reason: "ShapingFailed" });
  });

  test("of many pods takes two processes in all", async () => {
    const specs = [];
    for (let count = 0; count < 8; count++) specs.push((await shapedPod([both()])).spec);
    await lab.call("restart");
    const { results, processes } = await lab.call("measure", "readBack", specs);
    expect(results.flatMap((statuses) => [...statuses.values()])).toEqual(specs.map(() => onHost));
    expect(processes).toBe(2);
  });
});

describe("the host's ip and tc, which pods share", () => {
  test("leave a new pod only the two processes in its own namespace", async () => {
    const specs = [];
    for (let count = 0; count < 5; count++) specs.push((await lab.pod([both()])).spec);
    const { processes } = await lab.call("measure", "apply", specs);
    // The host's pair is started once more if its time runs out meanwhile.
    expect(processes).toBeLessThanOrEqual(2 * specs.length + 4);
  });

  test("do not take a new link for an old one of its name", async () => {
    const old = await shapedPod([both()], { hostLink: "reused" });
    expect(await lab.status(old)).toEqual(onHost);
    await lab.node.sh("ip link del reused");
    const pod = await lab.pod([both()], { hostLink: "reused" });
    await lab.node.sh("tc qdisc add dev reused clsact; tc filter add dev reused ingress bpf bytecode '1,6 0 0 0'");
    await lab.call("apply", pod.spec);
    expect(await lab.call("events")).toMatchObject([{ message: expect.stringContaining("another tool's bpf filter") }]);
  });

  test("notice that a link which they have only just made is gone", async () => {
    const pod = await shapedPod([both()]);
    await lab.node.sh(`ip link del ${hostIfbName(pod.spec.claims[0].uid, "egress")}`);
    expect(await lab.status(pod)).toEqual({ ...onHost, repaired: true });
  });
});

describe("nothing is left", () => {
  const removals = {
    "after the pod, then the claim": async (pod, uid) => {
      await lab.call("removeFromPod", pod.spec);
      await lab.call("removeClaim", uid);
    },
    "after the claim alone, over a restart": async (_, uid) => {
      await lab.call("restart");
      await lab.call("removeClaim", uid);
    },
    "after a sweep": () => lab.call("sweep", []),
    "when the notes were lost": async (pod, uid) => {
      await lab.loseCacheFiles();
      await lab.call("removeClaim", uid);
      await lab.call("removeFromPod", pod.spec);
    },
  };

  test.each(Object.entries(removals))("%s", async (_, remove) => {
    const pod = await lab.pod([both()]);
    const before = [await lab.node.state(), await pod.net.state()];
    for (let round = 0; round < 2; round++) await lab.call("apply", pod.spec);
    for (let round = 0; round < 2; round++) await remove(pod, pod.spec.claims[0].uid);
    expect([await lab.node.state(), await pod.net.state()]).toEqual(before);
    expect(await readdir(join(lab.dir, "state/bandwidth/pods")).catch(() => [])).toEqual([]);
  });

  test.each([
    ["removeClaim", (uid) => uid],
    ["sweep", () => []],
  ])("of a renamed ifb device, by %s", async (call, argument) => {
    const pod = await shapedPod([both()]);
    const { uid } = pod.spec.claims[0];
    await lab.node.sh(`ip link set ${hostIfbName(uid, "egress")} down name renamed`);
    await lab.call(call, argument(uid));
    expect(await lab.node.sh("ip -brief link show type ifb")).toBe("");
  });

  test("when the namespace went first", async () => {
    const pod = await shapedPod([both()]);
    await pod.net.end();
    await lab.call("removeFromPod", pod.spec);
    await lab.call("removeClaim", pod.spec.claims[0].uid);
    expect(await lab.node.sh("ip link show type ifb")).toBe("");
  });

  test("of leftovers, while held claims and others' devices stay", async () => {
    const [kept, leftover] = [await shapedPod([both()]), await shapedPod([both()])];
    await lab.node.sh("ip link add name nae0 type ifb");
    await lab.loseCacheFiles();
    const removed = await lab.call("sweep", [kept.spec.claims[0].uid]);
    const links = ["egress", "ingress"].map((way) => `link ${hostIfbName(leftover.spec.claims[0].uid, way)}`);
    expect(removed).toEqual([`filters on "${leftover.link}"`, ...links]);
    expect(await lab.node.sh(`tc qdisc show dev ${leftover.link}; ip link show nae0`)).not.toContain("clsact");
    expect(await lab.status(kept)).toEqual(onHost);
  });
});

test("under required, a node publishes only what it can shape", async () => {
  const nic = join(lab.dir, "sys/class/net/uplink");
  await mkdir(nic, { recursive: true });
  await writeFile(join(nic, "operstate"), "up\n");
  const settings = { interfaces: [{ name: "uplink", speed: "1G" }] };
  const before = await lab.node.state();
  await lab.call("restart", { settings });
  expect(await lab.call("discover")).toMatchObject({ devices: [{ name: "nic-uplink" }], findings: [] });
  expect(await lab.node.state()).toBe(before);

  const broken = join(lab.dir, "bin");
  await mkdir(broken);
  await writeFile(join(broken, "tc"), "#!/bin/sh\necho 'Specified qdisc kind is unknown.' >&2; exit 1", {
    mode: 0o755,
  });
  await lab.call("setPath", `${broken}:${process.env.PATH}`);
  const findings = [{ reason: "ShapingUnsupported", message: expect.stringMatching(/kind is unknown.*sch_tbf/) }];
  await lab.call("restart", { settings, enforcement: "bestEffort" });
  expect(await lab.call("discover")).toMatchObject({ devices: [{ name: "nic-uplink" }], findings });
  await lab.call("restart", { settings });
  expect(await lab.call("discover")).toEqual({ devices: [], findings });
  expect(await lab.node.state()).toBe(before);

  await lab.call("setPath", process.env.PATH);
  expect((await lab.call("discover")).devices).toHaveLength(1);
});
