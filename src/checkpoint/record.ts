/** The format of a claim's record: its fields, and the checksum that seals them. */

import * as z from "zod";
import { digest } from "../support/digest.ts";
import { bigintAsText } from "../support/json-values.ts";

/** The one that this release writes, and the newest that it reads. */
export const FORMAT_VERSION = 2;

const amount = z
  .string()
  .regex(/^\d{1,40}$/)
  .transform((digits) => BigInt(digits));
const amounts = z.record(z.string(), amount);

const grant = z.object({
  request: z.string(),
  subrequest: z.string().optional(),
  className: z.string(),
  resource: z.string(),
  pool: z.string(),
  device: z.string(),
  shareId: z.string().optional(),
  adminAccess: z.boolean(),
  amounts,
  details: z.record(z.string(), z.string()),
});

const pod = z.object({
  uid: z.string(),
  name: z.string(),
  hostNetwork: z.boolean(),
  limits: amounts.optional(),
  memoryRequest: amount.optional(),
  cpuRequest: amount.optional(),
  memoryOverhead: amount.optional(),
  containers: z.array(
    z.object({
      name: z.string(),
      role: z.enum(["init", "sidecar", "app"]),
      requests: z.array(z.string()),
      limits: amounts,
      memoryRequest: amount.optional(),
      cpuRequest: amount.optional(),
    }),
  ),
});

const device = z.object({
  name: z.string(),
  resource: z.string(),
  attributes: z.record(z.string(), z.union([z.string(), z.number(), z.boolean()])),
  capacities: z.record(
    z.string(),
    z.object({ unit: z.enum(["bytes", "bitsPerSecond", "count"]), allocatable: amount }),
  ),
});

/** Version 1 lacks only the unit `count`, so it is read as it is. Fields that are not named here are dropped. */
const recordSchema = z.object({
  formatVersion: z.literal([1, FORMAT_VERSION]),
  node: z.string(),
  driver: z.string(),
  /** The configuration and hardware under which the claim was granted. */
  policy: z.object({ enforcement: z.string(), devices: z.array(device) }),
  cdiDeviceIds: z.array(z.string()),
  claim: z.object({
    uid: z.string(),
    namespace: z.string(),
    name: z.string(),
    alias: z.string(),
    ownerPodUid: z.string().optional(),
    grants: z.array(grant),
    pods: z.array(pod),
  }),
});

type DeepReadonly<T> = T extends object ? { readonly [Key in keyof T]: DeepReadonly<T[Key]> } : T;

export type ClaimRecord = DeepReadonly<z.output<typeof recordSchema>>;

// Every format version opens with this, and the digest covers all the bytes after it, the version among them.
// So a flipped version digit reads as damage rather than as a newer format.
const SEAL = /^\{"checksum":"sha256:([0-9a-f]{64})",/;
const SEAL_LENGTH = '{"checksum":"sha256:",'.length + 64;

export type Decoded =
  | { readonly kind: "good"; readonly record: ClaimRecord }
  | { readonly kind: "damaged" | "newer"; readonly cause: string };

/** Puts the checksum before any JSON object that has a field. */
export function seal(content: unknown): Buffer {
  const rest = `${JSON.stringify(content, bigintAsText).slice(1)}\n`;
  return Buffer.from(`{"checksum":"sha256:${digest(rest)}",${rest}`);
}

/** Whether the bytes open as one of our records do, valid or not. */
export function looksLikeRecord(bytes: Uint8Array): boolean {
  return /^\W*"checksum"\s*:\s*"sha256:/.test(Buffer.from(bytes.subarray(0, 64)).toString("utf8"));
}

export function decodeRecord(bytes: Buffer): Decoded {
  if (bytes.length === 0) return { kind: "damaged", cause: "the file is empty" };
  const expected = SEAL.exec(bytes.toString("latin1", 0, SEAL_LENGTH))?.[1];
  if (!expected) return { kind: "damaged", cause: "the file does not begin with a checksum" };
  if (digest(bytes.subarray(SEAL_LENGTH)) !== expected) {
    return { kind: "damaged", cause: "the checksum does not match: the file was cut short or changed" };
  }
  let stored: { formatVersion?: unknown };
  try {
    stored = JSON.parse(`{${bytes.toString("utf8", SEAL_LENGTH)}`);
  } catch {
    return { kind: "damaged", cause: "the content is not JSON" };
  }
  if (typeof stored.formatVersion === "number" && stored.formatVersion > FORMAT_VERSION) {
    const cause = `it has format version ${stored.formatVersion}, and this release reads up to ${FORMAT_VERSION}`;
    return { kind: "newer", cause };
  }
  const parsed = recordSchema.safeParse(stored);
  if (parsed.success) return { kind: "good", record: parsed.data };
  const [issue] = parsed.error.issues;
  return { kind: "damaged", cause: `${issue?.path.join(".")}: ${issue?.message}` };
}
