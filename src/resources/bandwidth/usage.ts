import { join } from "node:path";
import { readCount } from "../../linux/cgroup-files.ts";
import { Iproute } from "../../linux/iproute/iproute.ts";
import { type ClaimInfo, chargedGrants } from "../../model/claim-info.ts";
import type { Device } from "../../model/device.ts";
import type { LiveSandbox } from "../../model/sandbox.ts";
import type { Contest, Figures, MeasuredPod, Measurement, UsageDefinition } from "../../model/usage.ts";
import { cellOf, column, measureEach, percent, roundedUp, show, showBesideGrant, sumKnown } from "../usage.ts";
import { type Attachment, type Attachments, capsOn } from "./attachments.ts";
import type { Cap } from "./caps.ts";
import { classId } from "./floors/tree.ts";
import { RESOURCE_NAME, rateOf } from "./grants.ts";
import { readTrafficControl, type TrafficControl } from "./kernel-state.ts";
import { hostIfbName, POD_IFB_NAME } from "./link-names.ts";
import { type LinkBytes, readLinkBytes, readOwnProcNet, tcpCounter } from "./pod-network.ts";
import { DIRECTIONS, type Direction, formatRate } from "./rate.ts";
import { rootQdisc } from "./veth-end.ts";

/** Drops inside a pod take a program to read, so one reading enters only the pods that were closest to their caps. */
const MOST_PODS_ENTERED = 6;

interface InPod {
  /** The link's counters when the drops were read. */
  readonly bytes: LinkBytes;
  readonly drops: Readonly<Record<Direction, number | undefined>>;
}

/** Reads the counters of pods' links and qdiscs. A pod has one link, so each of its claims shows all of its traffic. */
export class TrafficCounters {
  readonly #inPods = new WeakMap<Attachment, InPod>();

  constructor(private readonly attachments: Attachments) {}

