import { readFile } from "node:fs/promises";
import type { RequestOptions } from "node:https";
import type { ConnectionOptions } from "node:tls";
import { invalid } from "../support/errors.ts";
import { findTarget, type Target, type TargetOptions } from "./kubeconfig.ts";

export interface Credentials {
  readonly server: URL;
  /** For a new connection. Files are read each time, so a renewed certificate is picked up. */
  tls(): Promise<ConnectionOptions>;
  headers(): Promise<Readonly<Record<string, string>>>;
  /** After a 401: the next `headers` reads the token again. */
  invalidate(): void;
}

// Kubelet renews a projected token long before it expires.
const TOKEN_MAX_AGE_MS = 60_000;

/** Reads local files only. Throws `invalid` for a kubeconfig that is missing or cannot be used. */
export async function loadCredentials(options: TargetOptions = {}): Promise<Credentials> {
  const target = findTarget(options);
  const { server, proxyUrl } = target.cluster;
  if (!server.startsWith("https://") || !URL.canParse(server)) {
    throw invalid(`the kubeconfig's server ${JSON.stringify(server)} is not an https:// URL`);
  }
  if (proxyUrl) {
    throw invalid("the agent connects to the API server directly: remove the kubeconfig's proxy-url");
  }
  const { exec, authProvider, username } = target.user;
  return exec || authProvider || username ? pluginCredentials(target) : fileCredentials(target);
}

/** Tokens and certificates need none of client-node's KubeConfig, which costs 14 MiB to load. */
function fileCredentials({ cluster, user }: Target): Credentials {
  const bytes = async (file?: string, data?: string): Promise<Buffer | undefined> =>
    file ? readFile(file) : data ? Buffer.from(data, "base64") : undefined;
  let token = user.token;
  let readAt = Number.NEGATIVE_INFINITY;
  return {
    server: new URL(cluster.server),
    tls: async () => ({
      ca: await bytes(cluster.caFile, cluster.caData),
      cert: await bytes(user.certFile, user.certData),
      key: await bytes(user.keyFile, user.keyData),
      rejectUnauthorized: !cluster.skipTLSVerify,
      ...(cluster.tlsServerName && { servername: cluster.tlsServerName }),
    }),
    async headers() {
      if (user.tokenFile && performance.now() - readAt > TOKEN_MAX_AGE_MS) {
        try {
          token = (await readFile(user.tokenFile, "utf8")).trim() || token;
          readAt = performance.now();
        } catch (error) {
          // The last token may well be good still.
          if (!token) throw error;
        }
      }
      return {
        ...(token && { authorization: `Bearer ${token.trim()}` }),
        ...(user.impersonateUser && { "impersonate-user": user.impersonateUser }),
      };
    },
    invalidate() {
      readAt = Number.NEGATIVE_INFINITY;
    },
  };
}

async function pluginCredentials(target: Target): Promise<Credentials> {
  const { httpsOptionsFor } = await import("./client-node.ts");
  let resolve = httpsOptionsFor(target);
  let running: Promise<RequestOptions> | undefined;
  // Watches start in crowds, and each would run the plugin.
  const shared = (): Promise<RequestOptions> => {
    running ??= resolve().finally(() => {
      running = undefined;
    });
    return running;
  };
  return {
    server: new URL(target.cluster.server),
    async tls() {
      const { ca, cert, key, servername } = await shared();
      return { ca, cert, key, rejectUnauthorized: !target.cluster.skipTLSVerify, ...(servername && { servername }) };
    },
    async headers() {
      const { headers, auth } = await shared();
      return { ...(headers as Record<string, string>), ...(auth && { authorization: `Basic ${btoa(auth)}` }) };
    },
    invalidate() {
      resolve = httpsOptionsFor(target);
    },
  };
}
