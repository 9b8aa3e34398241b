import type { NodeallocError } from "../../support/errors.ts";
import { JsonReader } from "./json-reader.ts";
import { foldKey, type GoType, type Slot, type StructValue, UNKNOWN_KEYS, zeroOf } from "./types.ts";

export interface Decoding<T> {
  readonly value: T;
  /** The keys, at any depth, that the type lacks, each with whether it ever held more than an empty value. */
  readonly unknownKeys: ReadonlyMap<string, boolean>;
  /** How many keys were absent although Go always writes them. */
  readonly absentKeys: number;
}

type Of<K extends GoType["kind"]> = GoType & { kind: K };

const EMPTY_VALUE = /^(?:null|""|\{\s*\}|\[\s*\])$/;

/** Does what Go's `json.Unmarshal` does to `start`, except that it reports a repeated key instead of merging it. */
export function decode<T>(text: string, type: GoType<T>, start: unknown = zeroOf(type)): Decoding<T> {
  const decoder = new Decoder(new JsonReader(text));
  const value = decoder.value(type, start, undefined) as T;
  decoder.json.end();
  return { value, unknownKeys: decoder.unknownKeys, absentKeys: decoder.absentKeys };
}

class Decoder {
  readonly unknownKeys = new Map<string, boolean>();
  absentKeys = 0;

  constructor(readonly json: JsonReader) {}

  /** `key` is the nearest key above the value, for messages. */
  value(type: GoType, start: unknown, key: string | undefined): unknown {
    if (type.kind === "custom") return this.#custom(type, key);
    const first = this.json.peek();
    if (first === "n") {
      this.json.source();
      return type.kind === "map" || type.kind === "slice" || type.kind === "pointer" ? null : start;
    }
    if (type.kind === "pointer") return this.value(type.element, zeroOf(type.element), key);
    if (type.kind === "struct" && first === "{") return this.#struct(type, start as StructValue);
    if (type.kind === "map" && first === "{") return this.#map(type);
    if (type.kind === "string" && first === '"') return this.json.string();
    if (type.kind === "slice" && first === "[") {
      const items: unknown[] = [];
      this.json.array(() => items.push(this.value(type.element, zeroOf(type.element), key)));
      return items;
    }
    const source = this.json.source();
    if (type.kind === "bool" && (source === "true" || source === "false")) return source === "true";
    return integerOf(source, type) ?? this.#throwWrongType(subjectOf(key), source, type);
  }

  #custom(type: Of<"custom">, key: string | undefined): unknown {
    const source = this.json.source();
    const value = type.fromJson(source);
    if (value === undefined) this.#throwWrongType(subjectOf(key), source, type);
    this.json.spend(type.size(value));
    return value;
  }

  #map(type: Of<"map">): Map<string, unknown> {
    const entries = new Map<string, unknown>();
    this.json.object((written) => {
      const key = type.key.kind === "string" ? written : integerOf(written, type.key)?.toString();
      if (key === undefined) this.#throwWrongType("a key", JSON.stringify(written), type.key);
      if (entries.has(key)) throw this.#repeated(written);
      entries.set(key, this.value(type.element, zeroOf(type.element), written));
    });
    // A Go map has no order, so what is shown must not depend on the file's.
    return entries.size < 2 ? entries : new Map([...entries].sort(([a], [b]) => (a < b ? -1 : 1)));
  }

  #struct({ slots }: Of<"struct">, value: StructValue): StructValue {
    const read = new Set<Slot>();
    this.json.object((key) => {
      const slot = slots.get(foldKey(key));
      if (slot) {
        if (read.has(slot)) throw this.#repeated(key);
        read.add(slot);
        const owner = slot.within.reduce((outer, name) => outer[name] as StructValue, value);
        owner[slot.name] = this.value(slot.type, owner[slot.name], key);
        return;
      }
      const source = this.json.source();
      value[UNKNOWN_KEYS] = (value[UNKNOWN_KEYS] ?? new Map()).set(key, source);
      this.unknownKeys.set(key, this.unknownKeys.get(key) || !EMPTY_VALUE.test(source));
    });
    if (read.size === slots.size) return value;
    for (const slot of slots.values()) if (!read.has(slot) && !slot.omitEmpty) this.absentKeys++;
    return value;
  }

  #repeated(key: string): NodeallocError {
    return this.json.error("unsupported", `the key ${shorten(JSON.stringify(key))} is repeated`);
  }

  #throwWrongType(subject: string, source: string, type: GoType): never {
    throw this.json.error("damaged", `${shorten(subject)} is ${shorten(source)}, which is not a valid ${type.label}`);
  }
}

function integerOf(source: string, type: GoType): bigint | undefined {
  if (type.kind !== "integer" || !(type.min < 0n ? /^[+-]?\d{1,40}$/ : /^\d{1,40}$/).test(source)) return undefined;
  const value = BigInt(source);
  return value >= type.min && value <= type.max ? value : undefined;
}

function subjectOf(key: string | undefined): string {
  return key === undefined ? "the document" : JSON.stringify(key);
}

function shorten(text: string): string {
  return text.length > 60 ? `${text.slice(0, 60)}...` : text;
}
