import { dirname } from "node:path";
import { type ClusterHandle, searchPath } from "./layout.ts";
import { type Outcome, outputOf, type RunOptions, shellWords, tryRun } from "./process.ts";
import { Hopeless, type WaitOptions, waitFor } from "./wait.ts";

export type ExecOptions = Pick<RunOptions, "input" | "timeoutMs">;

/** Somewhere that commands run as root: a node, or a container. */
export class Machine {
  constructor(readonly tryExec: (argv: readonly string[], options?: ExecOptions) => Promise<Outcome>) {}

  /** Returns the standard output, and rejects unless the exit code is 0. */
  async exec(argv: readonly string[], options?: ExecOptions): Promise<string> {
    return outputOf(argv, await this.tryExec(argv, options));
  }

  sh(script: string, options?: ExecOptions): Promise<string> {
    return this.exec(["sh", "-ec", script], options);
  }

  readFile(path: string): Promise<string> {
    return this.exec(["cat", path]);
  }

  async writeFile(path: string, content: string | Buffer): Promise<void> {
    await this.exec(["sh", "-ec", 'mkdir -p "$0"; cat >"$1"', dirname(path), path], { input: content });
  }

  async exists(path: string): Promise<boolean> {
    return (await this.exec(["sh", "-c", 'if [ -e "$0" ]; then echo yes; fi', path])) !== "";
  }

  /** The names in a directory; none if it is absent. */
  async list(dir: string): Promise<string[]> {
    const names = await this.exec(["sh", "-c", '[ ! -e "$0" ] || ls -A "$0"', dir]);
    return names.split("\n").filter(Boolean);
  }
}

/** The words that make a command run in node-a's namespaces. */
export function enterNodeA({ initPid, binDir, runDir }: ClusterHandle): string[] {
  const namespaces = ["--net", "--mount", "--pid", "--uts", "--ipc"];
  const environment = [`PATH=${searchPath(binDir)}`, `KUBECONFIG=${runDir}/admin.kubeconfig`];
  return ["nsenter", "--target", String(initPid), ...namespaces, "env", ...environment];
}

export function nodeAMachine(handle: ClusterHandle): Machine {
  return new Machine((argv, options) => tryRun([...enterNodeA(handle), ...argv], options));
}

/** A long-running program on a node, under node/service.sh. Nothing restarts it when it exits. */
export class Service {
  constructor(
    private readonly machine: Machine,
    readonly name: string,
  ) {}

  /** Does nothing to a service that is running. */
  async launch(argv: readonly string[], files: Readonly<Record<string, string>> = {}): Promise<void> {
    const contents = { ...files, [`/var/lib/harness/${this.name}.sh`]: `exec ${shellWords(argv)}\n` };
    // One command for all of it, since each costs much on the emulated node.
    const writes = Object.entries(contents).map(
      ([path, text]) =>
        `mkdir -p ${shellWords([dirname(path)])}; printf %s ${shellWords([text])} >${shellWords([path])}`,
    );
    await this.machine.sh([...writes, `sh /run/harness/service.sh start ${this.name}`].join("\n"));
  }

  async stop(signal: "TERM" | "KILL" = "TERM"): Promise<void> {
    await this.machine.exec(["sh", "/run/harness/service.sh", "stop", this.name, signal]);
  }

  async running(): Promise<boolean> {
    return (await this.machine.tryExec(["sh", "/run/harness/service.sh", "running", this.name])).code === 0;
  }

  /** Waits for `isReady`, and rejects at once, with the end of the log, if the program exits instead. */
  async until(what: string, isReady: () => Promise<boolean>, options?: WaitOptions): Promise<void> {
    const probe = async (): Promise<boolean> => {
      if (await isReady().catch(() => false)) return true;
      if (await this.running()) return false;
      throw new Hopeless(`it exited:\n${(await this.log()).slice(-3000)}`);
    };
    await waitFor(`${this.name} ${what}`, probe, options);
  }

  untilPrinted(text: string): Promise<void> {
    return this.until(`to print ${JSON.stringify(text)}`, async () => (await this.log()).includes(text));
  }

  /** All that it has printed, over all its starts. */
  log(): Promise<string> {
    return this.machine.readFile(`/var/log/${this.name}.log`);
  }
}
