/** Gives holders their CPUs with no CFS quota, and keeps every other container off them. */
import { readText, writeValue } from "../../linux/cgroup-files.ts";
import { cgroupPath } from "../../linux/cgroup-path.ts";
import type { Cgroups } from "../../linux/cgroups.ts";
import { difference, formatCpuList, intersection, union } from "../../linux/cpu-list.ts";
import type { Cpuset } from "../../linux/cpuset.ts";
import { type ClaimInfo, holdersOf } from "../../model/claim-info.ts";
import type { Finding } from "../../model/device.ts";
import type {
  ClaimedPod,
  EnforcementStatus,
  Guarantee,
  NodeView,
  Plan,
  Setting,
  Wanted,
} from "../../model/enforcer.ts";
import type { Container } from "../../model/sandbox.ts";
import { NodeallocError } from "../../support/errors.ts";
import { Confinement, type Exclusive } from "../confinement.ts";
import type { RequiredRequests } from "../required-requests.ts";
import { cpuGrants, cpusOf, cpusOfContainer } from "./grants.ts";
import type { QuietPlan } from "./quiet/quiet-cores.ts";

const NO_QUOTA = "-1";

/** In microseconds of each period, which stays as it is. A kernel without CFS bandwidth control has no quota. */
export function cpuQuota(cgroups: Cgroups): Setting {
  const files = (path: string): string[] => cgroups.controlFiles("cpu", path, cgroups.files.cpuQuota);
  return {
    name: "cpu.max",
    files,
    read(path) {
      const quota = files(path).flatMap((file) => readText(file)?.match(/^\d+/) ?? []);
      return quota.at(-1) ?? (cgroups.exists("cpu", path) ? NO_QUOTA : undefined);
    },
    async write(path, value) {
      for (const file of files(path))
        await writeValue(file, value === NO_QUOTA && cgroups.version === 2 ? "max" : value);
    },
    // Crun 1.21 hands -1 to systemd as a huge figure, which overflows there into a quota of 1% at the next resize.
    forRuntime: (value) => ({ cpuQuota: value === NO_QUOTA ? 0n : BigInt(value) }),
  };
}

export function whyUnenforceable(cgroups: Cgroups): Finding | undefined {
  return cgroups.lacks("cpuset") ?? cgroups.lacks("cpu");
}

export interface CpuPlanOptions {
  readonly cgroups: Cgroups;
  readonly cpuset: Cpuset;
  readonly requests: RequiredRequests;
  readonly quiet: QuietPlan;
  /** Set while the feature is off. A holder that outlives it still starts its containers. */
  readonly whyOff: Finding | undefined;
}

export class CpuPlan implements Plan {
  #active: { readonly exclusive: Exclusive; readonly confinement: Confinement } | undefined;

  constructor(
    private readonly node: NodeView,
    private readonly options: CpuPlanOptions,
  ) {}

  valuesFor(pod: ClaimedPod): Wanted[] {
    if (this.options.whyOff) return [];
    const { cgroups, cpuset } = this.options;
    const { exclusive, confinement } = this.#activate();
    const confined = confinement.valuesFor(pod);
    const grants = confined.length > 0 && exclusive.grantsOf(pod);
    if (!grants) return confined;
    const noQuota = { setting: cpuQuota(cgroups), value: NO_QUOTA, reason: "CpuQuotaSet", remembered: true } as const;
    const pinned = pod.containers.filter(grants.isPinned).flatMap((container): Wanted[] => {
      const own = grants.of(container);
      const common = { container, path: cgroupPath(container.cgroupsPath), harms: () => exclusive.claimsOn(own) };
      // With all its CPUs offline it has the shared ones, and its status says so.
      const online = intersection(own, confinement.allowedTo(pod));
      const value = formatCpuList(
        online.length > 0 ? online : difference(confinement.allowedTo(pod), exclusive.members),
      );
      return [
        { ...common, setting: cpuset, value, reason: "NotPinned", remembered: true },
        { ...common, ...noQuota, original: container.cpuQuota?.toString() },
      ];
    });
    const ofPod = {
      ...noQuota,
      path: cgroupPath(pod.sandbox.cgroupParent),
      harms: () => exclusive.claimsOn(grants.all),
    };
    return this.options.quiet.valuesFor({ pod, grants }, [...confined, ofPod, ...pinned]);
  }

  shared(): Wanted[] {
    if (this.options.whyOff) return [];
    const { exclusive } = this.#activate();
    if (exclusive.members.length === 0) return [];
    const holders = this.node.pods().flatMap((pod) => {
      const grants = exclusive.grantsOf(pod);
      return grants ? { pod, grants } : [];
    });
    return this.options.quiet.shared(holders, exclusive.members);
  }

