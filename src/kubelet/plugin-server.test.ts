import { once } from "node:events";
import { existsSync, mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { promisify } from "node:util";
import { connectivityState, credentials, makeGenericClientConstructor, status } from "@grpc/grpc-js";
import { expect, onTestFinished, test } from "vitest";
import { DRAResourceHealth, HealthStatus } from "../generated/dra_health_pb.ts";
import { DRAPlugin } from "../generated/dra_pb.ts";
import { Registration } from "../generated/registration_pb.ts";
import { grpcDefinition } from "../support/grpc.ts";
import { silentLogger } from "../support/logger.ts";
import { MAX_CLAIMS_PER_CALL, MAX_MESSAGE_BYTES, PluginServer } from "./plugin-server.ts";
import { pluginSockets } from "./socket-paths.ts";

async function serve(prepare = async (_claim, _signal) => ({})) {
  const root = mkdtempSync(join(tmpdir(), "na-"));
  const sockets = pluginSockets(root);
  const handler = { prepare, unprepare: async () => {} };
  const server = new PluginServer({
    sockets,
    handler,
    nodeName: "node-a",
    observe: () => {},
    onRegistration: () => {},
    log: silentLogger,
  });
  await server.start();
  onTestFinished(async () => {
    await server.stop();
    expect(Object.values(sockets).filter(existsSync)).toEqual([]);
    rmSync(root, { recursive: true });
  });
  const dial = (service, path = sockets.dra, options = {}) => {
    const client = new (makeGenericClientConstructor(grpcDefinition(service), service.name))(
      `unix:${path}`,
      credentials.createInsecure(),
      options,
    );
    onTestFinished(() => client.close());
    return client;
  };
  const call = (service, method, ...args) => {
    const client = dial(service, service === Registration ? sockets.registration : sockets.dra);
    return promisify(client[method].bind(client))(...args);
  };
  return { server, sockets, health: server.health, dial, call };
}

const claim = (uid: string) => ({ uid, namespace: "team", name: `claim-${uid}` });

test("registration counts only once kubelet confirms it, and starts over when a socket is removed", async () => {
  const { server, sockets, call } = await serve();
  expect(await call(Registration, "getInfo", {})).toMatchObject({
    type: "DRAPlugin",
    name: "nodealloc.dev",
    endpoint: sockets.dra,
  });
  expect(server.registration).toBeUndefined();
  await call(Registration, "notifyRegistrationStatus", { pluginRegistered: true });
  expect(server.registration.registered).toBe(true);

  rmSync(sockets.registration);
  await server.restoreSockets();
  expect([server.registration, existsSync(sockets.registration)]).toEqual([undefined, true]);
});

test("each claim has its own result, with share IDs and one CDI ID a request", async () => {
  const grant = (device: string) => ({
    request: "r",
    subrequest: "s",
    pool: "node-a",
    device,
    shareId: `share-${device}`,
  });
  const { call } = await serve(async ({ uid }) => {
    if (uid === "bad") throw new Error("no room");
    return { uid, grants: [grant("a"), grant("b")] };
  });
  const { claims } = await call(DRAPlugin, "nodePrepareResources", { claims: [claim("good"), claim("bad")] });
  expect(claims.bad).toMatchObject({ devices: [], error: "claim team/claim-bad: no room" });
  expect(claims.good.devices).toMatchObject([
    {
      requestNames: ["r"],
      poolName: "node-a",
      deviceName: "a",
      shareId: "share-a",
      cdiDeviceIds: ["nodealloc.dev/claim=good-r"],
    },
    { deviceName: "b", shareId: "share-b", cdiDeviceIds: [] },
  ]);
});

test("a prepare is told when kubelet gives up on it", async () => {
  let begin: (signal: AbortSignal) => void;
  const begun = new Promise<AbortSignal>((resolve) => {
    begin = resolve;
  });
  const { dial } = await serve(async (_claim, signal) => {
    begin(signal);
    await once(signal, "abort");
    throw signal.reason;
  });
  const pending = dial(DRAPlugin).nodePrepareResources({ claims: [claim("slow")] }, () => {});
  const signal = await begun;
  pending.cancel();
  await once(signal, "abort");
  expect(signal.reason.message).toMatch(/ran out of time/);
});

test("a prepare works after kubelet has let its connection go for idleness", async () => {
  const { dial, sockets } = await serve(async ({ uid }) => ({ uid, grants: [] }));
  const client = dial(DRAPlugin, sockets.dra, { "grpc.client_idle_timeout_ms": 1000 });
  const prepare = (uid) => promisify(client.nodePrepareResources.bind(client))({ claims: [claim(uid)] });
  await prepare("before");
  await expect
    .poll(() => client.getChannel().getConnectivityState(false), { timeout: 30_000 })
    .toBe(connectivityState.IDLE);
  expect((await prepare("after")).claims.after).toMatchObject({ error: "" });
});

test("calls past the limits are refused", async () => {
  const { call } = await serve();
  const many = Array.from({ length: MAX_CLAIMS_PER_CALL + 1 }, (_, index) => claim(String(index)));
  await expect(call(DRAPlugin, "nodeUnprepareResources", { claims: many })).rejects.toThrow(/the limit is 1024/);
  const large = call(DRAPlugin, "nodePrepareResources", { claims: [claim("x".repeat(MAX_MESSAGE_BYTES))] });
  await expect(large).rejects.toMatchObject({ code: status.RESOURCE_EXHAUSTED });
});

test("the health stream gives the state at once, and each change", async () => {
  const { health, dial } = await serve();
  health.update([{ name: "nic-a" }]);
  const stream = dial(DRAResourceHealth).nodeWatchResources({});
  stream.on("error", () => {});
  expect((await once(stream, "data"))[0].devices).toMatchObject([
    { device: { deviceName: "nic-a" }, health: HealthStatus.HEALTHY },
  ]);
  health.update([{ name: "nic-a", fault: "link down" }]);
  expect((await once(stream, "data"))[0].devices).toMatchObject([
    { health: HealthStatus.UNHEALTHY, message: "link down" },
  ]);
  stream.cancel();
});

test("a socket path of 107 bytes is taken, and one of 108 refused by name", () => {
  const root = (bytes: number) => `/${"k".repeat(bytes - "//plugins_registry/nodealloc.dev-reg.sock".length)}`;
  expect(pluginSockets(root(107)).registration).toHaveLength(107);
  expect(() => pluginSockets(root(108))).toThrow(/reg.sock has 108 bytes.*--kubelet-dir/);
});
