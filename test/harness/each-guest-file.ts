// Runs with every guest test file. The first boots the guest, and each finds the agent up.
import { beforeAll, expect } from "vitest";
import { Cluster } from "./cluster.ts";
import { cluster, guest } from "./index.ts";
import { placeOnGuest } from "./test-files.ts";

beforeAll(async () => {
  await cluster.restore();
  if (!guest.powered) {
    if (!cluster.shared) await new Cluster(cluster.handle).installAgent();
    await guest.boot();
  }
  const { values } = placeOnGuest(expect.getState().testPath ?? "");
  if (!values) return;
  await cluster.installAgent(values);
  await cluster.waitDevices(["memory-0", "memory-1", "hugepages-2mi-0", "hugepages-2mi-1", "nic-uplink0"], guest.name);
});
