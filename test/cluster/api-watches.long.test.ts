import { writeFile } from "node:fs/promises";
import { setFlagsFromString } from "node:v8";
import { runInNewContext } from "node:vm";
import { expect, test } from "vitest";
import { ClusterCache } from "../../src/kube/cluster-cache.ts";
import { claim, claimTemplate, pod, request } from "../harness/index.ts";
import { status } from "./api/fault-proxy.ts";
import { newToken, quietFor, rig, scratchNamespace, until } from "./api/rig.ts";

const requests = [request("r", "any.example.com")];
const never = new AbortController().signal;
const isPodList = ({ path, watch }) => path === "/api/v1/pods" && !watch;
const range = (length) => Array.from({ length }, (_, index) => index);

async function watching(timing) {
  const [setup, namespace] = await Promise.all([rig(timing), scratchNamespace()]);
  const cache = setup.start(ClusterCache);
  const seen = [];
  cache.subscribe({
    podChanged: (now, before) =>
      seen.push(`${now ? (before ? "changed" : "added") : "deleted"} ${(now ?? before).name}`),
    claimChanged: ({ name }) => seen.push(`claim ${name}`),
  });
  await until("the pod watch", () => cache.health.ok && setup.proxy.watches.size === 1);
  const names = () =>
    cache
      .pods()
      .map(({ name }) => name)
      .sort();
  return { ...setup, namespace, cache, seen, names, named: (name) => ({ namespace: namespace.name, name }) };
}

test("the cache follows this node's pods and their claims, and tells only of real changes", async () => {
  const { namespace, cache, seen, localPod, named, proxy } = await watching();
  const [template, shared] = [claimTemplate("made", requests), claim("shared", requests)];
  const { uid } = (await namespace.apply(template, pod("far", { node: "none" }), localPod("a", [template, shared])))
    .metadata;
  const made = await until("the template's claim", () => cache.claim(named(cache.pod(uid).claims[0].claimName)));
  expect(made).toMatchObject({ ownerPodUid: uid, alias: "made" });
  await until("the named claim to be known absent", () => cache.claim(named("shared")) === null);
  await namespace.apply(shared);
  await until("the named claim", () => cache.claim(named("shared")));
  expect(cache.podsNaming(named("shared"))).toEqual([cache.pod(uid)]);

  expect(await cache.readClaim(named("shared"), never)).toEqual(cache.claim(named("shared")));
  expect(await cache.readClaim(named("absent"), never)).toBeUndefined();
  expect(await cache.readPod(named("far"), never)).toBe("elsewhere");
  expect(await cache.listPods(never)).toEqual(cache.pods());

  seen.length = 0;
  const unfollow = cache.follow(named("shared"));
  await namespace.patch("Pod", "a", { metadata: { labels: { noise: "1" } } });
  await namespace.patch("ResourceClaim", "shared", { metadata: { labels: { noise: "1" } } });
  await namespace.delete("ResourceClaim", "shared");
  await until("the claim to go", () => cache.claim(named("shared")) === null);
  await namespace.delete("Pod", "a", { force: true });
  await until("the pod to go", () => !cache.pod(uid));
  // The garbage collector may take the template's claim before the pod's deletion reaches us.
  expect(seen.filter((line) => line !== `claim ${made.name}` && line !== "changed a")).toEqual([
    "claim shared",
    "deleted a",
  ]);
  expect(seen.filter((line) => line === "changed a").length).toBeLessThanOrEqual(1);
  await until("only the followed claim to be watched", () => proxy.watches.size === 2);
  unfollow();
  await until("no claim to be watched", () => proxy.watches.size === 1);
});

async function reservedForItsOwner({ namespace, localPod }, name) {
  const owned = claim(name, requests);
  const { uid } = (await namespace.apply(localPod(name, [owned]))).metadata;
  owned.metadata.ownerReferences = [{ apiVersion: "v1", kind: "Pod", name, uid, controller: true }];
  await namespace.apply(owned);
  const allocation = { devices: { results: [{ request: "r", driver: "any.example.com", pool: "p", device: "d" }] } };
  const reservedFor = [{ resource: "pods", name, uid }];
  await namespace.patch("ResourceClaim", `${name}/status`, { status: { allocation, reservedFor } });
  return owned;
}

