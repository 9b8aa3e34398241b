// Why no device can serve a request.

import { wireAmount } from "../../kube/wire.ts";
import { deviceTypes } from "../../resources/registry.ts";
import type { ClaimStatus } from "../../status/schema.ts";
import { DRIVER, qualifiedName } from "../../support/names.ts";
import { listSome } from "../../support/short-list.ts";
import { withheld } from "./agent-trouble.ts";
import { type Candidate, type Choice, lackOf, supplyOf } from "./candidates.ts";
import type { Cause, Evidence } from "./evidence.ts";

export function shortageOf(claim: string, choice: Choice, evidence: Evidence): Cause | undefined {
  const className = choice.deviceClassName;
  const known = evidence.classes?.map(({ metadata }) => metadata.name);
  if (known && !known.includes(className)) {
    return {
      reason: "DeviceClassMissing",
      because: `claim ${claim} names the DeviceClass ${className}, which does not exist`,
      hint: `The cluster has ${listSome(known) || "none"}.`,
    };
  }
  const supply = supplyOf(choice, evidence);
  if (!supply) return undefined;
  const { driver, nodes, candidates } = supply;
  if (candidates.length === 0)
    return driver === DRIVER ? noneOfOurs(className, nodes, evidence) : noneOfTheirs(driver, nodes);
  return (
    lacksFeature(claim, choice, candidates) ??
    tooLarge(claim, choice, candidates) ??
    (choice.adminAccess ? undefined : full(claim, choice, candidates, evidence))
  );
}

function noneOfTheirs(driver: string, nodes: Set<string> | undefined): Cause {
  return {
    reason: "NoDevices",
    because: `driver ${driver} publishes no devices on ${nodes ? listSome([...nodes]) : "any node"}`,
    hint: "Check that the driver's pods run and have registered with kubelet, which deletes the slices of a driver that is away.",
  };
}

function noneOfOurs(className: string, nodes: Set<string> | undefined, evidence: Evidence): Cause {
  const reports = evidence.reports?.filter(({ node }) => !nodes || nodes.has(node)) ?? [];
  const withAgents = [...reports.map(({ node }) => node), ...(evidence.agents ?? []).flatMap(({ node }) => node ?? [])];
  const names = new Set([...withAgents.filter((node) => !nodes || nodes.has(node)), ...(nodes ?? [])]);
  for (const node of names) {
    const cause = withheld(node, evidence);
    if (cause) return { ...cause, because: `no device of ${className} is published: ${cause.because}` };
  }
  const findings = reports.flatMap(({ node, status }) =>
    (status.findings ?? []).map(({ message }) => `${node}: ${message}`),
  );
  const deviceType = deviceTypes().find(({ classPrefix }) => className.startsWith(classPrefix));
  const hint = deviceType?.hints?.none ?? "Check the agent's configuration.";
  return {
    reason: "NoDevices",
    because: `no node that it may run on has a device of ${className}`,
    hint: `${hint} ${findings.length > 0 ? `The agents report: ${findings.slice(0, 3).join("; ")}.` : "Run `kubectl nodealloc doctor`."}`,
  };
}

/** Only for a selector that is no more than the feature, since CEL is not evaluated here. */
function lacksFeature(claim: string, choice: Choice, candidates: readonly Candidate[]): Cause | undefined {
  const expressions = (choice.selectors ?? []).map(({ cel }) =>
    cel?.expression.replace(/\s+|==\s*true/g, "").replaceAll("'", '"'),
  );
  for (const [feature, hint] of deviceTypes().flatMap(({ features = {} }) => Object.entries(features))) {
    const isAsked = expressions.includes(`device.attributes["${DRIVER}"].${feature}`);
    if (!isAsked || candidates.some(({ device }) => device.attributes?.[feature]?.bool)) continue;
    return {
      reason: "NoDevices",
      because: `claim ${claim} asks for ${feature}, which no device of ${choice.deviceClassName} has`,
      hint,
    };
  }
  return undefined;
}

