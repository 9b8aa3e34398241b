import { expect, test } from "vitest";
import { status } from "./api/fault-proxy.ts";
import { rig, until } from "./api/rig.ts";

test("only a missing object reads as absent; other failures carry their status", async () => {
  const { client, nodeName, proxy } = await rig();
  await until("the rights to apply", () => client.get(`/api/v1/nodes/${nodeName}`));
  expect(await client.find("/api/v1/nodes/absent")).toBeUndefined();
  await expect(client.find("/apis/resource.k8s.io/v9/resourceslices/x")).rejects.toMatchObject({ status: 404 });
  await expect(client.find("/api/v1/namespaces/default/secrets/x")).rejects.toMatchObject({
    status: 403,
    code: "unavailable",
    message: expect.stringContaining('cannot get resource "secrets"'),
  });
  proxy.fault = () => ({ status: 200, body: '{"kind": "No' });
  await expect(client.find("/version")).rejects.toThrow("cut short");
});

test("a 429 is retried after its Retry-After, a bounded number of times", async () => {
  const { client, proxy } = await rig();
  proxy.fault = () => proxy.requests.length === 1 && { status: 429, headers: { "retry-after": "1" } };
  expect(await client.get("/version")).toHaveProperty("gitVersion");
  expect(proxy.requests[1].at - proxy.requests[0].at).toBeGreaterThanOrEqual(1000);

  proxy.fault = () => ({ status: 429, body: status(429, "slow down") });
  await expect(client.get("/version")).rejects.toThrow("429: slow down");
  expect(client.stats().requests).toEqual([
    { method: "GET", code: 429, count: 5 },
    { method: "GET", code: 200, count: 1 },
  ]);
});

test("a hung read holds up no other, and ends with its signal or its timeout", async () => {
  const { client, proxy } = await rig({ requestMs: 4000 });
  proxy.fault = ({ path }) => path.endsWith("hung") && { hang: true };
  const abort = new AbortController();
  const aborted = client.get("/hung", { signal: abort.signal }).catch((error) => error);
  const timedOut = client.get("/hung").catch((error) => error);
  // More than one connection's worth of streams.
  expect(await Promise.all(Array.from({ length: 150 }, () => client.get("/version")))).toHaveLength(150);
  expect(proxy.dials).toBe(1);

  abort.abort(new Error("kubelet gave up"));
  expect(await aborted).toMatchObject({ status: 0, message: expect.stringContaining("kubelet gave up") });
  expect(await timedOut).toMatchObject({ status: 0, message: expect.stringContaining("timed out") });
  await client.get("/version");
  await until("the suspect connection to be replaced", () => proxy.dials === 2 && proxy.sockets.size === 1);
});

test("pings find a dead connection, and a read that was on it is made again", async () => {
  const { client, proxy } = await rig({ pingMs: 500, requestMs: 600_000 });
  await client.get("/version");
  proxy.freezeConnections();
  expect(await client.get("/version")).toHaveProperty("gitVersion");
  expect(proxy.dials).toBeGreaterThan(1);
});
