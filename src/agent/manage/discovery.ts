import { isDeepStrictEqual } from "node:util";
import type { Device, Finding, Inventory } from "../../model/device.ts";
import type { Allocations, Resource } from "../../model/resource.ts";
import { messageOf } from "../../support/errors.ts";
import type { Logger } from "../../support/logger.ts";

/** The latest scan of every resource. */
export class Discovery {
  devices: readonly Device[] = [];
  findings: readonly Finding[] = [];
  /** By resource. */
  inventories: ReadonlyMap<string, Inventory> = new Map();

  constructor(
    private readonly resources: readonly Resource[],
    private readonly log: Logger,
  ) {}

  /** Returns whether anything changed. Calls must not overlap, or an older scan could overwrite a newer. */
  async scan(allocations: Allocations): Promise<boolean> {
    const scans = this.resources.map(async (each) => [each.name, await this.#scanOne(each, allocations)] as const);
    const inventories = new Map(await Promise.all(scans));
    if (isDeepStrictEqual(inventories, this.inventories)) return false;
    this.inventories = inventories;
    this.devices = [...inventories.values()].flatMap((inventory) => inventory.devices);
    this.findings = [...inventories.values()].flatMap((inventory) => inventory.findings);
    const devices = this.devices.map(({ name, fault }) => (fault ? `${name} (${fault})` : name));
    this.log.info({ devices, findings: this.findings }, "scanned the hardware");
    return true;
  }

  /** Unreadable is not empty: the devices of the last good scan stay. */
  async #scanOne(resource: Resource, allocations: Allocations): Promise<Inventory> {
    try {
      const inventory = await resource.discover(allocations);
      return { ...inventory, findings: [...inventory.findings, ...resource.review(allocations)] };
    } catch (error) {
      const message = `cannot scan for ${resource.name}: ${messageOf(error)}`;
      return {
        devices: this.devices.filter((device) => device.resource === resource.name),
        findings: [{ reason: "DiscoveryFailed", message }],
      };
    }
  }
}
