import { afterAll, beforeAll, expect, onTestFinished, test } from "vitest";
import {
  claim,
  claimTemplate,
  cluster,
  condition,
  container,
  freshNamespace,
  HAS_IPV6,
  testNode as node,
  request,
  waitFor,
} from "../harness/index.ts";
import { receivedIn } from "../harness/iperf.ts";
import { requireProgram } from "../harness/programs.ts";
import { buildTcxLoader } from "../kernel/bandwidth/tcx.ts";

const PORTS = [5301, 5302, 5303, 5304];
const CAP = 20;
const requests = [request("nic", "bandwidth", { egress: `${CAP}M`, ingress: `${CAP}M` })];
const net = claimTemplate("net", requests);
let servers = [];
let tcxLoader = "";

beforeAll(async () => {
  await cluster.installAgent();
  await cluster.waitDevices(["nic-uplink0"], node.name);
  tcxLoader = await buildTcxLoader(cluster.runDir);
  servers = await Promise.all(PORTS.map((port) => node.spawn(`iperf-${port}`, ["iperf3", "-s", "-p", `${port}`])));
  await waitFor("iperf3", async () => (await node.sh("ss -ltn")).match(/:530\d/g)?.length === PORTS.length);
});
afterAll(() => Promise.all(servers.map((server) => server.stop())));

/** Mbit/s out of and into the pods together. The time spans all packets, so a busy machine only lowers a figure. */
async function rates(ns, pods: string[], address = node.address) {
  const flows = pods.flatMap((pod) => [[pod], [pod, "--reverse"]]);
  const began = performance.now();
  const bytes = await Promise.all(
    flows.map(async ([pod, ...flags], index) => {
      const report = await ns
        .inPod(pod)
        .exec(["iperf3", "-c", address, "-p", `${PORTS[index]}`, "-t2", "-J", ...flags]);
      return receivedIn(report).bytes;
    }),
  );
  const microseconds = (performance.now() - began) * 1000;
  return [0, 1].map(
    (way) => (bytes.reduce((sum, each, at) => sum + (at % 2 === way ? each : 0), 0) * 8) / microseconds,
  );
}

async function expectCapped(ns, pods: string[], address?: string) {
  for (const rate of await rates(ns, pods, address)) {
    expect(rate).toBeGreaterThan(0);
    expect(rate).toBeLessThan(CAP * 1.03);
  }
}

async function waitStatus(ns, pod: string, status: string, reason: string) {
  await waitFor(`the claim of ${pod} to be Enforced=${status} (${reason})`, async () => {
    const [device] = (await ns.claimOf(pod)).status.devices;
    expect(condition({ status: device }, "Enforced")).toMatchObject({ status, reason });
    return true;
  });
}

async function hostLinkOf(pod) {
  return JSON.parse(await node.exec(["ip", "-json", "route", "get", pod.status.podIP]))[0].dev;
}

/** Until the test ends, a tcx program takes all of the link's packets past its filters. */
async function bypass(link: string) {
  for (const hook of ["ingress", "egress"]) {
    const program = await node.spawn(`tcx-${link}-${hook}`, [tcxLoader, link, hook, "pass"]);
    onTestFinished(() => program.stop());
    await program.untilPrinted("attached");
  }
}

test("a pod is capped both ways, NET_ADMIN cannot lift the cap, and nothing is left afterwards", async () => {
  const ns = await freshNamespace();
  const image = await cluster.workloadImage({ "/usr/bin/tc": requireProgram("tc") });
  const securityContext = { capabilities: { add: ["NET_ADMIN"] } };
  const config = [{ opaque: { driver: "nodealloc.dev", parameters: { burst: "64Ki" } } }];
  const claims = [claimTemplate("net", requests, { config })];
  await Promise.all([ns.runPod("capped", { claims, image, container: { securityContext } }), ns.runPod("free")]);
  for (const rate of await rates(ns, ["free"])) expect(rate).toBeGreaterThan(CAP * 2);
  await waitStatus(ns, "capped", "True", "ShapedOnHost");
  expect(await ns.inPod("capped").exec(["env"])).toContain("NODEALLOC_NET_NIC_EGRESS_BURST=65536");

  await ns.inPod("capped").sh("/usr/bin/tc qdisc del dev eth0 root && /usr/bin/tc qdisc del dev eth0 clsact");
  await expectCapped(ns, ["capped"]);
  if (HAS_IPV6) await expectCapped(ns, ["capped"], node.address6);

  const ours =
    "ip link show type ifb | grep nodealloc.dev; tc qdisc | grep -E '6e61:|clsact'; ls /var/lib/nodealloc/bandwidth/pods";
  expect(await node.sh(`set +e; ${ours}`)).toMatch(/nodealloc.dev:egress.*6e61:.*\.json/s);
  await ns.deletePod("capped");
  expect((await node.sh(`set +e; ${ours}`)).trim()).toBe("");
});

