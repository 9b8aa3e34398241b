/** Kubelet allows a pod only the huge pages in its spec, and NRI cannot change the pod's cgroup. */
import { join } from "node:path";
import { readBytes, writeValueNow } from "../../linux/cgroup-files.ts";
import { cgroupPath } from "../../linux/cgroup-path.ts";
import type { Cgroups } from "../../linux/cgroups.ts";
import type { ClaimedPod, Setting, Wanted } from "../../model/enforcer.ts";
import { excess, max } from "../../support/arithmetic.ts";
import { claimUidsOf } from "./budgets.ts";
import { bytesSetting, hugetlbLimitFiles, hugetlbSize } from "./cgroup-limits.ts";
import { bytesText, type HugePagesKind } from "./kinds.ts";
import type { HugePageLimits, PodPlan } from "./pod-plan.ts";

function hugePageLimit(cgroups: Cgroups, kind: HugePagesKind, name: string): Setting {
  const setting = bytesSetting(cgroups, "hugetlb", name);
  return {
    ...setting,
    // Kubelet zeroes the pod's in an in-place resize, and a first write to a page would then be fatal.
    urgent: true,
    write: async (path, value) => {
      for (const file of setting.files(path)) writeValueNow(file, value);
    },
    // In both of NRI's forms. containerd drops `hugePageLimits` by default. Where a runtime keeps them they must replace
    // kubelet's 0, which an update would otherwise write first, and fail on while pages are in use.
    forRuntime: (value) => ({ hugePageLimits: { [hugetlbSize(kind)]: BigInt(value) }, unified: { [name]: value } }),
  };
}

export function hugePageValues(cgroups: Cgroups, pod: ClaimedPod, plan: PodPlan): Wanted[] {
  const podPath = cgroupPath(pod.sandbox.cgroupParent);
  return [...plan.hugePages].flatMap(([kind, bytes]) =>
    hugetlbLimitFiles(kind, cgroups.directory("hugetlb", podPath)).flatMap((name) => {
      const ofPod: Wanted = {
        setting: hugePageLimit(cgroups, kind, name),
        path: podPath,
        value: String(bytes),
        reason: "HugePageLimitNotSet",
        harms: () => claimUidsOf(plan.budgets.filter((budget) => budget.kind === kind)),
      };
      const ofContainers = pod.containers.map((container) => {
        const value = String(plan.container(container.name).hugePages.get(kind));
        return { ...ofPod, container, path: cgroupPath(container.cgroupsPath), value };
      });
      return [ofPod, ...ofContainers];
    }),
  );
}

/**
 * Names the file of a cgroup above the pod's that leaves no room for its huge pages: `mmap` could then succeed and the
 * first write kill the process. Those cgroups are kubelet's or the administrator's, so we never raise them.
 */
export function whyNoRoomAbove(cgroups: Cgroups, podPath: string, limits: HugePageLimits): string | undefined {
  const [pod = "", ...ancestors] = cgroups.lineage("hugetlb", podPath);
  for (const [kind, needed] of limits) {
    for (const name of hugetlbLimitFiles(kind, pod)) {
      const usage = (directory: string): bigint => readBytes(join(directory, name.replace(/max$/, "current"))) ?? 0n;
      for (const ancestor of ancestors) {
        const limit = readBytes(join(ancestor, name));
        // The pod is read on both sides of its ancestor, since it may be taking or freeing pages meanwhile.
        const [before, all, after] = [usage(pod), usage(ancestor), usage(pod)];
        const others = excess(all, max(before, after));
        if (limit === undefined || others + needed <= limit) continue;
        return (
          `the pod needs ${bytesText(needed)} of ${kind}, but ${join(ancestor, name)} allows ${bytesText(limit)} and ` +
          `other pods hold ${bytesText(others)} of that; restart kubelet if the pools grew after it started`
        );
      }
    }
  }
  return undefined;
}
