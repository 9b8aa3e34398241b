import { join } from "node:path";
import { NodeallocError } from "../../errors.ts";
import { limitText, readBytes, readNodeList, writeValue } from "./cgroup-files.ts";
import type { Cgroups } from "./cgroups.ts";
import { bytesText } from "./kinds.ts";

// Each function returns whether it had to repair, and throws when the kernel disagrees even then.

/** Any limit within the share will do: a lower one is kubelet's, from the pod's spec or a resize. */
export async function holdMemoryLimit(cgroups: Cgroups, path: string, share: bigint, limit: bigint): Promise<boolean> {
  const file = join(cgroups.directory("memory", path), cgroups.files.memoryLimit);
  const before = readBytes(file);
  if (before !== undefined && before <= share) return false;
  await writeValue(file, limit);
  const after = readBytes(file);
  if (after !== undefined && after <= share) return true;
  const found = after === undefined ? "gone" : limitText(after);
  throw new NodeallocError("unavailable", `${file} is ${found}, not ${bytesText(limit)}`);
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
