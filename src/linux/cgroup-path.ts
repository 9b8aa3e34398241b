import { NodeallocError } from "../support/errors.ts";

/** systemd nests `a-b.slice` in `a.slice`. */
function expandSlice(slice: string): string[] {
  if (slice === "-.slice") return [];
  const words = slice.slice(0, -".slice".length).split("-");
  return words.map((_, index) => `${words.slice(0, index + 1).join("-")}.slice`);
}

function directoriesOf(spelling: string): string[] {
  if (spelling.includes("/")) return spelling.split("/").filter((part) => part !== "");
  const [slice = "", prefix, name] = spelling.split(":");
  if (!slice.endsWith(".slice")) return spelling === "" ? [] : [spelling];
  if (name === undefined) return expandSlice(slice);
  return [...expandSlice(slice), prefix ? `${prefix}-${name}.scope` : `${name}.scope`];
}

/**
 * Turns a runtime's name for a cgroup (a cgroupfs path, a systemd slice, or `slice:prefix:name`) into a path
 * relative to the hierarchy's root. It never names the root or anything outside it.
 */
export function cgroupPath(spelling: string): string {
  const directories = directoriesOf(spelling);
  if (directories.length === 0 || directories.some((name) => name === "." || name === "..")) {
    throw new NodeallocError(
      "unsupported",
      `the runtime names the cgroup ${JSON.stringify(spelling)}, which is not a pod's; kubelet needs cgroupsPerQOS`,
    );
  }
  return directories.join("/");
}

/** Outermost first, and without the root. */
export function ancestorsOf(path: string): string[] {
  const names = path.split("/");
  return names.slice(1).map((_, depth) => names.slice(0, depth + 1).join("/"));
}
