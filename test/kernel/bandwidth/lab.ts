// A node, a machine beyond its uplink and any number of pods, each in a network namespace of its own.
import { type ChildProcess, spawn } from "node:child_process";
import { randomUUID } from "node:crypto";
import { mkdtemp, rm, symlink } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import type { ClaimInfo } from "../../../src/model/claim-info.ts";
import type { ClaimedPod } from "../../../src/model/enforcer.ts";
import { parseQuantity } from "../../../src/support/quantity.ts";
import { IPERF, receivedIn } from "../../harness/iperf.ts";
import { repositoryPath } from "../../harness/layout.ts";
import { run, shellWords } from "../../harness/process.ts";
import { RELEASE } from "../../harness/release.ts";
import type { Calls } from "./enforcer-process.ts";
import { Net, start, stop } from "./net.ts";
import { buildTcxLoader } from "./tcx.ts";

const REMOTE = { 4: "10.8.0.2", 6: "fd08::2" };

export interface LabPod {
  readonly net: Net;
  /** The name of its link's end on the node. */
  readonly link: string;
  /** What the enforcer is given. */
  readonly spec: ClaimedPod;
}

interface Flow {
  readonly pod: LabPod;
  readonly direction: "egress" | "ingress";
  readonly family?: 4 | 6;
}

/** A claim with one grant for each set of rates. */
export function claim(...requests: Record<string, string>[]): ClaimInfo {
  const grants = requests.map((rates, index) => ({
    request: `request-${index}`,
    className: "bandwidth.nodealloc.dev",
    resource: "bandwidth",
    pool: "lab",
    device: "nic-uplink",
    adminAccess: false,
    amounts: Object.fromEntries(Object.entries(rates).map(([key, rate]) => [key, parseQuantity(rate)])),
    details: {},
  }));
  return { uid: randomUUID(), namespace: "lab", name: "claim", alias: "claim", grants, pods: [] };
}

export class Lab {
  readonly #pending = new Map();
  #enforcer: ChildProcess;
  #lastId = 0;
  #podCount = 0;
  #running: ChildProcess[] = [];

  private constructor(
    readonly dir: string,
    readonly node: Net,
    readonly remote: Net,
  ) {
    this.#enforcer = this.#spawnEnforcer(repositoryPath("."));
  }

