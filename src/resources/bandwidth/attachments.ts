import { readdir, rm } from "node:fs/promises";
import { join } from "node:path";
import * as z from "zod";
import { Iproute } from "../../linux/iproute/iproute.ts";
import type { Sandbox } from "../../model/sandbox.ts";
import { readCacheFile, writeCacheFile } from "../../support/cache-file.ts";
import { digest } from "../../support/digest.ts";
import { hasCode, NodeallocError } from "../../support/errors.ts";
import { bigintAsText } from "../../support/json-values.ts";
import { KeyedLock } from "../../support/keyed-lock.ts";
import type { Logger } from "../../support/logger.ts";
import { qualifiedName } from "../../support/names.ts";
import { type Cap, capsOf } from "./caps.ts";
import { type Link, readPodLinks } from "./kernel-state.ts";
import { globalAddresses, isAlive, type PodNamespace, primaryLink } from "./pod-network.ts";
import { DIRECTIONS } from "./rate.ts";

const direction = z.enum(DIRECTIONS);
const amount = z.string().regex(/^\d+$/).transform(BigInt);
const check = z.object({
  state: z.enum(["agrees", "blind", "leaking"]),
  /** The pod's link's byte counter, read after `shaped`. */
  link: z.number(),
  /** The bytes that had reached our shaping. */
  shaped: z.number(),
});
export type BypassCheck = z.output<typeof check>;

const side = z.object({
  /** Whether the link's clsact qdisc is ours to delete. */
  ownsClsact: z.boolean(),
  /** The bypass checks. */
  meters: z.partialRecord(direction, check),
});

const attachmentSchema = z.object({
  sandboxId: z.string(),
  pod: z.object({ namespace: z.string(), name: z.string(), uid: z.string() }),
  namespace: z.object({ path: z.string(), inode: z.number() }),
  /** Some process in the namespace. */
  pid: z.number().optional(),
  /** The pod's end. `peerIndex` is set for a veth, and `mtu` is then the larger of its two. */
  link: z.object({ index: z.number(), name: z.string(), mtu: z.number(), peerIndex: z.number().optional() }),
  shares: z.array(
    z.object({ claimUid: z.string(), direction, rate: amount, burst: amount, onWire: z.literal(true).optional() }),
  ),
  /** `hasFloor`: the NIC had floors when the claim was admitted. */
  egressGrants: z.array(z.object({ claimUid: z.string(), nic: z.string(), rate: amount, hasFloor: z.boolean() })),
  /** The last good value of the pod's annotation. */
  annotatedLimit: amount.optional(),
  /** As the CNI set them, before a container could add any. */
  addresses: z.array(z.union([z.ipv4(), z.ipv6()])),
  /** Its htb class, and the rates with which that was last set up. */
  floor: z.object({ minor: z.int().min(1).max(0xffff), setUpAs: z.string() }).optional(),
  sides: z.object({ host: side, pod: side }),
  /** The directions in which the host's side last proved to hold the cap. */
  heldOnHost: z.array(direction),
});

/**
 * A pod that we shape. It is cached on disk because the kernel cannot say, after a restart, which namespaces hold a
 * claim's qdiscs or what the counters have shown. A lost cache file is made again at the pod's next read-back.
 */
export type Attachment = z.output<typeof attachmentSchema> & {
  /** The pod's links when last listed. Not stored. */
  podLinks?: readonly Link[];
  /** The MTU of the host's end when last listed. Not stored. */
  hostMtu?: number;
  /** Whether its floor held at the last read-back, by the UID of each claim that has one. Not stored. */
  floorsHeld?: ReadonlyMap<string, boolean>;
};

/** Finds the pod's link. Throws when it has none to cap. */
export async function newAttachment(sandbox: Sandbox, namespace: PodNamespace, inPod: Iproute): Promise<Attachment> {
  const podLinks = await readPodLinks(inPod);
  const link = primaryLink(podLinks);
  if (!link) throw new NodeallocError("unsupported", `pod ${qualifiedName(sandbox.pod)} has no network link to cap`);
  const peerIndex = link.linkinfo?.info_kind === "veth" ? link.link_index : undefined;
  const untouched = () => ({ ownsClsact: false, meters: {} });
  return {
    sandboxId: sandbox.id,
    pod: sandbox.pod,
    namespace,
    pid: sandbox.pid,
    link: { index: link.ifindex, name: link.ifname, mtu: link.mtu, peerIndex },
    shares: [],
    egressGrants: [],
    addresses: globalAddresses(link),
    sides: { host: untouched(), pod: untouched() },
    heldOnHost: [],
    podLinks,
  };
}

