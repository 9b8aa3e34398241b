import type { Availability } from "../../enforcement/nri-connection.ts";
import { ClaimStatusWriter } from "../../kube/claim-status-writer.ts";
import { SlicePublisher } from "../../kube/slice-publisher.ts";
import { PluginServer } from "../../kubelet/plugin-server.ts";
import type { PluginSockets } from "../../kubelet/socket-paths.ts";
import type { Device, Finding } from "../../model/device.ts";
import type { Reason } from "../../model/reasons.ts";
import type { EnforcementMode } from "../../model/resource.ts";
import type { ConditionInput } from "../../status/inputs.ts";
import { systemClock } from "../../support/clock.ts";
import { KeyedLock } from "../../support/keyed-lock.ts";
import type { Config } from "../config/schema.ts";
import type { AgentContext } from "../context.ts";
import { startReporting } from "../reporting/reporting.ts";
import { ClaimStatusUpdater } from "./claim-status-updater.ts";
import type { Core } from "./core.ts";

const RESCAN_MS = 10_000;

/** Keeps kubelet, the scheduler and the NodeAllocation in step with the core. */
export class Driver {
  readonly #plugin: PluginServer;
  readonly #slices: SlicePublisher;
  readonly #claimStatus: ClaimStatusWriter;
  readonly #updater: ClaimStatusUpdater;
  #publication: Publication = {};
  #shownConditions = "";
  #statusChanged = (): void => {};

