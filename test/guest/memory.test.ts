import { beforeAll, expect, onTestFinished, test } from "vitest";
import {
  claimTemplate,
  cluster,
  container,
  freshNamespace,
  guest,
  onNumaNode,
  request,
  waitFor,
} from "../harness/index.ts";
import { buildProbe, parseResults, resultsOf, scriptOf, waitClaimState } from "../memory-probe/probe.ts";

// The guest has 128Mi of 2Mi pages and one CPU on each of its two NUMA nodes, and its NIC is on node 1.
const NO_MEMORY = "refused Cannot allocate memory";
const MOUNT = "/run/nodealloc/local/pages/hugepages-2Mi";
const SLOW = { timeoutMs: 180_000, intervalMs: 1000 };

const pages = (node, size) => request("pages", "hugepages-2mi", { size }, onNumaNode(node));
/** Left alone, the kernel takes memory from the node of the CPU that asks. */
const onCpu = (cpu, command) => `taskset -c ${cpu} ${command}`;

let probe: { program: string; image: string };
beforeAll(async () => {
  probe = await buildProbe("guest");
  await cluster.installAgent();
  await cluster.waitDevices(["memory-0", "memory-1", "hugepages-2mi-0", "hugepages-2mi-1"], guest.name, SLOW);
});

test("memory and huge pages land on the granted NUMA node, up to the grant and not a page more", async () => {
  const namespace = await freshNamespace();
  for (const node of [0, 1]) {
    // Nothing but the NIC leads the second claim to NUMA node 1.
    const placed =
      node === 0
        ? [pages(0, "32Mi")]
        : [request("pages", "hugepages-2mi", { size: "32Mi" }), request("nic", "bandwidth", { egress: "100M" })];
    const requests = [request("heap", "memory", { size: "64Mi" }), ...placed];
    const constraints = [{ matchAttribute: "resource.kubernetes.io/numaNode" }];
    const claim = claimTemplate(`on-${node}`, requests, { constraints });
    const steps = [
      "anon anon 16",
      "huge huge 32",
      `file ${MOUNT}/a 32`,
      "hugeAbove huge 34",
      `fileAbove ${MOUNT}/b 34`,
      "unreservedAbove unreserved 34",
      // The mount would allow this file; the cgroup must count it with the anonymous pages.
      "held huge 2 hold >/tmp/held & until [ -s /tmp/held ]; do sleep 1; done",
      `mixedAbove ${MOUNT}/c 32`,
    ].map((step) => onCpu(1 - node, `memory-probe ${step}`));
    // The first run leaves a file and exits, so the figures are those of a restarted container.
    const restartOnce = `[ -e ${MOUNT}/ran ] || { touch ${MOUNT}/ran; exit 1; }`;
    const bystander = container("bystander", {
      image: probe.image,
      command: ["sh", "-c", scriptOf(onCpu(1 - node, "memory-probe anon anon 16"), "memory-probe huge huge 2")],
    });
    const main = container("main", {
      image: probe.image,
      command: ["sh", "-c", scriptOf(...(node === 1 ? [restartOnce] : []), ...steps)],
      securityContext: { runAsUser: 1000 },
      resources: { claims: [{ name: "local" }] },
    });
    const resourceClaims = [{ name: "local", resourceClaimTemplateName: claim.metadata.name }];
    await namespace.createPod(`on-${node}`, {
      claims: [claim],
      spec: { resourceClaims, containers: [main, bystander] },
    });
  }

  for (const node of [0, 1]) {
    expect(await resultsOf(namespace, `on-${node}`)).toEqual({
      anon: { [`N${node}`]: 16 },
      huge: { [`N${node}`]: 32 },
      file: { [`N${node}`]: 32 },
      hugeAbove: NO_MEMORY,
      fileAbove: NO_MEMORY,
      unreservedAbove: "SIGBUS",
      mixedAbove: NO_MEMORY,
    });
    expect(await resultsOf(namespace, `on-${node}`, "bystander")).toEqual({
      anon: { [`N${1 - node}`]: 16 },
      huge: NO_MEMORY,
    });
  }
  for (const name of ["on-0", "on-1"]) await waitClaimState(namespace, name, "Enforced");

  const { results } = (await namespace.claimOf("on-1")).status.allocation.devices;
  expect(results.map(({ device }) => device)).toEqual(["memory-1", "hugepages-2mi-1", "nic-uplink0"]);

  const leftovers =
    "grep nodealloc/hugepages /proc/mounts; ls /var/lib/nodealloc/hugepages; grep HugePages_Free /proc/meminfo";
  expect(await guest.sh(leftovers)).toContain("hugetlbfs");
  await Promise.all(["on-0", "on-1"].map((name) => namespace.deletePod(name)));
  expect((await guest.exec(["sh", "-c", leftovers])).trim()).toMatch(/^HugePages_Free:\s+128$/);
});

