import { Cgroups } from "../../linux/cgroups.ts";
import { readCores, readOnlineCpus } from "../../linux/cpu-topology.ts";
import { pass, type Result, warn } from "../../model/check.ts";
import type { ResourceDefinition } from "../../model/resource-definition.ts";
import { DRIVER } from "../../support/names.ts";
import { createCpuResource } from "./cpu.ts";
import { whyUnenforceable } from "./findings.ts";
import { cpusFlag } from "./flag.ts";
import { RESOURCE } from "./grants.ts";
import { type CpuSettings, cpuSettingsSchema } from "./settings.ts";
import { cpuUsage } from "./usage.ts";

const unit = "count";
const SEE_LOG = "Look for `cannot reconcile the node` in the log of the node's agent, which names the cgroup.";

function checkCpus(sysfsDir: string): Result {
  const obstacle = whyUnenforceable(new Cgroups(sysfsDir));
  if (obstacle)
    return warn(obstacle.message, "To grant CPUs, run as root on a kernel with the cpu and cpuset controllers.");
  const online = readOnlineCpus(sysfsDir);
  return pass(
    `${readCores(sysfsDir, online).length} cores with ${online.length} CPUs, and the cpu and cpuset controllers`,
  );
}

export const cpu: ResourceDefinition<CpuSettings> = {
  name: RESOURCE,
  settings: cpuSettingsSchema.prefault({}),
  create: (settings, environment) => createCpuResource({ ...environment, settings }),
  deviceClass: `cpu.${DRIVER}`,
  deviceTypes: [
    {
      type: RESOURCE,
      unit,
      classPrefix: "cpu",
      hints: { none: "Set cpu.enabled to true in the agent's configuration." },
    },
  ],
  columns: [
    {
      name: "CPUs",
      field: "cpus",
      description: "Exclusive logical CPUs",
      unit,
      total: (totals) => totals.ofDevices(RESOURCE, "cpus"),
    },
  ],
  panel: { title: "Exclusive CPUs", unit: "short", devices: "cpu-.*" },
  flags: [cpusFlag],
  usage: cpuUsage,
  advice: [
    { reason: "CpuManagerStatic", kind: "node", fix: "Keep one owner of the node's CPUs: kubelet or nodealloc." },
    { reason: "OtherCpuDriver", kind: "node", fix: "Keep one owner of the node's CPUs: that driver or nodealloc." },
    { reason: "ReservedCpusAbsent", kind: "node", fix: "List CPUs that the node has in cpu.systemReserved." },
    { reason: "CpusOvercommitted", kind: "node", fix: "Give each holder a CPU request as large as its grant." },
    {
      reason: "ReservationBelowKubelet",
      kind: "node",
      fix: "Keep back at least what kubelet's kubeReserved, systemReserved and evictionHard do.",
    },
    {
      reason: "CpusDisabled",
      kind: "claim",
      fix: "Set cpu.enabled to true again, or recreate the pod without the claim.",
    },
    { reason: "CpusUnavailable", kind: "claim", fix: "Bring the CPUs online, or recreate the pod." },
    { reason: "NotExclusive", kind: "claim", fix: SEE_LOG },
    { reason: "GrantAboveRequest", kind: "caveat" },
  ],
  nodeChecks: ({ sysfsDir }) => ({ cpus: () => checkCpus(sysfsDir) }),
};
