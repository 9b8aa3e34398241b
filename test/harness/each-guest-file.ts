// Runs with every guest test file. The first boots the guest, and the others find it up.
import { beforeAll } from "vitest";
import { cluster, guest } from "./index.ts";

beforeAll(async () => {
  if (!guest.powered) await guest.boot();
  await cluster.restore();
});
