import { expect, test } from "vitest";
import { decode } from "./decode.ts";
import { EMBEDDED, int, map, slice, string, struct, uint32, uint64 } from "./types.ts";
import { encode } from "./write.ts";

const type = struct("p.T", {
  Meta: [EMBEDDED, struct("p.Meta", { Kinds: ["kinds?", slice(string)] })],
  Size: ["size", uint64],
  Rate: ["rate?", uint32],
  Nodes: ["nodes", map(int, string)],
});

test("64-bit integers stay exact both ways", () => {
  const text = '{"size":18446744073709551615,"nodes":{"9007199254740993":""}}';
  expect(decode(text, type).value.Size).toBe(2n ** 64n - 1n);
  expect(encode(type, decode(text, type).value)).toBe(text);
});

test.each(["1.0", "1e2", '"1"', "-1", "-0", "18446744073709551616", "true", "[]"])("%s is no uint64", (value) => {
  expect(() => decode(`{"size":${value}}`, type)).toThrow(`"size" is ${value}, which is not a valid uint64`);
});

test("field names ignore case as Go's do, and an embedded struct shares its parent's keys", () => {
  const { value, unknownKeys } = decode('{"\u017fIZE":1,"\u212aINDS":["a"]}', type);
  expect(value).toMatchObject({ Size: 1n, Meta: { Kinds: ["a"] } });
  expect(unknownKeys.size).toBe(0);
});

test("null empties a map and leaves a number alone", () => {
  const start = { Meta: { Kinds: null }, Size: 7n, Rate: 0n, Nodes: new Map() };
  expect(decode('{"size":null,"nodes":null}', type, start).value).toMatchObject({ Size: 7n, Nodes: null });
});

test.each(['{"size":1,"SIZE":2}', '{"nodes":{"1":"a","01":"b"}}'])("the repeated key in %s is reported", (text) => {
  expect(() => decode(text, type)).toThrow(expect.objectContaining({ code: "unsupported" }));
});

test("a lone surrogate becomes U+FFFD", () => {
  expect(decode('"\\ud83d \\ud83d\\ude00"', string).value).toBe("\ufffd 😀");
});

test("unknown keys are written back as they were, unless dropped", () => {
  const { value, unknownKeys, absentKeys } = decode('{"later":[1.50],"none":null,"size":1}', type);
  expect([[...unknownKeys], absentKeys]).toEqual([
    [
      ["later", true],
      ["none", false],
    ],
    1,
  ]);
  expect(encode(type, value)).toBe('{"size":1,"nodes":null,"later":[1.50],"none":null}');
  expect(encode(type, value, "drop")).toBe('{"size":1,"nodes":null}');
});

test("text is escaped, and integer keys are ordered, as Go's writer does it", () => {
  const nodes = new Map([
    ["2", "<é&\u2028"],
    ["10", ""],
  ]);
  expect(encode(map(int, string), nodes)).toBe('{"10":"","2":"\\u003cé\\u0026\\u2028"}');
});
