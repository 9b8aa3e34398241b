// A resource that exists only in tests. It gives each claim CPUs of its own, and keeps all other containers off them.
import * as z from "zod";
import { pass } from "../../src/model/check.ts";
import type { ClaimInfo } from "../../src/model/claim-info.ts";
import type { Enforcer } from "../../src/model/enforcer.ts";
import type { ResourceDefinition } from "../../src/model/resource-definition.ts";

const cpusOf = (claims: readonly ClaimInfo[]) => claims.flatMap(({ grants }) => grants[0].details.cpus.split(","));

/** `cpusets` stands for the kernel, by container ID, and `base` for the parts of an Enforcer that are not shown here. */
export function widget(
  cpusets = new Map<string, string>(),
  base = {} as Enforcer,
): ResourceDefinition<{ cpus: string[] }> {
  return {
    name: "widget",
    settings: z.strictObject({ cpus: z.array(z.string()).default(["0", "1", "2", "3", "4"]) }).prefault({}),
    deviceClass: "widget.nodealloc.dev",
    deviceTypes: [{ type: "widget", unit: "bytes", classPrefix: "widget" }],
    columns: [
      {
        name: "Widgets",
        field: "widgets",
        description: "Widgets",
        unit: "bytes",
        total: (totals) => totals.ofDevices("widget", "size"),
      },
    ],
    panel: { title: "Widgets", unit: "short", devices: "d.*" },
    nodeChecks: () => ({ widgets: () => pass("there are widgets") }),

    create({ cpus }) {
      const freeOf = (claims: readonly ClaimInfo[]) => cpus.filter((cpu) => !cpusOf(claims).includes(cpu));
      const setting = {
        name: "widgets",
        read: (id) => cpusets.get(id),
        write: async (id, value) => void cpusets.set(id, value),
        forRuntime: (value) => ({ cpus: value }),
      };
      return {
        name: "widget",
        sharedByPods: false,
        discover: async () => ({ devices: [], findings: [] }),
        describe: () => ({}),
        admit: () => {},
        review: () => [],
        choose: ({ grants }, allocations) =>
          grants.map(({ device, amounts }) => ({
            cpus: freeOf(allocations.claimsOn(device)).slice(0, Number(amounts.size)).join(),
          })),
        recover: ({ grants }, [pod]) => grants.map(() => ({ cpus: cpusets.get(pod.containers[0].id) })),
        enforcer: {
          ...base,
          plan: (node) => ({
            valuesFor: ({ claims, containers, mayLackRecord }) =>
              (mayLackRecord ? [] : containers).map((container) => ({
                setting,
                container,
                path: container.id,
                value: (claims.length > 0 ? cpusOf(claims) : freeOf(node.claims)).join(),
                reason: "NotExclusive",
                harms: () => node.claims.map(({ uid }) => uid),
              })),
          }),
        },
      };
    },
  };
}
