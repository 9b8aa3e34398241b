import * as z from "zod";
import { RESOURCES } from "../../resources/registry.ts";
import { booleanSetting } from "../../resources/settings.ts";
import { millisecondsIn } from "../../support/clock.ts";

const DURATION_EXPECTED = "expected a duration with its unit, such as 90s, 5m or 1h30m";

const duration = z
  .string({ error: DURATION_EXPECTED })
  .regex(/^(\d+(\.\d+)?(ms|s|m|h))+$/, DURATION_EXPECTED)
  .transform(millisecondsIn);

const settings = {
  enforcement: z
    .enum(["required", "bestEffort", "none"])
    .default("required")
    .describe(
      "required: no container starts without its limits. bestEffort: it starts, and we say so. none: count only.",
    ),
  cordoned: z
    .boolean()
    .default(false)
    .describe("Take no new claims. Existing ones stay enforced, and are unprepared as usual."),
  ...Object.fromEntries(RESOURCES.map(({ name, settings }) => [name, settings])),
  checkpoint: z
    .strictObject({
      onCorruption: z
        .enum(["rebuild", "fail"])
        .default("rebuild")
        .describe("rebuild: set a bad record aside and rebuild it. fail: refuse to start."),
    })
    .prefault({}),
  metrics: z
    .strictObject({
      perClaim: booleanSetting
        .prefault(false)
        .describe("Serve each claim's usage, labelled with its namespace and pod."),
    })
    .prefault({}),
  orphans: z
    .strictObject({
      gracePeriod: duration.prefault("5m").describe("How long an orphaned claim is shown before it is released."),
    })
    .prefault({}),
};

const override = z.strictObject({
  nodeSelector: z.record(z.string(), z.string()).describe("The labels that a node must all have."),
  ...settings,
});

export const configSchema = z.strictObject({
  mode: z.enum(["manage", "observe"]).default("manage").describe("observe only shows claims, and grants nothing."),
  ...settings,
  mirror: z
    .strictObject({
      gracePeriod: duration
        .prefault("2m")
        .describe("How long kubelet's files may disagree with the pods before that is flagged."),
    })
    .prefault({}),
  overrides: z
    .array(override)
    .default([])
    .describe("Settings for some nodes. Each that matches is laid over the rest, in order; a list is replaced whole."),
});

/** It also has each resource's settings, under the resource's name. */
export type Config = Omit<z.output<typeof configSchema>, "overrides"> & Readonly<Record<string, unknown>>;
