import fc from "fast-check";
import { expect, test } from "vitest";
import { encodeFrame, FrameDecoder } from "./frames.ts";

const frame = (channel, streamId, data) => ({ channel, streamId, type: 1, data: Buffer.from(data) });

function piece(channel, bytes) {
  const header = Buffer.alloc(8);
  header.writeUInt32BE(channel, 0);
  header.writeUInt32BE(bytes.length, 4);
  return Buffer.concat([header, bytes]);
}

function pieceLengths(wire) {
  const lengths = [];
  for (let at = 0; at < wire.length; at += 8 + lengths.at(-1)) lengths.push(wire.readUInt32BE(at + 4));
  return lengths;
}

test("a frame has the runtime's layout, byte for byte", () => {
  const wire = ["00000002", "0000000c", "00000002", "00000003", "01", "00", "abcd"].join("");
  expect(encodeFrame(frame(2, 3, [0xab, 0xcd])).toString("hex")).toBe(wire);
  expect(new FrameDecoder().push(Buffer.from(wire, "hex"))).toEqual([frame(2, 3, [0xab, 0xcd])]);
});

test.each([
  [0, [10]],
  [4086, [4096]],
  [4087, [4096, 1]],
  [2_000_000, [4096, 1_995_914]],
])("%i bytes go as a piece that fits the runtime's buffer, and at most one more", (size, lengths) => {
  expect(pieceLengths(encodeFrame(frame(1, 1, Buffer.alloc(size))))).toEqual(lengths);
});

test("frames survive any cutting of the socket's stream", () => {
  const frames = fc.array(
    fc.tuple(fc.constantFrom(1, 2), fc.nat(), fc.nat(9000)).map(([c, id, n]) => frame(c, id, Buffer.alloc(n, id))),
    { maxLength: 5 },
  );
  const hex = (list) => list.map((each) => ({ ...each, data: each.data.toString("hex") }));
  fc.assert(
    fc.property(frames, fc.array(fc.integer({ min: 1, max: 5000 }), { minLength: 1 }), (sent, cuts) => {
      const wire = Buffer.concat(sent.map(encodeFrame));
      const decoder = new FrameDecoder();
      const received = [];
      for (let at = 0, turn = 0; at < wire.length; turn++) {
        const end = at + cuts[turn % cuts.length];
        received.push(...decoder.push(wire.subarray(at, end)));
        at = end;
      }
      expect(hex(received)).toEqual(hex(sent));
    }),
    { seed: 1 },
  );
});

test("each channel is a byte stream of its own", () => {
  const [a, b, c] = [frame(1, 1, "first"), frame(2, 1, "between"), frame(1, 3, "second")];
  const bare = (each) => encodeFrame(each).subarray(8);
  const wire = Buffer.concat([
    piece(1, bare(a).subarray(0, 3)),
    piece(2, bare(b)),
    piece(7, Buffer.from("a channel that we do not know")),
    piece(1, Buffer.concat([bare(a).subarray(3), bare(c)])),
  ]);
  expect(new FrameDecoder().push(wire)).toEqual([b, a, c]);
});

test("another protocol is refused at its first bytes, not buffered", () => {
  expect(() => new FrameDecoder().push(Buffer.from("HTTP/1.1 400 Bad Request"))).toThrow("may not speak NRI");
});
