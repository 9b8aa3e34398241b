import { isDeepStrictEqual } from "node:util";
import type { Iproute } from "../../linux/iproute/iproute.ts";
import type { EnforcementStatus } from "../../model/enforcer.ts";
import { qualifiedName } from "../../support/names.ts";
import { type Attachment, type Attachments, capsOn, podEndOf } from "./attachments.ts";
import { type Cap, capsOf } from "./caps.ts";
import { convergeSide, dumpPod, HostDumper, isInOrder, noneHold, type Problem, type SideOutcome } from "./converge.ts";
import { POD_IFB_NAME } from "./link-names.ts";
import { indexIfUp } from "./pod-network.ts";
import { formatRate } from "./rate.ts";

/** `new`: nothing is cached of the pod. `thorough`: look at everything afresh. `routine`: as cheaply as is safe. */
export type Pass = "new" | "thorough" | "routine";

/** By claim UID. */
export type Statuses = ReadonlyMap<string, EnforcementStatus>;

/** While the host holds the caps, the pod's own are a reserve, and are looked at in one routine pass out of these. */
const RESERVE_CHECK_INTERVAL = 10;

/**
 * Caps a pod on both ends of its link. The host's end is out of the pod's reach and lets pods share a cap. But a tcx
 * program can bypass it at any moment and unseen, so the same cap is always in place inside the pod as well.
 */
export class Shaper {
  readonly #dumper: HostDumper;
  readonly #routinePasses = new WeakMap<Attachment, number>();
  /** The index of the ifb device in each pod, after the last look at the pod's side. */
  readonly #podIfbs = new WeakMap<Attachment, number | undefined>();

  constructor(private readonly attachments: Attachments) {
    this.#dumper = new HostDumper(attachments);
  }

  /** Brings both sides in line with the attachment's shares. A side that fails shows in the statuses. */
  async shape(attachment: Attachment, inPod: Iproute, pass: Pass): Promise<Statuses> {
    const statuses = await this.#shapeBoth(attachment, inPod, pass);
    const mtu = Math.max(attachment.hostMtu ?? 0, podEndOf(attachment)?.mtu ?? attachment.link.mtu);
    if (mtu === attachment.link.mtu) return statuses;
    // The buckets must follow, and that is no drift.
    attachment.link.mtu = mtu;
    return withRepairsOf(statuses, await this.#shapeBoth(attachment, inPod, "thorough"));
  }

  async #shapeBoth(attachment: Attachment, inPod: Iproute, pass: Pass): Promise<Statuses> {
    const caps = capsOn(attachment);
    const failed = (error: unknown) => noneHold(caps, "ShapingFailed", error);
    const onHost = this.#shapeOnHost(attachment, pass).catch(failed);
    const isThorough = pass !== "routine" || this.#isReserveDue(attachment) || this.#hasLostIfb(attachment);
    const needsPod = isThorough || (await onHost).changed || Object.keys((await onHost).problems).length > 0;
    const pod = needsPod ? await this.#shapeInPod(attachment, inPod, caps, pass, isThorough).catch(failed) : undefined;
    const host = await onHost;
    if (pod) this.#podIfbs.set(attachment, indexIfUp(attachment, POD_IFB_NAME));

    // Cilium deletes the host's filters at each reload of an endpoint. That is no change for a cap that the pod's end held.
    const reliedOnPod =
      caps.some((cap) => !attachment.heldOnHost.includes(cap.direction)) &&
      pod?.changed === false &&
      Object.keys(pod.problems).length === 0;
    attachment.heldOnHost = caps.map((cap) => cap.direction).filter((direction) => !host.problems[direction]);
    const changed = host.changed || pod?.changed === true;
    await this.attachments.save(attachment, changed);
    const evidence = caps.map((cap) => ({
      cap,
      host: host.problems[cap.direction],
      pod: pod?.problems[cap.direction],
      sharers: this.attachments.sharers(attachment, cap.claimUids),
    }));
    return judgeClaims(evidence, changed && !reliedOnPod);
  }

  /** Takes all of ours off both ends of the pod's link. */
  async unshape(attachment: Attachment, inPod: Iproute, isNew: boolean): Promise<void> {
    const host = await this.#dumper.fresh(attachment);
    const sides = [...(host ? [host] : []), await dumpPod(attachment, inPod)];
    await Promise.all(sides.map((dump) => convergeSide(attachment, dump, [], isNew)));
  }

  #isReserveDue(attachment: Attachment): boolean {
    const passes = (this.#routinePasses.get(attachment) ?? 0) + 1;
    this.#routinePasses.set(attachment, passes);
    return passes % RESERVE_CHECK_INTERVAL === 0;
  }

  /** All that the pod receives goes through that device, so its loss cannot wait. */
  #hasLostIfb(attachment: Attachment): boolean {
    if (!attachment.shares.some(({ direction }) => direction === "ingress")) return false;
    const index = indexIfUp(attachment, POD_IFB_NAME);
    return index !== (this.#podIfbs.has(attachment) ? this.#podIfbs.get(attachment) : (index ?? 0));
  }

