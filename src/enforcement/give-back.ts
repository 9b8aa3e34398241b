import { HOST, type Setting } from "../model/enforcer.ts";
import type { Resource } from "../model/resource.ts";
import type { Host } from "./host.ts";

export interface GiveBackOptions {
  /** Whether to look through the cgroup tree too, and not only at what the files list. */
  readonly search: boolean;
  /** Whether the resource wants any value of this kind now. */
  isWanted(resource: Resource, setting: Setting): boolean;
  /** Whether the value must stay as it is. */
  isKept(resource: Resource, setting: Setting, path: string): boolean;
  /**
   * Called for each cgroup that no longer holds a value of ours. `changed` is false if it did not before either. Returns
   * whether another value is about to take its place.
   */
  released(setting: Setting, path: string, changed: boolean): boolean;
}

/**
 * Gives back every value that is no longer wanted: those that a file lists, and those on a setting's `places`. The file
 * exists from before the first value until the last is undone, so on a node without claims no cgroup is looked at.
 *
 * A failure is thrown once all else has been tried. It does not wait for systemd.
 */
export async function giveBack(resources: readonly Resource[], host: Host, options: GiveBackOptions): Promise<void> {
  const failures: unknown[] = [];

  async function giveBackSetting(resource: Resource, setting: Setting): Promise<void> {
    const earlier = host.earlierValues(resource.name, setting);
    if (!earlier.exists) return;
    const listed = await earlier.all();
    const isLast = !options.isWanted(resource, setting);
    const places = options.search || isLast ? (setting.places?.() ?? []) : [];
    // Parents first, since a child's neutral value may follow from theirs.
    const left = new Set([...listed.keys(), ...places].sort());
    const finish = async (): Promise<void> => {
      if (isLast && left.size === 0 && !options.isWanted(resource, setting)) await earlier.remove();
    };
    const forget = async (path: string): Promise<void> => {
      if (options.isKept(resource, setting, path)) return;
      await earlier.set(path, undefined);
      left.delete(path);
      await finish();
    };
    const restore = async (path: string): Promise<void> => {
      if (options.isKept(resource, setting, path)) return;
      const found = setting.read(path);
      const value = found === undefined ? found : (setting.neutral?.(path) ?? listed.get(path));
      if (value === undefined) return forget(path);
      if (found !== value) await setting.write(path, value);
      if (options.released(setting, path, found !== value)) return forget(path);
      if (found === value && !listed.has(path) && !isLast) return;
      // Until systemd knows, a `daemon-reload` brings our value back, so the file must still list it.
      const restored = setting.read(path);
      await host.noteValue(path, setting, () => (setting.read(path) === restored ? forget(path) : restore(path)));
    };
    await finish();
    for (const path of [...left]) await host.locked(path, () => restore(path)).catch((error) => failures.push(error));
  }

  for (const resource of resources) {
    for (const setting of resource.enforcer.overrides?.() ?? []) await giveBackSetting(resource, setting);
  }
  if (failures.length > 0) throw failures[0];
}

/** For a cleanup, and under `enforcement: none`. Returns what it gave back. */
export async function giveBackAll(resources: readonly Resource[], host: Host): Promise<string[]> {
  const counts = new Map<string, number>();
  const ofHost: string[] = [];
  const released: GiveBackOptions["released"] = ({ name }, path, changed) => {
    if (changed && path === HOST) ofHost.push(`our setting of the host's ${name}`);
    else if (changed) counts.set(name, (counts.get(name) ?? 0) + 1);
    return false;
  };
  try {
    await giveBack(resources, host, { search: true, isWanted: () => false, isKept: () => false, released });
  } finally {
    await host.awaitSystemd();
  }
  return [...ofHost, ...[...counts].map(([name, count]) => `our ${name} of ${count} cgroups`)];
}
