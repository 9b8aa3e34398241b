import { type ChildProcess, spawn } from "node:child_process";
import { once } from "node:events";
import { closeSync, openSync, readdirSync, readFileSync } from "node:fs";
import type { Cluster } from "../test/harness/cluster.ts";

const MS_PER_CLOCK_TICK = 10;

/** A driver that runs inside the test node's namespaces, and what the kernel says of it. */
export class DriverProcess {
  readonly #launcher: ChildProcess;
  readonly #exited: Promise<unknown>;

  constructor(
    cluster: Cluster,
    command: string,
    environment: Readonly<Record<string, string>>,
    private readonly logFile: string,
  ) {
    const [program = "", ...enter] = cluster.enter;
    const variables = Object.entries(environment).map(([name, value]) => `${name}=${value}`);
    const log = openSync(logFile, "a");
    this.#launcher = spawn(program, [...enter, ...variables, "sh", "-c", `exec ${command}`], {
      stdio: ["ignore", log, log],
    });
    closeSync(log);
    this.#exited = once(this.#launcher, "exit");
  }

  get #running(): boolean {
    return this.#launcher.exitCode === null && this.#launcher.signalCode === null;
  }

  assertRunning(): void {
    if (!this.#running) throw new Error(`the driver has exited:\n${readFileSync(this.logFile, "utf8").slice(-2000)}`);
  }

  /** nsenter forks to enter a PID namespace, so the driver is its only child. */
  get #pid(): number {
    this.assertRunning();
    const { pid } = this.#launcher;
    const child = Number.parseInt(readFileSync(`/proc/${pid}/task/${pid}/children`, "utf8"), 10);
    if (!(child > 0)) throw new Error("the driver's process cannot be found");
    return child;
  }

  residentMiB(): number {
    return Number(/^VmRSS:\s+(\d+)/m.exec(readFileSync(`/proc/${this.#pid}/status`, "utf8"))?.[1]) / 1024;
  }

  /** User and system time, that of the programs it has run included. */
  cpuMs(): number {
    const fields = readFileSync(`/proc/${this.#pid}/stat`, "utf8").replace(/.*\) /s, "").split(" ");
    return fields.slice(11, 15).reduce((sum, ticks) => sum + Number(ticks), 0) * MS_PER_CLOCK_TICK;
  }

  descriptors(): number {
    return readdirSync(`/proc/${this.#pid}/fd`).length;
  }

  async stop(): Promise<void> {
    if (this.#running) process.kill(this.#pid, "SIGKILL");
    await this.#exited;
  }
}
