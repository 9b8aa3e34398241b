import { randomBytes } from "node:crypto";
import { refOf } from "../model/cluster.ts";
import type { Event, RecordEvent } from "../model/event.ts";
import { timestamp } from "../support/json-values.ts";
import type { Logger } from "../support/logger.ts";
import { DRIVER } from "../support/names.ts";
import { clip } from "../support/safe-text.ts";
import { WorkQueue } from "../support/work-queue.ts";
import type { ApiClient } from "./api-client.ts";
import { hasStatus, isRefusalOfObject } from "./api-error.ts";
import type { NodeWatch } from "./node-watch.ts";
import { eventsIn, objectPath } from "./paths.ts";
import { retryDelay } from "./timing.ts";

const DEFAULT_LIMITS = {
  /** Writes that may be made at once, and the time in which one more is earned. */
  burst: 50,
  refillMs: 1000,
  /** Repeats of an Event gather for this long after each write of it. */
  repeatMs: 30_000,
  /** Distinct Events remembered, written or not. */
  remembered: 500,
  /** Distinct Events of one object that may wait, so that one pod cannot crowd out the rest. */
  waitingPerObject: 20,
};

type EventLimits = Readonly<typeof DEFAULT_LIMITS>;

/** An Event and its repeats. */
interface Series {
  readonly event: Event;
  /** Chosen once, so a create that is repeated after a lost answer makes no second Event. */
  readonly name: string;
  readonly firstAt: number;
  lastAt: number;
  count: number;
  writtenCount: number;
  dueAt: number;
}

/** Writes Events in the background and within bounds. */
export class EventRecorder {
  /** Events that found no room, or that the server refused. */
  dropped = 0;
  private readonly limits: EventLimits;
  private readonly queue: WorkQueue;
  private readonly series = new Map<string, Series>();
  private readonly waiting = new Set<Series>();
  private tokens: number;
  private tokensAt = performance.now();

  constructor(
    private readonly options: {
      client: ApiClient;
      node: Pick<NodeWatch, "name" | "node">;
      logger: Logger;
      limits?: Partial<EventLimits>;
    },
  ) {
    this.limits = { ...DEFAULT_LIMITS, ...options.limits };
    this.tokens = this.limits.burst;
    this.queue = new WorkQueue({
      backoff: retryDelay(options.client.timing),
      gatherMs: 50,
      process: (_, signal) => this.drain(signal),
      onError: (err) => options.logger.debug({ err }, "cannot write Events now"),
    });
  }

  readonly recordEvent: RecordEvent = ({ type, reason, message, pod }) => {
    const event: Event = { type, reason, message: clip(message), pod: pod && refOf(pod) };
    const key = JSON.stringify(event);
    const series = this.series.get(key) ?? this.begin(key, event);
    if (!series) {
      this.dropped++;
      return;
    }
    series.count++;
    series.lastAt = Date.now();
    if (this.waiting.has(series)) return;
    this.waiting.add(series);
    this.queue.add();
  };

  start(): void {
    this.queue.start().add();
  }

  stop(): void {
    void this.queue.stop();
  }

  private begin(key: string, event: Event): Series | undefined {
    const unwritten = [...this.waiting].filter(
      (each) => each.writtenCount === 0 && each.event.pod?.uid === event.pod?.uid,
    );
    if (unwritten.length >= this.limits.waitingPerObject) return undefined;
    if (this.series.size >= this.limits.remembered) {
      const idle = [...this.series].find(([, each]) => !this.waiting.has(each));
      if (!idle) return undefined;
      this.series.delete(idle[0]);
    }
    const subject = (event.pod?.name ?? this.options.node.name).slice(0, 200).replace(/[.-]+$/, "");
    const name = `${subject}.${randomBytes(8).toString("hex")}`;
    const series = { event, name, firstAt: Date.now(), lastAt: 0, count: 0, writtenCount: 0, dueAt: 0 };
    this.series.set(key, series);
    return series;
  }

  private async drain(signal: AbortSignal): Promise<void> {
    const { burst, refillMs, repeatMs } = this.limits;
    while (this.waiting.size > 0) {
      const now = performance.now();
      this.tokens = Math.min(burst, this.tokens + (now - this.tokensAt) / refillMs);
      this.tokensAt = now;
      // New Events are due at 0, so they go before repeats, in their order of arrival.
      const next = [...this.waiting].reduce((first, each) => (each.dueAt < first.dueAt ? each : first));
      const wait = Math.max(next.dueAt - now, (1 - this.tokens) * refillMs);
      if (wait > 0) return this.queue.addAfter(wait);
      this.tokens--;
      const { count } = next;
      try {
        await this.write(next, signal);
      } catch (err) {
        if (!isRefusalOfObject(err)) throw err;
        if (hasStatus(err, 409, 500)) {
          next.dueAt = performance.now() + repeatMs;
          continue;
        }
        // A namespace that is being deleted refuses Events, for one.
        this.dropped += count - next.writtenCount;
        this.options.logger.warn({ err, reason: next.event.reason }, "the API server refused an Event");
      }
      next.writtenCount = count;
      next.dueAt = performance.now() + repeatMs;
      if (next.count === count) this.waiting.delete(next);
    }
  }

  private async write(series: Series, signal: AbortSignal): Promise<void> {
    const { client, node } = this.options;
    const { type, reason, message, pod } = series.event;
    const events = eventsIn(pod?.namespace ?? "default");
    const progress = { count: series.count, lastTimestamp: timestamp(series.lastAt) };
    const update = (): Promise<unknown> => client.send("PATCH", objectPath(events, series.name), progress, { signal });
    const event = {
      metadata: { name: series.name },
      involvedObject: pod
        ? { apiVersion: "v1", kind: "Pod", ...pod }
        : { apiVersion: "v1", kind: "Node", name: node.name, uid: node.node?.uid ?? node.name },
      type,
      reason,
      message,
      source: { component: DRIVER, host: node.name },
      reportingComponent: DRIVER,
      reportingInstance: node.name,
      firstTimestamp: timestamp(series.firstAt),
      ...progress,
    };
    const create = (): Promise<unknown> => client.send("POST", events, event, { signal });
    // Events expire, and a create whose answer was lost may have been made.
    const [first, second, status] = series.writtenCount > 0 ? [update, create, 404] : [create, update, 409];
    await first().catch((error: unknown) => (hasStatus(error, status) ? second() : Promise.reject(error)));
  }
}