test("claims that are reserved for their owners need no watch, until another pod names one or the owner ends", async () => {
  const setup = await watching();
  const { namespace, cache, named, localPod, proxy } = setup;
  const claims = await Promise.all(range(20).map((n) => reservedForItsOwner(setup, `p${n}`)));
  await until("every claim", () => range(20).every((n) => cache.claim(named(`p${n}`))?.allocation));
  const watches = (count) => until(`${count} watches`, () => proxy.watches.size === count);
  await watches(1);
  expect(cache.watchStates().claims).toMatchObject({ synced: true, ageMs: 0 });

  // The claim controller reserves it for a pod that is bound already.
  await namespace.apply(localPod("second", [claims[0]]));
  await until("the second user", () => cache.claim(named("p0")).reservedFor.length === 2);
  await namespace.delete("Pod", "second", { force: true });
  await watches(1);

  await namespace.patch("Pod", "p1/status", { status: { phase: "Succeeded" } });
  await namespace.delete("ResourceClaim", "p1");
  await until("the claim to go", () => cache.claim(named("p1")) === null);
  await watches(1);
});

test("260 claims are watched at once, and claims of other nodes cost nothing", async () => {
  const { namespace, cache, client, localPod, named, proxy } = await watching();
  const claims = range(260).map((n) => claim(`c${n}`, requests));
  await Promise.all(range(10).map((n) => namespace.apply(...claims.slice(n * 26, n * 26 + 26))));
  await Promise.all(range(10).map((n) => namespace.apply(localPod(`p${n}`, claims.slice(n * 26, n * 26 + 26)))));
  await until("every claim", () => claims.every(({ metadata }) => cache.claim(named(metadata.name))));
  await until("every watch", () => proxy.watches.size === 261);
  expect(await cache.readClaim(named("c0"), never)).toBeDefined();
  expect(client.stats()).toMatchObject({ watchesOpen: 261, connections: 4 });

  const before = { requests: proxy.requests.length, bytes: client.stats().bytesReceived };
  await Promise.all(range(10).map((n) => namespace.apply(...range(20).map((m) => claim(`other-${n}-${m}`, requests)))));
  await namespace.delete("ResourceClaim", "c259");
  await until("a later change of ours", () => cache.claim(named("c259")) === null);
  expect(proxy.requests).toHaveLength(before.requests);
  expect(client.stats().bytesReceived - before.bytes).toBeLessThan(5000);
});

test("a silent watch is replaced and its age shows; a busy one is left alone", async () => {
  const { namespace, cache, localPod, names, proxy } = await watching({ silenceMs: 2000 });
  const { resourceVersion } = (await namespace.apply(localPod("a"))).metadata;
  await until("the pod", () => names().length === 1 && proxy.watches.size === 1);
  const bookmark = () => proxy.inject("/pods", { type: "BOOKMARK", object: { metadata: { resourceVersion } } });
  const bookmarks = setInterval(bookmark, 100);
  await until("a bookmark", () => cache.watchStates().pods.ageMs < 100);
  const before = proxy.requests.length;
  await quietFor(3000);
  clearInterval(bookmarks);
  expect(proxy.requests).toHaveLength(before);

  proxy.muteWatches();
  await namespace.apply(localPod("b"));
  let oldest = 0;
  await until("the missed pod", () => {
    oldest = Math.max(oldest, cache.watchStates().pods.ageMs);
    return names().includes("b");
  });
  expect(oldest).toBeGreaterThan(1000);
  await until("one watch", () => proxy.watches.size === 1);
});

test.each([
  ["a 410 status", (proxy) => proxy.dropConnections()],
  ["a 410 inside the stream", (proxy) => proxy.inject("/pods", { type: "ERROR", object: status(410) })],
  ["a garbled line", (proxy) => proxy.inject("/pods", "{oops")],
])("after %s and failed lists, a missed delete and a new UID are noticed", async (kind, expire) => {
  const { namespace, cache, seen, localPod, names, proxy } = await watching();
  await namespace.apply(localPod("deleted"), localPod("kept"), localPod("reborn"));
  await until("the pods", () => names().length === 3);
  proxy.muteWatches();
  await namespace.delete("Pod", "deleted", { force: true });
  await namespace.delete("Pod", "reborn", { force: true });
  const { uid } = (await namespace.apply(localPod("reborn"))).metadata;

  seen.length = 0;
  const listFaults = [{ status: 500 }, { status: 200, body: {} }];
  const whileFailing = [];
  let expired = kind !== "a 410 status";
  proxy.fault = (incoming) => {
    if (incoming.watch && !expired) {
      expired = true;
      return { status: 410 };
    }
    if (!isPodList(incoming)) return undefined;
    whileFailing.push({ pods: names().length, reason: cache.health.reason, error: cache.watchStates().pods.error });
    return listFaults.shift();
  };
  expire(proxy);
  await until("the new pod", () => cache.pod(uid));
  expect(seen).toEqual(["deleted deleted", "deleted reborn", "added reborn"]);
  expect(whileFailing.slice(1)).toEqual([
    { pods: 3, reason: "ApiError", error: expect.stringContaining("500") },
    { pods: 3, reason: "ApiError", error: expect.stringContaining("not a list") },
  ]);
  expect(cache.health.ok).toBe(true);
});

