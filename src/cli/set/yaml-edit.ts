// Changes a YAML document's text where its value is to differ, and nowhere else. A change to an anchored node also
// reaches its aliases, so the text is read again after each pass, and the next pass mends what then differs.

import { isDeepStrictEqual } from "node:util";
import { isMap, isScalar, isSeq, type ParsedNode, type YAMLMap, type YAMLSeq } from "yaml";
import { isMapping } from "../../support/json-values.ts";
import { renderYaml } from "../shared/output.ts";
import { isMerge, readYaml, type YamlDocument, type YamlNode, type YamlPair } from "./yaml-document.ts";

interface Splice {
  readonly from: number;
  readonly to: number;
  readonly text: string;
}

type Mapping = Record<string, unknown>;

const MAX_PASSES = 50;

/** The result reads as `wanted`. */
export function editYaml(original: YamlDocument, wanted: unknown): string {
  let document = original;
  for (let pass = 0; pass < MAX_PASSES; pass++) {
    if (isDeepStrictEqual(document.value, wanted)) return document.text;
    const editor = new Editor(document);
    const splices = editor.keepingAnchors(editor.within(document.root, wanted) ?? []);
    let [text, at] = ["", 0];
    for (const splice of splices.toSorted((a, b) => a.from - b.from || a.to - b.to)) {
      // One that overlaps another waits for the next pass.
      if (splice.from < at) continue;
      text += document.text.slice(at, splice.from) + splice.text;
      at = splice.to;
    }
    document = readYaml(text + document.text.slice(at));
  }
  throw new Error("its layout is one that cannot be changed in place");
}

