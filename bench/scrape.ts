import type { Cluster } from "../test/harness/cluster.ts";

/** Sums the series that start with the given text. */
export type Metrics = (prefix: string) => number;

function parse(text: string): Metrics {
  const lines = text.split("\n");
  return (prefix) =>
    lines.filter((line) => line.startsWith(prefix)).reduce((sum, line) => sum + Number(line.split(" ").at(-1)), 0);
}

export async function scrapeAgent(cluster: Cluster): Promise<Metrics> {
  return parse(await cluster.node.exec(["busybox", "wget", "-qO-", "http://127.0.0.1:9477/metrics"]));
}

/** The writes so far, by anyone, to resources that match, as the API server counts them. */
export async function apiWrites(cluster: Cluster, resources: string): Promise<number> {
  const write = new RegExp(`^apiserver_request_total.*resource="(${resources})".*verb="(POST|PUT|PATCH|APPLY|DELETE)"`);
  const lines = (await cluster.request("GET", "/metrics")).split("\n");
  return parse(lines.filter((line) => write.test(line)).join("\n"))("apiserver_request_total");
}
