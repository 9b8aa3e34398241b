import { run } from "./process.ts";
import { findProgram } from "./programs.ts";
import type { Progress } from "./tools.ts";

export const PROJECTS = ["unit", "deploy", "kernel", "e2e", "cluster", "guest"] as const;
export type Project = (typeof PROJECTS)[number];

const KERNEL = {
  ip: "iproute2",
  tc: "iproute2",
  nft: "nftables",
  iperf3: "iperf3",
  unshare: "util-linux",
  setpriv: "util-linux",
  gcc: "gcc",
};
const CLUSTER = { ...KERNEL, openssl: "openssl", iptables: "iptables", "redis-benchmark": "redis-tools" };
const GUEST = { ...CLUSTER, "mkfs.ext4": "e2fsprogs" };

/** The Debian package of each program that a project takes from the host. */
const PROGRAMS: Record<Project, Record<string, string>> = {
  unit: {},
  deploy: {},
  kernel: KERNEL,
  e2e: CLUSTER,
  cluster: CLUSTER,
  guest: GUEST,
};

function missingPackages(project: Project): string[] {
  const missing = Object.entries(PROGRAMS[project]).filter(([program]) => !findProgram(program));
  return [...new Set(missing.map(([, name]) => name))];
}

/** Why no package can make this machine run a project's tests, if that is so. */
function platformObstacleTo(project: Project): string | undefined {
  if (project === "unit") return undefined;
  if (process.platform !== "linux") return "it needs Linux";
  const hasKubernetes = findProgram("micromamba") || (findProgram("kubelet") && findProgram("helm"));
  if (project !== "kernel" && !hasKubernetes) return "it needs micromamba, or Kubernetes 1.34 and Helm on PATH";
  if (project === "deploy") return undefined;
  if (process.getuid?.() !== 0) return "it needs root";
  if (project === "guest" && process.arch !== "x64") return "it needs an x86-64 host, whose programs the guest runs";
  return undefined;
}

/** Why this machine cannot run a project's tests, if it cannot. */
export function obstacleTo(project: Project): string | undefined {
  const missing = missingPackages(project);
  return platformObstacleTo(project) ?? (missing.length > 0 ? `it needs the packages ${missing.join(" ")}` : undefined);
}

/** As root on a machine with apt, installs the packages that these projects lack. Elsewhere it does nothing. */
export async function installMissingPackages(projects: readonly Project[], progress: Progress): Promise<void> {
  if (process.getuid?.() !== 0 || !findProgram("apt-get")) return;
  const packages = [...new Set(projects.filter((project) => !platformObstacleTo(project)).flatMap(missingPackages))];
  const options = { env: { DEBIAN_FRONTEND: "noninteractive" }, timeoutMs: 900_000 };
  // The harness also unpacks packages without installing them, which takes current lists too.
  await run(["apt-get", "update"], options).catch(() => progress("apt-get update failed; going on with the old lists"));
  if (packages.length === 0) return;
  progress(`installing with apt: ${packages.join(" ")}`);
  await run(["apt-get", "install", "--yes", "--no-install-recommends", ...packages], options);
}
