import { existsSync } from "node:fs";
import { join } from "node:path";
import { fail, pass, type Result, skip, warn } from "../../model/check.ts";
import { REASONS } from "../../model/reasons.ts";
import { RESOURCES } from "../../resources/registry.ts";
import { probeRuntime } from "../../runtime/nri/probe.ts";
import { loadStateBytes } from "../../state-files/load.ts";
import { readStateFile } from "../../state-files/read.ts";
import { FILE_NAMES } from "../../state-files/reading.ts";
import { hasCode, messageOf } from "../../support/errors.ts";
import { checkCdi } from "./cdi.ts";
import { type Mode, type NamedResult, runChecks } from "./check.ts";

export interface NodeFlags {
  readonly kubeletDir: string;
  readonly cdiDir: string;
  readonly sysfsDir: string;
  readonly nriSocket: string;
  readonly criSocket?: string;
  readonly only?: "cluster" | "node";
}

export async function checkNode(flags: NodeFlags, mode: Mode): Promise<NamedResult[]> {
  if (!existsSync(flags.kubeletDir)) {
    const message = `${flags.kubeletDir} does not exist, so this machine was not checked as a node`;
    const fix = "Run this on a node as root, with --kubelet-dir if kubelet's root is elsewhere.";
    return [{ check: "node", ...(flags.only === "node" ? fail(message, fix) : skip(`${message}. ${fix}`)) }];
  }
  return runChecks({
    kubelet: () => checkKubelet(flags.kubeletDir, mode),
    ...(mode === "manage" && {
      cdi: () => checkCdi(flags.cdiDir, flags.criSocket),
      nri: () => checkNri(flags.nriSocket),
      ...Object.fromEntries(RESOURCES.flatMap((resource) => Object.entries(resource.nodeChecks(flags)))),
    }),
  });
}

async function checkKubelet(directory: string, mode: Mode): Promise<Result[]> {
  const files = await Promise.all(
    (["memory", "cpu", "dra"] as const).map((kind) => checkStateFile(directory, kind, mode)),
  );
  const found = files.flatMap((result) => result ?? []);
  return found.length > 0
    ? found
    : [
        fail(
          `${directory} holds none of kubelet's state files`,
          "Set --kubelet-dir, and the chart's kubeletDir, to kubelet's --root-dir.",
        ),
      ];
}

async function checkStateFile(
  directory: string,
  kind: "memory" | "cpu" | "dra",
  mode: Mode,
): Promise<Result | undefined> {
  const path = join(directory, FILE_NAMES[kind]);
  const repair = `See \`nodealloc checkpoint verify ${path}\`; \`repair\` fixes it while kubelet is stopped.`;
  try {
    const reading = readStateFile(await loadStateBytes(path), kind);
    if (reading.status !== "readable")
      return (reading.status === "damaged" ? fail : warn)(`${path} is ${reading.status}: ${reading.cause}`, repair);
    if (reading.checksum === "mismatch")
      return fail(`${path} fails its checksum, so kubelet will not start again`, repair);
    const { state } = reading;
    if (state.kind === "dra") return pass(`claims in the DRA manager's state: ${state.claims.length}`);
    const objections = RESOURCES.flatMap(
      (resource) => resource.checkKubeletPolicy?.(kind === "cpu" ? "cpu" : "memory", state.policy) ?? [],
    );
    const usual = pass(`the ${kind === "cpu" ? "CPU" : "memory"} manager's policy is ${state.policy}`);
    return mode === "manage" ? (objections[0] ?? usual) : usual;
  } catch (error) {
    if (hasCode(error, "ENOENT")) return undefined;
    return fail(`cannot read ${path}: ${messageOf(error)}`, "Run this as root.");
  }
}

async function checkNri(socket: string): Promise<Result> {
  try {
    const { runtime } = await probeRuntime(socket);
    return pass(`${runtime.name} ${runtime.version} answers at ${socket}`);
  } catch (error) {
    // The runtime's errors are a cause, and then advice.
    const [cause = "", ...advice] = messageOf(error).split(/\. (?=[A-Z])/);
    const hasOwnFix = /^(Turn|Run|See) /.test(advice[0] ?? "");
    return hasOwnFix ? fail(cause, `${advice.join(". ")}.`) : fail(messageOf(error), REASONS.NriUnavailable.remedy);
  }
}
