/**
 * Keeps one kind of the host's work off some CPUs. Each affinity gets what it had, less those CPUs, and so gets them back
 * with their release. One that someone else changes meanwhile counts as having had that value.
 */

import { existsSync, readdirSync } from "node:fs";
import { rm } from "node:fs/promises";
import { connect } from "node:net";
import { join } from "node:path";
import { text } from "node:stream/consumers";
import { isDeepStrictEqual } from "node:util";
import * as z from "zod";
import { difference, formatCpuList, intersection, parseCpuList, parseCpuMask, union } from "../../../linux/cpu-list.ts";
import type { EarlierValues } from "../../../linux/earlier-values.ts";
import { HOST, type Setting } from "../../../model/enforcer.ts";
import { readCacheFile, writeCacheFile } from "../../../support/cache-file.ts";
import { hasCode, unavailable } from "../../../support/errors.ts";
import type { Logger } from "../../../support/logger.ts";
import type { Affinity } from "./affinities.ts";

/** By affinity. `ours` has the value before our last write and the one after it, since the agent may die in between. */
const storedSchema = z.record(z.string(), z.object({ earlier: z.string(), ours: z.array(z.string()) }));

export interface KeptOffOptions {
  readonly list: () => readonly Affinity[];
  readonly online: () => readonly number[];
  /** It sets the same affinities, and so has to be told. */
  readonly balancer?: Irqbalance;
  readonly file: string;
  readonly log: Logger;
}

interface Stuck {
  readonly found: readonly number[];
  readonly on: readonly number[];
}

const asStuck = (affinity: Affinity, found: readonly number[]): Stuck => ({
  found,
  on: affinity.effective?.() ?? found,
});

/** To the engine it is one value, at the path `HOST`: the list of CPUs. */
export class KeptOff implements Setting {
  /** Unknown until this agent's first write has succeeded. */
  #cpus: readonly number[] | undefined;
  /** The host has none of this kind, or does not show them. */
  #isEmpty = false;
  /** By name, those that the last write could not move: their value then, and where they ran. */
  #stuck = new Map<string, Stuck>();

  constructor(
    readonly name: string,
    private readonly options: KeptOffOptions,
  ) {}

  neutral(): string {
    return "";
  }

  places(): string[] {
    return [HOST];
  }

