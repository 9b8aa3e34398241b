// Redis and PostgreSQL alone and beside noisy neighbours: in a plain pod, under kubelet's static policy, and labelled.
import { setTimeout as sleep } from "node:timers/promises";
import type { KubeObject } from "../../test/harness/api.ts";
import type { PodOptions } from "../../test/harness/builders.ts";
import type { Cluster } from "../../test/harness/cluster.ts";
import { DISK_CONFIG, diskPod, flood, MIXED_FLOOD } from "../../test/harness/disk-load.ts";
import type { Machine } from "../../test/harness/machine.ts";
import type { TestNamespace } from "../../test/harness/namespace.ts";
import { measureRedis, type Reading } from "../../test/harness/redis.ts";
import type { TestNode } from "../../test/harness/test-node.ts";
import { waitFor } from "../../test/harness/wait.ts";
import { limitToBytes, Wire } from "../../test/harness/wire.ts";
import { clientsOnNode, databaseImage, databasePod, measurePostgres } from "../database-pod.ts";
import type { Figures, Results } from "../figures.ts";
import { changeCpuPolicy, onGuestWithDisks, prepareKubelet } from "../real-pods.ts";

const SLOW = { timeoutMs: 600_000 };

/** Returns once it is under way, with the function that ends it. */
type Neighbour = () => Promise<() => Promise<unknown>>;

interface Contest {
  readonly node: TestNode;
  readonly requests: KubeObject;
  readonly annotations: KubeObject;
  readonly hostPath?: string;
  readonly neighbours: Record<string, Neighbour>;
  readonly clients: Record<string, (pod: Machine, address: string) => Promise<Reading>>;
  /** Runs before each set of neighbours starts. */
  readonly prepare?: (pod: Machine) => Promise<unknown>;
}

/** Each run compares with its own reading alone, since the machine's speed drifts. */
async function oneRun({ neighbours, clients, prepare }: Contest, pod: Machine, address: string): Promise<Figures> {
  const figures: Figures = {};
  const alone = new Map<string, Reading>();
  const scenes = { alone: [], ...Object.fromEntries(Object.entries(neighbours).map(([name, one]) => [name, [one]])) };
  for (const [scene, present] of Object.entries({ ...scenes, "all neighbours": Object.values(neighbours) })) {
    await prepare?.(pod);
    const ends = await Promise.all(present.map((start) => start()));
    for (const [name, measure] of Object.entries(clients)) {
      const reading = await measure(pod, address);
      console.error(`  ${name}, ${scene}: ${JSON.stringify(reading)}`);
      const reference = alone.get(name);
      if (reference) {
        figures[`${name}, % kept beside ${scene}`] = (100 * reading.perSecond) / reference.perSecond;
        figures[`${name}, p99 beside ${scene}, times`] = reading.p99Ms / reference.p99Ms;
      } else {
        alone.set(name, reading);
        figures[`${name} alone, a second`] = reading.perSecond;
        figures[`${name} alone, p99 in ms`] = reading.p99Ms;
      }
    }
    await Promise.all(ends.map((end) => end()));
  }
  return figures;
}

async function threeWays(cluster: Cluster, namespace: TestNamespace, contest: Contest, runs: number): Promise<Results> {
  const { node, requests, annotations, hostPath } = contest;
  const image = await node.load(await databaseImage(cluster.images));
  const results = new Map<string, Figures[]>();
  async function column(name: string, resources: KubeObject, metadata?: KubeObject): Promise<void> {
    console.error(name);
    const options: PodOptions = {
      ...databasePod(resources, hostPath),
      image,
      node: node.name,
      ...(metadata && { metadata }),
    };
    const { status } = await namespace.runPod("database", options, SLOW);
    const pod = namespace.inPod("database");
    console.error(await pod.sh("grep Cpus_allowed_list /proc/self/status"));
    for (const { device, reason } of metadata ? await namespace.guarantees("database") : []) {
      console.error(`${device}: ${reason}`);
    }
    const figures: Figures[] = [];
    while (figures.length < runs) figures.push(await oneRun(contest, pod, status.podIP));
    results.set(name, figures);
    await namespace.delete("Pod", "database");
    await namespace.waitGone("Pod", "database", SLOW);
  }

  const [plain, underKubelet, labelled] = ["A plain pod", "Kubelet's static policy", "With the label"];
  for (const name of [plain, underKubelet, labelled]) results.set(name, []);
  await column(labelled, { requests }, { labels: { "nodealloc.dev/guarantee": "true" }, annotations });
  await column(plain, { requests });
  await changeCpuPolicy(node, { syncFrequency: "1m", cpuManagerPolicy: "static", kubeReserved: { cpu: "100m" } });
  await column(underKubelet, { limits: requests });
  await namespace.remove();
  await changeCpuPolicy(node, { syncFrequency: "1m" });
  return results;
}

