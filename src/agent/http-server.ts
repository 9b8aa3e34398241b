import { once } from "node:events";
import { createServer, type IncomingMessage, type Server } from "node:http";
import type { Socket } from "node:net";
import { MAX_UIDS_ASKED, type UsageQuestion, type UsageSample } from "../model/usage.ts";
import { messageOf } from "../support/errors.ts";
import type { ListenAddress } from "./options.ts";

export interface HttpAnswer {
  readonly status: number;
  readonly body: string;
  readonly contentType?: string;
}

const MAX_CONNECTIONS = 64;
const IDLE_MS = 30_000;

/** A bounded set of connections. To make room, the address that has the most loses its oldest. */
class Connections {
  readonly #addresses = new Map<Socket, string | undefined>();

  add(socket: Socket): void {
    if (socket.destroyed) return;
    this.#addresses.set(socket, socket.remoteAddress);
    if (this.#addresses.size <= MAX_CONNECTIONS) return;
    const counts = new Map<string | undefined, number>();
    for (const address of this.#addresses.values()) counts.set(address, (counts.get(address) ?? 0) + 1);
    const most = Math.max(...counts.values());
    const [oldest = socket] = [...this.#addresses].find(([, address]) => counts.get(address) === most) ?? [];
    this.delete(oldest);
    oldest.destroy();
  }

  delete(socket: Socket): void {
    this.#addresses.delete(socket);
  }
}

/**
 * A server for a port that any pod can reach, on which no client can keep another from an answer. It never turns a
 * new connection away. Those that wait for their client are bounded apart from those that wait for `answer`, so idle
 * and slow clients displace only each other. `answer` must not reject.
 */
export function createSharedServer(answer: (request: IncomingMessage) => Promise<HttpAnswer>): Server {
  const [awaitingClient, awaitingAnswer] = [new Connections(), new Connections()];
  const server = createServer((request, response) => {
    const { socket } = request;
    awaitingClient.delete(socket);
    awaitingAnswer.add(socket);
    void answer(request).then(({ status, body, contentType = "text/plain" }) => {
      awaitingAnswer.delete(socket);
      awaitingClient.add(socket);
      response.writeHead(status, { "content-type": contentType }).end(body);
    });
  });
  // Otherwise one connection could queue any amount of work, by pipelining.
  server.maxRequestsPerSocket = 1;
  server.on("dropRequest", (_, socket: Socket) => socket.destroy());
  return server.setTimeout(IDLE_MS).on("connection", (socket) => {
    awaitingClient.add(socket);
    socket.once("close", () => {
      awaitingClient.delete(socket);
      awaitingAnswer.delete(socket);
    });
  });
}

/**
 * Answers `GET /usage?claims=UID,UID`, and likewise for `pods` and `nodes`. The API server's proxy does not say who asks, so
 * the answer names no claim or pod, and covers only objects whose UIDs the caller knows, which takes the right to read them.
 */
export async function serveUsage(
  { host, port }: ListenAddress,
  read: (question: Required<UsageQuestion>) => Promise<readonly UsageSample[]>,
): Promise<Server> {
  const server = createSharedServer(async ({ method, url = "" }) => {
    const [path, query] = url.split("?");
    if (method !== "GET" || path !== "/usage") return { status: 404, body: "try `kubectl nodealloc usage`" };
    const [claims = [], pods = [], nodes = []] = ["claims", "pods", "nodes"].map((kind) =>
      new URLSearchParams(query).get(kind)?.split(","),
    );
    if (Math.max(claims.length, pods.length) > MAX_UIDS_ASKED)
      return { status: 400, body: `ask for at most ${MAX_UIDS_ASKED} claims or pods at once` };
    return read({ claims, pods, nodes }).then(
      (samples) => ({ status: 200, body: JSON.stringify({ samples }), contentType: "application/json" }),
      (error) => ({ status: 409, body: messageOf(error) }),
    );
  });
  await once(server.listen({ port, ...(host && { host }) }), "listening");
  return server;
}
