// The floors that the node's claims call for: by disk, the cgroup tree with what each cgroup is owed.
import { ancestorsOf, cgroupPath } from "../../linux/cgroup-path.ts";
import type { Cgroups } from "../../linux/cgroups.ts";
import { holdersOf } from "../../model/claim-info.ts";
import type { NodeView } from "../../model/enforcer.ts";
import { childrenOf, IoCost } from "./io-cost.ts";
import { allocatableOf, diskGrants, iopsOf, type Offer } from "./offers.ts";
import { NODE_SHARE, paceOf, type Room } from "./pace.ts";
import type { Branch } from "./weights.ts";

/** The cgroups at the root that have none of the node's services. */
const NO_SERVICES = /^(user\.slice|init\.scope|.*\.(mount|socket|swap))$/;

/** A disk that has floors. */
export interface Floors extends Offer {
  readonly ioCost: IoCost;
  /** In operations a second, by the path of each holder's pod. */
  readonly owed: ReadonlyMap<string, number>;
  readonly pace: number;
}

/** Pods that may lack a record share all that is not known to be granted, on each disk that has floors already. */
export function floorsOf(
  cgroups: Cgroups,
  offers: readonly Offer[],
  node: NodeView,
  roomOn: (offer: Offer) => Room | undefined,
): Floors[] {
  if (offers.length === 0) return [];
  const holders = holdersOf(node.claims);
  const pods = node.pods().filter(({ sandbox, mayLackRecord }) => mayLackRecord || holders.has(sandbox.pod.uid));
  const unrecorded = pods.filter(({ mayLackRecord }) => mayLackRecord).length;
  return offers.flatMap((offer) => {
    const ioCost = new IoCost(cgroups, offer.disk);
    if (offer.grants.length === 0 && (unrecorded === 0 || !ioCost.isOurs)) return [];
    const free = Math.max(0, allocatableOf(offer.capacity) - iopsOf(offer.grants));
    const owed = pods.map(({ sandbox, mayLackRecord }) => {
      const grants = diskGrants(holders.get(sandbox.pod.uid)?.claims ?? []);
      const known = iopsOf(grants.filter(({ details }) => details.id === offer.disk.id));
      return [cgroupPath(sandbox.cgroupParent), known + (mayLackRecord ? free / unrecorded : 0)] as const;
    });
    const owedIops = iopsOf(offer.grants) + (unrecorded > 0 ? free : 0);
    const pace = paceOf(offer.capacity, owedIops, roomOn(offer));
    return { ...offer, ioCost, pace, owed: new Map(owed.filter(([, iops]) => iops > 0)) };
  });
}

/** From the root down to the pods. Any other cgroup competes as a whole. */
export function treeOf(cgroups: Cgroups, { owed, capacity, pace }: Floors, isBusy: (path: string) => boolean): Branch {
  const parents = new Set(["", ...cgroups.podTree("io").parents, ...[...owed.keys()].flatMap(ancestorsOf)]);
  const services = childrenOf(cgroups, "").filter((path) => !parents.has(path) && !NO_SERVICES.test(path));
  const branch = (path: string): Branch => {
    if (parents.has(path)) return { path, children: childrenOf(cgroups, path).map(branch) };
    const share = services.includes(path) ? NODE_SHARE / services.length : (owed.get(path) ?? 0) / capacity.iops;
    return { path, owed: share / pace, isBusy: isBusy(path) };
  };
  return branch("");
}

export function leavesOf({ path, children }: Branch): string[] {
  return children ? children.flatMap(leavesOf) : [path];
}
