import { type ClientHttp2Session, type ClientHttp2Stream, connect, type OutgoingHttpHeaders } from "node:http2";
import { isIP } from "node:net";
import { type ConnectionOptions, connect as connectTls, type TLSSocket } from "node:tls";
import { type Credentials, hostOf } from "./credentials.ts";
import type { Timing } from "./timing.ts";

// The server counts a stream until it has seen our reset, so its limit is not used in full.
const USABLE_SHARE_OF_STREAMS = 0.9;
const MAX_STREAMS = 250;

/** One HTTP/2 connection that finds out for itself when it is dead. */
export class Connection {
  /** Resolves once the server has stated its stream limit. */
  readonly ready: Promise<void>;
  private readonly socket: TLSSocket;
  private readonly session: ClientHttp2Session;
  private streams = 0;
  private limit = 0;
  private retired = false;
  private timer: NodeJS.Timeout;

  constructor(server: URL, tls: ConnectionOptions, timing: Timing, onClose: () => void) {
    const host = hostOf(server);
    // The socket is ours because a session ends its own politely, which a dead peer can hold up for minutes.
    this.socket = connectTls({
      host,
      port: Number(server.port || 443),
      ALPNProtocols: ["h2"],
      ...(isIP(host) === 0 && { servername: host }),
      ...tls,
    });
    this.session = connect(server.origin, { createConnection: () => this.socket });
    this.timer = setTimeout(() => this.destroy(new Error(`no connection to ${server.host} in time`)), timing.connectMs);
    this.ready = new Promise((resolve, reject) => {
      this.socket.once("secureConnect", () => {
        if (this.socket.alpnProtocol !== "h2") this.destroy(new Error(`${server.host} does not speak HTTP/2`));
      });
      this.session.on("remoteSettings", ({ maxConcurrentStreams = MAX_STREAMS }) => {
        if (this.limit === 0) this.startPinging(timing.pingMs);
        this.limit = Math.max(1, Math.min(Math.floor(maxConcurrentStreams * USABLE_SHARE_OF_STREAMS), MAX_STREAMS));
        resolve();
      });
      const end = (error?: unknown): void => {
        reject(error instanceof Error ? error : new Error(`${server.host} closed the connection`));
        this.destroy();
      };
      this.session.on("error", end).on("close", end);
      this.socket.on("error", end).once("close", () => {
        end();
        onClose();
      });
    });
    this.session.on("goaway", () => this.retire());
  }

  get usable(): boolean {
    return !this.retired && !this.session.closed && !this.session.destroyed;
  }

  get hasRoom(): boolean {
    return this.usable && this.streams < this.limit;
  }

  open(headers: OutgoingHttpHeaders, body: string | Buffer | undefined): ClientHttp2Stream {
    const stream = this.session.request(headers, { endStream: body === undefined });
    this.streams++;
    stream.once("close", () => {
      if (--this.streams === 0 && this.retired) this.destroy();
    });
    if (body !== undefined) stream.end(body);
    return stream;
  }

  /** Takes no more streams, and closes when the last has ended. */
  retire(): void {
    this.retired = true;
    if (this.streams === 0) this.destroy();
  }

  destroy(error?: Error): void {
    clearTimeout(this.timer);
    if (!this.session.destroyed) this.session.destroy(error);
    // Not at once: this may run inside the session's own read of the socket.
    setImmediate(() => this.socket.destroy());
  }

  private startPinging(intervalMs: number): void {
    clearTimeout(this.timer);
    let answered = true;
    this.timer = setInterval(() => {
      if (!answered) return this.destroy(new Error("the connection stopped answering pings"));
      answered = false;
      if (this.session.destroyed) return;
      // A session that is draining after GOAWAY cancels pings; its streams have bounds of their own.
      this.session.ping(() => {
        answered = true;
      });
    }, intervalMs);
  }
}

export interface PoolOptions {
  readonly credentials: Credentials;
  readonly timing: Timing;
  /** Open another connection when all are full. Otherwise requests queue on the one. */
  readonly grows: boolean;
  /** For this long after a failed dial, callers get that failure and cause no new dial. */
  readonly redialMs: number;
  /** A connection was made after one had been lost, so the server may be another or have restarted. */
  readonly onReconnect?: () => void;
}

/** Connections to the API server, dialled on need and one at a time. */
export class ConnectionPool {
  private readonly connections = new Set<Connection>();
  private dialling: Promise<void> | undefined;
  private failed: { error: unknown; until: number } | undefined;
  private lostOne = false;
  private closed = false;

  constructor(private readonly options: PoolOptions) {}

  get size(): number {
    return this.connections.size;
  }

  /** A connection that has room now; use it before the next `await`. */
  available(): Connection | undefined {
    for (const connection of this.connections) {
      if (this.options.grows ? connection.hasRoom : connection.usable && !this.dialling) return connection;
    }
    return undefined;
  }

  /** Adds a connection, or joins the attempt that is under way. */
  dial(): Promise<void> {
    if (this.failed && performance.now() < this.failed.until) return Promise.reject(this.failed.error);
    this.dialling ??= this.connect()
      .catch((error: unknown) => {
        this.failed = { error, until: performance.now() + this.options.redialMs };
        throw error;
      })
      .finally(() => {
        this.dialling = undefined;
      });
    return this.dialling;
  }

  close(): void {
    this.closed = true;
    for (const connection of this.connections) connection.destroy();
  }

  private async connect(): Promise<void> {
    const { credentials, timing, onReconnect } = this.options;
    const tls = await credentials.tls();
    if (this.closed) throw new Error("the client has been closed");
    const connection = new Connection(credentials.server, tls, timing, () => {
      this.connections.delete(connection);
      this.lostOne = true;
    });
    this.connections.add(connection);
    await connection.ready;
    if (!connection.usable) throw new Error(`${credentials.server.host} is turning connections away`);
    if (this.lostOne) onReconnect?.();
    this.lostOne = false;
  }
}
