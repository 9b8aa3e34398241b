import { spawn } from "node:child_process";
import { once } from "node:events";
import { readFile } from "node:fs/promises";
import { isIP } from "node:net";
import { buffer } from "node:stream/consumers";
import { type ConnectionOptions, checkServerIdentity } from "node:tls";
import { isatty } from "node:tty";
import * as z from "zod";
import { hasCode, invalid, messageOf } from "../support/errors.ts";
import { decodeText } from "../support/text.ts";
import {
  type Cluster,
  type ExecConfig,
  findTarget,
  podTarget,
  type Target,
  type TargetOptions,
  type User,
} from "./kubeconfig.ts";

export interface Credentials {
  readonly server: URL;
  /** For a new connection. Files are read each time, so a renewed certificate is picked up. */
  tls(): Promise<ConnectionOptions>;
  headers(): Promise<Readonly<Record<string, string | string[]>>>;
  /** After a 401: the token is read, or the plugin is run, again. */
  invalidate(): void;
}

// Kubelet renews a projected token long before it expires.
const TOKEN_MAX_AGE_MS = 60_000;

/**
 * For the agent, which prefers its service account to ~/.kube/config and uses no proxy. Reads local files only.
 * Throws `invalid` for a kubeconfig that is missing or cannot be used.
 */
export async function loadCredentials(options: TargetOptions = {}): Promise<Credentials> {
  const isNamed = options.kubeconfig || options.context || process.env.KUBECONFIG;
  const target = (!isNamed && podTarget()) || findTarget(options);
  if (!target.cluster.server.startsWith("https://")) {
    throw invalid(`the kubeconfig's server ${JSON.stringify(target.cluster.server)} is not an https:// URL`);
  }
  if (target.cluster["proxy-url"]) {
    throw invalid("the agent connects to the API server directly: remove the kubeconfig's proxy-url");
  }
  return credentialsFor(target, options);
}

/** `options` are those that `target` was found with. */
export function credentialsFor(target: Target, options: TargetOptions): Credentials {
  const { cluster } = target;
  if (!/^https?:/i.test(cluster.server) || !URL.canParse(cluster.server)) {
    throw invalid(`the server ${JSON.stringify(cluster.server)} is not an https:// or http:// URL`);
  }
  const server = new URL(cluster.server);
  const impersonation = impersonationHeaders(target.user);
  // Like kubectl, this sends no secret in the clear.
  const user = server.protocol === "https:" ? target.user : {};
  if (user.token && (user.username || user.password)) throw invalid("give a token or a password, but not both");
  const name = cluster["tls-server-name"] ?? hostOf(server);
  const ca = () => bytes(cluster["certificate-authority-data"], cluster["certificate-authority"]);
  const issue = issuerFor({ ...target, user }, options, ca);

  let issued: Issued | undefined;
  let issuing: Promise<Issued> | undefined;
  const current = async (): Promise<Issued> => {
    if (issued && Date.now() < (issued.expiresAt ?? Number.POSITIVE_INFINITY)) return issued;
    // Requests start in crowds, and each would run the plugin.
    issuing ??= issue().finally(() => {
      issuing = undefined;
    });
    issued = await issuing;
    return issued;
  };
  return {
    server,
    async tls() {
      const { cert, key } = await current();
      return {
        ca: await ca(),
        cert: cert ?? (await bytes(user["client-certificate-data"], user["client-certificate"])),
        key: key ?? (await bytes(user["client-key-data"], user["client-key"])),
        rejectUnauthorized: !cluster["insecure-skip-tls-verify"],
        // An address may not be sent as the server's name, but is checked all the same.
        servername: isIP(name) ? "" : name,
        checkServerIdentity: (_, certificate) => checkServerIdentity(name, certificate),
      };
    },
    async headers() {
      const { token } = await current();
      const basic = user.username && Buffer.from(`${user.username}:${user.password ?? ""}`).toString("base64");
      const authorization = token ? `Bearer ${token.trim()}` : basic && `Basic ${basic}`;
      return { ...impersonation, ...(authorization && { authorization }) };
    },
    invalidate() {
      issued = undefined;
    },
  };
}

