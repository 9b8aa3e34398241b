import { Cgroups } from "../../linux/cgroups.ts";
import { fail, pass, type Result, warn } from "../../model/check.ts";
import type { ResourceDefinition } from "../../model/resource-definition.ts";
import { DRIVER } from "../../support/names.ts";
import { memoryFlags } from "./bytes.ts";
import { whyUnenforceable } from "./cgroup-limits.ts";
import { RESOURCE } from "./kinds.ts";
import { createMemoryResource } from "./memory.ts";
import { type MemorySettings, memorySettingsSchema } from "./settings.ts";
import { memoryUsage } from "./usage.ts";

function checkKubeletPolicy(manager: string, policy: string): Result | undefined {
  if (manager !== "memory" || policy !== "Static") return undefined;
  return warn(
    "the memory manager's policy is Static, so nodealloc publishes no memory or huge pages here",
    "Set memoryManagerPolicy: None in kubelet's configuration, or use nodealloc for its other resources alone.",
  );
}

function checkCgroups(sysfsDir: string): Result | Result[] {
  const cgroups = new Cgroups(sysfsDir);
  const memory = whyUnenforceable(cgroups, "memory", true);
  const hugePages = whyUnenforceable(cgroups, "hugepages-2Mi", true);
  if (memory) {
    const fix =
      memory.reason === "CgroupsReadOnly"
        ? "Run this as root, on the host or in the agent's pod."
        : "Enable the memory and cpuset controllers in the kernel.";
    return fail(memory.message, fix);
  }
  if (!hugePages) return pass("cgroup v2, with the memory, cpuset and hugetlb controllers");
  return [
    pass(`cgroup v${cgroups.version}, with the memory and cpuset controllers`),
    warn(
      hugePages.message,
      cgroups.version === 2
        ? "To grant huge pages, enable the hugetlb controller in the kernel."
        : "Boot with cgroup v2 to grant huge pages, and to use memory.protect or memory.dedicatedNumaNodes.",
    ),
  ];
}

const unit = "bytes";

export const memory: ResourceDefinition<MemorySettings> = {
  name: RESOURCE,
  settings: memorySettingsSchema.prefault({}),
  create: (settings, environment) => createMemoryResource({ ...environment, settings }),
  deviceClass: `memory.${DRIVER}`,
  deviceTypes: [
    {
      type: "memory",
      unit,
      classPrefix: "memory",
      features: { dedicated: "List a NUMA node under memory.dedicatedNumaNodes, on a machine that has several." },
    },
    { type: "hugepages", unit, classPrefix: "hugepages", hints: { none: "Reserve pages of that size on a node." } },
  ],
  columns: [
    {
      name: "Memory",
      field: "memory",
      description: "Memory of nodealloc's devices, or else of kubelet's Static policy",
      unit,
      total: (totals) => totals.ofDevices("memory", "size") ?? totals.ofKubelet(/^memory$/),
    },
    {
      name: "HugePages",
      field: "hugePages",
      description: "Huge pages of all sizes",
      unit,
      total: (totals) => totals.ofDevices("hugepages", "size") ?? totals.ofKubelet(/^hugepages-/),
    },
  ],
  panel: { title: "Memory and huge pages", unit, devices: "(memory|hugepages)-.*" },
  flags: memoryFlags,
  usage: memoryUsage,
  nodeChecks: ({ sysfsDir }) => ({ cgroups: () => checkCgroups(sysfsDir) }),
  checkKubeletPolicy,
};
