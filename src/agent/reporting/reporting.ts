// Keeps the NodeAllocation, the flags' Events and the state gauges in step with the node, in both modes.

import { EventRecorder } from "../../kube/event-recorder.ts";
import type { Health } from "../../kube/health.ts";
import { NodeAllocationWriter } from "../../kube/node-allocation-writer.ts";
import type { ClaimReader } from "../../model/claim-reader.ts";
import type { RecordEvent } from "../../model/event.ts";
import type { Flag } from "../../status/flags.ts";
import type { ConditionInput, Managed } from "../../status/inputs.ts";
import { Assessor, type Report, toStatus } from "../../status/report.ts";
import type { NodeAllocationStatus } from "../../status/schema.ts";
import type { Logger } from "../../support/logger.ts";
import { qualifiedName } from "../../support/names.ts";
import { WorkQueue } from "../../support/work-queue.ts";
import type { AgentContext } from "../context.ts";
import { addGauges } from "./gauges.ts";
import { createKubeletMirror, type KubeletMirror } from "./kubelet-mirror.ts";
import { SliceWatch } from "./published-devices.ts";

/** How long the first write waits for the sources, so that a restart does not blank the object. */
const WARM_UP_MS = 10_000;
/** The writer asks for a report when it is ready to write. This keeps the flags going when it is not. */
const ASSESS_WITHIN_MS = 2500;
const LAST_WRITE_MS = 3000;

const PASSING_STATES = ["Pending", "Reserved", "Preparing", "Prepared"];

const STOPPED: ConditionInput = { type: "Ready", ok: false, reason: "Stopped", message: "The agent has stopped." };

/** What the reporting needs in both modes, and shares with the core in one. */
export interface SharedParts {
  readonly recordEvent: RecordEvent;
  readonly mirror: KubeletMirror;
  readonly slices: SliceWatch;
}

export async function startSharedParts(context: AgentContext): Promise<SharedParts> {
  const { options, lifetime, log, api, node, metrics } = context;
  const events = lifetime.run(new EventRecorder({ client: api, node, logger: log }));
  metrics.add(
    "nodealloc_events_dropped_total",
    "Events that found no room, or were refused.",
    [],
    () => events.dropped,
  );
  const mirror = createKubeletMirror({ kubeletDir: options.kubeletDir, log });
  lifetime.defer(() => mirror.stop());
  const slices = lifetime.run(new SliceWatch({ client: api, nodeName: options.nodeName, logger: log }));
  await mirror.start();
  return { recordEvent: events.recordEvent, mirror, slices };
}

/** What only an agent that grants can tell. */
interface Granting extends Managed {
  readonly claims: ClaimReader;
  conditions(): readonly ConditionInput[];
}

/**
 * Returns what to call when `managed`'s conditions, statuses or findings change, which is cheap. The other sources are
 * subscribed to. When the agent stops, the status is written once more, with `Ready` False.
 */
export function startReporting(
  context: AgentContext,
  { recordEvent, mirror, slices }: SharedParts,
  managed?: Granting,
): () => void {
  const { options, configFile, api: client, cluster, node, log: logger, metrics, lifetime } = context;
  const { nodeName } = options;
  const assessor = new Assessor(configFile.base.mirror.gracePeriod);
  let report: Report | undefined;
  let built: NodeAllocationStatus | undefined;
  let warm = false;
  let stopped = false;

  const assessment = new WorkQueue({
    process: () => void currentReport(),
    onError: (err) => logger.error({ err }, "cannot work out the node's status"),
  }).start();
  const writer = new NodeAllocationWriter({ client, node, logger, buildStatus, isUnfinished });

  function changed(): void {
    report = undefined;
    assessment.addAfter(ASSESS_WITHIN_MS);
    writer.markDirty();
  }

  function clusterHealth(): Health {
    return (cluster.health.ok && slices.trouble) || cluster.health;
  }

  function currentReport(): Report | undefined {
    warm ||= mirror.settled && clusterHealth().ok && cluster.watchStates().claims.synced;
    if (report || !warm) return report;
    const now = performance.now();
    const inputs = {
      nodeName,
      cluster,
      managed,
      clusterHealth: clusterHealth(),
      published: slices.devices(),
      kubelet: mirror.sources(),
      conditions: [...(managed?.conditions() ?? []), ...(stopped ? [STOPPED] : [])],
    };
    const result = assessor.assess(inputs, now);
    report = result.report;
    assessment.forget();
    for (const flag of result.fresh) announce(flag, recordEvent, logger);
    if (result.nextDue !== undefined) due.addAfter(result.nextDue - now);
    return report;
  }

  function buildStatus(raw: unknown): NodeAllocationStatus | undefined {
    // The API server has checked it against the CRD.
    const stored = raw as Partial<NodeAllocationStatus> | undefined;
    if (!built && stored?.claims) {
      assessor.inherit(stored.claims, performance.now());
      report = undefined;
    }
    const current = currentReport();
    if (current) built = toStatus(current, [...(stored?.conditions ?? []), ...(built?.conditions ?? [])], Date.now());
    return current && built;
  }

  const due = new WorkQueue({
    process: () => {
      changed();
      assessment.add();
    },
  }).start();
  const warmUp = setTimeout(() => {
    warm = true;
    changed();
  }, WARM_UP_MS).unref();
  const podChanged = () => {
    mirror.podsChanged();
    changed();
  };
  const subscriptions = [
    cluster.subscribe({ podChanged, podsListed: changed, claimChanged: changed }),
    cluster.onHealthChange(changed),
    mirror.subscribe(changed),
    slices.subscribe(changed),
    managed?.claims.subscribe(changed),
  ];
  addGauges(metrics, {
    report: currentReport,
    writeHealthy: () => writer.health.ok,
    omittedEntries: () => Object.values(built?.omitted ?? {}).reduce((sum, count) => sum + count, 0),
  });
  writer.start();

  lifetime.defer(async () => {
    stopped = true;
    clearTimeout(warmUp);
    changed();
    await writer.flush(AbortSignal.timeout(LAST_WRITE_MS));
    for (const unsubscribe of subscriptions) unsubscribe?.();
    writer.stop();
    await Promise.all([assessment.stop(), due.stop()]);
  });
  return changed;
}

/** A claim passes through these states within a second or two of its pod's start or end. */
function isUnfinished(status: NodeAllocationStatus, stored: Partial<NodeAllocationStatus> | undefined): boolean {
  const before = new Map(stored?.claims?.map(({ uid, state }) => [uid, state]));
  return status.claims.some(({ uid, state }) => state !== before.get(uid) && PASSING_STATES.includes(state));
}

function announce({ reason, message, claim, pod }: Flag, recordEvent: RecordEvent, log: Logger): void {
  log.warn({ reason, claim: qualifiedName(claim), claimUid: claim.uid, pod: pod && qualifiedName(pod) }, message);
  recordEvent({ type: "Warning", reason, message, ...(pod && { pod }) });
}
