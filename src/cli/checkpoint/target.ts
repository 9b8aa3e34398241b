import { messageOf } from "../../errors.ts";
import { type NumaTopology, readNumaTopology } from "../../numa-topology.ts";
import { POLICIES, policyNamed } from "../../state-files/content-faults.ts";
import type { StateKind } from "../../state-files/reading.ts";
import { FIRST_POD_LEVEL_MINOR } from "../../state-files/verify/kubelet-readers.ts";
import type { Target } from "../../state-files/verify/verdict.ts";
import type { VerifyFlags } from "../checkpoint.ts";
import { WrongCall } from "./report.ts";

/** Turns the flags into what a file of this kind has to suit. */
export function targetOf(flags: VerifyFlags, kind: StateKind | undefined): Target {
  const { kubeletVersion: minor, podLevelResourceManagers: podLevel = false, policy, sysfsDir } = flags;
  if (podLevel && (minor ?? 0) < FIRST_POD_LEVEL_MINOR) {
    throw new WrongCall(
      `--pod-level-resource-managers needs a --kubelet-version of 1.${FIRST_POD_LEVEL_MINOR} or later`,
    );
  }
  return {
    kubelet: minor === undefined ? undefined : { minor, podLevel },
    policy: policy === undefined || kind === undefined ? undefined : policyFor(kind, policy),
    machine: sysfsDir !== undefined && kind === "memory" ? machineOf(sysfsDir) : undefined,
  };
}

function policyFor(kind: StateKind, name: string): string {
  if (kind !== "cpu" && kind !== "memory") throw new WrongCall("--policy is for the CPU and memory managers' files");
  const policy = policyNamed(kind, name);
  if (!policy) throw new WrongCall(`--policy must be one of ${POLICIES[kind].join(", ")} for this file`);
  return policy;
}

function machineOf(sysfsDir: string): NumaTopology {
  let machine: NumaTopology;
  try {
    machine = readNumaTopology(sysfsDir);
  } catch (error) {
    throw new WrongCall(`--sysfs-dir: ${messageOf(error)}`);
  }
  // The totals would then be those of whatever machine we run on.
  if (!machine.numa) throw new WrongCall(`--sysfs-dir: ${sysfsDir} has no NUMA nodes under devices/system/node`);
  return machine;
}
