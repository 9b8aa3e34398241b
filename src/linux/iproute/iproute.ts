import { NodeallocError } from "../../support/errors.ts";
import { KeyedLock } from "../../support/keyed-lock.ts";
import { BatchProgram, type Outcome, type Program, runAlone, type Tool } from "./program.ts";

/** The words after the tool's name. */
export type Command = readonly string[];

// A batch file has comments, quotes and line continuations, and no way to escape them.
const PLAIN_WORD = /^[\w.:/@=+-]+$/;
const GONE = /Cannot find device|does not exist|No such device/;

/** `ip` and `tc` in one network namespace. Each starts when first needed, and serves the commands that follow. */
export class Iproute {
  readonly #lock = new KeyedLock();
  readonly #running = new Map<Tool, BatchProgram>();
  /** The links that the programs may know, with their indexes once listed. */
  #links = new Map<string, number | undefined>();

  /** Without a path, the namespace is the agent's own, which is the host's. */
  constructor(private readonly namespace?: string) {}

  /** The programs end with the task, since they keep the namespace alive. */
  static async in<T>(namespace: string | undefined, task: (iproute: Iproute) => Promise<T>): Promise<T> {
    const iproute = new Iproute(namespace);
    try {
      return await task(iproute);
    } finally {
      iproute.#endPrograms();
    }
  }

  /** The JSON text that each query printed; empty for a device that does not exist. */
  async query(tool: Tool, commands: readonly Command[]): Promise<string[]> {
    const outcomes = await this.#runAll(tool, commands, true);
    check(tool, commands, outcomes, GONE);
    return outcomes.map(({ output }) => output);
  }

  async change(tool: Tool, commands: readonly Command[]): Promise<void> {
    const outcomes = await this.#runAll(tool, commands, false);
    for (const [object, verb, , name = ""] of commands) {
      if (object === "link" && verb === "add") this.#links.set(name, undefined);
    }
    check(tool, commands, outcomes);
  }

  /** As `change`, for deletions: a device that has gone meanwhile is no failure. */
  async remove(tool: Tool, commands: readonly Command[]): Promise<void> {
    check(tool, commands, await this.#runAll(tool, commands, false), GONE);
  }

  /**
   * Takes note of a listing. The programs look up a name's index only once, and would take a new link for an old one
   * of that name, so they are replaced when any link has gone or changed.
   */
  sawLinks(links: readonly { readonly ifname: string; readonly ifindex: number }[]): void {
    const now = new Map(links.map((link) => [link.ifname, link.ifindex]));
    const isStale = [...this.#links].some(([name, index]) => !now.has(name) || (index && now.get(name) !== index));
    if (isStale) this.#endPrograms();
    this.#links = now;
  }

  #endPrograms(): void {
    for (const program of this.#running.values()) program.end();
  }

  #programOf(tool: Tool): Program {
    const { namespace } = this;
    // The host's links are listed in brief: there may be hundreds.
    const flags = tool === "tc" ? ["-raw", "-stats"] : namespace ? ["-details", "-stats"] : [];
    return { tool, namespace, flags: ["-json", ...flags] };
  }

  /** Runs every command, failed or not. */
  async #runAll(tool: Tool, commands: readonly Command[], areQueries: boolean): Promise<Outcome[]> {
    if (commands.length === 0) return [];
    if (!commands.every((command) => command.every((word) => PLAIN_WORD.test(word)))) {
      const outcomes: Outcome[] = [];
      for (const command of commands) outcomes.push(await runAlone(this.#programOf(tool), command));
      return outcomes;
    }
    const lines = commands.map((command) => command.join(" "));
    // Chosen in its turn, so that a batch that ends the program fails no other pod's.
    return this.#lock.run([tool], () => this.#openProgram(tool).run(lines, areQueries));
  }

  #openProgram(tool: Tool): BatchProgram {
    const running = this.#running.get(tool);
    if (running?.isOpen) return running;
    const started = new BatchProgram(this.#programOf(tool));
    this.#running.set(tool, started);
    return started;
  }
}

function check(tool: Tool, commands: readonly Command[], outcomes: readonly Outcome[], harmless?: RegExp): void {
  const index = outcomes.findIndex(({ error }) => error !== undefined && !harmless?.test(error));
  if (index < 0) return;
  const command = JSON.stringify([tool, ...(commands[index] ?? [])].join(" "));
  throw new NodeallocError("unavailable", `${command} failed: ${outcomes[index]?.error}`);
}
