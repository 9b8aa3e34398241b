import { join } from "node:path";
import { min, roundDown } from "../../arithmetic.ts";
import type { Container } from "../../claims/enforcer.ts";
import { NodeallocError } from "../../errors.ts";
import { readBytes, readNodeList, readText, writeValue } from "./cgroup-files.ts";
import type { Cgroups } from "./cgroups.ts";
import { type ContainerPlan, memoryLimitOf } from "./pod-plan.ts";

// Each function returns whether it had to repair, and throws when the kernel disagrees even then.

/** The kernel rounds a limit down to whole pages, which are at most this large. */
const LARGEST_PAGE = 65_536n;

/**
 * Any limit from the one in the pod's spec up to the share will do. Within that range it is kubelet's, which may be in
 * the middle of a resize.
 */
export async function holdMemoryLimit(
  cgroups: Cgroups,
  path: string,
  plan: ContainerPlan,
  container: Container,
): Promise<boolean> {
  const limit = memoryLimitOf(plan, container);
  if (limit === undefined) return false;
  const directory = cgroups.directory("memory", path);
  const file = join(directory, cgroups.files.memoryLimit);
  const least = roundDown(min(limit, plan.statedMemory ?? limit), LARGEST_PAGE);
  const holds = (): boolean => {
    const actual = readBytes(file);
    return actual !== undefined && least <= actual && actual <= (plan.memoryShare ?? limit);
  };
  if (holds()) return false;
  // cgroup v1 refuses a limit above the one on memory and swap together.
  const withSwap = join(directory, "memory.memsw.limit_in_bytes");
  if ((readBytes(withSwap) ?? limit) < limit) await writeValue(withSwap, limit);
  await writeValue(file, limit);
  if (holds()) return true;
  throw new NodeallocError("unavailable", `${file} is ${readText(file) ?? "gone"}, not ${limit}`);
}

/** Goes by the nodes in effect, which differ from those written when an ancestor forbids them. */
export async function holdNumaNodes(
  cgroups: Cgroups,
  path: string,
  numaNodes: readonly number[],
  mayWrite: boolean,
): Promise<boolean> {
  const directory = cgroups.directory("cpuset", path);
  const file = join(directory, cgroups.files.effectiveNodes);
  const wanted = numaNodes.join(",");
  const inEffect = (): string | undefined => readNodeList(file)?.join(",");
  if (inEffect() === wanted) return false;
  if (mayWrite) {
    // cgroup v2 always moves the pages that are already there.
    if (cgroups.version === 1) await writeValue(join(directory, "cpuset.memory_migrate"), "1");
    await writeValue(join(directory, "cpuset.mems"), wanted);
    if (inEffect() === wanted) return true;
  }
  throw new NodeallocError("unavailable", `${file} is ${inEffect() || "empty"}, not ${wanted}`);
}
