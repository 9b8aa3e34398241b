// What `set` has done to each container. It is kept in the pod template, so that a rollback restores it too.
// `stateAmount` repeats one amount in the container's resources, and `restoreAmount` puts back what was there.

import * as z from "zod";
import { amountFlags } from "../resources/registry.ts";
import { invalid, messageOf } from "../support/errors.ts";
import { isMapping } from "../support/json-values.ts";
import { DRIVER } from "../support/names.ts";
import type { Amount } from "./claim-template.ts";
import { millis, SIDES } from "./pod-resources.ts";
import { type Container, nameOf, podTemplateOf, type Workload } from "./workload.ts";

export const ANNOTATION = `${DRIVER}/set`;

/** What one call of `set` asks for. */
export interface Change {
  /** By flag. `0` takes one away. */
  readonly amounts: Readonly<Record<string, string>>;
  /** A name, with `*` as a wildcard. By default amounts go to the default container, and the rest concerns all. */
  readonly containers?: string;
  readonly align?: boolean;
  readonly guaranteed?: boolean;
  readonly fromAnnotations?: boolean;
  readonly remove?: boolean;
}

const quantities = z.record(z.string(), z.union([z.string(), z.number()])).optional();
const settingSchema = z.strictObject({
  /** By flag. */
  amounts: z.record(z.string(), z.string()),
  align: z.boolean().optional(),
  guaranteed: z.boolean().optional(),
  /** Without `guaranteed`: the classes whose requests select a guarantee, because the cluster had it. */
  selected: z.array(z.string()).optional(),
  /** It has added a CPU request of 0. */
  padded: z.literal(true).optional(),
  /** The values that it has overwritten, and the annotations that it has converted. */
  requests: quantities,
  limits: quantities,
  annotations: z.record(z.string(), z.string()).optional(),
});

export type Setting = z.output<typeof settingSchema>;
/** By container. */
export type Settings = Map<string, Setting>;

export function amountsOf({ amounts }: Setting): Amount[] {
  return amountFlags().flatMap((flag) => {
    const text = amounts[flag.name];
    return text === undefined ? [] : { flag, ...flag.parse(text) };
  });
}

export function readSettings(workload: Workload): Settings {
  const { metadata } = podTemplateOf(workload);
  try {
    const settings: Settings = new Map();
    for (const [container, stored] of Object.entries(JSON.parse(metadata?.annotations?.[ANNOTATION] ?? "{}"))) {
      const setting = settingSchema.safeParse(stored).data;
      if (!setting || amountsOf(setting).length !== Object.keys(setting.amounts).length) {
        throw new Error(`the entry of container ${container} is damaged, or from a later version`);
      }
      settings.set(container, setting);
    }
    return settings;
  } catch (cause) {
    throw invalid(`cannot read the pod's annotation ${ANNOTATION} in ${nameOf(workload)}: ${messageOf(cause)}`, {
      cause,
    });
  }
}

export function encodeSettings(settings: Settings): string {
  const sorted = (_: string, value: unknown): unknown =>
    isMapping(value) ? Object.fromEntries(Object.entries(value).sort(([a], [b]) => (a < b ? -1 : 1))) : value;
  return JSON.stringify(Object.fromEntries(settings), sorted);
}

/** Leaves no empty list or mapping behind. */
export function dropIfEmpty<Key extends string>(holder: Partial<Record<Key, object>>, key: Key): void {
  if (Object.keys(holder[key] ?? {}).length === 0) delete holder[key];
}

/** The request is for the scheduler and quotas. The limit is what the program is told, and keeps a default away. */
export function stateAmount(
  container: Container,
  setting: Setting,
  { containerResource: key, quantity }: Amount,
): void {
  if (!key) return;
  container.resources ??= {};
  for (const side of SIDES) {
    const before = container.resources[side]?.[key] ?? undefined;
    if (before !== undefined) setting[side] = { ...setting[side], [key]: before };
    container.resources[side] = { ...container.resources[side], [key]: quantity };
  }
}

/** A request or limit that someone has changed since is theirs, and stays. */
export function restoreAmount({ resources }: Container, setting: Setting, amount: Amount): void {
  const { containerResource: key, quantity } = amount;
  if (!key) return;
  const [request, limit] = SIDES.map((side) => {
    const now = resources?.[side]?.[key];
    return millis(now) === millis(quantity) ? (setting[side]?.[key] as string | undefined) : now;
  });
  // One side of ours and one of theirs may be out of order, which the API server refuses.
  const staysInOrder = (millis(request) ?? 0n) <= (millis(limit) ?? millis(request) ?? 0n);
  for (const [side, value] of [
    ["requests", request],
    ["limits", limit],
  ] as const) {
    delete setting[side]?.[key];
    dropIfEmpty(setting, side);
    const list = resources?.[side];
    if (!list || !staysInOrder) continue;
    if (value === undefined) delete list[key];
    else list[key] = value;
  }
}
