// Label selectors, and the rules that keep a pod off a node whatever is free there.
import type { V1LabelSelector, V1NodeSelector, V1Taint } from "@kubernetes/client-node";
import type { Wire } from "../kube/wire.ts";
import { invalid } from "../support/errors.ts";
import { quote } from "../support/safe-text.ts";
import type { PodSpec } from "./workload.ts";

export type Labels = Readonly<Record<string, string>>;
export type LabelSelector = Wire<V1LabelSelector>;
type Requirement = NonNullable<LabelSelector["matchExpressions"]>[number];

function meets(labels: Labels, { key, operator, values = [] }: Requirement): boolean {
  const value = Object.hasOwn(labels, key) ? String(labels[key]) : undefined;
  if (value === undefined) return operator === "NotIn" || operator === "DoesNotExist";
  if (operator === "Gt" || operator === "Lt")
    return Math.sign(Number(value) - Number(values[0])) === (operator === "Gt" ? 1 : -1);
  return operator === "Exists" || operator === (values.includes(value) ? "In" : "NotIn");
}

export function matchesLabels(
  { matchLabels, matchExpressions = [] }: LabelSelector,
  labels: Labels | undefined,
): boolean {
  const equal = Object.entries(matchLabels ?? {}).map(([key, value]) => ({ key, operator: "In", values: [value] }));
  return [...equal, ...matchExpressions].every((requirement) => meets(labels ?? {}, requirement));
}

/** For a query. */
export function formatSelector({ matchLabels = {}, matchExpressions = [] }: LabelSelector): string {
  const expressions = matchExpressions.map(({ key, operator, values }) =>
    values?.length ? `${key} ${operator.toLowerCase()} (${values})` : `${operator === "Exists" ? "" : "!"}${key}`,
  );
  return [...Object.entries(matchLabels).map(([key, value]) => `${key}=${value}`), ...expressions].join(",");
}

const OPERATORS: Record<string, string> = {
  "=": "In",
  "==": "In",
  in: "In",
  "!=": "NotIn",
  notin: "NotIn",
  ">": "Gt",
  "<": "Lt",
};
const TERM = /^(?:(!?)\s*([\w./-]+)|([\w./-]+)(?:\s*(==?|!=|>|<)\s*([\w.-]*)|\s+(in|notin)\s*\(([\w.,\s-]*)\)))$/;

/** Reads what kubectl's `-l` takes. */
export function parseSelector(text: string): LabelSelector {
  const terms = text.trim() === "" ? [] : text.split(/,(?![^(]*\))/);
  const matchExpressions = terms.map((term): Requirement => {
    const [, not, alone, key, sign, value, word, list] = TERM.exec(term.trim()) ?? [];
    if (alone) return { key: alone, operator: not ? "DoesNotExist" : "Exists" };
    if (!key) throw invalid(`${quote(text)} is not a label selector such as app=web or "tier in (web,db)"`);
    const values = (value ?? list ?? "").split(",").map((each) => each.trim());
    return { key, operator: OPERATORS[sign ?? word ?? ""] ?? "", values };
  });
  return { matchExpressions };
}

export interface NodeIdentity {
  readonly name: string;
  /** Absent when the user may not read nodes. Any selector is then taken to match. */
  readonly labels?: Labels;
  readonly taints?: readonly Wire<V1Taint>[];
}

export function matchesNode(selector: Wire<V1NodeSelector> | undefined, { name, labels }: NodeIdentity): boolean {
  if (!selector || !labels) return true;
  return selector.nodeSelectorTerms.some(
    ({ matchExpressions = [], matchFields = [] }) =>
      matchExpressions.length + matchFields.length > 0 &&
      matchExpressions.every((each) => meets(labels, each)) &&
      matchFields.every((each) => meets({ "metadata.name": name }, each)),
  );
}

/** A clause to follow the node's name. `undefined` if the pod may run there. */
export function whyExcluded(
  { nodeSelector, affinity, tolerations = [] }: PodSpec,
  node: NodeIdentity,
): string | undefined {
  if (node.labels && !matchesLabels({ matchLabels: nodeSelector }, node.labels))
    return "does not match its nodeSelector";
  if (!matchesNode(affinity?.nodeAffinity?.requiredDuringSchedulingIgnoredDuringExecution, node))
    return "does not match its node affinity";
  const isTolerated = ({ key, value = "", effect }: Wire<V1Taint>): boolean =>
    effect === "PreferNoSchedule" ||
    tolerations.some(
      (each) =>
        (each.effect || effect) === effect &&
        (each.key || key) === key &&
        (each.operator === "Exists" || (each.value ?? "") === value),
    );
  const taint = node.taints?.find((each) => !isTolerated(each));
  return taint && `has the taint ${taint.key}:${taint.effect}`;
}
