import { distance } from "fastest-levenshtein";
import * as z from "zod";
import { configSchema } from "./schema.ts";

type Path = readonly PropertyKey[];

/** One line for each fault: the key, its value and what was expected. */
export function explainIssues(issues: readonly z.core.$ZodIssue[], document: unknown): string[] {
  return issues.flatMap((issue) => {
    if (issue.code === "unrecognized_keys") return issue.keys.map((key) => explainUnknownKey(issue.path, key));
    const value = issue.path.reduce((node, key) => (node as Record<PropertyKey, unknown> | undefined)?.[key], document);
    const found = value === undefined ? "is missing" : `is ${JSON.stringify(value).slice(0, 200)}`;
    return `${spell(issue.path) || "the document"} ${found}: ${issue.message.replace(/^Invalid (input|option): /, "")}`;
  });
}

function explainUnknownKey(path: Path, key: string): string {
  const known = keysAt(path);
  const gap = (candidate: string): number => distance(candidate.toLowerCase(), key.toLowerCase());
  const [nearest] = known.toSorted((a, b) => gap(a) - gap(b));
  const hint =
    nearest && gap(nearest) <= Math.max(2, key.length / 3)
      ? `did you mean ${nearest}?`
      : `expected one of ${known.join(", ")}`;
  return `${spell([...path, key])} is not a known key: ${hint}`;
}

interface Shape {
  properties?: Record<string, Shape>;
  items?: Shape;
}

function keysAt(path: Path): string[] {
  const root = z.toJSONSchema(configSchema, { io: "input" }) as Shape;
  const shape = path.reduce<Shape | undefined>(
    (node, key) => (typeof key === "number" ? node?.items : node?.properties?.[String(key)]),
    root,
  );
  return Object.keys(shape?.properties ?? {});
}

function spell(path: Path): string {
  const step = (key: PropertyKey): string =>
    typeof key === "string" && /^[\w-]+$/.test(key) ? `.${key}` : `[${JSON.stringify(key)}]`;
  return path.map(step).join("").replace(/^\./, "");
}
