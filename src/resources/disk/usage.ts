import { cgroupPath } from "../../linux/cgroup-path.ts";
import type { Cgroups } from "../../linux/cgroups.ts";
import type { MeasuredPod, Measurement, UsageDefinition } from "../../model/usage.ts";
import { measureEach, show, showBesideGrant, sumKnown } from "../usage.ts";
import { type IoStat, paced, readIoStat } from "./io-cost.ts";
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
    const total = (figure: (stat: IoStat, offer: Offer) => number | undefined): number | undefined =>
      sumKnown(held.map((offer) => figure(stats.get(offer.disk.number) ?? UNUSED, offer)));
    return {
      disk_iops_granted: iopsOf(grants),
      disk_operations_total: total(
        ({ chargedSeconds }, { capacity }) => chargedSeconds && chargedSeconds * paced(capacity).iops,
      ),
      disk_bytes_total: total(({ bytes }) => bytes),
    };
  });
}

const UNUSED: IoStat = { operations: 0, bytes: 0, chargedSeconds: 0 };

export const diskUsage: UsageDefinition = {
  metrics: {
    disk_iops_granted: "The floor of I/O, in operations a second.",
    disk_operations_total:
      "The pod's I/O on the granted disks as a floor counts it, with a large operation as several.",
    disk_bytes_total: "Bytes that the pod has read from the granted disks, and written to them.",
  },
  rates: (_, perSecond) => ({
    disk_iops_used: perSecond.disk_operations_total,
    disk_bytes_per_second: perSecond.disk_bytes_total,
  }),
  columns: {
    IOPS: ({ disk_iops_used, disk_iops_granted }) => showBesideGrant(disk_iops_used, disk_iops_granted, "count"),
    "DISK-B/S": ({ disk_bytes_per_second }) => show(disk_bytes_per_second, "bytes"),
  },
  panels: [
    {
      title: "Disk I/O, of the grant",
      unit: "percentunit",
      queries: {
        used: "rate(nodealloc_claim_disk_operations_total[$__rate_interval]) / nodealloc_claim_disk_iops_granted",
      },
    },
  ],
};
