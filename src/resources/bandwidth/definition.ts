import { join } from "node:path";
import { Iproute } from "../../linux/iproute/iproute.ts";
import type { AmountFlag } from "../../model/amount-flag.ts";
import { type Finding, type Inventory, UNENFORCED } from "../../model/device.ts";
import type { Resource } from "../../model/resource.ts";
import type {
  Column,
  NodeFacts,
  ResourceDefinition,
  ResourceEnvironment,
  Total,
  Totals,
} from "../../model/resource-definition.ts";
import { invalid } from "../../support/errors.ts";
import { DRIVER } from "../../support/names.ts";
import { Attachments } from "./attachments.ts";
import { NicDiscovery } from "./discovery.ts";
import { BandwidthEnforcer } from "./enforcer.ts";
import { Floors, type UplinkState } from "./floors/floors.ts";
import { offer } from "./floors/guarantee.ts";
import { whyTaken } from "./floors/tree.ts";
import { admitClaim, describeGrant, PARAMETERS, RESOURCE_NAME } from "./grants.ts";
import { readTrafficControl } from "./kernel-state.ts";
import { DIRECTIONS, formatRate, parseRate } from "./rate.ts";
import { type BandwidthSettings, bandwidthSettingsSchema } from "./settings.ts";
import { checkFloors, checkTrafficControl, kernelTrial } from "./trials.ts";
import { bandwidthUsage, measureDevice, measureUse, measureWaiting, TrafficCounters } from "./usage.ts";

const flags: readonly AmountFlag[] = DIRECTIONS.map((direction) => ({
  name: direction,
  description: `bit/s that the pod may ${direction === "egress" ? "send" : "receive"}, such as 100M`,
  deviceType: "nic",
  capacity: direction,
  ofPod: true,
  needsPodNetwork: true,
  isAlwaysCap: direction === "ingress",
  annotation: `kubernetes.io/${direction}-bandwidth`,
  parse(text) {
    const rate = parseRate(text);
    if (rate === 0n) throw invalid("expected a rate above 0, such as 100M");
    const quantity = formatRate(rate);
    return { text: quantity, deviceClass: `bandwidth.${DRIVER}`, quantity };
  },
}));

const unit = "bitsPerSecond";

function fuller(totals: Totals): Total | undefined {
  const [out, into] = [totals.ofDevices("nic", "egress"), totals.ofDevices("nic", "ingress")];
  return out && into && (into.granted * out.allocatable > out.granted * into.allocatable ? into : out);
}

function direction(name: string, field: string, description: string): Column {
  return { name, field, description, unit, wide: true, total: (totals) => totals.ofDevices("nic", field) };
}

export const bandwidth: ResourceDefinition<BandwidthSettings> = {
  name: RESOURCE_NAME,
  settings: bandwidthSettingsSchema.prefault({}),
  create: (settings, environment) => createBandwidthResource({ ...environment, settings }),
  deviceClass: `bandwidth.${DRIVER}`,
  deviceTypes: [
    {
      type: "nic",
      unit,
      mayLackNumaNode: true,
      classPrefix: "bandwidth",
      features: {
        egressFloors:
          "`kubectl nodealloc doctor` says what keeps each NIC from having floors, such as egressFloors: false.",
      },
      hints: {
        none: "Name a NIC and its speed under bandwidth.interfaces in the configuration.",
        noNumaNode: "Or set the NIC's numaNode under bandwidth.interfaces in the agent's configuration.",
      },
    },
  ],
  columns: [
    {
      name: "Bandwidth",
      field: "bandwidth",
      description: "Bit/s over all NICs, in the direction that is fuller",
      unit,
      total: fuller,
    },
    direction("Egress", "egress", "Outgoing bit/s over all NICs"),
    direction("Ingress", "ingress", "Incoming bit/s over all NICs"),
  ],
  panel: { title: "Bandwidth", unit: "bps", devices: "nic-.*" },
  flags,
  usage: bandwidthUsage,
  nodeChecks: () => ({ tc: checkTrafficControl, floors: checkFloors }),
  preview: previewNics,
};

export interface BandwidthOptions extends Omit<ResourceEnvironment, keyof NodeFacts> {
  readonly settings: BandwidthSettings;
}

const DISABLED: Finding = { reason: "BandwidthDisabled", message: "it is turned off; set bandwidth.enabled: true" };

export function createBandwidthResource(options: BandwidthOptions): Resource {
  const { settings, sysfsDir, stateDir, enforcement, recordEvent, log } = options;
  const cacheDir = join(stateDir, "bandwidth");
  const discovery = new NicDiscovery(settings, sysfsDir, cacheDir, log);
  const findLacks = kernelTrial();

  const attachments = new Attachments(join(cacheDir, "pods"), log);
  const floors = new Floors(attachments, log);
  const counters = new TrafficCounters(attachments);

  async function discover(): Promise<Inventory> {
    if (!settings.enabled) {
      // Existing grants keep their floors.
      const scanned = enforcement === "none" ? undefined : await discovery.scan().catch(() => undefined);
      if (scanned) await floors.keepOn({ uplinks: scanned.uplinks, capped: scanned.capped, lacks: {} });
      return { devices: [], findings: [], notOffered: DISABLED };
    }
    const { uplinks, capped, ...inventory } = await discovery.scan();
    if (enforcement === "none")
      return { ...inventory, devices: inventory.devices.map((each) => ({ ...each, capped: UNENFORCED })) };
    const lacks = inventory.devices.length > 0 ? await findLacks() : {};
    await floors.keepOn({ uplinks, capped, lacks });
    const offers = inventory.devices.map((device) => offer(device, (nic) => floors.stateOf(nic)));
    const faults: readonly Finding[] = lacks.caps
      ? [{ reason: "ShapingUnsupported", message: lacks.caps }]
      : offers.flatMap(({ findings }) => findings);
    return {
      ...inventory,
      devices: lacks.caps && enforcement === "required" ? [] : offers.map(({ device }) => device),
      findings: [...inventory.findings, ...faults],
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
    measureUse,
    measureWaiting,
    measureDevice: (device) => measureDevice(sysfsDir, device),
    enforcer: new BandwidthEnforcer(attachments, floors, recordEvent, log, enforcement),
  };
}

// What an agent would offer of this node's NICs, found by reading alone.

async function previewNics(
  settings: BandwidthSettings,
  { sysfsDir, stateDir, log }: ResourceEnvironment,
): Promise<Inventory> {
  const { uplinks, capped, ...inventory } = await new NicDiscovery(settings, sysfsDir, stateDir, log).scan();
  if (inventory.devices.length === 0) return inventory;
  const trial = checkFloors();
  if (trial.status === "skip") throw new Error(trial.message);
  const { qdiscs } = await Iproute.in(undefined, (onHost) => readTrafficControl(onHost, []));
  const states = new Map<string, UplinkState | Finding>(capped);
  for (const uplink of uplinks) {
    const obstacle = whyTaken(qdiscs.get(uplink.name)) ?? (trial.status === "pass" ? undefined : trial.message);
    states.set(uplink.name, { ...uplink, obstacle, weaknesses: [], granted: 0n });
  }
  const devices = inventory.devices.map((device) => {
    const state = states.get(String(device.attributes.interface));
    return state ? offer(device, () => state).device : device;
  });
  return { ...inventory, devices };
}
