import { Cgroups } from "../../linux/cgroups.ts";
import type { AmountFlag } from "../../model/amount-flag.ts";
import { note, pass, type Result } from "../../model/check.ts";
import type { ResourceDefinition } from "../../model/resource-definition.ts";
import { DRIVER } from "../../support/names.ts";
import { listFirst } from "../../support/short-list.ts";
import { BlockDevices } from "./block-devices.ts";
import { createDiskResource } from "./disk.ts";
import { IoCost, whyNoIoCost } from "./io-cost.ts";
import { RESOURCE } from "./offers.ts";
import { type DiskSettings, diskSettingsSchema, parseIops } from "./settings.ts";
import { diskUsage } from "./usage.ts";

const deviceClass = `${RESOURCE}.${DRIVER}`;
const unit = "count";

const iopsFlag: AmountFlag = {
  name: "iops",
  description: "disk operations a second that the pod is sure of, such as 3000",
  deviceType: RESOURCE,
  capacity: "iops",
  ofPod: true,
  parse(text) {
    const quantity = String(parseIops(text));
    return { text: quantity, deviceClass, quantity };
  },
};

/** No disk is offered by default, so a node that can have none has no fault. */
function checkDisks(sysfsDir: string): Result[] {
  const cgroups = new Cgroups(sysfsDir);
  const obstacle = whyNoIoCost(cgroups);
  if (obstacle) return [note(obstacle.message)];
  const disks = new BlockDevices(sysfsDir).disks();
  const names = disks.map(({ name, id }) => (id === name ? name : `${name} (ID ${id})`));
  const rivals = disks.flatMap((disk) => new IoCost(cgroups, disk).rival ?? []);
  return [
    pass(`the kernel has io.cost; its disks: ${listFirst(names, 32) || "none"}`),
    ...rivals.map(({ message }) => note(message)),
  ];
}

export const disk: ResourceDefinition<DiskSettings> = {
  name: RESOURCE,
  settings: diskSettingsSchema.prefault({}),
  create: createDiskResource,
  deviceClass,
  deviceTypes: [
    {
      type: RESOURCE,
      unit,
      classPrefix: RESOURCE,
      alignedOnRequest: true,
      hints: { none: "Name a disk and its capacity under disk.devices in the configuration." },
    },
  ],
  columns: [
    {
      name: "IOPS",
      field: "iops",
      description: "Operations a second over all disks",
      unit,
      total: (totals) => totals.ofDevices(RESOURCE, "iops"),
    },
  ],
  panel: { title: "Disk I/O", unit: "iops", devices: "disk-.*" },
  flags: [iopsFlag],
  usage: diskUsage,
  nodeChecks: ({ sysfsDir }) => ({ disks: () => checkDisks(sysfsDir) }),
};