  async measure(pods: readonly MeasuredPod[]): Promise<Measurement[]> {
    const carried = new Map<Attachment, LinkBytes>();
    for (const attachment of pods.flatMap(({ sandbox }) => this.attachments.get(sandbox.id) ?? [])) {
      // A pod may end at any moment.
      const bytes = await readLinkBytes(attachment).catch(() => undefined);
      if (bytes) carried.set(attachment, bytes);
    }
    const busiest = [...carried]
      .map(([attachment, bytes]) => ({ attachment, bytes, seconds: this.#secondsAtCap(attachment, bytes) }))
      .filter(({ seconds }) => seconds > 0)
      .sort((a, b) => b.seconds - a.seconds)
      .slice(0, MOST_PODS_ENTERED);
    const [onHost] = await Promise.all([
      Iproute.in(undefined, (iproute) => readTrafficControl(iproute, [])),
      ...busiest.map(({ attachment, bytes }) => this.#readInPod(attachment, bytes).catch(() => {})),
    ]);
    return measureEach(pods, ({ sandbox }, claim) => {
      const attachment = this.attachments.get(sandbox.id);
      return { ...granted(claim), ...(attachment && this.#used(attachment, claim, carried.get(attachment), onHost)) };
    });
  }

  /** How long the pod's caps take to pass what it has carried since its drops were read. */
  #secondsAtCap(attachment: Attachment, bytes: LinkBytes): number {
    const before = this.#inPods.get(attachment)?.bytes;
    const seconds = ({ direction, rate }: Cap): number =>
      (8 * (bytes[direction] - (before?.[direction] ?? -1))) / Number(rate);
    return Math.max(0, ...capsOn(attachment).map(seconds));
  }

  async #readInPod(attachment: Attachment, bytes: LinkBytes): Promise<void> {
    const state = await Iproute.in(attachment.namespace.path, (inPod) => readTrafficControl(inPod, []));
    const drops = {
      egress: rootQdisc(state, attachment.link.name)?.drops,
      ingress: rootQdisc(state, POD_IFB_NAME)?.drops,
    };
    this.#inPods.set(attachment, { bytes, drops });
  }

  #used(attachment: Attachment, claim: ClaimInfo, bytes: LinkBytes | undefined, onHost: TrafficControl): Figures {
    const { floor, egressGrants, floorsHeld } = attachment;
    const inFloor = [...new Set(egressGrants.map(({ nic }) => nic))]
      .flatMap((nic) => onHost.qdiscs.get(nic) ?? [])
      .filter(({ parent }) => floor && parent === classId(floor.minor));
    const figures: Record<string, number | undefined> = {};
    for (const { direction, claimUids, rate } of capsOn(attachment)) {
      if (!attachment.shares.some((share) => share.claimUid === claim.uid && share.direction === direction)) continue;
      figures[`${direction}_bytes_total`] = bytes?.[direction];
      figures[`${direction}_drops_total`] = sumKnown([
        this.#inPods.get(attachment)?.drops[direction],
        rootQdisc(onHost, hostIfbName(claimUids[0], direction))?.drops,
        ...(direction === "egress" ? inFloor.map(({ drops }) => drops) : []),
      ]);
      figures[`${direction}_limit_bits_per_second`] = Number(rate);
    }
    const isHeld = floorsHeld?.get(claim.uid);
    return { ...figures, egress_floor_held: isHeld === undefined ? undefined : Number(isHeld) };
  }
}

function granted(claim: ClaimInfo): Figures {
  const grants = chargedGrants(claim, RESOURCE_NAME);
  const rate = (direction: Direction) => Number(rateOf(grants, direction)) || undefined;
  return { egress_granted_bits_per_second: rate("egress"), ingress_granted_bits_per_second: rate("ingress") };
}

const byDirection = (query: (direction: Direction) => string): Record<string, string> =>
  Object.fromEntries(DIRECTIONS.map((direction) => [direction, query(direction)]));

const bitsPerSecond = (direction: Direction): string =>
  `8 * rate(nodealloc_claim_${direction}_bytes_total[$__rate_interval])`;

const besideGrant = (figures: Figures, direction: Direction): string =>
  showBesideGrant(
    figures[`${direction}_used_bits_per_second`],
    figures[`${direction}_granted_bits_per_second`],
    "bitsPerSecond",
  );

/** Over all links but the loopback. A pod with `hostNetwork` has no figures of its own. */
export function measureUse({ sandbox }: LiveSandbox): Figures {
  const links = readOwnProcNet("dev", sandbox)?.flatMap((line) => /^ *(?!lo:)\S+: *(\d.*)/.exec(line)?.[1] ?? []);
  const total = (field: number) => sumKnown(links?.map((counts) => Number(counts.split(/ +/)[field])) ?? []);
  return { ingress_bytes_total: total(0), egress_bytes_total: total(8) };
}

export function measureWaiting({ sandbox }: LiveSandbox): Figures {
  const snmp = readOwnProcNet("snmp", sandbox);
  return { tcp_segments_total: tcpCounter(snmp, "OutSegs"), tcp_retransmits_total: tcpCounter(snmp, "RetransSegs") };
}

export function measureDevice(sysfsDir: string, { attributes }: Device): Figures {
  const bits = (file: string): number | undefined => {
    const bytes = readCount(join(sysfsDir, "class/net", String(attributes.interface), "statistics", file));
    return bytes && 8 * bytes;
  };
  return { egress_total: bits("tx_bytes"), ingress_total: bits("rx_bytes") };
}

const used = (direction: Direction) => column(`${direction}_used_bits_per_second`, "bitsPerSecond");
const RETRANSMITS = column("tcp_retransmits_per_second", "count");

function contest(direction: Direction): Contest {
  return {
    amount: direction,
    noun: "the network",
    used: used(direction),
    granted: `${direction}_granted_bits_per_second`,
    isCap: true,
    heldBack({ tcp_retransmits_per_second: again = 0, tcp_segments_per_second: first = 0 }) {
      const share = again / (first + again);
      const isLosing = direction === "egress" && again >= 2 && share >= 0.02;
      return isLosing ? { sign: `had to send ${percent(share)} of its TCP segments again` } : undefined;
    },
    // What a pod sends while it is held back is far from what it would.
    enough: (figures, least) =>
      formatRate(roundedUp(Math.max(10e6, least, 2 * (figures[used(direction).figure] ?? 0)))),
  };
}

function rates(figures: Figures, perSecond: Figures): Figures {
  const { egress_bytes_total: out, ingress_bytes_total: into } = perSecond;
  const { egress_granted_bits_per_second: granted = 0, egress_limit_bits_per_second: limit = 0 } = figures;
  const sent = out && Math.round(8 * out);
  return {
    tcp_segments_per_second: perSecond.tcp_segments_total,
    tcp_retransmits_per_second: perSecond.tcp_retransmits_total,
    egress_used_bits_per_second: sent,
    ingress_used_bits_per_second: into && Math.round(8 * into),
    // A burst can pass the grant for a moment without borrowing anything.
    egress_borrowed_bits_per_second: sent && Math.max(0, Math.min(sent, limit) - granted),
  };
}

export const bandwidthUsage: UsageDefinition = {
  metrics: {
    ...Object.fromEntries(
      DIRECTIONS.flatMap((direction) => [
        [`${direction}_granted_bits_per_second`, `The ${direction} granted.`],
        [`${direction}_limit_bits_per_second`, `The cap on the pod's ${direction}, over all of its claims.`],
        [`${direction}_bytes_total`, `The pod's ${direction}.`],
        [`${direction}_drops_total`, `Packets of ${direction} that the cap has dropped.`],
      ]),
    ),
    tcp_segments_total: "TCP segments that the pod has sent for the first time.",
    tcp_retransmits_total: "TCP segments that the pod has sent again.",
    egress_floor_held: "1 while the claim's egress floor holds, else 0. Absent for a claim without one.",
  },
  rates,
  columns: {
    EGRESS: (figures) => besideGrant(figures, "egress"),
    BORROWED: (figures) => show(figures.egress_borrowed_bits_per_second, "bitsPerSecond"),
    INGRESS: (figures) => besideGrant(figures, "ingress"),
    DROPS: (figures) => show(sumKnown([figures.egress_drops_total, figures.ingress_drops_total]), "count"),
    RETRANSMITS: cellOf(RETRANSMITS),
  },
  podColumns: { EGRESS: used("egress"), INGRESS: used("ingress"), RETRANSMITS },
  contests: DIRECTIONS.map(contest),
  panels: [
    {
      title: "TCP segments sent again",
      unit: "pps",
      queries: { again: "rate(nodealloc_claim_tcp_retransmits_total[$__rate_interval])" },
    },
    {
      title: "Bandwidth used, of the grant",
      unit: "percentunit",
      queries: byDirection((way) => `${bitsPerSecond(way)} / nodealloc_claim_${way}_granted_bits_per_second`),
    },
    {
      title: "Egress borrowed",
      unit: "bps",
      queries: {
        borrowed: `clamp_min(${bitsPerSecond("egress")} - nodealloc_claim_egress_granted_bits_per_second, 0)`,
      },
    },
    {
      title: "Packets dropped",
      unit: "pps",
      queries: byDirection((way) => `rate(nodealloc_claim_${way}_drops_total[$__rate_interval])`),
    },
  ],
};
