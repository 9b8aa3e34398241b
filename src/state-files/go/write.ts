import { EMBEDDED, type Field, type GoType, type StructValue, sortedByBytes, UNKNOWN_KEYS } from "./types.ts";

/** Writes what Go's `json.Marshal` would, followed in each struct by the unknown keys that it was read with. */
export function encode<T>(type: GoType<T>, value: T, unknownKeys: "keep" | "drop" = "keep"): string {
  const write = (type: GoType, value: unknown): string => {
    if (type.kind === "custom") return type.toJson(value);
    if (value === null) return "null";
    switch (type.kind) {
      case "string":
        return quote(value as string);
      case "pointer":
        return write(type.element, value);
      case "slice":
        return `[${(value as unknown[]).map((item) => write(type.element, item)).join(",")}]`;
      case "map": {
        const entries = value as ReadonlyMap<string, unknown>;
        const member = (key: string): string => `${quote(key)}:${write(type.element, entries.get(key))}`;
        return `{${sortedByBytes(entries.keys()).map(member).join(",")}}`;
      }
      case "struct":
        return `{${members(type.fields, value as StructValue).join(",")}}`;
      default:
        return String(value);
    }
  };
  const members = (fields: readonly Field[], value: StructValue): string[] => {
    const known = fields.flatMap(({ name, key, omitEmpty, type }) => {
      if (key === EMBEDDED && type.kind === "struct") return members(type.fields, value[name] as StructValue);
      return omitEmpty && isEmpty(value[name]) ? [] : [`${quote(key)}:${write(type, value[name])}`];
    });
    const unknown = unknownKeys === "keep" ? [...(value[UNKNOWN_KEYS] ?? [])] : [];
    return [...known, ...unknown.map(([key, source]) => `${quote(key)}:${source}`)];
  };
  return write(type, value);
}

export function quote(text: string): string {
  const escaped = (character: string): string => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return JSON.stringify(text).replace(/[<>&\u2028\u2029]/g, escaped);
}

function isEmpty(value: unknown): boolean {
  if (value instanceof Map) return value.size === 0;
  return Array.isArray(value) ? value.length === 0 : !value;
}

/** The text that kubelet hashes: go-spew's one-line `%#v`, with sorted keys and without `String` methods. */
export function dump<T>(type: GoType<T>, value: T): string {
  // Set for an element of a slice or map, which has no label.
  let bare = false;
  const labelled = (type: GoType, value: unknown): string => {
    // Spew leaves the flag set here, so the next struct field loses its label too.
    if (bare && type.kind === "pointer" && value === null) return "<nil>";
    const label = !bare ? `(${type.label})` : type.kind === "pointer" ? "<*>" : "";
    bare = false;
    return label + body(type, value);
  };
  const element = (type: GoType, value: unknown): string => {
    bare = true;
    return labelled(type, value);
  };
  const body = (type: GoType, value: unknown): string => {
    if (type.kind === "custom") return body(type.inMemory, type.expand(value));
    if (value === null) return "<nil>";
    switch (type.kind) {
      case "pointer":
        return body(type.element, value);
      case "slice":
        return `[${(value as unknown[]).map((item) => element(type.element, item)).join(" ")}]`;
      case "map": {
        const entries = value as ReadonlyMap<string, unknown>;
        const keys = type.key.kind === "integer" ? [...entries.keys()].sort(byNumber) : sortedByBytes(entries.keys());
        return `map[${keys.map((key) => `${key}:${element(type.element, entries.get(key))}`).join(" ")}]`;
      }
      case "struct": {
        const member = ({ name, type }: Field): string => `${name}:${labelled(type, (value as StructValue)[name])}`;
        return `{${type.fields.map(member).join(" ")}}`;
      }
      default:
        return String(value);
    }
  };
  return labelled(type, value);
}

const byNumber = (a: string, b: string): number => Number(BigInt(a) - BigInt(b));
