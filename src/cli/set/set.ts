import type { CommandClient } from "../../kube/command-client.ts";
import { amountFlags } from "../../resources/registry.ts";
import { invalid } from "../../support/errors.ts";
import { escapeControls } from "../../support/safe-text.ts";
import { isTemplateOf } from "../../workloads/claim-template.ts";
import { type Autoscaler, type Client, ClusterReader, isUnauthorized } from "../../workloads/cluster-reader.ts";
import { type Edit, editWorkload } from "../../workloads/edit.ts";
import { nodesOpenTo } from "../../workloads/fleet.ts";
import { deleteStuckPods, deleteTemplates } from "../../workloads/leftovers.ts";
import type { Node } from "../../workloads/node-fit.ts";
import { faultsOfPod, Preflight, type Verdict } from "../../workloads/preflight.ts";
import type { Change } from "../../workloads/settings.ts";
import { movedThresholds } from "../../workloads/side-effects.ts";
import { storeEdit } from "../../workloads/store.ts";
import {
  isWorkload,
  type Manifest,
  MUTABLE_KINDS,
  nameOf,
  podTemplateOf,
  templatesNamedBy,
  type Workload,
} from "../../workloads/workload.ts";
import { connect } from "../cluster/access.ts";
import { ClusterFacts, type NodeReport } from "../cluster/facts.ts";
import type { ClusterFlags } from "../cluster/flags.ts";
import { print, remark, renderYaml, sentence } from "../shared/output.ts";
import { capWarnings } from "./caps.ts";
import {
  kustomizeWarnings,
  type ManifestFile,
  objectsIn,
  printManifests,
  type Revise,
  readManifests,
} from "./manifests.ts";
import { chooseAmong, isMutable, parseTargets, readWorkloads, type Target } from "./targets.ts";

/** It also has each amount, under its flag's name. */
interface SetFlags extends ClusterFlags, Omit<Change, "amounts"> {
  readonly filename?: readonly string[];
  readonly local?: boolean;
  readonly all?: boolean;
  readonly selector?: string;
  readonly allNamespaces?: boolean;
  readonly force?: boolean;
  readonly dryRun?: "none" | "client" | "server";
  /** In milliseconds. */
  readonly timeout: number;
}

export async function runSet(words: readonly string[], flags: SetFlags): Promise<void> {
  const given = Object.entries(flags).filter(([key]) => amountFlags().some(({ name }) => name === key));
  const change: Change = { ...flags, amounts: Object.fromEntries(given) };
  const targets = parseTargets(words);
  checkCall(targets, flags, given.length > 0);
  if (!flags.filename) return setInCluster(targets, change, flags);

  const files = await readManifests(flags.filename);
  const chosen = chooseAmong(objectsIn(files), targets, flags.selector);
  if (flags.local) return setInFiles(files, chosen, change, flags);
  // A file's Jobs and Pods are passed over, unless they are all that it has or were asked for.
  const meant = targets.length === 0 && chosen.some(isMutable) ? chosen.filter(isMutable) : chosen;
  const named = meant.map(({ kind, metadata }) => ({
    kind,
    name: metadata?.name ?? "",
    namespace: metadata?.namespace,
  }));
  return setInCluster(named, change, flags);
}

function checkCall(targets: readonly Target[], flags: SetFlags, hasAmounts: boolean): void {
  const isMany = Boolean(flags.all || flags.selector);
  const isNamed = targets.some(({ name }) => name !== undefined);
  if (!isMany && !isNamed && !flags.filename)
    throw invalid("name a workload, such as deploy/web, or give --all, -l or files with -f");
  if (isMany && isNamed) throw invalid("a name cannot be given with --all or -l");
  if (flags.allNamespaces && (!isMany || flags.filename)) throw invalid("-A needs --all or -l, and no files");
  if (flags.local && !flags.filename) throw invalid("--local needs the manifests, given with -f");
  if (flags.local && flags.dryRun === "server")
    throw invalid("--local does not contact the server, so it cannot have --dry-run=server");
  if (hasAmounts || flags.remove || flags.fromAnnotations || (flags.align ?? flags.guaranteed) !== undefined) return;
  const amounts = amountFlags().map(({ name }) => `--${name}`);
  throw invalid(`give at least one of ${amounts.join(", ")}, --from-annotations and --remove`);
}

/** With its namespace where a command spans several. */
function titleOf(workload: Workload, { allNamespaces }: SetFlags): string {
  return nameOf(workload) + (allNamespaces ? ` in ${workload.metadata.namespace}` : "");
}

