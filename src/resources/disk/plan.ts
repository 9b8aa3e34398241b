/** Has `io.cost` keep the floors, and says when a grant of I/O is enforced and when it is guaranteed. */
import { cgroupPath } from "../../linux/cgroup-path.ts";
import type { Cgroups } from "../../linux/cgroups.ts";
import type { ClaimInfo } from "../../model/claim-info.ts";
import type { Finding } from "../../model/device.ts";
import {
  type ClaimedPod,
  type EnforcementStatus,
  type Guarantee,
  HOST,
  type NodeView,
  type Plan,
  type Wanted,
} from "../../model/enforcer.ts";
import { NodeallocError } from "../../support/errors.ts";
import { formatRounded } from "../../support/quantity.ts";
import type { Activity } from "./activity.ts";
import { type Floors, treeOf } from "./floors.ts";
import { costValue, whyNoIoCost } from "./io-cost.ts";
import { allocatableOf, diskGrants, iopsOf } from "./offers.ts";
import { weightsBelow } from "./weights.ts";

export class DiskPlan implements Plan {
  #floors: readonly Floors[] | undefined;

  constructor(
    private readonly cgroups: Cgroups,
    private readonly node: NodeView,
    private readonly findFloors: () => readonly Floors[],
    private readonly activity: Activity,
  ) {}

  /** A weight means something only beside its siblings', so those of pods are `shared` too. */
  valuesFor(): Wanted[] {
    return [];
  }

  shared(): Wanted[] {
    return this.#all().flatMap((floors) => {
      const { ioCost, grants, capacity, pace } = floors;
      if (ioCost.rival) return [];
      const claims = this.node.claims.filter((claim) => claim.grants.some((grant) => grants.includes(grant)));
      const common = { reason: "DiskFloorNotSet", harms: () => claims.map(({ uid }) => uid), quiet: true } as const;
      const weights = weightsBelow(treeOf(this.cgroups, floors, (path) => this.activity.isBusy(floors, path)));
      const setting = ioCost.weight();
      const explain = (): string => `a weight on ${floors.disk.name} cannot be set; the agent's log names the cgroup`;
      return [
        { ...common, setting: ioCost.model(), path: HOST, value: costValue(capacity, pace) },
        ...Array.from(weights, ([path, weight]) => ({ ...common, setting, path, value: String(weight), explain })),
      ];
    });
  }

  check({ claims }: ClaimedPod): void {
    const obstacle = this.#obstacle(claims);
    if (obstacle) throw new NodeallocError("unavailable", obstacle.message);
  }

  describe({ sandbox }: ClaimedPod, claim: ClaimInfo): EnforcementStatus {
    const obstacle = this.#obstacle([claim]);
    if (obstacle) return { enforced: false, ...obstacle };
    const held = this.#all().flatMap((floors) => {
      const own = diskGrants([claim]).filter(({ details }) => details.id === floors.disk.id);
      const floor = `a floor of ${iopsOf(own)} iops on ${floors.disk.name}`;
      return own.length > 0
        ? { own, floor, guarantee: this.#judge(floors, cgroupPath(sandbox.cgroupParent), floor) }
        : [];
    });
    const guarantees = held.flatMap(({ own, guarantee }) => own.map(({ device }) => [device, guarantee]));
    const message = held.map(({ floor }) => floor).join(" and ");
    return { enforced: true, reason: "Enforced", message, guarantees: Object.fromEntries(guarantees) };
  }

  #all(): readonly Floors[] {
    this.#floors ??= this.findFloors();
    return this.#floors;
  }

  #obstacle(claims: readonly ClaimInfo[]): Finding | undefined {
    const [obstacle] = diskGrants(claims).flatMap(({ device, details }) => {
      const floors = this.#all().find(({ disk }) => disk.id === details.id);
      const gone = `the disk of ${device}, whose ID is ${details.id}, is not attached; attach it, or recreate the pod`;
      return floors ? (floors.ioCost.rival?.message ?? []) : (whyNoIoCost(this.cgroups)?.message ?? gone);
    });
    return obstacle === undefined ? undefined : { reason: "DiskFloorNotSet", message: obstacle };
  }

  #judge(floors: Floors, path: string, floor: string): Guarantee {
    const { disk, capacity, grants } = floors;
    const { elsewhere, isConfirmed } = this.activity.destinationOf(path);
    const { shortfall } = this.activity.deliveryOf(floors);
    const lost = (reason: Finding["reason"], why: string): Guarantee => ({
      guaranteed: false,
      reason,
      message: `The pod has ${floor}, but ${why}.`,
    });
    if (elsewhere) return lost("IoOnOtherDisk", `its I/O goes to ${elsewhere}. Claim that disk, or move the volume`);
    if (shortfall) {
      const [iops, throughput] = [capacity.iops, capacity.throughput].map((stated) =>
        formatRounded(BigInt(Number(Math.round(stated * shortfall.delivered).toPrecision(2))), "count"),
      );
      const percent = Math.round(100 * shortfall.delivered);
      return lost(
        "DiskSlowerThanStated",
        `with a full queue ${disk.name} delivered ${percent}% of its stated capacity. Measure it, and correct ` +
          `disk.devices; that share would be iops: ${iops}, throughput: ${throughput}`,
      );
    }
    if (iopsOf(grants) > allocatableOf(capacity)) {
      const sums = `the floors there add up to ${iopsOf(grants)}, and it has ${allocatableOf(capacity)} to grant`;
      return lost("Overcommitted", `${sums}. End a holder, or restore its capacity`);
    }
    const proof = isConfirmed ? "the counters show its I/O there" : "it has done too little I/O to confirm the disk";
    return { guaranteed: true, reason: "Guaranteed", message: `The pod has ${floor}, and ${proof}.` };
  }
}
