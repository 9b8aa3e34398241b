// Plain data: how values that JSON lacks are written, and how a parsed tree is made read-only.

export function isMapping(value: unknown): value is Record<string, unknown> {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

/** RFC 3339 in whole seconds, as Kubernetes stores times. */
export function timestamp(milliseconds: number): string {
  return new Date(milliseconds).toISOString().replace(/\.\d+Z$/, "Z");
}

/** For `JSON.stringify`: a bigint becomes a decimal string, which no reader rounds. */
export function bigintAsText(_key: string, value: unknown): unknown {
  return typeof value === "bigint" ? String(value) : value;
}

/** Freezes a tree of plain data in place. It does not recurse, since users choose how deep their parameters go. */
export function deepFreeze<T>(root: T): T {
  const pending: unknown[] = [root];
  while (pending.length > 0) {
    const value = pending.pop();
    if (typeof value !== "object" || value === null || Object.isFrozen(value)) continue;
    for (const inner of Object.values(Object.freeze(value))) pending.push(inner);
  }
  return root;
}