/** Says all that there is to say, before anything is changed. Throws if something stands in the way. */
function judge(verdicts: ReadonlyMap<Edit, Verdict>, flags: SetFlags): void {
  const refusals: string[] = [];
  for (const [edit, { obstacles, warnings }] of verdicts) {
    const about = (text: string): string => sentence(`${titleOf(edit.workload, flags)}: ${text.replaceAll("\n", " ")}`);
    for (const each of edit.notes) remark(`Note: ${about(each)}`);
    for (const each of [...edit.warnings, ...warnings, ...(flags.force ? obstacles : [])])
      remark(`Warning: ${about(each)}`);
    if (!flags.force) refusals.push(...obstacles.map(about));
  }
  if (refusals.length > 0)
    throw invalid([...refusals, "Nothing has been changed. --force goes ahead all the same."].join("\n"));
}

async function setInCluster(targets: readonly Target[], change: Change, flags: SetFlags): Promise<void> {
  const client = connect(flags);
  const namespace = flags.allNamespaces ? undefined : client.target.namespace;
  const elsewhere = targets.find((each) => flags.namespace && (each.namespace ?? namespace) !== namespace);
  if (elsewhere)
    throw invalid(`${elsewhere.kind} ${elsewhere.name} is in namespace ${elsewhere.namespace}, not ${flags.namespace}`);
  const meant: readonly Target[] = targets.length > 0 ? targets : MUTABLE_KINDS.map((kind) => ({ kind }));
  const placed = meant.map((each) => ({ ...each, namespace: each.namespace ?? namespace }));
  const workloads = await readWorkloads(client, placed, flags.selector);
  if (workloads.length === 0 && !change.remove) throw invalid("no workload matches");

  const isSweep = Boolean(change.remove) && targets.every(({ name }) => name === undefined);
  const isDryRun = (flags.dryRun ?? "none") !== "none";
  const edits = await tryEdits(client, workloads, change, flags);
  const done: Edit[] = [];
  try {
    for (const edit of edits) {
      const workload = isDryRun ? edit.workload : await storeEdit(client, edit, false);
      if (edit.changed || !isSweep) done.push({ ...edit, workload });
      if (!isDryRun) await unblock(client, workload, flags);
    }
  } finally {
    // Also after a failure, so that the user knows what has been changed.
    const objects = done.flatMap(({ template, workload }) => [
      ...(template ? [template] : []),
      withoutManagedFields(workload),
    ]);
    printResult(objects, done, flags);
  }
  if (!isSweep || isDryRun) return;
  const isChosen = (template: Manifest): boolean =>
    (targets.length === 0 && !flags.selector) || workloads.some((workload) => isTemplateOf(template, workload));
  await deleteTemplates(client, { namespace, isChosen, timeoutMs: flags.timeout, report: remark });
}

async function unblock(client: Client, workload: Workload, flags: SetFlags): Promise<void> {
  const title = titleOf(workload, flags);
  try {
    for (const pod of await deleteStuckPods(client, workload))
      remark(`Deleted pod ${pod}, which could not run and held up the rollout of ${title}.`);
  } catch (error) {
    if (!isUnauthorized(error)) throw error;
    remark(
      `Warning: you may not list or delete the pods of ${title}, and one that cannot run would hold up its rollout.`,
    );
  }
}

/** All is tried first, so that a missing right, a refusal or an obstacle changes nothing. */
async function tryEdits(
  client: CommandClient,
  workloads: readonly Workload[],
  change: Change,
  flags: SetFlags,
): Promise<Edit[]> {
  const reader = new ClusterReader(client);
  const facts = new ClusterFacts(client);
  const preflight = new Preflight(reader);
  const verdicts = new Map<Edit, Verdict>();
  const tried: Edit[] = [];
  for (const workload of workloads) {
    const nodes = change.remove && change.containers === undefined ? undefined : await reader.nodes(true);
    const edit = editWorkload(workload, change, nodes);
    const { obstacles, warnings } = edit.changed ? await preflight.check(edit) : { obstacles: [], warnings: [] };
    const caps = capWarnings(edit, await reportsFor(edit, nodes, facts));
    verdicts.set(edit, { obstacles, warnings: [...caps, ...warnings] });
  }
  for (const [right, unknown] of reader.unchecked)
    remark(`Warning: you may not ${right}, so it is not known whether ${unknown}.`);
  judge(verdicts, flags);
  for (const edit of verdicts.keys())
    tried.push(flags.dryRun === "client" ? edit : { ...edit, workload: await storeEdit(client, edit, true) });
  return flags.dryRun === "server" ? tried : [...verdicts.keys()];
}

