import { setImmediate } from "node:timers/promises";
import type { AgentContext } from "../context.ts";
import type { Core } from "./core.ts";

const TICK_MS = 5000;
const CHECK_RECORDS_MS = 30_000;
const SWEEP_MS = 300_000;

/** Retries and garbage collection; and, soon after the start and then seldom, a look for missing and leftover files. */
export function startHousekeeping(context: AgentContext, core: Core): void {
  const { lifetime } = context;
  lifetime.repeat("review of claims", TICK_MS, () => {
    core.pods.endVanished();
    return core.manager.tick();
  });
  lifetime.repeat("check of records", CHECK_RECORDS_MS, () => core.manager.checkRecords());

  let sweepAt = 0;
  let sweeping = Promise.resolve(true);
  lifetime.repeat("sweep", TICK_MS, async () => {
    if (performance.now() < sweepAt) return;
    sweepAt = performance.now() + SWEEP_MS;
    sweeping = sweep(context, core);
    if (!(await sweeping)) sweepAt = 0;
  });
  // A sweep that outlived the lock would take the next agent's files for leftovers.
  lifetime.defer(() => sweeping.catch(() => {}));
}

/** Returns false when it is too early to tell what is left over. */
async function sweep({ lifetime, log }: AgentContext, { manager, recordEvent }: Core): Promise<boolean> {
  const removed = await manager.sweep();
  if (!removed) return false;
  if (removed.length > 0) {
    log.warn({ removed }, "removed what belonged to no claim");
    const message = `Removed what belonged to no claim: ${removed.join(", ")}`;
    recordEvent({ type: "Normal", reason: "StraysRemoved", message });
  }
  for (const { info } of manager.reader.held()) {
    if (lifetime.signal.aborted) break;
    await manager.ensure(info);
    // Intact files are checked without a pause, and kubelet must be heard in between.
    await setImmediate();
  }
  return true;
}
