import { Cgroups } from "../../linux/cgroups.ts";
import { MAX_CPUS } from "../../linux/cpu-list.ts";
import { readCores, readOnlineCpus } from "../../linux/cpu-topology.ts";
import type { AmountFlag } from "../../model/amount-flag.ts";
import { pass, type Result, warn } from "../../model/check.ts";
import type { ResourceDefinition } from "../../model/resource-definition.ts";
import { invalid } from "../../support/errors.ts";
import { DRIVER } from "../../support/names.ts";
import { parseMillis } from "../../support/quantity.ts";
import { quote } from "../../support/safe-text.ts";
import { createCpuResource } from "./cpu.ts";
import { RESOURCE } from "./grants.ts";
import { whyUnenforceable } from "./plan.ts";
import { type CpuSettings, cpuSettingsSchema } from "./settings.ts";
import { cpuUsage } from "./usage.ts";

function parseCount(text: string): bigint {
  const millis = /^\+?(\d{1,20}(\.\d{1,9})?|\.\d{1,9})m?$/.test(text) ? parseMillis(text) : 0n;
  const count = (millis + 999n) / 1000n;
  if (count < 1n || count > MAX_CPUS) {
    throw invalid(`${quote(text)} is not a number of CPUs from 1 to ${MAX_CPUS}, such as 2`);
  }
  if (millis % 1000n === 0n) return count;
  throw invalid(`exclusive CPUs are whole, and ${text} is not; did you mean ${count}?`);
}

const cpusFlag: AmountFlag = {
  name: "cpus",
  description: "exclusive logical CPUs for the container, such as 2",
  deviceType: RESOURCE,
  capacity: "cpus",
  unroundedOn: (count) => `${count} % device.attributes["${DRIVER}"].threadsPerCore == 0`,
  parse(text) {
    const quantity = String(parseCount(text));
    return { text: quantity, deviceClass: `cpu.${DRIVER}`, quantity, containerResource: "cpu" };
  },
};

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
      hints: { none: "`kubectl nodealloc doctor` says why each node offers no CPUs." },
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
