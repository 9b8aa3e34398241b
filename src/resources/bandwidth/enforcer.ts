import { isDeepStrictEqual } from "node:util";
import { Iproute } from "../../linux/iproute/iproute.ts";
import type { ClaimInfo } from "../../model/claim-info.ts";
import type { ClaimedPod, EnforcementStatus, Enforcer } from "../../model/enforcer.ts";
import type { RecordEvent } from "../../model/event.ts";
import type { EnforcementMode } from "../../model/resource.ts";
import type { Sandbox } from "../../model/sandbox.ts";
import { hasCode, messageOf, NodeallocError } from "../../support/errors.ts";
import type { Logger } from "../../support/logger.ts";
import { qualifiedName } from "../../support/names.ts";
import { type Attachment, type Attachments, newAttachment, podEndOf, stillHasLink } from "./attachments.ts";
import { EGRESS_LIMIT, egressGrantsOf, egressLimitOf, type Share, sharesOf, withEgressLimit } from "./caps.ts";
import type { Floors } from "./floors/floors.ts";
import { withFloors } from "./floors/guarantee.ts";
import { HOOKS, type Link, readHostLinks, readTrafficControl } from "./kernel-state.ts";
import { deviceName, givenIfbName, hostIfbName } from "./link-names.ts";
import { findNamespace, isAlive, sendProbe } from "./pod-network.ts";
import { DIRECTIONS, formatRate } from "./rate.ts";
import { type Pass, Shaper, type Statuses, withRepairsOf } from "./shaper.ts";
import { filtersOn, hookQdisc, ourRedirect, unhookCommands } from "./veth-end.ts";

const egressOf = (shares: readonly Share[]): Share[] => shares.filter(({ direction }) => direction === "egress");
const ifbNamesOf = (claimUid: string): string[] => DIRECTIONS.map((direction) => hostIfbName(claimUid, direction));
/** Keeping a container from starting would not bring its traffic back to a floor that it bypasses. */
const firstLapse = (statuses: Statuses): EnforcementStatus | undefined =>
  [...statuses.values()].find((each) => !each.enforced && each.reason !== "FloorBypassed");

/** By the UID of each claim that has a floor or was granted one. */
function floorsHeld({ egressGrants }: Attachment, statuses: Statuses): Map<string, boolean> {
  const held = new Map<string, boolean>();
  for (const { claimUid, nic, hasFloor } of egressGrants) {
    const status = statuses.get(claimUid);
    const holds = status?.enforced === true && status.guarantees?.[deviceName(nic)]?.guaranteed === true;
    if (holds || hasFloor) held.set(claimUid, holds && held.get(claimUid) !== false);
  }
  return held;
}

async function findUncached(sandbox: Sandbox): Promise<Attachment> {
  const namespace = findNamespace(sandbox);
  return Iproute.in(namespace.path, (inPod) => newAttachment(sandbox, namespace, inPod));
}

export class BandwidthEnforcer implements Enforcer {
  readonly #shaper: Shaper;
  readonly #toldOfFallback = new WeakSet<Attachment>();
  /** The last refusal of each pod's annotation. */
  readonly #refusals = new WeakMap<Attachment, string | undefined>();

  constructor(
    private readonly attachments: Attachments,
    private readonly floors: Floors,
    private readonly recordEvent: RecordEvent,
    private readonly log: Logger,
    /** Under `bestEffort` a pod starts whatever is thrown, and keeps the caps that could be set. */
    private readonly mode: EnforcementMode,
  ) {
    this.#shaper = new Shaper(this.attachments);
  }

