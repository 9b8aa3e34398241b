// The enforcer takes its own network namespace for the host's, so the tests run it in a process inside theirs.
import { subscribe } from "node:diagnostics_channel";
import type { ClaimedPod, Enforcer } from "../../../src/model/enforcer.ts";
import type { Event } from "../../../src/model/event.ts";
import type { EnforcementMode, Resource } from "../../../src/model/resource.ts";
import { createBandwidthResource } from "../../../src/resources/bandwidth/definition.ts";
import { bandwidthSettingsSchema } from "../../../src/resources/bandwidth/settings.ts";
import { messageOf } from "../../../src/support/errors.ts";
import { silentLogger } from "../../../src/support/logger.ts";

const [stateDir = "", sysfsDir = ""] = process.argv.slice(2);
let resource: Omit<Resource, "enforcer"> & { enforcer: Required<Enforcer> };
let events: Event[] = [];
let spawned = 0;
subscribe("child_process", () => spawned++);

const podCalls = {
  apply: (pod: ClaimedPod) => resource.enforcer.applyToPod(pod),
  readBack: (pod: ClaimedPod) => resource.enforcer.readBack(pod),
  removeFromPod: (pod: ClaimedPod) => resource.enforcer.removeFromPod(pod),
};

const calls = {
  ...podCalls,
  restart({ settings = {}, enforcement = "required" }: { settings?: object; enforcement?: EnforcementMode } = {}) {
    events = [];
    resource = createBandwidthResource({
      settings: bandwidthSettingsSchema.parse(settings),
      sysfsDir,
      stateDir,
      enforcement,
      recordEvent: (event) => events.push(event),
      log: silentLogger,
    }) as typeof resource;
  },
  events: () => events,
  discover: () => resource.discover({ claims: () => [], claimsOn: () => [], pods: () => [] }),
  removeClaim: (uid: string) =>
    resource.enforcer.removeClaim({ uid, namespace: "", name: "", alias: "", grants: [], pods: [] }),
  sweep: (held: string[]) => resource.enforcer.sweep(() => new Set(held)),
  /** Makes a call for each pod in turn, and says what that cost. */
  async measure(name: keyof typeof podCalls, pods: ClaimedPod[]) {
    const [before, began] = [spawned, performance.now()];
    const results = [];
    for (const pod of pods) results.push(await podCalls[name](pod));
    return { results, processes: spawned - before, milliseconds: performance.now() - began };
  },
  setPath(path: string) {
    process.env.PATH = path;
  },
};

export type Calls = typeof calls;

process.on("message", async ({ id, name, args }: { id: number; name: keyof Calls; args: unknown[] }) => {
  try {
    process.send?.({ id, value: await Reflect.apply(calls[name], undefined, args) });
  } catch (error) {
    process.send?.({ id, error: messageOf(error) });
  }
});
calls.restart();
