/**
 * When a claim is `Enforced`, when a grant is `Guaranteed`, and what the pods are told.
 *
 * A claim is enforced while NRI is connected and, on each of its pods, no other pod came first, no resource has an
 * obstacle, and every value that it depends on is in the kernel. Nothing is enforced under `enforcement: none`, for
 * admin access, or after an operator's release.
 *
 * A grant is guaranteed while its claim is enforced, its device is healthy, a container that it binds has started, and
 * its resource says so on each pod. The guarantee is lost when it was promised and does not hold. It is promised once
 * it has held, if the claim selected it, or if the device offered it when the pod was starting.
 */

import { boundContainers, type ClaimInfo, type Grant, requestsOf } from "../model/claim-info.ts";
import type { HeldClaim } from "../model/claim-reader.ts";
import type { AllocatedDevice, ClaimView, GuaranteeCondition } from "../model/cluster.ts";
import { type Device, type Finding, GUARANTEED } from "../model/device.ts";
import type { ClaimedPod, EnforcementStatus, GrantGuarantee, Guarantee, ObservedStatus } from "../model/enforcer.ts";
import { CAVEATS, type Reason, remedyFor } from "../model/reasons.ts";
import type { EnforcementMode, Resource } from "../model/resource.ts";
import type { ResourceDefinition } from "../model/resource-definition.ts";
import type { Pod } from "../pods/pod.ts";
import { messageOf } from "../support/errors.ts";
import { DRIVER } from "../support/names.ts";
import type { Engine } from "./engine.ts";
import type { Repair } from "./repairs.ts";
import type { Reporter } from "./reporter.ts";

/** By claim UID. */
export type Statuses = ReadonlyMap<string, EnforcementStatus>;

function failed(reason: Reason, message: string): EnforcementStatus {
  return { enforced: false, reason, message };
}

const ENFORCEMENT_OFF = failed(
  "EnforcementOff",
  "The agent runs with enforcement: none, so this grant is counted and not enforced",
);
const ADMIN_ACCESS = failed("AdminAccess", "Admin access is neither charged nor enforced");
/** The claim stays allocated, so its status would otherwise go on saying that it is enforced. */
export const RELEASED_BY_HAND = failed("ReleasedByHand", "An operator released it on the node");
export const RECORD_LOST = failed("RecordLost", "The node has lost the claim's record, and cannot check the grant");

/** What the ResourceClaim says of one grant, given what `statusOfClaim` says. `undefined` while that is not known. */
export function statusOfGrant(
  { adminAccess }: Grant,
  mode: EnforcementMode,
  ofClaim: ObservedStatus | undefined,
): ObservedStatus | undefined {
  if (adminAccess) return ADMIN_ACCESS;
  return mode === "none" ? ENFORCEMENT_OFF : ofClaim;
}

export function mayBeInUse({ state, info }: HeldClaim): boolean {
  return state === "Prepared" && info.grants.some((grant) => !grant.adminAccess);
}

/** The worst over the claim's pods. `undefined` while no pod runs on it, and until its first read-back. */
export function statusOfClaim(
  uid: string,
  held: HeldClaim | undefined,
  users: readonly Pod[],
  outage: string | undefined,
): ObservedStatus | undefined {
  if (outage !== undefined) return held && mayBeInUse(held) ? failed("RuntimeUnavailable", outage) : undefined;
  const statuses = users.flatMap((pod) => pod.statuses.get(uid) ?? []);
  const worst = statuses.find(({ enforced }) => !enforced) ?? statuses[0];
  if (!worst || statuses.length === 1) return worst;
  const guarantees = Object.keys(worst.guarantees ?? {}).map((device) => {
    const answers = statuses.map((status) => status.guarantees?.[device] ?? ONLY_CAPPED);
    return [device, answers.find(({ guaranteed }) => !guaranteed) ?? answers[0]];
  });
  const started = statuses.flatMap((status) => status.started ?? []);
  return { ...worst, guarantees: Object.fromEntries(guarantees), started };
}

/** One resource's answer for each of the pod's claims. A claim that gets no answer is not enforced. */
export async function readStatuses(resource: Resource, pod: Pod, view: ClaimedPod, engine: Engine): Promise<Statuses> {
  const fromEngine = async (): Promise<Statuses> => {
    const plan = await engine.settle(pod, resource);
    return new Map(
      view.claims.map((claim) => {
        const described = plan.describe(view, claim);
        const fault = engine.faultsOf(claim.uid).find((each) => each.resource === resource);
        return [claim.uid, described.enforced && fault ? failed(fault.reason, fault.message) : described];
      }),
    );
  };
  let why = "the kernel was not asked";
  const statuses = await (resource.enforcer.readBack?.(view) ?? fromEngine()).catch((error: unknown) => {
    why = messageOf(error);
  });
  return new Map(view.claims.map(({ uid }) => [uid, statuses?.get(uid) ?? failed("ReadBackFailed", why)]));
}

