import type { Setting } from "../model/enforcer.ts";
import type { Resource } from "../model/resource.ts";
import type { Host } from "./host.ts";

export interface GiveBackOptions {
  /** False once the agent is to hold nothing, whatever its settings say. */
  readonly enforcing: boolean;
  /** Whether to look through the cgroup tree too, and not only at what the files list. */
  readonly search: boolean;
  /** Whether the value must stay as it is. */
  isKept(resource: Resource, setting: Setting, path: string): boolean;
  /** Called for each cgroup that no longer holds a value of ours. `changed` is false if it did not before either. */
  released(setting: Setting, path: string, changed: boolean): void;
}

/**
 * Gives back every value that is no longer wanted: those that a file lists, and those on a setting's `places`. The file
 * exists while the feature is on, so once the feature is off and all is undone, no cgroup is looked at again.
 *
 * A failure is thrown once all else has been tried.
 */
export async function giveBack(resources: readonly Resource[], host: Host, options: GiveBackOptions): Promise<void> {
  const failures: unknown[] = [];
  const afterSystemd: (() => Promise<void>)[] = [];

  async function giveBackSetting(resource: Resource, setting: Setting, isOn: boolean): Promise<void> {
    const earlier = host.earlierValues(resource.name, setting);
    if (!earlier.exists) {
      if (!isOn) return;
      await earlier.save();
    }
    const listed = await earlier.all();
    /** Returns whether the cgroup is free of our value. */
    const restore = async (path: string): Promise<boolean> => {
      if (options.isKept(resource, setting, path)) return false;
      const found = setting.read(path);
      const value = found === undefined ? found : (setting.neutral?.(path) ?? listed.get(path));
      if (value === undefined) return earlier.set(path, undefined).then(() => true);
      if (found !== value) await setting.write(path, value);
      if (listed.has(path)) afterSystemd.push(() => earlier.set(path, undefined));
      if (found !== value || listed.has(path) || !isOn) host.noteValue(path, setting);
      options.released(setting, path, found !== value);
      return true;
    };
    const places = options.search || !isOn ? (setting.places?.() ?? []) : [];
    let isDone = !isOn;
    // Parents first, since a child's neutral value may follow from theirs.
    for (const path of [...new Set([...listed.keys(), ...places])].sort()) {
      const isFree = await host.locked(path, () => restore(path)).catch((error: unknown) => void failures.push(error));
      isDone &&= isFree === true;
    }
    if (isDone) afterSystemd.push(() => earlier.remove());
  }

  for (const resource of resources) {
    for (const { setting, enabled } of resource.enforcer.overrides?.() ?? []) {
      await giveBackSetting(resource, setting, enabled && options.enforcing);
    }
  }
  // Until systemd knows, a `daemon-reload` would bring our values back, so the files must still list them.
  if (afterSystemd.length > 0) await host.awaitSystemd();
  for (const forget of afterSystemd) await forget();
  if (failures.length > 0) throw failures[0];
}

/** For a cleanup, and under `enforcement: none`. Returns what it gave back. */
export async function giveBackAll(resources: readonly Resource[], host: Host): Promise<string[]> {
  const counts = new Map<string, number>();
  await giveBack(resources, host, {
    enforcing: false,
    search: true,
    isKept: () => false,
    released: ({ name }, _path, changed) => changed && counts.set(name, (counts.get(name) ?? 0) + 1),
  });
  return [...counts].map(([name, count]) => `our ${name} of ${count} cgroups`);
}
