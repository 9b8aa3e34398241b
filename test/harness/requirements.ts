import { findProgram } from "./programs.ts";

export const PROJECTS = ["unit", "kernel", "cluster", "guest"] as const;
export type Project = (typeof PROJECTS)[number];

const KERNEL = { ip: "iproute2", tc: "iproute2", iperf3: "iperf3", unshare: "util-linux", gcc: "gcc" };
const CLUSTER = { ...KERNEL, setpriv: "util-linux", openssl: "openssl", iptables: "iptables" };
const GUEST = { ...CLUSTER, "qemu-system-x86_64": "qemu-system-x86", depmod: "kmod", "mkfs.ext4": "e2fsprogs" };

/** The Debian package of each program that a project takes from the host. */
const PROGRAMS: Record<Project, Record<string, string>> = { unit: {}, kernel: KERNEL, cluster: CLUSTER, guest: GUEST };

export function missingPackages(project: Project): string[] {
  const missing = Object.entries(PROGRAMS[project]).filter(([program]) => !findProgram(program));
  return [...new Set(missing.map(([, name]) => name))];
}

/** Why no package can make this machine run a project's tests, if that is so. */
export function platformObstacleTo(project: Project): string | undefined {
  if (project === "unit") return undefined;
  if (process.platform !== "linux") return "it needs Linux";
  if (process.getuid?.() !== 0) return "it needs root";
  if (project === "guest" && process.arch !== "x64") return "it needs an x86-64 host, whose programs the guest runs";
  return undefined;
}

/** Why this machine cannot run a project's tests, if it cannot. */
export function obstacleTo(project: Project): string | undefined {
  const missing = missingPackages(project);
  return platformObstacleTo(project) ?? (missing.length > 0 ? `it needs the packages ${missing.join(" ")}` : undefined);
}
