import { hasStatus } from "../../kube/api-error.ts";
import {
  ADMISSION_BINDINGS,
  ADMISSION_POLICIES,
  DRA_API,
  NODE_ALLOCATION_VERSION,
  objectPath,
  SLICES,
} from "../../kube/paths.ts";
import {
  gateProbe,
  isConsumable,
  mayHaveSchedulerBug,
  type ServerVersion,
  SINGLE_DEVICE_POLICY,
} from "../../kube/server-features.ts";
import type { WireSlice } from "../../kube/wire.ts";
import { fail, pass, type Result, skip, warn } from "../../model/check.ts";
import { REASONS } from "../../model/reasons.ts";
import { RESOURCES } from "../../resources/registry.ts";
import { DRIVER } from "../../support/names.ts";
import { listSome } from "../../support/short-list.ts";
import type { ClusterFacts } from "../cluster/facts.ts";
import { type Mode, type NamedResult, runChecks } from "./check.ts";
import { checkAgents, checkPods, checkRollout } from "./health-checks.ts";
import { checkRights } from "./rights.ts";
import { checkNodeVersions } from "./versions.ts";

export interface ClusterScope {
  readonly facts: ClusterFacts;
  readonly version: ServerVersion;
  readonly mode: Mode;
  /** Absent for all nodes. */
  readonly node?: string;
}

const REINSTALL = "Run `helm upgrade --install` with the chart again, or `kubectl apply -k` with the manifests.";

export async function installedMode(facts: ClusterFacts, node: string | undefined): Promise<Mode> {
  const labelled = (await facts.daemonSets())?.map(({ spec }) => spec?.template.metadata?.labels?.[`${DRIVER}/mode`]);
  const modes = labelled ?? (await facts.reports(node))?.map(({ status }) => status.mode) ?? [];
  return modes.length > 0 && modes.every((mode) => mode === "observe") ? "observe" : "manage";
}

export async function checkCluster(scope: ClusterScope): Promise<NamedResult[]> {
  const { facts, version, mode, node } = scope;
  const prerequisites = await runChecks({
    "api-server": () => checkServer(scope),
    versions: async () => checkNodeVersions(await facts.nodes(node), mode, node),
    ...(mode === "manage" && { "feature-gate": () => checkGate(scope) }),
    rbac: () => checkRights(scope),
  });
  if ((await facts.daemonSets())?.length === 0 && !(await facts.reports(node))?.length) {
    return [
      ...prerequisites,
      { check: "install", ...skip("nodealloc is not installed yet") },
      ...(await runChecks({ pods: () => checkPods(scope) })),
    ];
  }
  const installed = await runChecks({
    crd: () => checkCrd(scope),
    ...(mode === "manage" && { "device-classes": () => checkClasses(scope) }),
    ...(mode === "manage" && mayHaveSchedulerBug(version) && { "admission-policy": () => checkPolicy(scope) }),
    agents: () => checkAgents(scope),
    rollout: () => checkRollout(scope),
    pods: () => checkPods(scope),
  });
  return [...prerequisites, ...installed];
}

function serves({ facts }: ClusterScope, path: string): Promise<boolean> {
  return facts.client.get(path).then(
    () => true,
    (error: unknown) => (hasStatus(error, 404) ? false : Promise.reject(error)),
  );
}

async function checkServer(scope: ClusterScope): Promise<Result> {
  const server = `Kubernetes ${scope.version.gitVersion}`;
  if (await serves(scope, DRA_API)) return pass(`${server} serves resource.k8s.io/v1`);
  const fix = "Use Kubernetes 1.34 or later, with that API left on.";
  return scope.mode === "manage"
    ? fail(`${server} does not serve resource.k8s.io/v1`, fix)
    : warn(`${server} does not serve resource.k8s.io/v1, so only kubelet's own files are shown`, fix);
}

async function checkGate({ facts, node }: ClusterScope): Promise<Result> {
  const off = fail(
    "the API server has the feature gate DRAConsumableCapacity off",
    REASONS.ConsumableCapacityDisabled.remedy,
  );
  try {
    const probe = await facts.client.post<WireSlice>(SLICES, gateProbe(node ?? "probe"), { dryRun: "All" });
    return isConsumable(probe) ? pass("the API server has DRAConsumableCapacity on; kube-scheduler needs it too") : off;
  } catch (error) {
    if (hasStatus(error, 404)) return skip("there are no ResourceSlices to try it on");
    if (!hasStatus(error, 403)) throw error;
    const conditions = (await facts.reports(node))?.flatMap(({ status }) => status.conditions) ?? [];
    return conditions.some(({ reason }) => reason === "ConsumableCapacityDisabled")
      ? off
      : skip("it is found by a dry run, and you may not create ResourceSlices");
  }
}

async function checkCrd(scope: ClusterScope): Promise<Result> {
  return (await serves(scope, `/apis/${NODE_ALLOCATION_VERSION}`))
    ? pass("NodeAllocations are served")
    : fail("the NodeAllocation CRD is missing", "Run `kubectl apply --server-side -f crds/`.");
}

async function checkClasses({ facts }: ClusterScope): Promise<Result> {
  const names = (await facts.classes())
    ?.map(({ metadata }) => metadata.name)
    .filter((name) => name.endsWith(`.${DRIVER}`));
  if (!names) return skip("you may not read DeviceClasses");
  const missing = RESOURCES.map(({ deviceClass }) => deviceClass)
    .filter((name) => !names.includes(name))
    .sort();
  return missing.length > 0
    ? fail(`there is no DeviceClass ${missing.join(" or ")}`, REINSTALL)
    : pass(listSome(names));
}

async function checkPolicy({ facts }: ClusterScope): Promise<Result> {
  const paths = [ADMISSION_POLICIES, ADMISSION_BINDINGS].map((collection) =>
    objectPath(collection, SINGLE_DEVICE_POLICY),
  );
  const found = await Promise.all(paths.map((path) => facts.client.find(path)));
  return found.every(Boolean)
    ? pass(`${SINGLE_DEVICE_POLICY} and its binding exist`)
    : fail(
        `${SINGLE_DEVICE_POLICY} or its binding is missing, so no devices are published below Kubernetes 1.36`,
        REINSTALL,
      );
}
