// Nodes and their devices as ResourceSlices show them. `guaranteed` is `undefined` for an older agent's.
import type { WireDevice } from "../../kube/slice-plan.ts";
import { NUMA_NODE } from "../../model/device.ts";
import type { Node } from "../node-fit.ts";

function device(
  type: string,
  guaranteed: boolean | undefined,
  numaNode: number | undefined,
  capacity: WireDevice["capacity"],
): WireDevice {
  const attributes = {
    type: { string: type },
    ...(guaranteed !== undefined && { guaranteed: { bool: guaranteed } }),
    ...(numaNode !== undefined && { [NUMA_NODE]: { int: numaNode } }),
  };
  return { name: `${type}-0`, allowMultipleAllocations: true, attributes, capacity };
}

const stepped = (value: string, min: string, step?: string): NonNullable<WireDevice["capacity"]>[string] => ({
  value,
  requestPolicy: { default: min, validRange: { min, step } },
});

export const cpus = (threads = 1): WireDevice =>
  device("cpu", true, 0, { cpus: stepped("12", String(threads), String(threads)) });

export const memory = (guaranteed: boolean | undefined, size = "16Gi"): WireDevice =>
  device("memory", guaranteed, 0, { size: stepped(size, "16Mi", "1Mi") });

export const nic = (guaranteed: boolean | undefined, numaNode?: number): WireDevice =>
  device("nic", guaranteed, numaNode, { egress: stepped("1G", "0"), ingress: stepped("1G", "0") });

export const disk = (): WireDevice => device("disk", true, undefined, { iops: stepped("3000", "1") });

export const node = (name: string, ...devices: WireDevice[]): Node => ({ name, devices });
