import * as z from "zod";

/** A resource's `enabled`, which templating tools may have quoted. */
export const enabledSetting = z
  .union([z.boolean(), z.enum(["true", "false"])], { error: "expected true or false" })
  .transform((value) => value === true || value === "true")
  .prefault(true);
