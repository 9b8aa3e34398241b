import type { Column, ResourceDefinition, Total, Totals } from "../../model/resource-definition.ts";
import { DRIVER } from "../../support/names.ts";
import { createBandwidthResource } from "./bandwidth.ts";
import { checkFloors, checkTrafficControl } from "./doctor.ts";
import { bandwidthFlags } from "./flags.ts";
import { RESOURCE_NAME } from "./grants.ts";
import { type BandwidthSettings, bandwidthSettingsSchema } from "./settings.ts";
import { bandwidthUsage } from "./usage.ts";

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
          "Set egressFloors: true for a NIC under bandwidth.interfaces, and run `kubectl nodealloc doctor`.",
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
  flags: bandwidthFlags,
  usage: bandwidthUsage,
  nodeChecks: () => ({ tc: checkTrafficControl, floors: checkFloors }),
};
