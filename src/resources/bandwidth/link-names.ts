import { existsSync } from "node:fs";
import type { Command } from "../../linux/iproute/iproute.ts";
import { digest } from "../../support/digest.ts";
import { DRIVER } from "../../support/names.ts";
import type { Link } from "./kernel-state.ts";
import type { Direction } from "./rate.ts";

/** The published device's name. An interface's name that is no DNS label gets a digest, so that two never merge. */
export function deviceName(interfaceName: string): string {
  if (/^[a-z0-9-]*[a-z0-9]$/.test(interfaceName)) return `nic-${interfaceName}`;
  const words = interfaceName.toLowerCase().match(/[a-z0-9]+/g) ?? [];
  return ["nic", ...words, digest(interfaceName, 8)].join("-");
}

/** The host's ifb device that holds a claim's cap. It uses all 15 characters that the kernel allows. */
export function hostIfbName(claimUid: string, direction: Direction): string {
  return `na${direction === "egress" ? "e" : "i"}${digest(claimUid, 12)}`;
}

export function isHostIfbName(name: string): boolean {
  return /^na[ei][0-9a-f]{12}$/.test(name);
}

export function ifbAlias(claimUid: string, direction: Direction): string {
  return `${DRIVER}:${direction}:${claimUid.replace(/[^\w-]/g, "_").slice(0, 64)}`;
}

/** The name that we gave one of the host's ifb devices, also if it has been renamed. `undefined` for another tool's. */
export function givenIfbName({ ifname, ifalias = "" }: Link): string | undefined {
  if (isHostIfbName(ifname)) return ifname;
  const [driver, direction, claimUid] = ifalias.split(":");
  return driver === DRIVER && claimUid
    ? hostIfbName(claimUid, direction === "egress" ? direction : "ingress")
    : undefined;
}

/** The ifb device in a pod. cAdvisor leaves out names that start with `veth`, so the pod's traffic is counted once. */
export const POD_IFB_NAME = "veth-nodealloc";

/** The ifb device that cuts a pod's packets into frames. */
export const POD_SEGMENTER_NAME = "veth-na-frames";

/** The ifb device that does so for a NIC. */
export function segmenterName(nic: string): string {
  return `nas${digest(nic, 12)}`;
}

export function isSegmenterName(name: string): boolean {
  return /^nas[0-9a-f]{12}$/.test(name);
}

/** Exists for a moment, while the agent tries out the kernel. */
export const PROBE_IFB_NAME = "nodealloc-probe";

/** Missing when the kernel was booted without IPv6. */
const IPV6_SETTINGS = "/proc/sys/net/ipv6/conf";

export function addIfbCommands(name: string, options: readonly string[] = []): Command[] {
  const add = ["link", "add", "name", name, ...options, "type", "ifb"];
  // With a link-local address the device would send packets of its own, and programs in the pod might bind to it.
  return existsSync(IPV6_SETTINGS) ? [add, ["link", "set", "dev", name, "addrgenmode", "none"]] : [add];
}
