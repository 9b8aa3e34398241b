// nodealloc beside an empty handler and any other driver.

import { rm } from "node:fs/promises";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { realDisk, writeAtomically } from "../../src/support/disk.ts";
import type { Cluster } from "../../test/harness/cluster.ts";
import { type DriverSpec, floorDriver, nodeallocDriver } from "../drivers.ts";
import { type Figures, median, millisecondsFor, type Results } from "../figures.ts";
import { BURST, HEAD_START_MS, inParallel, quieten, Rig, SETTLE_MS } from "../rig.ts";
import { meterSteal, STOLEN } from "../steal.ts";

export interface CompareOptions {
  readonly runs: number;
  readonly samples: number;
  readonly enforcement: readonly string[];
  readonly driver?: readonly DriverSpec[];
}

const CLAIMS_FOR_MEMORY = 128;
const STARTS = 7;
const CASES = [
  ["Prepare", "owned", HEAD_START_MS],
  ["Prepare, named claim", "named", HEAD_START_MS],
  ["Prepare, no head start", "owned", 0],
] as const;

export async function compare(cluster: Cluster, options: CompareOptions): Promise<Results> {
  const drivers = [await floorDriver(cluster)];
  for (const enforcement of options.enforcement) drivers.push(await nodeallocDriver(cluster, enforcement));
  drivers.push(...(options.driver ?? []));
  return compareDrivers(cluster, drivers, options);
}

export async function compareDrivers(
  cluster: Cluster,
  drivers: readonly DriverSpec[],
  options: Pick<CompareOptions, "runs" | "samples">,
): Promise<Results> {
  await quieten(cluster);
  const results = new Map<string, Figures[]>(drivers.map(({ label }) => [label, []]));
  for (let run = 1; run <= options.runs; run++) {
    for (const driver of drivers) {
      console.error(`run ${run} of ${options.runs}: ${driver.label}`);
      const stolen = meterSteal();
      const figures = await Rig.with(cluster, driver, CLAIMS_FOR_MEMORY, (rig) => measure(rig, options.samples));
      results.get(driver.label)?.push({ ...figures, [STOLEN]: stolen() });
    }
  }
  return results;
}

async function measure(rig: Rig, samples: number): Promise<Figures> {
  const starts = [rig.startMs];
  while (starts.length < STARTS) {
    await rig.restart();
    starts.push(rig.startMs);
  }
  await sleep(SETTLE_MS);
  const idleMiB = rig.driver.residentMiB();
  // The agent's search for leftovers, five seconds after its start, would fall into the burst.
  await sleep(SETTLE_MS);
  const figures: Figures = {
    "Start until registered, ms": median(starts),
    "Resident memory, idle, MiB": idleMiB,
    [`${BURST} prepares at once, ms`]: await rig.holdUpTo(BURST),
  };
  await rig.holdUpTo(CLAIMS_FOR_MEMORY);
  await sleep(SETTLE_MS);
  figures[`Resident memory, ${CLAIMS_FOR_MEMORY} claims, MiB`] = rig.driver.residentMiB();
  figures[`Descriptors, ${CLAIMS_FOR_MEMORY} claims`] = rig.driver.descriptors();
  await inParallel(rig.held.splice(BURST), (claim) => rig.release(claim));

  const times = new Map<string, number[]>();
  const note = (label: string, elapsed: number): unknown => times.set(label, [...(times.get(label) ?? []), elapsed]);
  for (const [label, kind, headStartMs] of CASES) {
    for (let sample = 0; sample < samples; sample++) {
      const claim = await rig.createSpare(kind);
      rig.kubelet.record([...rig.held, claim]);
      note(label, await rig.start(claim, headStartMs));
      note("Reference: one claim read", await millisecondsFor(() => rig.namespace.get("ResourceClaim", claim.name)));
      note("Reference: one durable write", await millisecondsFor(() => writeDurably(rig.dir)));
      await rm(join(rig.dir, "reference"));
      note("Reference: one directory sync", await millisecondsFor(() => realDisk.syncDirectory(rig.dir)));
      note("Unprepare", await rig.release(claim));
    }
  }
  for (const label of [...times.keys()].sort()) figures[`${label}, ms`] = median(times.get(label) ?? []);
  return figures;
}

/** A small file replaced so that it survives a power cut. */
async function writeDurably(dir: string): Promise<void> {
  await writeAtomically(join(dir, "reference"), "x".repeat(1000));
  await realDisk.syncDirectory(dir);
}
