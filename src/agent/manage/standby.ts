import { setTimeout as sleep } from "node:timers/promises";
import { lockState } from "../../checkpoint/state-lock.ts";
import type { AgentContext } from "../context.ts";

const LOCK_WAIT_SECONDS = 600;
const PORT_TRIES = 20;
const PORT_PAUSE_MS = 100;

/** Returns once this process alone may write the node's state. Until then it is Ready, so that an upgrade goes on. */
export async function becomeActive({ options, lifetime, log, probes }: AgentContext): Promise<void> {
  let lock = await lockState(options.stateDir, 0, lifetime.signal);
  const stoodBy = !lock;
  if (stoodBy) {
    log.info({ stateDir: options.stateDir }, "another agent holds the lock; standing by");
    probes.setReady(true, "standing by");
    // On the host's network the other agent has the port, and answers there for now.
    await probes.listen().catch(() => {});
  }
  while (!lock) lock = await lockState(options.stateDir, LOCK_WAIT_SECONDS, lifetime.signal);
  const held = lock;
  lifetime.defer(() => {
    probes.close();
    held.release();
  });
  probes.setReady(false, "restoring");

  // A killed agent's lock can go a moment before its port.
  for (let triesLeft = stoodBy ? PORT_TRIES : 0; ; triesLeft--) {
    try {
      return await probes.listen();
    } catch (error) {
      if (triesLeft === 0) throw error;
      await sleep(PORT_PAUSE_MS);
    }
  }
}
