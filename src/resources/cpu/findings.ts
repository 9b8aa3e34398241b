import type { Cgroups } from "../../linux/cgroups.ts";
import { type ClaimInfo, holdersOf } from "../../model/claim-info.ts";
import type { PodView } from "../../model/cluster.ts";
import type { Finding } from "../../model/device.ts";
import { peakOf } from "../../model/phases.ts";
import type { NodeFacts } from "../../model/resource-definition.ts";
import { excess, sum } from "../../support/arithmetic.ts";
import { countOf, cpuGrants } from "./grants.ts";
import type { CpuSettings } from "./settings.ts";

/** DRA drivers that set the cpusets of containers. */
const PINNING_DRIVERS = ["dra.cpu"];

export const STATIC_POLICY: Finding = {
  reason: "CpuManagerStatic",
  message:
    "kubelet's CPU manager has the static policy and pins CPUs itself, so nodealloc grants and keeps none; " +
    "set kubelet's cpuManagerPolicy to none, or cpu.enabled to false",
};

/** For a claim's status. Whatever shows that to a user adds the reason's remedy. */
export const TURNED_OFF: Finding = {
  reason: "CpusDisabled",
  message: "cpu.enabled is false on this node, so all its CPUs are shared",
};

export const DISABLED: Finding = { ...TURNED_OFF, message: `${TURNED_OFF.message}; set it to true` };

export const ONLY_COUNTED: Finding = {
  reason: "EnforcementOff",
  message: "granted CPUs are only counted; set enforcement to required",
};

export function noCoreToSpare({ systemReserved, grantIsolated }: CpuSettings, isolated: readonly number[]): Finding {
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
export function rivalOf({ kubeletOwnsCpus, drivers }: NodeFacts): Finding | undefined {
  if (kubeletOwnsCpus()) return STATIC_POLICY;
  const driver = drivers().find((name) => PINNING_DRIVERS.includes(name));
  if (driver === undefined) return undefined;
  return {
    reason: "OtherCpuDriver",
    message: `the driver ${driver} pins CPUs on this node, so nodealloc grants none; remove it, or set cpu.enabled to false`,
  };
}

export function whyUnenforceable(cgroups: Cgroups): Finding | undefined {
  return cgroups.lacks("cpuset") ?? cgroups.lacks("cpu");
}

const inCpus = (millicores: bigint): number => Number(millicores) / 1000;

/** `published` is in CPUs, and `kubelets` is the Node's allocatable in millicores. */
export function overlapWithKubelet(published: bigint, kubelets: bigint): Finding[] {
  if (published * 1000n <= kubelets) return [];
  const message =
    `claims may take ${published} CPUs, but kubelet's reservations leave pods only ${inCpus(kubelets)}; ` +
    "add CPUs to cpu.systemReserved";
  return [{ reason: "ReservationBelowKubelet", message }];
}

/** A holder's own request is taken to mean the CPUs that it was granted, so they count once. */
export function overcommitment(claims: readonly ClaimInfo[], pods: readonly PodView[], kubelets: bigint): Finding[] {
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
