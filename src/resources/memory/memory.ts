import { Cgroups } from "../../linux/cgroups.ts";
import { Cpuset } from "../../linux/cpuset.ts";
import type { ClaimInfo } from "../../model/claim-info.ts";
import type { Finding } from "../../model/device.ts";
import type { Enforcer } from "../../model/enforcer.ts";
import { type Allocations, claimsOnAny, type Resource } from "../../model/resource.ts";
import { invalid, messageOf, NodeallocError } from "../../support/errors.ts";
import { qualifiedName } from "../../support/names.ts";
import { RequiredRequests } from "../required-requests.ts";
import { budgetsOf, grantedOf, whyRefused } from "./budgets.ts";
import { ClaimMounts, type Hugetlbfs, kernelHugetlbfs } from "./claim-mounts.ts";
import { dedicatedNodes } from "./dedicated.ts";
import { describeGrant, discoverDevices } from "./discovery.ts";
import { type GuaranteeOptions, hasOomScoreCapabilities, protects, STATIC_POLICY } from "./guarantees.ts";
import { bytesText, isHugePages, type Kind, RESOURCE } from "./kinds.ts";
import { PARAMETERS } from "./placement.ts";
import { MemoryPlan, type MemoryPlanOptions } from "./plan.ts";
import type { Pool } from "./pools.ts";
import { Protection, protectionSettings, UseWatch } from "./protection.ts";
import { Room } from "./room.ts";
import type { MemoryOptions } from "./settings.ts";
import { hugePageShortfall, memoryShortfall } from "./shortfalls.ts";
import { measureDevice, measureMemory, measureUse, measureWaiting } from "./usage.ts";

export interface MemoryResourceOptions extends MemoryOptions {
  /** The real one by default. */
  readonly hugetlbfs?: Hugetlbfs;
  readonly lowersOomScores?: () => boolean;
}

const DISABLED: Finding = { reason: "MemoryDisabled", message: "memory.enabled is false on this node; set it to true" };

function createEnforcer(options: MemoryResourceOptions & GuaranteeOptions, requests: RequiredRequests): Enforcer {
  const { settings, sysfsDir, kubeletOwnsMemory } = options;
  const mounts = new ClaimMounts(options.stateDir, options.hugetlbfs ?? kernelHugetlbfs);
  const [room, use] = [new Room(), new UseWatch()];
  const today = (): MemoryPlanOptions => {
    const cgroups = new Cgroups(sysfsDir);
    const mayDedicate = settings.dedicatedNumaNodes.length > 0 && !kubeletOwnsMemory();
    return { ...options, requests, room, cgroups, dedicated: mayDedicate ? dedicatedNodes(cgroups, settings) : [] };
  };
  return {
    plan: (node) => new MemoryPlan(node, today()),
    observe(node, now) {
      const current = node.claims.length > 0 && !kubeletOwnsMemory() ? today() : undefined;
      const active = current && protects(options, current.cgroups) ? current : undefined;
      const ofRoom = room.observe(node, now, active?.cgroups.lacks("cpuset") ? undefined : active);
      const ofUse = use.observe(
        active && new Protection(active.cgroups, node, active.dedicated, active.lowersOomScores),
      );
      const waits = [ofRoom.againInMs, ofUse.againInMs].filter((wait) => wait !== undefined);
      return { ...ofRoom, ...ofUse, againInMs: waits.length > 0 ? Math.min(...waits) : undefined };
    },
    overrides() {
      const cgroups = new Cgroups(sysfsDir);
      return [...protectionSettings(cgroups), new Cpuset(cgroups, "cpuset.mems")];
    },
    prepareClaim: (claim) => mounts.ensure(claim),
    async applyToPod({ claims, alsoRunOn, sandbox }) {
      for (const claim of claims) if (!alsoRunOn?.includes(claim.uid)) await mounts.handTo(claim, sandbox.pod.uid);
    },
    removeClaim: ({ uid }) => mounts.remove(uid),
    sweep: (held) => mounts.sweep(held),
  };
}

