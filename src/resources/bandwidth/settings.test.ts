import { expect, test } from "vitest";
import * as z from "zod";
import { bandwidthSettingsSchema as schema } from "./settings.ts";

const withNic = (fields) => ({ interfaces: [{ name: "eth0", ...fields }] });

test("an empty section gives the defaults", () => {
  expect(schema.parse({})).toEqual({ enabled: true, egressFactor: 0.94, ingressFactor: 0.9, interfaces: [] });
});

test.each(["10G", "10000M", "1e10", 1e10, "10000000000", "0.01T", " 10G "])("%j is the same speed", (speed) => {
  expect(schema.parse(withNic({ speed })).interfaces[0].speed).toBe(10_000_000_000n);
});

test("quoted values mean what they do unquoted", () => {
  const quoted = { enabled: "false", egressFactor: "0.5", ...withNic({ systemReserved: "0", numaNode: "1" }) };
  const plain = { enabled: false, egressFactor: 0.5, ...withNic({ systemReserved: 0, numaNode: 1 }) };
  expect(schema.parse(quoted)).toEqual(schema.parse(plain));
  expect(schema.parse(withNic({ speed: "1.5Gi" })).interfaces[0].speed).toBe(1_610_612_736n);
});

test.each([
  [withNic({ speed: "100m" }), "thousandths: did you mean 100M?"],
  [withNic({ speed: "100MB" }), "100M if you meant bits, or 800M if you meant bytes"],
  [withNic({ speed: "1GiB/s" }), "1Gi if you meant bits"],
  [withNic({ speed: "100Mbps" }), "did you mean 100M?"],
  [withNic({ speed: "2.5 Gbit/s" }), "did you mean 2.5G?"],
  [withNic({ speed: "10GbE" }), "did you mean 10G?"],
  [withNic({ speed: "10g" }), "did you mean 10G?"],
  [withNic({ speed: 25_000 }), "did you mean 25G?"],
  [withNic({ speed: "fast" }), '"fast" is not a quantity'],
  [withNic({ speed: "1E" }), "the most is"],
  [withNic({ speed: true }), "expected a rate"],
  [withNic({ systemReserved: 100 }), "did you mean 100M?"],
  [withNic({ systemReserved: "500K" }), "did you mean 500k?"],
  [withNic({ systemReserved: "-1G" }), "negative"],
  [withNic({ maxPerClaim: 0 }), "leave the key out"],
  [withNic({ numaNode: -1 }), "NUMA node's number"],
  [withNic({ name: "../eth0" }), "interface's name"],
  [withNic({ sped: "1G" }), "sped"],
  [{ egressFactor: "94%" }, "did you mean 0.94?"],
  [{ ingressFactor: 0 }, "above 0"],
])("%j is refused with %j", (input, message) => {
  expect(schema.safeParse(input).error?.issues).toMatchObject([{ message: expect.stringContaining(message) }]);
});

test("every key is described in the JSON schema", () => {
  const { properties } = z.toJSONSchema(schema, { io: "input" });
  for (const [key, { description }] of Object.entries({ ...properties, ...properties.interfaces.items.properties })) {
    expect(description, key).toBeTruthy();
  }
});
