// One YAML document, read as kubectl reads it: the last of duplicate keys wins, and `<<` merges where it stands.

import {
  type Alias,
  isAlias,
  isMap,
  isScalar,
  isSeq,
  type Pair,
  type ParsedNode,
  parseDocument,
  type Scalar,
  visit,
  type YAMLError,
} from "yaml";
import { isMapping } from "../../support/json-values.ts";
import { readPlainScalar } from "../shared/yaml-scalars.ts";

export type YamlNode = ParsedNode | null;
export type YamlPair = Pair<ParsedNode, YamlNode>;

export interface YamlDocument {
  /** What the nodes' ranges refer to. */
  readonly text: string;
  readonly root: YamlNode;
  readonly value: unknown;
  /** Parts of it are shared where there are aliases. */
  readonly values: ReadonlyMap<YamlNode, unknown>;
  /** The node that each alias stands for. */
  readonly aliases: ReadonlyMap<Alias.Parsed, ParsedNode>;
}

/** Aliases can make a small file expand without bound. */
const MAX_EXPANDED = 32 * 2 ** 20;
/** The characters that may be read again for the sake of lines that need indenting. */
const MAX_REREAD = 4 * 2 ** 20;

export const isMerge = ({ key }: YamlPair): boolean => isScalar(key) && key.type === "PLAIN" && key.source === "<<";

/** `firstLine` is for messages. */
export function readYaml(typed: string, firstLine = 1): YamlDocument {
  let text = typed;
  let failure: Error | undefined;
  for (let reread = 0; reread < MAX_REREAD; reread += text.length) {
    const { contents, errors } = parseDocument(text, {
      schema: "failsafe",
      uniqueKeys: false,
      prettyErrors: false,
      resolveKnownTags: false,
    });
    const error = errors.find(({ message }) => !message.startsWith("Comments must be separated"));
    if (!error) return { text, root: contents, ...resolve(contents) };
    failure ??= new Error(
      `line ${firstLine + text.slice(0, startOfFault(contents, error)).split("\n").length - 1}: ${error.message}`,
    );
    const indented = indentContinuation(text, error);
    if (!indented) break;
    text = indented;
  }
  throw failure;
}

/** A quote that is never closed is reported where the reading ends, which may be far from it. */
function startOfFault(root: YamlNode, { pos: [at] }: YAMLError): number {
  let start = at;
  visit(root, {
    Scalar(_, { range }) {
      if (range && range[0] <= at && at <= range[1]) start = Math.min(start, range[0]);
    },
  });
  return start;
}

/** Inside quotes and brackets kubectl asks for no indentation, where the standard does. There it has no meaning. */
function indentContinuation(text: string, { message, pos: [at] }: YAMLError): string | undefined {
  const isQuote = /^Missing closing .quote/.test(message);
  if (!isQuote && !message.includes("must be sufficiently indented")) return undefined;
  const next = isQuote ? text.slice(at).search(/(?<=\n *)[^ \n]/) : text.slice(at).search(/\S/);
  return next < 0 ? undefined : `${text.slice(0, at + next)}    ${text.slice(at + next)}`;
}

function readScalar({ source, type, tag }: Scalar.Parsed): unknown {
  const name = tag?.replace("tag:yaml.org,2002:", "");
  if (name === "binary") return Buffer.from(source, "base64").toString();
  const isResolved = name === undefined ? type === "PLAIN" : ["int", "float", "bool", "null"].includes(name);
  return isResolved ? readPlainScalar(source) : source;
}

function resolve(root: YamlNode): Pick<YamlDocument, "value" | "values" | "aliases"> {
  const values = new Map<YamlNode, unknown>();
  const aliases = new Map<Alias.Parsed, ParsedNode>();
  const anchors = new Map<string, { node: ParsedNode; size: number }>();
  let size = 0;

  const entriesOf = (pair: YamlPair): [string, unknown][] => {
    const [key, value] = [read(pair.key), read(pair.value)];
    if (!isMerge(pair) && typeof key !== "object") return [[String(key), value]];
    if (!isMerge(pair))
      throw new Error("a key is empty or is itself a collection, as in a template that is not rendered yet");
    return [value]
      .flat()
      .reverse()
      .flatMap((merged) => {
        if (!isMapping(merged)) throw new Error("<< takes only mappings");
        return Object.entries(merged);
      });
  };
  const readAlias = (node: Alias.Parsed): unknown => {
    const anchor = anchors.get(node.source);
    if (!anchor) throw new Error(`the alias *${node.source} has no anchor before it`);
    aliases.set(node, anchor.node);
    size += anchor.size;
    return values.get(anchor.node);
  };
  const read = (node: YamlNode): unknown => {
    const before = size;
    let value: unknown = null;
    if (isAlias(node)) value = readAlias(node);
    else if (isScalar(node)) value = readScalar(node);
    else if (isSeq(node)) value = node.items.map(read);
    else if (isMap(node)) value = Object.fromEntries(node.items.flatMap(entriesOf));
    size += 16 + (isScalar(node) ? node.source.length : 0);
    if (size > MAX_EXPANDED) throw new Error("with its aliases expanded it is larger than the limit of 32 MiB");
    if (node?.anchor) anchors.set(node.anchor, { node, size: size - before });
    values.set(node, value);
    return value;
  };
  return { value: read(root), values, aliases };
}
