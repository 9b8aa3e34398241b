// The model's CPUs and floors: what a resource keeps for the node as a whole. The cores are picked by the real allocator.
import { difference, formatCpuList, parseCpuList, union } from "../../src/linux/cpu-list.ts";
import type { ClaimInfo } from "../../src/model/claim-info.ts";
import type { Enforcer, NodeView } from "../../src/model/enforcer.ts";
import type { Allocations } from "../../src/model/resource.ts";
import { pickCores } from "../../src/resources/cpu/allocator.ts";
import { cpusOf } from "../../src/resources/cpu/grants.ts";
import { NodeallocError } from "../../src/support/errors.ts";

const CPUS_OF_DEVICE = { d0: [0, 1, 2, 3], d1: [4, 5, 6, 7] };
const ALL = union(Object.values(CPUS_OF_DEVICE));

/** The kernel's side. It outlives the agent, and not a power cut. */
export class Guarantees {
  /** The CPUs of pods without claims. */
  shared = ALL;
  /** The claims that have a class on the NIC. */
  floors = new Set<string>();
  /** By `pod/claim`, the CPUs on which that pod's container started. */
  readonly pinned = new Map<string, number[]>();
  /** False while `recover` fails, as it does when cgroups cannot be read or the pool has lost a pod's cores. */
  canRecover = true;

  /** `turn` parks each write, as I/O would. */
  resource(enforcer: Enforcer, turn: () => Promise<void>) {
    const choose = ({ grants: [{ device, amounts }] }: ClaimInfo, allocations: Allocations, held?: number[]) => {
      const free = difference(
        CPUS_OF_DEVICE[device],
        cpusOf(allocations.claimsOn(device).flatMap(({ grants }) => grants)),
      );
      const cores = free.map((cpu) => ({ cpus: [cpu], cache: "", speed: Number(held?.includes(cpu) ?? 0) }));
      const cpus = pickCores(cores, Number(amounts.size));
      if (!cpus && !held) throw new NodeallocError("shortage", "no cores are free");
      return [{ cpuset: formatCpuList(cpus ?? []) }];
    };
    return {
      name: "widget",
      sharedByPods: true,
      describe: () => ({}),
      admit: () => {},
      choose,
      recover: (claim, pods, allocations) => {
        if (!this.canRecover) throw new NodeallocError("shortage", "the pod's cores are no longer in the pool");
        const held = pods.flatMap(({ sandbox }) => this.pinned.get(`${sandbox.id}/${claim.uid}`) ?? []);
        return choose(claim, allocations, held);
      },
      enforcer: { ...enforcer, plan: (node: NodeView) => this.#plan(node, turn) },
    };
  }

  #plan(node: NodeView, turn: () => Promise<void>) {
    const kept = (name: "shared" | "floors", parse) => ({
      name,
      read: () => [...this[name]].sort().join(),
      write: async (_path, value) => {
        await turn();
        this[name] = parse(value.split(",").filter(Boolean));
      },
    });
    const [shared, floors] = [kept("shared", (cpus) => cpus.map(Number)), kept("floors", (uids) => new Set(uids))];
    const forEachClaim = { harms: () => node.claims.map(({ uid }) => uid), reason: "NotExclusive", quiet: true };
    return {
      valuesFor: ({ sandbox, claims, starting }) =>
        (starting ? claims : []).map(({ uid, grants }) => {
          const path = `${sandbox.id}/${uid}`;
          const forRuntime = (cpus) => this.pinned.set(path, parseCpuList(cpus)) && {};
          return { setting: { name: "pin", forRuntime }, container: starting, path, value: grants[0].details.cpuset };
        }),
      // A pod that may lack a record keeps what the kernel shows it to have.
      shared: () => {
        const unrecorded = node.pods().flatMap(({ sandbox, mayLackRecord }) => (mayLackRecord ? sandbox.id : []));
        const found = [...this.pinned].filter(([key]) => unrecorded.includes(key.split("/")[0]));
        const cpus = [...cpusOf(node.claims.flatMap(({ grants }) => grants)), ...found.flatMap(([, held]) => held)];
        const uids = [...node.claims.map(({ uid }) => uid), ...found.map(([key]) => key.split("/")[1])];
        return [
          { ...forEachClaim, setting: shared, path: "cpus", value: difference(ALL, cpus).join() },
          { ...forEachClaim, setting: floors, path: "nic", value: [...new Set(uids)].sort().join() },
        ];
      },
    };
  }

  /** What is wrong for these uses of claims by running pods, if anything. */
  violation(uses: readonly { podUid: string; claimUid: string; shareId: string }[]): string | undefined {
    const owners = new Map<number, string>();
    for (const { podUid, claimUid, shareId } of uses) {
      if (!this.floors.has(claimUid)) return `${shareId} has no floor under a running pod`;
      for (const cpu of this.pinned.get(`${podUid}/${claimUid}`)) {
        if (this.shared.includes(cpu)) return `CPU ${cpu} of ${shareId} is shared under a running pod`;
        if ((owners.get(cpu) ?? shareId) !== shareId) return `CPU ${cpu} is granted twice`;
        owners.set(cpu, shareId);
      }
    }
    return undefined;
  }

  get isUntouched() {
    return this.floors.size === 0 && this.shared.length === ALL.length;
  }
}
