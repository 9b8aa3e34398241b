import type { Resource } from "../model/resource.ts";
import type { NodeFacts, ResourceEnvironment } from "../model/resource-definition.ts";
import { RESOURCES } from "../resources/registry.ts";
import { silentLogger } from "../support/logger.ts";
import type { Config } from "./config/schema.ts";
import type { NodePaths } from "./options.ts";

/** For a command that uses the resources without an agent. Undoing asks for none of these. */
export const NO_AGENT = {
  kubeletOwnsMemory: () => false,
  kubeletOwnsCpus: () => false,
  kubeletAllocatable: () => undefined,
  drivers: () => [],
  recordEvent: () => {},
  log: silentLogger,
};

export function createResources(
  config: Config,
  { sysfsDir, stateDir }: NodePaths,
  services: NodeFacts & Pick<ResourceEnvironment, "recordEvent" | "log">,
): Resource[] {
  const environment = { ...services, sysfsDir, stateDir, enforcement: config.enforcement };
  return RESOURCES.map((resource) => resource.create(config[resource.name], environment));
}
