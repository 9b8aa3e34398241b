import { expect, test } from "vitest";
import { choosePublication } from "./driver.ts";

const valid = { name: "a" };
const usual = {
  devices: [valid, { name: "b", fault: "link down" }],
  registered: true,
  cordoned: false,
  enforcement: "required",
  nri: { ready: true },
};
const away = (reason: string) => ({ nri: { ready: false, reason, message: "why" } });

test.each([
  ["healthy devices are published", {}, [valid], undefined],
  ["slices stay until kubelet registers the driver", { registered: false }, undefined, undefined],
  ["slices stay through a short gap in NRI", away("NriConnecting"), undefined, undefined],
  ["nothing is published that cannot be enforced", away("NriUnavailable"), [], "NriUnavailable"],
  ["bestEffort publishes without NRI", { ...away("NriUnavailable"), enforcement: "bestEffort" }, [valid], undefined],
  ["nothing is published that cannot be recorded", { writeObstacle: "EROFS" }, [], "WriteFailed"],
  ["a cordoned agent publishes nothing", { cordoned: true }, [], "Cordoned"],
])("%s", (_name, change, devices, reason) => {
  const publication = choosePublication({ ...usual, ...change });
  expect([publication.devices, publication.withheld?.reason]).toEqual([devices, reason]);
});
