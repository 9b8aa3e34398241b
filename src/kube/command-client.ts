// How a command talks to the API server.

import { once } from "node:events";
import { Agent as HttpAgent, request as httpRequest, type IncomingMessage } from "node:http";
import { Agent as HttpsAgent, request as httpsRequest } from "node:https";
import { BlockList, isIP } from "node:net";
import { buffer } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";
import tls from "node:tls";
import { gunzipSync } from "node:zlib";
import { hasCode, invalid, messageOf } from "../support/errors.ts";
import { ApiError, errorFromResponse, hasStatus, noAnswer, unlessMissing } from "./api-error.ts";
import { type Credentials, credentialsFor, hostOf } from "./credentials.ts";
import type { Target, TargetOptions } from "./kubeconfig.ts";
import { type Query, USER_AGENT, withQuery } from "./paths.ts";
import { Backoff, DEFAULT_TIMING } from "./timing.ts";
import type { WireList } from "./wire.ts";

type Method = "GET" | "POST" | "PATCH" | "DELETE";

const PAGE_SIZE = "500";
const MAX_ATTEMPTS = 4;

/** For commands that people run. */
export class CommandClient {
  constructor(
    readonly target: Target,
    private readonly transport: CommandTransport,
    /** For each request; 0 for none. */
    private readonly timeoutMs: number,
  ) {}

  /** A client with the same credentials, whose requests wait no longer than this. */
  withTimeout(timeoutMs: number): CommandClient {
    return new CommandClient(this.target, this.transport, Math.min(this.timeoutMs || timeoutMs, timeoutMs));
  }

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

  /** Applies a JSON patch. */
  patch<T>(path: string, operations: readonly object[], query?: Query): Promise<T> {
    return this.call("PATCH", path, query, JSON.stringify(operations));
  }

  /** Deletes this very object, and not a later one of its name. One that has gone already is no failure. */
  async delete(path: string, uid: string): Promise<void> {
    await this.call("DELETE", path, {}, JSON.stringify({ preconditions: { uid } })).catch((error: unknown) => {
      if (!hasStatus(error, 404, 409)) throw error;
    });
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

  private async call<T>(method: Method, path: string, query?: Query, body?: string): Promise<T> {
    const backoff = new Backoff(DEFAULT_TIMING);
    for (let attempt = 1; ; attempt++) {
      try {
        return JSON.parse(await this.transport.send({ method, path, query, body, timeoutMs: this.timeoutMs }));
      } catch (cause) {
        if (hasStatus(cause, 429) && attempt < MAX_ATTEMPTS) await sleep(backoff.next(cause));
        else throw hasCode(cause, "invalid") ? cause : noAnswer(`${method} ${path}`, cause);
      }
    }
  }
}

interface Request {
  readonly method: Method;
  readonly path: string;
  readonly query?: Query;
  readonly body?: string;
  /** 0 for none. The time that a credential plugin takes does not count. */
  readonly timeoutMs: number;
}

/** Node.js trusts only its own list of authorities, and can read the system's from 22.15 on. */
const { getCACertificates } = tls as { getCACertificates?: (store: "default" | "system") => string[] };

/** Sends a command's requests as kubectl would: with its credentials, and through its proxy. */
export class CommandTransport {
  private readonly credentials: Credentials;
  private readonly proxy: URL | undefined;
  /** Not Node's global agent, which may follow proxy rules of its own. */
  private readonly direct: HttpAgent;
  private readonly warnings = new Set<string>();
  private renewals = 0;

  constructor(
    private readonly target: Target,
    options: TargetOptions,
    /** Gets each warning of the server once. */
    private readonly warn: (text: string) => void,
  ) {
    this.credentials = credentialsFor(target, options);
    this.proxy = proxyFor(this.credentials.server, target.cluster["proxy-url"]);
    this.direct = new (this.credentials.server.protocol === "https:" ? HttpsAgent : HttpAgent)({ keepAlive: true });
  }

  /** Returns the answer's body. After a 401 it tries once more, with renewed credentials. */
  async send(request: Request): Promise<string> {
    const renewals = this.renewals;
    try {
      return await this.exchange(request);
    } catch (error) {
      if (!hasStatus(error, 401)) throw error;
    }
    // Requests that were refused together share one renewal, which may be a login.
    if (renewals === this.renewals) {
      this.renewals++;
      this.credentials.invalidate();
    }
    return this.exchange(request);
  }

  private passOn(headers: readonly string[] = []): void {
    for (const header of headers) {
      const quoted = /^299 \S+ "(.*)"$/.exec(Buffer.from(header, "latin1").toString())?.[1];
      if (quoted && !this.warnings.has(header)) this.warn(quoted.replace(/\\(.)/g, "$1"));
      this.warnings.add(header);
    }
  }

