// Other tools on the pod's link: the cap holds or the pod is refused, and theirs stays as it was.
import { describe, expect, test } from "vitest";
import { bothWays, expectBothCapped, expectCapped, lab } from "./bandwidth/fixture.ts";
import { claim } from "./bandwidth/lab.ts";

const both = () => claim({ egress: "20M", ingress: "20M" });
const onHost = { enforced: true, reason: "ShapedOnHost" };
const inPod = (why: RegExp) => ({
  enforced: true,
  reason: "ShapedInPod",
  message: expect.stringMatching(why),
  guarantees: expect.any(Object),
});

const acceptAll = (link: string) =>
  `tc qdisc replace dev ${link} clsact; tc filter add dev ${link} ingress bpf bytecode '1,6 0 0 4294967295'`;
const likeTheCniPlugin = (link: string) => `
  ip link add name bwp${link} up type ifb
  tc qdisc add dev bwp${link} root handle 1: tbf rate 1gbit burst 1mb limit 1mb
  tc qdisc add dev ${link} root handle 1: tbf rate 1gbit burst 1mb limit 1mb
  tc qdisc add dev ${link} ingress
  tc filter add dev ${link} ingress protocol all u32 match u32 0 0 action mirred egress redirect dev bwp${link}`;

const onABridge = (link: string) => `
  address=$(ip -brief -4 address show dev ${link} | awk '{print $3}')
  ip link add name br0 up type bridge; ip address flush dev ${link}
  ip link set dev ${link} master br0; ip address add $address dev br0`;

async function removeAll(pod) {
  await lab.call("removeFromPod", pod.spec);
  await lab.call("removeClaim", pod.spec.claims[0].uid);
}

describe("what tc can list", () => {
  test.each([
    ["an ingress qdisc", likeTheCniPlugin, inPod(/NET_ADMIN.*ingress qdisc/)],
    ["an eBPF filter", acceptAll, inPod(/bpf filter/)],
    ["a bridge", onABridge, onHost],
    ["a root qdisc", (link) => `tc qdisc add dev ${link} root handle 1: pfifo`, onHost],
    ["an empty clsact qdisc", (link) => `tc qdisc add dev ${link} clsact`, onHost],
  ])("%s on the host's side", async (_, install, status) => {
    const pod = await lab.pod([both()]);
    await lab.node.sh(install(pod.link));
    const before = [await lab.node.state(), await pod.net.state()];
    await lab.call("apply", pod.spec);
    await expectBothCapped(pod, 20);
    expect(await lab.status(pod)).toMatchObject(status);
    await lab.call("restart");
    await removeAll(pod);
    expect([await lab.node.state(), await pod.net.state()]).toEqual(before);
  });

  test("a filter added later survives our removal", async () => {
    const pod = await lab.pod([both()]);
    await lab.call("apply", pod.spec);
    await lab.node.sh(acceptAll(pod.link));
    expect(await lab.status(pod)).toMatchObject(inPod(/bpf filter/));
    await removeAll(pod);
    const state = await lab.node.state();
    expect(state).toContain("bytecode");
    expect(state).not.toMatch(/u32|tbf/);
  });

  test("a macvlan is capped inside the pod, repaired there, and its owner told once", async () => {
    const pod = await lab.pod([both()], { kind: "macvlan" });
    await lab.call("apply", pod.spec);
    for (const damage of ["tc qdisc del dev eth0 root", "ip link del veth-nodealloc"]) {
      expect((await lab.status(pod)).repaired).toBeUndefined();
      await pod.net.sh(damage);
      expect(await lab.status(pod)).toMatchObject({ ...inPod(/not a veth/), repaired: true });
    }
    await expectBothCapped(pod, 20);
    expect(await lab.status(pod)).toMatchObject(inPod(/not a veth/));
    expect(await lab.call("events")).toMatchObject([{ reason: "ShapedInPod", pod: pod.spec.sandbox.pod }]);
  });

  test("a pod's own qdisc is kept; with the host's side taken too, the pod is refused", async () => {
    const [free, taken] = [await lab.pod([both()]), await lab.pod([both()])];
    for (const { net } of [free, taken]) await net.sh("tc qdisc add dev eth0 root handle 1: pfifo");
    await lab.call("apply", free.spec);
    expect(await lab.status(free)).toMatchObject(onHost);
    expect(await free.net.state()).toContain("pfifo 1:");

    await lab.node.sh(acceptAll(taken.link));
    const before = await taken.net.state();
    await expect(lab.call("apply", taken.spec)).rejects.toThrow(/egress 20M is not capped.*bpf filter.*pfifo qdisc/);
    expect(await taken.net.state()).toBe(before);
  });

  test("under bestEffort, a pod that cannot be capped one way keeps its cap the other way", async () => {
    await lab.call("restart", { enforcement: "bestEffort" });
    const pod = await lab.pod([both()]);
    await pod.net.sh("tc qdisc add dev eth0 root handle 1: pfifo");
    await lab.node.sh(acceptAll(pod.link));
    await expect(lab.call("apply", pod.spec)).rejects.toThrow(/egress 20M is not capped/);
    const [ingress] = await lab.rates({ pod, direction: "ingress" });
    expectCapped(ingress, 20);
  });

  test("a claim that is capped inside one pod takes no other until that one has gone", async () => {
    const shared = both();
    const [first, second] = [await lab.pod([shared]), await lab.pod([shared])];
    await lab.node.sh(acceptAll(first.link));
    await lab.call("apply", first.spec);
    await lab.call("restart");
    await expect(lab.call("apply", second.spec)).rejects.toThrow(`shared with pod lab/${first.spec.sandbox.pod.name}`);
    expect(await lab.status(first)).toMatchObject({ enforced: true });
    await first.net.end();
    await lab.call("apply", second.spec);
    expect(await lab.status(second)).toMatchObject(onHost);
  });
});

