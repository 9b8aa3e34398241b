import fc from "fast-check";
import { expect, test } from "vitest";
import { encode } from "../go/write.ts";
import { LAYOUTS, readStateFile } from "../read.ts";

const text = fc.oneof(fc.string({ unit: "grapheme", maxLength: 4 }), fc.constantFrom("__proto__", "10", '"<\\\n'));

/** Any value of a Go type, so that a new table is tested without a line more. */
function valuesOf(type) {
  const orNil = (values) => fc.option(values, { freq: 6 });
  switch (type.kind) {
    case "string":
      return text;
    case "bool":
      return fc.boolean();
    case "integer":
      return fc.bigInt(type.min, type.max);
    case "pointer":
      return orNil(valuesOf(type.element));
    case "slice":
      return orNil(fc.array(valuesOf(type.element), { maxLength: 2 }));
    case "map": {
      const entry = fc.tuple(valuesOf(type.key).map(String), valuesOf(type.element));
      return orNil(fc.array(entry, { maxLength: 2 }).map((entries) => new Map(entries)));
    }
    case "struct":
      return fc.record(Object.fromEntries(type.fields.map((field) => [field.name, valuesOf(field.type)])));
    default:
      return fc.constantFrom('""', '"0-2,9-10"', '"7"').map(type.fromJson);
  }
}

const layouts = Object.entries(LAYOUTS).flatMap(([kind, list]) =>
  list.map((layout) => [kind, layout.generation, layout]),
);

test.each(layouts)("%s %s: what is written verifies and reads back the same", (kind, _generation, layout) => {
  const json = (value) => encode(layout.content, { ...value, Checksum: 0n });
  fc.assert(
    fc.property(valuesOf(layout.content), (value) => {
      const file = layout.write(value);
      const opened = layout.open(file);
      expect(opened.stored).toBe(opened.computed);
      expect(json(opened.value)).toBe(json(value));
      const reading = readStateFile(Buffer.from(file), kind);
      expect(reading).toMatchObject({ checksum: "verified", state: layout.view(opened.value) });
      expect(reading.legacyChecksum).toBe(layout.wrapping === "dual" ? "verified" : undefined);
    }),
    { seed: 1, numRuns: 60 },
  );
});

test.each(layouts)(
  "%s %s: a changed byte never throws, and never verifies as other content",
  (kind, _generation, layout) => {
    fc.assert(
      fc.property(valuesOf(layout.content), fc.nat(), fc.nat(255), (value, position, byte) => {
        const bytes = Buffer.from(layout.write(value));
        const before = readStateFile(bytes, kind);
        bytes[position % bytes.length] = byte;
        const after = readStateFile(bytes, kind);
        if (after.checksum === "verified") expect(after.state).toEqual(before.state);
      }),
      { seed: 2, numRuns: 100 },
    );
  },
);
