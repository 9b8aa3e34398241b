// `usage`, and what a team with rights in one namespace can see and do.
import { spawn } from "node:child_process";
import { dirname, join } from "node:path";
import { beforeAll, expect, onTestFinished, test, vi } from "vitest";
import {
  AGENT_NAMESPACE,
  claim,
  claimTemplate,
  cluster,
  freshNamespace,
  pod,
  request,
  waitFor,
  workload,
} from "../harness/index.ts";
import { agentNamespace, agentPods } from "./chart/agent-pods.ts";
import { BANDWIDTH, MEMORY, MIB, startReceiver, waitEnforced } from "./enforcement/observations.ts";
import { plugin, tryPlugin, usageOf } from "./explain/commands.ts";

const claims = [claimTemplate("both", [MEMORY, BANDWIDTH])];

beforeAll(async () => {
  await cluster.installAgent();
  await cluster.waitDevices(["memory-0", "nic-uplink0"]);
});

test("it shows what pods use beside their grants, writes nothing, and names a node that does not answer", async () => {
  const ns = await freshNamespace();
  const flood = (await startReceiver()).replace("--time 2", "--time 90 --udp --bitrate 40M");
  const fill = (size) => `dd if=/dev/zero of=/dev/null bs=${size} count=1`;
  await Promise.all([
    ns.runPod("busy", {
      claims,
      script: `${fill("40M")}; head -c 16m /dev/zero >/dev/shm/kept; exec ${flood}`,
      metadata: { labels: { app: "busy" } },
    }),
    ns.runPod("idle", { claims }),
    ns.createPod("killed", {
      claims,
      script: `[ -e /dev/shm/once ] && exec sleep 600; touch /dev/shm/once; exec ${fill("100M")}`,
    }),
  ]);
  await ns.waitUntil("Pod", "killed", ({ status }) => status.containerStatuses?.[0].lastState.terminated);
  await Promise.all(["busy", "idle", "killed"].map((name) => waitEnforced(ns, name)));

  const writes = async () =>
    (await cluster.request("GET", "/metrics")).match(
      /^apiserver_request_total\{.*resource="(resourceclaims|resourceslices|daemonsets)".*verb="(POST|PUT|PATCH|APPLY)".*/gm,
    );
  // A pod is enforced before its script has run, and the controllers and the agent may still be writing.
  const settled = async () => {
    const before = await writes();
    const { busy, idle, killed } = await usageOf(ns);
    expect(await writes()).toEqual(before ?? expect.fail("the API server counts no writes"));
    expect(busy).toMatchObject({
      memory_granted_bytes: 64 * MIB,
      egress_granted_bits_per_second: 20e6,
      oom_kills_total: 0,
    });
    expect(busy.memory_used_bytes / MIB).toSatisfy((size) => size > 16 && size < 30);
    expect(busy.memory_peak_bytes / MIB).toSatisfy((size) => size > 40 && size < 60);
    expect(busy.egress_used_bits_per_second).toSatisfy((rate) => rate > 10e6 && rate < 25e6);
    expect(busy.egress_drops_total).toBeGreaterThan(0);
    expect(idle.memory_used_bytes).toBeLessThan(8 * MIB);
    expect([idle.egress_drops_total, idle.memory_remote_bytes, killed.oom_kills_total]).toEqual([0, 0, 1]);
  };
  await vi.waitFor(settled, { timeout: 30_000 });
  const names = (...args) => plugin(...args, "-n", ns.name, "-o", "name");
  expect(await Promise.all([names("usage", "idle"), names("claims", "-l", "app=busy")])).toEqual([
    "pod/idle\n",
    expect.stringMatching(/^resourceclaim.resource.k8s.io\/busy-both-\w+\n$/),
  ]);
  expect(await plugin("top", "--by-namespace")).toMatch(new RegExp(`${ns.name} +3 .*192Mi .*60M`));

  const program = join(dirname(await cluster.images.bundle()), "kubectl-nodealloc.js");
  const watch = spawn(process.execPath, [program, "usage", "-A", "-l", "app=busy", "--watch"], { env: cluster.env });
  onTestFinished(() => void watch.kill());
  let tables = "";
  watch.stdout.on("data", (chunk) => {
    tables += chunk;
  });
  await waitFor("two tables", () => tables.match(/ busy .*Mi\/64Mi .*M\/20M/g)?.length >= 2);
  expect(tables).not.toContain("idle");

  await cluster.node.signalAgent("STOP");
  onTestFinished(async () => void (await cluster.node.signalAgent("CONT")));
  const silent = await tryPlugin("usage", "-n", ns.name, "--request-timeout=2s");
  expect(silent).toMatchObject({ code: 1, stderr: expect.stringContaining("node node-a did not answer") });
  expect(silent.stdout.match(/the node did not answer/g)).toHaveLength(3);
});

async function bind(namespace, name, rules, user) {
  const apiGroup = "rbac.authorization.k8s.io";
  const object = (kind, metadata, rest) => ({ apiVersion: `${apiGroup}/v1`, kind, metadata, ...rest });
  if (rules) await namespace.apply(object("Role", { name }, { rules }));
  const binding = { roleRef: { apiGroup, kind: "Role", name }, subjects: [{ apiGroup, kind: "User", name: user }] };
  await namespace.apply(object("RoleBinding", { name: `${name}-${user}` }, binding));
}

test("a tenant works in its own namespace, sees no other, and is told which right it lacks", async () => {
  const [ns, others] = await Promise.all([freshNamespace(), freshNamespace()]);
  const user = ns.name;
  const as = async (...args) => {
    const { code, stdout, stderr } = await tryPlugin(...args, "-n", ns.name, "--as", user);
    expect(stdout + stderr).not.toContain(others.name);
    return `${code}: ${stdout}${stderr}`;
  };
  const eventually = (...args) => expect.poll(() => as(...args), { timeout: 30_000, interval: 300 });
  const most = { claims: [claimTemplate("most", [request("nic", "bandwidth", { egress: "6G" })])] };
  // In turn, since kube-scheduler can turn a pod away while it binds another that takes most of the device.
  await Promise.all([ns.runPod("web", { claims }), ns.apply(workload("Deployment", "app"))]);
  await others.runPod("secret", most);
  await ns.createPod("waiting", most);
  // As a scheduler that has not seen the other claim would allocate it.
  const { allocation } = (await others.claimOf("secret")).status;
  const twice = claim("twice", most.claims[0].spec.spec.devices.requests);
  await ns.apply(twice);
  await ns.patch("ResourceClaim", "twice/status", { status: { allocation } });
  await ns.apply(pod("refused", { claims: [twice], spec: { nodeName: "node-a" } }));

  expect(await as("claims")).toMatch(/^1: .*list.*(resourceclaims|pods)/s);
  const reading = ["get", "list"];
  const rules = [
    { apiGroups: ["", "resource.k8s.io"], resources: ["pods", "events", "resourceclaims"], verbs: reading },
    { apiGroups: ["apps"], resources: ["deployments"], verbs: [...reading, "patch"] },
  ];
  await bind(ns, "team", rules, user);
  await eventually("claims").toMatch(/^0: .*web-both-\w+ +node-a +Enforced .*size=64Mi/s);
  expect(await as("claims", "-A")).toMatch(/^1: .*nodeallocations/is);
  expect(await as("why", "web")).toMatch(/^0: .*runs/s);
  await eventually("why", "waiting").toMatch(/^3: (?!.*nodealloc top).*cannot allocate all claims/s);

  expect(await as("set", "deploy/app", "--memory=64Mi")).toMatch(/^1: .*resourceclaimtemplates/s);
  await bind(
    ns,
    "templates",
    [{ apiGroups: ["resource.k8s.io"], resources: ["resourceclaimtemplates"], verbs: ["get", "create"] }],
    user,
  );
  await eventually("set", "deploy/app", "--memory=64Mi").toMatch(/^0: .*claims updated.*may not list/s);

  expect(await as("usage")).toMatch(/^1: .*list pods.*nodealloc-usage-reader/s);
  await bind(agentNamespace, "nodealloc-usage-reader", undefined, user);
  await eventually("usage").toMatch(/^0: .*web .*\/64Mi/s);
  expect(await as("usage", "--all-pods")).toMatch(/^0: POD .*\nweb [^\n]*\n$/);
  expect(await as("usage", "--all-pods", "-A")).toMatch(/^1: .*pods/);
  expect(await as("why", "web")).toMatch(/^0: .*Over 1 s, web was/s);

  expect((await ns.waitEvent("refused", /held by a claim of another namespace/)).message).not.toContain(others.name);

  const [{ metadata }] = await agentPods();
  const raw = (target) =>
    cluster.tryKubectl([
      "get",
      "--as",
      user,
      "--raw",
      `/api/v1/namespaces/${AGENT_NAMESPACE}/pods/${metadata.name}${target}`,
    ]);
  expect((await raw(":9478/proxy/usage")).stdout).toBe('{"samples":[]}');
  for (const target of [":9477/proxy/metrics", "/proxy/"])
    expect((await raw(target)).stderr).toContain("reaches only port 9478");
});
