import manifest from "../../package.json" with { type: "json" };
import { ApiClient } from "../kube/api-client.ts";
import { ClusterCache } from "../kube/cluster-cache.ts";
import { loadCredentials } from "../kube/credentials.ts";
import { NodeWatch } from "../kube/node-watch.ts";
import { createLogger } from "../support/json-logger.ts";
import { loadConfig } from "./config/load.ts";
import type { AgentContext } from "./context.ts";
import { Lifetime } from "./lifetime.ts";
import { manage } from "./manage/manage.ts";
import { addApiMetrics, addProcessMetrics, Metrics } from "./metrics.ts";
import type { AgentOptions } from "./options.ts";
import { Probes } from "./probes.ts";
import { startReporting, startSharedParts } from "./reporting/reporting.ts";

/** A part that hangs must not keep the lock from a successor. Ending at any point is safe. */
const LONGEST_SHUTDOWN_MS = 15_000;

/** Runs until SIGTERM or SIGINT. Throws when the agent cannot start. */
export async function runAgent(options: AgentOptions): Promise<void> {
  const configFile = loadConfig(options.config);
  const credentials = await loadCredentials({ kubeconfig: options.kubeconfig });
  const log = createLogger(options.logLevel, { node: options.nodeName });
  const lifetime = new Lifetime(log);
  for (const signal of ["SIGTERM", "SIGINT"]) process.on(signal, () => lifetime.end(signal));
  void lifetime.ended.then(() => {
    setTimeout(() => {
      log.error({}, "the shutdown took too long");
      process.exit(1);
    }, LONGEST_SHUTDOWN_MS).unref();
  });

  const { mode } = configFile.base;
  log.info({ version: manifest.version, mode }, "starting");
  try {
    const { nodeName } = options;
    const metrics = new Metrics();
    const probes = new Probes(options.listen, options.readyFile, metrics.registry);
    lifetime.defer(() => probes.close());
    const api = new ApiClient({ credentials, logger: log });
    lifetime.defer(() => api.close());
    const cluster = lifetime.run(new ClusterCache({ client: api, nodeName, logger: log }));
    const node = lifetime.run(new NodeWatch({ client: api, nodeName, logger: log }));
    addProcessMetrics(metrics, manifest.version);
    addApiMetrics(metrics, api, () => cluster.watchStates());

    const context: AgentContext = { options, configFile, lifetime, log, api, cluster, node, metrics, probes };
    await (mode === "observe" ? observe(context) : manage(context));
    await lifetime.ended;
  } catch (error) {
    if (error !== lifetime.signal.reason) throw error;
  } finally {
    await lifetime.unwind();
  }
  log.info({}, "stopped");
}

/** Shows every driver's claims. It takes no lock and writes nothing on the node. */
async function observe(context: AgentContext): Promise<void> {
  await context.probes.listen();
  startReporting(context, await startSharedParts(context));
  context.probes.setReady(true, "observing");
}
