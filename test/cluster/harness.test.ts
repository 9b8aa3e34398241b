import { expect, test } from "vitest";
import { cluster, freshNamespace, HAS_IPV6 } from "../harness/index.ts";

test("a pod of the test cluster runs added files and reaches its node over each IP family", async () => {
  const namespace = await freshNamespace();
  const image = await cluster.workloadImage({ "/usr/bin/host-uname": "/bin/uname" });
  const { status } = await namespace.runPod("probe", { image });
  const probe = namespace.inPod("probe");

  expect(await probe.exec(["host-uname", "-n"])).toBe("probe\n");
  const addresses = [cluster.node.address, ...(HAS_IPV6 ? [cluster.node.address6] : [])];
  expect(status.podIPs).toHaveLength(addresses.length);
  for (const address of addresses) expect(await probe.exec(["ping", "-c1", address])).toContain("1 packets received");
});

test("a wait on a program that has exited ends with what it printed", async () => {
  const program = await cluster.node.spawn("short-lived", ["echo", "cannot go on"]);
  await expect(program.untilPrinted("ready")).rejects.toThrow(/it exited:\ncannot go on/);
});
