// Why a pod with the label has no claim.
import { CONTROLLER } from "../../workloads/labelled.ts";
import { awaitedTemplate, type Cause, type Evidence, isLabelIgnored, type LabelSetup, POLICY } from "./evidence.ts";

/** Why no new pod would get a claim from its label. */
export function policyTrouble({ supported, policySince }: LabelSetup): Cause | undefined {
  if (!supported) {
    return { reason: "LabelUnsupported", because: "the API server does not serve MutatingAdmissionPolicies" };
  }
  if (policySince !== false) return undefined;
  return { reason: "LabelPolicyMissing", because: `the MutatingAdmissionPolicy ${POLICY} or its binding is missing` };
}

export function controllerTrouble({ controllers }: LabelSetup): Cause | undefined {
  if (!controllers || controllers.some(({ ready }) => ready > 0)) return undefined;
  const [controller] = controllers;
  const reason = "ControllerDown";
  if (!controller) {
    return {
      reason,
      because: `there is no Deployment ${CONTROLLER}`,
      hint: "Install the chart or the manifests again.",
    };
  }
  const deployment = `-n ${controller.namespace} deployment/${CONTROLLER}`;
  return controller.wanted === 0
    ? { reason, because: `${CONTROLLER} is scaled to 0`, hint: `Run \`kubectl scale --replicas 1 ${deployment}\`.` }
    : {
        reason,
        because: `no pod of ${CONTROLLER} is ready`,
        hint: `See \`kubectl describe\` and \`kubectl logs\` with \`${deployment}\`.`,
      };
}

export function whyLabelIgnored({ pod, label }: Evidence): Cause | undefined {
  if (!label || !isLabelIgnored(pod)) return undefined;
  const reason = "LabelIgnored";
  if (pod.metadata.annotations?.["kubernetes.io/config.mirror"]) {
    return { reason, because: "a static pod can have no claim", hint: "Make that template a DaemonSet's." };
  }
  const trouble = policyTrouble(label);
  if (trouble) return trouble;
  if (!label.policySince) {
    const hint = `If the new pod has no claim either, ask an administrator to install the policy ${POLICY}.`;
    return { reason, because: `it was labelled after it was made, or the policy ${POLICY} was missing then`, hint };
  }
  // Once installed, the policy refuses a labelled pod that it has given no claim.
  return Date.parse(pod.metadata.creationTimestamp ?? "") <= label.policySince
    ? { reason, because: `it was made before the policy ${POLICY} was installed` }
    : { reason, because: "it was labelled after it was made" };
}

export function whyNoTemplate({ pod, label, events }: Evidence): Cause | undefined {
  const template = awaitedTemplate(pod);
  if (!label || !template) return undefined;
  const lastSaid = (wanted: string): string | undefined => events.find(({ reason }) => reason === wanted)?.message;
  // Whoever may not read templates still sees what kube-controller-manager last said.
  if (label.templateExists ?? !/template.*not found/.test(lastSaid("FailedResourceClaimCreation") ?? ""))
    return undefined;
  const waits = `its template ${template} has not been made`;
  const down = controllerTrouble(label);
  if (down) return { ...down, because: `${waits}: ${down.because}` };
  const failure = lastSaid("TemplateFailed");
  if (failure) return { reason: "TemplateFailed", because: `${CONTROLLER} says: ${failure}` };
  const hint = label.controllers
    ? "The controller is ready. If this lasts, read its log."
    : "If this lasts, ask an administrator whether the controller runs.";
  return { reason: "TemplatePending", because: `${waits} by ${CONTROLLER} yet`, hint };
}
