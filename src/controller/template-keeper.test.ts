import { afterEach, beforeEach, expect, test, vi } from "vitest";
import { ApiError } from "../kube/api-error.ts";
import { DEFAULT_TIMING } from "../kube/timing.ts";
import { silentLogger } from "../support/logger.ts";
import { CONTROLLER } from "../workloads/labelled.ts";
import { memory, node } from "../workloads/testing/nodes.ts";
import { MANAGED_BY, TemplateKeeper, toLabelledPod, toStoredTemplate } from "./template-keeper.ts";

beforeEach(() => vi.useFakeTimers());
afterEach(() => vi.useRealTimers());

const NAME = "nodealloc-guarantee.memory-64mi";
const KEEP_MS = 600_000;
const pass = (milliseconds = 1000) => vi.advanceTimersByTimeAsync(milliseconds);

/** An API server with room for one template, whose answers and watch lag so that races can be staged. */
function rig({ replicas = 1, fleet = [node("a", memory(false))] } = {}) {
  const world = { fleet, ownerUid: "owner", template: undefined, refusal: undefined, writes: [], events: [] };
  let uids = 0;
  const isWatched = (template) => template?.metadata.labels?.[MANAGED_BY] === CONTROLLER;
  const store = (template) => {
    const views = [template, world.template].map((each) => (isWatched(each) ? toStoredTemplate(each) : undefined));
    world.template = template;
    setTimeout(() => keepers.map((keeper) => keeper.templateChanged(...views)), 30);
  };
  const create = ({ metadata, spec }) => {
    const made = { namespace: "ns", uid: `t${++uids}`, creationTimestamp: new Date().toISOString() };
    store({ metadata: { ...metadata, ...made }, spec });
    return world.template;
  };
  const answer = (method, body) => {
    const { template } = world;
    if (method === "POST") {
      if (world.refusal) throw new ApiError(method, 403, { message: world.refusal });
      if (template) throw new ApiError(method, 409, {});
    }
    if (method === "DELETE" && template?.metadata.uid !== body.preconditions.uid) throw new ApiError(method, 409, {});
    world.writes.push(method);
    if (method === "DELETE" && !template.metadata.finalizers) store(undefined);
    return method === "POST" ? create(body) : template;
  };
  const client = {
    timing: DEFAULT_TIMING,
    find: async () => world.template,
    send: (method, _, body) => new Promise((resolve) => setTimeout(resolve, 10)).then(() => answer(method, body)),
  };
  const keepers = Array.from({ length: replicas }, () => {
    const keeper = new TemplateKeeper({
      client,
      log: silentLogger,
      recordEvent: ({ reason, message, pod }) => world.events.push(`${pod.name} ${reason}: ${message}`),
      fleet: () => world.fleet,
      ownerUid: () => world.ownerUid,
      keepUnusedMs: KEEP_MS,
      wakePods: true,
    });
    keeper.start();
    return keeper;
  });
  const addPod = (name, { hasClaim = true, template = NAME } = {}) => {
    const pod = toLabelledPod({
      metadata: { name, uid: name, namespace: "ns", creationTimestamp: new Date().toISOString() },
      spec: { resourceClaims: [{ name: "nodealloc", resourceClaimTemplateName: template }] },
      status: { resourceClaimStatuses: hasClaim ? [{ name: "nodealloc" }] : [] },
    });
    for (const keeper of keepers) keeper.podChanged(pod, undefined);
    return () => keepers.map((keeper) => keeper.podChanged(undefined, pod));
  };
  const change = (more) => Object.assign(world, more) && keepers.map((keeper) => keeper.reviewAll());
  const isSelective = () => "selectors" in world.template.spec.spec.devices.requests[0].exactly;
  return { world, keepers, create, store, addPod, change, isSelective };
}

test("two replicas make one template for many pods, and then write nothing", async () => {
  const { world, addPod, change } = rig({ replicas: 2 });
  for (let index = 0; index < 50; index++) addPod(`p${index}`);
  await pass();
  change({});
  await pass(2 * KEEP_MS);
  expect([world.writes, world.events]).toEqual([["POST"], []]);
  expect(world.template.metadata.ownerReferences).toMatchObject([{ uid: "owner" }]);
});

