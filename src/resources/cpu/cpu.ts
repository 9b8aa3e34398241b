import { join } from "node:path";
import { Cgroups } from "../../linux/cgroups.ts";
import { type Core, readCores, readIsolatedCpus, readOnlineCpus } from "../../linux/cpu-topology.ts";
import { Cpuset } from "../../linux/cpuset.ts";
import { EarlierValues } from "../../linux/earlier-values.ts";
import type { ClaimInfo } from "../../model/claim-info.ts";
import { type Finding, type Inventory, NUMA_NODE } from "../../model/device.ts";
import type { Enforcer } from "../../model/enforcer.ts";
import { type Allocations, claimsOnAny, type Resource } from "../../model/resource.ts";
import type { ResourceEnvironment } from "../../model/resource-definition.ts";
import { sum } from "../../support/arithmetic.ts";
import { invalid, NodeallocError } from "../../support/errors.ts";
import { RequiredRequests } from "../required-requests.ts";
import { chooseCpus, cpusInKernel, quietestFirst } from "./allocator.ts";
import {
  DISABLED,
  noCoreToSpare,
  ONLY_COUNTED,
  overcommitment,
  overlapWithKubelet,
  rivalOf,
  STATIC_POLICY,
  TURNED_OFF,
  whyUnenforceable,
} from "./findings.ts";
import { countOf, cpuGrants, RESOURCE, whyUncovered } from "./grants.ts";
import { CpuPlan, type CpuPlanOptions, cpuQuota } from "./plan.ts";
import { deviceOf, type Pool, poolsOf } from "./pools.ts";
import { QuietCores, type QuietOptions } from "./quiet/quiet-cores.ts";
import type { CpuSettings } from "./settings.ts";
import { measureCpus } from "./usage.ts";

export interface CpuResourceOptions extends ResourceEnvironment, Pick<QuietOptions, "connectToSystemd"> {
  readonly settings: CpuSettings;
}

function createEnforcer(options: CpuResourceOptions, requests: RequiredRequests, quiet: QuietCores): Enforcer {
  const { settings, sysfsDir, stateDir, kubeletOwnsCpus, log } = options;
  const nested = new EarlierValues(join(stateDir, RESOURCE, "nested-cpusets.json"), log);
  const today = (): CpuPlanOptions => {
    const cgroups = new Cgroups(sysfsDir);
    const whyOff = settings.enabled === false ? TURNED_OFF : kubeletOwnsCpus() ? STATIC_POLICY : undefined;
    const cpuset = new Cpuset(cgroups, "cpuset.cpus", nested);
    return { requests, cgroups, cpuset, quiet: quiet.plan(cgroups), whyOff };
  };
  return {
    plan: (node) => new CpuPlan(node, today()),
    overrides() {
      const { cgroups, cpuset } = today();
      return [...quiet.overrides(cgroups), cpuset, cpuQuota(cgroups)];
    },
  };
}

/** Whole cores by NUMA node. Does no I/O until it is called. */
export function createCpuResource(options: CpuResourceOptions): Resource {
  const { settings, sysfsDir, enforcement } = options;
  /** Read again only when a CPU goes on or off line. */
  let topology: { online: string; cores: readonly Core[] } | undefined;
  let pools: readonly Pool[] = [];
  const requests = new RequiredRequests(settings.requireRequests, whyUncovered);
  const quiet = new QuietCores({ ...options, enabled: settings.quietCores });

  async function discover(): Promise<Inventory> {
    if (settings.enabled === false) return { devices: [], findings: [], notOffered: DISABLED };
    const cgroups = new Cgroups(sysfsDir);
    const capped = enforcement === "none" ? ONLY_COUNTED : whyUnenforceable(cgroups);
    const obstacle = rivalOf(options) ?? (enforcement === "required" ? capped : undefined);
    // It is a problem only to an operator who asked for CPUs.
    if (obstacle) return { devices: [], findings: settings.enabled ? [obstacle] : [], notOffered: obstacle };
    return devicesOf(cgroups, capped);
  }

  function devicesOf(cgroups: Cgroups, capped: Finding | undefined): Inventory {
    const online = readOnlineCpus(sysfsDir);
    if (topology?.online !== online.join()) topology = { online: online.join(), cores: readCores(sysfsDir, online) };
    const allowed = new Cpuset(cgroups, "cpuset.cpus").effective(cgroups.kubepods("cpuset") ?? "");
    const kubelets = options.kubeletAllocatable()?.cpu;
    const processor = {
      cores: topology.cores,
      allowed: allowed?.length ? allowed : online,
      isolated: readIsolatedCpus(sysfsDir),
      reservedByKubelet: kubelets === undefined ? 0 : online.length - Number(kubelets / 1000n),
    };
    const found = poolsOf(processor, settings);
    pools = found.pools;
    const devices = pools.flatMap((pool) => deviceOf(pool, settings, capped) ?? []);
    const published = sum(devices.map(({ capacities }) => capacities.cpus?.allocatable ?? 0n));
    const overlap = kubelets === undefined ? [] : overlapWithKubelet(published, kubelets);
    const notOffered = devices.length === 0 && noCoreToSpare(settings, processor.isolated);
    return { devices, findings: [...found.findings, ...overlap], ...(notOffered && { notOffered }) };
  }

  function admit(claim: ClaimInfo, allocations: Allocations): void {
    // Either may have come since the last discovery.
    const rival = rivalOf(options);
    if (rival) throw new NodeallocError("unsupported", rival.message);
    const count = countOf(cpuGrants([claim]));
    if (count > (settings.maxPerClaim ?? count)) {
      throw invalid(`it asks for ${count} CPUs in whole cores, and cpu.maxPerClaim is ${settings.maxPerClaim}`);
    }
    requests.check(claim, claimsOnAny(allocations, pools));
  }

  return {
    name: RESOURCE,
    sharedByPods: false,
    discover,
    admit,
    describe({ name, attributes }, { request, adminAccess }, { cpus = 0n }) {
      if (!adminAccess && (cpus === 0n || cpus % BigInt(attributes.threadsPerCore ?? 1) !== 0n)) {
        const cores = `whole cores of ${attributes.threadsPerCore}`;
        throw invalid(
          `request ${request} was allocated ${cpus} CPUs of ${name}, which are not ${cores}; recreate the pod`,
        );
      }
      return { type: RESOURCE, ...(NUMA_NODE in attributes && { numaNode: String(attributes[NUMA_NODE]) }) };
    },
    choose: (claim, allocations) => chooseCpus(claim, quietestFirst(pools, quiet.cpusOfFixedInterrupts()), allocations),
    recover: (claim, pods, allocations) =>
      chooseCpus(claim, pools, allocations, (request) => cpusInKernel(new Cgroups(sysfsDir), claim, pods, request)),
    review(allocations) {
      const kubelets = options.kubeletAllocatable()?.cpu;
      return kubelets === undefined
        ? []
        : overcommitment(claimsOnAny(allocations, pools), allocations.pods(), kubelets);
    },
    measure: (pods) => measureCpus(sysfsDir, pods),
    enforcer: createEnforcer(options, requests, quiet),
  };
}
