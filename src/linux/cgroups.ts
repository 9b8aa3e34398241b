import { accessSync, constants, existsSync } from "node:fs";
import { basename, join } from "node:path";
import { levelsOf, readText, subdirectories } from "./cgroup-files.ts";
import { ancestorsOf } from "./cgroup-path.ts";

export type Controller = "memory" | "cpu" | "cpuacct" | "cpuset" | "hugetlb" | "io" | "blkio";

const KUBEPODS = /^kubepods$|(^|-)kubepods\.slice$/;
const QOS_CLASS = /[/-](burstable|besteffort)(\.slice)?$/;
const POD = /(^|-)pod[^.]+(\.slice)?$/;

/** Whether a cgroup lies below a pod's, as a container's does. */
export function isInPod(path: string): boolean {
  return ancestorsOf(path).some((ancestor) => POD.test(basename(ancestor)));
}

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

type Lack = { readonly reason: "CgroupControllerMissing" | "CgroupsReadOnly"; readonly message: string };

/** The node's cgroup hierarchies as they are now. */
export class Cgroups {
  readonly version: 1 | 2;
  readonly files: (typeof FILES)[1 | 2];
  readonly mountPoint: string;
  private readonly unifiedControllers: readonly string[] | undefined;
  readonly #lacks = new Map<Controller, Lack | undefined>();

  constructor(readonly sysfsDir: string) {
    this.mountPoint = join(sysfsDir, "fs/cgroup");
    this.unifiedControllers = readText(join(this.mountPoint, "cgroup.controllers"))?.split(" ");
    this.version = this.unifiedControllers ? 2 : 1;
    this.files = FILES[this.version];
  }

  /** `path` is relative to the hierarchy's root. */
  directory(controller: Controller, path = ""): string {
    return this.version === 2 ? join(this.mountPoint, path) : join(this.mountPoint, controller, path);
  }

  exists(controller: Controller, path: string): boolean {
    return existsSync(this.directory(controller, path));
  }

  /** A control file of a cgroup and then, under crun, of the child that has the container's processes. */
  controlFiles(controller: Controller, path: string, name: string): string[] {
    const directory = this.directory(controller, path);
    const [inner, outer] = path.endsWith(".scope") ? levelsOf(directory) : [];
    const inChild = inner && outer ? [join(inner, name)].filter(existsSync) : [];
    return [join(directory, name), ...inChild];
  }

  /** The directories of a cgroup and its ancestors, nearest first. */
  lineage(controller: Controller, path: string): string[] {
    return ["", ...ancestorsOf(path), path].reverse().map((ancestor) => this.directory(controller, ancestor));
  }

  /** The path of the cgroup with all pods: at the root, or one level down for a kubelet with a `cgroupRoot`, as in kind. */
  kubepods(controller: Controller): string | undefined {
    const root = this.directory(controller);
    const named = (directory: string): boolean => KUBEPODS.test(basename(directory));
    const top = subdirectories(root);
    return (top.find(named) ?? top.flatMap(subdirectories).find(named))?.slice(root.length + 1);
  }

  /** The paths of the cgroups that kubelet makes for pods, and of all those above them. */
  podTree(controller: Controller): { pods: string[]; parents: string[] } {
    const kubepods = this.kubepods(controller);
    if (kubepods === undefined) return { pods: [], parents: [] };
    const below = (path: string): string[] =>
      subdirectories(this.directory(controller, path)).map((directory) => join(path, basename(directory)));
    const classes = below(kubepods).filter((path) => QOS_CLASS.test(path));
    const pods = [kubepods, ...classes].flatMap(below).filter((path) => POD.test(basename(path)));
    return { pods, parents: [...ancestorsOf(kubepods), kubepods, ...classes] };
  }

  /** Why the agent cannot use a controller, if it cannot. */
  lacks(controller: Controller): Lack | undefined {
    if (!this.#lacks.has(controller)) this.#lacks.set(controller, this.#findLack(controller));
    return this.#lacks.get(controller);
  }

  #findLack(controller: Controller): Lack | undefined {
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
