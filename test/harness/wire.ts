// A second NIC for node-a. Beyond it are a switch, whose port has the wire's rate, and a far machine.
import { receivedIn } from "./iperf.ts";
import type { Machine, Service } from "./machine.ts";
import type { TestNode } from "./test-node.ts";
import { waitFor } from "./wait.ts";

const FAR = "10.3.0.2";

/**
 * A script for a switch with the ports `in` and `out`, which makes it count as Ethernet does: each frame by itself,
 * with its preamble, checksum, gap and padding. The ifb device cuts up GSO packets.
 */
export function limitToFrames(megabits: number): string {
  return `
    ip link add name frames up txqueuelen 1000 gso_max_segs 1 type ifb
    tc qdisc add dev in clsact
    tc filter add dev in ingress u32 match u32 0 0 action mirred egress redirect dev frames
    tc qdisc add dev out root tbf rate ${megabits}mbit burst 128k latency 20ms overhead 24 mpu 84`;
}

/** The same switch with GSO packets left whole, which takes far less of the CPUs that the node has to share with it. */
export function limitToBytes(megabits: number): string {
  return `tc qdisc add dev out root tbf rate ${megabits}mbit burst 128k latency 20ms`;
}

export class Wire {
  static readonly NIC = "wire0";
  static readonly FAR = FAR;
  readonly #services: Service[] = [];
  #port = 6000;

  private constructor(private readonly node: TestNode) {}

  static async add(node: TestNode, megabits: number, limit = limitToFrames): Promise<Wire> {
    await node.sh(`
      ip netns add switch; ip netns add far
      ip link add name ${Wire.NIC} up type veth peer name in netns switch; ip address add 10.3.0.1/24 dev ${Wire.NIC}
      ip -n switch link add name br up type bridge; ip -n switch link set in up master br
      ip -n switch link add name out up master br type veth peer name eth0 netns far
      ip netns exec switch sh -ec '${limit(megabits)}'
      ip -n far link set eth0 up; ip -n far address add ${FAR}/24 dev eth0; ip -n far route add default via 10.3.0.1`);
    return new Wire(node);
  }

  /** Starts an iperf3 server on the far machine. */
  async serve(port: number, ...flags: string[]): Promise<void> {
    const server = ["ip", "netns", "exec", "far", "iperf3", "-s", "-p", `${port}`, ...flags];
    this.#services.push(await this.node.spawn(`far-${port}`, server));
    await waitFor("iperf3 to listen", () => this.node.sh(`ss -N far -Hltn 'sport = :${port}'`), { intervalMs: 50 });
  }

  /** The start of a command that sends to the far machine, once. */
  async client(): Promise<string> {
    const port = ++this.#port;
    await this.serve(port, "-1");
    return `iperf3 -c ${FAR} -p ${port} -C reno`;
  }

  /** The Mbit/s that the far machine receives from one stream, without the first second. */
  async rateOf(pod: Machine, seconds = 2): Promise<number> {
    const report = await pod.sh(`${await this.client()} -O 1 -t ${seconds} --json`);
    return receivedIn(report).bits_per_second / 1e6;
  }

  /** A pod's script that sends 16 streams, for five minutes at most. */
  async floodScript(): Promise<string> {
    return `exec ${await this.client()} -P 16 -t 300 >/dev/null`;
  }

  async remove(): Promise<void> {
    await Promise.all(this.#services.map((service) => service.stop()));
    await this.node.sh(`ip link delete ${Wire.NIC}; ip netns delete switch; ip netns delete far`);
  }
}
