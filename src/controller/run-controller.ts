// `nodealloc controller`: the watches, probes and metrics around the TemplateKeeper. It is a bundle of its own, so that
// no agent loads it.
import { hostname } from "node:os";
import { isDeepStrictEqual } from "node:util";
import manifest from "../../package.json" with { type: "json" };
import { Lifetime } from "../agent/lifetime.ts";
import { addApiMetrics, addProcessMetrics, Metrics } from "../agent/metrics.ts";
import type { ListenAddress } from "../agent/options.ts";
import { Probes } from "../agent/probes.ts";
import { tuneV8 } from "../agent/v8-flags.ts";
import { ApiClient } from "../kube/api-client.ts";
import { loadCredentials } from "../kube/credentials.ts";
import { EventRecorder } from "../kube/event-recorder.ts";
import { ListWatch, ObjectWatch } from "../kube/list-watch.ts";
import { ADMISSION_POLICIES, PODS, SLICES, selecting, TEMPLATES } from "../kube/paths.ts";
import { retryDelay } from "../kube/timing.ts";
import type { WireList, WireObject, WireSlice } from "../kube/wire.ts";
import { NodeallocError } from "../support/errors.ts";
import { createLogger } from "../support/json-logger.ts";
import type { Logger } from "../support/logger.ts";
import { DRIVER } from "../support/names.ts";
import { WorkQueue } from "../support/work-queue.ts";
import { CONTROLLER, LABEL } from "../workloads/labelled.ts";
import type { Node } from "../workloads/node-fit.ts";
import { MANAGED_BY, OWNER, TemplateKeeper, toLabelledPod, toStoredTemplate } from "./template-keeper.ts";
import { kindsOfNode, type SliceView } from "./template-spec.ts";

export interface ControllerOptions {
  readonly kubeconfig?: string;
  readonly listen: ListenAddress;
  readonly logLevel: string;
  /** In seconds. */
  readonly keepUnused: number;
  readonly wakePods: boolean;
}

/** Runs until SIGTERM or SIGINT. Why it cannot start is returned, since the caller's bundle has other error classes. */
export async function runController(options: ControllerOptions): Promise<string | undefined> {
  const log = createLogger(options.logLevel, {});
  const lifetime = new Lifetime(log);
  for (const signal of ["SIGTERM", "SIGINT"]) process.on(signal, () => lifetime.end(signal));
  try {
    const client = new ApiClient({ credentials: await loadCredentials(options), logger: log });
    lifetime.defer(() => client.close());
    tuneV8();
    const metrics = new Metrics();
    const probes = new Probes(options.listen, undefined, metrics.registry);
    lifetime.defer(() => probes.close());
    await probes.listen();
    log.info({ version: manifest.version }, "starting");
    keepTemplates(options, { client, log, lifetime, metrics, probes });
    await lifetime.ended;
    return undefined;
  } catch (error) {
    if (error instanceof NodeallocError) return error.message;
    throw error;
  } finally {
    await lifetime.unwind();
  }
}

interface Parts {
  readonly client: ApiClient;
  readonly log: Logger;
  readonly lifetime: Lifetime;
  readonly metrics: Metrics;
  readonly probes: Probes;
}

