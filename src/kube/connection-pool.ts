import { Connection } from "./connection.ts";
import type { Credentials } from "./credentials.ts";
import type { Timing } from "./timing.ts";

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
