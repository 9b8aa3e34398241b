/** What the resources share for measuring and showing usage. */

import { join } from "node:path";
import { setImmediate } from "node:timers/promises";
import { readText } from "../linux/cgroup-files.ts";
import { cgroupPath } from "../linux/cgroup-path.ts";
import type { Cgroups } from "../linux/cgroups.ts";
import { boundContainers, type ClaimInfo } from "../model/claim-info.ts";
import type { ClaimedPod } from "../model/enforcer.ts";
import type { Container } from "../model/sandbox.ts";
import type { Figures, MeasuredPod, Measurement, Panel, PodColumn } from "../model/usage.ts";
import { attempt } from "../support/errors.ts";
import { formatRounded, type Unit } from "../support/quantity.ts";

export interface ClaimRequest {
  readonly claim: ClaimInfo;
  readonly request: string;
}

/** Reading cgroups never waits, so kubelet and the runtime get their turn between pods. */
export async function measureEach(
  pods: readonly MeasuredPod[],
  figuresOf: (pod: MeasuredPod, claim: ClaimInfo) => Figures,
): Promise<Measurement[]> {
  const measurements: Measurement[] = [];
  for (const pod of pods) {
    const podUid = pod.sandbox.pod.uid;
    measurements.push(...pod.claims.map((claim) => ({ claimUid: claim.uid, podUid, figures: figuresOf(pod, claim) })));
    await setImmediate();
  }
  return measurements;
}

export function containersBoundBy(pod: ClaimedPod, requests: readonly ClaimRequest[]): Container[] {
  const names = requests.flatMap((request) => boundContainers(request, pod.sandbox.pod.uid));
  return pod.containers.filter(({ name }) => names.includes(name));
}

/**
 * The cgroups that count what `claim` is used for, given the pod's requests of one kind. Where the claim covers the whole
 * pod, that is the pod's cgroup, which also counts what ended containers have used or left behind.
 */
export function cgroupsOfClaim(pod: ClaimedPod, claim: ClaimInfo, all: readonly ClaimRequest[]): string[] {
  const { uid } = pod.sandbox.pod;
  const own = all.filter((request) => request.claim === claim);
  const bound = own.flatMap((request) => boundContainers(request, uid));
  const containers = claim.pods.find((user) => user.uid === uid)?.containers ?? [];
  return own.length === all.length && containers.every(({ name, role }) => role === "init" || bound.includes(name))
    ? [cgroupPath(pod.sandbox.cgroupParent)]
    : containersBoundBy(pod, own).map(({ cgroupsPath }) => cgroupPath(cgroupsPath));
}

/** `undefined` when no part is known. */
export function sumKnown(parts: readonly (number | undefined)[]): number | undefined {
  const known = parts.filter((part) => part !== undefined);
  return known.length > 0 ? known.reduce((total, part) => total + part) : undefined;
}

export function show(figure: number | undefined, unit: Unit): string {
  return figure === undefined ? "" : formatRounded(BigInt(Math.round(figure)), unit);
}

/** The seconds in which some of a cgroup's threads have waited. `undefined` under cgroup v1, and where PSI is off. */
export function secondsStalled(cgroups: Cgroups, path: string, resource: "cpu" | "memory" | "io"): number | undefined {
  const text = attempt(() => readText(join(cgroups.directory(resource, path), `${resource}.pressure`)));
  const microseconds = typeof text === "string" ? /^some .* total=(\d+)$/m.exec(text)?.[1] : undefined;
  return microseconds === undefined ? undefined : Number(microseconds) / 1e6;
}

/** Threads that wait at the same time can add up to more than all of it. */
export const percent = (fraction: number): string => `${Math.round(100 * Math.min(fraction, 1))}%`;

export const column = (figure: string, unit: Unit): PodColumn => ({ figure, show: (value) => show(value, unit) });

/** For a figure that a claim's row shows as its pod's does. */
export const cellOf =
  ({ figure, show }: PodColumn) =>
  (figures: Figures): string =>
    figures[figure] === undefined ? "" : show(figures[figure]);

export function waitingPanel(title: string, metric: string): Panel {
  return { title, unit: "percentunit", queries: { waiting: `rate(nodealloc_claim_${metric}[$__rate_interval])` } };
}

/** The next of 1, 2, 3 … 9, 10, 20 and so on. */
export function roundedUp(value: number): bigint {
  const step = 10 ** Math.floor(Math.log10(Math.max(1, value)));
  return BigInt(Math.ceil(value / step) * step);
}

/** As `used/granted`, or empty without a grant. */
export function showBesideGrant(used: number | undefined, granted: number | undefined, unit: Unit): string {
  return granted === undefined ? "" : `${show(used, unit) || "?"}/${show(granted, unit)}`;
}
