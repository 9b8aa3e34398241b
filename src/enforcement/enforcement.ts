/** Joins the claim cache, CDI, NRI and each resource's Enforcer. It knows no resource by name. */

import type { ClaimSetup } from "../claims/ports.ts";
import { type ClaimInfo, type ClaimUse, chargedGrants } from "../model/claim-info.ts";
import type { ClaimReader } from "../model/claim-reader.ts";
import type { GrantMount, ObservedStatus } from "../model/enforcer.ts";
import type { RecordEvent } from "../model/event.ts";
import type { Resource } from "../model/resource.ts";
import type { UsageSample } from "../model/usage.ts";
import { ClaimFiles, checkNames, isSafeId } from "../runtime/cdi/claim-files.ts";
import { AgentGate } from "../runtime/cdi/gates.ts";
import { NriClient } from "../runtime/nri/client.ts";
import { type Clock, systemClock } from "../support/clock.ts";
import { NodeallocError } from "../support/errors.ts";
import { KeyedLock } from "../support/keyed-lock.ts";
import { Listeners } from "../support/listeners.ts";
import { until } from "../support/waiting.ts";
import { whyUnwritable } from "../support/writable.ts";
import { mayBeInUse, statusOfClaim } from "./claim-status.ts";
import { type Context, DEFAULT_TIMING, type ResyncTiming } from "./context.ts";
import { giveBackAll } from "./give-back.ts";
import { Host } from "./host.ts";
import { type Availability, type Connect, NriConnection } from "./nri-connection.ts";
import { NriHooks } from "./nri-hooks.ts";
import { Reporter } from "./reporter.ts";
import { Resync } from "./resync.ts";
import { type Subjects, UsageReader } from "./usage.ts";

export interface EnforcementOptions extends Pick<Context, "mode" | "resources" | "pods" | "log"> {
  readonly sysfsDir: string;
  readonly stateDir: string;
  readonly cdiDir: string;
  readonly nriSocket: string;
  readonly recordEvent: RecordEvent;
  /** How long NRI may be away before that is reported. The default, 10 s, covers a restart of the runtime. */
  readonly connectingMs?: number;
  readonly observeNri?: (seconds: number) => void;
  /** The IDs of the containers that a pod's status shows as killed for lack of memory. */
  readonly oomKilledOf?: (podUid: string) => readonly string[];
  readonly timing?: ResyncTiming;
}

/** The I/O of this layer, apart from the Enforcers'. */
interface EnforcementPorts {
  readonly files: ClaimFiles;
  readonly gate: AgentGate;
  readonly connect: Connect;
  readonly host: Host;
  readonly clock: Clock;
}

const OFF: Availability = { ready: true, reason: "EnforcementOff", message: "grants are counted and not enforced" };

function systemPorts(options: EnforcementOptions): EnforcementPorts {
  return {
    files: new ClaimFiles(options),
    gate: new AgentGate(options.stateDir),
    connect: (client) => new NriClient({ ...client, socketPath: options.nriSocket, observe: options.observeNri }),
    host: new Host(options),
    clock: systemClock,
  };
}

export class Enforcement implements ClaimSetup {
  readonly #listeners: Listeners<(claimUid?: string) => void>;
  readonly #lock = new KeyedLock();
  readonly #reporter: Reporter;
  readonly #nri: NriConnection;
  /** The pods, by claim, that have been told that NRI is away. */
  readonly #toldOfOutage = new Map<string, Set<string>>();
  #claims: ClaimReader | undefined;
  #resync: Resync | undefined;
  #usage: UsageReader | undefined;
  #unsubscribe: (() => void) | undefined;
  #catchUp: NodeJS.Immediate | undefined;

