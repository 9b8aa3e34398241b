// Why a pod has no node: a claim is missing, no device can serve a request, or the devices do not meet a constraint.
import { type WireClaim, wireAmount } from "../../kube/wire.ts";
import { GUARANTEED } from "../../model/device.ts";
import { amountFlags, deviceTypes } from "../../resources/registry.ts";
import type { ClaimStatus } from "../../status/schema.ts";
import { DRIVER, qualifiedName } from "../../support/names.ts";
import { listSome } from "../../support/short-list.ts";
import { GUARANTEE_SELECTOR } from "../../workloads/claim-template.ts";
import { isGuaranteed, typeOfClass } from "../../workloads/node-fit.ts";
import { ANNOTATION } from "../../workloads/settings.ts";
import { withheld } from "./agent-trouble.ts";
import { type Candidate, type Choice, lackOf, supplyOf } from "./candidates.ts";
import type { Cause, Evidence } from "./evidence.ts";
import { whyNoTemplate } from "./label.ts";

/** For a pod that has no node yet. */
export function whyUnscheduled(evidence: Evidence): Cause {
  const gates = (evidence.pod.spec?.schedulingGates ?? []).map(({ name }) => name);
  if (gates.length > 0) {
    const hint = "The controller that set them must remove them.";
    return { reason: "NotClaims", because: `it has the scheduling gates ${listSome(gates)}`, hint };
  }
  return whyNoTemplate(evidence) ?? missingClaim(evidence) ?? firstShortage(evidence) ?? schedulersWord(evidence);
}

function firstShortage(evidence: Evidence): Cause | undefined {
  for (const { object } of evidence.claims) {
    if (!object || object.status?.allocation) continue;
    const cause =
      shortageOfClaim(object, evidence) ?? guaranteesApart(object, evidence) ?? unmetConstraint(object, evidence);
    if (cause) return cause;
  }
  return undefined;
}

export function missingClaim({ pod, claims, events }: Evidence): Cause | undefined {
  const missing = claims.find(({ object }) => !object);
  if (!missing) return undefined;
  if (missing.claimName) {
    return { reason: "ClaimMissing", because: `its claim ${missing.claimName} does not exist` };
  }
  const template = pod.spec?.resourceClaims?.find(({ name }) => name === missing.alias)?.resourceClaimTemplateName;
  const refusal = events.find(({ reason }) => reason === "FailedResourceClaimCreation");
  return {
    reason: "ClaimMissing",
    because: `no claim has been made from the template ${template}${refusal ? ` (${refusal.message})` : ""}`,
    hint: "If the template exists, check that no quota or policy refuses the claim, and that kube-controller-manager runs.",
  };
}

/** A request with alternatives is short only when each of them is. */
function shortageOfClaim({ metadata, spec }: WireClaim, evidence: Evidence): Cause | undefined {
  for (const request of spec.devices?.requests ?? []) {
    const choices: Choice[] = request.exactly ? [request.exactly] : (request.firstAvailable ?? []);
    const causes = choices.map((choice) => shortageOf(metadata.name, choice, evidence));
    if (causes.length > 0 && causes.every(Boolean)) return causes[0];
  }
  return undefined;
}

function schedulersWord({ pod }: Evidence): Cause {
  const said = pod.status?.conditions?.find(({ type }) => type === "PodScheduled")?.message;
  if (!said) {
    const hint = `If this lasts, check that ${pod.spec?.schedulerName ?? "the scheduler"} runs.`;
    return { reason: "AwaitingScheduler", because: "the scheduler has not dealt with it yet", hint };
  }
  // What follows is about preemption, and mentions claims whatever the cause.
  const complaint = said.split(/\.? (?:no new claims to deallocate|still not schedulable|preemption:)/)[0] ?? said;
  const because = `the scheduler says: ${complaint}`;
  if (!/claim|device/i.test(complaint)) {
    return { reason: "NotClaims", because, hint: "Its claims are not the cause; see `kubectl describe pod`." };
  }
  return { reason: "Unallocatable", because, hint: "Which claim is at fault is not known." };
}

function shortageOf(claim: string, choice: Choice, evidence: Evidence): Cause | undefined {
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
  const shortageAmong = (among: readonly Candidate[]): Cause | undefined =>
    lacksFeature(claim, choice, among) ??
    tooLarge(claim, choice, among) ??
    (choice.adminAccess ? undefined : full(claim, choice, among, evidence));
  const selected = selectedBy(choice, candidates);
  if (selected.length === 0) return onlyCaps(claim, choice, candidates, evidence);
  const cause = shortageAmong(selected);
  if (!cause || shortageAmong(candidates)) return cause;
  const because = `it asks for a guarantee, and among the devices that give one, ${cause.because}`;
  return { ...cause, because, hint: [cause.hint, capHint(evidence)].filter(Boolean).join(" ") };
}

