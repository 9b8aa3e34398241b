import { join } from "node:path";
import { Cgroups } from "../../linux/cgroups.ts";
import { type Core, readCores, readIsolatedCpus, readOnlineCpus } from "../../linux/cpu-topology.ts";
import { Cpuset } from "../../linux/cpuset.ts";
import { EarlierValues } from "../../linux/earlier-values.ts";
import { type ClaimInfo, holdersOf } from "../../model/claim-info.ts";
import type { PodView } from "../../model/cluster.ts";
import { type Finding, type Inventory, NUMA_NODE } from "../../model/device.ts";
import type { Enforcer } from "../../model/enforcer.ts";
import { peakOf } from "../../model/phases.ts";
import { type Allocations, claimsOnAny, type Resource } from "../../model/resource.ts";
import type { NodeFacts, ResourceEnvironment } from "../../model/resource-definition.ts";
import { excess, sum } from "../../support/arithmetic.ts";
import { invalid, NodeallocError } from "../../support/errors.ts";
import { RequiredRequests } from "../required-requests.ts";
import { chooseCpus, cpusInKernel, quietestFirst } from "./allocator.ts";
import { countOf, cpuGrants, RESOURCE, whyUncovered } from "./grants.ts";
import { CpuPlan, type CpuPlanOptions, cpuQuota, whyUnenforceable } from "./plan.ts";
import { deviceOf, type Pool, poolsOf } from "./pools.ts";
import { QuietCores, type QuietOptions } from "./quiet/quiet-cores.ts";
import type { CpuSettings } from "./settings.ts";
import { measureCpus, measureDevice, measureUse, measureWaiting } from "./usage.ts";

export interface CpuResourceOptions extends ResourceEnvironment, Pick<QuietOptions, "connectToSystemd"> {
  readonly settings: CpuSettings;
}

/** DRA drivers that set the cpusets of containers. */
const PINNING_DRIVERS = ["dra.cpu"];

const STATIC_POLICY: Finding = {
  reason: "CpuManagerStatic",
  message:
    "kubelet's CPU manager has the static policy and pins CPUs itself, so nodealloc grants and keeps none; " +
    "set kubelet's cpuManagerPolicy to none, or cpu.enabled to false",
};

/** For a claim's status. Whatever shows that to a user adds the reason's remedy. */
const TURNED_OFF: Finding = {
  reason: "CpusDisabled",
  message: "cpu.enabled is false on this node, so all its CPUs are shared",
};

const DISABLED: Finding = { ...TURNED_OFF, message: `${TURNED_OFF.message}; set it to true` };

const ONLY_COUNTED: Finding = {
  reason: "EnforcementOff",
  message: "granted CPUs are only counted; set enforcement to required",
};

function noCoreToSpare({ systemReserved, grantIsolated }: CpuSettings, isolated: readonly number[]): Finding {
  const remedy =
    isolated.length > 0 && !grantIsolated
      ? "set cpu.grantIsolated to grant those in isolcpus"
      : systemReserved
        ? "list fewer in cpu.systemReserved"
        : "use a node with more cores";
  return {
    reason: "NoCoreToSpare",
    message: `every core is kept for the system and for pods without a claim; ${remedy}`,
  };
}

/** Why no CPUs may be granted, if another owner is in the way. */
function rivalOf({ kubeletOwnsCpus, drivers }: NodeFacts): Finding | undefined {
  if (kubeletOwnsCpus()) return STATIC_POLICY;
  const driver = drivers().find((name) => PINNING_DRIVERS.includes(name));
  if (driver === undefined) return undefined;
  return {
    reason: "OtherCpuDriver",
    message: `the driver ${driver} pins CPUs on this node, so nodealloc grants none; remove it, or set cpu.enabled to false`,
  };
}

const inCpus = (millicores: bigint): number => Number(millicores) / 1000;

/** `published` is in CPUs, and `kubelets` is the Node's allocatable in millicores. */
function overlapWithKubelet(published: bigint, kubelets: bigint): Finding[] {
  if (published * 1000n <= kubelets) return [];
  const message =
    `claims may take ${published} CPUs, but kubelet's reservations leave pods only ${inCpus(kubelets)}; ` +
    "add CPUs to cpu.systemReserved";
  return [{ reason: "ReservationBelowKubelet", message }];
}

/** A holder's own request is taken to mean the CPUs that it was granted, so they count once. */
function overcommitment(claims: readonly ClaimInfo[], pods: readonly PodView[], kubelets: bigint): Finding[] {
  const holders = holdersOf(claims);
  const grantedTo = (uid: string): bigint => countOf(cpuGrants(holders.get(uid)?.claims ?? [])) * 1000n;
  const requestOf = (pod: PodView): bigint => pod.cpuRequest ?? peakOf(pod.containers, ({ cpuRequest }) => cpuRequest);
  const requested = sum(pods.map((pod) => excess(requestOf(pod), grantedTo(pod.uid))));
  const granted = countOf(cpuGrants(claims));
  if (granted === 0n || granted * 1000n + requested <= kubelets) return [];
  const message =
    `kubelet leaves pods ${inCpus(kubelets)} CPUs, but claims come to ${granted} and pods' own requests to ` +
    `${inCpus(requested)} more; set cpu.requireRequests, so that the scheduler counts both`;
  return [{ reason: "CpusOvercommitted", message }];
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
    measureUse: (pod) => measureUse(sysfsDir, pod),
    measureWaiting: (pod) => measureWaiting(sysfsDir, pod),
    measureDevice: (device) => measureDevice(sysfsDir, device),
    enforcer: createEnforcer(options, requests, quiet),
  };
}
