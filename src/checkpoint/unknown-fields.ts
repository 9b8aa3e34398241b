type Fields = Record<string, unknown>;

function isFields(value: unknown): value is Fields {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

/** What tells one pod, container, device or grant from the others in its list. */
function identityOf(item: unknown): string | undefined {
  return isFields(item) ? JSON.stringify([item.uid, item.name, item.request, item.device, item.shareId]) : undefined;
}

/**
 * Adds to `next` each field that `stored` has and `known`, its parsed form, lacks. A later release's additions
 * thus survive a rollback and the upgrade after it.
 */
export function carryUnknownFields(stored: unknown, known: unknown, next: unknown): unknown {
  if (Array.isArray(stored) && Array.isArray(known) && Array.isArray(next)) {
    const identities = known.map(identityOf);
    return next.map((item) => {
      const index = identities.indexOf(identityOf(item));
      return carryUnknownFields(stored[index], known[index], item);
    });
  }
  if (!isFields(stored) || !isFields(known) || !isFields(next)) return next;
  return Object.fromEntries([
    ...Object.entries(stored).filter(([key]) => !Object.hasOwn(known, key)),
    ...Object.entries(next).map(([key, value]) => [key, carryUnknownFields(stored[key], known[key], value)]),
  ]);
}