test("200 dropped connections, with 429s and a new token, leave one watch a resource and nothing else", async () => {
  const { namespace, cache, client, localPod, named, proxy, tokenFile } = await watching({
    minBackoffMs: 2,
    maxBackoffMs: 10,
  });
  await namespace.apply(localPod("a", [claim("c", requests)]));
  setFlagsFromString("--expose-gc");
  const collect = runInNewContext("gc");
  const oldToken = proxy.requests[0].token;
  let revoked = false;
  let served = 0;
  proxy.fault = ({ token }) =>
    revoked && token === oldToken ? { status: 401 } : ++served % 7 === 0 && { status: 429 };
  let heapAtStart = 0;
  for (const drop of range(200)) {
    await until("both watches", () => proxy.watches.size === 2 && client.stats().watchesOpen === 2);
    expect(proxy.sockets.size).toBe(1);
    if (drop === 20) {
      collect();
      heapAtStart = process.memoryUsage().heapUsed;
    }
    if (drop === 100) {
      await writeFile(tokenFile, await newToken());
      revoked = true;
    }
    proxy.dropConnections();
    await until("the drop", () => proxy.dials > drop + 1);
  }
  await namespace.apply(claim("c", requests));
  await until("a change after it all", () => cache.claim(named("c")) && cache.health.ok && proxy.watches.size === 2);
  expect(client.stats().connections).toBe(1);
  expect(proxy.requests.filter((each) => each.status === 401).length).toBeOneOf([1, 2]);
  expect(proxy.requests.filter(isPodList)).toHaveLength(1);
  expect(proxy.requests.length).toBeLessThan(200 * 2 * 1.5);
  collect();
  // The proxy and its log of requests share this heap.
  expect(process.memoryUsage().heapUsed - heapAtStart).toBeLessThan(3 * 2 ** 20);
});

test("with the server away at the start, 100 watches share a few dials and catch up later", async () => {
  const { start, proxy } = await rig({ minBackoffMs: 100, maxBackoffMs: 800 });
  proxy.refusing = true;
  const cache = start(ClusterCache);
  let lists = 0;
  cache.subscribe({ podsListed: () => lists++ });
  for (const n of range(100)) cache.follow({ namespace: "default", name: `c${n}` });
  const began = performance.now();
  await until("a few dials", () => proxy.dials >= 4);
  expect(performance.now() - began).toBeGreaterThanOrEqual(3 * 400);
  expect(cache).toMatchObject({ synced: false, health: { reason: "ApiUnreachable" } });
  expect(cache.claim({ namespace: "default", name: "c0" })).toBeUndefined();
  await expect(cache.listPods(never)).rejects.toMatchObject({ code: "unavailable" });

  proxy.refusing = false;
  await until("all watches", () => cache.health.ok && cache.watchStates().claims.synced);
  expect(lists).toBe(1);
});

test("a malformed object and a throwing listener fail alone", async () => {
  const { namespace, cache, localPod, named, names, proxy, errors } = await watching();
  await namespace.apply(localPod("a", [claim("c", requests)]));
  await until("the claim's watch", () => proxy.watches.size === 2);
  cache.subscribe({ podChanged: () => JSON.parse("{") });
  const { resourceVersion } = (await namespace.get("Pod", "a")).metadata;
  const broken = (name, rest) => ({
    type: "ADDED",
    object: { metadata: { ...named(name), uid: name, resourceVersion }, ...rest },
  });
  proxy.inject("/pods", broken("bad", { spec: { containers: 7 } }));
  proxy.inject("/resourceclaims", broken("c", { status: { reservedFor: 7 } }));
  await namespace.apply(localPod("b"));
  await until("the next pod", () => names().includes("b") && errors.length === 3);
  expect(names()).toEqual(["a", "b"]);
  expect(cache.claim(named("c"))).toBeUndefined();
  expect(cache.health.ok).toBe(true);
});

test("without resource.k8s.io/v1 that is reported, and claims are not asked for until it comes", async () => {
  const { start, proxy } = await rig();
  proxy.fault = ({ path }) => path.includes("resource.k8s.io") && { status: 404, body: "404 page not found" };
  const cache = start(ClusterCache);
  const name = { namespace: "default", name: "c" };
  cache.follow(name);
  await until("the report", () => cache.health.reason === "DraUnavailable" && proxy.watches.size === 1);
  await expect(cache.readClaim(name, never)).rejects.toMatchObject({ status: 404 });
  const before = proxy.requests.length;
  await quietFor(1000);
  expect(proxy.requests.length - before).toBeLessThanOrEqual(1);

  proxy.fault = () => undefined;
  proxy.dropConnections();
  await until("the claim's watch", () => cache.health.ok && cache.claim(name) === null);
});
