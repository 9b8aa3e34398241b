/** Reads manifests as kubectl does, and prints them again with only the changes. */

import { createReadStream } from "node:fs";
import { readdir, readFile, stat } from "node:fs/promises";
import { dirname, join, resolve } from "node:path";
import { collectBytes } from "../../state-files/load.ts";
import { invalid, messageOf } from "../../support/errors.ts";
import { decodeText } from "../../support/text.ts";
import type { Manifest } from "../../workloads/workload.ts";
import { renderYaml } from "../shared/output.ts";
import { readYaml, type YamlDocument } from "./yaml-document.ts";
import { editYaml } from "./yaml-edit.ts";

interface Part {
  /** The line with `---` before it, if there is one. */
  readonly separator: string;
  /** As typed. Absent for JSON, which is printed as YAML. */
  readonly text?: string;
  readonly document: YamlDocument;
  /** Those of a list, one by one. They share nothing, so a change to one container reaches no other by an alias. */
  readonly objects: readonly Manifest[];
}

export interface ManifestFile {
  readonly path: string;
  readonly lineBreak: string;
  readonly parts: readonly Part[];
}

/** What takes an object's place: the objects to put before it, and then itself as it is to be. */
export type Revise = (object: Manifest) => { readonly before?: readonly Manifest[]; readonly object?: Manifest };

type List = Manifest & { readonly items: readonly Manifest[] };

const MAX_BYTES = 16 * 2 ** 20;
const SEPARATOR = "---\n";

const naming = (path: string, cause: unknown): Error =>
  invalid(`${path === "-" ? "standard input" : path}: ${messageOf(cause)}`, { cause });

/** These files, and those in these directories, in order. `-` is the standard input. */
export async function readManifests(paths: readonly string[]): Promise<ManifestFile[]> {
  const files: ManifestFile[] = [];
  for (const path of paths) {
    for (const file of await filesAt(path).catch((cause: unknown) => Promise.reject(naming(path, cause)))) {
      const stream = file === "-" ? process.stdin : createReadStream(file);
      const reading = collectBytes(stream, MAX_BYTES, "it is larger than the limit of 16 MiB");
      files.push(
        await reading
          .then((bytes) => parseManifests(bytes, file))
          .catch((cause: unknown) => Promise.reject(naming(file, cause))),
      );
    }
  }
  return files;
}

async function filesAt(path: string): Promise<string[]> {
  if (path === "-" || !(await stat(path).catch(() => undefined))?.isDirectory()) return [path];
  return (await readdir(path))
    .filter((name) => /\.(ya?ml|json)$/.test(name))
    .sort()
    .map((name) => join(path, name));
}

