import { isDeepStrictEqual } from "node:util";
import type { Cgroups } from "../../linux/cgroups.ts";
import type { Observation } from "../../model/enforcer.ts";
import type { BlockDevices } from "./block-devices.ts";
import { advanceDelivery, advanceDestination, type Delivery, type Destination } from "./evidence.ts";
import { type Floors, leavesOf, treeOf } from "./floors.ts";
import { type IoStat, readIoStat } from "./io-cost.ts";
import type { Offer } from "./offers.ts";

const WINDOW_MS = 3000;
/** Writeback comes about every 30 s. */
const BUSY_MS = 45_000;

interface Reading {
  readonly at: number;
  /** By the cgroup's path, and by the disk's ID. */
  readonly cgroups: ReadonlyMap<string, ReadonlyMap<string, IoStat>>;
  readonly root: ReadonlyMap<string, IoStat>;
  readonly disks: ReadonlyMap<string, ReturnType<BlockDevices["completed"]>>;
}

/** Reads the counters every few seconds while there are floors: who is busy, and what speaks against a floor. */
export class Activity {
  #last: Reading | undefined;
  /** When each cgroup last used each disk, by the disk's number and the cgroup's path. */
  readonly #usedAt = new Map<string, number>();
  #destinations = new Map<string, Destination>();
  #deliveries = new Map<string, Delivery>();

  constructor(private readonly devices: BlockDevices) {}

  isBusy({ disk }: Floors, path: string): boolean {
    return this.#usedAt.has(`${disk.number} ${path}`);
  }

  /** By the path of a holder's pod. */
  destinationOf(path: string): Destination {
    return this.#destinations.get(path) ?? { streak: 0 };
  }

  deliveryOf({ disk }: Offer): Delivery {
    return this.#deliveries.get(disk.id) ?? { streak: 0 };
  }

  observe(cgroups: Cgroups, findFloors: () => readonly Floors[], now: number): Observation {
    const last = this.#last;
    const dueInMs = last ? last.at + WINDOW_MS - now : 0;
    if (dueInMs > 0) return { changed: false, againInMs: dueInMs };
    const floors = findFloors();
    const paths = floors[0] ? leavesOf(treeOf(cgroups, floors[0], () => false)) : [];
    const reading = {
      at: now,
      cgroups: new Map(paths.map((path) => [path, readIoStat(cgroups, path)])),
      root: floors.length > 0 ? readIoStat(cgroups, "") : new Map(),
      disks: new Map(floors.map(({ disk }) => [disk.id, this.devices.completed(disk)])),
    };
    const [verdicts, inputs] = [this.#verdicts(), this.#inputs()];
    this.#advance(floors, last ?? reading, reading);
    this.#last = floors.length > 0 ? reading : undefined;
    return {
      changed: !isDeepStrictEqual(verdicts, this.#verdicts()),
      changedQuietly: !isDeepStrictEqual(inputs, this.#inputs()),
      againInMs: floors.length > 0 ? WINDOW_MS : undefined,
    };
  }

  /** What the weights and the pace follow. */
  #inputs(): unknown[] {
    const rooms = [...this.#deliveries].flatMap(([id, { room }]) => (room?.tenths ? `${id} ${room.tenths}` : []));
    return [[...this.#usedAt.keys()], [...(this.#last?.cgroups.keys() ?? [])], rooms];
  }

  #verdicts(): string[] {
    return [
      ...[...this.#destinations].flatMap(([path, each]) =>
        each.elsewhere || each.isConfirmed ? `${path} ${each.elsewhere}` : [],
      ),
      ...[...this.#deliveries].flatMap(([id, { shortfall }]) => (shortfall ? id : [])),
    ];
  }

  #advance(floors: readonly Floors[], last: Reading, reading: Reading): void {
    const { at } = reading;
    const seconds = (at - last.at) / 1000;
    const rateOf = (path: string, number: string): number => {
      const [before, after] = [last, reading].map(({ cgroups }) => cgroups.get(path)?.get(number)?.operations ?? 0);
      return seconds > 0 ? ((after ?? 0) - (before ?? 0)) / seconds : 0;
    };
    for (const [key, usedAt] of this.#usedAt)
      if (floors.length === 0 || at - usedAt > BUSY_MS) this.#usedAt.delete(key);
    for (const { number } of floors.map(({ disk }) => disk)) {
      for (const path of reading.cgroups.keys())
        if (rateOf(path, number) > 0) this.#usedAt.set(`${number} ${path}`, at);
    }

    const disks = floors.length > 0 ? this.devices.disks() : [];
    const destinations = [...new Set(floors.flatMap(({ owed }) => [...owed.keys()]))].map((path) => {
      const held = floors.filter(({ owed }) => owed.has(path));
      const others = disks.filter(({ id }) => !held.some(({ disk }) => disk.id === id));
      const window = {
        granted: held.reduce((sum, { owed }) => sum + (owed.get(path) ?? 0), 0),
        own: held.reduce((sum, { disk }) => sum + rateOf(path, disk.number), 0),
        others: new Map(others.map(({ name, number }) => [name, rateOf(path, number)])),
      };
      return [path, advanceDestination(this.destinationOf(path), window)] as const;
    });
    this.#destinations = new Map(destinations);

    const deliveries = floors.map((each) => {
      const [before, after] = [last, reading].map(({ disks }) => disks.get(each.disk.id));
      if (!before || !after || seconds === 0) return [each.disk.id, this.deliveryOf(each)] as const;
      const [from, to] = [last, reading].map(({ root }) => root.get(each.disk.number)?.chargedSeconds);
      const window = {
        at,
        seconds,
        operations: after.operations - before.operations,
        bytes: after.bytes - before.bytes,
        waitedMs: after.waitedMs - before.waitedMs,
        charged: from === undefined || to === undefined ? undefined : (to - from) * each.pace,
      };
      return [each.disk.id, advanceDelivery(this.deliveryOf(each), window, each.capacity)] as const;
    });
    this.#deliveries = new Map(deliveries);
  }
}
