// Whether a pod with the label would get its claim, and which have not.
import { ApiError } from "../../kube/api-error.ts";
import { PODS, podsIn } from "../../kube/paths.ts";
import type { WirePod } from "../../kube/wire.ts";
import { fail, pass, type Result, skip, warn } from "../../model/check.ts";
import { REASONS } from "../../model/reasons.ts";
import { listSome } from "../../support/short-list.ts";
import { LABEL } from "../../workloads/labelled.ts";
import { byField, type ClusterFacts } from "../cluster/facts.ts";
import { adviceFor, isLabelIgnored, readLabelSetup } from "../why/evidence.ts";
import { controllerTrouble, policyTrouble } from "../why/label.ts";
import type { ClusterScope } from "./check.ts";

const NO_EFFECT = `so the label ${LABEL} does nothing`;

/** For a cluster on which nodealloc is not installed yet. */
export async function checkLabelApi({ facts }: ClusterScope): Promise<Result> {
  const { supported } = await readLabelSetup(facts);
  const trouble = policyTrouble({ supported });
  return trouble
    ? warn(`${trouble.because}, ${NO_EFFECT}`, adviceFor(trouble))
    : pass("the API server serves MutatingAdmissionPolicies");
}

export async function checkLabel({ facts, node }: ClusterScope): Promise<Result[]> {
  const setup = await readLabelSetup(facts);
  const query = { ...byField("spec.nodeName", node), labelSelector: LABEL };
  const ignored = await facts.list("pods", PODS, query, (pod: WirePod) =>
    isLabelIgnored(pod) ? `${pod.metadata.namespace}/${pod.metadata.name}` : undefined,
  );
  const pods = ignored?.length
    ? [warn(`these pods have the label and no claim from it: ${listSome(ignored)}`, REASONS.LabelIgnored.remedy)]
    : [];
  // `set` works without the policy, so its absence is no failure.
  const absent = policyTrouble(setup);
  if (absent) return [warn(`${absent.because}, ${NO_EFFECT}`, adviceFor(absent)), ...pods];
  if (!setup.controllers) return [skip("you may not read the controller's Deployment"), ...pods];
  const down = controllerTrouble(setup);
  const controller = down
    ? fail(`${down.because}, so a labelled pod of a new size waits`, adviceFor(down))
    : pass("the controller is ready");
  return [await tryLabel(facts), controller, ...pods];
}

/** With its API turned on and its gate off, the API server stores the policy and never applies it. */
async function tryLabel({ client }: ClusterFacts): Promise<Result> {
  const memory = { memory: "128Mi" };
  const securityContext = {
    runAsNonRoot: true,
    allowPrivilegeEscalation: false,
    capabilities: { drop: ["ALL"] },
    seccompProfile: { type: "RuntimeDefault" },
  };
  const probe = {
    metadata: { generateName: "nodealloc-doctor-", labels: { [LABEL]: "true" } },
    spec: { containers: [{ name: "probe", image: "probe", resources: { limits: memory }, securityContext }] },
  };
  const fix = REASONS.LabelUnsupported.remedy;
  const unapplied = fail("the API server has the policy but does not apply it, so labelled pods get no claim", fix);
  try {
    const admitted = await client.post<WirePod>(podsIn(client.target.namespace), probe, { dryRun: "All" });
    return isLabelIgnored(admitted) ? unapplied : pass("in a dry run, a pod with the label gets its claim");
  } catch (error) {
    if (!(error instanceof ApiError) || error.status === 0) throw error;
    // The chart's validating policy notices too, and names the gate.
    if (error.detail.includes("feature gate MutatingAdmissionPolicy")) return unapplied;
    return skip(`the dry run of a pod with the label was refused: ${error.detail}`);
  }
}
