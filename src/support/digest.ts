import { createHash } from "node:crypto";

/** SHA-256 in hexadecimal, cut to `length`. Names and records on disk depend on it. */
export function digest(content: Uint8Array | string, length?: number): string {
  return createHash("sha256").update(content).digest("hex").slice(0, length);
}
