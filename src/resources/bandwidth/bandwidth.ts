import { join } from "node:path";
import type { Inventory } from "../../claims/device.ts";
import type { Notify } from "../../claims/notice.ts";
import type { EnforcementMode, Resource } from "../../claims/resource.ts";
import { NodeallocError } from "../../errors.ts";
import type { Logger } from "../../logger.ts";
import { NicDiscovery } from "./discovery.ts";
import { admitClaim, describeGrant, RESOURCE_NAME } from "./grants.ts";
import type { BandwidthSettings } from "./settings.ts";

export interface BandwidthOptions {
  readonly settings: BandwidthSettings;
  readonly sysfsDir: string;
  readonly stateDir: string;
  readonly enforcement: EnforcementMode;
  readonly notify: Notify;
  readonly log: Logger;
}

export function createBandwidthResource(options: BandwidthOptions): Resource {
  const { settings, sysfsDir, stateDir, log } = options;
  const discovery = new NicDiscovery(settings, sysfsDir, join(stateDir, "bandwidth"), log);
  const unsupported = () => Promise.reject(new NodeallocError("unsupported", "this build cannot shape traffic"));
  return {
    name: RESOURCE_NAME,
    sharedByPods: true,
    discover: async (): Promise<Inventory> => (settings.enabled ? discovery.scan() : { devices: [], findings: [] }),
    describe: describeGrant,
    admit: (claim) => admitClaim(claim, settings.interfaces),
    review: () => [],
    enforcer: {
      prepareClaim: async () => [],
      applyToPod: unsupported,
      limitContainer: async () => ({}),
      readBack: unsupported,
      removeFromPod: async () => {},
      removeClaim: async () => {},
      sweep: async () => [],
    },
  };
}