/** Without the brackets of an IPv6 address. */
export function hostOf(url: URL): string {
  return url.hostname.replace(/^\[|\]$/g, "");
}

async function bytes(base64: string | undefined, file: string | undefined): Promise<Buffer | undefined> {
  return base64 ? Buffer.from(base64, "base64") : file ? readFile(file) : undefined;
}

/** A plugin runs only for a user who has no other credential. */
function issuerFor(
  { cluster, user }: Target,
  options: TargetOptions,
  ca: () => Promise<Buffer | undefined>,
): () => Promise<Issued> {
  const { exec, tokenFile, "auth-provider": provider } = user;
  let { token } = user;
  if (tokenFile) {
    return async () => {
      try {
        token = decodeText(await readFile(tokenFile)).trim() || token;
        return { token, expiresAt: Date.now() + TOKEN_MAX_AGE_MS };
      } catch (error) {
        // The last token may well be good still.
        if (!token) throw error;
        return { token, expiresAt: 0 };
      }
    };
  }
  if (token || user.username) return async () => ({ token });
  if (provider) return () => renewWithKubectl(options);
  const hasCertificate = user["client-certificate"] || user["client-certificate-data"];
  return exec && !hasCertificate ? async () => runCredentialPlugin(exec, cluster, await ca()) : async () => ({});
}

function impersonationHeaders(user: User): Record<string, string | string[]> {
  const { as: name, "as-uid": uid, "as-groups": groups = [], "as-user-extra": extra = {} } = user;
  // A header is written as Latin-1, and the server reads UTF-8.
  const raw = (value: string): string => Buffer.from(value).toString("latin1");
  const details = [
    ...(uid ? [["impersonate-uid", raw(uid)]] : []),
    ...(groups.length > 0 ? [["impersonate-group", groups.map(raw)]] : []),
    ...Object.entries(extra).map(([key, values]) => [`impersonate-extra-${encodeURIComponent(key)}`, values.map(raw)]),
  ];
  if (name) return { "impersonate-user": raw(name), ...Object.fromEntries(details) };
  if (details.length > 0) throw invalid("a group or UID can be impersonated only with a user: add --as");
  return {};
}

// Credentials that another program issues: an exec plugin, or kubectl for its built-in OIDC provider.

interface Issued {
  readonly token?: string;
  readonly cert?: string;
  readonly key?: string;
  /** In milliseconds since 1970. Without it they serve until the server refuses them. */
  readonly expiresAt?: number;
}

const GROUP = "client.authentication.k8s.io";

const answerSchema = z.object({
  apiVersion: z.string().optional(),
  status: z.object({
    token: z.string().nullish(),
    clientCertificateData: z.string().nullish(),
    clientKeyData: z.string().nullish(),
    expirationTimestamp: z.string().nullish(),
  }),
});

