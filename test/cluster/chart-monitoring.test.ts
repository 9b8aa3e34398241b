import { readFile, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { load } from "js-yaml";
import { expect, onTestFinished, test } from "vitest";
import { CHART, renderChart } from "../../scripts/deploy/generated-files.ts";
import { prometheusProgram } from "../deploy/tools.ts";
import { cluster, freshNamespace, repositoryPath } from "../harness/index.ts";
import { runExample } from "./chart/manifests.ts";

const LISTEN = "127.0.0.1:9490";
const ALERTS = repositoryPath(`${CHART}/files/alerts.yaml`);

/** What the Prometheus Operator makes of a PodMonitor, as far as ours goes. */
function scrapeConfig({ metadata, spec }) {
  const [{ path, relabelings }] = spec.podMetricsEndpoints;
  const label = Object.entries(spec.selector.matchLabels).map((pair) => pair.join("="));
  const discovery = { role: "pod", kubeconfig_file: join(cluster.runDir, "admin.kubeconfig") };
  return {
    job_name: `podMonitor/${metadata.namespace}/${metadata.name}/0`,
    metrics_path: path,
    kubernetes_sd_configs: [{ ...discovery, selectors: [{ role: "pod", label: label.join(",") }] }],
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
    JSON.stringify({ global: { scrape_interval: "1s" }, scrape_configs: [scrapeConfig(podMonitor)] }),
  );
  const flags = [`--config.file=${file}`, `--web.listen-address=${LISTEN}`, "--storage.tsdb.path=/run/prometheus"];
  const server = await cluster.node.spawn("prometheus", [await prometheusProgram("prometheus"), ...flags]);
  onTestFinished(() => server.stop("KILL"));
}

async function query(expression) {
  const url = `http://${LISTEN}/api/v1/query?${new URLSearchParams({ query: expression })}`;
  return JSON.parse(await cluster.node.exec(["busybox", "wget", "-qO-", url])).data.result;
}

const eventually = (expression) => expect.poll(() => query(expression), { timeout: 90_000, message: expression });

test("Prometheus finds the agent by the PodMonitor's rules, and each panel and alert has data", async () => {
  const values = { podMonitor: { enabled: true }, dashboard: { enabled: true } };
  const objects = await renderChart(join(cluster.handle.binDir, "helm"), values);
  const objectOf = (wanted) => objects.find(({ kind }) => kind === wanted);
  expect(objectOf("DaemonSet").spec.template.spec.containers[0].args).toContain("--listen=0.0.0.0:9477");
  await startPrometheus(objectOf("PodMonitor"));
  // This cluster has no PodMonitor kind, so it gets only what that value does to the pod.
  await cluster.installAgent({ listen: { host: "0.0.0.0" } });
  await runExample(await freshNamespace(), "memory");

  await eventually('up{node="node-a"}').toMatchObject([{ metric: { job: "nodealloc" }, value: { 1: "1" } }]);
  await eventually('nodealloc_claims{state="Enforced"} == 1').toHaveLength(1);

  const { panels } = JSON.parse(objectOf("ConfigMap").data["nodealloc.json"]);
  const panelQueries = panels.flatMap(({ targets }) => targets.map(({ expr }) => expr));
  const { rules } = load(await readFile(ALERTS, "utf8")).groups[0];
  const alertSeries = rules.flatMap(({ expr }) => expr.match(/(nodealloc_\w+|\bup)(\{.*?\})?/g));
  for (const expression of [...panelQueries, ...alertSeries]) {
    await eventually(expression.replaceAll("$node", ".+").replaceAll("$__rate_interval", "1m")).not.toHaveLength(0);
  }
  for (const { alert, expr } of rules) expect(await query(expr), alert).toEqual([]);
});
