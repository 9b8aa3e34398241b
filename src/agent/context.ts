import type { ApiClient } from "../kube/api-client.ts";
import type { ClusterCache } from "../kube/cluster-cache.ts";
import type { NodeWatch } from "../kube/node-watch.ts";
import type { Logger } from "../support/logger.ts";
import type { ConfigFile } from "./config/load.ts";
import type { Lifetime } from "./lifetime.ts";
import type { Metrics } from "./metrics.ts";
import type { AgentOptions } from "./options.ts";
import type { Probes } from "./probes.ts";

/** What both modes start with. All of it only reads, so a standby has it too. */
export interface AgentContext {
  readonly options: AgentOptions;
  readonly configFile: ConfigFile;
  readonly lifetime: Lifetime;
  readonly log: Logger;
  readonly api: ApiClient;
  readonly cluster: ClusterCache;
  readonly node: NodeWatch;
  readonly metrics: Metrics;
  readonly probes: Probes;
}
