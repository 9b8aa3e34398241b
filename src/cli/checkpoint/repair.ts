import { extendDraFile, generationToWrite, writeDraFile } from "../../state-files/dra-file.ts";
import { readStateFile, type StateFile } from "../../state-files/read.ts";
import type { DraClaim } from "../../state-files/reading.ts";
import { readCdiSpecs } from "../../state-files/repair/cdi-match.ts";
import { type Change, changesBetween, planRepair, type Rewrite } from "../../state-files/repair/plan.ts";
import { type LeftOut, rebuildClaims, survivingClaims, type UsedClaim } from "../../state-files/repair/rebuild.ts";
import { replaceStateFile } from "../../state-files/repair/replace-file.ts";
import { judge, type Target, type VerifyResult } from "../../state-files/verify/verify.ts";
import { invalid, NodeallocError } from "../../support/errors.ts";
import { qualifiedName } from "../../support/names.ts";
import { WrongCall } from "../shared/run-program.ts";
import { type FileInput, openInput } from "./input.ts";
import { repairRecords } from "./records.ts";
import { facts, type Report, section } from "./report.ts";
import { diagnosis, targetOf, type VerifyFlags } from "./verify.ts";

export interface RepairFlags extends VerifyFlags {
  readonly write?: boolean;
  readonly acceptLoss?: readonly string[];
  readonly acceptUnverified?: boolean;
  readonly rebuild?: boolean;
  readonly kubeconfig?: string;
  readonly cdiDir?: readonly string[];
  readonly commonCdiId?: readonly string[];
}

/** Without `text`, the old file needs no change. */
interface Repair extends Partial<Rewrite> {
  readonly leftOut?: readonly LeftOut[];
  readonly abandoned?: readonly string[];
}

interface Outcome extends Omit<Repair, "text"> {
  readonly outcome: "healthy" | "repairable" | "repaired" | "refused";
  readonly reason?: string;
  readonly changes?: readonly Change[];
  readonly backup?: string;
}

/** Exit status 0 means that the file on disk is good now, so a repair that was only shown gives 1. */
export async function repair(path: string, flags: RepairFlags): Promise<Report> {
  const input = await openInput(path);
  if (input.type === "records") return repairRecords(input, flags.write ?? false);
  if (flags.write && !input.replaceable) throw new WrongCall("--write needs a regular file, not a pipe");
  if (flags.rebuild && input.file.kind !== "dra") throw new WrongCall("--rebuild is for dra_manager_state only");
  const target = targetOf(flags, input.file.kind);
  const verified = judge(input.file, target);
  const outcome = await carryOut(input, verified, target, flags);
  const before = diagnosis(path, verified, target);
  const good = outcome.outcome === "healthy" || outcome.outcome === "repaired";
  return { good, json: { ...before.json, good, ...outcome }, lines: [...before.lines, ...outcomeLines(outcome)] };
}

async function carryOut(
  input: FileInput,
  verified: VerifyResult,
  target: Target,
  flags: RepairFlags,
): Promise<Outcome> {
  let shown: Omit<Outcome, "outcome"> = {};
  try {
    // In a rebuild, unverified entries are checked one by one instead of being signed as a whole.
    const acceptUnverified = flags.acceptUnverified && !flags.rebuild;
    const plan = planRepair(input.file, verified, { ...target, acceptLoss: flags.acceptLoss, acceptUnverified });
    const planned = typeof plan === "string" ? {} : plan;
    const isIntact = plan !== "rebuild";
    const { text, ...repair }: Repair =
      isIntact && !flags.rebuild ? planned : await rebuild(input.file, planned, isIntact, flags);
    if (text === undefined) return { outcome: "healthy", ...repair };
    shown = { ...repair, changes: changesBetween(input.file.text, text) };
    if (!flags.write) return { outcome: "repairable", ...shown };
    return { outcome: "repaired", ...shown, backup: await replaceStateFile(input.path, input.bytes, text) };
  } catch (error) {
    if (!(error instanceof NodeallocError)) throw error;
    return { outcome: "refused", reason: error.message, ...shown };
  }
}

