import { accessSync, constants, existsSync } from "node:fs";
import { basename, join } from "node:path";
import { readText, subdirectories } from "./cgroup-files.ts";

export type Controller = "memory" | "cpu" | "cpuacct" | "cpuset" | "hugetlb";

const KUBEPODS = /^kubepods$|(^|-)kubepods\.slice$/;

const FILES = {
  1: {
    memoryLimit: "memory.limit_in_bytes",
    effectiveNodes: "cpuset.effective_mems",
    effectiveCpus: "cpuset.effective_cpus",
    cpuQuota: "cpu.cfs_quota_us",
  },
  2: {
    memoryLimit: "memory.max",
    effectiveNodes: "cpuset.mems.effective",
    effectiveCpus: "cpuset.cpus.effective",
    cpuQuota: "cpu.max",
  },
} as const;

/** The node's cgroup hierarchies as they are now. */
export class Cgroups {
  readonly version: 1 | 2;
  readonly files: (typeof FILES)[1 | 2];
  readonly mountPoint: string;
  private readonly unifiedControllers: readonly string[] | undefined;

  constructor(sysfsDir: string) {
    this.mountPoint = join(sysfsDir, "fs/cgroup");
    this.unifiedControllers = readText(join(this.mountPoint, "cgroup.controllers"))?.split(" ");
    this.version = this.unifiedControllers ? 2 : 1;
    this.files = FILES[this.version];
  }

  /** `path` is relative to the hierarchy's root. */
  directory(controller: Controller, path = ""): string {
    return this.version === 2 ? join(this.mountPoint, path) : join(this.mountPoint, controller, path);
  }

  /** The directories of a cgroup and its ancestors, nearest first. */
  lineage(controller: Controller, path: string): string[] {
    const names = path.split("/");
    return [...names.map((_, up) => names.slice(0, names.length - up).join("/")), ""].map((ancestor) =>
      this.directory(controller, ancestor),
    );
  }

  /** The path of the cgroup with all pods: at the root, or one level down for a kubelet with a `cgroupRoot`, as in kind. */
  kubepods(controller: Controller): string | undefined {
    const root = this.directory(controller);
    const named = (directory: string): boolean => KUBEPODS.test(basename(directory));
    const top = subdirectories(root);
    return (top.find(named) ?? top.flatMap(subdirectories).find(named))?.slice(root.length + 1);
  }

  /** Why the agent cannot use a controller, if it cannot. */
  lacks(
    controller: Controller,
  ): { reason: "CgroupControllerMissing" | "CgroupsReadOnly"; message: string } | undefined {
    const directory = this.directory(controller);
    if (!(this.unifiedControllers?.includes(controller) ?? existsSync(join(directory, "cgroup.procs")))) {
      return {
        reason: "CgroupControllerMissing",
        message: `the ${controller} cgroup controller is not available under ${this.mountPoint}`,
      };
    }
    try {
      accessSync(join(directory, "cgroup.procs"), constants.W_OK);
      return undefined;
    } catch {
      return { reason: "CgroupsReadOnly", message: `the agent cannot write to ${directory}; mount it read-write` };
    }
  }
}
