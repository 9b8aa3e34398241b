import type { AmountFlag } from "../model/amount-flag.ts";
import type { DeviceType, ResourceDefinition } from "../model/resource-definition.ts";
import type { UsageDefinition } from "../model/usage.ts";
import { DRIVER } from "../support/names.ts";
import { bandwidth } from "./bandwidth/definition.ts";
import { cpu } from "./cpu/definition.ts";
import { disk } from "./disk/definition.ts";
import { memory } from "./memory/definition.ts";

/**
 * Everything that the driver grants. Only the catalogue of reasons may also name a resource. Containers are
 * adjusted in this order, so each resource sees the pod's cgroup as those before it have left it.
 */
export const RESOURCES: readonly ResourceDefinition[] = [cpu, memory, bandwidth, disk];

export function deviceTypes(): DeviceType[] {
  return RESOURCES.flatMap((resource) => resource.deviceTypes);
}

/** The names of our devices begin with their type. */
export function deviceTypeOf(driver: string, device: string): DeviceType | undefined {
  return deviceTypes().find(({ type }) => driver === DRIVER && device.startsWith(`${type}-`));
}

export function amountFlags(): AmountFlag[] {
  return RESOURCES.flatMap(({ flags = [] }) => flags);
}

export function usageDefinitions(): UsageDefinition[] {
  return RESOURCES.flatMap(({ usage }) => usage ?? []);
}