export function capsOn({ shares, link }: Attachment): Cap[] {
  return capsOf(shares, link.mtu);
}

/** The pod's end of its link, when last listed. */
export function podEndOf({ podLinks, link }: Attachment): Link | undefined {
  return podLinks?.find(({ ifindex }) => ifindex === link.index);
}

export async function stillHasLink({ namespace, link }: Attachment): Promise<boolean> {
  const links = await Iproute.in(namespace.path, readPodLinks).catch(() => undefined);
  return isAlive(namespace) && (links?.some((each) => each.ifindex === link.index) ?? true);
}

function storedPart({ podLinks: _, hostMtu: __, floorsHeld: ___, ...stored }: Attachment): Attachment {
  return stored;
}

/** What is worth a write: counters move all the time, and an old pair of them only makes the next window longer. */
function essenceOf(attachment: Attachment): string {
  return JSON.stringify({ ...storedPart(attachment), pid: undefined }, (key, value) => {
    if (key === "meters") return DIRECTIONS.map((each) => value[each]?.state);
    return bigintAsText(key, value);
  });
}

export class Attachments {
  readonly #bySandbox = new Map<string, Attachment>();
  readonly #written = new WeakMap<Attachment, string>();
  /** The floors save an attachment too, beside the calls for its pod. */
  readonly #lock = new KeyedLock();
  #loading: Promise<void> | undefined;

  constructor(
    private readonly dir: string,
    private readonly log: Logger,
  ) {}

  /** Must have resolved before any other use. */
  load(): Promise<void> {
    this.#loading ??= this.#readAll();
    return this.#loading;
  }

  get(sandboxId: string): Attachment | undefined {
    return this.#bySandbox.get(sandboxId);
  }

  all(): Attachment[] {
    return [...this.#bySandbox.values()];
  }

  /** The other live pods that draw on one of these claims. */
  sharers(attachment: Attachment, claimUids: readonly string[]): Attachment[] {
    return this.all().filter(
      (other) =>
        other.pod.uid !== attachment.pod.uid &&
        other.shares.some((share) => claimUids.includes(share.claimUid)) &&
        isAlive(other.namespace),
    );
  }

  /** Writes only when something other than counters has changed, unless `countersRestarted`. */
  async save(attachment: Attachment, countersRestarted = false): Promise<void> {
    this.#bySandbox.set(attachment.sandboxId, attachment);
    const essence = essenceOf(attachment);
    if (!countersRestarted && this.#written.get(attachment) === essence) return;
    this.#written.set(attachment, essence);
    const path = this.#pathOf(attachment);
    await this.#lock.run([path], () => writeCacheFile(path, storedPart(attachment), this.log));
  }

  async forget(attachment: Attachment): Promise<void> {
    const path = this.#pathOf(attachment);
    this.#bySandbox.delete(attachment.sandboxId);
    await this.#lock.run([path], () => rm(path, { force: true }));
  }

  #pathOf(attachment: Attachment): string {
    return join(this.dir, `${digest(attachment.sandboxId, 32)}.json`);
  }

  async #readAll(): Promise<void> {
    try {
      for (const name of await readdir(this.dir)) {
        const path = join(this.dir, name);
        const attachment = name.endsWith(".json") ? await readCacheFile(path, attachmentSchema, this.log) : undefined;
        if (attachment) {
          this.#bySandbox.set(attachment.sandboxId, attachment);
          this.#written.set(attachment, essenceOf(attachment));
        } else {
          await rm(path, { force: true }).catch((err) =>
            this.log.warn({ path, err }, "cannot remove a bad cache file"),
          );
        }
      }
    } catch (err) {
      if (!hasCode(err, "ENOENT")) this.log.warn({ path: this.dir, err }, "cannot list the bandwidth cache files");
    }
  }
}
