import { type ChildProcess, spawn } from "node:child_process";
import { once } from "node:events";
import { run } from "../../harness/process.ts";

/** Starts a program, and returns once it has printed `ready`. */
export async function start([program = "", ...args]: string[], ready: string): Promise<ChildProcess> {
  const child = spawn(program, args);
  let output = "";
  await new Promise((resolve, reject) => {
    const collect = (text: Buffer) => {
      output += text;
      if (output.includes(ready)) resolve(undefined);
    };
    child.stdout.on("data", collect);
    child.stderr.on("data", collect);
    child.on("close", () => reject(new Error(`${program} ended: ${output}`)));
  });
  return child;
}

export async function stop(child: ChildProcess): Promise<void> {
  if (child.exitCode === null && child.signalCode === null && child.kill("SIGKILL")) await once(child, "exit");
}

/** A network namespace that ends with the process that holds it. */
export class Net {
  constructor(readonly holder: ChildProcess) {}

  static async create(): Promise<Net> {
    const setUp = "echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad && ip link set lo up && echo ready && exec cat";
    return new Net(await start(["unshare", "--net", "sh", "-c", setUp], "ready"));
  }

  get path(): string {
    return `/proc/${this.holder.pid}/ns/net`;
  }

  enter(...argv: string[]): string[] {
    return ["nsenter", `--net=${this.path}`, ...argv];
  }

  sh(script: string): Promise<string> {
    return run(this.enter("sh", "-ec", script));
  }

  /** The IPv4 address of its eth0. */
  async address(): Promise<string> {
    return JSON.parse(await this.sh("ip -4 -json address show eth0"))[0].addr_info[0].local;
  }

  /** Its links, qdiscs and filters, without counters. */
  state(): Promise<string> {
    return this.sh(`
      for link in $(ip -brief link | cut -d' ' -f1 | cut -d@ -f1); do
        echo "$link"; tc qdisc show dev "$link"; tc filter show dev "$link" ingress; tc filter show dev "$link" egress
      done`);
  }

  end(): Promise<void> {
    return stop(this.holder);
  }
}
