import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { Machine } from "../../resources/cpu/testing/machine.ts";
import { previewOffers } from "./node-checks.ts";

test("on a node with no agent, it says what the hardware and kubelet's policy leave, and the value that a cloud NIC needs", async () => {
  const machine = new Machine().usual().write("class/net/ens5", { operstate: "up", speed: -1, "device/numa_node": -1 });
  const lines = async () =>
    (await previewOffers({ kubeletDir: machine.root, sysfsDir: machine.sysfsDir }))
      .map(({ status, message }) => `${status} ${message}`)
      .join("\n");
  expect(await lines()).toMatch(/^pass cpus: guaranteed on this node/m);
  expect(await lines()).toMatch(/^note egress: not offered .*"ens5".*speed/m);
  writeFileSync(join(machine.root, "cpu_manager_state"), '{"policyName":"static","defaultCpuSet":"0-7","checksum":1}');
  expect(await lines()).toMatch(/^note cpus: not offered .*static policy/m);
});
