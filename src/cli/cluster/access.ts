import { CommandClient, CommandTransport } from "../../kube/command-client.ts";
import { findTarget, type TargetOptions } from "../../kube/kubeconfig.ts";
import { remark } from "../shared/output.ts";

/** Reads local files only; the first request is the first contact. */
export function connect(flags: TargetOptions & { readonly requestTimeout: number }): CommandClient {
  const target = findTarget(flags);
  const transport = new CommandTransport(target, flags, (text) => remark(`Warning: ${text}`));
  return new CommandClient(target, transport, flags.requestTimeout);
}
