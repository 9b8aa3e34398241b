// Measures egress floors beside the same pods with floors off, and prints the table of docs/egress-floors.md.
import { cpus, release } from "node:os";
import { Command } from "commander";
import { atLeast } from "../../scripts/run.ts";
import { requireProgram } from "../../test/harness/programs.ts";
import { Lab, type LabPod } from "../../test/kernel/bandwidth/lab.ts";
import { floorClaim, type Traffic, Wire } from "../../test/kernel/bandwidth/wire.ts";
import { type Figures, median, renderFigures } from "../figures.ts";

const TIMED = { seconds: 4 };

const { runs, megabits, unlimited } = new Command("npm run bench:floors --")
  .option("--runs <n>", "runs with floors off and on, taken in turns", atLeast(1), 3)
  .option("--megabits <n>", "the wire's rate", atLeast(10), 50)
  .option("--unlimited", "measure only a wire without a limit, which takes all of the CPU")
  .parse()
  .opts<{ runs: number; megabits: number; unlimited?: boolean }>();
if (!unlimited) requireProgram("ping");

const ofWire = (percent: number): string => `${megabits * percent * 10_000}`;

const FLOODS: Record<string, Traffic> = {
  TCP: { protocol: "tcp", payload: 1448, streams: 16 },
  UDP: { protocol: "udp", payload: 1380 },
  "small TCP": { protocol: "tcp", payload: 76, streams: 16 },
  "small UDP with GSO": { protocol: "udp", payload: 200, segments: 40 },
};

async function manyPods(wire: Wire, count: number, egress: string): Promise<LabPod[]> {
  const pods = [];
  while (pods.length < count) pods.push(await wire.pod(floorClaim(egress)));
  return pods;
}

async function roundTrip(wire: Wire, { net }: LabPod): Promise<number> {
  return Number(/= [\d.]+\/([\d.]+)/.exec(await net.sh(`ping -q -c 20 -i 0.05 -W 1 ${wire.address}`))?.[1]);
}

async function onePod(wire: Wire): Promise<Figures> {
  const [pod, other] = [await wire.pod(floorClaim(ofWire(20))), await wire.pod()];
  const borrower = await wire.pod(floorClaim(ofWire(20), { egressLimit: ofWire(80), maxEgressLimit: ofWire(80) }));
  const figures: Figures = { "Round trip on a quiet link, ms": await roundTrip(wire, pod) };
  for (const [kind, traffic] of Object.entries(FLOODS)) {
    const endFlood = await wire.offer(other.net, traffic, megabits);
    figures[`A pod with 20% of the wire under a ${kind} flood, Mbit/s`] = await wire.send(pod.net, TIMED);
    figures[`Its round trip when idle under a ${kind} flood, ms`] = await roundTrip(wire, pod);
    await endFlood();
  }
  figures["Borrowing up to 80% on a quiet link, Mbit/s"] = await wire.send(borrower.net, TIMED);
  const together = await Promise.all([wire.send(pod.net, TIMED), wire.send(other.net, { ...TIMED, streams: 16 })]);
  return { ...figures, "The first pod and 16 streams together, Mbit/s": together[0] + together[1] };
}

async function twentyPods(wire: Wire): Promise<Figures> {
  const pods = await manyPods(wire, 20, ofWire(4.5));
  const other = await wire.pod();
  const figures: Figures = {};
  for (const [kind, traffic] of Object.entries(FLOODS)) {
    await wire.offer(other.net, traffic, megabits);
    const rates = await Promise.all(
      pods.map(({ net }) => wire.shareOf(megabits * 0.045, net, { protocol: "udp", payload: 1380 })),
    );
    figures[`The slowest of 20 pods with 4.5% each under a ${kind} flood, % of its grant`] = 100 * Math.min(...rates);
    await wire.endTraffic();
  }
  return figures;
}

async function noWireLimit(wire: Wire): Promise<Figures> {
  await manyPods(wire, 110, "100M");
  const { net } = await wire.pod();
  // Only the CPU limits this one, so it varies far more than the others.
  const rates: number[] = [];
  while (rates.length < 5) rates.push(await wire.send(net, { seconds: 1, streams: 4 }));
  return { "No wire limit, beside 110 idle holders, Gbit/s": median(rates) / 1000 };
}

const results = new Map<string, Figures[]>([
  ["floors off", []],
  ["floors on", []],
]);
const lab = await Lab.open();
try {
  for (let run = 1; run <= runs; run++) {
    for (const [label, all] of results) {
      console.error(`run ${run} of ${runs}: ${label}`);
      const figures: Figures = {};
      for (const scenario of unlimited ? [noWireLimit] : [onePod, twentyPods]) {
        const wire = await Wire.open(lab, scenario === noWireLimit ? undefined : megabits);
        await wire.startAgent(label === "floors on");
        Object.assign(figures, await scenario(wire).finally(() => wire.close()));
      }
      all.push(figures);
    }
  }
} finally {
  await lab.close();
}
console.log(
  `${cpus().length} cores of ${cpus()[0]?.model}, Linux ${release().split("-")[0]}\n\n${renderFigures(results)}`,
);
