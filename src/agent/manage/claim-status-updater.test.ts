import { expect, test } from "vitest";
import { toClaimView } from "../../kube/views.ts";
import { silentLogger } from "../../support/logger.ts";
import { GUARANTEE_SELECTOR } from "../../workloads/claim-template.ts";
import { ClaimStatusUpdater } from "./claim-status-updater.ts";

const HELD = { guaranteed: true, reason: "Guaranteed", message: "it holds" };
const CAPPED = { guaranteed: false, reason: "Capped", message: "only a cap" };
const ref = { uid: "c", namespace: "ns", name: "net" };
const attribute = (name) => `device.attributes["nodealloc.dev"].${name}`;

/** One claim on one NIC. `restart` makes a new agent, which knows only what the claim's status says. */
function rig({ expression = undefined, amounts = { egress: 100n, ingress: 0n }, offered = false, ...rest } = {}) {
  const { mode = "required", adminAccess = false } = rest;
  const grant = {
    request: "r",
    resource: "bandwidth",
    pool: "n",
    device: "nic-eth0",
    shareId: "s",
    adminAccess,
    amounts,
  };
  const held = { state: "Prepared", info: { ...ref, grants: [grant], pods: [{ uid: "p", name: "web" }] } };
  const exactly = { selectors: expression && [{ cel: { expression } }] };
  const node = {
    status: undefined,
    idle: true,
    offered,
    synced: true,
    unrecorded: false,
    fault: undefined,
    writes: [],
    events: [],
    timers: new Set(),
  };
  const conditions = () => node.writes.at(-1) ?? [];
  let updater: ClaimStatusUpdater;
  const share = { driver: "nodealloc.dev", pool: "n", device: "nic-eth0", shareID: "s" };
  const view = () =>
    toClaimView({
      metadata: ref,
      spec: { devices: { requests: [{ name: "r", exactly }] } },
      status: {
        allocation: { devices: { results: [{ ...share, request: "r" }] } },
        devices: [{ ...share, conditions: conditions() }],
      },
    });
  const device = () => ({
    name: "nic-eth0",
    fault: node.fault,
    capacities: { egress: { guaranteed: node.offered }, ingress: {} },
  });
  const restart = () => {
    node.status = undefined;
    updater = new ClaimStatusUpdater({
      claims: {
        get: () => (node.unrecorded ? undefined : held),
        held: () => (node.unrecorded ? [] : [held]),
        troubled: () => (node.unrecorded ? [{ ...ref, state: "Unknown", pods: held.info.pods }] : []),
        devices: () => [{ device: device() }],
      },
      cluster: { synced: true, claim: () => (node.synced ? view() : undefined), podsNaming: () => [{}] },
      mode,
      enforcement: { statusOf: () => node.status, isIdle: () => node.idle },
      writer: {
        set: (_, [now]) =>
          JSON.stringify(now.conditions) === JSON.stringify(conditions()) || node.writes.push(now.conditions),
        setLast: (_, [now]) => node.writes.push(now.conditions),
        forget() {},
      },
      recordEvent: ({ reason }) => node.events.push(reason),
      clock: { after: (_, callback) => node.timers.add(callback) && (() => node.timers.delete(callback)) },
      log: silentLogger,
    });
    updater.devicesChanged();
  };
  restart();
  return Object.assign(node, {
    held,
    restart,
    updater: () => updater,
    condition: () => conditions().find(({ type }) => type === "Guaranteed"),
    isLost: () => updater.guaranteesOf("c")[0]?.lost,
    waitOut: () => [...node.timers].map((callback) => node.timers.delete(callback) && callback()),
    readBack(guarantee, more = {}) {
      const guarantees = guarantee && { "nic-eth0": guarantee };
      node.status = { enforced: true, reason: "Enforced", message: "", started: ["r"], guarantees, ...more };
      node.idle = false;
      updater.claimChanged("c");
    },
  });
}

test("a claim's usual life costs one write, also with an init container", () => {
  const node = rig({ offered: true, expression: attribute("guaranteed") });
  node.readBack(HELD, { started: [] });
  node.readBack(HELD);
  node.waitOut();
  Object.assign(node, { status: undefined, idle: true });
  node.updater().claimChanged("c");
  node.held.state = "Reserved";
  node.updater().claimChanged("c");
  node.waitOut();
  expect(node.writes.flat().map(({ type, status }) => `${type}=${status}`)).toEqual([
    "Ready=True",
    "Enforced=True",
    "Guaranteed=True",
  ]);
  expect(node.events).toEqual([]);
});

test("a pod that does not start is told so after a while, and has lost nothing", () => {
  const node = rig({ offered: true, expression: attribute("guaranteed") });
  node.waitOut();
  expect(node.condition()).toMatchObject({ status: "False", reason: "NotStarted" });
  node.readBack(HELD, { started: [] });
  expect(node.condition()).toMatchObject({ status: "False", reason: "NotStarted" });
  node.readBack(undefined, { enforced: false, reason: "RuntimeUnavailable", started: undefined });
  expect([node.isLost(), node.events]).toEqual([false, []]);
});