export interface Evidence {
  /** From each of the claim's resources. */
  readonly answers: readonly EnforcementStatus[];
  /** Why the pod may not have the claim now. */
  readonly conflict?: string;
  readonly repair?: Repair;
  /** The pod had not been seen with its limits since its claims changed, or since the agent connected. */
  readonly late: boolean;
  readonly started?: readonly string[];
}

/**
 * The requests of which a container has started in this sandbox, even if it is between restarts now. An init container
 * counts only for a request that binds no other kind, since the pod's work may yet fail to start after it.
 */
export function startedRequests(pod: Pod, claim: ClaimInfo): string[] {
  const { uid } = pod.sandbox.pod;
  const containers = claim.pods.find((user) => user.uid === uid)?.containers ?? [];
  return requestsOf(claim).filter((request) => {
    const bound = boundContainers({ claim, request }, uid);
    const lasting = containers.filter(({ name, role }) => role !== "init" && bound.includes(name));
    // An agent that came after the init containers learns from the others that they have run.
    const witnesses =
      lasting.length > 0 ? lasting : containers.filter(({ name, role }) => role === "app" || bound.includes(name));
    return witnesses.length > 0 ? witnesses.some(({ name }) => pod.everStarted.has(name)) : pod.everStarted.size > 0;
  });
}

/** The claim's status on one pod. */
export function statusOnPod({ answers, conflict, repair, late, started }: Evidence): ObservedStatus | undefined {
  if (conflict) return failed("ClaimInUse", conflict);
  const failures = answers.filter(({ enforced }) => !enforced);
  const deciding = failures.length > 0 ? failures : answers;
  // A reason other than the plain one may carry a caveat, which must not be lost.
  const first = deciding.find(({ reason }) => reason !== "Enforced") ?? deciding[0];
  return (
    first && {
      enforced: first.enforced,
      reason: first.reason,
      message: deciding.map(({ message }) => message).join("; "),
      guarantees: Object.assign({}, ...answers.map(({ guarantees }) => guarantees)),
      started,
      // A value that the runtime cannot set is missing for a moment at each start, which is no lapse.
      repaired: repair === "drift" || (repair === "missing" && late) || answers.some(({ repaired }) => repaired),
    }
  );
}

const NOT_STARTED: Guarantee = {
  guaranteed: false,
  reason: "NotStarted",
  message:
    "The grant is only set aside, because no container that it binds has been seen to start. Ask `kubectl nodealloc why`.",
};
const ONLY_CAPPED: Guarantee = {
  guaranteed: false,
  reason: "Capped",
  message: "The grant is capped, and nothing confirms that other pods are kept from it.",
};

/** Begins the message of a lost guarantee. That is also how the next agent learns that it was promised. */
const LOST = "The guarantee is lost. ";

/** For a grant that is not even enforced, or whose device has a fault. */
export function withoutGuarantee({ reason, message }: Finding): Guarantee {
  const why = message.replace(/^[A-Z](?=[a-z])/, (letter) => letter.toLowerCase()).replace(/\.$/, "");
  const remedy = remedyFor(reason) ?? "";
  return { guaranteed: false, reason, message: `The pod has at most a cap: ${why}. ${remedy}`.trim() };
}

export interface GrantEvidence {
  readonly grant: Grant;
  /** What `statusOfGrant` says. */
  readonly status: ObservedStatus | undefined;
  /** The runtime has said that none of the claim's pods has started a container. */
  readonly idle: boolean;
  /** The device's. */
  readonly fault: string | undefined;
  /** What `selectsGuarantee` says, and what `offersGuarantee` said before a container had started. */
  readonly selected: boolean;
  readonly offered: boolean;
  /** The guarantee has held before, or been lost. */
  readonly promised: boolean;
}

function judged(guarantee: Guarantee, isOwed: boolean): GrantGuarantee {
  const lost = isOwed && !guarantee.guaranteed;
  return { ...guarantee, lost, message: lost ? LOST + guarantee.message : guarantee.message };
}

/** For a share of a claim that has no record, which is neither read back nor repaired. */
export function judgeUnrecorded(share: AllocatedDevice, view: ClaimView): GrantGuarantee {
  const stored = storedGuarantee(share, view);
  return judged(withoutGuarantee(RECORD_LOST), Boolean(stored?.guaranteed || stored?.lost));
}

