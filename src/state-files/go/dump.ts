import { type GoType, type StructValue, sortedByBytes } from "./types.ts";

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
