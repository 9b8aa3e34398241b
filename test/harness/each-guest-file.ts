// Runs with every guest test file. The first boots the guest, and each finds the agent up.
import { basename } from "node:path";
import { beforeAll, expect } from "vitest";
import { Cluster } from "./cluster.ts";
import { cluster, guest } from "./index.ts";
import { GUEST_VALUES, INSTALL_FIRST, RUN_WITHOUT_REQUESTS } from "./test-files.ts";

beforeAll(async () => {
  await cluster.restore();
  if (!guest.powered) {
    if (!cluster.shared) await new Cluster(cluster.handle).installAgent();
    await guest.boot();
  }
  const file = basename(expect.getState().testPath ?? "");
  if (INSTALL_FIRST.includes(file)) return;
  await cluster.installAgent(RUN_WITHOUT_REQUESTS.test(file) ? GUEST_VALUES : {});
  await cluster.waitDevices(["memory-0", "memory-1", "hugepages-2mi-0", "hugepages-2mi-1", "nic-uplink0"], guest.name);
});
