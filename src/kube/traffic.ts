export interface ApiStats {
  /** By method and HTTP status, watches included. Code 0 stands for no answer. */
  readonly requests: readonly { readonly method: string; readonly code: number; readonly count: number }[];
  readonly watchesOpen: number;
  readonly connections: number;
  /** Bodies only. */
  readonly bytesSent: number;
  readonly bytesReceived: number;
}

/** What one client has cost the API server. */
export class Traffic {
  bytesSent = 0;
  bytesReceived = 0;
  private watchesOpen = 0;
  private readonly requests = new Map<string, { method: string; code: number; count: number }>();

  countRequest(method: string, code: number): void {
    const key = `${method} ${code}`;
    this.requests.set(key, { method, code, count: (this.requests.get(key)?.count ?? 0) + 1 });
  }

  /** Call the result when the watch has ended. */
  countWatch(): () => void {
    this.watchesOpen++;
    return () => {
      this.watchesOpen--;
    };
  }

  snapshot(connections: number): ApiStats {
    const { watchesOpen, bytesSent, bytesReceived } = this;
    return { requests: [...this.requests.values()], watchesOpen, connections, bytesSent, bytesReceived };
  }
}
