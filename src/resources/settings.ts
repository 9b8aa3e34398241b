/** The kinds of value that several resources have among their settings. */
import * as z from "zod";
import { messageOf } from "../support/errors.ts";

/** Templating tools may have quoted it. */
export const booleanSetting = z
  .union([z.boolean(), z.enum(["true", "false"])], { error: "expected true or false" })
  .transform((value) => value === true || value === "true");

/** A resource's `enabled`. */
export const enabledSetting = booleanSetting.prefault(true);

/** As much of a rule as a JSON schema can say, so that Helm refuses a bad value before any agent sees it. */
export interface Bounds {
  readonly pattern: string;
  readonly number?: z.core.JSONSchemaMeta;
}

/** A YAML scalar, quoted or not. What `read` throws becomes the key's error. */
export function scalar<T>(
  expected: string,
  read: (text: string, isNumber: boolean) => T,
  { pattern, number = {} }: Bounds,
) {
  const forms = [z.string().meta({ pattern }), z.number().meta(number)] as const;
  return z.union(forms, { error: `expected ${expected}` }).transform((value, context) => {
    try {
      return read(String(value).trim(), typeof value === "number");
    } catch (error) {
      context.issues.push({ code: "custom", message: messageOf(error), input: value });
      return z.NEVER;
    }
  });
}

function readNumaNode(text: string): number {
  if (!/^\d{1,4}$/.test(text)) throw new Error("expected a NUMA node's number, such as 0");
  return Number(text);
}

export const numaNodeSetting = scalar("a NUMA node's number", readNumaNode, {
  pattern: "^\\s*\\d{1,4}\\s*$",
  number: { minimum: 0 },
});

function globToRegExp(glob: string): RegExp {
  const source = glob.replace(/\[(!?)([\w-]+)\]|[^\w]/gu, (token, negated?: string, members?: string) => {
    if (members !== undefined) return `[${negated ? "^" : ""}${members}]`;
    if (token === "*") return ".*";
    return token === "?" ? "." : `\\u{${token.codePointAt(0)?.toString(16)}}`;
  });
  return new RegExp(`^${source}$`, "u");
}

/** With `*`, `?` and `[...]`. */
export function matchesGlob(glob: string, name: string): boolean {
  if (glob === name) return true;
  try {
    return globToRegExp(glob).test(name);
  } catch {
    // A range that runs backwards matches nothing, as in a shell.
    return false;
  }
}
