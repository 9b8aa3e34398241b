// What the machine and the API server cost by themselves, and what the server has been asked.
import { open, rename } from "node:fs/promises";
import { join } from "node:path";
import type { Cluster } from "../test/harness/cluster.ts";

/** A small file replaced so that it survives a power cut. */
export async function writeDurably(dir: string): Promise<void> {
  const file = await open(join(dir, "reference.new"), "w");
  await file.writeFile("x".repeat(1000));
  await file.sync();
  await file.close();
  await rename(join(dir, "reference.new"), join(dir, "reference"));
  const directory = await open(dir, "r");
  await directory.sync();
  await directory.close();
}

const WRITE =
  /^apiserver_request_total\{.*resource="(nodeallocations|resourceslices|resourceclaims|events)".*verb="(POST|PUT|PATCH|APPLY|DELETE)"/;

/** Writes so far, by anyone, of the kinds that a driver writes. */
export async function apiWrites(cluster: Cluster): Promise<number> {
  const lines = (await cluster.request("GET", "/metrics")).split("\n");
  return lines.filter((line) => WRITE.test(line)).reduce((sum, line) => sum + Number(line.split(" ").at(-1)), 0);
}