  #spawnEnforcer(sourceTree: string): ChildProcess {
    const script = join(sourceTree, "test/kernel/bandwidth/enforcer-process.ts");
    // tc mounts a BPF file system if it finds none, which must end with the process, as it does with a container.
    const argv = ["--mount", ...this.node.enter(process.execPath, "--import=tsx", script)];
    return spawn("unshare", [...argv, join(this.dir, "state"), join(this.dir, "sys")], {
      stdio: ["ignore", "inherit", "inherit", "ipc"],
      serialization: "advanced",
    }).on("message", ({ id, value, error }: { id: number; value: unknown; error?: string }) =>
      this.#pending.get(id)(value, error),
    );
  }

  /** Ends the enforcer's process, and starts that of the last release or of the working tree. */
  async runVersion(version: "release" | "current"): Promise<void> {
    await stop(this.#enforcer);
    const tree = version === "current" ? repositoryPath(".") : await mkdtemp(join(this.dir, "release-"));
    if (version === "release") {
      const unpack = `git archive ${RELEASE} package.json src test/kernel | tar -xC ${shellWords([tree])}`;
      await run(["sh", "-c", unpack], { cwd: repositoryPath(".") });
      await symlink(repositoryPath("node_modules"), join(tree, "node_modules"));
    }
    this.#enforcer = this.#spawnEnforcer(tree);
  }

  static async open(): Promise<Lab> {
    const dir = await mkdtemp(join(tmpdir(), "nodealloc-bandwidth-"));
    const [node, remote] = await Promise.all([
      Net.create(),
      Net.create(),
      buildTcxLoader(dir),
      run(["gcc", "-Wall", "-o", join(dir, "traffic"), repositoryPath("test/kernel/bandwidth/traffic.c")]),
    ]);
    await node.sh(`
      echo 1 | tee /proc/sys/net/ipv4/ip_forward >/proc/sys/net/ipv6/conf/all/forwarding
      ip link add name uplink up type veth peer name eth0 netns ${remote.holder.pid}
      ip address add 10.8.0.1/24 dev uplink; ip address add fd08::1/64 dev uplink`);
    await remote.sh(`
      ip link set eth0 up; ip address add ${REMOTE[4]}/24 dev eth0; ip address add ${REMOTE[6]}/64 dev eth0
      ip route add default via 10.8.0.1; ip route add default via fd08::1`);
    return new Lab(dir, node, remote);
  }

  /** Runs a script in the enforcer's own mount namespace. */
  async inEnforcer(script: string): Promise<void> {
    await run(["nsenter", "--mount", `--target=${this.#enforcer.pid}`, "sh", "-ec", script]);
  }

  /** Calls into enforcer-process.ts. */
  call<Name extends keyof Calls>(
    name: Name,
    ...args: Parameters<Calls[Name]>
  ): Promise<Awaited<ReturnType<Calls[Name]>>> {
    const id = ++this.#lastId;
    this.#enforcer.send({ id, name, args });
    return new Promise((resolve, reject) => {
      this.#pending.set(id, (value: never, error?: string) =>
        error === undefined ? resolve(value) : reject(new Error(error)),
      );
    });
  }

  /** A pod as a CNI leaves it, not yet shaped. */
  async pod(claims: ClaimInfo[], { kind = "veth", hostLink = "", mtu = 1500 } = {}): Promise<LabPod> {
    const net = await Net.create();
    this.#running.push(net.holder);
    const [n, pid] = [(this.#podCount++ % 240) + 10, net.holder.pid];
    const link = hostLink || `pod${n}`;
    const dev = shellWords([link]);
    if (kind === "macvlan") {
      await this.node.sh(`ip link add link uplink name eth0 netns ${pid} type macvlan mode bridge`);
      await net.sh(`ip link set eth0 up; ip address add 10.8.0.${n}/24 dev eth0`);
    } else {
      await this.node.sh(`
        ip link add name ${dev} mtu ${mtu} up type veth peer name eth0 mtu ${mtu} netns ${pid}
        ip address add 10.9.${n}.1/24 dev ${dev}; ip address add fd09:${n}::1/64 dev ${dev}`);
      await net.sh(`
        ip link set eth0 up; ip address add 10.9.${n}.2/24 dev eth0; ip address add fd09:${n}::2/64 dev eth0
        ip route add default via 10.9.${n}.1; ip route add default via fd09:${n}::1`);
    }
    const pod = { namespace: "lab", name: `pod-${n}`, uid: randomUUID() };
    const sandbox = { id: randomUUID(), pod, networkNamespace: net.path, cgroupParent: "", pid };
    return { net, link, spec: { sandbox, claims, containers: [] } };
  }

  /** The status on the pod's first claim. */
  async status({ spec }: LabPod) {
    return (await this.call("readBack", spec)).get(spec.claims[0]?.uid ?? "");
  }

  /** Attaches a tcx program on the node (see tcx.c), until the returned function or `reset` is called. */
  async tcx(...args: string[]): Promise<() => Promise<void>> {
    const endingWithUs = ["setpriv", "--pdeathsig", "KILL", join(this.dir, "tcx"), ...args];
    const child = await start(this.node.enter(...endingWithUs), "attached");
    this.#running.push(child);
    return () => stop(child);
  }

  /**
   * Runs the flows together for a second, and returns the Mbit/s that each delivered. The time runs from before the
   * first packet until after the last, so a busy machine can only lower a figure.
   */
  async rates(...flows: Flow[]): Promise<number[]> {
    const ports = flows.map(() => `${5000 + ++this.#lastId}`);
    const serve = (port: string) =>
      start(this.remote.enter(...IPERF, "--server", "--one-off", "--forceflush", "-p", port), "listening");
    this.#running.push(...(await Promise.all(ports.map(serve))));
    const began = performance.now();
    const reports = await Promise.all(
      flows.map(({ pod, direction, family = 4 }, index) => {
        const reverse = direction === "ingress" ? ["--reverse"] : [];
        return run(
          pod.net.enter(...IPERF, "-c", REMOTE[family], "-p", `${ports[index]}`, "--time=1", "--json", ...reverse),
        );
      }),
    );
    const microseconds = (performance.now() - began) * 1000;
    return reports.map((report) => (receivedIn(report).bytes * 8) / microseconds);
  }

  /** Ends the pods and programs, and leaves a fresh enforcer on a clean node. */
  async reset(): Promise<void> {
    await Promise.all(this.#running.splice(0).map(stop));
    // The kernel would take the links away too, but in its own time.
    await this.node.sh(`
      ip -brief link | cut -d' ' -f1 | cut -d@ -f1 | grep -vxE 'lo|uplink' | while read -r link; do
        ip link set dev "$link" group 7 || true
      done 2>/dev/null
      ip link del group 7 2>/dev/null || true`);
    await this.loseCacheFiles();
  }

  async loseCacheFiles(): Promise<void> {
    await rm(join(this.dir, "state"), { recursive: true, force: true });
    await this.call("restart");
  }

  async close(): Promise<void> {
    await Promise.all([...this.#running, this.#enforcer, this.node.holder, this.remote.holder].map(stop));
    await rm(this.dir, { recursive: true, force: true });
  }
}
