import { Cgroups } from "../../linux/cgroups.ts";
import { readCores, readOnlineCpus } from "../../linux/cpu-topology.ts";
import { pass, type Result, warn } from "../../model/check.ts";
import type { ResourceDefinition } from "../../model/resource-definition.ts";
import { DRIVER } from "../../support/names.ts";
import { createCpuResource } from "./cpu.ts";
import { whyUnenforceable } from "./findings.ts";
import { cpusFlag } from "./flag.ts";
import { RESOURCE } from "./grants.ts";
import { type CpuSettings, cpuSettingsSchema } from "./settings.ts";
import { cpuUsage } from "./usage.ts";

const unit = "count";

function checkCpus(sysfsDir: string): Result {
  const obstacle = whyUnenforceable(new Cgroups(sysfsDir));
  if (obstacle)
    return warn(obstacle.message, "To grant CPUs, run as root on a kernel with the cpu and cpuset controllers.");
  const online = readOnlineCpus(sysfsDir);
  return pass(
    `${readCores(sysfsDir, online).length} cores with ${online.length} CPUs, and the cpu and cpuset controllers`,
  );
}

export const cpu: ResourceDefinition<CpuSettings> = {
  name: RESOURCE,
  settings: cpuSettingsSchema.prefault({}),
  create: (settings, environment) => createCpuResource({ ...environment, settings }),
  deviceClass: `cpu.${DRIVER}`,
  deviceTypes: [
    {
      type: RESOURCE,
      unit,
      classPrefix: "cpu",
      hints: { none: "Set cpu.enabled to true in the agent's configuration." },
    },
  ],
  columns: [
    {
      name: "CPUs",
      field: "cpus",
      description: "Exclusive logical CPUs",
      unit,
      total: (totals) => totals.ofDevices(RESOURCE, "cpus"),
    },
  ],
  panel: { title: "Exclusive CPUs", unit: "short", devices: "cpu-.*" },
  flags: [cpusFlag],
  usage: cpuUsage,
  nodeChecks: ({ sysfsDir }) => ({ cpus: () => checkCpus(sysfsDir) }),
};
