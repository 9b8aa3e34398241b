import { beforeAll, expect, onTestFinished, test } from "vitest";
import { claimTemplate, cluster, condition, freshNamespace, testNode as node, waitFor } from "../harness/index.ts";
import { MEMORY, MIB, memoryLimitOf, restartMain, UNTIL_TOLD, waitEnforced } from "./enforcement/observations.ts";

const waitAvailability = (reason) =>
  cluster.waitUntil("NodeAllocation", node.name, (object) => {
    return condition(object, "EnforcementAvailable")?.reason === reason;
  });

beforeAll(async () => {
  await cluster.installAgent();
  await cluster.waitDevices(["memory-0", "nic-uplink0"], node.name);
});

test("with NRI off, required publishes nothing and says why; bestEffort starts pods and says that they are not limited", async () => {
  const ns = await freshNamespace();
  const claims = [claimTemplate("mem", [MEMORY])];
  await ns.runPod("before", { claims, script: UNTIL_TOLD });
  await waitEnforced(ns, "before");

  await node.runtime.restart({ nri: false });
  onTestFinished(() => node.runtime.restore());
  const { message } = condition(await waitAvailability("NriUnavailable"), "EnforcementAvailable");
  expect(message).toMatch(/nri\.sock.*NRI (on|off)/);
  await waitFor("the devices to be withdrawn", async () => (await cluster.devices(node.name)).length === 0);
  expect((await waitEnforced(ns, "before", "False")).reason).toBe("RuntimeUnavailable");

  await cluster.installAgent({ config: { enforcement: "bestEffort" } });
  await ns.runPod("during", { claims });
  await ns.waitEvent("during", /^NotEnforced: .*NRI/);
  expect((await waitEnforced(ns, "during", "False")).reason).toBe("RuntimeUnavailable");
  expect(await memoryLimitOf(ns, "during")).not.toBe(64 * MIB);
  // Its CDI spec was written with the gates, which nothing would open now.
  await restartMain(ns, "before");
  expect(JSON.parse(await ns.inPod("before").readFile("/run/nodealloc/mem/mem.json")).request).toBe("mem");

  await node.runtime.restart();
  for (const name of ["before", "during"]) {
    await ns.waitEvent(name, /^EnforcedLate: /);
    await waitEnforced(ns, name);
    expect(await memoryLimitOf(ns, name)).toBe(64 * MIB);
  }
});
