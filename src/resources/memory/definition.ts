import type { ResourceDefinition } from "../../model/resource-definition.ts";
import { DRIVER } from "../../support/names.ts";
import { checkCgroups, checkKubeletPolicy } from "./doctor.ts";
import { memoryFlags } from "./flags.ts";
import { RESOURCE } from "./kinds.ts";
import { createMemoryResource } from "./memory.ts";
import { type MemorySettings, memorySettingsSchema } from "./settings.ts";
import { memoryUsage } from "./usage.ts";

const unit = "bytes";

export const memory: ResourceDefinition<MemorySettings> = {
  name: RESOURCE,
  settings: memorySettingsSchema.prefault({}),
  create: (settings, environment) => createMemoryResource({ ...environment, settings }),
  deviceClass: `memory.${DRIVER}`,
  deviceTypes: [
    {
      type: "memory",
      unit,
      classPrefix: "memory",
      features: { dedicated: "List a NUMA node under memory.dedicatedNumaNodes, on a machine that has several." },
    },
    { type: "hugepages", unit, classPrefix: "hugepages", hints: { none: "Reserve pages of that size on a node." } },
  ],
  columns: [
    {
      name: "Memory",
      field: "memory",
      description: "Memory of nodealloc's devices, or else of kubelet's Static policy",
      unit,
      total: (totals) => totals.ofDevices("memory", "size") ?? totals.ofKubelet(/^memory$/),
    },
    {
      name: "HugePages",
      field: "hugePages",
      description: "Huge pages of all sizes",
      unit,
      total: (totals) => totals.ofDevices("hugepages", "size") ?? totals.ofKubelet(/^hugepages-/),
    },
  ],
  panel: { title: "Memory and huge pages", unit, devices: "(memory|hugepages)-.*" },
  flags: memoryFlags,
  usage: memoryUsage,
  nodeChecks: ({ sysfsDir }) => ({ cgroups: () => checkCgroups(sysfsDir) }),
  checkKubeletPolicy,
};
