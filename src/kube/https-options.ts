import { readFile } from "node:fs/promises";
import type { RequestOptions } from "node:https";
import { KubeConfig } from "@kubernetes/client-node/dist/config.js";
import type { Target } from "./kubeconfig.ts";

/** Every kind of credential and proxy that client-node knows. Costly to load, so the agent imports it only on need. */
export function httpsOptionsFor({ cluster, user }: Target): () => Promise<RequestOptions> {
  const config = new KubeConfig();
  return async () => {
    const token = user.tokenFile ? (await readFile(user.tokenFile, "utf8")).trim() : user.token;
    config.loadFromClusterAndUser(cluster, { ...user, token });
    const options: RequestOptions = {};
    await config.applyToHTTPSOptions(options);
    return options;
  };
}
