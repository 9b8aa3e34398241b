import type { AgentContext } from "./context.ts";
import { startReporting } from "./reporting/reporting.ts";
import { startSharedParts } from "./reporting/shared-parts.ts";

/** Shows every driver's claims. It takes no lock and writes nothing on the node. */
export async function observe(context: AgentContext): Promise<void> {
  await context.probes.listen();
  const reporting = startReporting(context, await startSharedParts(context));
  context.lifetime.defer(() => reporting.stop());
  context.probes.setReady(true, "observing");
}
