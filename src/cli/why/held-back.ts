/**
 * What `why` makes of a running pod's figures: whether it is held back and by whom, whether its grants suit it, and which
 * amounts would help. Each resource says what its own figures mean.
 */
import type { WireDevice } from "../../kube/slice-plan.ts";
import type { WirePod } from "../../kube/wire.ts";
import type { AmountFlag } from "../../model/amount-flag.ts";
import type { Contest, Figures } from "../../model/usage.ts";
import { amountFlags, usageDefinitions } from "../../resources/registry.ts";
import { DRIVER } from "../../support/names.ts";
import type { Amount } from "../../workloads/claim-template.ts";
import { unroundedQuantity } from "../../workloads/fleet.ts";
import { LABEL } from "../../workloads/labelled.ts";
import { devicesOfClass, isGuaranteed } from "../../workloads/node-fit.ts";
import { ONE, stated } from "../../workloads/pod-resources.ts";
import { type Container, defaultContainer, lastingContainers } from "../../workloads/workload.ts";
import { renderYaml } from "../shared/output.ts";

export interface Observed {
  readonly pod: WirePod;
  /** With those of its claims. */
  readonly figures: Figures;
  readonly neighbours: readonly { readonly name: string; readonly figures: Figures }[];
  /** The user may list the pods of all namespaces. */
  readonly seesAll: boolean;
  /** What the node publishes, if the user may read that. */
  readonly devices?: readonly WireDevice[];
  readonly seconds: number;
}

export interface Use {
  /** The amounts in which it is held back, by a neighbour, a limit or its own grant. */
  readonly heldBack: readonly { readonly amount: string; readonly neighbours: readonly string[] }[];
  readonly findings: readonly string[];
  /** By the flag of `set`. */
  readonly amounts?: Readonly<Record<string, string>>;
  /** The same for the label, as a patch of the pod. Absent where the pod has claims of another origin. */
  readonly patch?: object;
}

const [FULL, IDLE] = [0.9, 0.1];
const MOST_NAMED = 3;

interface Verdict {
  readonly finding: string;
  /** Set where more of the amount would help. */
  readonly neighbours?: readonly string[];
}

export function notMeasured({ metadata }: WirePod, why: string): Use {
  return { heldBack: [], findings: [`Whether ${metadata.name} is held back was not measured: ${why}.`] };
}

function judgeGrant(contest: Contest, granted: number, figures: Figures): Verdict | undefined {
  const { amount, used, isCap } = contest;
  const own = figures[used.figure];
  if (own === undefined) return undefined;
  const share = `it used ${used.show(own)} of ${used.show(granted)}`;
  const sign = contest.heldBack?.(figures)?.sign;
  if (own >= FULL * granted && (isCap || sign))
    return { finding: `Its grant of ${amount} is too small: ${share}${sign ? `, and ${sign}` : ""}.`, neighbours: [] };
  return own < IDLE * granted ? { finding: `Its grant of ${amount} is mostly idle: ${share}.` } : undefined;
}

function judgeNeighbours(contest: Contest, { figures, neighbours, seesAll }: Observed): Verdict | undefined {
  const { used, noun } = contest;
  const { sign, byOwnLimit } = contest.heldBack?.(figures) ?? {};
  if (!sign) return undefined;
  if (byOwnLimit) return { finding: `It ${sign}, because of its own limit.`, neighbours: [] };
  const all = neighbours.map(({ name, figures: theirs }) => ({ name, value: theirs[used.figure] ?? 0 }));
  const total = all.reduce((sum, { value }) => sum + value, 0);
  const areHeavy = total > (figures[used.figure] ?? 0) / 2;
  if (!areHeavy && seesAll)
    return { finding: `It ${sign}, but other pods use little of ${noun}, so the cause is its own work or the host.` };
  const heaviest = areHeavy ? all.sort((a, b) => b.value - a.value).slice(0, MOST_NAMED) : [];
  const named = heaviest.filter(({ value }) => value >= (heaviest[0]?.value ?? 0) / 10);
  const list = named.map(({ name, value }) => `${name} (${used.show(value)})`).join(", ");
  const sentences = [
    `It ${sign}.`,
    list && `The heaviest other users of ${noun}: ${list}.`,
    !seesAll && "You may not see the pods of other namespaces.",
  ];
  return { finding: sentences.filter(Boolean).join(" "), neighbours: named.map(({ name }) => name) };
}

/** The one that the label picks. */
function grantedContainer({ metadata, spec }: WirePod): Container {
  const containers = lastingContainers({ spec: { containers: [], ...spec } });
  return (
    containers.find(({ resources }) => resources?.claims?.length) ??
    defaultContainer({ metadata, spec: { containers } })
  );
}

