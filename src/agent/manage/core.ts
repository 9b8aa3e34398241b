import { RecordStore } from "../../checkpoint/record-store.ts";
import { ClaimManager } from "../../claims/claim-manager.ts";
import { Enforcement } from "../../enforcement/enforcement.ts";
import { PodTable } from "../../pods/pod-table.ts";
import { systemClock } from "../../support/clock.ts";
import { DRIVER } from "../../support/names.ts";
import type { Config } from "../config/schema.ts";
import type { AgentContext } from "../context.ts";
import { type SharedParts, startSharedParts } from "../reporting/shared-parts.ts";
import { createResources } from "../resources.ts";
import { ClaimRecords } from "./claim-records.ts";
import { Discovery } from "./discovery.ts";
import { addRecoveryMetrics, checkpointMetrics, nriMetrics } from "./manage-metrics.ts";

export interface Core extends SharedParts {
  readonly manager: ClaimManager;
  readonly pods: PodTable;
  readonly records: ClaimRecords;
  readonly discovery: Discovery;
  readonly enforcement: Enforcement;
}

/** Gives the claim cache its ports, restores it and starts enforcing. Nothing here waits for the API server. */
export async function startCore(context: AgentContext, config: Config, cordoned: boolean): Promise<Core> {
  const { options, lifetime, log, cluster, registry } = context;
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
  const discovery = new Discovery(resources, log);
  const pods = new PodTable();
  const enforcement = new Enforcement({
    pods,
    mode: config.enforcement,
    resources,
    stateDir,
    cdiDir,
    nriSocket,
    observeNri: nriMetrics(registry),
    oomKilledOf: (uid) => cluster.pod(uid)?.oomKilled ?? [],
    recordEvent,
    log,
  });
  const records = new ClaimRecords({
    store: new RecordStore(stateDir, { node: nodeName, driver: DRIVER }),
    nodeName,
    config,
    devices: () => discovery.devices,
    observe: checkpointMetrics(registry),
    recordEvent,
    log,
  });
  const manager = new ClaimManager({
    nodeName,
    enforcement: config.enforcement,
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
  addRecoveryMetrics(registry, manager, enforcement);

  await manager.restore(await records.load());
  await discovery.scan(manager.allocations());
  manager.setDevices(discovery.devices);
  manager.setCordoned(cordoned);
  for (const { message } of records.changes()) log.warn({ change: message }, "the node has changed under its claims");

  lifetime.defer(() => enforcement.stop());
  lifetime.defer(() => manager.stop());
  await manager.start();
  enforcement.start(manager.reader);
  return { ...shared, manager, pods, records, discovery, enforcement };
}
