import { join } from "node:path";
import { readText } from "../../linux/cgroup-files.ts";
import { cgroupPath } from "../../linux/cgroup-path.ts";
import type { Cgroups } from "../../linux/cgroups.ts";
import type { Device } from "../../model/device.ts";
import type { LiveSandbox } from "../../model/sandbox.ts";
import type { Contest, Figures, MeasuredPod, Measurement, UsageDefinition } from "../../model/usage.ts";
import {
  cellOf,
  column,
  measureEach,
  percent,
  roundedUp,
  secondsStalled,
  showBesideGrant,
  sumKnown,
  waitingPanel,
} from "../usage.ts";
import type { BlockDevices } from "./block-devices.ts";
import { costOf, type IoStat, readIoStat } from "./io-cost.ts";
import { diskGrants, iopsOf, type Offer } from "./offers.ts";

export function measureDisks(
  cgroups: Cgroups,
  offers: readonly Offer[],
  pods: readonly MeasuredPod[],
): Promise<Measurement[]> {
  return measureEach(pods, ({ sandbox }, claim) => {
    const grants = diskGrants([claim]);
    const stats = readIoStat(cgroups, cgroupPath(sandbox.cgroupParent));
    const held = offers.filter(({ disk }) => grants.some(({ details }) => details.id === disk.id));
    // The kernel lists a disk only once the cgroup has used it.
    const total = (figure: (stat: IoStat, offer: Offer) => number): number | undefined =>
      sumKnown(held.map((offer) => figure(stats.get(offer.disk.number) ?? UNUSED, offer)));
    return {
      disk_iops_granted: iopsOf(grants),
      disk_operations_total: total((stat, { capacity }) => costOf(stat, capacity) * capacity.iops),
      disk_bytes_total: total(({ bytes }) => bytes),
    };
  });
}

const UNUSED: IoStat = { operations: 0, bytes: 0 };

/** On all disks, each operation as one. What passes a logical volume is counted on the disk beneath it. */
export function measureUse(cgroups: Cgroups, devices: BlockDevices, { sandbox }: LiveSandbox): Figures {
  const path = cgroupPath(sandbox.cgroupParent);
  const numbers = devices.disks().map(({ number }) => number);
  if (cgroups.version === 2) {
    const stats = readIoStat(cgroups, path);
    const total = (key: "operations" | "bytes") =>
      sumKnown(numbers.map((number) => (stats.get(number) ?? UNUSED)[key]));
    return { disk_operations_total: total("operations"), disk_bytes_total: total("bytes") };
  }
  const total = (file: string): number | undefined => {
    const text = readText(join(cgroups.directory("blkio", path), `blkio.throttle.${file}_recursive`));
    const counts = numbers.map((number) => new RegExp(`^${number} Total (\\d+)$`, "m").exec(text ?? "")?.[1] ?? 0);
    return text === undefined ? undefined : sumKnown(counts.map(Number));
  };
  return { disk_operations_total: total("io_serviced"), disk_bytes_total: total("io_service_bytes") };
}

export function measureWaiting(cgroups: Cgroups, { sandbox }: LiveSandbox): Figures {
  return { io_wait_seconds_total: secondsStalled(cgroups, cgroupPath(sandbox.cgroupParent), "io") };
}

export function measureDevice(devices: BlockDevices, { attributes, capacities }: Device): Figures {
  const completed = devices.completed({ name: String(attributes.name) });
  const capacity = { iops: Number(capacities.iops?.total), throughput: Number(attributes.throughput) };
  return { iops_total: completed && costOf(completed, capacity) * capacity.iops };
}

const IOPS = column("disk_iops_used", "count");
const BYTES = column("disk_bytes_per_second", "bytes");
const IO_WAIT = { figure: "io_wait", show: percent };

const contest: Contest = {
  amount: "iops",
  noun: "the disks",
  used: IOPS,
  granted: "disk_iops_granted",
  heldBack: ({ io_wait = 0 }) =>
    io_wait >= 0.2 ? { sign: `waited for I/O ${percent(io_wait)} of the time` } : undefined,
  enough: ({ disk_iops_used = 0 }, least) => String(roundedUp(Math.max(100, least, 2 * disk_iops_used))),
};

export const diskUsage: UsageDefinition = {
  metrics: {
    disk_iops_granted: "The floor of I/O, in operations a second.",
    disk_operations_total:
      "The pod's I/O on the granted disks as a floor counts it, with a large operation as several.",
    disk_bytes_total: "Bytes that the pod has read from the granted disks, and written to them.",
    io_wait_seconds_total: "Time in which the pod has waited for I/O.",
  },
  rates: (_, perSecond) => ({
    disk_iops_used: perSecond.disk_operations_total,
    disk_bytes_per_second: perSecond.disk_bytes_total,
    io_wait: perSecond.io_wait_seconds_total,
  }),
  columns: {
    IOPS: ({ disk_iops_used, disk_iops_granted }) => showBesideGrant(disk_iops_used, disk_iops_granted, "count"),
    "DISK-BYTES": cellOf(BYTES),
    "IO-WAIT": cellOf(IO_WAIT),
  },
  podColumns: { IOPS, "DISK-BYTES": BYTES, "IO-WAIT": IO_WAIT },
  contests: [contest],
  panels: [
    waitingPanel("Waiting for I/O", "io_wait_seconds_total"),
    {
      title: "Disk I/O, of the grant",
      unit: "percentunit",
      queries: {
        used: "rate(nodealloc_claim_disk_operations_total[$__rate_interval]) / nodealloc_claim_disk_iops_granted",
      },
    },
  ],
};