function outcomeLines({ outcome, reason, steps = [], changes = [], backup, ...gaps }: Outcome): string[] {
  const { lost = [], leftOut = [], abandoned = [] } = gaps;
  const diff = changes.flatMap(({ path, before, after }) => [
    ...(before === undefined ? [] : [`- ${path}: ${before}`]),
    ...(after === undefined ? [] : [`+ ${path}: ${after}`]),
  ]);
  const unrecovered = [
    ...lost.map((key) => `what ${JSON.stringify(key)} held`),
    ...leftOut.map((claim) => `claim ${qualifiedName(claim)}: ${claim.reason}`),
    ...abandoned.map(
      (uid) => `claim ${uid}, which no pod uses any more: kubelet will not ask its driver to unprepare it`,
    ),
  ];
  const pods = leftOut.flatMap(({ namespace, pods }) => pods.map((name) => qualifiedName({ namespace, name })));
  const result = {
    healthy: "nothing to change",
    repairable: "NOT WRITTEN: stop kubelet and add --write",
    repaired: "repaired",
    refused: `NOT REPAIRED: ${reason}`,
  }[outcome];
  return [
    ...section("Repair", steps),
    ...section("Diff", diff, ""),
    ...section("Not recovered", unrecovered),
    ...section("Pods to recreate (not after a reboot, when kubelet prepares every pod again)", [...new Set(pods)]),
    "",
    ...facts(["Result", result], ["Backup", backup]),
  ];
}

const DEFAULT_CDI_DIRS = ["/etc/cdi", "/var/run/cdi"];

/** Makes `dra_manager_state` again from the API server and the CDI files. Entries that a checksum confirms stay. */
async function rebuild(file: StateFile, repaired: Repair, isIntact: boolean, flags: RepairFlags): Promise<Repair> {
  const minor = flags.kubeletVersion;
  const base = isIntact ? (repaired.text ?? file.text) : writeDraFile([], generationToWrite(file, minor));
  if (!flags.nodeName) {
    throw invalid("it has to be rebuilt from the API server and the CDI files: add --node-name and --kubeconfig");
  }
  const reading = readStateFile(Buffer.from(base), "dra");
  if (reading.status !== "readable") throw new NodeallocError("damaged", reading.cause);
  const kept = reading.state.claims;
  // Kubelet knows a claim by its namespace and name.
  const known = new Set(kept.map(qualifiedName));
  const { readUsedClaims } = await import("./used-claims.ts");
  const used = await readUsedClaims(flags.nodeName, flags.kubeconfig);
  const { claims, leftOut, abandoned } = rebuildClaims({
    claims: used.filter((claim) => !known.has(qualifiedName(claim))),
    specs: await readCdiSpecs(flags.cdiDir ?? DEFAULT_CDI_DIRS),
    commonIds: flags.commonCdiId ?? [],
    surviving: isIntact ? [] : survivingClaims(file.text),
    trustSurviving: flags.acceptUnverified ?? false,
  });
  const accounted = new Set([...kept.map(({ uid }) => uid), ...used.map(({ allocation }) => allocation?.uid)]);
  const gaps = { leftOut, abandoned: abandoned.filter((uid) => !accounted.has(uid)) };
  const joined = kept.flatMap((claim) => withForgottenPods(claim, used) ?? []);
  const steps = [
    ...claims.map((claim) => `rebuild claim ${qualifiedName(claim)} from the API server and the CDI files`),
    ...joined.map((claim) => `add the forgotten pods of claim ${qualifiedName(claim)}`),
  ];
  if (isIntact && steps.length === 0) return { ...repaired, ...gaps };
  return {
    ...repaired,
    ...gaps,
    text: extendDraFile(base, [...joined, ...claims], minor),
    steps: [...(repaired.steps ?? []), ...(steps.length > 0 ? steps : ["write a file without claims"])],
  };
}

/** An entry made after the loss lacks the pods from before it, and kubelet would unprepare the claim under them. */
function withForgottenPods(claim: DraClaim, used: readonly UsedClaim[]): DraClaim | undefined {
  const pods = used.find(({ allocation }) => allocation?.uid === claim.uid)?.pods ?? [];
  const podUids = pods.map(({ uid }) => uid).filter((uid) => !claim.podUids.includes(uid));
  return podUids.length > 0 ? { ...claim, podUids } : undefined;
}