/** More than a grant that it has, and no less than the container states. */
function amountFor(contest: Contest, { figures, devices }: Observed, container: Container): Amount {
  const flag = amountFlags().find(({ name }) => name === contest.amount) as AmountFlag;
  const { containerResource: key = "" } = flag.parse(contest.enough(figures, 0));
  const own = (contest.isCap ? stated(container, "limits", key) : undefined) ?? stated(container, "requests", key);
  const least = 1.01 * (figures[contest.granted] ?? 0) || Number(own ?? 0n) / Number(ONE);
  const amount = { flag, ...flag.parse(contest.enough(figures, least)) };
  return { flag, ...flag.parse(unroundedQuantity(amount, [{ name: "", devices }])) };
}

function isOffered({ flag, deviceClass }: Amount, devices: Observed["devices"]): boolean {
  const ofClass = devicesOfClass({ name: "", devices }, deviceClass);
  return !devices || ofClass.some((device) => flag.isAlwaysCap || isGuaranteed(device));
}

export function judgeUse(observed: Observed): Use {
  const { pod, figures, devices, seconds } = observed;
  const container = grantedContainer(pod);
  const judged = usageDefinitions()
    .flatMap(({ contests }) => contests)
    .map((contest) => {
      const granted = figures[contest.granted];
      const verdict = granted ? judgeGrant(contest, granted, figures) : judgeNeighbours(contest, observed);
      return { ...verdict, contest, granted, amount: amountFor(contest, observed, container) };
    });
  const short = judged.filter(({ neighbours }) => neighbours);
  const helpful = short.filter(({ granted, amount }) => granted || isOffered(amount, devices));
  const heldBack = short.map(({ contest, neighbours = [] }) => ({ amount: contest.amount, neighbours }));
  const summary = short.length > 0 ? `short of ${heldBack.map(({ amount }) => amount).join(" and ")}` : "not held back";
  const findings = [
    `Over ${seconds} s, ${pod.metadata.name} was ${summary}.`,
    ...judged.flatMap(({ finding }) => finding ?? []),
    ...short
      .filter((each) => !helpful.includes(each))
      .map(({ contest }) => `Its node cannot guarantee ${contest.amount}, so ask the node's owners, or move the pod.`),
  ];
  if (helpful.length === 0) return { heldBack, findings };
  const amounts = Object.fromEntries(helpful.map(({ amount }) => [amount.flag.name, amount.text]));
  if (pod.metadata.labels?.[LABEL] !== "true" && judged.some(({ granted }) => granted))
    return { heldBack, findings, amounts };
  // With no limit beside it, the label would make the container's request its limit.
  const wouldBeCapped = ({ contest, granted, amount: { containerResource: key = "" } }: (typeof judged)[number]) =>
    contest.isCap && !granted && stated(container, "requests", key) && !stated(container, "limits", key);
  const patched = judged.filter((each) => helpful.includes(each) || wouldBeCapped(each));
  return {
    heldBack,
    findings,
    amounts,
    patch: labelPatch(
      pod,
      container,
      patched.map(({ amount }) => amount),
    ),
  };
}

/** Each side is set, since the API server refuses a request above a limit that the container has already. */
function labelPatch({ spec }: WirePod, { name }: Container, amounts: readonly Amount[]): object {
  const list = spec?.initContainers?.some((each) => each.name === name) ? "initContainers" : "containers";
  const annotated = amounts.flatMap(({ flag, text, containerResource }) =>
    containerResource ? [] : [[`${DRIVER}/${flag.name}`, text]],
  );
  const inResources = amounts.flatMap(({ quantity, containerResource }) =>
    containerResource ? [[containerResource, quantity]] : [],
  );
  const resources = { requests: Object.fromEntries(inResources), limits: Object.fromEntries(inResources) };
  return {
    metadata: {
      labels: { [LABEL]: "true" },
      ...(annotated.length > 0 && { annotations: Object.fromEntries(annotated) }),
    },
    ...(inResources.length > 0 && { spec: { [list]: [{ name, resources }] } }),
  };
}

export function linesOfUse({ findings, amounts, patch }: Use): string[] {
  if (!amounts) return [findings.join(" ")];
  const flags = Object.entries(amounts).map(([name, text]) => `--${name} ${text}`);
  if (!patch)
    return [
      ...findings,
      `What would help: \`kubectl nodealloc set\` with ${flags.join(" ")}, or as much in its claim.`,
    ];
  const lines = renderYaml(patch)
    .split("\n")
    .map((line) => `  ${line}`);
  return [...findings, "What would help: put this in the pod's template, and let the pod be replaced.", ...lines];
}
