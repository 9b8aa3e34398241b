// The cluster and the shell that `npm run demo -- --keep` leaves, and that docs/tutorial.md starts from.
import { mkdtemp, symlink } from "node:fs/promises";
import { dirname, join } from "node:path";
import type { Cluster } from "../harness/cluster.ts";
import { Images } from "../harness/images.ts";
import type { TestNamespace } from "../harness/namespace.ts";
import { shellWords } from "../harness/process.ts";
import { requireProgram } from "../harness/programs.ts";
import { limitToBytes } from "../harness/wire.ts";
import { type Target, type TargetCluster, targetOf } from "./target.ts";

/** The machine beyond the wire. It runs iperf3 servers on ports 5201 and 5202. */
export const PEER = "10.3.0.2";
const NIC = "wire0";

/** The NIC leads to a switch, whose port has the wire's rate. All of it ends with the pod that runs this. */
const WIRE = `set -e
# Busybox's shell would run its own command of this name.
alias ip="$(which ip)"
ip netns add switch; ip netns add far
ip link add name ${NIC} up type veth peer name in netns switch; ip address add 10.3.0.1/24 dev ${NIC}
ip -n switch link add name br up type bridge; ip -n switch link set in up master br
ip -n switch link add name out up master br type veth peer name eth0 netns far
ip netns exec switch ${limitToBytes(500)}
ip -n far link set eth0 up; ip -n far address add ${PEER}/24 dev eth0; ip -n far route add default via 10.3.0.1
for port in 5201 5202; do ip netns exec far iperf3 --server --port $port >/dev/null & done
until [ $(ss -N far -Hltn | wc -l) = 2 ]; do sleep 0.1; done
: >/tmp/ready
trap exit TERM; wait`;

/** The test cluster, with Redis and what `installWithFloors` needs in its pods' image. */
export async function demoTargetOf(cluster: Cluster): Promise<Target> {
  const files = {
    ...Object.fromEntries(
      ["ip", "tc", "ss", "redis-benchmark"].map((name) => [`/usr/bin/${name}`, requireProgram(name)]),
    ),
    // It is the server under another name, and its package starts no service on the host.
    "/usr/bin/redis-server": requireProgram("redis-check-rdb"),
  };
  const [target, workloadImage] = await Promise.all([targetOf(cluster), cluster.workloadImage(files)]);
  return { ...target, workloadImage };
}

/**
 * Gives the node a NIC on a 500M wire, and installs the agent with floors there. A pod lays the wire, so this works on
 * kind too. Returns that pod's namespace.
 */
export async function installWithFloors(cluster: TargetCluster): Promise<TestNamespace> {
  const { nodeName: node, workloadImage: image } = cluster.target;
  const namespace = await cluster.createNamespace();
  const startupProbe = { exec: { command: ["test", "-e", "/tmp/ready"] }, periodSeconds: 1, failureThreshold: 60 };
  // Its programs stand for another machine, so the request keeps busy pods from starving them.
  const container = { securityContext: { privileged: true }, resources: { requests: { cpu: "300m" } }, startupProbe };
  const spec = { hostNetwork: true, restartPolicy: "Never" };
  await namespace.runPod("wire", { node, image, script: WIRE, container, spec });
  const interfaces = [{ name: NIC, speed: "500M", numaNode: 0 }];
  await cluster.installAgent({ config: { bandwidth: { interfaces } } });
  await cluster.waitDevices(["memory-0", `nic-${NIC}`]);
  return namespace;
}

/** Builds the programs from the working tree. Kubectl finds a plugin by its name on PATH. */
export async function demoEnvironment({ target }: TargetCluster): Promise<Record<string, string>> {
  const dist = dirname(await new Images("", target.scratchDir).bundle());
  const bin = await mkdtemp(join(target.scratchDir, "bin-"));
  for (const name of ["nodealloc", "kubectl-nodealloc"]) await symlink(join(dist, `${name}.js`), join(bin, name));
  return { KUBECONFIG: target.kubeconfig, PATH: `${bin}:${target.path}`, IMAGE: target.workloadImage, PEER };
}

export function exportLines(env: Record<string, string>): string {
  return Object.entries(env)
    .map(([name, value]) => `export ${name}=${shellWords([value])}\n`)
    .join("");
}