  constructor(
    private readonly options: EnforcementOptions,
    private readonly ports = systemPorts(options),
  ) {
    const { mode, pods, recordEvent, log, connectingMs = 10_000 } = options;
    const availabilityChanged = (): void => this.#availabilityChanged();
    this.#listeners = new Listeners(log);
    this.#reporter = new Reporter(recordEvent, log);
    this.#nri = new NriConnection({
      ...ports,
      pods,
      gated: mode === "required",
      connectingMs,
      log,
      availabilityChanged,
    });
  }

  /** Once the lock is held and the records are restored. Never waits for NRI. `ensure` and `remove` work before it. */
  start(claims: ClaimReader): void {
    const { mode, resources, pods, log, timing = DEFAULT_TIMING } = this.options;
    const { files, host, clock } = this.ports;
    this.#claims = claims;
    // A dead agent's link opens again when another process gets its PID.
    this.#nri.closeGate();
    if (mode === "none") return;
    const statusChanged = (uid: string): void => this.#announce(uid);
    const shared = { mode, resources, claims, pods, host, timing, clock, log, statusChanged };
    const context = { ...shared, lock: this.#lock, reporter: this.#reporter };
    const resync = new Resync(context);
    this.#resync = resync;
    this.#usage = new UsageReader(context, this.options.oomKilledOf);
    this.#unsubscribe = claims.subscribe(() => {
      this.#catchUp ??= setImmediate(() => {
        this.#catchUp = undefined;
        resync.changed(pods.all());
        this.#reportOutage();
      });
    });
    this.#nri.start(new NriHooks(context, resync, files, () => this.#nri.resetGate()));
  }

  /** Closes the gate, and leaves all kernel state and files. */
  async stop(): Promise<void> {
    // An instance that never held the lock must not touch the gate of the one that does.
    if (!this.#claims) return;
    await this.#nri.stop();
    this.#unsubscribe?.();
    clearImmediate(this.#catchUp);
    await this.#resync?.stop();
    await this.#lock.drained();
    await this.ports.host.stop();
  }

  async whenReady(signal: AbortSignal): Promise<void> {
    const required = this.options.mode === "required";
    const settled = (): boolean => this.availability().ready || (!required && this.#nriIsUnavailable());
    await until(settled, (listener) => this.subscribe(listener), signal);
    const { ready, message } = this.availability();
    if (required && !ready) throw new NodeallocError("unavailable", `grants cannot be enforced yet: ${message}`);
    this.#nri.ensureGate();
  }

  ensure(claim: ClaimInfo): Promise<void> {
    const { mode } = this.options;
    const { files } = this.ports;
    return this.#lock.run([claim.uid], async () => {
      checkNames(claim);
      const mounts: GrantMount[] = [];
      if (mode !== "none") {
        await files.noteEnforced(claim);
        for (const { enforcer } of this.#resourcesOf(claim))
          mounts.push(...((await enforcer.prepareClaim?.(claim)) ?? []));
      }
      await files.ensure(claim, mounts, mode === "required");
    });
  }

  async withdraw(uid: string): Promise<void> {
    if (isSafeId(uid)) await this.#lock.run([uid], () => this.ports.files.removeSpec(uid));
  }

  async remove(uid: string, claim: ClaimInfo | undefined): Promise<void> {
    const { mode, pods, log } = this.options;
    const { files } = this.ports;
    const users = pods.usersOf(uid);
    for (const pod of pods.synchronized ? users.filter(({ containers }) => containers.length > 0) : []) {
      const why = "it was released while the pod still runs, so its limits are no longer kept";
      this.#reporter.notEnforced(pod.sandbox.pod, why, pod.claims.get(uid));
    }
    pods.unbind(uid);
    if (users.length > 0) this.#announce(uid);
    this.#toldOfOutage.delete(uid);
    // `ensure` refuses such a UID, so nothing bears it.
    if (!isSafeId(uid)) return;
    await this.#lock.run([uid], async () => {
      await files.removeSpec(uid);
      if (mode !== "none") {
        await this.#removeFromKernel(uid, claim);
      } else if (files.wasEnforced(uid)) {
        // This agent may lack the privileges of the one that enforced the claim, and that must not strand the pod.
        await this.#removeFromKernel(uid, claim).catch((err: unknown) =>
          log.warn({ claimUid: uid, err }, "cannot remove limits left from before enforcement was turned off"),
        );
      }
      await files.remove(uid);
    });
  }

  async #removeFromKernel(uid: string, claim: ClaimInfo | undefined): Promise<void> {
    const resources = claim ? this.#resourcesOf(claim) : this.options.resources;
    const known = claim ?? { uid, namespace: "", name: "", alias: uid, grants: [], pods: [] };
    for (const { enforcer } of resources) await enforcer.removeClaim?.(known);
  }

  #resourcesOf(claim: ClaimInfo): Resource[] {
    return this.options.resources.filter((resource) => chargedGrants(claim, resource.name).length > 0);
  }

  async lastUses(isAsked: (uid: string) => boolean): Promise<ReadonlyMap<string, ClaimUse>> {
    const { files } = this.ports;
    const uses = new Map<string, ClaimUse>();
    // A directory that cannot be listed must not keep the agent from starting, and from saying so.
    for (const uid of await files.grantedUids().catch(() => [])) {
      const use = isAsked(uid) && (await files.enforcedUse(uid));
      if (use) uses.set(uid, use);
    }
    return uses;
  }

  availability(): Availability {
    return this.options.mode === "none" ? OFF : this.#nri.availability;
  }

  /** Opens the gate again if it should be open. Returns why that, or writing a CDI spec, is not possible. */
  writeObstacle(): string | undefined {
    return this.#nri.repairGate() ?? whyUnwritable(this.options.cdiDir);
  }

  statusOf(claimUid: string): ObservedStatus | undefined {
    const outage = this.#nriIsUnavailable() ? this.#outage() : undefined;
    return statusOfClaim(claimUid, this.#claims?.get(claimUid), this.options.pods.usersOf(claimUid), outage);
  }

  /** Whether the runtime has said that none of the claim's pods has started a container. */
  isIdle({ pods }: ClaimInfo): boolean {
    return pods.every(({ uid }) => !["running", "unknown"].includes(this.options.pods.stateOf(uid)));
  }

  /** Throws when usage cannot be read at all. */
  async usageOf(subjects: Subjects): Promise<UsageSample[]> {
    if (this.#usage) return this.#usage.read(subjects);
    throw new NodeallocError("unsupported", "the agent runs with enforcement: none, and does not see containers");
  }

  /** Calls back with a UID when that claim's status may have changed, and without one when availability has. */
  subscribe(listener: (claimUid?: string) => void): () => void {
    return this.#listeners.add(listener);
  }

  /**
   * Removes files and kernel state that belong to no protected claim, and returns what it removed. One resource's failure
   * does not keep the others from their turn.
   */
  async sweep(): Promise<readonly string[]> {
    const { mode, resources, log } = this.options;
    const { files, host } = this.ports;
    const claims = this.#claims;
    if (!claims) return [];
    const held = (): ReadonlySet<string> => claims.protectedUids();
    const removed: string[] = [];
    const heldAtFirst = held();
    for (const uid of await files.uids()) {
      if (heldAtFirst.has(uid)) continue;
      // Asked again under the lock: a prepare may have begun since.
      removed.push(...(await this.#lock.run([uid], async () => (held().has(uid) ? [] : files.remove(uid)))));
    }
    for (const resource of resources) {
      try {
        const leftovers = mode === "none" ? giveBackAll([resource], host) : resource.enforcer.sweep?.(held);
        removed.push(...((await leftovers) ?? []));
      } catch (err) {
        log.warn({ resource: resource.name, err }, "cannot look for leftover kernel state");
      }
    }
    return removed;
  }

  counters(): Record<keyof Reporter["counts"] | "reconnects", number> {
    return { ...this.#reporter.counts, reconnects: this.#nri.reconnects };
  }

  #nriIsUnavailable(): boolean {
    return this.availability().reason === "NriUnavailable";
  }

  #outage(): string {
    return `limits can be neither applied nor confirmed: ${this.availability().message}`;
  }

  #availabilityChanged(): void {
    if (this.availability().ready) this.#toldOfOutage.clear();
    this.#reportOutage();
    this.#announce();
    for (const { info } of this.#claims?.held() ?? []) this.#announce(info.uid);
  }

  /** Under `required` nothing starts meanwhile, and kubelet's own Events say why. */
  #reportOutage(): void {
    if (this.options.mode !== "bestEffort" || !this.#nriIsUnavailable()) return;
    for (const { info } of this.#claims?.held().filter(mayBeInUse) ?? []) {
      const told = this.#toldOfOutage.get(info.uid);
      const untold = info.pods.filter(({ uid }) => !told?.has(uid));
      this.#toldOfOutage.set(info.uid, new Set(info.pods.map(({ uid }) => uid)));
      for (const { name, uid } of untold) {
        this.#reporter.notEnforced({ namespace: info.namespace, name, uid }, this.#outage(), info);
      }
      if (untold.length > 0) this.#announce(info.uid);
    }
  }

  #announce(claimUid?: string): void {
    this.#listeners.each((listener) => listener(claimUid), { claimUid });
  }
}