  constructor(
    private readonly context: AgentContext,
    private readonly config: Config,
    private readonly core: Core,
    private readonly sockets: PluginSockets,
  ) {
    const { options, lifetime, log, api, node, cluster, metrics } = context;
    const { manager, pods, enforcement, recordEvent } = core;
    this.#slices = lifetime.run(new SlicePublisher({ client: api, node, logger: log }));
    this.#claimStatus = lifetime.run(new ClaimStatusWriter({ client: api, logger: log }));
    this.#updater = new ClaimStatusUpdater({
      claims: manager.reader,
      mode: config.enforcement,
      cluster,
      enforcement,
      writer: this.#claimStatus,
      recordEvent,
      clock: systemClock,
      log,
    });
    lifetime.defer(() => this.#updater.stop());
    const onRegistration = (): void => void this.refresh();
    this.#plugin = new PluginServer({
      sockets,
      handler: {
        prepare: (claim, signal) => manager.prepare(claim, signal),
        unprepare: (claim) => {
          // A sandbox whose end the runtime did not report would keep its claim.
          pods.endVanished();
          return manager.unprepare(claim);
        },
      },
      nodeName: options.nodeName,
      observe: metrics.operations("rpc", "method", ["prepare", "unprepare"], {
        duration: "Time to answer kubelet.",
        errors: "Claims answered with an error.",
      }),
      onRegistration,
      log,
    });
  }

  async start(): Promise<void> {
    const { lifetime, cluster, node, log } = this.context;
    const { manager, enforcement, discovery, records } = this.core;
    this.#statusChanged = startReporting(this.context, this.core, {
      claims: manager.reader,
      statusOf: (uid) => enforcement.statusOf(uid),
      guaranteesOf: (uid) => this.#updater.guaranteesOf(uid),
      findings: () => [...discovery.findings, ...records.changes()],
      inventories: () => discovery.inventories,
      conditions: () => {
        const conditions = this.#conditions();
        this.#shownConditions = JSON.stringify(conditions);
        return conditions;
      },
    });
    lifetime.defer(() => this.#plugin.stop());

    for (const writer of [this.#slices, this.#claimStatus]) writer.onHealthChange(this.#statusChanged);
    manager.reader.subscribe((uid) => uid && this.#updater.claimChanged(uid));
    cluster.subscribe({
      claimChanged: (name) => this.#updater.viewChanged(name),
      podsListed: () => this.#updater.devicesChanged(),
    });
    enforcement.subscribe((uid) => {
      if (uid) this.#updater.claimChanged(uid);
      else this.refresh();
      this.#statusChanged();
    });
    this.#devicesChanged();
    await this.#plugin.start();
    const scans = new KeyedLock();
    const rescan = (): Promise<void> => scans.run(["scan"], () => this.#rescan());
    lifetime.repeat("rescan", RESCAN_MS, rescan);
    lifetime.repeat("report of lost records", RESCAN_MS, async () => this.#updater.reportLostRecords());
    // What is offered follows kubelet's allocatable, which the first scan may not have known.
    const followNode = (): void => {
      if (node.node) rescan().catch((err: unknown) => log.error({ err }, "cannot scan the hardware"));
    };
    lifetime.defer(node.subscribe(followNode));
    followNode();
  }

  /** Works out readiness and what to publish afresh. Returns whether the agent is cordoned. */
  refresh(): boolean {
    const cordoned = this.core.isCordoned();
    if (this.context.lifetime.signal.aborted) return cordoned;
    const { discovery, enforcement, store } = this.core;
    const [ready] = this.#conditions();
    this.context.probes.setReady(ready.ok, ready.message);
    const nri = enforcement.availability();
    this.#publication = choosePublication({
      devices: discovery.devices,
      registered: ready.ok,
      cordoned,
      enforcement: this.config.enforcement,
      nri,
      writeObstacle: store.writeObstacle() ?? enforcement.writeObstacle(),
    });
    this.#slices.publish(this.#publication.devices);
    // This runs with every rescan, and an idle agent is not to rebuild its status each time.
    if (JSON.stringify(this.#conditions()) !== this.#shownConditions) this.#statusChanged();
    return cordoned;
  }

  /** Returns what it released. */
  async release(which: string, force: boolean): Promise<string> {
    const { label, info } = await this.core.manager.release(which, force);
    if (info) this.#updater.releasedByHand(info);
    return label;
  }

  async #rescan(): Promise<void> {
    const { manager, discovery } = this.core;
    if (await discovery.scan(manager.allocations())) {
      manager.setDevices(discovery.devices);
      this.#devicesChanged();
    } else {
      this.refresh();
    }
    if (!this.context.lifetime.signal.aborted) await this.#plugin.restoreSockets();
  }

  #devicesChanged(): void {
    this.#plugin.health.update(this.core.manager.reader.devices().map(({ device }) => device));
    this.#updater.devicesChanged();
    this.#statusChanged();
    this.refresh();
  }

  #conditions(): [ready: ConditionInput, ...others: ConditionInput[]] {
    const { enforcement } = this.core;
    const { ready, reason, message } = enforcement.availability();
    const obstacle = ready ? enforcement.writeObstacle() : undefined;
    const enforcing = obstacle
      ? { ok: false, reason: "WriteFailed" as const, message: obstacle }
      : { ok: ready, reason, message };
    const { withheld } = this.#publication;
    return [
      readyCondition(this.#plugin.registration, this.sockets.registration),
      { type: "SlicesPublished", ...(withheld ? { ok: false, ...withheld } : this.#slices.health) },
      { type: "EnforcementAvailable", ...enforcing },
      { type: "ClaimStatusWritten", ...this.#claimStatus.health },
      checkpointCondition(this.core),
    ];
  }
}

function condition(type: string, ok: boolean, reason: Reason, message: string): ConditionInput {
  return { type, ok, reason, message };
}

function readyCondition(registration: PluginServer["registration"], socket: string): ConditionInput {
  if (!registration) {
    const message = `Kubelet has not yet answered on ${socket}; if this lasts, check that it runs and that --kubelet-dir is its root`;
    return condition("Ready", false, "AwaitingKubelet", message);
  }
  return registration.registered
    ? condition("Ready", true, "AsExpected", "The records are restored and kubelet has registered the driver")
    : condition("Ready", false, "RegistrationRefused", `Kubelet refused the driver: ${registration.error}`);
}

function checkpointCondition({ store, records, manager }: Core): ConditionInput {
  const bad = (reason: Reason, message: string): ConditionInput =>
    condition("CheckpointIntact", false, reason, message);
  const failure = store.writeObstacle() ?? records.writeFailure;
  if (failure) return bad("WriteFailed", failure);
  const unknown = manager.reader.troubled().filter(({ state }) => state === "Unknown").length;
  if (unknown > 0)
    return bad("Rebuilding", `Claims without a valid record: ${unknown}. Nothing is granted from what they might hold`);
  if (store.newerRecords > 0) {
    return bad("NewerFormat", `Records written by a later release, and left untouched: ${store.newerRecords}`);
  }
  return condition("CheckpointIntact", true, "AsExpected", "Every claim has a valid record");
}

interface PublicationInputs {
  readonly devices: readonly Device[];
  readonly registered: boolean;
  readonly cordoned: boolean;
  readonly enforcement: EnforcementMode;
  /** Why the files of a new claim could not be written. */
  readonly writeObstacle?: string;
  readonly nri: Availability;
}

interface Publication {
  /** Absent to leave the published slices as they are. */
  readonly devices?: readonly Device[];
  /** Why nothing is published. */
  readonly withheld?: Finding;
}

/** What the scheduler may allocate from. A restart or a short gap changes nothing, so it wipes no slice. */
export function choosePublication({
  devices,
  registered,
  cordoned,
  enforcement,
  nri,
  writeObstacle,
}: PublicationInputs): Publication {
  if (cordoned) {
    const message = "The agent is cordoned, by `nodealloc cordon` or its configuration, and takes no new claims";
    return { devices: [], withheld: { reason: "Cordoned", message } };
  }
  if (writeObstacle) return { devices: [], withheld: { reason: "WriteFailed", message: writeObstacle } };
  if (enforcement === "required" && !nri.ready) {
    return nri.reason === "NriConnecting"
      ? {}
      : { devices: [], withheld: { reason: nri.reason, message: nri.message } };
  }
  return registered ? { devices: devices.filter(({ fault }) => !fault) } : {};
}