test("the first second of a container's life is capped, to within the burst", async () => {
  const ns = await freshNamespace();
  const script = `cut -d' ' -f1 /proc/uptime; iperf3 -c ${node.address} -p ${PORTS[0]} -t1 -J --bidir >/tmp/report
    cut -d' ' -f1 /proc/uptime; cat /tmp/report`;
  await ns.createPod("eager", { claims: [net], script, spec: { restartPolicy: "Never" } });
  await ns.waitPhase("eager", "Succeeded");
  const [began, ended, ...report] = (await ns.logs("eager")).split("\n");
  const { end } = JSON.parse(report.join(""));
  // The default burst is 20 ms of the rate, and the clock counts in steps of 10 ms.
  const allowed = ((ended - began + 0.03) * CAP * 1e6) / 8;
  for (const { bytes } of [end.sum_received, end.sum_received_bidir_reverse]) {
    expect(bytes).toBeGreaterThan(0);
    expect(bytes).toBeLessThan(allowed);
  }
});

test("pods that share a claim share one cap, and a tcx program on one of them shows in the status", async () => {
  const ns = await freshNamespace();
  const claims = [claim("shared", requests)];
  await ns.runPod("one", { claims });
  const two = await ns.runPod("two", { claims });
  await expectCapped(ns, ["one", "two"]);
  await waitStatus(ns, "one", "True", "ShapedOnHost");

  await bypass(await hostLinkOf(two));
  await expectCapped(ns, ["two"]);
  // Nothing tells the agent of the program, so only its periodic read-back can find it.
  await waitStatus(ns, "two", "False", "SharedCapUnavailable");
});

test("the cap holds past a tcx program, and beside the CNI bandwidth plugin", async () => {
  const ns = await freshNamespace();
  const annotations = { "kubernetes.io/egress-bandwidth": "1G", "kubernetes.io/ingress-bandwidth": "1G" };
  // A container that starts makes the agent read back, which spares the test the wait for the next round.
  const initContainers = [container("hold", { command: ["sh", "-c", "until [ -e /tmp/go ]; do sleep 0.2; done"] })];
  await ns.createPod("ebpf", { claims: [net], spec: { initContainers } });
  const annotated = await ns.runPod("annotated", { claims: [net], metadata: { annotations } });
  await expectCapped(ns, ["annotated"]);
  await waitStatus(ns, "annotated", "True", "ShapedInPod");
  const link = await hostLinkOf(annotated);
  expect(await node.sh(`tc qdisc show dev ${link}; tc filter show dev ${link} ingress`)).toMatch(/tbf 1:.*device bwp/s);

  const held = await ns.waitUntil("Pod", "ebpf", ({ status }) => status.initContainerStatuses?.[0].state.running);
  await bypass(await hostLinkOf(held));
  await ns.inPod("ebpf", "hold").sh(`iperf3 -c ${node.address} -p ${PORTS[0]} -t1 --bidir`);
  await ns.inPod("ebpf", "hold").tryExec(["touch", "/tmp/go"]);
  await ns.waitReady("ebpf");
  await expectCapped(ns, ["ebpf"]);
  await waitStatus(ns, "ebpf", "True", "ShapedInPod");
  await ns.waitEvent("ebpf", /ShapedInPod.*NET_ADMIN/);
});

test("what cannot be capped is refused, with the reason", async () => {
  const ns = await freshNamespace();
  const withKey = (key) => [{ opaque: { driver: "nodealloc.dev", parameters: { [key]: "1Gi" } } }];
  const config = withKey("burst");
  const cases = [
    ["host", net, { hostNetwork: true }, /uses hostNetwork/],
    ["neither", claimTemplate("neither", [request("nic", "bandwidth")]), {}, /neither egress nor ingress/],
    ["milli", claimTemplate("milli", [request("nic", "bandwidth", { egress: "100m" })]), {}, /written 100M/],
    // Server-side apply reads YAML, whose keys end at 1,024 characters.
    [
      "text",
      claimTemplate("text", requests, { config: withKey(`\u202e\u009b${"x".repeat(1000)}`) }),
      {},
      /key "\\u202e\\u009bx{1,200}\.\.\./,
    ],
    ["greedy", claimTemplate("greedy", requests, { config }), {}, /burst 1Gi is above/],
  ];
  for (const [name, template, spec] of cases) await ns.createPod(name, { claims: [template], spec });
  for (const [name, , , reason] of cases) {
    await ns.waitEvent(name, reason);
    expect((await ns.get("Pod", name)).status.phase).toBe("Pending");
  }
  for (const { message } of await ns.events("text")) expect(message).toMatch(/^[ -~]{1,1000}$/);
});
