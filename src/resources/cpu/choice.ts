/** Which CPUs a claim gets: chosen at admission, or read from the kernel when its record is lost. */
import { cgroupPath } from "../../linux/cgroup-path.ts";
import type { Cgroups } from "../../linux/cgroups.ts";
import { difference, formatCpuList, intersection, union } from "../../linux/cpu-list.ts";
import { Cpuset } from "../../linux/cpuset.ts";
import { boundContainers, type ClaimInfo, type Grant } from "../../model/claim-info.ts";
import type { Allocations } from "../../model/resource.ts";
import type { LiveSandbox } from "../../model/sandbox.ts";
import { NodeallocError } from "../../support/errors.ts";
import { pickCores } from "./allocator.ts";
import { countOf, cpuGrants, cpusOf } from "./grants.ts";
import type { Pool } from "./pools.ts";

/**
 * `heldBy` gives the CPUs that a request is thought to have already. They are kept where they can be, even if the pools
 * have shrunk since.
 */
export function chooseCpus(
  claim: ClaimInfo,
  pools: readonly Pool[],
  allocations: Allocations,
  heldBy: (request: string) => readonly number[] = () => [],
): Grant["details"][] {
  const grants = cpuGrants([claim]);
  const chosen = new Map<Grant, number[]>();
  const pick = (grant: Grant, within?: readonly number[]): void => {
    const taken = new Set([...cpusOf(cpuGrants(allocations.claimsOn(grant.device))), ...[...chosen.values()].flat()]);
    const isFree = (cpu: number): boolean => !taken.has(cpu) && (within?.includes(cpu) ?? true);
    const cores = pools.find(({ device }) => device === grant.device)?.cores ?? [];
    const [count, held] = [Number(countOf([grant])), within?.filter(isFree)];
    const free = cores.filter((core) => core.cpus.every(isFree));
    const cpus = pickCores(free, count) ?? (held?.length === count ? held : undefined);
    if (cpus) chosen.set(grant, cpus);
  };
  for (const grant of grants) pick(grant, heldBy(grant.request));
  for (const grant of grants) if (!chosen.has(grant)) pick(grant);

  return grants.map((grant) => {
    const cpus = chosen.get(grant);
    if (cpus) return { cpuset: formatCpuList(cpus) };
    throw new NodeallocError("shortage", `${grant.device} has no whole cores free that make ${countOf([grant])} CPUs`);
  });
}

/** The CPUs that every container of a request has, and no other container of its pod. */
export function cpusInKernel(
  cgroups: Cgroups,
  claim: ClaimInfo,
  pods: readonly LiveSandbox[],
  request: string,
): number[] {
  return union(
    pods.map(({ sandbox, containers }) => {
      const bound = boundContainers({ claim, request }, sandbox.pod.uid);
      const setsOf = (isBound: boolean): number[][] =>
        containers
          .filter(({ name }) => bound.includes(name) === isBound)
          .map(({ cgroupsPath }) => new Cpuset(cgroups, "cpuset.cpus").effective(cgroupPath(cgroupsPath)) ?? []);
      const [first = [], ...others] = setsOf(true);
      return difference(others.reduce(intersection, first), union(setsOf(false)));
    }),
  );
}
