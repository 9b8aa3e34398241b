// Pods that have a node: waiting to start, running, or on their way out.
import { DRIVER } from "../../../names.ts";
import { listSome } from "../../../short-list.ts";
import type { ClaimStatus } from "../../../status/schema.ts";
import { isTrue } from "../../cluster-facts.ts";
import { agentDown, agentLogCommand, nriOff } from "./agent-trouble.ts";
import type { Cause, Evidence } from "./evidence.ts";
import { missingClaim, NOT_CLAIMS } from "./unscheduled.ts";

/** The node's entries for the pod's claims. They outlive the claims' objects. */
export function entriesOf({ pod, claims, reports }: Evidence): ClaimStatus[] {
  const isThePods = (entry: ClaimStatus): boolean =>
    entry.pods.some(({ uid }) => uid === pod.metadata.uid) ||
    claims.some(({ object }) => object?.metadata.uid === entry.uid);
  return reports?.find(({ node }) => node === pod.spec?.nodeName)?.status.claims.filter(isThePods) ?? [];
}

export function driversOf(evidence: Evidence): string[] {
  const allocated = evidence.claims.flatMap(({ object }) => object?.status?.allocation?.devices?.results ?? []);
  return [
    ...new Set([...allocated, ...entriesOf(evidence).flatMap(({ devices }) => devices)].map(({ driver }) => driver)),
  ];
}

export function nodeDown(node: string, { nodes }: Evidence): Cause | undefined {
  if (!nodes || nodes.some(({ ready }) => ready)) return undefined;
  return { reason: "NodeNotReady", because: `node ${node} is not ready`, fix: "Bring the node and its kubelet back." };
}

/** `undefined` when nothing speaks of trouble. */
export function whyNotStarted(node: string, evidence: Evidence): Cause | undefined {
  const { pod, events } = evidence;
  const ours = driversOf(evidence).includes(DRIVER);
  const away = ours ? (agentDown(node, evidence) ?? nriOff(evidence.reports?.[0])) : undefined;
  const containers = [...(pod.status?.initContainerStatuses ?? []), ...(pod.status?.containerStatuses ?? [])];
  const waiting = containers
    .flatMap(({ state }) => state?.waiting ?? [])
    .find(({ reason = "" }) => !["PodInitializing", "ContainerCreating"].includes(reason));
  if (waiting) return runtimeRefusal(`${waiting.reason}: ${waiting.message ?? ""}`, away, node, evidence);
  // Kubelet prepares before it makes the sandbox, so from then on a failed prepare is history.
  if (isTrue(pod.status?.conditions, "PodReadyToStartContainers")) return undefined;

  const latest = events.find(({ reason }) =>
    ["FailedPrepareDynamicResources", "FailedCreatePodSandBox"].includes(reason),
  );
  if (latest?.reason === "FailedCreatePodSandBox") return runtimeRefusal(latest.message, away, node, evidence);
  const theirs = latest && !latest.message.includes(DRIVER) ? failedPrepare(latest.message, node, evidence) : undefined;
  return (
    missingClaim(evidence) ??
    unallocated(evidence) ??
    (theirs?.reason === "DriverNotRegistered" ? theirs : undefined) ??
    away ??
    claimProblem(node, evidence, (reason) => !latest || reason !== "StuckPreparing") ??
    (latest && failedPrepare(latest.message, node, evidence))
  );
}

export function claimProblem(node: string, evidence: Evidence, counts = (_reason: string) => true): Cause | undefined {
  for (const { name, problems = [] } of entriesOf(evidence)) {
    const problem = problems.find(({ reason }) => counts(reason));
    if (!problem) continue;
    const fix = `Put that right, or recreate the pod. The agent's log has more: ${agentLogCommand(node, evidence)}.`;
    return { reason: problem.reason, because: `the agent reports of claim ${name}: ${problem.message}`, fix };
  }
  return undefined;
}

function unallocated({ pod, claims }: Evidence): Cause | undefined {
  const reserved = ({ object }: Evidence["claims"][number]): boolean =>
    object?.status?.reservedFor?.some(({ uid, resource }) => uid === pod.metadata.uid || resource !== "pods") ?? false;
  const claim = claims.find((each) => !reserved(each));
  if (!claim) return undefined;
  return {
    reason: "ClaimNotReserved",
    because: `its claim ${claim.claimName} is not reserved for it, which happens when spec.nodeName bypasses the scheduler`,
    fix: "Recreate the pod with a nodeSelector in place of nodeName.",
  };
}

