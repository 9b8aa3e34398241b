import { existsSync } from "node:fs";
import { mkdtemp, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join, resolve } from "node:path";
import { Client, credentials, type ServiceError } from "@grpc/grpc-js";
import type { NodePaths } from "../../agent/options.ts";
import { NO_AGENT } from "../../agent/resources.ts";
import { RuntimeService } from "../../generated/cri_pb.ts";
import { fail, pass, type Result, skip, warn } from "../../model/check.ts";
import type { Inventory } from "../../model/device.ts";
import { REASONS } from "../../model/reasons.ts";
import type { ResourceEnvironment } from "../../model/resource-definition.ts";
import { RESOURCES } from "../../resources/registry.ts";
import { probeRuntime } from "../../runtime/nri/client.ts";
import { loadStateBytes } from "../../state-files/load.ts";
import { readStateFile } from "../../state-files/read.ts";
import { FILE_NAMES } from "../../state-files/reading.ts";
import type { KubeletKind } from "../../state-files/verify/kubelet-readers.ts";
import { nodeOffers } from "../../status/offers.ts";
import { hasCode, messageOf, NodeallocError } from "../../support/errors.ts";
import { callUnary } from "../../support/grpc.ts";
import { type Mode, type NamedResult, runChecks } from "./check.ts";
import { judgeOffers, OFFERS_CHECK } from "./offer-checks.ts";

export interface NodeFlags extends Omit<NodePaths, "stateDir"> {
  readonly criSocket?: string;
  readonly only?: "cluster" | "node";
}

/** `hasOffers`: the agents have said what they guarantee, and they know their own settings. */
export async function checkNode(flags: NodeFlags, mode: Mode, hasOffers = false): Promise<NamedResult[]> {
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
      ...(!hasOffers && { [OFFERS_CHECK]: () => previewOffers(flags) }),
    }),
  });
}

async function checkKubelet(directory: string, mode: Mode): Promise<Result[]> {
  const kinds = ["memory", "cpu", "dra"] as const;
  const found = (await Promise.all(kinds.map((kind) => checkStateFile(directory, kind, mode)))).flat();
  if (found.length > 0) return found;
  return [fail(`${directory} holds none of kubelet's state files`, REASONS.NoStateFiles.remedy)];
}

async function checkStateFile(directory: string, kind: KubeletKind, mode: Mode): Promise<Result | []> {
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
    const manager = kind === "cpu" ? "cpu" : "memory";
    const objections = RESOURCES.flatMap((resource) => resource.checkKubeletPolicy?.(manager, state.policy) ?? []);
    const usual = pass(`the ${kind === "cpu" ? "CPU" : "memory"} manager's policy is ${state.policy}`);
    return mode === "manage" ? (objections[0] ?? usual) : usual;
  } catch (error) {
    if (hasCode(error, "ENOENT")) return [];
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

const USUAL_SOCKETS = ["/run/containerd/containerd.sock", "/run/k3s/containerd/containerd.sock", "/run/crio/crio.sock"];

/** Asks the running runtime, whose configuration may come from any file or from none. */
async function checkCdi(cdiDir: string, criSocket: string | undefined): Promise<Result> {
  const socket = criSocket ?? USUAL_SOCKETS.find((path) => existsSync(path));
  const elsewhere = "run this on the host, with --cri-socket if it is in an unusual place";
  if (!socket) return skip(`there is no CRI socket here to ask; ${elsewhere}`);
  return judgeCdi(JSON.parse((await readRuntimeInfo(socket)).config ?? "{}"), cdiDir);
}

export function judgeCdi(config: { enableCDI?: boolean; cdiSpecDirs?: string[] | null }, cdiDir: string): Result {
  if (config.enableCDI === false) {
    const fix = 'Set enable_cdi = true under [plugins."io.containerd.grpc.v1.cri"] and restart containerd.';
    return fail("containerd has CDI off", fix);
  }
  if (!config.cdiSpecDirs) return skip("the runtime does not state its CDI settings; CRI-O always has CDI on");
  const canonical = (path: string): string => resolve(path).replace(/^\/var\/run(?=\/|$)/, "/run");
  return config.cdiSpecDirs.map(canonical).includes(canonical(cdiDir))
    ? pass(`containerd has CDI on, and reads ${cdiDir}`)
    : fail(
        `containerd reads CDI files from ${config.cdiSpecDirs.join(" and ")}, not from ${cdiDir}`,
        "Set --cdi-dir, and the chart's cdiDir, to one of those.",
      );
}

const DEADLINE_MS = 10_000;

/** What the runtime tells of itself when asked for a verbose status, as JSON texts by topic. */
async function readRuntimeInfo(socket: string): Promise<Record<string, string>> {
  const client = new Client(`unix:${socket}`, credentials.createInsecure(), { "grpc.enable_http_proxy": 0 });
  try {
    return (await callUnary(client, RuntimeService.method.status, { verbose: true }, { timeoutMs: DEADLINE_MS })).info;
  } catch (error) {
    const { details } = error as ServiceError;
    throw new NodeallocError("unavailable", `the container runtime does not answer at ${socket}: ${details}`);
  } finally {
    client.close();
  }
}

// What an agent with the default settings would offer on this node. It is for a node whose own agent cannot be asked.

/** A file that cannot be read is another check's to report. */
async function hasStaticPolicy(kubeletDir: string, kind: "cpu" | "memory"): Promise<boolean> {
  const bytes = await loadStateBytes(join(kubeletDir, FILE_NAMES[kind])).catch(() => undefined);
  const reading = bytes && readStateFile(bytes, kind);
  return reading?.status === "readable" && "policy" in reading.state && /^static$/i.test(reading.state.policy);
}

export async function previewOffers({ kubeletDir, sysfsDir }: NodeFlags): Promise<Result[]> {
  const [ownsCpus, ownsMemory] = [
    await hasStaticPolicy(kubeletDir, "cpu"),
    await hasStaticPolicy(kubeletDir, "memory"),
  ];
  const environment: ResourceEnvironment = {
    ...NO_AGENT,
    sysfsDir,
    // For the caches of a scan, which must not get among an agent's.
    stateDir: await mkdtemp(join(tmpdir(), "nodealloc-doctor-")),
    enforcement: "required",
    kubeletOwnsCpus: () => ownsCpus,
    kubeletOwnsMemory: () => ownsMemory,
  };
  const inventories = new Map<string, Inventory>();
  const unknown: Result[] = [];
  for (const resource of RESOURCES) {
    try {
      const settings = resource.settings.parse(undefined);
      const scan =
        resource.preview?.(settings, environment) ??
        resource.create(settings, environment).discover({ claims: () => [], claimsOn: () => [], pods: () => [] });
      inventories.set(resource.name, await scan);
    } catch (error) {
      unknown.push(skip(`${resource.name} cannot be judged from here: ${messageOf(error)}`));
    }
  }
  await rm(environment.stateDir, { recursive: true });
  return [...judgeOffers(new Map([["this node with the default settings", nodeOffers(inventories)]])), ...unknown];
}
