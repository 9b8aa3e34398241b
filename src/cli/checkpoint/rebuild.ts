import { NodeallocError } from "../../errors.ts";
import { qualifiedName } from "../../names.ts";
import { extendDraFile, freshDraFile } from "../../state-files/dra-file.ts";
import { readCdiSpecs } from "../../state-files/repair/cdi-specs.ts";
import type { Plan, RepairRequest } from "../../state-files/repair/plan.ts";
import { rebuildClaims } from "../../state-files/repair/rebuild.ts";
import { survivingClaims } from "../../state-files/repair/salvage.ts";
import type { StateFile } from "../../state-files/state-file.ts";
import type { RepairFlags } from "../checkpoint.ts";
import type { Repair } from "./repair.ts";
import { readUsedClaims } from "./used-claims.ts";

const DEFAULT_CDI_DIRS = ["/etc/cdi", "/var/run/cdi"];

/** Makes `dra_manager_state` again from the API server and the CDI files. Entries that a checksum confirms stay. */
export async function rebuild(
  file: StateFile,
  plan: Plan,
  request: RepairRequest,
  flags: RepairFlags,
): Promise<Repair> {
  const mended: Repair = plan.outcome === "mend" ? { text: plan.text, steps: plan.steps, lost: plan.lost } : {};
  const isIntact = plan.outcome !== "rebuild";
  const base = isIntact ? (mended.text ?? file.text) : freshDraFile(file, request.kubelet?.minor);
  if (!flags.nodeName) {
    const reason = "it has to be rebuilt from the API server and the CDI files: add --node-name and --kubeconfig";
    throw new NodeallocError("invalid", reason);
  }
  const kept = survivingClaims(base);
  // Kubelet knows a claim by its namespace and name.
  const known = new Set(kept.map(qualifiedName));
  const used = await readUsedClaims(flags.nodeName, flags.kubeconfig);
  const { claims, leftOut, abandoned } = rebuildClaims({
    claims: used.filter((claim) => !known.has(qualifiedName(claim))),
    specs: await readCdiSpecs(flags.cdiDir ?? DEFAULT_CDI_DIRS),
    commonIds: flags.commonCdiId ?? [],
    surviving: isIntact ? [] : survivingClaims(file.text),
    trustSurviving: request.acceptUnverified ?? false,
  });
  const accounted = new Set([...kept.map(({ uid }) => uid), ...used.map(({ allocation }) => allocation?.uid)]);
  const gaps = { leftOut, abandoned: abandoned.filter((uid) => !accounted.has(uid)) };
  if (isIntact && claims.length === 0) return { ...mended, ...gaps };
  const steps = claims.map((claim) => `rebuild claim ${qualifiedName(claim)} from the API server and the CDI files`);
  return {
    ...mended,
    ...gaps,
    text: extendDraFile(base, claims, request.kubelet?.minor),
    steps: [...(mended.steps ?? []), ...(steps.length > 0 ? steps : ["write a file without claims"])],
  };
}
