import { monitorEventLoopDelay } from "node:perf_hooks";
import { Counter, Gauge, type Registry } from "prom-client";
import type { ApiClient } from "../kube/api-client.ts";
import type { ClusterCache } from "../kube/cluster-cache.ts";

/** The usual 10 ms would be most of an idle agent's CPU time. */
const LOOP_SAMPLE_MS = 50;

type Sample = readonly [labels: Record<string, string>, value: number];
type Read = () => number | readonly Sample[];

function samplesOf(read: Read): readonly Sample[] {
  const value = read();
  return typeof value === "number" ? [[{}, value]] : value;
}

/** A gauge that is read when scraped, and so costs nothing in between. */
function readGauge(registry: Registry, name: string, help: string, read: Read, labelNames: string[] = []): void {
  const gauge: Gauge = new Gauge({
    name,
    help,
    labelNames,
    registers: [registry],
    collect() {
      for (const [labels, value] of samplesOf(read)) gauge.set(labels, value);
    },
  });
}

/** A counter that its owner keeps. */
export function readCounter(
  registry: Registry,
  name: string,
  help: string,
  read: Read,
  labelNames: string[] = [],
): void {
  const counter: Counter = new Counter({
    name,
    help,
    labelNames,
    registers: [registry],
    collect() {
      counter.reset();
      for (const [labels, value] of samplesOf(read)) counter.inc(labels, value);
    },
  });
}

export function addProcessMetrics(registry: Registry, version: string): void {
  readGauge(registry, "nodealloc_build_info", "Always 1.", () => [[{ version }, 1]], ["version"]);
  readGauge(registry, "process_resident_memory_bytes", "Resident memory.", () => process.memoryUsage.rss());
  readGauge(registry, "process_start_time_seconds", "When the agent started.", () => performance.timeOrigin / 1000);
  readGauge(registry, "nodealloc_heap_used_bytes", "JavaScript heap in use.", () => process.memoryUsage().heapUsed);
  readCounter(registry, "process_cpu_seconds_total", "User and system CPU time.", () => {
    const { user, system } = process.cpuUsage();
    return (user + system) / 1e6;
  });
  const loop = monitorEventLoopDelay({ resolution: LOOP_SAMPLE_MS });
  loop.enable();
  const readDelay = (): Sample[] => {
    const seconds = (nanoseconds: number): number => Math.max(0, nanoseconds / 1e9 - LOOP_SAMPLE_MS / 1000);
    const samples = [50, 99, 100].map(
      (rank): Sample => [{ quantile: String(rank / 100) }, seconds(loop.percentile(rank))],
    );
    loop.reset();
    return samples;
  };
  readGauge(registry, "nodealloc_event_loop_delay_seconds", "Event loop delay since the last scrape.", readDelay, [
    "quantile",
  ]);
}

export function addApiMetrics(registry: Registry, api: ApiClient, cluster: ClusterCache): void {
  const readRequests = (): Sample[] =>
    api.stats().requests.map(({ method, code, count }) => [{ method, code: String(code) }, count]);
  readCounter(registry, "nodealloc_api_requests_total", "Requests to the API server.", readRequests, [
    "method",
    "code",
  ]);
  const readBytes = (): Sample[] => [
    [{ direction: "sent" }, api.stats().bytesSent],
    [{ direction: "received" }, api.stats().bytesReceived],
  ];
  readCounter(registry, "nodealloc_api_bytes_total", "Traffic with the API server.", readBytes, ["direction"]);
  readGauge(registry, "nodealloc_api_watches", "Open watches.", () => api.stats().watchesOpen);
  readGauge(
    registry,
    "nodealloc_api_connections",
    "Open connections to the API server.",
    () => api.stats().connections,
  );
  const readAges = (): Sample[] => {
    const { pods, claims } = cluster.watchStates();
    return [
      [{ watch: "pods" }, pods.ageMs / 1000],
      [{ watch: "claims" }, claims.ageMs / 1000],
    ];
  };
  readGauge(registry, "nodealloc_watch_age_seconds", "Time since the API server last vouched for a watch.", readAges, [
    "watch",
  ]);
}
