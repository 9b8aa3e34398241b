import { ClaimRecords } from "../../src/agent/manage/claim-records.ts";
import { RecordStore } from "../../src/checkpoint/record-store.ts";
import { ClaimManager } from "../../src/claims/claim-manager.ts";
import type { Ports } from "../../src/claims/ports.ts";
import { Enforcement } from "../../src/enforcement/enforcement.ts";
import { Host } from "../../src/enforcement/host.ts";
import type { Device } from "../../src/model/device.ts";
import type { Enforcer } from "../../src/model/enforcer.ts";
import type { Event } from "../../src/model/event.ts";
import type { KubeletClaim } from "../../src/model/kubelet-claim.ts";
import type { EnforcementMode, Resource } from "../../src/model/resource.ts";
import { PodTable } from "../../src/pods/pod-table.ts";
import type { Disk } from "../../src/support/disk.ts";
import { silentLogger } from "../../src/support/logger.ts";
import { DRIVER } from "../../src/support/names.ts";
import { ControlPlane, NODE } from "./control-plane.ts";
import { Guarantees } from "./guarantees.ts";
import { LaggingCluster } from "./lagging-cluster.ts";
import { LossyDisk } from "./lossy-disk.ts";
import { Runtime } from "./runtime.ts";
import { flush, ManualClock, Turns } from "./turns.ts";

export const CAPACITY = 4n;
export const GRACE_MS = 300_000;
export const recordPath = (uid: string) => `/lib/state/claims/${uid}.json`;

export function device(name: string, allocatable = CAPACITY): Device {
  const size = {
    unit: "bytes",
    total: allocatable,
    systemReserved: 0n,
    allocatable,
    policy: { default: 1n, min: 1n },
  } as const;
  return { name, resource: "widget", attributes: { type: "widget" }, capacities: { size } };
}

/** What outlives an agent process. */
export class Machine {
  readonly api = new ControlPlane();
  readonly disk = new LossyDisk();
  readonly runtime = new Runtime();
  guarantees = new Guarantees();
  readonly events: Event[] = [];
  devices = [device("d0"), device("d1")];
  cordoned = false;
  kubeletFile: () => KubeletClaim[] | undefined = () => [];

  constructor(readonly mode: EnforcementMode) {}
}

/** Changes one part of the agent. */
export interface Plant {
  disk?(disk: Disk): Disk;
  /** In place of the one with CPUs and floors. */
  resource?(enforcer: Enforcer): Resource;
  started?(agent: AgentProcess): void;
}

/** The real core, enforcement and store over simulated I/O. To kill it, drop it: its parked operations then never finish. */
export class AgentProcess {
  readonly turns = new Turns();
  readonly pods = new PodTable();
  readonly clock = new ManualClock();
  readonly cluster: LaggingCluster;
  readonly records: ClaimRecords;
  readonly manager: ClaimManager;
  readonly enforcement: Enforcement;
  #running = false;

  static async start(machine: Machine, plant: Plant = {}) {
    const agent = new AgentProcess(machine, plant);
    await agent.manager.restore(await agent.records.load());
    agent.manager.setDevices(machine.devices);
    await agent.manager.start();
    agent.enforcement.start(agent.manager.reader);
    agent.#running = true;
    plant.started?.(agent);
    return agent;
  }

  private constructor(machine: Machine, plant: Plant) {
    const turn = async (kind: "disk" | "node") => (this.#running ? this.turns.park(kind) : undefined);
    const recordEvent = (event: Event) => void machine.events.push(event);
    const disk = machine.disk.mount(() => turn("disk"));
    this.cluster = new LaggingCluster(machine.api, this.turns);
    this.records = new ClaimRecords({
      store: new RecordStore("/lib/state", { node: NODE, driver: DRIVER }, plant.disk?.(disk) ?? disk),
      nodeName: NODE,
      config: { enforcement: machine.mode, checkpoint: { onCorruption: "rebuild" } },
      devices: () => machine.devices,
      observe: () => {},
      recordEvent,
      log: silentLogger,
    });
    const { enforcer, ...io } = machine.runtime.mount(() => turn("node"));
    const resources = [plant.resource?.(enforcer) ?? machine.guarantees.resource(enforcer, () => turn("node"))];
    this.enforcement = new Enforcement(
      { mode: machine.mode, resources, pods: this.pods, recordEvent, log: silentLogger },
      { ...io, host: new Host({ clock: this.clock, log: silentLogger }), clock: this.clock },
    );
    const ports: Ports = {
      nodeName: NODE,
      enforcement: machine.mode,
      isCordoned: () => machine.cordoned,
      orphanGraceMs: GRACE_MS,
      resources,
      cluster: this.cluster,
      store: this.records,
      setup: this.enforcement,
      pods: this.pods,
      readKubeletClaims: async () => {
        const listed = machine.kubeletFile();
        await turn("node").catch(() => {});
        return listed;
      },
      clock: this.clock,
      recordEvent,
      log: silentLogger,
    };
    this.manager = new ClaimManager(ports);
  }

  /** Lets all I/O finish and, unless told otherwise, all watch events arrive. */
  async settle({ watches = true, afterEach = () => {} } = {}) {
    for (let steps = 0; steps < 20_000; steps++) {
      await flush();
      afterEach();
      const [parked] = this.turns.parked;
      const next = parked ? this.turns.take(parked).resume : watches && this.cluster.deliveries()[0];
      if (!next) return;
      next();
    }
    throw new Error("the agent never comes to rest");
  }
}