  private async exchange(request: Request): Promise<string> {
    const { method, path, query, body, timeoutMs } = request;
    const { credentials, proxy } = this;
    const { server } = credentials;
    const [secure, identity] = await Promise.all([credentials.tls(), credentials.headers()]).catch((cause: unknown) => {
      throw invalid(`cannot get the credentials: ${messageOf(cause)}`, { cause });
    });
    secure.ca ??= getCACertificates?.("default").concat(getCACertificates("system"));
    const signal = timeoutMs > 0 ? AbortSignal.timeout(timeoutMs) : undefined;
    const outgoing = (server.protocol === "https:" ? httpsRequest : httpRequest)(server.origin, {
      ...secure,
      method,
      path: server.pathname.replace(/\/$/, "") + withQuery(path, query),
      headers: {
        accept: "application/json",
        "user-agent": USER_AGENT,
        ...(body && { "content-type": `application/json${method === "PATCH" ? "-patch+json" : ""}` }),
        ...identity,
        ...(body && { "content-length": Buffer.byteLength(body) }),
        ...(!this.target.cluster["disable-compression"] && { "accept-encoding": "gzip" }),
      },
      agent: proxy ? (await import("./proxy-agent.ts")).proxyAgent(proxy, server, secure, timeoutMs) : this.direct,
      signal,
    });
    try {
      // With a string for a body, Node.js would write the headers as UTF-8 too.
      outgoing.on("error", () => {}).end(body && Buffer.from(body));
      const [response] = (await once(outgoing, "response")) as [IncomingMessage];
      this.passOn(response.headersDistinct.warning);
      const bytes = await buffer(response);
      const text = String(response.headers["content-encoding"] === "gzip" ? gunzipSync(bytes) : bytes);
      const { statusCode = 0, headers } = response;
      if (statusCode >= 300) throw errorFromResponse(`${method} ${path}`, statusCode, text, headers["retry-after"]);
      return text;
    } catch (error) {
      if (error instanceof ApiError) throw error;
      if (signal?.aborted) throw new Error("timed out; --request-timeout sets the limit");
      // The server may close an idle connection just as it is used again.
      if (outgoing.reusedSocket && method === "GET") return this.exchange(request);
      throw proxy ? new Error(`through the proxy ${proxy.host}: ${messageOf(error)}`, { cause: error }) : error;
    }
  }
}

// Which proxy a command's requests go through. kubectl follows Go's rules, which differ from those of npm's packages.

/** `proxyUrl` is the kubeconfig's, which NO_PROXY does not affect. */
function proxyFor(server: URL, proxyUrl: string | undefined): URL | undefined {
  const variable = server.protocol === "https:" ? "HTTPS_PROXY" : "HTTP_PROXY";
  const setting = (name: string): string => process.env[name] || process.env[name.toLowerCase()] || "";
  const text = proxyUrl ?? (isExempt(server, setting("NO_PROXY")) ? "" : setting(variable));
  if (!text) return undefined;
  const url = text.includes("://") ? text : `http://${text}`;
  if (!/^(https?|socks5h?):/i.test(url) || !URL.canParse(url)) {
    // It is not quoted, since it may hold a password.
    throw invalid(`${proxyUrl ? "the kubeconfig's proxy-url" : variable} is not an http, https or socks5 URL`);
  }
  return new URL(url);
}

function isExempt(server: URL, noProxy: string): boolean {
  const host = hostOf(server);
  const port = server.port || (server.protocol === "https:" ? "443" : "80");
  if (host === "localhost") return true;
  return ["127.0.0.0/8", "::1", ...noProxy.toLowerCase().split(",")].some((padded) => {
    const entry = padded.trim();
    if (entry === "*") return true;
    const [, name = entry, onlyPort = port] = /^\[(.+)\]:(\d+)$/.exec(entry) ?? /^([^:]+):(\d+)$/.exec(entry) ?? [];
    if (!name || onlyPort !== port) return false;
    if (isIP(host)) return isInRange(host, name);
    // With a leading dot, only the names below it.
    return /^\*?\./.test(name) ? host.endsWith(name.replace("*", "")) : host === name || host.endsWith(`.${name}`);
  });
}

/** `range` is an address, with or without a prefix length. Anything else holds no address. */
function isInRange(address: string, range: string): boolean {
  const [family, bits] = isIP(address) === 4 ? (["ipv4", 32] as const) : (["ipv6", 128] as const);
  const [, network = "", length = bits] = /^([^/]+)(?:\/(\d+))?$/.exec(range) ?? [];
  if (isIP(network) !== isIP(address) || Number(length) > bits) return false;
  const ranges = new BlockList();
  ranges.addSubnet(network, Number(length), family);
  return ranges.check(address, family);
}
