// A second NIC of the lab's node. Beyond it are a switch, whose port has the wire's rate, and a far machine.
import type { ChildProcess } from "node:child_process";
import { once } from "node:events";
import { mkdir, writeFile } from "node:fs/promises";
import { join } from "node:path";
import type { ClaimInfo } from "../../../src/model/claim-info.ts";
import { IPERF, PROMPTLY, receivedIn } from "../../harness/iperf.ts";
import { run } from "../../harness/process.ts";
import { limitToFrames } from "../../harness/wire.ts";
import { claim, type Lab, type LabPod } from "./lab.ts";
import { Net, start, stop } from "./net.ts";

export const NIC = "wire0";
export const DEVICE = `nic-${NIC}`;
export type Path = "routed" | "bridged" | "snat" | "vxlan";

/** Frames with this much payload each. */
export interface Traffic {
  readonly protocol: "tcp" | "udp";
  readonly payload: number;
  /** For UDP, the datagrams in one GSO packet. TCP chooses for itself. */
  readonly segments?: number;
  readonly streams?: number;
  /** For UDP, what a sender with NET_RAW may choose. */
  readonly source?: string;
  readonly priority?: number;
}

/** The Ethernet, IPv4 and UDP headers, and what the wire adds. */
const UDP_FRAMING = 14 + 20 + 8 + 24;
const TCP_TIMESTAMPS = 12;

export function floorClaim(egress: string, details: Record<string, string> = {}): ClaimInfo {
  const { grants, ...rest } = claim({ egress });
  return {
    ...rest,
    grants: grants.map((grant) => ({
      ...grant,
      device: DEVICE,
      details: { interface: NIC, egressFloor: "true", ...details },
    })),
  };
}

export class Wire {
  readonly #running: ChildProcess[] = [];
  #port = 6000;
  #bridged = 1;

  private constructor(
    private readonly lab: Lab,
    private readonly path: Path,
    private readonly speed: string,
    private readonly switchNet: Net,
    readonly far: Net,
    /** The far machine's, as pods reach it. */
    readonly address: string,
  ) {}

  /** `megabits` is the wire's rate. Without it the wire has no limit, and the NIC is said to have 100G. */
  static async open(lab: Lab, megabits: number | undefined, path: Path = "routed", family: 4 | 6 = 4): Promise<Wire> {
    const [switchNet, far] = await Promise.all([Net.create(), Net.create()]);
    await lab.node.sh(`
      ip link add name ${NIC} up type veth peer name in netns ${switchNet.holder.pid}
      ip address add 10.3.0.1/24 dev ${NIC}; ip address add fd03::1/64 dev ${NIC}`);
    await switchNet.sh(`
      ip link add name br up type bridge; ip link set in up master br
      ip link add name out up master br type veth peer name eth0 netns ${far.holder.pid}
      ${megabits ? limitToFrames(megabits) : ""}`);
    await far.sh("ip link set eth0 up; ip address add 10.3.0.2/24 dev eth0; ip address add fd03::2/64 dev eth0");
    const tunnel = (remote: string, n: number) => `
      ip link add name vx up mtu 1450 type vxlan id 1 remote ${remote} dstport 4789
      ip address add 10.4.0.${n}/24 dev vx; ip address add fd04::${n}/64 dev vx`;
    if (path === "vxlan") await Promise.all([lab.node.sh(tunnel("10.3.0.2", 1)), far.sh(tunnel("10.3.0.1", 2))]);
    if (path === "bridged")
      await lab.node.sh(
        "ip link add name cni0 up type bridge; ip address add 10.7.0.1/24 dev cni0; ip address add fd07::1/64 dev cni0",
      );
    const subnet = path === "vxlan" ? 4 : 3;
    // Behind SNAT the far machine has no route to the pods, so a transfer shows that it was translated.
    if (path !== "snat")
      await far.sh(`ip route add default via 10.${subnet}.0.1; ip route add default via fd0${subnet}::1`);
    else
      await lab.node.sh(
        `nft 'table inet nat { chain out { type nat hook postrouting priority srcnat; oifname ${NIC} masquerade; }; }'`,
      );
    await mkdir(join(lab.dir, "sys/class/net", NIC), { recursive: true });
    await writeFile(join(lab.dir, "sys/class/net", NIC, "operstate"), "up");
    return new Wire(
      lab,
      path,
      megabits ? `${megabits}M` : "100G",
      switchNet,
      far,
      family === 4 ? `10.${subnet}.0.2` : `fd0${subnet}::2`,
    );
  }

  /** Starts a new enforcer, as the agent does, and returns what it discovers. Left out, `egressFloors` is the default. */
  async startAgent(egressFloors?: boolean, speed = this.speed) {
    await this.lab.call("restart", { settings: { interfaces: [{ name: NIC, speed, egressFloors }] } });
    return this.lab.call("discover");
  }

