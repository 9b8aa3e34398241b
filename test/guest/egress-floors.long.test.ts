// The guest reaches the API server through its NIC, and its kernel has fq_codel. Rates are low, as it is emulated.

import { expect, onTestFinished, test } from "vitest";
import { claimTemplate, cluster, freshNamespace, guest, request, waitFor } from "../harness/index.ts";
import { receivedIn } from "../harness/iperf.ts";
import { SLOW } from "./huge-pages.ts";

async function client(port) {
  // Unbound, it would answer UDP from the address of the guest's link.
  const argv = ["iperf3", "--server", `--bind=${cluster.node.address}`, `--port=${port}`];
  const server = await cluster.node.spawn(`iperf-${port}`, argv);
  onTestFinished(() => server.stop());
  await waitFor("iperf3 to listen", () => cluster.node.exec(["ss", "-Hltn", `sport = :${port}`]));
  return `iperf3 --client ${cluster.node.address} --port ${port}`;
}

test("with all egress granted and flooded, kubelet goes on, and the pod still receives at its rate", async () => {
  const interfaces = [{ name: "uplink0", speed: "4M", egressFloors: true }];
  const overrides = [{ nodeSelector: { "kubernetes.io/hostname": guest.name }, bandwidth: { interfaces } }];
  // Without huge pages the agent is not privileged.
  await cluster.installAgent({ hugePageSizes: [], config: { overrides } });
  const hasFloors = async () =>
    (await cluster.devices(guest.name)).some(({ attributes }) => attributes.egressFloors?.bool);
  await waitFor("the guest to have floors", hasFloors, SLOW);

  const ns = await freshNamespace();
  const claims = [claimTemplate("all", [request("nic", "bandwidth", { egress: "3760k", ingress: "3M" })])];
  await ns.runPod("holder", { claims, script: `exec ${await client(5401)} -u -b 8M -P 4 -t 400 >/dev/null` }, SLOW);
  const tree = () => guest.sh("tc -stats qdisc show dev uplink0");
  await waitFor("the flood", async () => /parent 6e61:10 .*\n Sent \d{7}/.test(await tree()), SLOW);
  expect(await tree()).toMatch(/fq_codel \w+: parent 6e61:2 /);
  expect(await guest.sh("tc filter show dev uplink0")).toContain("small_segments");

  // Each of these needs kubelet's own traffic: the pod's status, and the stream of the exec.
  await ns.runPod("later", {}, SLOW);
  const receive = `${await client(5402)} --reverse -C reno -O 2 -t 4 --json`;
  expect(receivedIn(await ns.inPod("holder").sh(receive)).bits_per_second).toBeGreaterThan(2e6);
});