/** `undefined` while a pod runs and has not been read back. */
export function judgeGuarantee(evidence: GrantEvidence): GrantGuarantee | undefined {
  const { grant, status, idle, fault, offered } = evidence;
  const started = status?.started?.includes(grant.request) === true;
  const promised = !grant.adminAccess && (evidence.promised || (evidence.selected && started));
  if (status?.enforced === false) {
    // The lapse may be that of another device, and its remedy then not enough for this one.
    const [lapse, own] = [withoutGuarantee(status), status.guarantees?.[grant.device]];
    const besides = own?.guaranteed === false && own.reason !== status.reason ? ` Besides, ${own.message}` : "";
    return judged({ ...lapse, message: lapse.message + besides }, promised);
  }
  if (!status && !idle) return undefined;
  if (!status || !started) return judged(NOT_STARTED, false);
  if (fault) return judged(withoutGuarantee({ reason: "DeviceUnhealthy", message: fault }), promised);
  const guarantee = status.guarantees?.[grant.device] ?? ONLY_CAPPED;
  // A caveat comes of the pod's own spec, such as a request below its grant, so the device has broken no promise.
  return judged(guarantee, promised || (offered && !(guarantee.reason in CAVEATS)));
}

export function offersGuarantee(grant: Grant, device: Device | undefined): boolean {
  return grantedCapacities(grant).some((name) => device?.capacities[name]?.guaranteed);
}

export function readGuarantee({ status, reason, message }: GuaranteeCondition): GrantGuarantee {
  return { guaranteed: status === "True", lost: message.startsWith(LOST), reason: reason as Reason, message };
}

/** The grant's condition as an earlier agent left it. */
export function storedGuarantee(
  { device, shareId }: Pick<Grant, "device" | "shareId">,
  view: ClaimView | undefined,
): GrantGuarantee | undefined {
  const stored = view?.guarantees?.find((each) => each.device === device && each.shareId === shareId);
  return stored && readGuarantee(stored);
}

/** Whether the request takes only devices that promise a guarantee, and asks for something that one can cover. */
export function selectsGuarantee(grant: Grant, view: ClaimView | undefined, resource?: ResourceDefinition): boolean {
  const { deviceTypes = [], flags = [] } = resource ?? {};
  const isAlwaysCap = (name: string): boolean => flags.some((flag) => flag.capacity === name && flag.isAlwaysCap);
  if (grantedCapacities(grant).every(isAlwaysCap)) return false;
  const promises = [GUARANTEED, ...deviceTypes.flatMap(({ features = {} }) => Object.keys(features))];
  const expressions = view?.selectors?.[[grant.request, grant.subrequest].filter(Boolean).join("/")] ?? [];
  return requiredAttributes(expressions).some((name) => promises.includes(name));
}

const QUOTED_DRIVER = `["']${DRIVER.replaceAll(".", "\\.")}["']`;
const ATTRIBUTE = String.raw`device\.attributes\[${QUOTED_DRIVER}\](?:\.\??(\w+)|\[\??["'](\w+)["']\])`;
const DEMAND = new RegExp(String.raw`^\(*(?:true==)?${ATTRIBUTE}(?:\.orValue\(false\))?\)*(?:==true|!=false)?\)*$`);

/**
 * Those of our attributes that a request's CEL selectors require to be true. CEL is not evaluated, so an expression with
 * an alternative or a negated group requires nothing.
 */
function requiredAttributes(expressions: readonly string[]): string[] {
  return expressions
    .map((expression) => expression.replace(/\/\/.*|\s/g, ""))
    .filter((expression) => !/\|\||!\(|[^.[]\?|\)(==false|!=true)/.test(expression))
    .flatMap((expression) => expression.split("&&"))
    .flatMap((term) => DEMAND.exec(term)?.slice(1).find(Boolean) ?? []);
}

function grantedCapacities({ amounts }: Grant): string[] {
  return Object.keys(amounts).filter((name) => amounts[name] !== 0n);
}

/** Tells the pod of a new failure, and of each repair. Call it before the status is stored. */
export function reportStatus(
  reporter: Reporter,
  pod: Pod,
  claim: ClaimInfo,
  status: EnforcementStatus,
  late: boolean,
): void {
  const before = pod.statuses.get(claim.uid);
  if (!status.enforced) {
    const isKnown = before?.enforced === false && before.reason === status.reason;
    if (!isKnown) reporter.notEnforced(pod.sandbox.pod, status.message, claim);
  } else if (status.repaired && late) {
    reporter.enforcedLate(pod.sandbox.pod, claim, status.message);
  } else if (status.repaired) {
    reporter.driftRepaired(pod.sandbox.pod, claim, status.message);
  }
}
