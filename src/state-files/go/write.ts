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
  const dumper = new Dumper();
  dumper.value(type, value);
  return dumper.parts.join("");
}

class Dumper {
  readonly parts: string[] = [];
  /** Set for an element of a slice or map, which has no label. */
  #bare = false;

  value(type: GoType, value: unknown): void {
    if (this.#bare && type.kind === "pointer" && value === null) {
      // Spew leaves the flag set here, so the next struct field loses its label too.
      this.parts.push("<nil>");
      return;
    }
    if (!this.#bare) this.parts.push(`(${type.label})`);
    else if (type.kind === "pointer") this.parts.push("<*>");
    this.#bare = false;
    this.#body(type, value);
  }

  #element(type: GoType, value: unknown): void {
    this.#bare = true;
    this.value(type, value);
  }

  #body(type: GoType, value: unknown): void {
    if (type.kind === "custom") this.#body(type.inMemory, type.expand(value));
    else if (value === null) this.parts.push("<nil>");
    else if (type.kind === "pointer") this.#body(type.element, value);
    else if (type.kind === "map") this.#map(type, value as ReadonlyMap<string, unknown>);
    else if (type.kind === "slice") {
      this.#list("[", value as unknown[], "]", (item) => this.#element(type.element, item));
    } else if (type.kind === "struct") {
      this.#list("{", type.fields, "}", (field) => {
        this.parts.push(`${field.name}:`);
        this.value(field.type, (value as StructValue)[field.name]);
      });
    } else this.parts.push(String(value));
  }

  #map(type: GoType & { kind: "map" }, entries: ReadonlyMap<string, unknown>): void {
    const keys =
      type.key.kind === "integer"
        ? [...entries.keys()].sort((a, b) => Number(BigInt(a) - BigInt(b)))
        : sortedByBytes(entries.keys());
    this.#list("map[", keys, "]", (key) => {
      this.parts.push(`${key}:`);
      this.#element(type.element, entries.get(key));
    });
  }

  #list<T>(open: string, items: readonly T[], close: string, write: (item: T) => void): void {
    this.parts.push(open);
    items.forEach((item, index) => {
      if (index > 0) this.parts.push(" ");
      write(item);
    });
    this.parts.push(close);
  }
}
