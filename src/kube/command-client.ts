import type { IncomingMessage } from "node:http";
import { request as httpRequest } from "node:http";
import { request as httpsRequest, type RequestOptions } from "node:https";
import { buffer } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";
import { gunzipSync } from "node:zlib";
import { errorFromResponse, hasStatus, noAnswer, unlessMissing } from "./api-error.ts";
import { Backoff } from "./backoff.ts";
import { httpsOptionsFor } from "./https-options.ts";
import type { Target } from "./kubeconfig.ts";
import { type Query, USER_AGENT, withQuery } from "./paths.ts";
import { DEFAULT_TIMING } from "./timing.ts";
import type { WireList } from "./wire.ts";

export interface CommandClientOptions {
  /** For each request; 0 for none. */
  readonly timeoutMs: number;
  readonly impersonateGroups?: readonly string[];
}

const PAGE_SIZE = "500";
const MAX_ATTEMPTS = 4;

/**
 * For commands that people run. Unlike the agent's client it speaks HTTP/1.1, since a workstation often reaches its
 * cluster through a proxy or gateway.
 */
export class CommandClient {
  private credentials: Promise<RequestOptions> | undefined;

  constructor(
    readonly target: Target,
    private readonly options: CommandClientOptions,
  ) {}

  get<T>(path: string, query?: Query): Promise<T> {
    return this.call("GET", path, query);
  }

  /** `undefined` only when the server says that this object does not exist. */
  find<T>(path: string): Promise<T | undefined> {
    return unlessMissing(this.get<T>(path));
  }

  post<T>(path: string, body: object, query?: Query): Promise<T> {
    return this.call("POST", path, query, JSON.stringify(body));
  }

  /** Reads in pages, and keeps only what `pick` returns for each object. */
  async list<Raw, Kept = Raw>(path: string, query: Query = {}, pick?: (raw: Raw) => Kept | undefined): Promise<Kept[]> {
    const kept: Kept[] = [];
    let next: string | undefined;
    do {
      const page = await this.get<WireList<Raw>>(path, { ...query, limit: PAGE_SIZE, continue: next });
      for (const raw of page.items) {
        const item = pick ? pick(raw) : (raw as unknown as Kept);
        if (item !== undefined) kept.push(item);
      }
      next = page.metadata.continue || undefined;
    } while (next);
    return kept;
  }

  private async call<T>(method: string, path: string, query?: Query, body?: string): Promise<T> {
    const backoff = new Backoff(DEFAULT_TIMING);
    for (let attempt = 1; ; attempt++) {
      try {
        return JSON.parse(await this.exchange(method, path, query, body));
      } catch (cause) {
        if (hasStatus(cause, 429) && attempt < MAX_ATTEMPTS) await sleep(backoff.next(cause));
        else throw noAnswer(`${method} ${path}`, cause);
      }
    }
  }

  private async exchange(method: string, path: string, query?: Query, body?: string): Promise<string> {
    const { timeoutMs, impersonateGroups = [] } = this.options;
    const { server } = this.target.cluster;
    const plain = server.startsWith("http:");
    // client-node allows a plain server, such as `kubectl proxy`, only when told not to verify it.
    const cluster = { ...this.target.cluster, ...(plain && { skipTLSVerify: true }) };
    this.credentials ??= httpsOptionsFor({ ...this.target, cluster })();
    const credentials = await this.credentials;
    const headers = {
      ...credentials.headers,
      ...(impersonateGroups.length > 0 && { "impersonate-group": [...impersonateGroups] }),
      ...(body && { "content-type": "application/json" }),
      accept: "application/json",
      "accept-encoding": "gzip",
      "user-agent": USER_AGENT,
    };
    const signal = timeoutMs > 0 ? AbortSignal.timeout(timeoutMs) : undefined;
    try {
      const response = await new Promise<IncomingMessage>((resolve, reject) => {
        const send = plain ? httpRequest : httpsRequest;
        send(server + withQuery(path, query), { ...credentials, method, headers, signal }, resolve)
          .on("error", reject)
          .end(body);
      });
      const bytes = await buffer(response);
      const text = (response.headers["content-encoding"] === "gzip" ? gunzipSync(bytes) : bytes).toString();
      const status = response.statusCode ?? 0;
      if (status >= 300) throw errorFromResponse(`${method} ${path}`, status, text, response.headers["retry-after"]);
      return text;
    } catch (error) {
      throw signal?.aborted ? new Error("timed out; --request-timeout sets the limit") : error;
    }
  }
}
