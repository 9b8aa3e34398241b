import { existsSync, readFileSync } from "node:fs";
import { isIPv6 } from "node:net";
import { homedir } from "node:os";
import path from "node:path";
// The package's index and its KubeConfig class load the generated clients; this module is only the parser.
import {
  type Cluster,
  type Context,
  newClusters,
  newContexts,
  newUsers,
  type User,
} from "@kubernetes/client-node/dist/config_types.js";
import { load } from "js-yaml";
import { invalid, messageOf } from "../support/errors.ts";
import { decodeText } from "../support/text.ts";

const SERVICE_ACCOUNT_DIR = "/var/run/secrets/kubernetes.io/serviceaccount";

/** client-node does not read kubeconfig's `tokenFile`. */
type Identity = User & { readonly tokenFile?: string };

/** Which server to talk to, and as whom. Paths are absolute. */
export interface Target {
  readonly cluster: Cluster;
  readonly user: Identity;
  readonly namespace?: string;
}

export interface TargetOptions {
  /** Default: $KUBECONFIG, then the pod's service account, then ~/.kube/config. */
  readonly kubeconfig?: string;
  /** The names of kubeconfig entries, in place of the current ones. */
  readonly context?: string;
  readonly cluster?: string;
  readonly user?: string;
}

interface Kubeconfig {
  readonly current?: string;
  readonly clusters: readonly Cluster[];
  readonly users: readonly Identity[];
  readonly contexts: readonly Context[];
}

export function findTarget(options: TargetOptions = {}, env: NodeJS.ProcessEnv = process.env): Target {
  if (options.kubeconfig) return select([options.kubeconfig], options);
  const listed = (env.KUBECONFIG ?? "").split(path.delimiter).filter(Boolean);
  if (listed.length > 0) {
    const present = listed.filter((file) => existsSync(file));
    return select(present.length > 0 ? present : listed, options);
  }
  const tokenFile = `${SERVICE_ACCOUNT_DIR}/token`;
  const host = env.KUBERNETES_SERVICE_HOST;
  if (host && !options.context && existsSync(tokenFile)) {
    const server = `https://${isIPv6(host) ? `[${host}]` : host}:${env.KUBERNETES_SERVICE_PORT ?? 443}`;
    return {
      cluster: { name: "in-cluster", server, caFile: `${SERVICE_ACCOUNT_DIR}/ca.crt`, skipTLSVerify: false },
      user: { name: "service-account", tokenFile },
    };
  }
  const usual = path.join(env.HOME ?? homedir(), ".kube", "config");
  if (existsSync(usual)) return select([usual], options);
  throw invalid(
    `no credentials for the API server: there is no service account token and no ${usual}; pass --kubeconfig`,
  );
}

/** As in kubectl, the first file to define a name wins. */
function select(files: readonly string[], options: TargetOptions): Target {
  const configs = files.map(read);
  const named = <T extends { name: string }>(kind: string, entries: T[], name: string | undefined): T => {
    const entry = entries.find((candidate) => candidate.name === name);
    if (entry) return entry;
    const missing = name ? `${kind} named ${JSON.stringify(name)}` : "current-context";
    throw invalid(`kubeconfig ${files.join(path.delimiter)} has no ${missing}`);
  };
  const contexts = configs.flatMap((config) => config.contexts);
  const clusters = configs.flatMap((config) => config.clusters);
  const users = configs.flatMap((config) => config.users);
  const context = named("context", contexts, options.context ?? configs.find((config) => config.current)?.current);
  const userName = options.user ?? context.user;
  return {
    cluster: named("cluster", clusters, options.cluster ?? context.cluster),
    user: userName ? named("user", users, userName) : { name: "anonymous" },
    namespace: context.namespace,
  };
}

function read(file: string): Kubeconfig {
  const absolute = (name?: string): string | undefined => (name ? path.resolve(path.dirname(file), name) : undefined);
  try {
    const raw = (load(decodeText(readFileSync(file))) ?? {}) as {
      "current-context"?: string;
      clusters?: unknown;
      contexts?: unknown;
      users?: { user?: { tokenFile?: string } }[];
    };
    return {
      current: raw["current-context"],
      contexts: newContexts(raw.contexts),
      clusters: newClusters(raw.clusters).map((cluster) => ({ ...cluster, caFile: absolute(cluster.caFile) })),
      users: newUsers(raw.users).map((user, index) => ({
        ...user,
        certFile: absolute(user.certFile),
        keyFile: absolute(user.keyFile),
        tokenFile: absolute(raw.users?.[index]?.user?.tokenFile),
      })),
    };
  } catch (cause) {
    // A YAML error goes on to quote the file, which holds secrets.
    throw invalid(`cannot read kubeconfig ${file}: ${messageOf(cause).split("\n")[0]}`);
  }
}