test("a template goes when it has been unused for the whole grace period, and nothing is remembered", async () => {
  const { world, keepers, addPod } = rig();
  const removeFirst = addPod("first");
  await pass();
  removeFirst();
  await pass(KEEP_MS - 1000);
  addPod("brief")();
  await pass(KEEP_MS - 1000);
  expect(world.writes).toEqual(["POST"]);
  await pass(2000);
  expect(world.writes).toEqual(["POST", "DELETE"]);
  expect([keepers[0].counts().templates, vi.getTimerCount()]).toEqual([0, 0]);
});

test("a pod that comes during the deletion gets a new template", async () => {
  const { world, addPod } = rig();
  const removeFirst = addPod("first");
  await pass();
  removeFirst();
  await pass(KEEP_MS + 5);
  expect(world.writes).toEqual(["POST"]);
  addPod("late");
  await pass();
  expect(world.writes).toEqual(["POST", "DELETE", "POST"]);
});

test("only a pod that came before its template, and still waits, is woken", async () => {
  const { world, addPod } = rig();
  addPod("served");
  const remove = addPod("early", { hasClaim: false });
  await pass(3000);
  remove();
  addPod("later", { hasClaim: false });
  await pass();
  expect(world.writes).toEqual(["POST", "PATCH"]);
});

test("a pod waits for the first devices, and its template then follows the fleet but outlasts its absence", async () => {
  const { world, addPod, change, isSelective } = rig({ fleet: [] });
  addPod("web", { hasClaim: false });
  await pass(60_000);
  expect(world.template).toBeUndefined();
  expect(world.events[0]).toMatch(/^web TemplateFailed: .*no agent has published/);
  change({ fleet: [node("a", memory(false))] });
  await pass(100);
  expect(isSelective()).toBe(false);
  change({ fleet: [node("b", memory(true))] });
  await pass();
  expect(isSelective()).toBe(true);
  change({ fleet: [] });
  await pass(60_000);
  expect(isSelective()).toBe(true);
});

test("an unused template that the fleet has outdated goes at once", async () => {
  const { world, addPod, change } = rig();
  const remove = addPod("web");
  await pass();
  remove();
  change({ fleet: [node("b", memory(true))] });
  await pass();
  expect(world.template).toBeUndefined();
});

test("someone else's template is replaced, and its pods are told", async () => {
  const { world, create, addPod } = rig();
  create({ metadata: { name: NAME }, spec: {} });
  addPod("web");
  await pass();
  expect(world.writes).toEqual(["DELETE", "POST"]);
  expect(world.events).toEqual([expect.stringMatching(/^web ForeignTemplate/)]);
});

test("a finalizer that keeps such a template is named", async () => {
  const { world, create, addPod } = rig();
  create({ metadata: { name: NAME, finalizers: ["example.com/keep"] }, spec: {} });
  addPod("web", { hasClaim: false });
  await pass();
  expect(world.events).toContainEqual(expect.stringMatching(/^web TemplateFailed: .*remove example.com\/keep/));
});

test("a rival that keeps writing other content is not fought in a tight loop", async () => {
  const { world, create, store, addPod } = rig();
  addPod("web");
  for (let round = 0; round < 100; round++) {
    await pass(100);
    store(undefined);
    create({ metadata: { name: NAME, labels: { [MANAGED_BY]: CONTROLLER } }, spec: {} });
  }
  expect(world.writes.filter((method) => method === "DELETE")).toHaveLength(2);
});

test.each([
  [{ refusal: "exceeded quota" }, /exceeded quota/],
  [{ ownerUid: undefined }, /nodealloc-guarantee-templates is missing/],
])("with %j a waiting pod is told, and the template is made afterwards", async (fault, message) => {
  const { world, keepers, addPod, change } = rig();
  change(fault);
  addPod("waiting", { hasClaim: false });
  addPod("running");
  await pass(100);
  expect(world.events).toEqual([expect.stringMatching(message)]);
  expect(keepers[0].counts()).toEqual({ templates: 0, failing: 1, pods: 2, waiting: 1 });
  Object.assign(world, { refusal: undefined, ownerUid: "owner" });
  await pass(30_000);
  expect(keepers[0].counts()).toMatchObject({ templates: 1, failing: 0 });
});

test("each new pod is told once of what its claim lacks", async () => {
  const { world, addPod } = rig();
  for (const name of ["first", "second"]) {
    addPod(name, { template: "nodealloc-guarantee.cpus-2-memory-64mi" });
    await pass();
  }
  expect(world.events.map((event) => event.split(":")[0])).toEqual(["first LeftOutOfClaim", "second LeftOutOfClaim"]);
});
