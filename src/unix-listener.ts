import { once } from "node:events";
import { chmodSync, mkdirSync, rmSync } from "node:fs";
import type { Server } from "node:net";
import { dirname } from "node:path";
import { messageOf, NodeallocError } from "./errors.ts";

/** Listens on a socket that only our user can reach, in place of any that a dead process left. Closing removes it. */
export async function listenOnSocket(server: Server, path: string): Promise<void> {
  try {
    mkdirSync(dirname(path), { recursive: true, mode: 0o700 });
    rmSync(path, { force: true });
    await once(server.listen(path), "listening");
    chmodSync(path, 0o600);
  } catch (error) {
    throw new NodeallocError("unavailable", `cannot listen on ${path}: ${messageOf(error)}`, { cause: error });
  }
}