/** The plugin writes to our standard error, and reads our terminal if its `interactiveMode` allows. */
async function runCredentialPlugin(exec: ExecConfig, cluster: Cluster, ca: Buffer | undefined): Promise<Issued> {
  const { command, apiVersion, interactiveMode } = exec;
  if (!command) throw invalid("the kubeconfig's credential plugin has no command");
  const failure = (what: string): Error => invalid(`the credential plugin ${command} ${what}`);
  if (apiVersion !== `${GROUP}/v1` && apiVersion !== `${GROUP}/v1beta1`) {
    throw failure(`needs the apiVersion ${GROUP}/v1 or v1beta1 in the kubeconfig`);
  }
  const interactive = interactiveMode !== "Never" && isatty(0);
  if (interactiveMode === "Always" && !interactive) throw failure("needs a terminal, and standard input is not one");
  const spec = { interactive, cluster: exec.provideClusterInfo ? clusterInfo(cluster, ca) : undefined };
  const env = {
    ...process.env,
    ...Object.fromEntries(exec.env?.map(({ name, value = "" }) => [name, value]) ?? []),
    KUBERNETES_EXEC_INFO: JSON.stringify({ kind: "ExecCredential", apiVersion, spec }),
  };
  const output = await outputOf(command, exec.args ?? [], env, interactive).catch((error: unknown) => {
    const hint = exec.installHint ? `\n${exec.installHint}` : "";
    throw failure(hasCode(error, "ENOENT") ? `was not found${hint}` : `failed: ${messageOf(error)}`);
  });
  const answer = answerSchema.safeParse(parseSecret(output)).data;
  if (!answer) throw failure("did not print an ExecCredential with a status");
  if ((answer.apiVersion ?? apiVersion) !== apiVersion) {
    throw failure(`answered as ${answer.apiVersion}, and the kubeconfig expects ${apiVersion}`);
  }
  const { token, clientCertificateData: cert, clientKeyData: key, expirationTimestamp } = answer.status;
  if (!cert !== !key || !(token || cert)) throw failure("gave neither a token nor a certificate with its key");
  // Go writes an unset time as the year 1.
  const expiry = Date.parse(expirationTimestamp ?? "");
  return { token: token || undefined, ...(cert && key && { cert, key }), ...(expiry > 0 && { expiresAt: expiry }) };
}

function clusterInfo({ extensions, ...cluster }: Cluster, ca: Buffer | undefined): object {
  return {
    ...cluster,
    "certificate-authority": undefined,
    "certificate-authority-data": ca?.toString("base64"),
    config: extensions?.find(({ name }) => name === `${GROUP}/exec`)?.extension ?? null,
  };
}

// kubectl renews an ID token this long before it expires.
const OIDC_MARGIN_MS = 10_000;

/**
 * The ID token of an `auth-provider`. Renewing it may use up the refresh token, so that is left to kubectl, which
 * stores the new one in the kubeconfig.
 */
async function renewWithKubectl(options: TargetOptions): Promise<Issued> {
  const stored = (): Required<Pick<Issued, "token" | "expiresAt">> => {
    const { name, config } = findTarget(options).user["auth-provider"] ?? {};
    if (name !== "oidc") throw invalid(`kubectl no longer has the auth-provider ${name}: use its credential plugin`);
    const token = config?.["id-token"] ?? "";
    const claims = parseSecret(Buffer.from(token.split(".")[1] ?? "", "base64url")) as { exp?: number } | undefined;
    return { token, expiresAt: (claims?.exp ?? 0) * 1000 - OIDC_MARGIN_MS };
  };
  if (stored().expiresAt > Date.now()) return stored();
  const flags = (["kubeconfig", "context", "cluster", "user", "server"] as const).flatMap((name) =>
    options[name] ? `--${name}=${options[name]}` : [],
  );
  await outputOf("kubectl", [...flags, "get", "--raw=/version"], process.env, false).catch((error: unknown) => {
    throw invalid(`the OIDC token has expired, and kubectl did not renew it: ${messageOf(error)}`);
  });
  return stored();
}

async function outputOf(command: string, args: string[], env: NodeJS.ProcessEnv, withInput: boolean): Promise<Buffer> {
  const child = spawn(command, args, { env, stdio: [withInput ? "inherit" : "ignore", "pipe", "inherit"] });
  const [output, [code, signal]] = await Promise.all([buffer(child.stdout), once(child, "close")]);
  if (code !== 0) throw new Error(signal ? `it was ended by ${signal}` : `its exit status was ${code}`);
  return output;
}

/** A syntax error would quote the secret. */
function parseSecret(json: Buffer): unknown {
  try {
    return JSON.parse(decodeText(json));
  } catch {
    return undefined;
  }
}