  async applyToPod(pod: ClaimedPod): Promise<void> {
    const { attachment, isNew, statuses } = await this.#attachAndShape(pod, "thorough");
    const lapse = firstLapse(statuses);
    if (!lapse) return;
    // A pod that is refused must not count as a user of the claim, or it would spoil the statuses of those that run.
    if (this.mode === "required" && isNew && pod.containers.length === 0) {
      const fields = { pod: qualifiedName(pod.sandbox.pod) };
      await this.#detach(attachment).catch((err) =>
        this.log.warn({ ...fields, err }, "cannot undo a refused pod's caps"),
      );
    }
    throw new NodeallocError(lapse.reason === "ShapingFailed" ? "unavailable" : "unsupported", lapse.message);
  }

  async readBack(pod: ClaimedPod): Promise<Statuses> {
    try {
      return (await this.#attachAndShape(pod, "routine")).statuses;
    } catch (error) {
      const status: EnforcementStatus = { enforced: false, reason: "ShapingFailed", message: messageOf(error) };
      return new Map(pod.claims.map((claim) => [claim.uid, status]));
    }
  }

  async removeFromPod(pod: ClaimedPod): Promise<void> {
    await this.attachments.load();
    const cached = this.attachments.get(pod.sandbox.id);
    // Without a cache file and without a namespace to open, there is nothing that could be removed.
    const attachment = cached ?? (await findUncached(pod.sandbox).catch(() => undefined));
    if (attachment) await this.#detach(attachment, cached === undefined);
  }

  async removeClaim({ uid }: ClaimInfo): Promise<void> {
    await this.#dropShares((claimUid) => claimUid === uid);
    const own = ifbNamesOf(uid);
    await this.#removeLeftovers((names) => names.filter((name) => own.includes(name)), false);
    await this.floors.forget(uid);
  }

  async sweep(held: () => ReadonlySet<string>): Promise<readonly string[]> {
    const pods = await this.#dropShares((claimUid) => !held().has(claimUid));
    const unwantedAmong = (names: readonly string[]) => {
      const wanted = new Set([...held()].flatMap(ifbNamesOf));
      return names.filter((name) => !wanted.has(name));
    };
    let onHost: readonly string[] = [];
    const links = await this.#removeLeftovers((names) => {
      onHost = names;
      return unwantedAmong(names);
    }, true);
    // A claim's cap on the host shows that it has a pod, even if all files are lost.
    const withEgress = [...held()].filter((uid) => onHost.includes(hostIfbName(uid, "egress")));
    return [...pods, ...links, ...(await this.floors.sweep(withEgress))];
  }

  async #attachAndShape(
    pod: ClaimedPod,
    passIfKnown: Pass,
  ): Promise<{ attachment: Attachment; isNew: boolean; statuses: Statuses }> {
    await this.attachments.load();
    const { sandbox, containers } = pod;
    const cached = this.attachments.get(sandbox.id);
    const known = cached && isAlive(cached.namespace) ? cached : undefined;
    const namespace = known?.namespace ?? findNamespace(sandbox);
    return Iproute.in(namespace.path, async (inPod) => {
      const attachment = known ?? (await newAttachment(sandbox, namespace, inPod));
      attachment.pid = sandbox.pid || containers.find((container) => container.pid)?.pid;
      const isNewLimit = this.#setShares(attachment, pod) && known !== undefined;
      const pass = known ? (isNewLimit ? "thorough" : passIfKnown) : "new";
      const caps = await this.#shape(attachment, inPod, pass);
      const floor = await this.floors.read(attachment, passIfKnown !== "routine");
      const statuses = new Map<string, EnforcementStatus>();
      for (const claim of pod.claims) {
        const status = caps.get(claim.uid);
        const ofCaps = status && isNewLimit ? { ...status, repaired: false } : status;
        if (ofCaps)
          statuses.set(
            claim.uid,
            withFloors(ofCaps, claim, (nic) => this.floors.stateOf(nic), floor),
          );
      }
      attachment.floorsHeld = floorsHeld(attachment, statuses);
      return { attachment, isNew: !known, statuses };
    });
  }

  #hasFloors(name: string): boolean {
    const nic = this.floors.stateOf(name);
    return !("reason" in nic) && (nic.isRequired || !nic.obstacle);
  }

  /** Returns whether the pod's egress limit, or the way it counts, has changed while its grants have not, which is no drift. */
  #setShares(attachment: Attachment, pod: ClaimedPod): boolean {
    const { rate, annotated, refusal } = egressLimitOf(pod, attachment.annotatedLimit);
    if (refusal && refusal !== this.#refusals.get(attachment)) {
      const message = `The annotation ${EGRESS_LIMIT} is not applied, and egress ${rate > 0n ? `stays capped at ${formatRate(rate)}` : "is not capped"}: ${refusal}`;
      this.recordEvent({ type: "Warning", reason: "EgressLimitRefused", message, pod: attachment.pod });
    }
    this.#refusals.set(attachment, refusal);
    const [shares, egressGrants] = [
      withEgressLimit(
        sharesOf(pod.claims, (nic) => this.#hasFloors(nic)),
        rate,
      ),
      egressGrantsOf(pod.claims),
    ];
    const isNewLimit =
      isDeepStrictEqual(egressGrants, attachment.egressGrants) &&
      !isDeepStrictEqual(egressOf(shares), egressOf(attachment.shares));
    Object.assign(attachment, { shares, egressGrants, annotatedLimit: annotated });
    return isNewLimit;
  }

  async #shape(attachment: Attachment, inPod: Iproute, pass: Pass): Promise<Statuses> {
    const link = podEndOf(attachment);
    let statuses = await this.#shaper.shape(attachment, inPod, pass);
    if (pass === "new" && link && attachment.heldOnHost.length > 0) {
      await sendProbe(link);
      // The cap inside the pod is no substitute for a shared one, so here the answer cannot wait for the read-back.
      if (this.attachments.sharers(attachment, [...statuses.keys()]).length > 0) {
        statuses = withRepairsOf(statuses, await this.#shaper.shape(attachment, inPod, "routine"));
      }
    }
    const fallback = [...statuses.values()].find((status) => status.reason === "ShapedInPod");
    if (fallback && !this.#toldOfFallback.has(attachment)) {
      this.#toldOfFallback.add(attachment);
      this.recordEvent({ type: "Normal", reason: "ShapedInPod", message: fallback.message, pod: attachment.pod });
    }
    return statuses;
  }

  async #detach(attachment: Attachment, isNew = false): Promise<void> {
    const { namespace } = attachment;
    try {
      if (isAlive(namespace))
        await Iproute.in(namespace.path, (inPod) => this.#shaper.unshape(attachment, inPod, isNew));
    } catch (error) {
      // The runtime may be taking the link or the namespace away just now, and all of ours with it.
      if (await stillHasLink(attachment)) throw error;
    }
    await this.attachments.forget(attachment);
    await this.floors.release(attachment, () => true);
  }

  /** Takes these claims out of the caps of every pod that has them, and forgets pods that are gone. */
  async #dropShares(isUnwanted: (claimUid: string) => boolean): Promise<string[]> {
    await this.attachments.load();
    const removed: string[] = [];
    for (const attachment of this.attachments.all()) {
      const kept = attachment.shares.filter((share) => !isUnwanted(share.claimUid));
      const alive = isAlive(attachment.namespace);
      if (alive && kept.length === attachment.shares.length) continue;
      if (alive) removed.push(`caps of pod ${qualifiedName(attachment.pod)}`);
      if (kept.length === 0 || !alive) {
        await this.#detach(attachment);
      } else {
        attachment.shares = kept;
        await this.floors.release(attachment, isUnwanted);
        await Iproute.in(attachment.namespace.path, (inPod) => this.#shaper.shape(attachment, inPod, "thorough"));
      }
    }
    return removed;
  }

  async #removeLeftovers(unwantedAmong: (names: readonly string[]) => string[], always: boolean): Promise<string[]> {
    const attached = new Set(this.attachments.all().map((attachment) => attachment.link.peerIndex));
    try {
      // Programs of its own: deleting a link is slow, and a starting pod must not queue behind it.
      return await Iproute.in(undefined, (onHost) => removeLeftovers(onHost, attached, unwantedAmong, always));
    } catch (error) {
      // An agent without iproute2 has shaped nothing, and must still be able to let go of claims.
      if (error instanceof Error && hasCode(error.cause, "ENOENT")) return [];
      throw error;
    }
  }
}

