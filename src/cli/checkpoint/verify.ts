import { readFileSync } from "node:fs";
import { join } from "node:path";
import { difference, formatCpuList, parseCpuList } from "../../linux/cpu-list.ts";
import { type NumaTopology, readNumaTopology } from "../../linux/numa-topology.ts";
import { type CpuSettings, POLICIES, policyNamed } from "../../state-files/content-faults.ts";
import type { StateKind } from "../../state-files/reading.ts";
import { FIRST_POD_LEVEL_MINOR } from "../../state-files/verify/kubelet-readers.ts";
import { judge, type Target, type VerifyResult } from "../../state-files/verify/verify.ts";
import { messageOf } from "../../support/errors.ts";
import { WrongCall } from "../shared/run-program.ts";
import { openInput } from "./input.ts";
import { verifyRecords } from "./records.ts";
import { facts, headingOf, type Report, section, withVerdict } from "./report.ts";

export interface VerifyFlags {
  /** The minor version. */
  readonly kubeletVersion?: number;
  readonly podLevelResourceManagers?: boolean;
  readonly policy?: string;
  readonly sysfsDir?: string;
  readonly reservedCpus?: readonly number[];
  readonly strictCpuReservation?: boolean;
  readonly nodeName?: string;
}

export async function verify(path: string, flags: VerifyFlags): Promise<Report> {
  const input = await openInput(path);
  if (input.type === "records") return verifyRecords(input, flags.nodeName);
  const target = targetOf(flags, input.file.kind);
  return withVerdict(diagnosis(path, judge(input.file, target), target));
}

/** A result in both formats. A repair opens with it too. */
export function diagnosis(path: string, verified: VerifyResult, { kubelet }: Target): Report {
  const { reading, problems, loads, fitsMachine, loadedBy, notes } = verified;
  const good = problems.length === 0;
  const version = kubelet && reading.kind !== "network" ? `1.${kubelet.minor}` : undefined;
  const load = loads === undefined ? "may or may not load it" : loads ? "would load it" : "would NOT load it";
  const machine = fitsMachine ? "fits" : "does NOT fit";
  const verdict = { good, kubeletVersion: version, loads, fitsMachine, loadedBy, problems, notes };
  const heading = headingOf(path, reading);
  // The heading gives the cause of an unreadable file.
  const unsaid = problems.filter((each) => reading.status === "readable" || each !== reading.cause);
  return {
    good,
    json: { ...heading.json, ...verdict },
    lines: [
      ...heading.lines,
      ...facts(
        ["Loaded by", loadedBy && (loadedBy.length > 0 ? `kubelet ${loadedBy.join(", ")}` : "NO kubelet release")],
        ["Kubelet", version && `${version} ${load}`],
        ["Machine", fitsMachine === undefined ? undefined : machine],
      ),
      ...section("Problems", unsaid),
      ...section("Notes", notes),
    ],
  };
}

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
    cpus: kind === "cpu" ? cpuSettingsOf(flags) : undefined,
  };
}

function cpuSettingsOf(flags: VerifyFlags): CpuSettings | undefined {
  const { sysfsDir, reservedCpus: reserved, strictCpuReservation: strict } = flags;
  if (strict && !reserved) throw new WrongCall("--strict-cpu-reservation needs --reserved-cpus");
  const online = sysfsDir === undefined ? undefined : onlineCpus(sysfsDir);
  const absent = online && reserved ? difference(reserved, online) : [];
  if (absent.length > 0) throw new WrongCall(`--reserved-cpus: the machine has no online CPU ${formatCpuList(absent)}`);
  return online || reserved ? { online, reserved, strict } : undefined;
}

/** A sysfs that cannot be read is the caller's mistake. */
function fromSysfs<T>(read: () => T): T {
  try {
    return read();
  } catch (error) {
    throw new WrongCall(`--sysfs-dir: ${messageOf(error)}`);
  }
}

function onlineCpus(sysfsDir: string): number[] {
  const path = join(sysfsDir, "devices/system/cpu/online");
  const cpus = parseCpuList(fromSysfs(() => readFileSync(path, "utf8")).trim());
  if (!cpus?.length) throw new WrongCall(`--sysfs-dir: ${path} holds no list of CPUs`);
  return cpus;
}

function policyFor(kind: StateKind, name: string): string {
  if (kind !== "cpu" && kind !== "memory") throw new WrongCall("--policy is for the CPU and memory managers' files");
  const policy = policyNamed(kind, name);
  if (!policy) throw new WrongCall(`--policy must be one of ${POLICIES[kind].join(", ")} for this file`);
  return policy;
}

function machineOf(sysfsDir: string): NumaTopology {
  const machine = fromSysfs(() => readNumaTopology(sysfsDir));
  // The totals would then be those of whatever machine we run on.
  if (!machine.numa) throw new WrongCall(`--sysfs-dir: ${sysfsDir} has no NUMA nodes under devices/system/node`);
  return machine;
}