/** Those of the nodes that the pod may use, if they are needed to say why a grant is a cap. */
async function reportsFor(
  { workload, unguaranteed }: Edit,
  nodes: readonly Node[] | undefined,
  facts: ClusterFacts,
): Promise<NodeReport[] | undefined> {
  if (!nodes?.some(({ devices }) => devices)) return undefined;
  const reports = unguaranteed.some(({ why }) => why !== "unseen") ? await facts.reports() : [];
  const open = new Set(nodesOpenTo(podTemplateOf(workload).spec, nodes).map(({ name }) => name));
  return (reports ?? []).filter(({ node }) => open.has(node));
}

function withoutManagedFields({ apiVersion, kind, metadata, ...rest }: Workload): Manifest {
  const { managedFields: _, ...kept } = metadata;
  return { apiVersion, kind, metadata: kept, ...rest };
}

async function setInFiles(
  files: readonly ManifestFile[],
  chosen: readonly Workload[],
  change: Change,
  flags: SetFlags,
): Promise<void> {
  const objects = objectsIn(files);
  const edits = chosen.map((each) => editWorkload(each, change));
  const verdictOn = (edit: Edit): Verdict => {
    const autoscalers = objects.filter(
      ({ kind, metadata }) =>
        kind === "HorizontalPodAutoscaler" && metadata?.namespace === edit.workload.metadata.namespace,
    );
    return {
      obstacles: edit.template ? faultsOfPod(edit) : [],
      warnings: [...capWarnings(edit), ...movedThresholds(edit, autoscalers as Autoscaler[])],
    };
  };
  judge(new Map(edits.map((edit) => [edit, verdictOn(edit)])), flags);
  if (edits.some(({ template }) => template))
    for (const each of await kustomizeWarnings(files.map(({ path }) => path))) remark(sentence(`Warning: ${each}`));

  const revise = revision(objects, edits, change);
  if (flags.output === "yaml") {
    process.stdout.write(printManifests(files, revise));
    return;
  }
  printResult(
    objects.map(revise).flatMap(({ before = [], object }) => [...before, ...(object ? [object] : [])]),
    edits,
    flags,
  );
}

/** Each workload as changed, with its new template before it. `--remove` drops the templates that it has freed. */
function revision(objects: readonly Manifest[], edits: readonly Edit[], { remove }: Change): Revise {
  const keyOf = ({ kind, metadata }: Manifest): string => JSON.stringify([kind, metadata?.namespace, metadata?.name]);
  const present = new Set(objects.map(keyOf));
  const editOf = new Map<Manifest, Edit>(edits.map((edit) => [edit.original, edit]));
  const isFreed = (template: Manifest): boolean =>
    template.kind === "ResourceClaimTemplate" &&
    edits.some(({ workload }) => isTemplateOf(template, workload)) &&
    !objects
      .filter(isWorkload)
      .some(
        (each) =>
          isTemplateOf(template, each) &&
          templatesNamedBy(podTemplateOf(editOf.get(each)?.workload ?? each).spec).includes(
            template.metadata?.name ?? "",
          ),
      );
  return (object) => {
    const { template, workload } = editOf.get(object) ?? {};
    if (!workload) return remove && isFreed(object) ? {} : { object };
    if (!template || present.has(keyOf(template))) return { object: workload };
    present.add(keyOf(template));
    return { before: [template], object: workload };
  };
}

function printResult(items: readonly Manifest[], edits: readonly Edit[], flags: SetFlags): void {
  const { output, local, dryRun = "none" } = flags;
  if (output === "yaml") {
    process.stdout.write(items.map((item) => `${renderYaml(item)}\n`).join("---\n"));
    return;
  }
  if (output === "json") JSON.stringify(items, refuseBigints);
  const suffix = local
    ? " (local; -o yaml prints it)"
    : { none: "", client: " (dry run)", server: " (server dry run)" }[dryRun];
  const lines = edits.map(({ workload, changed }) =>
    output === "name"
      ? nameOf(workload)
      : `${titleOf(workload, flags)} ${changed ? "claims updated" : "unchanged"}${suffix}`,
  );
  print(output, { apiVersion: "v1", kind: "List", items }, () => lines.map(escapeControls).join("\n"));
}

function refuseBigints(key: string, value: unknown): unknown {
  if (typeof value === "bigint") throw invalid(`the number at ${key} is too large to keep in JSON; use -o yaml`);
  return value;
}