async function unhook(
  onHost: Iproute,
  vethNames: readonly string[],
  isLeftover: (target: string) => boolean,
): Promise<string[]> {
  if (vethNames.length === 0) return [];
  const { qdiscs } = await readTrafficControl(onHost, []);
  const hooked = vethNames.filter((name) => hookQdisc({ qdiscs, filters: new Map() }, name)?.kind === "clsact");
  if (hooked.length === 0) return [];
  const state = await readTrafficControl(onHost, hooked);
  const found = hooked
    .map((name) => {
      const ours = HOOKS.filter((hook) => filtersOn(state, name, hook).ours.length > 0);
      return { name, hooks: ours.filter((hook) => isLeftover(ourRedirect(state, name, hook)?.to_dev ?? "")) };
    })
    .filter(({ hooks }) => hooks.length > 0);
  const commands = found.flatMap(({ name, hooks }) => unhookCommands(state, name, hooks, true));
  await onHost.remove("tc", commands);
  return found.map(({ name }) => `filters on ${JSON.stringify(name)}`);
}

/**
 * Deletes ifb devices of ours from the host, going by the kernel alone. The filters that point at them go first, since
 * they would otherwise drop all of a pod's traffic. Returns what it removed.
 *
 * `attached` indexes the host's ends of the pods that we know of, whose own read-back looks after their filters.
 * `unwantedAmong` is asked once the links are listed, and again just before they go. With `always`, it looks for
 * filters that point at nothing even when no ifb device is to go.
 */
async function removeLeftovers(
  onHost: Iproute,
  attached: ReadonlySet<number | undefined>,
  unwantedAmong: (ifbNames: readonly string[]) => string[],
  always: boolean,
): Promise<string[]> {
  const links = await readHostLinks(onHost);
  const ofKind = (kind: string): Link[] =>
    links.filter((link) => link.linkinfo?.info_kind === kind && !attached.has(link.ifindex));
  const unwanted = (): string[] => {
    const given = new Set(unwantedAmong(ofKind("ifb").flatMap((link) => givenIfbName(link) ?? [])));
    return ofKind("ifb")
      .filter((link) => given.has(givenIfbName(link) ?? ""))
      .map((link) => link.ifname);
  };
  const suspects = unwanted();
  if (suspects.length === 0 && !always) return [];
  const veths = ofKind("veth").map((link) => link.ifname);
  const removed = await unhook(onHost, veths, (target) => target === "*" || suspects.includes(target));
  const leftovers = unwanted().filter((name) => suspects.includes(name));
  const commands = leftovers.map((name) => ["link", "del", "dev", name]);
  await onHost.remove("ip", commands);
  return [...removed, ...leftovers.map((name) => `link ${name}`)];
}