test("a loss is told once, outlives restarts, and clears", () => {
  const node = rig();
  node.readBack(HELD);
  for (let restarts = 0; restarts < 2; restarts++) {
    node.restart();
    node.waitOut();
    node.readBack(CAPPED);
    node.readBack({ ...CAPPED, message: "other words" });
    expect([node.condition().status, node.isLost(), node.events]).toEqual(["False", true, ["GuaranteeLost"]]);
  }
  node.readBack(HELD);
  expect([node.condition().status, node.isLost()]).toEqual(["True", false]);
  node.readBack(CAPPED);
  expect(node.events).toHaveLength(2);
});

test("a new agent writes nothing before it has read what was promised", () => {
  const node = rig();
  node.readBack(HELD);
  node.synced = false;
  node.restart();
  node.readBack(CAPPED);
  expect(node.writes).toHaveLength(1);
  node.synced = true;
  node.updater().viewChanged(ref);
  expect(node.isLost()).toBe(true);
});

const ingress = { egress: 0n, ingress: 100n };

test.each([
  [false, {}],
  [true, { offered: true }],
  [false, { offered: true, amounts: ingress }],
  [false, { expression: attribute("egressFloors"), amounts: ingress }],
  [true, { expression: attribute("egressFloors") }],
  [true, { expression: GUARANTEE_SELECTOR }],
  [false, { expression: `${GUARANTEE_SELECTOR} == false` }],
  [false, { expression: `true ? true : true && ${GUARANTEE_SELECTOR}` }],
  [true, { expression: `${attribute("numaNode")} == 0 &&\n (${attribute("guaranteed")} == true)` }],
  [true, { expression: "device.attributes['nodealloc.dev']['guaranteed']" }],
  [false, { expression: `!${attribute("guaranteed")}` }],
  [false, { expression: `${attribute("egressFloors")} == false` }],
  [false, { expression: `!(true && ${attribute("guaranteed")})` }],
  [false, { expression: `${attribute("name")} == "a" || true && ${attribute("guaranteed")}` }],
  [false, { expression: `${attribute("name")} == "guaranteed"` }],
])("a guarantee that never held is lost only if it was promised: %s, case %#", (lost, options) => {
  const node = rig(options);
  node.readBack(CAPPED);
  expect([node.condition().status, node.isLost(), node.events.length]).toEqual(["False", lost, Number(lost)]);
});

test("an offer that comes after the pod's start, by a rescan or an upgrade, is no promise to it", () => {
  const node = rig();
  node.readBack(CAPPED);
  node.offered = true;
  node.updater().devicesChanged();
  node.restart();
  node.readBack(CAPPED);
  expect([node.isLost(), node.events]).toEqual([false, []]);
});

test("a lapse of the claim does not hide why the device itself is capped", () => {
  const node = rig();
  node.readBack(CAPPED, { enforced: false, reason: "CpusDisabled", message: "cpu.enabled is false" });
  expect(node.condition().message).toMatch(/cpu.enabled is false.*only a cap/);
});

test("a pod that forgoes the guarantee by its own requests has lost nothing", () => {
  const node = rig({ offered: true });
  node.readBack({ ...CAPPED, reason: "GrantAboveRequest" });
  expect(node.isLost()).toBe(false);
});

test.each([
  ["EnforcementOff", false, { mode: "none", offered: true }, () => {}],
  ["AdminAccess", false, { adminAccess: true, offered: true }, () => {}],
  ["Capped", true, {}, (node) => node.readBack(undefined)],
  ["NotExclusive", true, {}, (node) => node.readBack(HELD, { enforced: false, reason: "NotExclusive" })],
  ["DeviceUnhealthy", true, {}, (node) => Object.assign(node, { fault: "no link" }).updater().devicesChanged()],
  ["ReleasedByHand", false, {}, (node) => node.updater().releasedByHand(node.held.info)],
])("whatever the resource once said, a grant is not guaranteed with %s", (reason, lost, options, change) => {
  const node = rig(options);
  node.readBack(HELD);
  change(node);
  expect(node.condition()).toMatchObject({ status: "False", reason, message: expect.stringMatching(/cap/) });
  expect(node.isLost()).toBe(lost);
});

test.each([
  ["a guarantee", HELD, true],
  ["a cap", CAPPED, false],
])("%s whose record stays lost says so, and the rebuilt record knows what was promised", (_, guarantee, lost) => {
  const node = rig();
  node.readBack(guarantee);
  node.unrecorded = true;
  node.restart();
  node.updater().reportLostRecords();
  node.updater().reportLostRecords();
  expect(node.writes.at(-1).map(({ status, reason }) => `${status} ${reason}`)).toEqual([
    "False RecordLost",
    "Unknown RecordLost",
    "False RecordLost",
  ]);

  node.unrecorded = false;
  node.readBack(CAPPED);
  expect([node.isLost(), node.events]).toEqual([lost, lost ? ["GuaranteeLost"] : []]);
});