function tooLarge(claim: string, choice: Choice, candidates: readonly Candidate[]): Cause | undefined {
  for (const [name, amount] of Object.entries(choice.capacity?.requests ?? {})) {
    const limits = candidates.flatMap(({ device }) => {
      const capacity = device.capacity?.[name] ?? device.capacity?.[name.slice(name.indexOf("/") + 1)];
      return capacity ? [capacity.requestPolicy?.validRange?.max ?? capacity.value] : [];
    });
    if (limits.length === 0) {
      const known = new Set(candidates.flatMap(({ device }) => Object.keys(device.capacity ?? {})));
      return {
        reason: "UnknownCapacity",
        because: `claim ${claim} asks for ${name}, which no device of ${choice.deviceClassName} has`,
        hint: `The devices have ${listSome([...known]) || "no capacities"}.`,
      };
    }
    const largest = limits.reduce((best, limit) => (wireAmount(limit) > wireAmount(best) ? limit : best));
    if (wireAmount(amount) <= wireAmount(largest)) continue;
    return {
      reason: "RequestTooLarge",
      because: `claim ${claim} asks for ${amount} of ${name}, and no device gives one claim more than ${largest}`,
      hint: `Ask for at most ${largest}.`,
    };
  }
  return undefined;
}

function full(claim: string, choice: Choice, candidates: readonly Candidate[], evidence: Evidence): Cause | undefined {
  const lacks = candidates.map((candidate) => ({ ...candidate, ...lackOf(choice, candidate) }));
  const roomy = lacks.filter(({ lack }) => !lack);
  const count = choice.count ?? 1;
  if (roomy.length >= count || roomy.some(({ device }) => device.allowMultipleAllocations)) return undefined;
  const nearest = lacks.filter(({ lack }) => lack).sort((a, b) => Number((b.free ?? 0n) - (a.free ?? 0n)))[0];
  if (!nearest?.use || !nearest.report) return undefined;
  const { use, report, lack } = nearest;
  const holders = report.status.claims.filter(({ devices }) =>
    devices.some((held) => held.driver === use.driver && held.name === use.name && !held.adminAccess),
  );
  const names = holders.map((holder) => `${qualifiedName(holder)}${holder.problems ? ` (${holder.state})` : ""}`);
  const preemption = (evidence.pod.spec?.priority ?? 0) > 0 && "Its priority does not help: claims are not preempted.";
  const hints = [
    rolloutAdvice(holders, evidence),
    preemption,
    `\`kubectl nodealloc claims -A --node ${report.node}\` lists the holders.`,
  ];
  return {
    reason: "DeviceFull",
    because:
      `${count > 1 ? `fewer than ${count} devices of ${choice.deviceClassName} have` : `no device of ${choice.deviceClassName} has`} ` +
      `room for claim ${claim}: ${use.name} on ${report.node} ${lack}${names.length > 0 ? `, and is held by ${listSome(names)}` : ""}`,
    hint: hints.filter(Boolean).join(" "),
  };
}

/** For a pod that waits for room which only the pod that it is to replace can give up. Pods are known by their names. */
function rolloutAdvice(holders: readonly ClaimStatus[], { pod }: Evidence): string | undefined {
  const { ownerReferences, labels, namespace } = pod.metadata;
  const owner = ownerReferences?.find(({ controller }) => controller);
  const hash = labels?.["pod-template-hash"];
  const kind = owner?.kind === "ReplicaSet" && hash ? "Deployment" : owner?.kind;
  if (!owner || (kind !== "Deployment" && kind !== "DaemonSet")) return undefined;
  const workload = kind === "Deployment" ? owner.name.slice(0, -`-${hash}`.length) : owner.name;
  const suffix = kind === "Deployment" ? new RegExp(`^-(?!${hash}-)\\w+-\\w{5}$`) : /^-\w{5}$/;
  const older = holders
    .flatMap((holder) => (holder.namespace === namespace ? holder.pods : []))
    .find(({ name = "" }) => name.startsWith(workload) && suffix.test(name.slice(workload.length)));
  return (
    older &&
    `The rolling update of ${kind} ${workload} keeps the old pod ${older.name} until this one runs. ` +
      "Set its maxSurge to 0 and its maxUnavailable to 1, or make room for one more pod."
  );
}
