// Drives DRA drivers from outside, over their sockets and against a real API server.

import { writeFile } from "node:fs/promises";
import { cpus } from "node:os";
import { Command, Option } from "commander";
import { atLeast } from "../scripts/run.ts";
import type { Cluster } from "../test/harness/cluster.ts";
import { withCluster } from "../test/harness/start-cluster.ts";
import { type DriverSpec, parseDriver } from "./drivers.ts";
import { type Results, renderFigures } from "./figures.ts";
import { type Drawn, plot } from "./plot.ts";
import { agents } from "./suites/agents.ts";
import { compare } from "./suites/compare.ts";
import { databases, databasesOnDisk } from "./suites/databases.ts";
import { disk } from "./suites/disk.ts";
import { fleet } from "./suites/fleet.ts";
import { fullNode } from "./suites/full-node.ts";
import { label } from "./suites/label.ts";
import { leaks } from "./suites/leaks.ts";
import { libraries } from "./suites/libraries.ts";
import { load } from "./suites/load.ts";
import { pods } from "./suites/pods.ts";
import { quiet } from "./suites/quiet.ts";
import { resync } from "./suites/resync.ts";
import { scale } from "./suites/scale.ts";

function running<Options>(suite: (cluster: Cluster, options: Options) => Promise<Results>, drawn?: Drawn) {
  return async (options: Options & { plot?: string }): Promise<void> => {
    const results = await withCluster((cluster) => suite(cluster, options));
    console.log(`${cpus().length} cores of ${cpus()[0]?.model}, Node ${process.version}\n\n${renderFigures(results)}`);
    if (options.plot) await writeFile(options.plot, plot(results, drawn));
  };
}

const runs = (): Option => new Option("--runs <n>", "runs of each, taken in turns").argParser(atLeast(1)).default(3);
const plotting = (): Option => new Option("--plot <file>", "also draw the figures, as SVG");
const program = new Command("npm run bench --");
program
  .command("compare", { isDefault: true })
  .description("nodealloc beside an empty grpc-js handler (the floor), and any other DRA driver")
  .addOption(runs())
  .option("--samples <n>", "single calls of each kind", atLeast(1), 20)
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
  .addOption(plotting())
  .action(running(compare));
program
  .command("libraries")
  .description("grpc-js beside connect-node, and our API transport beside client-node")
  .addOption(runs())
  .action(running(libraries));
program
  .command("databases")
  .description("Redis and PostgreSQL beside busy pods and a flood: plain, under kubelet's static policy, and labelled")
  .addOption(runs())
  .addOption(plotting())
  .action(running(databases, { rows: /kept beside all/, full: 100 }));
program
  .command("databases-on-disk")
  .description("the same three ways on the guest, beside pods that take its disk and its memory")
  .addOption(runs())
  .action(running(databasesOnDisk));
program
  .command("quiet")
  .description(
    "what reaches a granted core of the guest, with quiet cores off and on, and under kubelet's static policy",
  )
  .addOption(runs())
  .action(running(quiet));
program
  .command("disk")
  .description("fio on the guest's throttled disk beside each kind of flood, without a floor and with one")
  .addOption(runs())
  .action(running(disk));
program
  .command("label")
  .description("200 labelled pods beside ready-made templates, and the controller beside pods without the label")
  .addOption(runs().default(1))
  .action(running(label));
program
  .command("full-node")
  .description("one more pod, an exclusive core and a scrape, beside 110 pods with claims")
  .addOption(runs())
  .action(running(fullNode));
program
  .command("agents")
  .description("many agents against one API server, with a restart of it")
  .option("--count <n>", "how many", atLeast(1), 300)
  .action(running(agents));
program
  .command("scale")
  .description("from 250 to 2,500 claims held")
  .option("--claims <n>", "only this many", (text) => [atLeast(1)(text)])
  .action(running(scale));
program.command("pods").description("40 pods under the real kubelet").addOption(runs()).action(running(pods));
program
  .command("load")
  .description("one agent's traffic with the API server")
  .option("--idle-seconds <n>", "how long to watch the idle agent", atLeast(1), 300)
  .action(running(load));
program
  .command("leaks")
  .description("heap and descriptors over many prepares and unprepares")
  .option("--cycles <n>", "how many", atLeast(200), 20_000)
  .action(running(leaks));
program
  .command("resync")
  .description("one periodic resync with 60 CPU holders among 250 pods; it needs no cluster")
  .addOption(runs())
  .action(async (options: { runs: number }) => console.log(renderFigures(await resync(options))));
program.command("fleet").description("kubectl on 5,000 NodeAllocations").action(running(fleet));
await program.parseAsync();
