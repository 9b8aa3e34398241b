import { chmodSync, mkdirSync, readFileSync, symlinkSync } from "node:fs";
import { join } from "node:path";
import { formatCpuList, formatCpuMask, parseCpuList, parseCpuMask } from "../../../linux/cpu-list.ts";
import type { ClaimedPod } from "../../../model/enforcer.ts";
import { claim, container } from "../../testing/workloads.ts";
import { grant, Machine } from "./machine.ts";

const MASKS = {
  default: "../proc/irq/default_smp_affinity",
  rps: "class/net/eth0/queues/rx-0/rps_cpus",
  rpsOff: "class/net/eth0/queues/rx-1/rps_cpus",
  workqueues: "devices/virtual/workqueue/cpumask",
};

/** A machine whose kernel is its own: with interrupts, workqueues, systemd's units and, unless it is old, partitions. */
export class OwnMachine extends Machine {
  /** The cgroup whose name ends in `passesNone` takes exclusive CPUs, and has none in effect. */
  constructor(
    private readonly hasPartitions = true,
    private readonly passesNone?: string,
  ) {
    super();
    this.usual().cgroup("", { "cpuset.cpus.effective": "0-7" });
    for (const unit of ["system.slice", "init.scope"]) this.cgroup(unit, { "cpuset.cpus": "" });
    this.setMask("default", "0-7").setMask("workqueues", "0-7").setMask("rps", "2-5").setMask("rpsOff", "");
    mkdirSync(join(this.root, "sys/class/net/eth0/device"));
    for (const directory of ["proc/1", "proc/self/ns"]) mkdirSync(join(this.root, directory), { recursive: true });
    symlinkSync(this.root, join(this.root, "proc/1/root"));
    symlinkSync("pid:[4026531836]", join(this.root, "proc/self/ns/pid"));
    const { set } = this.systemd;
    this.systemd.set = async (unit, properties) => {
      const cpus = properties.get("AllowedCPUs") as number[] | undefined;
      if (cpus?.length && !unit.includes("kubepods") && !unit.includes("-"))
        this.cgroup(unit, { "cpuset.cpus": formatCpuList(cpus) });
      return set(unit, properties);
    };
  }

  override unrestricted(path: string): this {
    super.unrestricted(path);
    if (!this.hasPartitions) return this;
    this.cgroup(path, { "cpuset.cpus.exclusive": "", "cpuset.cpus.partition": "member" });
    if (this.passesNone && path.endsWith(this.passesNone))
      return this.cgroup(path, { "cpuset.cpus.exclusive.effective": "" });
    symlinkSync("cpuset.cpus.exclusive", join(this.sysfsDir, "fs/cgroup", path, "cpuset.cpus.exclusive.effective"));
    return this;
  }

  /** `name` is an interrupt's number, or a key of `MASKS`. */
  setMask(name: string, cpus: string): this {
    return this.write("", { [this.maskFile(name)]: formatCpuMask(parseCpuList(cpus) ?? []) });
  }

  mask(name: string): string {
    return formatCpuList(parseCpuMask(readFileSync(join(this.sysfsDir, this.maskFile(name)), "utf8").trim()) ?? []);
  }

  /** One that the kernel has placed on a CPU. Root may write a read-only file, so a test has to refuse that itself. */
  fixedInterrupt(number: string, cpus: string, effective: string): this {
    chmodSync(join(this.setMask(number, cpus).sysfsDir, this.maskFile(number)), 0o444);
    return this.write(`../proc/irq/${number}`, { effective_affinity_list: effective });
  }

  /** A running pod whose containers have these names. Only `proxy` has no grant. */
  hold(name: string, cpus: string, names: readonly string[] = ["app"]): ClaimedPod {
    const containers = names.map((each) => container(each, each === "proxy" ? { requests: [] } : {}));
    return this.run(name, [claim(name, [grant(Number(cpus >= "4"), cpus)], containers)]);
  }

  release(pod: ClaimedPod): void {
    this.pods = this.pods.filter((each) => each !== pod);
    this.claims = this.claims.filter((each) => !pod.claims.includes(each));
  }

  private maskFile(name: string): string {
    return MASKS[name as keyof typeof MASKS] ?? `../proc/irq/${name}/smp_affinity`;
  }
}
