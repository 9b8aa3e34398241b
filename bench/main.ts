// Drives DRA drivers from outside, over their sockets and against a real API server, side by side.
import { writeFile } from "node:fs/promises";
import { cpus, loadavg } from "node:os";
import { Command, Option } from "commander";
import { atLeast } from "../scripts/run.ts";
import type { Cluster } from "../test/harness/cluster.ts";
import { withCluster } from "../test/harness/start-cluster.ts";
import { type DriverSpec, floorDriver, nodeallocDriver, parseDriver } from "./drivers.ts";
import { type Figures, renderFigures } from "./figures.ts";
import { Trial, type TrialOptions } from "./trial.ts";

interface Options extends TrialOptions {
  readonly runs: number;
  readonly enforcement: string[];
  readonly driver?: DriverSpec[];
  readonly json?: string;
}

const options = new Command("npm run bench --")
  .description("Compares nodealloc with an empty grpc-js handler (the floor), and with any other DRA driver")
  .option("--runs <n>", "runs of each driver, taken in turns", atLeast(1), 3)
  .option("--held <n>", "claims held while single calls are timed", atLeast(0), 110)
  .option("--samples <n>", "single calls of each kind", atLeast(1), 30)
  .option("--idle-seconds <n>", "how long to watch the idle driver", atLeast(0), 30)
  .option("--cycles <n>", "prepare and unprepare cycles, to look for leaks", atLeast(0), 0)
  .addOption(
    new Option("--enforcement <modes...>", "nodealloc runs once in each")
      .choices(["none", "bestEffort", "required"])
      .default(["none", "required"]),
  )
  .option(
    "--driver <name=command>",
    "another driver, with room for 128 claims; the command gets $NODE_NAME, $KUBECONFIG, $KUBELET_DIR, $STATE_DIR and $CDI_DIR",
    (text: string, earlier: DriverSpec[] = []) => [...earlier, parseDriver(text)],
  )
  .option("--json <file>", "also write every run's figures here")
  .parse()
  .opts<Options>();

/** Leaves the API server and the runtime. The chart brings the CRD and the admission policy, and no pod of it runs. */
async function quieten(cluster: Cluster): Promise<void> {
  await Promise.all(
    [cluster.node.kubelet, cluster.scheduler, cluster.controllerManager].map((daemon) => daemon.stop()),
  );
  await cluster.helm(["install", "nodealloc", "deploy/helm/nodealloc", "--namespace=nodealloc", "--create-namespace"]);
}

const machine = { cpu: cpus()[0]?.model, cores: cpus().length, node: process.version, loadBefore: loadavg()[0] };
const results = await withCluster(async (cluster) => {
  await quieten(cluster);
  const drivers = [await floorDriver(cluster)];
  for (const enforcement of options.enforcement) drivers.push(await nodeallocDriver(cluster, enforcement));
  drivers.push(...(options.driver ?? []));
  const runs = new Map<string, Figures[]>(drivers.map(({ label }) => [label, []]));
  for (let run = 1; run <= options.runs; run++) {
    for (const driver of drivers) {
      console.error(`run ${run} of ${options.runs}: ${driver.label}`);
      runs.get(driver.label)?.push(await new Trial(cluster, await cluster.createNamespace(), driver, options).run());
    }
  }
  return runs;
});

console.log(
  `${machine.cores} x ${machine.cpu}, Node ${machine.node}, load ${machine.loadBefore?.toFixed(1)} at the start\n`,
);
console.log(renderFigures(results));
if (options.json) {
  await writeFile(
    options.json,
    `${JSON.stringify({ machine, options, runs: Object.fromEntries(results) }, null, 2)}\n`,
  );
}
