import type { AgentContext } from "../context.ts";
import type { Core } from "./core.ts";

const TICK_MS = 5000;
const SWEEP_MS = 300_000;

/** The core's retries and release rule; and, soon after the start and then seldom, a look for missing and stray files. */
export function startHousekeeping({ lifetime, log }: AgentContext, { manager, enforcement, notify }: Core): void {
  lifetime.repeat("review of claims", TICK_MS, () => manager.tick());

  let sweepAt = 0;
  lifetime.repeat("sweep", TICK_MS, async () => {
    if (performance.now() < sweepAt || !manager.certain) return;
    sweepAt = performance.now() + SWEEP_MS;
    await manager.ensureAll();
    const removed = await enforcement.sweep();
    if (removed.length === 0) return;
    log.warn({ removed }, "removed what belonged to no claim");
    notify({
      type: "Normal",
      reason: "StraysRemoved",
      message: `Removed what belonged to no claim: ${removed.join(", ")}`,
    });
  });
}
