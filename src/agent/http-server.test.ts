// Each client connects from a loopback address of its own.
import { once } from "node:events";
import { connect, createServer } from "node:net";
import { text } from "node:stream/consumers";
import { expect, onTestFinished, test } from "vitest";
import { serveUsage } from "./http-server.ts";
import { Probes } from "./probes.ts";

const CROWD = 200;
const get = (path) => `GET ${path} HTTP/1.1\r\nHost: node\r\nConnection: close\r\n\r\n`;

async function open(port, from, sent = "") {
  const socket = connect({ host: "127.0.0.1", port, localAddress: from });
  onTestFinished(() => void socket.destroy());
  await once(socket, "connect");
  socket.on("error", () => {}).write(sent);
  return socket;
}

async function crowd(port, from, sent) {
  const sockets = [];
  for (let n = 0; n < CROWD; n++) sockets.push((await open(port, from(n), sent)).resume());
  return sockets;
}

/** A request for the claim `slow` is answered only after `release`. */
async function usagePort() {
  const asked = [];
  let release = () => {};
  const released = new Promise((resolve) => {
    release = resolve;
  });
  const server = await serveUsage({ host: "127.0.0.1", port: 0 }, async ({ claims: [uid] }) => {
    asked.push(uid);
    if (uid === "slow") await released;
    return [];
  });
  onTestFinished(() => void server.close());
  return { port: server.address().port, asked, release };
}

test.each([
  ["idle connections", "", () => "127.0.0.2"],
  ["idle connections from the caller's own address", "", () => "127.0.0.1"],
  ["idle connections from many addresses", "", (n) => `127.0.1.${n + 1}`],
  ["unfinished requests", "GET /usage HTTP/1.1\r\nHost", () => "127.0.0.1"],
  ["requests that take long", get("/usage?claims=slow"), () => "127.0.0.2"],
])("%s keep neither an earlier nor a later caller from its usage", async (_, sent, from) => {
  const { port, asked, release } = await usagePort();
  const earlier = await open(port, "127.0.0.1", get("/usage?claims=slow"));
  await expect.poll(() => asked).toEqual(["slow"]);
  const others = await crowd(port, from, sent);
  expect(await text(await open(port, "127.0.0.1", get("/usage?claims=a")))).toContain('{"samples":[]}');
  await expect.poll(() => others.filter(({ closed }) => !closed).length).toBeLessThanOrEqual(64);
  release();
  expect(await text(earlier)).toContain('{"samples":[]}');
});

test("a caller whose request is still on its way outlasts a crowd from another address", async () => {
  const { port } = await usagePort();
  const caller = await open(port, "127.0.0.1");
  await crowd(port, () => "127.0.0.2");
  caller.write(get("/usage"));
  expect(await text(caller)).toContain("200 OK");
});

test("pipelined requests cause no more work than one", async () => {
  const { port, asked } = await usagePort();
  const socket = await open(port, "127.0.0.2", "GET /usage?claims=a HTTP/1.1\r\nHost: node\r\n\r\n".repeat(CROWD));
  await new Promise((resolve) => socket.resume().on("close", resolve));
  expect(asked).toEqual(["a"]);
});

test("a crowd of scrapes shares one reading, holds few connections, and leaves the probes their answers", async () => {
  const spare = createServer().listen(0, "127.0.0.1");
  await once(spare, "listening");
  const { port } = spare.address();
  await once(spare.close(), "close");
  let readings = 0;
  const probes = new Probes({ host: "127.0.0.1", port }, undefined, { metrics: () => new Promise(() => readings++) });
  await probes.listen();
  onTestFinished(() => probes.close());

  const scrapes = await crowd(port, () => "127.0.0.2", get("/metrics"));
  expect(await text(await open(port, "127.0.0.1", get("/healthz")))).toContain("200 OK");
  await expect.poll(() => scrapes.filter(({ closed }) => !closed).length).toBeLessThanOrEqual(64);
  expect(readings).toBe(1);
});
