// test/cluster/cpus.test.ts shows the other half: under `requireRequests` a claim needs a request as large.
import { expect, onTestFinished, test } from "vitest";
import { claim, claimTemplate, freshNamespace, request } from "../harness/index.ts";

const FILE = "--filename=deploy/policies/budget.yaml";
const SOON = { timeout: 60_000, interval: 250 };

test("the recipe holds a team to 4Gi, 4 CPUs, 1G and 4000 iops", async () => {
  const ns = await freshNamespace({ "nodealloc.dev/budget": "true" });
  await ns.kubectl(["apply", FILE]);
  onTestFinished(() => ns.kubectl(["delete", FILE]));
  const outcome = (attempt) => attempt.then(() => "accepted", String);
  const nics = (...rates) => rates.map((egress, n) => request(`r${n}`, "bandwidth", { egress }));
  const requesting = (name, cpu, memory) =>
    outcome(ns.createPod(name, { node: "none", container: { resources: { requests: { cpu, memory } } } }));

  let attempt = 0;
  await expect
    .poll(() => outcome(ns.apply(claimTemplate(`t${attempt++}`, nics("251M")))), SOON)
    .toContain("at most 250M");
  const otherClass = [request("r", "any.example.com", { "nodealloc.dev/ingress": "1M" })];
  expect(await outcome(ns.apply(claim("other", otherClass)))).toContain("must use the class");
  expect(await outcome(ns.apply(claim("io", [request("r", "disk", { iops: "1001" })])))).toContain("at most 1000");

  await expect.poll(() => requesting("all", "4", "4Gi"), SOON).toBe("accepted");
  expect(await requesting("more", "1m", "1Mi")).toMatch(/exceeded quota.*requests.cpu.*requests.memory/);
  expect(await outcome(ns.apply(claim("all", nics("250M", "250M", "250M", "250M"))))).toBe("accepted");
  expect(await outcome(ns.apply(claim("more", nics("1M"))))).toContain("exceeded quota");
});