function renderFlow(value: unknown): string {
  if (Array.isArray(value)) return `[${value.map(renderFlow).join(", ")}]`;
  if (isMapping(value)) return `{${renderPairs(value)}}`;
  const plain = renderYaml(value);
  return typeof value === "string" && /^[^']*[\n,[\]{}:?]|\n/.test(plain) ? JSON.stringify(value) : plain;
}

function renderPairs(mapping: Mapping): string {
  return Object.entries(mapping)
    .map(([key, value]) => `${renderFlow(key)}: ${renderFlow(value)}`)
    .join(", ");
}

/** For a place at `column`, where the first line needs no indentation. */
function renderBlock(value: unknown, column: number): string {
  return renderYaml(value).replace(/\n(?!\n)/g, `\n${" ".repeat(column)}`);
}

class Editor {
  readonly #text: string;

  constructor(private readonly document: YamlDocument) {
    this.#text = document.text;
  }

  /** An anchor that is about to be cut out has its aliases written out first. */
  keepingAnchors(splices: readonly Splice[]): readonly Splice[] {
    const isCut = ({ anchor, range: [start] }: ParsedNode): boolean => {
      const at = this.#text.lastIndexOf(`&${anchor}`, start);
      return splices.some(({ from, to }) => from <= at && at < to);
    };
    const orphans = [...this.document.aliases].filter(([, target]) => isCut(target));
    if (orphans.length === 0) return splices;
    return orphans.map(([alias]) => ({
      from: alias.range[0],
      to: alias.range[1],
      text: renderFlow(this.document.values.get(alias)),
    }));
  }

  /** `undefined` when the node has to be replaced as a whole, with its key. */
  within(node: YamlNode, wanted: unknown): Splice[] | undefined {
    if (isDeepStrictEqual(this.document.values.get(node), wanted)) return [];
    if (isMap(node) && isMapping(wanted)) return this.#inMapping(node, wanted);
    if (isSeq(node) && Array.isArray(wanted)) return this.#inSequence(node, wanted);
    if (
      !isScalar(node) ||
      node.tag ||
      node.source === "" ||
      node.type?.startsWith("BLOCK") ||
      typeof wanted === "object"
    )
      return undefined;
    const text =
      node.type === "QUOTE_DOUBLE" && typeof wanted === "string" ? JSON.stringify(wanted) : renderFlow(wanted);
    return [{ from: node.range[0], to: node.range[1], text }];
  }

  #inMapping(node: YAMLMap.Parsed, wanted: Mapping): Splice[] | undefined {
    const { values } = this.document;
    const pairs = node.items as YamlPair[];
    const present = values.get(node) as Mapping;
    const keyOf = (pair: YamlPair): string | undefined => (isMerge(pair) ? undefined : String(values.get(pair.key)));
    const merges = (pair: YamlPair, key: string): boolean =>
      isMerge(pair) && [values.get(pair.value)].flat().some((merged) => Object.hasOwn(merged as Mapping, key));
    if (pairs.length === 0 || Object.keys(wanted).length === 0) return undefined;

    const splices: Splice[] = [];
    const added: Mapping = {};
    for (const [key, value] of Object.entries(wanted)) {
      if (Object.hasOwn(present, key) && isDeepStrictEqual(present[key], value)) continue;
      const pair = pairs.findLast((each) => keyOf(each) === key || merges(each, key));
      if (pair && !isMerge(pair))
        splices.push(...(this.within(pair.value, value) ?? [this.#replacePair(node, pair, { [key]: value })]));
      else if (pairs.some((each) => keyOf(each) === key)) return undefined;
      else added[key] = value;
    }
    const last = pairs.at(-1) as YamlPair;
    if (Object.keys(added).length > 0) return [...splices, this.#append(node, this.#endOf(last), added)];
    const surplus = Object.keys(present).filter((key) => !Object.hasOwn(wanted, key));
    if (surplus.some((key) => pairs.some((pair) => merges(pair, key)))) return undefined;
    const spans = pairs.map((pair) => [this.#startOf(pair.key), this.#endOf(pair)] as const);
    const at = pairs.findIndex((pair) => surplus.some((key) => key === keyOf(pair)));
    return at < 0 ? splices : [...splices, this.#remove(node, spans, at)];
  }

  #inSequence(node: YAMLSeq.Parsed, wanted: readonly unknown[]): Splice[] | undefined {
    const { items } = node;
    if (items.length === 0 || wanted.length === 0) return undefined;
    const column = this.#columnAt(node.range[0]);
    const dash = `\n${" ".repeat(column)}-`;
    const spans = items.map((item) => {
      const start = this.#startOf(item);
      return [
        node.flow ? start : Math.max(this.#text.lastIndexOf(dash, start) + column + 1, node.range[0]),
        this.#endOf(item),
      ] as const;
    });
    const render = (value: unknown): string => (node.flow ? renderFlow(value) : renderBlock([value], column));
    if (items.length === wanted.length) {
      return spans.flatMap(
        ([from, to], at) => this.within(items[at] ?? null, wanted[at]) ?? { from, to, text: render(wanted[at]) },
      );
    }
    const present = items.map((item) => identityOf(this.document.values.get(item)));
    const future = wanted.map(identityOf);
    const at = present.findIndex((each, index) => each !== future[index]);
    if (items.length > wanted.length) return [this.#remove(node, spans, at)];
    const [start] = spans[at] ?? [];
    if (start === undefined) return [this.#append(node, spans.at(-1)?.[1] ?? 0, wanted.slice(items.length))];
    return [{ from: start, to: start, text: render(wanted[at]) + (node.flow ? ", " : `\n${" ".repeat(column)}`) }];
  }

  #replacePair(parent: YAMLMap.Parsed, pair: YamlPair, entry: Mapping): Splice {
    const [from, to] = [this.#startOf(pair.key), this.#endOf(pair)];
    return { from, to, text: parent.flow ? renderPairs(entry) : renderBlock(entry, this.#columnAt(from)) };
  }

  #append(parent: YAMLMap.Parsed | YAMLSeq.Parsed, end: number, entries: Mapping | unknown[]): Splice {
    if (parent.flow) return { from: end, to: end, text: `, ${renderFlow(entries).slice(1, -1)}` };
    const column = this.#columnAt(isMap(parent) ? this.#startOf(parent.items[0]?.key ?? parent) : parent.range[0]);
    const at = this.#text.indexOf("\n", end);
    return { from: at, to: at, text: `\n${" ".repeat(column)}${renderBlock(entries, column)}` };
  }

  /** One of several entries. */
  #remove(parent: { flow?: boolean }, spans: readonly (readonly [number, number])[], at: number): Splice {
    const [from = 0, to = 0] = spans[at] ?? [];
    const lineStart = from - this.#columnAt(from);
    if (!parent.flow && this.#text.slice(lineStart, from).trim() === "")
      return { from: lineStart, to: this.#text.indexOf("\n", to) + 1, text: "" };
    return at > 0 ? { from: spans[at - 1]?.[1] ?? from, to, text: "" } : { from, to: spans[1]?.[0] ?? to, text: "" };
  }

  #columnAt(offset: number): number {
    return offset - (offset === 0 ? 0 : this.#text.lastIndexOf("\n", offset - 1) + 1);
  }

  /** With its anchor, which its range leaves out. */
  #startOf({ anchor, range: [start] }: ParsedNode): number {
    return anchor ? this.#text.lastIndexOf(`&${anchor}`, start) : start;
  }

  /** Before the comment and the line break that follow it. */
  #endOf(entry: ParsedNode | YamlPair): number {
    if (!("range" in entry)) return this.#endOf(entry.value ?? entry.key);
    const last = (isMap(entry) || isSeq(entry)) && !entry.flow ? entry.items.at(-1) : undefined;
    if (last) return this.#endOf(last as ParsedNode | YamlPair);
    const [start, end] = entry.range;
    if (start === end) return this.#text.slice(0, end).trimEnd().length;
    return this.#text[end - 1] === "\n" ? end - 1 : end;
  }
}

/** Tells which entry of a list has come or gone, though others have changed too. */
function identityOf(value: unknown): string {
  const { kind, name, request, metadata } = isMapping(value) ? value : { name: value };
  return [kind, name, request, isMapping(metadata) && metadata.name].join("/");
}