test("a grant survives a resize, and pools that outsiders drain, that grow or that shrink are reported", async () => {
  const namespace = await freshNamespace();
  const setPool = (node, count) =>
    guest.sh(`echo ${count} >/sys/devices/system/node/node${node}/hugepages/hugepages-2048kB/nr_hugepages`);
  const outsider = await guest.spawn("outsider", [
    "taskset",
    "-c",
    "1",
    probe.program,
    "outsider",
    "huge",
    "112",
    "hold",
  ]);
  onTestFinished(async () => {
    await outsider.stop();
    await setPool(0, 64);
  }, 120_000);
  await waitFor("the outsider's pages", async () => parseResults(await outsider.log()).outsider?.N1 === 112, SLOW);

  const claims = [claimTemplate("first", [pages(0, "24Mi")]), claimTemplate("second", [pages(0, "8Mi")])];
  // The 1.34 API server refuses to resize a pod in which a container references a claim.
  const resources = { claims: [], limits: { memory: "128Mi" } };
  await namespace.createPod("holder", { claims, image: probe.image, container: { resources } });
  await namespace.createPod("late", { claims: [claimTemplate("late", [pages(1, "32Mi")])] });
  await namespace.waitEvent(
    "late",
    /16Mi free of 128Mi in hugepages-2mi-1, but claims still need 32Mi; 112Mi is in use/,
    SLOW,
  );
  await namespace.delete("Pod", "late");
  await namespace.waitReady("holder", SLOW);

  // In a decrease kubelet rewrites the pod's cgroup last, after the runtime's events.
  const smaller = { requests: { memory: "96Mi" }, limits: { memory: "96Mi" } };
  const patch = { spec: { containers: [{ name: "main", resources: smaller }] } };
  await namespace.kubectl(["patch", "pod", "holder", "--subresource=resize", "--patch", JSON.stringify(patch)]);
  await namespace.waitUntil(
    "Pod",
    "holder",
    ({ status }) => status.containerStatuses[0].resources.limits.memory === "96Mi",
    SLOW,
  );
  const mapped = await namespace.inPod("holder").sh("memory-probe both huge 32; memory-probe above huge 34");
  expect(parseResults(mapped)).toEqual({ both: { N0: 32 }, above: NO_MEMORY });

  const published = async (size) => {
    const capacity = async () =>
      (await cluster.devices(guest.name)).find(({ name }) => name === "hugepages-2mi-0")?.capacity.size.value;
    await expect.poll(capacity, { timeout: SLOW.timeoutMs, interval: 1000 }).toBe(size);
  };
  await setPool(0, 96);
  await published("192Mi");

  await setPool(0, 8);
  await namespace.waitEvent("holder", /^DeviceUnhealthy: .*shrunk to 16Mi, and claims hold 32Mi/, SLOW);
  await published(undefined);
  await setPool(0, 64);
  await published("128Mi");
});
