import { crc32 } from "node:zlib";
import { dump } from "./go/dump.ts";
import { type GoType, pointer, string } from "./go/types.ts";

/** Of a struct whose own checksum field is 0. Kubelet hashes it through a pointer. */
export function structChecksum<T>(type: GoType<T>, value: T): bigint {
  return fnv1a(dump(pointer(type), value));
}

/** Of the `data` of the CPU and memory files from 1.37 on. */
export function stringChecksum(text: string): bigint {
  return fnv1a(dump(string, text));
}

/** Of the `Data` of the DRA file from 1.32 on. */
export function crcChecksum(text: string): bigint {
  return BigInt(crc32(text));
}

function fnv1a(text: string): bigint {
  let hash = 2166136261;
  for (const byte of Buffer.from(text)) hash = Math.imul(hash ^ byte, 16777619);
  return BigInt(hash >>> 0);
}
