import fc from "fast-check";
import { expect, test } from "vitest";
import { weightsBelow } from "./weights.ts";

const pods = (parent, count, more = {}) =>
  Array.from({ length: count }, (_, at) => ({ path: `${parent}/${at}`, ...more }));

function node(burstable, guaranteed = [], bestEffort = []) {
  const classes = Object.entries({ burstable, bestEffort }).map(([path, children]) => ({ path, children }));
  const top = [
    { path: "system", owed: 0.05 },
    ...pods("unit", 8),
    { path: "pods", children: [...classes, ...guaranteed] },
  ];
  return { path: "", children: top };
}

/** The share of each leaf that `isActive`, as the kernel divides it. */
function shares(branch, weights, isActive = () => true, share = 1) {
  if (!branch.children) return [[branch, share]];
  const competes = (each) => (each.children ? each.children.some(competes) : isActive(each));
  const weightOf = ({ path }) => weights.get(path) ?? 100;
  const active = branch.children.filter(competes);
  const total = active.reduce((sum, each) => sum + weightOf(each), 0);
  return active.flatMap((each) => shares(each, weights, isActive, (share * weightOf(each)) / total));
}

const shareOf = (path, ...args) => shares(...args).find(([leaf]) => leaf.path === path)[1];

test("with up to 250 pods all busy, each holder and the node have what they are owed", () => {
  const pod = fc.record({ in: fc.nat(2), grant: fc.integer({ min: 1, max: 1000 }), isBusy: fc.boolean() });
  const property = fc.property(
    fc.array(pod, { maxLength: 250, size: "max" }),
    fc.integer({ min: 1, max: 89 }),
    fc.nat(250),
    (all, percent, holders) => {
      const grants = all.map(({ grant }, at) => (at <= holders % 20 ? grant : 0));
      const total = grants.reduce((sum, each) => sum + each, 0);
      const leaves = all.map((each, at) => ({ ...each, path: `${at}`, owed: (percent / 100) * (grants[at] / total) }));
      const root = node(...[0, 1, 2].map((qos) => leaves.filter((each) => each.in === qos)));
      const weights = weightsBelow(root);
      expect([...weights.values()].filter((each) => !Number.isInteger(each) || each < 1 || each > 10_000)).toEqual([]);
      // A weight cannot be below 1, which on a full node and disk costs a holder a little.
      expect(shares(root, weights).filter(([{ owed = 0 }, share]) => share < 0.98 * owed)).toEqual([]);
    },
  );
  fc.assert(property, { numRuns: 300 });
});

test("a holder of half the disk keeps nine tenths of it beside 50 busy pods that came after the weights were set", () => {
  const known = [{ path: "db", owed: 0.556 }, ...pods("old", 20)];
  const weights = weightsBelow(node(known));
  const later = node([...known, ...pods("new", 50)]);
  expect(shareOf("db", later, weights, ({ path }) => /^(db|new)/.test(path))).toBeGreaterThan(0.5);
});

test("a holder that floods leaves a busy pod its part, however many are idle", () => {
  const root = node([{ path: "db", owed: 0.556, isBusy: true }, { path: "web", isBusy: true }, ...pods("idle", 100)]);
  expect(shareOf("web", root, weightsBelow(root), ({ isBusy }) => isBusy)).toBeGreaterThan(0.08);
});

test("pods in a class without a holder get no weight", () => {
  const weights = weightsBelow(node([{ path: "db", owed: 0.1 }], [], pods("spare", 2)));
  expect([weights.has("bestEffort"), weights.has("spare/0")]).toEqual([true, false]);
});
