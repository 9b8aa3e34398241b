import { crc32 } from "node:zlib";
import { attempt, NodeallocError } from "../../support/errors.ts";
import { type Decoding, decode } from "../go/decode.ts";
import { type GoType, named, pointer, type StructValue, string, struct, uint32, uint64, zeroOf } from "../go/types.ts";
import { dump, encode, quote } from "../go/write.ts";
import type { State } from "../reading.ts";

/** One generation of one kind of file: its Go types, and one of the three ways to wrap them with a checksum. */
export interface Layout<T = unknown> {
  readonly generation: string;
  /** `struct`: hashed as decoded. `envelope`: JSON in a string. `dual`: the same, beside a copy for older readers. */
  readonly wrapping: "struct" | "envelope" | "dual";
  /** Seldom met, so the last guess for a file that no checksum confirms. */
  readonly rare?: boolean;
  /** For a dual layout, that of its copy for older readers. */
  readonly legacy?: Layout;
  readonly content: GoType<T>;
  /** Throws when Go could not decode the file. A wrong checksum is not an error here. */
  open(text: string): Opened<T>;
  /** The whole file, with fresh checksums. */
  write(content: T): string;
  view(content: T): State;
}

export interface Opened<T = unknown> extends Decoding<T> {
  readonly layout: Layout<T>;
  readonly stored: bigint;
  readonly computed: bigint;
}

type Table<T> = Pick<Layout<T>, "generation" | "rare" | "content"> & { readonly view: (content: NoInfer<T>) => State };

export const checksumField = ["checksum", named("checksum.Checksum", uint64)] as const;

/** Kubelet decodes into a root whose maps and slices are empty rather than nil, and the two hash differently. */
function preparedRoot(type: GoType, preset: object = {}): StructValue {
  const root = zeroOf(type) as StructValue;
  for (const field of type.kind === "struct" ? type.fields : []) {
    if (field.type.kind === "map") root[field.name] = new Map();
    if (field.type.kind === "slice") root[field.name] = [];
  }
  return { ...root, ...preset };
}

export function structLayout<T extends { Checksum: bigint }>(table: Table<T>, preset?: Partial<T>): Layout<T> {
  return {
    ...table,
    wrapping: "struct",
    open(text) {
      const decoding = decode(text, table.content, preparedRoot(table.content, preset));
      // Kubelet hashes the struct through a pointer, with its own checksum field at 0.
      const computed = spewChecksum(pointer(table.content), { ...decoding.value, Checksum: 0n });
      return { ...decoding, layout: this, stored: decoding.value.Checksum, computed };
    },
    write(content) {
      // Hashing what will be read back avoids any confusion of nil with empty.
      const { computed } = this.open(encode(table.content, { ...content, Checksum: 0n }));
      return encode(table.content, { ...content, Checksum: computed });
    },
  };
}

const envelope = struct("state.Checkpoint", { Data: ["Data", string], Checksum: ["Checksum", uint32] });

export function envelopeLayout<T>(table: Table<T>): Layout<T> {
  return {
    ...table,
    wrapping: "envelope",
    open(text) {
      const { Data, Checksum } = decode(text, envelope).value;
      return {
        ...decodeInner("Data", Data, table.content),
        layout: this,
        stored: Checksum,
        computed: crcChecksum(Data),
      };
    },
    write(content) {
      const Data = encode(table.content, content);
      return encode(envelope, { Data, Checksum: crcChecksum(Data) });
    },
  };
}

const dualKeys = struct("", { Data: ["data", string], DataChecksum: ["dataChecksum", uint64] });

export function dualLayout<T, L>(table: Table<T>, legacy: Layout<L>): Layout<T> {
  return {
    ...table,
    wrapping: "dual",
    legacy,
    open(text) {
      const { Data, DataChecksum } = decode(text, dualKeys).value;
      const decoding = decodeInner("data", Data, table.content);
      return { ...decoding, layout: this, stored: DataChecksum, computed: spewChecksum(string, Data) };
    },
    write(content) {
      const data = encode(table.content, content);
      const copy = legacy.write(convert(data, legacy.content).value);
      return `${copy.slice(0, -1)},"data":${quote(data)},"dataChecksum":${spewChecksum(string, data)}}`;
    },
  };
}

/** Reads JSON as another generation's type. `lost` names the keys that held something and have no place there. */
export function convert<T>(json: string, type: GoType<T>): { value: T; lost: string[] } {
  const { value, unknownKeys } = decode(json, type);
  const lost = [...unknownKeys].filter(([key, filled]) => filled && key !== "checksum").map(([key]) => key);
  return { value: decode(encode(type, value, "drop"), type).value, lost };
}

function decodeInner<T>(key: string, text: string, type: GoType<T>): Decoding<T> {
  if (text === "") throw new NodeallocError("damaged", `"${key}" is missing or empty`);
  const decoding = attempt(() => decode(text, type));
  if (!(decoding instanceof NodeallocError)) return decoding;
  throw new NodeallocError(decoding.code, `inside "${key}", ${decoding.message}`, { cause: decoding });
}

/** Of the `Data` of the DRA file from 1.32 on. */
function crcChecksum(text: string): bigint {
  return BigInt(crc32(text));
}

/** Of every other file: FNV-1a over the value as go-spew prints it. */
function spewChecksum<T>(type: GoType<T>, value: T): bigint {
  let hash = 2166136261;
  for (const byte of Buffer.from(dump(type, value))) hash = Math.imul(hash ^ byte, 16777619);
  return BigInt(hash >>> 0);
}