  /** A claim feeds one bucket. A pod that would add it to other claims than its first user did cannot join. */
  #rivalFor(attachment: Attachment, cap: Cap): Attachment | undefined {
    return this.attachments.sharers(attachment, cap.claimUids).find((other) => {
      const theirs = capsOn(other).find(({ direction }) => direction === cap.direction);
      return other.heldOnHost.includes(cap.direction) && !isDeepStrictEqual(theirs?.claimUids, cap.claimUids);
    });
  }

  async #shapeOnHost(attachment: Attachment, pass: Pass): Promise<SideOutcome> {
    const claimUids = attachment.shares.map(({ claimUid }) => claimUid);
    // The pods of a claim share its bucket, which must pass the largest frame of any.
    const mtus = [attachment, ...this.attachments.sharers(attachment, claimUids)].map(({ link }) => link.mtu);
    const wanted = capsOf(attachment.shares, Math.max(...mtus));
    const refused: SideOutcome["problems"] = {};
    for (const cap of wanted) {
      const rival = this.#rivalFor(attachment, cap);
      if (!rival) continue;
      const message = `the cap adds up other claims than that of ${qualifiedName(rival.pod)}`;
      refused[cap.direction] = { reason: "ShapingBlocked", message };
    }
    const caps = wanted.filter((cap) => !refused[cap.direction]);
    let dump = pass === "routine" ? await this.#dumper.recent(attachment) : undefined;
    // Nothing is changed on the word of an old tc dump: a pod that shares the cap may have repaired it since.
    if (!dump || !isInOrder(attachment, dump, caps)) dump = await this.#dumper.fresh(attachment);
    if (!dump) return noneHold(wanted, "ShapingBlocked", "the pod's link is not a veth to the host");
    attachment.hostMtu = dump.veth.link.mtu;
    const { changed, problems } = await convergeSide(attachment, dump, caps, pass === "new");
    return { changed, problems: { ...problems, ...refused } };
  }

  async #shapeInPod(
    attachment: Attachment,
    inPod: Iproute,
    caps: readonly Cap[],
    pass: Pass,
    isThorough: boolean,
  ): Promise<SideOutcome> {
    // A new attachment has only just listed its links.
    const known = pass === "new" || !isThorough ? attachment.podLinks : undefined;
    let dump = await dumpPod(attachment, inPod, known);
    if (known && pass !== "new" && !isInOrder(attachment, dump, caps)) dump = await dumpPod(attachment, inPod);
    const outcome = await convergeSide(attachment, dump, caps, pass === "new");
    if (outcome.changed) attachment.podLinks = undefined;
    return outcome;
  }
}

export interface Evidence {
  readonly cap: Cap;
  /** Absent where that side holds the cap. */
  readonly host?: Problem;
  readonly pod?: Problem;
  /** The other pods that draw on the cap's claims in its direction. */
  readonly sharers: readonly Attachment[];
}

function judgeCap({ cap, host, pod, sharers }: Evidence): EnforcementStatus {
  const what = `${cap.direction} ${formatRate(cap.rate)}`;
  const apart = host ? sharers[0] : sharers.find((other) => !other.heldOnHost.includes(cap.direction));
  if (apart) {
    const why = host ? `for this pod ${host.message}` : "that pod is not capped there";
    const message = `${what} is shared with pod ${qualifiedName(apart.pod)}, which works only on the host's side, but ${why}; give each pod a claim of its own`;
    return { enforced: false, reason: "SharedCapUnavailable", message };
  }
  if (!host) return { enforced: true, reason: "ShapedOnHost", message: `${what} is capped on the host's side` };
  if (!pod) {
    const message = `${what} is capped only inside the pod, where NET_ADMIN can undo it: ${host.message}`;
    return { enforced: true, reason: "ShapedInPod", message };
  }
  const message = `${what} is not capped: on the host ${host.message}; in the pod ${pod.message}`;
  return { enforced: false, reason: pod.reason, message };
}

const severity = (status: EnforcementStatus): number => (status.enforced ? Number(status.reason === "ShapedInPod") : 2);

/** One status for each claim, with the reason of its weaker direction. */
function judgeClaims(evidence: readonly Evidence[], repaired: boolean): Map<string, EnforcementStatus> {
  const statuses = new Map<string, EnforcementStatus>();
  for (const each of evidence) {
    const status = judgeCap(each);
    for (const uid of each.cap.claimUids) {
      const other = statuses.get(uid);
      const weaker = other && severity(other) >= severity(status) ? other : status;
      const message = other ? `${other.message}. ${status.message}` : status.message;
      statuses.set(uid, { ...weaker, message, ...(repaired && { repaired }) });
    }
  }
  return statuses;
}

/** What a second pass changes is our own doing, so only the first tells of drift. */
export function withRepairsOf(first: Statuses, second: Statuses): Statuses {
  return new Map([...second].map(([uid, each]) => [uid, { ...each, repaired: first.get(uid)?.repaired }]));
}
