import { RecordStore } from "../../checkpoint/record-store.ts";
import { ClaimManager } from "../../claims/claim-manager.ts";
import { Enforcement } from "../../enforcement/enforcement.ts";
import type { Figures } from "../../model/usage.ts";
import { PodTable } from "../../pods/pod-table.ts";
import { usageDefinitions } from "../../resources/registry.ts";
import { systemClock } from "../../support/clock.ts";
import { DRIVER } from "../../support/names.ts";
import type { Config } from "../config/schema.ts";
import type { AgentContext } from "../context.ts";
import { hasCordonFile } from "../control.ts";
import type { Metrics, Sample } from "../metrics.ts";
import { type SharedParts, startSharedParts } from "../reporting/reporting.ts";
import { createResources } from "../resources.ts";
import { ClaimRecords } from "./claim-records.ts";
import { Discovery } from "./discovery.ts";

export interface Core extends SharedParts {
  readonly manager: ClaimManager;
  readonly pods: PodTable;
  readonly store: RecordStore;
  readonly records: ClaimRecords;
  readonly discovery: Discovery;
  readonly enforcement: Enforcement;
  readonly isCordoned: () => boolean;
}

/** Gives the claim cache its ports, restores it and starts enforcing. Nothing here waits for the API server. */
export async function startCore(context: AgentContext, config: Config): Promise<Core> {
  const { options, lifetime, log, cluster, metrics } = context;
  const { nodeName, stateDir, cdiDir, nriSocket } = options;
  const shared = await startSharedParts(context);
  const { recordEvent, mirror, slices } = shared;
  const resources = createResources(config, options, {
    kubeletOwnsMemory: () => mirror.policyIsStatic("memory"),
    kubeletOwnsCpus: () => mirror.policyIsStatic("cpu"),
    kubeletAllocatable: () => context.node.node?.allocatable,
    drivers: () => slices.devices().map(({ driver }) => driver),
    recordEvent,
    log,
  });
  const isCordoned = (): boolean => config.cordoned || hasCordonFile(stateDir);
  const discovery = new Discovery(resources, log);
  const pods = new PodTable();
  const nriDuration = metrics.duration("nri", "Time to answer an event of the container runtime.");
  const enforcement = new Enforcement({
    pods,
    mode: config.enforcement,
    resources,
    sysfsDir: options.sysfsDir,
    stateDir,
    cdiDir,
    nriSocket,
    observeNri: (seconds) => nriDuration.observe(seconds),
    oomKilledOf: (uid) => cluster.pod(uid)?.oomKilled ?? [],
    recordEvent,
    log,
  });
  const store = new RecordStore(stateDir, { node: nodeName, driver: DRIVER });
  const records = new ClaimRecords({
    store,
    nodeName,
    config,
    devices: () => discovery.devices,
    observe: metrics.operations("checkpoint", "operation", ["save", "remove"], {
      duration: "Time to make a change durable.",
      errors: "Failed changes.",
    }),
    recordEvent,
    log,
  });
  const manager = new ClaimManager({
    nodeName,
    enforcement: config.enforcement,
    isCordoned,
    orphanGraceMs: config.orphans.gracePeriod,
    resources,
    cluster,
    store: records,
    setup: enforcement,
    pods,
    readKubeletClaims: () => mirror.readOurClaims(),
    clock: systemClock,
    recordEvent,
    log,
  });
  const core = { ...shared, manager, pods, store, records, discovery, enforcement, isCordoned };
  addRecoveryMetrics(metrics, core);
  if (config.metrics.perClaim) addClaimMetrics(metrics, core);

  await manager.restore(await records.load());
  await discovery.scan(manager.allocations());
  manager.setDevices(discovery.devices);
  for (const { message } of records.changes()) log.warn({ change: message }, "the node has changed under its claims");

  lifetime.defer(() => enforcement.stop());
  lifetime.defer(() => manager.stop());
  await manager.start();
  enforcement.start(manager.reader);
  return core;
}

function addRecoveryMetrics(metrics: Metrics, { manager: { counters }, enforcement }: Core): void {
  const count = (name: string, help: string, read: () => number): void =>
    metrics.add(`nodealloc_${name}_total`, help, [], read);
  const enforcing = (key: keyof ReturnType<typeof enforcement.counters>) => () => enforcement.counters()[key];
  count("records_rebuilt", "Claims in use whose record was rebuilt.", () => counters.rebuilt);
  count("reservations_yielded", "Pre-prepared claims that were evicted for another.", () => counters.evicted);
  count("orphans_released", "Claims released by garbage collection.", () => counters.orphansReleased);
  count("drift_repairs", "Times that our limits were found changed, and put back.", enforcing("driftRepairs"));
  count("enforcement_refusals", "Sandboxes and containers kept from starting.", enforcing("refusals"));
  count("enforcement_lapses", "Times that a pod was found running without its limits.", enforcing("lapses"));
  count("nri_reconnects", "Times that the connection to the runtime was made again.", enforcing("reconnects"));
}

/** Serves what `kubectl nodealloc usage` shows. All the series of one scrape share one reading. */
function addClaimMetrics(metrics: Metrics, { manager: { reader }, enforcement }: Core): void {
  async function readAll(): Promise<{ labels: string[]; figures: Figures }[]> {
    // While NRI is away there are no series, and the other metrics say why.
    const samples = await enforcement.usageOf({ claims: reader.held().map(({ info }) => info.uid) }).catch(() => []);
    return samples.flatMap(({ claimUid = "", podUid, figures }) => {
      const claim = reader.get(claimUid)?.info;
      const pod = claim?.pods.find(({ uid }) => uid === podUid);
      return claim && pod ? { labels: [claim.namespace, pod.name, claim.name], figures } : [];
    });
  }

  let reading: ReturnType<typeof readAll> | undefined;
  for (const [figure, help] of usageDefinitions().flatMap((usage) => Object.entries(usage.metrics))) {
    metrics.add(`nodealloc_claim_${figure}`, help, ["namespace", "pod", "claim"], async () => {
      reading ??= readAll().finally(() => {
        reading = undefined;
      });
      return (await reading).flatMap(({ labels, figures }): Sample[] =>
        figures[figure] === undefined ? [] : [[...labels, figures[figure]]],
      );
    });
  }
}
