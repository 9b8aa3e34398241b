import { readFile, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { load } from "js-yaml";
import { expect, onTestFinished, test } from "vitest";
import { CHART, renderChart } from "../../scripts/deploy/generated-files.ts";
import { prometheusProgram } from "../deploy/tools.ts";
import { claimTemplate, cluster, freshNamespace, repositoryPath, request } from "../harness/index.ts";
import { MEMORY } from "./enforcement/observations.ts";

const LISTEN = "127.0.0.1:9490";
const ALERTS = repositoryPath(`${CHART}/files/alerts.yaml`);

/** What the Prometheus Operator and pod discovery, which Debian's Prometheus lacks, make of our PodMonitor. */
async function scrapeConfig({ metadata, spec }) {
  const [{ path, relabelings, honorLabels }] = spec.podMetricsEndpoints;
  const labelSelector = Object.entries(spec.selector.matchLabels)
    .map((pair) => pair.join("="))
    .join(",");
  const discovered = (await cluster.list("Pod", { labelSelector })).map((pod) => ({
    targets: [pod.status.podIP],
    labels: {
      __meta_kubernetes_pod_ip: pod.status.podIP,
      __meta_kubernetes_pod_name: pod.metadata.name,
      __meta_kubernetes_pod_node_name: pod.spec.nodeName,
      __meta_kubernetes_pod_container_name: pod.spec.containers[0].name,
    },
  }));
  return {
    job_name: `podMonitor/${metadata.namespace}/${metadata.name}/0`,
    metrics_path: path,
    honor_labels: honorLabels,
    static_configs: discovered,
    relabel_configs: [
      { source_labels: ["__meta_kubernetes_pod_container_name"], target_label: "container" },
      { source_labels: ["__meta_kubernetes_pod_name"], target_label: "pod" },
      ...relabelings.map(({ sourceLabels, targetLabel, ...rest }) => ({
        source_labels: sourceLabels,
        target_label: targetLabel,
        ...rest,
      })),
    ],
  };
}

async function startPrometheus(podMonitor) {
  const file = join(cluster.runDir, "prometheus.json");
  await writeFile(
    file,
    JSON.stringify({ global: { scrape_interval: "1s" }, scrape_configs: [await scrapeConfig(podMonitor)] }),
  );
  const flags = [`--config.file=${file}`, `--web.listen-address=${LISTEN}`, "--storage.tsdb.path=/run/prometheus"];
  const server = await cluster.node.spawn("prometheus", [await prometheusProgram("prometheus"), ...flags]);
  onTestFinished(() => server.stop("KILL"));
}

async function query(expression) {
  const url = `http://${LISTEN}/api/v1/query?${new URLSearchParams({ query: expression })}`;
  return JSON.parse(await cluster.node.exec(["busybox", "wget", "-qO-", url])).data.result;
}

const eventually = (expression) =>
  expect.poll(() => query(expression), { timeout: 40_000, interval: 500, message: expression });

test("Prometheus finds the agent by the PodMonitor's rules, and each panel and alert has data", async () => {
  const values = { podMonitor: { enabled: true }, dashboard: { enabled: true } };
  const objects = await renderChart(join(cluster.handle.binDir, "helm"), values);
  const objectOf = (wanted) => objects.find(({ kind }) => kind === wanted);
  expect(objectOf("DaemonSet").spec.template.spec.containers[0].args).toContain("--listen=0.0.0.0:9477");
  // This cluster has no PodMonitor kind, so it gets only what that value does to the pod.
  const config = {
    cpu: { enabled: true },
    bandwidth: { interfaces: [{ name: "uplink0", speed: "10G", egressFloors: true }] },
    metrics: { perClaim: true },
  };
  await cluster.installAgent({ listen: { host: "0.0.0.0" }, config });
  await cluster.waitDevices(["cpu-0", "nic-uplink0"]);
  await startPrometheus(objectOf("PodMonitor"));
  const ns = await freshNamespace();
  const requests = [
    MEMORY,
    request("cores", "cpu", { cpus: "1" }),
    request("nic", "bandwidth", { egress: "10M", ingress: "10M" }),
  ];
  await ns.runPod("web", { claims: [claimTemplate("all", requests)] });
  await eventually("nodealloc_claim_memory_granted_bytes").toMatchObject([
    { metric: { node: "node-a", namespace: ns.name, pod: "web" }, value: { 1: String(2 ** 26) } },
  ]);

  await eventually('up{node="node-a"}').toMatchObject([{ metric: { job: "nodealloc" }, value: { 1: "1" } }]);
  await eventually('nodealloc_claims{state="Enforced"} == 1').toHaveLength(1);

  const { panels } = JSON.parse(objectOf("ConfigMap").data["nodealloc.json"]);
  const panelQueries = panels.flatMap(({ targets }) => targets.map(({ expr }) => expr));
  const { rules } = load(await readFile(ALERTS, "utf8")).groups[0];
  const alertSeries = rules.flatMap(({ expr }) => expr.match(/(nodealloc_\w+|\bup)(\{.*?\})?/g));
  // Node-a has no huge pages, no disk of its own, and on cgroup v1 no pressure files. The guest's tests read those figures.
  const ofGuest = /claim_(hugepages|disk|memory_wait|io_wait)|"disk-/;
  for (const expression of [...panelQueries, ...alertSeries].filter((each) => !ofGuest.test(each))) {
    await eventually(expression.replaceAll("$node", ".+").replaceAll("$__rate_interval", "1m")).not.toHaveLength(0);
  }
  for (const { alert, expr } of rules) expect(await query(expr), alert).toEqual([]);
});