/** Runs the script in each pod, for ten minutes at most. */
function inBackground(pods: readonly Machine[], script: string): ReturnType<Neighbour> {
  const start = `timeout 600 ${script} >/dev/null 2>&1 </dev/null & echo $! >/tmp/pid`;
  const everywhere = (command: string): Promise<unknown> => Promise.all(pods.map((pod) => pod.sh(command, SLOW)));
  return everywhere(start).then(() => () => everywhere("kill $(cat /tmp/pid)"));
}

/** On node-a. The clients are beyond a wire of 500M. */
export async function databases(cluster: Cluster, { runs }: { runs: number }): Promise<Results> {
  const SECONDS = 4;
  const { node } = cluster;
  await prepareKubelet(cluster);
  const wire = await Wire.add(node, 500, limitToBytes);
  await cluster.installAgent({
    config: { bandwidth: { interfaces: [{ name: Wire.NIC, speed: "500M", numaNode: 0 }] } },
  });
  await cluster.waitDevices(["cpu-0", `nic-${Wire.NIC}`]);
  const namespace = await cluster.createNamespace();
  const names = [...Array.from({ length: 8 }, (_, index) => `busy-${index}`), "flood"];
  const container = { resources: { requests: { cpu: "50m" } } };
  await Promise.all(names.map((name) => namespace.runPod(name, { container })));
  const pods = names.map((name) => namespace.inPod(name));
  // A client stands for another machine, so it goes ahead of the pods on the CPU that it has to share with them.
  const { redis, postgres } = await clientsOnNode("ip netns exec far taskset -c 0 chrt --fifo 1");
  const received = async (): Promise<number> =>
    Number(await node.sh("ip netns exec far cat /sys/class/net/eth0/statistics/rx_bytes"));
  const flooding: Neighbour = async () => {
    const end = await inBackground(pods.slice(-1), `${await wire.client()} -P 16 -t 300`);
    await sleep(1000);
    const [began, before] = [performance.now(), await received()];
    return async () => {
      const megabits = (((await received()) - before) * 8) / 1000 / (performance.now() - began);
      console.error(`  the wire carried ${Math.round(megabits)} Mbit/s`);
      return end();
    };
  };
  const contest: Contest = {
    node,
    requests: { cpu: "1", memory: "512Mi" },
    annotations: { "nodealloc.dev/egress": "200M" },
    neighbours: {
      "busy pods": () => inBackground(pods.slice(0, -1), "sh -c 'while :; do :; done'"),
      "a flood": flooding,
    },
    clients: {
      Redis: (_, address) => measureRedis(node, `${redis} -h ${address} -t get -c 8`, SECONDS),
      PostgreSQL: (_, address) => measurePostgres(node, `${postgres} -h ${address} --select-only -c 8`, SECONDS),
    },
  };
  const results = await threeWays(cluster, namespace, contest, runs);
  await wire.remove();
  return results;
}

/** On the guest, whose CPUs are emulated on the same cores, so busy pods would measure the emulator. */
export async function databasesOnDisk(host: Cluster, { runs }: { runs: number }): Promise<Results> {
  const SECONDS = 6;
  const cluster = await onGuestWithDisks(host, DISK_CONFIG.devices.slice(0, 1));
  const { guest } = cluster;
  await guest.sh("install -d -m 777 /mnt/fast/databases");
  const namespace = await cluster.createNamespace();
  await namespace.runPod("neighbour", diskPod(), SLOW);
  const neighbour = namespace.inPod("neighbour");
  const reclaimedPages = async (): Promise<number> =>
    Number(await guest.sh("sed -n 's/^pgsteal //p' /sys/fs/cgroup/kubepods.slice/memory.stat"));

  // The holes of a file fill the page cache like data, and cost the disk nothing.
  const takingMemory: Neighbour = async () => {
    const due = (await reclaimedPages()) + 2 ** 17;
    await neighbour.sh("truncate -s 1000G /holes");
    const end = await inBackground([neighbour], "dd if=/holes of=/dev/null bs=1M skip=$((RANDOM * 20))");
    await waitFor("512 MiB to be reclaimed", async () => (await reclaimedPages()) > due, { ...SLOW, intervalMs: 2000 });
    // What it has pushed out stays out, and to emulate it any longer would take the database's real CPU.
    await end();
    return async () => {};
  };
  const takingDisk: Neighbour = async () => {
    const end = await flood(neighbour, MIXED_FLOOD);
    await sleep(3000);
    return end;
  };
  const contest: Contest = {
    node: guest,
    requests: { cpu: "2", memory: "512Mi" },
    annotations: { "nodealloc.dev/iops": "200" },
    hostPath: "/mnt/fast/databases",
    neighbours: { "a disk flood": takingDisk, "a memory hog": takingMemory },
    prepare: (pod) => pod.sh("find /data/postgres/base -size +1024k | xargs cat >/dev/null", SLOW),
    clients: {
      Redis: (pod) => measureRedis(pod, "redis-benchmark -t set -c 4", SECONDS),
      PostgreSQL: (pod) => measurePostgres(pod, "pgbench -h 127.0.0.1 --skip-some-updates -c 4", SECONDS),
    },
  };
  return threeWays(cluster, namespace, contest, runs);
}
