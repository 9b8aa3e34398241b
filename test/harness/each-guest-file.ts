// Runs with every guest test file. The first boots the guest, and each finds the agent up with the default values.
import { basename } from "node:path";
import { beforeAll, expect } from "vitest";
import { cluster, guest } from "./index.ts";

/** A rollout takes the guest long, and these files begin with one of their own. */
const INSTALL_FIRST = ["egress-floors", "guarantees", "release-upgrade"].map((name) => `${name}.long.test.ts`);

beforeAll(async () => {
  await cluster.restore();
  const installsFirst = INSTALL_FIRST.includes(basename(expect.getState().testPath ?? ""));
  if (installsFirst && guest.powered) return;
  // In this order the guest gets the right agent at once, and is spared an upgrade.
  await cluster.installAgent();
  if (!guest.powered) await guest.boot();
  await cluster.waitForAgent();
  await guest.waitForAgent();
  await cluster.waitDevices(["memory-0", "memory-1", "hugepages-2mi-0", "hugepages-2mi-1", "nic-uplink0"], guest.name);
});