  /** With its limits in place. */
  async pod(...claims: ClaimInfo[]): Promise<LabPod> {
    const pod = await this.lab.pod(claims, { mtu: this.path === "vxlan" ? 1450 : 1500 });
    if (this.path === "bridged") {
      const n = ++this.#bridged;
      await this.lab.node.sh(`ip address flush dev ${pod.link}; ip link set ${pod.link} master cni0`);
      await pod.net.sh(`
        ip address flush dev eth0 scope global; ip address add 10.7.0.${n}/24 dev eth0; ip address add fd07::${n}/64 dev eth0
        ip route replace default via 10.7.0.1; ip route replace default via fd07::1`);
    }
    if (claims.length > 0) await this.lab.call("apply", pod.spec);
    return pod;
  }

  async #client(from: Net, flags: readonly string[], portNumber = ++this.#port): Promise<string[]> {
    const port = `${portNumber}`;
    this.#running.push(
      await start(this.far.enter(...IPERF, "--server", "--one-off", "--forceflush", "-p", port), "listening"),
    );
    return from.enter(...IPERF, "-c", this.address, "-p", port, ...flags);
  }

  /** The Mbit/s that the far machine receives over reno, without the first second. */
  async send(from: Net, { seconds = 1, streams = 1, omit = 1 } = {}): Promise<number> {
    const flags = ["-C", "reno", "-O", `${omit}`, "-t", `${seconds}`, "-P", `${streams}`, "--json"];
    return receivedIn(await run(await this.#client(from, flags))).bits_per_second / 1e6;
  }

  /** 16 reno streams, or UDP at twice the wire's rate, for a minute or until the result is called. */
  async flood(from: Net, kind: "tcp" | "udp"): Promise<() => Promise<void>> {
    const flags =
      kind === "tcp"
        ? ["-C", "reno", "-P", "16"]
        : ["-u", "-l", "1380", "-b", `${2 * Number.parseInt(this.speed, 10)}M`];
    const child = await start(await this.#client(from, [...flags, "-t", "60", "--forceflush"]), "connected to");
    this.#running.push(child);
    return () => stop(child);
  }

  /** Offers more than `megabits` on the wire can carry, for a minute or until the result is called. */
  async offer(from: Net, traffic: Traffic, megabits: number, port = ++this.#port): Promise<() => Promise<void>> {
    const { protocol, payload, segments = 1, streams = 1, source, priority = 0 } = traffic;
    const rate = (1.3 * megabits * 1e6) / (8 * Math.max(84, UDP_FRAMING + payload));
    const words = [this.address, port, payload, segments, rate, priority, ...(source ? [source] : [])].map(String);
    const flags = ["-C", "reno", "-P", `${streams}`, "-M", `${payload + TCP_TIMESTAMPS}`, "-t", "60", "--forceflush"];
    const child = await (protocol === "udp"
      ? start(from.enter(...PROMPTLY, join(this.lab.dir, "traffic"), "send", ...words), "ready")
      : start(await this.#client(from, flags, port), "connected to"));
    this.#running.push(child);
    return () => stop(child);
  }

  /** The share of `megabits` on the wire that a sender gets, who wants more and goes on sending. For IPv4. */
  async shareOf(megabits: number, from: Net, traffic: Traffic): Promise<number> {
    const port = ++this.#port;
    const meter = await start(this.far.enter(join(this.lab.dir, "traffic"), "meter", `${port}`), "ready");
    this.#running.push(meter);
    let bits = "";
    meter.stdout?.on("data", (text) => {
      bits += text;
    });
    await Promise.all([this.offer(from, traffic, megabits, port), once(meter, "close")]);
    // The median, since a stall of the machine may spoil one second.
    const [, median = Number.NaN] = bits
      .split(" ")
      .map(Number)
      .sort((a, b) => a - b);
    return median / (megabits * 1e6);
  }

  /** Runs a script on the switch, whose ports are `in` and `out`. */
  onSwitch(script: string): Promise<string> {
    return this.switchNet.sh(script);
  }

  /** One reno stream with these flags of iperf3, for a minute or until the result is called. */
  async stream(from: Net, ...flags: string[]): Promise<() => Promise<void>> {
    const child = await start(
      await this.#client(from, ["-C", "reno", "-t", "60", "--forceflush", ...flags]),
      "connected to",
    );
    this.#running.push(child);
    return () => stop(child);
  }

  async endTraffic(): Promise<void> {
    await Promise.all(this.#running.splice(0).map(stop));
  }

  async close(): Promise<void> {
    await Promise.all([...this.#running, this.switchNet.holder, this.far.holder].map(stop));
    await this.lab.node.sh("nft flush ruleset");
    await this.lab.reset();
  }
}
