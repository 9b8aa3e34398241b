/** Go types as data. `decode`, `dump` and `encode` interpret them, so a layout is only a table. */

export interface Field {
  readonly name: string;
  /** Empty for an embedded struct, whose keys belong to its parent. */
  readonly key: string;
  readonly omitEmpty: boolean;
  readonly type: GoType;
}

/** Where a JSON key's value goes: a field, and the embedded structs that lead to it. */
export interface Slot extends Field {
  readonly within: readonly string[];
}

export type Shape =
  | { readonly kind: "string" | "bool" }
  | { readonly kind: "integer"; readonly min: bigint; readonly max: bigint }
  | { readonly kind: "slice" | "pointer"; readonly element: GoType }
  | { readonly kind: "map"; readonly key: GoType; readonly element: GoType }
  | { readonly kind: "struct"; readonly fields: readonly Field[]; readonly slots: ReadonlyMap<string, Slot> }
  | ({ readonly kind: "custom" } & Marshaller<unknown>);

/** A type with JSON methods of its own. */
export interface Marshaller<T> {
  /** The value of an absent key. */
  readonly zero: T;
  /** Takes the exact source text. Returns `undefined` where Go would fail. */
  fromJson(source: string): T | undefined;
  toJson(value: T): string;
  /** How many values it expands to. */
  size(value: T): number;
  /** The struct that Go holds in memory, which is what gets hashed. */
  readonly inMemory: GoType;
  expand(value: T): unknown;
}

/** `T` is the decoded form: `bigint` for integers, `Map` with string keys for maps, and `null` for nil. */
export type GoType<T = unknown> = Shape & { readonly label: string; readonly decoded?: T };
export type Decoded<G> = G extends { readonly decoded?: infer T } ? T : never;

/** Holds, on a decoded struct, the source text of the keys that its type lacks. */
export const UNKNOWN_KEYS = Symbol("unknown keys");
export type StructValue = Record<string, unknown> & { [UNKNOWN_KEYS]?: Map<string, string> };

export const string: GoType<string> = { kind: "string", label: "string" };
export const bool: GoType<boolean> = { kind: "bool", label: "bool" };
export const int: GoType<bigint> = { kind: "integer", label: "int", min: -(2n ** 63n), max: 2n ** 63n - 1n };
export const uint8 = unsigned(8n);
export const uint32 = unsigned(32n);
export const uint64 = unsigned(64n);

function unsigned(bits: bigint): GoType<bigint> {
  return { kind: "integer", label: `uint${bits}`, min: 0n, max: 2n ** bits - 1n };
}

export function named<T>(label: string, type: GoType<T>): GoType<T> {
  return { ...type, label };
}

export function slice<T>(element: GoType<T>): GoType<readonly T[] | null> {
  return { kind: "slice", label: `[]${element.label}`, element };
}

export function pointer<T>(element: GoType<T>): GoType<T | null> {
  return { kind: "pointer", label: `*${element.label}`, element };
}

export function map<T>(key: GoType<string | bigint>, element: GoType<T>): GoType<ReadonlyMap<string, T> | null> {
  return { kind: "map", label: `map[${key.label}]${element.label}`, key, element };
}

export function custom<T>(marshaller: Marshaller<T>): GoType<T> {
  return { kind: "custom", label: marshaller.inMemory.label, ...marshaller };
}

/** As the JSON key of a field, embeds its struct. */
export const EMBEDDED = "";

/** Go field names in declaration order, each with its JSON key and type. A key that ends in `?` is `omitempty`. */
export type FieldTable = Record<string, readonly [key: string, type: GoType]>;
export type StructOf<F extends FieldTable> = { readonly [Name in keyof F]: Decoded<F[Name][1]> };

export function struct<const F extends FieldTable>(label: string, table: F): GoType<StructOf<F>> {
  const fields = Object.entries(table).map(([name, [key, type]]) => ({
    name,
    key: key.replace(/\?$/, ""),
    omitEmpty: key.endsWith("?"),
    type,
  }));
  const slots = fields.flatMap((field): Slot[] =>
    field.key === EMBEDDED && field.type.kind === "struct"
      ? [...field.type.slots.values()].map((inner) => ({ ...inner, within: [field.name, ...inner.within] }))
      : [{ ...field, within: [] }],
  );
  return { kind: "struct", label, fields, slots: new Map(slots.map((slot) => [foldKey(slot.key), slot])) };
}

/** Go matches field names without regard to case, and so also takes the long s for s and the Kelvin sign for k. */
export function foldKey(key: string): string {
  return key.toLowerCase().replaceAll("\u017f", "s");
}

export const emptyStruct = struct("struct {}", {});

export function zeroOf(type: GoType): unknown {
  switch (type.kind) {
    case "string":
      return "";
    case "bool":
      return false;
    case "integer":
      return 0n;
    case "struct": {
      const value: StructValue = {};
      for (const field of type.fields) value[field.name] = zeroOf(field.type);
      return value;
    }
    case "custom":
      return type.zero;
    default:
      return null;
  }
}

/** Go orders strings by their UTF-8 bytes, where JavaScript compares UTF-16 units. */
export function sortedByBytes(keys: Iterable<string>): string[] {
  return [...keys]
    .map((key) => ({ key, bytes: Buffer.from(key) }))
    .sort((a, b) => Buffer.compare(a.bytes, b.bytes))
    .map(({ key }) => key);
}
