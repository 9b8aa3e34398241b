// test/cluster/examples.test.ts runs those that fit its node. This covers the rest too.
import { readdirSync, readFileSync } from "node:fs";
import { loadAll } from "js-yaml";
import { expect, test } from "vitest";
import { repositoryPath } from "../harness/layout.ts";

const EXAMPLES = repositoryPath("deploy/examples");
const RESOURCE_NAMES = {
  "cpu.nodealloc.dev": "cpu",
  "memory.nodealloc.dev": "memory",
  "hugepages-2mi.nodealloc.dev": "hugepages-2Mi",
};

test.each(readdirSync(EXAMPLES))("%s requests what it claims, as requireRequests demands", (name) => {
  const [claim, ...pods] = loadAll(readFileSync(`${EXAMPLES}/${name}`, "utf8"));
  const claimed = (claim.spec.spec ?? claim.spec).devices.requests
    .map(({ exactly }) => exactly)
    .filter(({ deviceClassName }) => !/^(bandwidth|disk)\./.test(deviceClassName))
    .map(({ deviceClassName, capacity }) => [RESOURCE_NAMES[deviceClassName], ...Object.values(capacity.requests)]);
  const requested = pods.map(({ spec }) => {
    const { limits, requests } = spec.containers[0].resources;
    return { ...limits, ...requests };
  });
  expect(requested).toEqual(pods.map(() => Object.fromEntries(claimed)));
});
