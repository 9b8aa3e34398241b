// What the agent sees of the node through its PIDs, which it shares.
import { lstatSync, readlinkSync } from "node:fs";
import { dirname, join } from "node:path";

/** The kernel gives its first PID namespace a fixed number. */
const FIRST_PID_NAMESPACE = "pid:[4026531836]";

const procDir = (sysfsDir: string): string => join(dirname(sysfsDir), "proc");

/** False where the node is a container, as in kind. */
export function ownsKernel(sysfsDir: string): boolean {
  const link = join(procDir(sysfsDir), "self/ns/pid");
  return lstatSync(link, { throwIfNoEntry: false }) !== undefined && readlinkSync(link) === FIRST_PID_NAMESPACE;
}

/** A path as the node sees it. An unprivileged container's own /proc/irq and /sys are read-only. */
export function onNode(sysfsDir: string, path: string): string {
  return join(procDir(sysfsDir), "1/root", path);
}