/** Memory and huge pages by NUMA node. Does no I/O until it is called. */
export function createMemoryResource(given: MemoryResourceOptions): Resource {
  let isCapable: boolean | undefined;
  const lowersOomScores = (): boolean => {
    isCapable ??= hasOomScoreCapabilities();
    return isCapable;
  };
  const options = { lowersOomScores, ...given };
  const { settings, sysfsDir, kubeletOwnsMemory } = options;
  /** As last discovered. They name the devices to ask about; huge page figures are read afresh. */
  let pools: readonly Pool[] = [];

  const requests = new RequiredRequests(settings.requireRequests, whyRefused);

  const poolsWith = (kind: Kind): Pool[] => pools.filter((pool) => pool.kind === kind);

  const checkPolicy = (claim: ClaimInfo, allocations: Allocations): void => {
    const budgets = budgetsOf(claim);
    for (const { kind } of budgets) {
      const granted = grantedOf(budgets, kind);
      if (settings.maxPerClaim === undefined || granted <= settings.maxPerClaim) continue;
      throw invalid(
        `it asks for ${bytesText(granted)} of ${kind}, and memory.maxPerClaim is ${bytesText(settings.maxPerClaim)}`,
      );
    }
    requests.check(claim, claimsOnAny(allocations, pools));
  };

  const reviewKind = (kind: Kind, allocations: Allocations): Finding | undefined => {
    const claims = claimsOnAny(allocations, poolsWith(kind));
    if (claims.length === 0) return undefined;
    const demand = { claims, pods: allocations.pods() };
    try {
      return isHugePages(kind)
        ? hugePageShortfall(options, kind, demand)
        : memoryShortfall(pools, demand, options.kubeletAllocatable()?.memory);
    } catch (error) {
      return { reason: "HugePagesUnreadable", message: messageOf(error) };
    }
  };

  return {
    name: RESOURCE,
    sharedByPods: false,
    enforcer: createEnforcer(options, requests),
    parameters: PARAMETERS,
    describe: describeGrant,
    measure: (pods) => measureMemory(sysfsDir, pods),
    measureUse: (pod) => measureUse(sysfsDir, pod),
    measureWaiting: (pod) => measureWaiting(sysfsDir, pod),
    measureDevice: (device) => measureDevice(sysfsDir, device),

    async discover(allocations) {
      if (settings.enabled === false || kubeletOwnsMemory()) {
        pools = [];
        const notOffered = settings.enabled === false ? DISABLED : STATIC_POLICY;
        return { devices: [], findings: settings.enabled ? [STATIC_POLICY] : [], notOffered };
      }
      const { pools: found, ...inventory } = discoverDevices(options, allocations);
      pools = found;
      return inventory;
    },

    admit(claim, allocations) {
      const kinds = new Set(budgetsOf(claim).map((budget) => budget.kind));
      const refusal = (kind: string, { message }: Finding): string =>
        `cannot grant ${kind} to claim ${qualifiedName(claim)}: ${message}`;
      // The policy may have changed since the last discovery.
      if (kinds.size > 0 && kubeletOwnsMemory()) {
        throw new NodeallocError("unsupported", refusal([...kinds].join(" or "), STATIC_POLICY));
      }
      checkPolicy(claim, allocations);
      for (const kind of [...kinds].filter(isHugePages)) {
        const claims = [...claimsOnAny(allocations, poolsWith(kind)).filter(({ uid }) => uid !== claim.uid), claim];
        const shortfall = hugePageShortfall(options, kind, { claims, pods: allocations.pods(), candidate: claim });
        if (shortfall) throw new NodeallocError("shortage", refusal(kind, shortfall));
      }
    },

    review: (allocations) =>
      [...new Set(pools.map((pool) => pool.kind))].flatMap((kind) => reviewKind(kind, allocations) ?? []),
  };
}
