// The CPU time of one periodic resync. No test machine has the cores for it, so plain files stand in for the cgroups.
import { mkdirSync, mkdtempSync, readFileSync, rmSync, symlinkSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { Enforcement } from "../../src/enforcement/enforcement.ts";
import { Host } from "../../src/enforcement/host.ts";
import { PodTable } from "../../src/pods/pod-table.ts";
import { cpu } from "../../src/resources/cpu/definition.ts";
import { memory } from "../../src/resources/memory/definition.ts";
import { claim } from "../../src/resources/testing/workloads.ts";
import { systemClock } from "../../src/support/clock.ts";
import { silentLogger as log } from "../../src/support/logger.ts";
import type { Figures, Results } from "../figures.ts";

const [PODS, HOLDERS, CPUS] = [250, 60, 128];
const PERIOD_MS = 3_600_000;

function makeCgroup(directory: string, cpus = `0-${CPUS - 1}`): void {
  mkdirSync(directory, { recursive: true });
  const files = { "cpuset.cpus": cpus, "cpu.max": "max 100000", "cgroup.procs": "" };
  for (const [name, text] of Object.entries(files)) writeFileSync(join(directory, name), text);
  symlinkSync("cpuset.cpus", join(directory, "cpuset.cpus.effective"));
}

function makeNode(root: string) {
  for (const path of ["", "kubepods"]) makeCgroup(join(root, path));
  writeFileSync(join(root, "cgroup.controllers"), "cpuset cpu memory");
  const names = Array.from({ length: PODS }, (_, index) => `p${index}`);
  const claims = names.slice(0, HOLDERS).map((name, index) => {
    const grant = { request: "main", className: "", resource: "cpu", pool: "", device: "cpu-0", adminAccess: false };
    return claim(name, [{ ...grant, amounts: { cpus: 1n }, details: { cpuset: `${index + 1}` } }]);
  });
  const sandboxes = names.map((name, index) => {
    const path = `/kubepods/pod${name}`;
    makeCgroup(join(root, path));
    makeCgroup(join(root, path, "app"), index < HOLDERS ? `${index + 1}` : `0,${HOLDERS + 1}-${CPUS - 1}`);
    const sandbox = { id: name, pod: { namespace: "default", name, uid: `${name}-uid` }, cgroupParent: path };
    return { sandbox, containers: [{ id: name, name: "app", cgroupsPath: `${path}/app` }] };
  });
  return { claims, sandboxes };
}

/** The CPU time that the process takes from now until it has come to rest. */
async function cpuUntilIdle(): Promise<number> {
  const began = process.cpuUsage();
  for (let isBusy = true; isBusy; ) {
    const before = process.cpuUsage();
    await sleep(500);
    const { user, system } = process.cpuUsage(before);
    isBusy = user + system > 3000;
  }
  const { user, system } = process.cpuUsage(began);
  return (user + system) / 1000;
}

export async function resync({ runs }: { runs: number }): Promise<Results> {
  const directory = mkdtempSync(join(tmpdir(), "nodealloc-resync-"));
  const paths = { sysfsDir: join(directory, "sys"), stateDir: join(directory, "state") };
  const { claims, sandboxes } = makeNode(join(paths.sysfsDir, "fs/cgroup"));
  const services = { ...paths, log, recordEvent: () => {} };
  const environment = { ...services, kubeletOwnsCpus: () => false, kubeletOwnsMemory: () => false };
  const resources = [
    cpu.create(cpu.settings.parse({ enabled: true }), environment as never),
    memory.create(memory.settings.parse({}), environment as never),
  ];
  let endPeriod = (): void => {};
  let skipped = 0;
  const clock = {
    now: () => systemClock.now() + skipped,
    after(milliseconds: number, callback: () => void) {
      if (milliseconds < PERIOD_MS / 2) return systemClock.after(milliseconds, callback);
      endPeriod = () => {
        skipped += PERIOD_MS;
        callback();
      };
      return () => {};
    },
  };
  let synchronize = (): void => {};
  const connect = (client: { synchronized(list: typeof sandboxes, runtime: object): void }) => {
    synchronize = () => client.synchronized(sandboxes, {});
  };
  const timing = { settleMs: 250, periodMs: PERIOD_MS };
  const enforcement = new Enforcement(
    { ...services, mode: "bestEffort", resources, pods: new PodTable(), cdiDir: "", nriSocket: "", timing },
    { clock, connect, host: new Host(services), gate: { close() {} } } as never,
  );
  enforcement.start({
    held: () => claims.map((info) => ({ info })),
    admissionOf: (uid: string) => ({ claims: claims.filter(({ pods }) => pods[0]?.uid === uid) }),
    get: () => undefined,
    mayLackRecord: () => false,
    subscribe: () => () => {},
  } as never);
  synchronize();
  await cpuUntilIdle();

  const figures: Figures[] = [];
  while (figures.length < runs) {
    // A neighbour's drift shows that the resync has really run.
    const file = join(paths.sysfsDir, `fs/cgroup/kubepods/podp${PODS - 1}/cpuset.cpus`);
    const right = readFileSync(file, "utf8");
    writeFileSync(file, `0-${CPUS - 1}`);
    endPeriod();
    const milliseconds = await cpuUntilIdle();
    if (readFileSync(file, "utf8") !== right || !claims.every(({ uid }) => enforcement.statusOf(uid)?.enforced))
      throw new Error("the resync has not repaired and confirmed every claim");
    figures.push({ "CPU, ms": milliseconds });
  }
  await enforcement.stop();
  rmSync(directory, { recursive: true });
  return new Map([[`${HOLDERS} holders among ${PODS} pods`, figures]]);
}