function keepTemplates(options: ControllerOptions, { client, log, lifetime, metrics, probes }: Parts): void {
  const shared = { client, logger: log };
  const events = lifetime.run(new EventRecorder({ ...shared, node: { name: hostname(), node: undefined } }));
  let fleet: readonly Node[] = [];
  const keeper: TemplateKeeper = new TemplateKeeper({
    client,
    log,
    recordEvent: events.recordEvent,
    fleet: () => fleet,
    ownerUid: () => watches.policy.value ?? undefined,
    keepUnusedMs: options.keepUnused * 1000,
    wakePods: options.wakePods,
  });
  lifetime.defer(() => keeper.stop());

  const readFleet = (): void => {
    const kinds = kindsOfNode(watches.slices.items());
    if (isDeepStrictEqual(kinds, fleet)) return;
    fleet = kinds;
    keeper.reviewAll();
  };
  const fleetChanges = lifetime.run(new WorkQueue({ gatherMs: 100, process: readFleet }));
  const sweep = lifetime.run(
    new WorkQueue<void>({
      backoff: retryDelay(client.timing),
      process: (_, signal) => findForeignTemplates(client, keeper, signal),
      onError: (err) => log.warn({ err }, "cannot look for templates that others made"),
    }),
  );

  const watches = {
    pods: new ListWatch({
      ...shared,
      path: PODS,
      labelSelector: `${LABEL}=true`,
      fieldSelector: "status.phase!=Succeeded,status.phase!=Failed",
      convert: toLabelledPod,
      onChange: (pod, previous) => keeper.podChanged(pod, previous),
    }),
    templates: new ListWatch({
      ...shared,
      path: TEMPLATES,
      labelSelector: `${MANAGED_BY}=${CONTROLLER}`,
      fieldSelector: "",
      convert: toStoredTemplate,
      onChange: (template, previous) => keeper.templateChanged(template, previous),
    }),
    slices: new ListWatch({
      ...shared,
      path: SLICES,
      fieldSelector: selecting({ "spec.driver": DRIVER }),
      convert: ({ spec: { driver, pool, devices } }: WireSlice): SliceView => ({ driver, pool, devices }),
      onChange: () => fleetChanges.add(),
    }),
    policy: new ObjectWatch({
      ...shared,
      collection: ADMISSION_POLICIES,
      name: OWNER,
      metadataOnly: true,
      convert: ({ metadata }: WireObject) => metadata.uid,
      onChange() {
        sweep.add();
        keeper.reviewAll();
      },
    }),
  };

  let isStarted = false;
  let lastTrouble: string | undefined;
  const review = (): void => {
    if (!isStarted && Object.values(watches).every(({ synced }) => synced)) {
      isStarted = true;
      readFleet();
      keeper.start();
    }
    const [failure] = Object.entries(watches).flatMap(([name, watch]) => {
      const { error } = watch.state();
      return error ? `cannot watch ${name}: ${error}` : [];
    });
    const trouble = failure ?? (watches.policy.value === null ? `the policy ${OWNER} is missing` : undefined);
    if (trouble && trouble !== lastTrouble) log.warn({}, trouble);
    lastTrouble = trouble;
    probes.setReady(isStarted && !trouble, trouble ?? (isStarted ? "ok" : "starting"));
  };
  for (const watch of Object.values(watches)) {
    watch.subscribe(review);
    lifetime.run(watch);
  }

  addProcessMetrics(metrics, manifest.version);
  addApiMetrics(metrics, client, () =>
    Object.fromEntries(Object.entries(watches).map(([name, watch]) => [name, watch.state()])),
  );
  const gauges = [
    ["templates", "templates", "Templates of the label."],
    ["failing_templates", "failing", "Templates that cannot be made or removed."],
    ["pods", "pods", "Labelled pods that have not ended."],
    ["waiting_pods", "waiting", "Labelled pods that have no claim yet."],
  ] as const;
  for (const [name, count, help] of gauges) {
    metrics.add(`nodealloc_controller_${name}`, help, [], () => keeper.counts()[count]);
  }
}

/** Those made under our names before the policy came. The watch cannot show them, since they lack our label. */
async function findForeignTemplates(client: ApiClient, keeper: TemplateKeeper, signal: AbortSignal): Promise<void> {
  let next: string | undefined;
  do {
    const query = { labelSelector: `${MANAGED_BY}!=${CONTROLLER}`, limit: "500", continue: next };
    const page = await client.get<WireList<WireObject>>(TEMPLATES, { signal, query, as: "PartialObjectMetadataList" });
    for (const template of page.items ?? []) keeper.templateChanged(toStoredTemplate(template));
    next = page.metadata.continue;
  } while (next);
}
