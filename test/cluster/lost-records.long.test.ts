// Kubelet is stopped in these tests and they make its calls, since it cannot be made to send them at these moments.
import { Client, credentials } from "@grpc/grpc-js";
import { beforeAll, expect, test } from "vitest";
import { DRAPlugin } from "../../src/generated/dra_pb.ts";
import { callUnary } from "../../src/support/grpc.ts";
import { claimTemplate, cluster, freshNamespace, waitFor } from "../harness/index.ts";
import { BANDWIDTH, killAndKeepAway, waitEnforced } from "./enforcement/observations.ts";

const KUBELET_FILE = "/var/lib/kubelet/dra_manager_state";
const claims = [claimTemplate("net", [BANDWIDTH])];
const recordOf = ({ uid }) => `/var/lib/nodealloc/claims/${uid}.json`;
const shapingLinks = async () =>
  JSON.parse(await cluster.node.exec(["ip", "-j", "link", "show", "type", "ifb"])).flatMap(
    ({ ifname }) => ifname ?? [],
  );

/** Returns the agent's error for the claim, which is empty on success. */
function call(method: "nodePrepareResources" | "nodeUnprepareResources", { uid, namespace, name }): Promise<string> {
  const socket = `/proc/${cluster.handle.initPid}/root/var/lib/kubelet/plugins/nodealloc.dev/dra.sock`;
  const ask = async () => {
    const client = new Client(`unix:${socket}`, credentials.createInsecure(), { "grpc.use_local_subchannel_pool": 1 });
    const request = { claims: [{ uid, namespace, name }] };
    return callUnary(client, DRAPlugin.method[method], request, { timeoutMs: 45_000 }).finally(() => client.close());
  };
  return waitFor("the agent to answer", ask).then((answer) => answer.claims[uid].error);
}

/** Kills the agent and stops kubelet. The result lets the next agent start, which has been standing by. */
async function stopAgentAndKubelet() {
  const killed = await cluster.node.agentPid();
  const letAgentStart = await killAndKeepAway();
  await waitFor("the next agent", async () => (await cluster.node.agentPids()).some((pid) => pid !== killed));
  await cluster.node.kubelet.stop();
  return letAgentStart;
}

async function allocatedClaim(ns, pod: string) {
  await ns.createPod(pod, { claims });
  await ns.waitUntil("Pod", pod, ({ spec }) => spec.nodeName);
  return (await ns.claimOf(pod)).metadata;
}

beforeAll(async () => {
  await cluster.installAgent();
  await cluster.waitDevices(["nic-uplink0"]);
});

test("a claim that kubelet's file still lists after its unprepare blocks no other", async () => {
  const ns = await freshNamespace();
  await ns.runPod("ended", { claims });
  const { uid } = (await ns.claimOf("ended")).metadata;
  await cluster.node.sh(`cp ${KUBELET_FILE} /run/before-unprepare`);
  await ns.deletePod("ended");

  const letAgentStart = await stopAgentAndKubelet();
  await cluster.node.sh(`mv /run/before-unprepare ${KUBELET_FILE}`);
  expect(await cluster.node.readFile(KUBELET_FILE)).toContain(uid);
  const next = await allocatedClaim(ns, "next");
  await letAgentStart();
  expect(await call("nodePrepareResources", next)).toBe("");

  await cluster.node.kubelet.start();
  await waitEnforced(ns, "next");
});

test("a force-deleted pod without a record keeps its limits and its device through an early unprepare", async () => {
  const ns = await freshNamespace();
  await ns.runPod("holder", { claims });
  await waitEnforced(ns, "holder");
  const held = (await ns.claimOf("holder")).metadata;
  const links = await shapingLinks();
  expect(links).not.toEqual([]);

  const letAgentStart = await stopAgentAndKubelet();
  await ns.deletePod("holder", { force: true });
  await cluster.node.sh(`rm ${recordOf(held)}`);
  const next = await allocatedClaim(ns, "next");
  await letAgentStart();
  // A prepare waits for the runtime's list of sandboxes, so the unprepare comes after that.
  expect(await call("nodePrepareResources", next)).toContain("may hold part of it");
  expect(await call("nodeUnprepareResources", held)).toBe("");
  expect(await shapingLinks()).toEqual(links);
  await ns.waitEvent("holder", /UnpreparedInUse/);
  expect(await call("nodePrepareResources", next)).toContain("may hold part of it");

  await cluster.node.kubelet.start();
  await waitEnforced(ns, "next");
  await waitFor("the holder's record to go", async () => !(await cluster.node.exists(recordOf(held))));
  expect(await shapingLinks()).not.toContain(links[0]);
});