/** Whether or not they guarantee their grants. */
function withRoom(choice: Choice, evidence: Evidence): Candidate[] | undefined {
  return supplyOf(choice, evidence)?.candidates.filter((each) => choice.adminAccess || !lackOf(choice, each).lack);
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
  const deviceType = typeOfClass(className);
  const amounts = amountFlags().flatMap((flag) => (flag.deviceType === deviceType?.type ? flag.name : []));
  const findings = reports.flatMap(({ node, status: { offers = [], findings = [] } }) => {
    const said = [...offers.filter(({ name }) => amounts.includes(name)), ...findings];
    return [...new Set(said.flatMap(({ message }) => (message ? `${node}: ${message}` : [])))];
  });
  const hint = deviceType?.hints?.none ?? "Check the agent's configuration.";
  return {
    reason: "NoDevices",
    because: `no node that it may run on has a device of ${className}`,
    hint: `${hint} ${findings.length > 0 ? `The agents report: ${findings.slice(0, 3).join("; ")}.` : "Run `kubectl nodealloc doctor`."}`,
  };
}

function lacksFeature(claim: string, choice: Choice, candidates: readonly Candidate[]): Cause | undefined {
  for (const [feature, hint] of deviceTypes().flatMap(({ features = {} }) => Object.entries(features))) {
    const isAsked = hasSelector(choice, ourAttribute(feature));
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

/** The devices that have room for one request. */
interface RequestCandidates {
  readonly request: string;
  readonly driver: string;
  readonly candidates: readonly Candidate[];
}

/** For a claim whose requests can each be served, but not with the attribute that they must have in common. */
function unmetConstraint({ metadata, spec }: WireClaim, evidence: Evidence): Cause | undefined {
  const all = (spec.devices?.requests ?? []).flatMap(({ name, exactly }): RequestCandidates | [] => {
    const supply = exactly && supplyOf(exactly, evidence);
    const candidates = exactly && selectedBy(exactly, withRoom(exactly, evidence) ?? []);
    return supply && candidates?.length ? { request: name, driver: supply.driver, candidates } : [];
  });
  for (const { matchAttribute: attribute, requests = [] } of spec.devices?.constraints ?? []) {
    if (!attribute) continue;
    const bound = all.filter(({ request }) => requests.length === 0 || requests.includes(request));
    const unmet = withoutAttribute(attribute, bound) ?? withoutCommonValue(attribute, bound);
    if (!unmet) continue;
    const because = `claim ${metadata.name} has the constraint matchAttribute: ${attribute}, and ${unmet.because}`;
    return { reason: "ConstraintUnmet", because, hint: unmet.hint };
  }
  return undefined;
}

function attributeOf({ device }: Candidate, driver: string, attribute: string): string | undefined {
  const value = device.attributes?.[attribute] ?? device.attributes?.[attribute.replace(`${driver}/`, "")];
  return value && String(Object.values(value)[0]);
}

const placeOf = ({ device, node }: Candidate): string => (node ? `${device.name} on ${node}` : device.name);

function withoutAttribute(attribute: string, bound: readonly RequestCandidates[]): Omit<Cause, "reason"> | undefined {
  const lacking = bound.find(
    ({ driver, candidates }) => !candidates.some((candidate) => attributeOf(candidate, driver, attribute)),
  );
  if (!lacking) return undefined;
  const { request, driver, candidates } = lacking;
  const deviceType = deviceTypes().find(({ type }) => type === candidates[0]?.device.attributes?.type?.string);
  const hint = driver === DRIVER && attribute.endsWith("/numaNode") ? deviceType?.hints?.noNumaNode : undefined;
  return {
    because: `no device for its request ${request} has that attribute: ${listSome(candidates.map(placeOf))}`,
    hint,
  };
}

function withoutCommonValue(attribute: string, bound: readonly RequestCandidates[]): Omit<Cause, "reason"> | undefined {
  const valued = bound.map(({ driver, candidates }) =>
    candidates.flatMap((candidate) => {
      const value = attributeOf(candidate, driver, attribute);
      return value === undefined ? [] : { ...candidate, value };
    }),
  );
  const keys = valued.map((candidates) => new Set(candidates.map(({ node, value }) => `${node}/${value}`)));
  const suitsAll = ({ node, value }: Candidate & { value: string }): boolean =>
    !node || keys.every((known) => known.has(`${node}/${value}`) || known.has(`/${value}`));
  if (bound.length < 2 || valued.flat().some(suitsAll)) return undefined;
  const values = valued.map(
    (candidates, at) =>
      `${bound[at]?.request}: ${listSome(candidates.map((candidate) => `${placeOf(candidate)} has ${candidate.value}`))}`,
  );
  return {
    because: `the devices that have room do not agree on it (${values.join("; ")})`,
    hint: "Or wait for a holder to end, or ask for less.",
  };
}

// The rest is for a claim that insists on a guarantee, where only caps have room.

/** Only for a selector that is no more than one of these, since CEL is not evaluated here. */
function hasSelector({ selectors = [] }: Choice, ...spellings: string[]): boolean {
  return selectors.some(({ cel }) =>
    spellings.includes(cel?.expression.replace(/\s+|==\s*true/g, "").replaceAll("'", '"') ?? ""),
  );
}

const ourAttribute = (name: string): string => `device.attributes["${DRIVER}"].${name}`;

/** Those that the choice's selector of a guarantee leaves, if it has one. */
function selectedBy(choice: Choice, candidates: readonly Candidate[]): readonly Candidate[] {
  const insists = hasSelector(choice, GUARANTEE_SELECTOR, ourAttribute(GUARANTEED));
  return insists ? candidates.filter(({ device }) => isGuaranteed(device)) : candidates;
}

/** How the pod's owner can settle for a cap. A template that the label's controller made is not theirs to change. */
function capHint({ pod, label }: Evidence): string {
  if (pod.metadata.annotations?.[ANNOTATION])
    return "To accept a cap instead, give the workload `kubectl nodealloc set --no-guaranteed`.";
  return label ? "" : `To accept a cap instead, take the selector of \`${GUARANTEED}\` out of the claim's template.`;
}

/** For a choice whose candidates are all capped. */
function onlyCaps(claim: string, choice: Choice, capped: readonly Candidate[], evidence: Evidence): Cause {
  const [why] = capped.flatMap(({ node, device, report }) => {
    const offer = report?.status.offers?.find(({ devices, message }) => message && devices?.includes(device.name));
    return offer ? `On ${node}: ${offer.message?.replace(/\.$/, "")}.` : [];
  });
  const isOld = capped.every(({ device }) => !device.attributes?.[GUARANTEED]);
  const nodes = listSome(new Set(capped.map(({ node }) => node)));
  return {
    reason: "OnlyCapped",
    because: `claim ${claim} asks for a guarantee, and no device of ${choice.deviceClassName} on ${nodes} gives one`,
    hint: [isOld ? "Those agents are too old to publish it, so upgrade them." : why, capHint(evidence)]
      .join(" ")
      .trim(),
  };
}

/** For a claim whose guarantees each exist, but on different nodes. */
function guaranteesApart({ metadata, spec }: WireClaim, evidence: Evidence): Cause | undefined {
  const requests = (spec.devices?.requests ?? []).flatMap(({ name, exactly, firstAvailable = [] }) => {
    const choices = (exactly ? [exactly] : firstAvailable).map((choice) => ({
      choice,
      found: withRoom(choice, evidence),
    }));
    if (!choices.every(({ found }) => found?.every(({ node }) => node))) return [];
    const candidates = choices.flatMap(({ found = [] }) => found);
    return { name, candidates, kept: choices.flatMap(({ choice, found = [] }) => selectedBy(choice, found)) };
  });
  const nodesOf = (candidates: readonly Candidate[]): Set<string> => new Set(candidates.map(({ node }) => node));
  const overlap = ([first, ...rest]: Set<string>[]): boolean =>
    [...(first ?? [])].some((node) => rest.every((nodes) => nodes.has(node)));
  const selected = requests.map(({ kept }) => nodesOf(kept));
  if (overlap(selected) || !overlap(requests.map(({ candidates }) => nodesOf(candidates)))) return undefined;
  const places = requests.map(({ name }, at) => `${name} on ${listSome(selected[at] ?? [])}`);
  return {
    reason: "OnlyCapped",
    because: `no one node has room for all that claim ${metadata.name} wants guaranteed (${places.join("; ")})`,
    hint: capHint(evidence),
  };
}
