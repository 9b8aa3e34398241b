/** Keeps the host off granted CPUs too, and says what is left there. A claim is enforced with or without this. */
import { join } from "node:path";
import { cgroupPath } from "../../../linux/cgroup-path.ts";
import type { Cgroups } from "../../../linux/cgroups.ts";
import { formatCpuList, union } from "../../../linux/cpu-list.ts";
import { readOnlineCpus } from "../../../linux/cpu-topology.ts";
import { EarlierValues } from "../../../linux/earlier-values.ts";
import { onNode, ownsKernel } from "../../../linux/node-kernel.ts";
import { connectToSystemd, type Systemd } from "../../../linux/systemd.ts";
import { HOST, type Setting, type Wanted } from "../../../model/enforcer.ts";
import type { ResourceEnvironment } from "../../../model/resource-definition.ts";
import { RESOURCE } from "../grants.ts";
import {
  type Affinity,
  cpusOfFixedInterrupts,
  hostUnits,
  interrupts,
  packetSteering,
  workqueues,
} from "./affinities.ts";
import { Irqbalance, KeptOff } from "./kept-off.ts";
import { type CpuHolder, OPTIONAL, Partitions } from "./partitions.ts";

export interface QuietOptions extends Pick<ResourceEnvironment, "sysfsDir" | "stateDir" | "log"> {
  readonly enabled: boolean;
  /** The real one by default. */
  readonly connectToSystemd?: () => Promise<Systemd>;
}

/** Its part of one plan. */
export interface QuietPlan {
  /** Adds to the pod's other values. */
  valuesFor(holder: CpuHolder, others: readonly Wanted[]): Wanted[];
  shared(holders: readonly CpuHolder[], granted: readonly number[]): Wanted[];
  /** Whole sentences about these CPUs of a holder. */
  describe(holder: CpuHolder, cpus: readonly number[]): string;
}

export class QuietCores {
  readonly #interrupts: KeptOff;
  readonly #steering: KeptOff;
  readonly #workqueues: KeptOff;
  readonly #daemons: KeptOff;

  constructor(private readonly options: QuietOptions) {
    const { sysfsDir, stateDir, log } = options;
    const fileOf = (name: string): string => join(stateDir, RESOURCE, `earlier-${name}.json`);
    const keptOff = (name: string, list: (sysfsDir: string) => Affinity[], balancer?: Irqbalance): KeptOff =>
      new KeptOff(name, {
        list: () => list(sysfsDir),
        online: () => readOnlineCpus(sysfsDir),
        balancer,
        file: fileOf(name),
        log,
      });
    const irqbalance = new Irqbalance(onNode(sysfsDir, "run/irqbalance"), new EarlierValues(fileOf("irqbalance"), log));
    this.#interrupts = keptOff("interrupts", interrupts, irqbalance);
    this.#steering = keptOff("rps_cpus", packetSteering);
    this.#workqueues = keptOff("workqueues", workqueues);
    this.#daemons = keptOff("daemons", () => hostUnits(sysfsDir, options.connectToSystemd ?? connectToSystemd));
  }

  /** In the order in which they are given back. */
  overrides(cgroups: Cgroups): Setting[] {
    if (!ownsKernel(this.options.sysfsDir)) return [];
    const { partition, exclusive } = new Partitions(cgroups);
    return [partition, exclusive, this.#daemons, this.#interrupts, this.#steering, this.#workqueues];
  }

  /** A CPU for each interrupt that would stay on it. */
  cpusOfFixedInterrupts(): number[] {
    return this.#whyOff() ? [] : cpusOfFixedInterrupts(this.options.sysfsDir);
  }

  plan(cgroups: Cgroups): QuietPlan {
    const whyOff = this.#whyOff();
    if (whyOff) {
      const sentence = `The host's processes, interrupts and workqueues can, because ${whyOff}.`;
      return { valuesFor: (_, others) => [...others], shared: () => [], describe: () => sentence };
    }
    const partitions = new Partitions(cgroups);
    return {
      valuesFor: (holder, others) => partitions.valuesFor(holder, others),
      shared: (all, granted) => {
        const holders = all.filter(({ pod }) => cgroups.exists("cpuset", cgroupPath(pod.sandbox.cgroupParent)));
        const unpartitioned = holders.filter((holder) => partitions.whyNone(holder));
        return [
          ...partitions.shared(holders, granted),
          ...keepOff(this.#daemons, unpartitioned),
          ...keepOff(this.#interrupts, holders),
          ...keepOff(this.#steering, holders),
          ...keepOff(this.#workqueues, holders),
        ];
      },
      describe: (holder, cpus) => `${this.#onProcesses(partitions, holder, cpus)} ${this.#onKernelWork(cpus)}`,
    };
  }

  #whyOff(): string | undefined {
    if (!this.options.enabled) return "cpu.quietCores is false";
    return ownsKernel(this.options.sysfsDir) ? undefined : "the node shares its kernel, which the agent leaves alone";
  }

  #onProcesses(partitions: Partitions, holder: CpuHolder, cpus: readonly number[]): string {
    const whyNone = partitions.whyNone(holder);
    if (whyNone && this.#daemons.leftOn(cpus) === 0) {
      return `The host's daemons are kept off, but not the kernel's threads, because ${whyNone}.`;
    }
    const why = whyNone ?? partitions.whyInvalid(holder, cpus);
    return why ? `The host's processes can, because ${why}.` : "A cpuset partition keeps the host's processes off too.";
  }

  #onKernelWork(cpus: readonly number[]): string {
    const left = this.#interrupts.leftOn(cpus);
    const ofInterrupts =
      left === undefined
        ? "Interrupts are not kept off; see the agent's log."
        : `Interrupts are kept off${left > 0 ? `, except ${left} that the kernel does not move` : ""}.`;
    const isClear = this.#workqueues.leftOn(cpus) === 0;
    return `${ofInterrupts} Unbound workqueues are ${isClear ? "kept off" : "not kept off; see the agent's log"}.`;
  }
}

function keepOff(setting: KeptOff, holders: readonly CpuHolder[]): Wanted[] {
  if (holders.length === 0) return [];
  const value = formatCpuList(union(holders.map(({ grants }) => grants.all)));
  return [{ ...OPTIONAL, setting, path: HOST, value }];
}
