// A wire of 50M. The agent samples every five seconds, so these tests share their waits.
import { expect, onTestFinished, test } from "vitest";
import { lab } from "./bandwidth/fixture.ts";
import { DEVICE, floorClaim, Wire } from "./bandwidth/wire.ts";

const SOON = { timeout: 45_000, interval: 1000 };
const guaranteeOf = async (pod) => (await lab.status(pod)).guarantees[DEVICE];

async function open(statedSpeed: string) {
  const wire = await Wire.open(lab, 50);
  onTestFinished(() => wire.close());
  await wire.startAgent(undefined, statedSpeed);
  return wire;
}

async function retransmitted({ net }): Promise<number> {
  return Number(/TcpRetransSegs +(\d+)/.exec(await net.sh("nstat --ignore --noupdate --zeros TcpRetransSegs"))[1]);
}

/** The far machine drops one in `every` of the pod's packets. */
async function loseFrom(wire: Wire, { net }, every: number) {
  const local = await net.address();
  const rule = `ip saddr ${local} meta length gt 1000 numgen inc mod ${every} 0 drop`;
  await wire.far.sh(`nft 'table inet lossy { chain in { type filter hook input priority 0; ${rule}; }; }'`);
}

/** Every answer over three of the agent's samples, which is one more than a verdict takes. */
async function expectGuaranteedThroughout(...pods) {
  const before = await Promise.all(pods.map(retransmitted));
  const reasons = new Set();
  const end = performance.now() + 16_000;
  const look = async () => {
    for (const pod of pods) reasons.add((await guaranteeOf(pod)).reason);
    return performance.now() > end;
  };
  await expect.poll(look, SOON).toBe(true);
  expect([...reasons]).toEqual(["Guaranteed"]);
  for (const [at, pod] of pods.entries()) expect(await retransmitted(pod)).toBeGreaterThan(before[at] + 10);
}

test("with 1G stated, a holder that a flood crowds out is not guaranteed, until the wire carries more", async () => {
  const wire = await open("1G");
  const [holder, idle, modest] = [
    await wire.pod(floorClaim("20M")),
    await wire.pod(floorClaim("20M")),
    await wire.pod(floorClaim("20M")),
  ];
  expect(await guaranteeOf(holder)).toMatchObject({ guaranteed: true });
  await wire.flood((await wire.pod()).net, "tcp");
  expect(await wire.send(holder.net)).toBeLessThan(14);
  await wire.stream(holder.net);
  await wire.stream(modest.net, "--bitrate", "200k", "--length", "1400");
  await expect.poll(() => guaranteeOf(holder), SOON).toMatchObject({ guaranteed: false, reason: "LossBeyondNic" });
  const { enforced, guarantees } = await lab.status(holder);
  const [, highest] = /taken to be 1G\. .* seen to carry is (\d+)M; .*name: wire0, speed: /.exec(
    guarantees[DEVICE].message,
  );
  expect([enforced, Number(highest)]).toEqual([true, expect.toSatisfy((megabits) => megabits > 35 && megabits < 60)]);
  // These two get all that they ask for.
  for (const pod of [idle, modest]) expect(await guaranteeOf(pod)).toMatchObject({ guaranteed: true });

  // On any wire below the stated speed, the holder could still be crowded out. A busy machine waits out the verdict.
  await wire.onSwitch("tc qdisc replace dev out root tbf rate 1200mbit burst 2m latency 20ms");
  await expect.poll(() => guaranteeOf(holder), { ...SOON, timeout: 75_000 }).toMatchObject({ guaranteed: true });
}, 180_000);

test("with the right speed and a flood, neither a holder at its cap nor a modest one with losses is flagged", async () => {
  const wire = await open("50M");
  const [greedy, modest] = [await wire.pod(floorClaim("10M")), await wire.pod(floorClaim("20M"))];
  await loseFrom(wire, greedy, 200);
  await loseFrom(wire, modest, 100);
  await wire.flood((await wire.pod()).net, "tcp");
  await wire.stream(greedy.net);
  await wire.stream(modest.net, "--bitrate", "2M", "--length", "1400");
  await expectGuaranteedThroughout(greedy, modest);
});

test("one lossy peer is not taken for a narrow wire while the NIC is nearly idle", async () => {
  const wire = await open("50M");
  const holder = await wire.pod(floorClaim("40M"));
  await loseFrom(wire, holder, 5);
  await wire.stream((await wire.pod()).net, "--bitrate", "1M", "--length", "1400");
  expect(await wire.send(holder.net)).toBeLessThan(30);
  await wire.stream(holder.net);
  await expectGuaranteedThroughout(holder);
});
