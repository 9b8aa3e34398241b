import { beforeAll, describe, expect, test } from "vitest";
import { cluster, freshNamespace } from "../harness/index.ts";
import { inAgent } from "./chart/agent-pods.ts";
import { runExample } from "./chart/manifests.ts";

const KUBELET = "/var/lib/kubelet";
const SECRET = "planted-by-the-test";
const OTHER_PLUGIN = `${KUBELET}/plugins/other.example.com`;
const PLANTED = [
  "pki/planted",
  "kubeconfig",
  "bootstrap-kubeconfig",
  "checkpoints/planted",
  "plugins_registry/.planted",
  "plugins/other.example.com/planted",
].map((name) => `${KUBELET}/${name}`);

beforeAll(async () => {
  // A read-only mount leaves the mounts beneath it writable, so the other plugin gets one.
  await cluster.node.sh(`mkdir -p ${OTHER_PLUGIN}; mount -t tmpfs tmpfs ${OTHER_PLUGIN}`);
  for (const path of [...PLANTED, `${KUBELET}/unmasked`]) await cluster.node.writeFile(path, SECRET);
  return () => cluster.node.sh(`rm ${KUBELET}/unmasked; truncate -s 0 ${PLANTED.join(" ")}; umount -l ${OTHER_PLUGIN}`);
});

const lines = (text) => text.split("\n").filter(Boolean).sort();
/** NET_ADMIN, SYS_PTRACE and SYS_ADMIN. */
const THREE_CAPABILITIES = (1 << 12) | (1 << 19) | (1 << 21);
const MANAGER_WRITES = ["plugins", "plugins/nodealloc.dev", "plugins_registry"].map((name) => `${KUBELET}/${name}`);

describe.each([
  { pod: "observe", values: { mode: "observe" }, capabilities: 0, writable: [] },
  {
    pod: "manage without huge pages",
    values: { hugePageSizes: [], kubeletMount: { followUnmounts: true } },
    capabilities: THREE_CAPABILITIES,
    writable: MANAGER_WRITES,
  },
  { pod: "manage", values: {}, writable: MANAGER_WRITES },
])("the pod of $pod", ({ values, capabilities, writable }) => {
  beforeAll(() => cluster.installAgent(values));

  test("sees kubelet's state files, but no credential, pod volume or other plugin", async () => {
    const agent = await inAgent();
    expect(await agent.readFile(`${KUBELET}/cpu_manager_state`)).toContain("policyName");
    expect(lines(await agent.sh(`find ${KUBELET} -type f -exec grep -l ${SECRET} {} + || true`))).toEqual([
      `${KUBELET}/unmasked`,
    ]);
    expect(await cluster.node.list(`${KUBELET}/pods`)).not.toEqual([]);
    expect(await agent.list(`${KUBELET}/pods`)).toEqual([]);
    const sockets = lines(await agent.sh(`find ${KUBELET} -type s`)).filter((path) => !path.includes("nodealloc.dev"));
    expect(sockets).toEqual([`${KUBELET}/pod-resources/kubelet.sock`]);
  });

  test("can write neither its root nor what is kubelet's", async () => {
    const attempt = 'for dir; do if touch "$dir/.probe" 2>/dev/null; then rm "$dir/.probe"; echo "$dir"; fi; done';
    const agent = await inAgent();
    const dirs = ["/", ...lines(await agent.sh(`find ${KUBELET} -type d`))];
    expect(lines(await agent.exec(["sh", "-c", attempt, "sh", ...dirs]))).toEqual(writable);
  });

  if (capabilities === undefined) return;

  test("does its work with no other capabilities", async () => {
    const status = await cluster.node.readFile(`/proc/${await cluster.node.agentPid()}/status`);
    expect(Number.parseInt(/^CapBnd:\s*(\w+)/m.exec(status)[1], 16)).toBe(capabilities);
    await cluster.waitCondition("NodeAllocation", "node-a", "KubeletStateReadable");
    if (values.mode === "observe") return;

    const namespace = await freshNamespace();
    const [, bandwidth] = await Promise.all(["memory", "bandwidth"].map((name) => runExample(namespace, name)));
    expect(bandwidth.enforcement.reason).toBe("ShapedOnHost");
  });
});