  read(): string {
    const cpus = this.#cpus;
    if (!cpus) return "unknown";
    if (cpus.length === 0) return "";
    const hasStrayed = (affinity: Affinity): boolean => {
      const found = affinity.read() ?? [];
      if (intersection(found, cpus).length === 0) return false;
      // An interrupt without a driver may become movable when it gets one, and is then placed anew.
      return !isDeepStrictEqual(this.#stuck.get(affinity.name), asStuck(affinity, found));
    };
    return this.options.balancer?.hasNews() || this.options.list().some(hasStrayed) ? "changed" : formatCpuList(cpus);
  }

  async write(_path: string, value: string): Promise<void> {
    const { list, balancer, file, log } = this.options;
    const cpus = parseCpuList(value) ?? [];
    const online = this.options.online();
    const stored = (await readCacheFile(file, storedSchema, log)) ?? {};
    const failures: unknown[] = [];
    await balancer?.keepOff(cpus).catch((error: unknown) => failures.push(error));

    const earlierOf = new Map<string, number[]>();
    const changes = list().flatMap((affinity) => {
      const found = affinity.read();
      if (!found) return [];
      const { name, copies = name } = affinity;
      const known = stored[name] ?? stored[copies];
      const earlier = (known?.ours.includes(formatCpuList(found)) && parseCpuList(known.earlier)) || found;
      earlierOf.set(name, earlier);
      const wanted = elsewhere(affinity, earlier, earlierOf.get(copies) ?? [], cpus, online);
      return { affinity, wanted, earlier: formatCpuList(earlier), ours: [found, wanted].map(formatCpuList) };
    });
    const entries = changes.map(({ affinity, earlier, ours }) => [affinity.name, { earlier, ours }]);
    await writeCacheFile(file, Object.fromEntries(entries), log);

    const stuck = new Map<string, Stuck>();
    for (const { affinity, wanted, ours } of changes.filter(({ ours: [before, after] }) => before !== after)) {
      await affinity.write(wanted).catch((error: unknown) => failures.push(error));
      const found = affinity.read() ?? [];
      if (formatCpuList(found) === ours[0]) stuck.set(affinity.name, asStuck(affinity, found));
    }
    this.#stuck = stuck;
    this.#isEmpty = changes.length === 0;
    this.#cpus = failures.length === 0 ? cpus : undefined;
    if (failures.length > 0) throw failures[0];
    if (cpus.length === 0) await rm(file, { force: true });
  }

  /** How many could not be moved off these CPUs. `undefined` unless the others have been. */
  leftOn(cpus: readonly number[]): number | undefined {
    if (!this.#cpus || this.#isEmpty || difference(cpus, this.#cpus).length > 0) return undefined;
    return [...this.#stuck.values()].filter(({ on }) => intersection(on, cpus).length > 0).length;
  }
}

/** `usual` are the CPUs that the operator has left for such work, as with `irqaffinity`. */
function elsewhere(
  affinity: Affinity,
  earlier: readonly number[],
  usual: readonly number[],
  closed: readonly number[],
  online: readonly number[],
): readonly number[] {
  if (intersection(earlier, closed).length === 0) return earlier;
  const hasOpen = (cpus: readonly number[]): boolean => difference(intersection(cpus, online), closed).length > 0;
  if (hasOpen(earlier)) return difference(earlier, closed);
  const open = difference(hasOpen(usual) ? usual : online, closed);
  const near = intersection(open, affinity.near?.() ?? []);
  return hasOpen(near) ? near : open;
}

// Irqbalance would move interrupts back every ten seconds. Its socket takes a list of CPUs to leave alone, which
// replaces the list of its own configuration until it restarts.

const TIMEOUT_MS = 500;

export class Irqbalance {
  #told: readonly string[] = [];

  /** `ownBans` has, by socket, the CPUs that it left alone before it was told of ours. */
  constructor(
    private readonly directory: string,
    private readonly ownBans: EarlierValues,
  ) {}

  /** Whether one runs that has not been told. */
  hasNews(): boolean {
    return this.#sockets().some((socket) => !this.#told.includes(socket));
  }

  async keepOff(cpus: readonly number[]): Promise<void> {
    const sockets = this.#sockets();
    const stored = await this.ownBans.all();
    for (const socket of sockets) {
      if (cpus.length > 0) {
        const own = stored.get(socket) ?? (await this.#banned(socket));
        await this.ownBans.set(socket, own);
        await this.#ask(socket, `settings cpus ${formatCpuList(union([parseCpuList(own) ?? [], cpus]))}`);
      } else if (stored.has(socket)) {
        await this.#ask(socket, "settings cpus NULL");
      }
    }
    for (const socket of [...stored.keys()]) {
      if (cpus.length === 0 || !sockets.includes(socket)) await this.ownBans.set(socket, undefined);
    }
    if (cpus.length === 0) await this.ownBans.remove();
    this.#told = sockets;
  }

  /** Each is named after its process, so a restart shows as a new one. */
  #sockets(): string[] {
    const names = existsSync(this.directory) ? readdirSync(this.directory) : [];
    return names.filter((name) => /^irqbalance\d+\.sock$/.test(name));
  }

  async #banned(socket: string): Promise<string> {
    const [, mask = ""] = /BANNED ([\da-f,]+)/.exec(await this.#ask(socket, "setup")) ?? [];
    return formatCpuList(parseCpuMask(mask) ?? []);
  }

  /** It takes one message a connection. One that was killed has left a socket that nobody answers. */
  async #ask(socket: string, message: string): Promise<string> {
    const connection = connect({ path: join(this.directory, socket), signal: AbortSignal.timeout(TIMEOUT_MS) });
    connection.end(message);
    return text(connection).catch((cause: unknown) => {
      if (hasCode(cause, "ECONNREFUSED") || hasCode(cause, "ENOENT")) return "";
      throw unavailable("cannot tell irqbalance of the granted CPUs", cause);
    });
  }
}
