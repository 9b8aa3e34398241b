import { Cgroups } from "../../linux/cgroups.ts";
import { readNumaTopology } from "../../linux/numa-topology.ts";
import type { Device, Finding, Inventory } from "../../model/device.ts";
import { type Allocations, claimsOnAny } from "../../model/resource.ts";
import { sum } from "../../support/arithmetic.ts";
import { formatRounded } from "../../support/quantity.ts";
import { bytesOnDevice } from "./budgets.ts";
import { whyUnenforceable } from "./cgroup-limits.ts";
import { dedicatedNodes, openings } from "./dedicated.ts";
import { dedicatedFindings, settingFindings } from "./dedicated-findings.ts";
import { demandsOf } from "./demands.ts";
import { deviceOf } from "./devices.ts";
import { bytesText, isHugePages } from "./kinds.ts";
import { Kubepods } from "./kubepods.ts";
import { type Pool, poolsOf } from "./pools.ts";
import type { MemorySettings } from "./settings.ts";

export interface DiscoveryOptions {
  readonly settings: MemorySettings;
  readonly sysfsDir: string;
  /** Whether to hold back what cannot be enforced. */
  readonly enforceableOnly: boolean;
  /** Whether limits are set at all. */
  readonly enforcing: boolean;
  /** The Node's allocatable memory, where it is known. */
  readonly kubelets?: bigint;
}

export function discoverDevices(options: DiscoveryOptions, allocations: Allocations): Inventory & { pools: Pool[] } {
  const topology = readNumaTopology(options.sysfsDir);
  const cgroups = new Cgroups(options.sysfsDir);
  const pools = poolsOf(topology, options.settings);
  const withheld = new Map<string, { obstacle: Finding; names: string[] }>();
  const listed = options.enforcing ? dedicatedNodes(cgroups, options.settings) : [];
  const claims = claimsOnAny(allocations, listed.length > 0 ? pools.map(({ device }) => device) : []);
  const opened = openings(pools, listed, claims, (kind) =>
    sum(demandsOf(kind, claims, allocations.pods()).map(({ requested }) => requested)),
  );
  const dedicated = listed.filter((node) => !opened.some(({ numaNode }) => numaNode === node));
  const deviceOptions = { numa: topology.numa, dedicated, maxPerClaim: options.settings.maxPerClaim };

  const devices = pools.flatMap((pool) => {
    const granted = sum(allocations.claimsOn(pool.device).map((claim) => bytesOnDevice(claim, pool.device)));
    const device = deviceOf(pool, granted, deviceOptions);
    if (!device) return [];
    const obstacle = options.enforceableOnly ? whyUnenforceable(cgroups, pool.kind, topology.numa) : undefined;
    if (!obstacle) return device;
    withheld.set(obstacle.message, {
      obstacle,
      names: [...(withheld.get(obstacle.message)?.names ?? []), device.name],
    });
    return [];
  });

  const findings = [
    ...[...withheld.values()].map(({ obstacle, names }) => ({
      reason: obstacle.reason,
      message: `not publishing ${names.join(", ")}: ${obstacle.message}`,
    })),
    ...reservationFindings(options.settings, pools),
    ...kubeletLimitFindings(cgroups, pools),
    ...overlapWithKubelet(options, devices),
    ...settingFindings(cgroups, options.settings),
    ...opened.map(({ finding }) => finding),
    ...dedicatedFindings(cgroups, options.sysfsDir, { pools, dedicated }, allocations),
  ];
  return { devices, findings, pools };
}

/** Only where a guarantee is on. With the defaults nothing is kept back, and a grant is only a limit. */
function overlapWithKubelet({ settings, kubelets }: DiscoveryOptions, devices: readonly Device[]): Finding[] {
  const guarantees = settings.protect || settings.requireRequests || settings.dedicatedNumaNodes.length > 0;
  const memory = devices.filter(({ attributes }) => attributes.type === "memory");
  const published = sum(memory.map(({ capacities }) => capacities.size?.allocatable ?? 0n));
  if (!guarantees || kubelets === undefined || published <= kubelets) return [];
  const message =
    `claims may take ${formatRounded(published, "bytes")} of memory, but kubelet's reservations leave pods only ` +
    `${formatRounded(kubelets, "bytes")}; raise memory.systemReserved`;
  return [{ reason: "ReservationBelowKubelet", message }];
}

function reservationFindings(settings: MemorySettings, pools: readonly Pool[]): Finding[] {
  const absent = settings.systemReserved
    .filter(({ numaNode }) => !pools.some((pool) => pool.numaNode === numaNode))
    .map(({ numaNode }) => ({
      reason: "ReservedNumaNodeAbsent" as const,
      message: `memory.systemReserved lists NUMA node ${numaNode}, which this machine does not have; it is ignored`,
    }));
  const excessive = pools
    .filter((pool) => pool.systemReserved > pool.exact)
    .map(({ device, systemReserved, steady }) => ({
      reason: "ReservationExceedsCapacity" as const,
      message: `memory.systemReserved keeps back ${bytesText(systemReserved)} of ${device}, which has ${bytesText(steady)}`,
    }));
  return [...absent, ...excessive];
}

function kubeletLimitFindings(cgroups: Cgroups, pools: readonly Pool[]): Finding[] {
  const filled = pools.filter((pool) => pool.exact > pool.systemReserved);
  const kinds = [...new Set(filled.map((pool) => pool.kind).filter(isHugePages))];
  const kubepods = kinds.length > 0 ? Kubepods.find(cgroups) : undefined;
  return kinds.flatMap((kind) => {
    const published = sum(filled.filter((pool) => pool.kind === kind).map((pool) => pool.exact - pool.systemReserved));
    const limit = kubepods?.limit(kind);
    if (!limit || limit.bytes >= published) return [];
    return {
      reason: "HugePagesLimitedByKubelet",
      message:
        `the pools have ${bytesText(published)} of ${kind} to give, but ${limit.file} lets pods have ` +
        `${bytesText(limit.bytes)}; restart kubelet if they grew after it started, or else raise memory.systemReserved`,
    };
  });
}
