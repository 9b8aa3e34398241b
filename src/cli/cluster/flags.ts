import { type Command, InvalidArgumentError, Option } from "commander";
import type { TargetOptions } from "../../kube/kubeconfig.ts";
import { millisecondsIn } from "../../support/clock.ts";
import type { Format } from "../shared/output.ts";
import { repeated } from "../shared/run-program.ts";

export interface ClusterFlags extends TargetOptions {
  /** In milliseconds. */
  readonly requestTimeout: number;
  readonly output?: Format;
}

export function parseTimeout(text: string): number {
  // Seconds, or Go's form.
  const duration = /^[\d.]+$/.test(text) ? `${text}s` : text;
  if (!/^(\d{1,6}(\.\d+)?(ms|s|m|h))+$/.test(duration)) {
    throw new InvalidArgumentError("Expected a time such as 30s or 1m30s, or 0 for no limit.");
  }
  return Math.min(Math.ceil(millisecondsIn(duration)), 2 ** 31 - 1);
}

/** kubectl's flags for reaching a cluster, with kubectl's meanings. */
export function addClusterFlags(command: Command, formats: readonly Format[]): Command {
  return command
    .addOption(new Option("-o, --output <format>", "the output format").choices(formats))
    .optionsGroup("Reaching the cluster:")
    .option("--kubeconfig <file>", "the kubeconfig (default: $KUBECONFIG, or ~/.kube/config)")
    .option("--context <name>", "the kubeconfig's context to use")
    .option("--cluster <name>", "the kubeconfig's cluster to use")
    .option("--user <name>", "the kubeconfig's user to use")
    .option("-s, --server <url>", "the API server's address")
    .option("--token <token>", "a bearer token")
    .option("--client-certificate <file>", "a client certificate")
    .option("--client-key <file>", "its key")
    .option("--username <name>", "a user name for basic authentication")
    .option("--password <password>", "its password")
    .option("--as <user>", "a user to impersonate")
    .option("--as-group <group>", "a group to impersonate; may be repeated", repeated)
    .option("--as-uid <uid>", "a UID to impersonate")
    .option("--certificate-authority <file>", "the certificate to verify the server with")
    .option("--insecure-skip-tls-verify", "do not verify the server's certificate")
    .option("--tls-server-name <name>", "the name to expect in the server's certificate")
    .option("--disable-compression", "do not ask for compressed answers")
    .addOption(new Option("--cache-dir <path>", "accepted as kubectl's is; nothing is cached").hideHelp())
    .addOption(
      new Option("--request-timeout <time>", "the limit for each request; 0 for none")
        .default(60_000, "1m")
        .argParser(parseTimeout),
    )
    .optionsGroup("Options:");
}