export function parseManifests(bytes: Buffer, path = "-"): ManifestFile {
  const typed = decodeText(bytes);
  // Files that were joined with `cat` may each have had a byte order mark.
  const text = typed
    .replace(/\r\n?/g, "\n")
    .replace(/^\ufeff/gm, "")
    .replace(/(?<=[^\n])$/, "\n");
  const json = splitJson(text);
  // Kubectl splits at these lines before it parses.
  const pieces = json?.flatMap((each) => [each, SEPARATOR]).slice(0, -1) ?? text.split(/^(---[ \t]*(?:#.*)?\n)/m);
  const parts: Part[] = [];
  for (let [at, line] = [0, 1]; at < pieces.length; at += 2) {
    const piece = pieces[at] ?? "";
    const document = readYaml(piece, line);
    const objects = document.value === null ? [] : unlist(document.value as Manifest, line).map(copy);
    parts.push({ separator: pieces[at - 1] ?? "", text: json ? undefined : piece, document, objects });
    line += piece.split("\n").length;
  }
  return { path, lineBreak: /^[^\n]*\r\n/.test(typed) ? "\r\n" : "\n", parts };
}

/** JSON objects may follow one another, as jq prints them. `undefined` for anything else. */
function splitJson(text: string): string[] | undefined {
  if (!/^\s*\{/.test(text)) return undefined;
  const objects: string[] = [];
  let [depth, start] = [0, 0];
  for (const { 0: token, index } of text.matchAll(/"[^"\\]*(?:\\.[^"\\]*)*"|[{}]/g)) {
    depth += Number(token === "{") - Number(token === "}");
    if (token !== "}" || depth > 0) continue;
    objects.push(text.slice(start, index + 1).trim());
    start = index + 1;
  }
  try {
    for (const each of objects) JSON.parse(each);
    return text.slice(start).trim() === "" ? objects : undefined;
  } catch {
    return undefined;
  }
}

function copy<T>(value: T): T {
  if (typeof value !== "object" || value === null) return value;
  if (Array.isArray(value)) return value.map(copy) as T;
  return Object.fromEntries(Object.entries(value).map(([key, each]) => [key, copy(each)])) as T;
}

const isList = (object: Manifest): object is List =>
  Boolean(object.kind?.endsWith("List")) && Array.isArray((object as List).items);

function unlist(object: Manifest, line: number): Manifest[] {
  if (typeof object?.kind !== "string")
    throw new Error(`the document at line ${line} has an object with no kind, so it is not a Kubernetes manifest`);
  if (!isList(object)) return [object];
  // The API server leaves the kind out of the items of a DeploymentList.
  const implied = { apiVersion: object.apiVersion, kind: object.kind.slice(0, -"List".length) || undefined };
  return object.items.flatMap((item) => unlist(item?.kind === undefined ? { ...implied, ...item } : item, line));
}

export function objectsIn(files: readonly ManifestFile[]): Manifest[] {
  return files.flatMap(({ parts }) => parts.flatMap(({ objects }) => objects));
}

/** All the files as one stream of YAML. */
export function printManifests(files: readonly ManifestFile[], revise: Revise): string {
  const printed = files.map(({ path, lineBreak, parts }) => {
    let text = "";
    let isFirst = true;
    for (const part of parts) {
      let bodies: string[];
      try {
        bodies = reviseDocument(part, revise);
      } catch (cause) {
        throw naming(path, cause);
      }
      if (bodies.length === 0) continue;
      text += (isFirst && part.separator === SEPARATOR ? "" : part.separator) + bodies.join(SEPARATOR);
      isFirst = false;
    }
    return text.replaceAll("\n", lineBreak);
  });
  return printed
    .filter(Boolean)
    .reduce((all, text) => all + (all && !text.startsWith("---") ? SEPARATOR : "") + text, "");
}

function reviseDocument({ text, document, objects }: Part, revise: Revise): string[] {
  const revisions = objects.map(revise);
  const render = (value: unknown): string => `${renderYaml(value)}\n`;
  const added = revisions.flatMap(({ before = [] }) => before).map(render);
  if (revisions.every(({ object }, at) => object === objects[at])) return [...added, text ?? render(document.value)];
  const waiting = [...revisions];
  const rebuild = (typed: Manifest): Manifest[] => {
    if (isList(typed)) return [{ ...typed, items: typed.items.flatMap(rebuild) } as List];
    const { object } = waiting.shift() ?? {};
    if (!object) return [];
    // What a list implies stays unsaid.
    const { apiVersion, kind, ...rest } = object;
    return [typed.kind === undefined ? { ...("apiVersion" in typed && { apiVersion }), ...rest } : object];
  };
  const edited = rebuild(document.value as Manifest).map((wanted) =>
    text === undefined ? render(wanted) : editYaml(document, wanted),
  );
  return [...added, ...edited];
}

const KUSTOMIZATIONS = ["kustomization.yaml", "kustomization.yml", "Kustomization"];

const readText = (path: string): Promise<string | undefined> => readFile(path).then(decodeText, () => undefined);

/** Kustomize renames a template, and follows it in the pods only if a configuration tells it where they name one. */
export async function kustomizeWarnings(paths: readonly string[]): Promise<string[]> {
  const warnings: string[] = [];
  for (const directory of new Set(paths.filter((path) => path !== "-").map((path) => dirname(path)))) {
    for (const path of KUSTOMIZATIONS.map((name) => join(directory, name))) {
      const text = await readText(path);
      if (text === undefined || (await followsTemplates(directory, text).catch(() => false))) continue;
      warnings.push(
        `a namePrefix or nameSuffix in or above ${path} would rename the claim's template but not the pod's reference ` +
          "to it; copy nodealloc's deploy/kustomize-names.yaml beside it, and list that under configurations",
      );
    }
  }
  return warnings;
}

async function followsTemplates(directory: string, kustomization: string): Promise<boolean> {
  const { configurations = [] } = readYaml(kustomization).value as { configurations?: string[] };
  const texts = await Promise.all(configurations.map((name) => readText(resolve(directory, name))));
  return texts.some((text) => text?.includes("resourceClaimTemplateName"));
}