function failedPrepare(message: string, node: string, evidence: Evidence): Cause {
  const unregistered = /DRA driver (\S+) is not registered|plugin name (\S+) not found/.exec(message);
  const drivers = driversOf(evidence);
  const retry = "Kubelet tries again about once a minute.";
  if (unregistered) {
    const driver = unregistered[1] ?? unregistered[2];
    return {
      reason: "DriverNotRegistered",
      because: `driver ${driver} is not registered with kubelet on ${node}`,
      fix: `Check that the driver's pod runs on that node and mounts kubelet's plugins_registry directory. ${retry}`,
    };
  }
  const named = drivers.filter((driver) => message.includes(driver));
  const refusedByUs = entriesOf(evidence).some(({ state }) => state === "Refused");
  const others = drivers.filter((driver) => driver !== DRIVER);
  const suspects = named.length > 0 ? named : refusedByUs || others.length === 0 ? [DRIVER] : others;
  return {
    reason: "PrepareFailed",
    because: `driver ${suspects.join(" or ")} failed to prepare a claim on ${node}: ${message.replace(/^Failed to prepare dynamic resources: /, "")}`,
    fix: `Read the driver's log on that node. ${retry}`,
  };
}

function runtimeRefusal(message: string, away: Cause | undefined, node: string, evidence: Evidence): Cause {
  if (!/nodealloc|CDI/.test(message) || /Image|CrashLoop/.test(message.split(":")[0] ?? "")) {
    return {
      reason: NOT_CLAIMS,
      because: `kubelet says: ${message}`,
      fix: "Its claims are not the cause; see `kubectl describe pod`.",
    };
  }
  if (away) return { ...away, because: `${away.because}, and its containers may not start without their limits` };
  return {
    reason: "RuntimeRefused",
    because: `the container runtime says: ${message}`,
    fix: message.includes("unresolvable CDI")
      ? "Check that the claim's driver runs on the node, and writes its CDI files where the runtime looks for them."
      : `Put that right; kubelet retries. The agent's log has more: ${agentLogCommand(node, evidence)}.`,
  };
}

/** For a pod whose grace period is over. Kubelet logs a failed unprepare and tells the API nothing of it. */
export function whyNotGone(node: string, evidence: Evidence): Cause {
  const { pod, slices } = evidence;
  const finalizers = pod.metadata.finalizers ?? [];
  const drivers = driversOf(evidence);
  // Kubelet's last act is to delete the pod with no grace period.
  if (finalizers.length > 0 && (pod.metadata.deletionGracePeriodSeconds === 0 || drivers.length === 0)) {
    const fix = "The controllers that set them must remove them.";
    return { reason: NOT_CLAIMS, because: `it has the finalizers ${listSome(finalizers)}`, fix };
  }
  const down = drivers.includes(DRIVER) ? agentDown(node, evidence) : undefined;
  if (down) return { ...down, because: `${down.because}, so kubelet cannot unprepare its claims` };
  const others = drivers.filter((driver) => driver !== DRIVER);
  const suspects = others.length > 0 ? others : drivers;
  if (suspects.length === 0 || (evidence.reports?.length && entriesOf(evidence).length === 0)) {
    return {
      reason: NOT_CLAIMS,
      because: "kubelet has not finished with it, though it holds no claim",
      fix: `Read kubelet's log on ${node}.`,
    };
  }
  const absent = suspects.filter((driver) => slices && !slices.some((slice) => slice.driver === driver));
  return {
    reason: "UnprepareStuck",
    because:
      absent.length > 0
        ? `kubelet must unprepare its claims with driver ${listSome(absent)}, which has no slices on ${node} and so seems to be away`
        : `kubelet still holds its claims, most likely as driver ${suspects.join(" or ")} fails to unprepare them`,
    fix:
      `Get the driver running on ${node} and read its log; kubelet's log has the error, and kubelet retries by itself. ` +
      "A forced deletion would hide the pod and leave the devices prepared.",
  };
}
