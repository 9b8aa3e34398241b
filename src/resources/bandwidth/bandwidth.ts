import { join } from "node:path";
import type { Device, Inventory } from "../../model/device.ts";
import type { Resource } from "../../model/resource.ts";
import type { NodeFacts, ResourceEnvironment } from "../../model/resource-definition.ts";
import { Attachments } from "./attachments.ts";
import { NicDiscovery } from "./discovery.ts";
import { BandwidthEnforcer } from "./enforcer.ts";
import { Floors } from "./floors/floors.ts";
import { admitClaim, describeGrant, RESOURCE_NAME } from "./grants.ts";
import { TrafficCounters } from "./measure.ts";
import { PARAMETERS } from "./parameters.ts";
import type { BandwidthSettings } from "./settings.ts";
import { shapingObstacle } from "./support.ts";

export interface BandwidthOptions extends Omit<ResourceEnvironment, keyof NodeFacts> {
  readonly settings: BandwidthSettings;
}

export function createBandwidthResource(options: BandwidthOptions): Resource {
  const { settings, sysfsDir, stateDir, enforcement, recordEvent, log } = options;
  const cacheDir = join(stateDir, "bandwidth");
  const discovery = new NicDiscovery(settings, sysfsDir, cacheDir, log);
  const whyShapingFails = shapingObstacle();

  const attachments = new Attachments(join(cacheDir, "pods"), log);
  const floors = new Floors(attachments, log);
  const counters = new TrafficCounters(attachments);
  const wantsFloors = enforcement !== "none" && settings.interfaces.some((rule) => rule.egressFloors);

  async function discover(): Promise<Inventory> {
    if (!settings.enabled && !wantsFloors) return { devices: [], findings: [] };
    const { uplinks, ...scanned } = await discovery.scan();
    const inventory = wantsFloors ? withFloors(scanned, await floors.keepOn(uplinks)) : scanned;
    // Existing grants keep their floors.
    if (!settings.enabled) return { devices: [], findings: [] };
    if (enforcement === "none" || inventory.devices.length === 0) return inventory;
    const message = await whyShapingFails();
    if (message === undefined) return inventory;
    return {
      devices: enforcement === "required" ? [] : inventory.devices,
      findings: [...inventory.findings, { reason: "ShapingUnsupported", message }],
    };
  }

  return {
    name: RESOURCE_NAME,
    sharedByPods: true,
    parameters: PARAMETERS,
    discover,
    describe: describeGrant,
    admit: (claim) => admitClaim(claim, settings.interfaces),
    review: () => [],
    measure: (pods) => counters.measure(pods),
    enforcer: new BandwidthEnforcer(attachments, floors, recordEvent, log, enforcement),
  };
}

/** `obstacles` has each NIC that should have floors, with the reason if it has none. */
function withFloors({ devices, findings }: Inventory, obstacles: ReadonlyMap<string, string | undefined>): Inventory {
  const guaranteed = (device: Device): Device => {
    const { attributes, capacities } = device;
    const nic = String(attributes.interface);
    if (!obstacles.has(nic) || obstacles.get(nic) || !capacities.egress) return device;
    const egress = { ...capacities.egress, guaranteed: true };
    return { ...device, attributes: { ...attributes, egressFloors: true }, capacities: { ...capacities, egress } };
  };
  const blocked = [...obstacles].flatMap(([nic, why]) =>
    why
      ? { reason: "EgressFloorsUnavailable" as const, message: `${JSON.stringify(nic)} has no egress floors: ${why}` }
      : [],
  );
  return { devices: devices.map(guaranteed), findings: [...findings, ...blocked] };
}