describe("tcx programs, which tc cannot list", () => {
  const roundTheHost = (pod) =>
    Promise.all([lab.tcx(pod.link, "ingress", "forward", "uplink"), lab.tcx("uplink", "ingress", "deliver", pod.link)]);

  test("there from the start: known before any traffic", async () => {
    const pod = await lab.pod([both()]);
    await Promise.all([lab.tcx(pod.link, "ingress", "pass"), lab.tcx(pod.link, "egress", "pass")]);
    await lab.call("apply", pod.spec);
    expect(await lab.status(pod)).toMatchObject(inPod(/egress.*bypasses.*ingress.*bypasses/));
    await expectBothCapped(pod, 20);
  });

  test.each([[["ingress", "egress"]], [["ingress"]]])(
    "on %j, of a tool that deletes all filters at each reload: no alarm, unless the pod's end is damaged too",
    async (hooks) => {
      const pod = await lab.pod([both()]);
      await Promise.all(hooks.map((hook) => lab.tcx(pod.link, hook, "pass")));
      await lab.call("apply", pod.spec);
      const reload = () => lab.node.sh(`tc filter del dev ${pod.link} ingress; tc filter del dev ${pod.link} egress`);
      expect(await lab.status(pod)).toEqual(inPod(/bypasses/));
      for (const _ of [1, 2]) {
        await reload();
        expect(await lab.status(pod)).toEqual(inPod(/bypasses/));
      }
      await Promise.all([reload(), pod.net.sh("tc qdisc del dev eth0 root")]);
      expect(await lab.status(pod)).toEqual({ ...inPod(/bypasses/), repaired: true });
    },
  );

  test("attached later: the cap holds at once, and the status follows the counters", async () => {
    const pod = await lab.pod([both()]);
    await lab.call("apply", pod.spec);
    const detach = await roundTheHost(pod);
    await expectBothCapped(pod, 20);
    const bypassed = inPod(/egress.*bypasses.*ingress.*bypasses/);
    expect(await lab.status(pod)).toMatchObject(bypassed);
    await lab.call("restart");
    expect(await lab.status(pod)).toMatchObject(bypassed);

    // The programs do get past the host's side: without the cap in the pod, nothing holds.
    await pod.net.sh("tc qdisc replace dev eth0 root handle 1: pfifo; tc qdisc del dev eth0 clsact");
    for (const rate of await bothWays(pod)) expect(rate).toBeGreaterThan(40);
    expect(await lab.status(pod)).toMatchObject({ enforced: false, reason: "ShapingBlocked" });

    await Promise.all(detach.map((each) => each()));
    await expectBothCapped(pod, 20);
    expect(await lab.status(pod)).toMatchObject(onHost);
  });

  test("on a shared claim: a new pod is refused, and a running one is not called enforced", async () => {
    const shared = both();
    const [first, second, third] = [await lab.pod([shared]), await lab.pod([shared]), await lab.pod([shared])];
    await lab.tcx(third.link, "ingress", "pass");
    for (const pod of [first, second]) await lab.call("apply", pod.spec);
    await expect(lab.call("apply", third.spec)).rejects.toThrow(/shared with.*bypasses/);
    expect(await lab.status(first)).toMatchObject(onHost);

    await roundTheHost(second);
    await expectBothCapped(second, 20);
    for (const pod of [second, first]) {
      expect(await lab.status(pod)).toMatchObject({ enforced: false, reason: "SharedCapUnavailable" });
    }
  });

  test("one that only watches changes nothing", async () => {
    const pod = await lab.pod([both()]);
    await Promise.all([lab.tcx(pod.link, "ingress", "next"), lab.tcx(pod.link, "egress", "next")]);
    await lab.call("apply", pod.spec);
    // Read-backs in the midst of traffic must not take packets on their way for a leak.
    let flowing = true;
    const traffic = expectBothCapped(pod, 20).finally(() => {
      flowing = false;
    });
    const readBacks = async () => {
      while (flowing) expect(await lab.status(pod)).toMatchObject(onHost);
    };
    await Promise.all([traffic, readBacks()]);
  });
});