  check(pod: ClaimedPod): void {
    const why =
      !this.options.whyOff && (this.#obstacle(pod, pod.claims)?.message ?? this.options.requests.whyRefused(pod));
    if (why) throw new NodeallocError("unavailable", why);
  }

  describe(pod: ClaimedPod, claim: ClaimInfo): EnforcementStatus {
    const obstacle = this.options.whyOff ?? this.#obstacle(pod, [claim]);
    if (obstacle) return { enforced: false, ...obstacle };
    const held = `exclusive CPUs ${formatCpuList(cpusOf(cpuGrants([claim])))}`;
    const grants = this.#activate().exclusive.grantsOf(pod);
    const guarantees = Object.fromEntries(
      cpuGrants([claim]).map(({ device }, _, all): [string, Guarantee] => {
        const cpus = cpusOf(all.filter((grant) => grant.device === device));
        const ofHost = grants ? this.options.quiet.describe({ pod, grants }, cpus) : "";
        const message = `No other pod can run on the granted CPUs. ${ofHost}`.trim();
        return [device, { guaranteed: true, reason: "Guaranteed", message }];
      }),
    );
    const uncovered = this.options.requests.whyUnmet(pod);
    if (uncovered) return { enforced: true, reason: "GrantAboveRequest", message: `${held}; ${uncovered}`, guarantees };
    return { enforced: true, reason: "Enforced", message: held, guarantees };
  }

  #activate(): { readonly exclusive: Exclusive; readonly confinement: Confinement } {
    if (this.#active) return this.#active;
    const { cgroups, cpuset } = this.options;
    const exclusive = exclusiveCpus(whyUnenforceable(cgroups) ? { claims: [], pods: () => [] } : this.node, cpuset);
    this.#active = { exclusive, confinement: new Confinement(cpuset, exclusive, this.node) };
    return this.#active;
  }

  #obstacle({ sandbox }: ClaimedPod, claims: readonly ClaimInfo[]): Finding | undefined {
    const { cgroups, cpuset } = this.options;
    const missing = difference(cpusOf(cpuGrants(claims)), cpuset.inherited(cgroupPath(sandbox.cgroupParent)));
    const message = `the granted CPUs ${formatCpuList(missing)} are offline or closed to pods; bring them back, or recreate the pod`;
    return whyUnenforceable(cgroups) ?? (missing.length > 0 ? { reason: "CpusUnavailable", message } : undefined);
  }
}

/** From the records, so that a holder keeps its CPUs whether or not its claims are bound to it yet. */
function exclusiveCpus(node: NodeView, cpuset: Cpuset): Exclusive {
  const holders = holdersOf(node.claims);
  const claimByCpu = new Map(node.claims.flatMap((claim) => cpusOf(cpuGrants([claim])).map((cpu) => [cpu, claim.uid])));
  const unrecorded = unrecordedCpus(node.pods(), cpuset, [...claimByCpu.keys()]);
  return {
    noun: "CPUs",
    members: union([[...claimByCpu.keys()], ...unrecorded.values()]),
    claimsOn: (cpus) => [...new Set(cpus.flatMap((cpu) => claimByCpu.get(cpu) ?? []))],
    grantsOf({ sandbox: { pod }, containers }) {
      const claims = holders.get(pod.uid)?.claims ?? [];
      const all = union([cpusOf(cpuGrants(claims)), ...containers.map(({ id }) => unrecorded.get(id) ?? [])]);
      if (all.length === 0) return undefined;
      const of = ({ id, name }: Container): number[] =>
        union([cpusOfContainer(claims, pod.uid, name), unrecorded.get(id) ?? []]);
      return { all, of, isPinned: (container) => of(container).length > 0 };
    },
  };
}

/** By container ID, the CPUs of claims without a record. Such a container has only CPUs that other pods are kept off. */
function unrecordedCpus(
  pods: readonly ClaimedPod[],
  cpuset: Cpuset,
  recorded: readonly number[],
): Map<string, number[]> {
  const containers = pods.flatMap((pod) => (pod.mayLackRecord ? pod.containers : []));
  if (containers.length === 0) return new Map();
  const closed = union(
    cpuset.places().map((path) => difference(cpuset.inherited(path), cpuset.effective(path) ?? cpuset.inherited(path))),
  );
  return new Map(
    containers.map(({ id, cgroupsPath }) => {
      const cpus = cpuset.effective(cgroupPath(cgroupsPath)) ?? [];
      return [id, difference(cpus, closed).length === 0 ? difference(cpus, recorded) : []];
    }),
  );
}
