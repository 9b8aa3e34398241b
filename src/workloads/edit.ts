// From a workload and a change to the changed workload and its claim template. It does no I/O.

import { isDeepStrictEqual } from "node:util";
import type { AmountFlag } from "../model/amount-flag.ts";
import { amountFlags } from "../resources/registry.ts";
import { invalid, messageOf } from "../support/errors.ts";
import { bigintAsText } from "../support/json-values.ts";
import { quote } from "../support/safe-text.ts";
import {
  type Amount,
  type ClaimTemplate,
  claimAlias,
  claimTemplate,
  type Holder,
  requestName,
} from "./claim-template.ts";
import { doubts, loweredLimits, misfits, notesOnAmounts, unseenRounding } from "./edit-warnings.ts";
import { claimForFleet, nodesOpenTo, type Unguaranteed, unroundedQuantity } from "./fleet.ts";
import { refuseLabelled } from "./labelled.ts";
import type { Node } from "./node-fit.ts";
import { millis, SIDES, stated } from "./pod-resources.ts";
import {
  ANNOTATION,
  amountsOf,
  type Change,
  dropIfEmpty,
  encodeSettings,
  readSettings,
  restoreAmount,
  type Setting,
  type Settings,
  stateAmount,
} from "./settings.ts";
import {
  type Container,
  containerNamed,
  containersOf,
  defaultContainer,
  lastingContainers,
  nameOf,
  type PodTemplate,
  podTemplateOf,
  type Workload,
} from "./workload.ts";

export interface Edit {
  readonly original: Workload;
  readonly workload: Workload;
  readonly changed: boolean;
  /** Absent when the pod is left with no claim of ours. */
  readonly template?: ClaimTemplate;
  readonly unguaranteed: readonly Unguaranteed[];
  readonly warnings: readonly string[];
  /** What is as it should be, and may yet surprise. */
  readonly notes: readonly string[];
}

type Annotations = Record<string, string>;

/** The pod while it is being changed. */
interface Draft {
  readonly pod: PodTemplate;
  readonly settings: Settings;
  readonly annotations: Annotations;
}

/** `nodes` are those of the cluster, if they are known. */
export function editWorkload(original: Workload, change: Change, nodes: readonly Node[] = []): Edit {
  const workload = structuredClone(original);
  const pod = podTemplateOf(workload);
  const draft: Draft = { pod, settings: readSettings(workload), annotations: { ...pod.metadata?.annotations } };
  const earlier = [...draft.settings.keys()];
  const selected = selectContainers(workload, change, draft.settings);
  const open = nodesOpenTo(pod.spec, nodes);
  applyChange(draft, selected, change);
  const notes = [...notesOnAmounts(change.amounts), ...roundUp(draft, open)];

  const holders = holdersOf(draft);
  if (pod.spec.hostNetwork && holders.some(({ amounts }) => amounts.some(({ flag }) => flag.needsPodNetwork)))
    throw invalid(`${nameOf(workload)} uses hostNetwork, so its pods have no link of their own to limit`);
  if (holders.length > 0 && !change.remove) refuseLabelled(workload);
  const {
    claim,
    unguaranteed,
    selected: classes,
  } = claimForFleet(holders, open, {
    onEveryNode: workload.kind === "DaemonSet",
    earlier: [...draft.settings.values()].flatMap((setting) => setting.selected ?? []),
  });
  for (const setting of draft.settings.values()) {
    const own = amountsOf(setting).flatMap(({ flag, deviceClass }) => (flag.isAlwaysCap ? [] : deviceClass));
    setting.selected = setting.guaranteed === undefined ? own.filter((each) => classes.includes(each)) : [];
    dropIfEmpty(setting, "selected");
  }
  const template = holders.length > 0 ? claimTemplate(workload, claim) : undefined;
  referToClaim(pod, earlier, holders, template);
  storeAnnotations(draft);

  const before = podTemplateOf(original);
  const changed = !isDeepStrictEqual(comparable(pod), comparable(before));
  const warnings = [
    ...holders.flatMap((holder) => misfits(holder, pod)),
    ...holders.flatMap((holder) => unseenRounding(holder, open)),
    ...loweredLimits(pod, before),
    ...doubts(pod, draft.settings, holders, selected, change),
  ];
  return { original, workload: changed ? workload : original, changed, template, unguaranteed, warnings, notes };
}

/** An init container that ends before the others start would hold its grant for nothing, so a wildcard passes it over. */
function selectContainers(workload: Workload, change: Change, settings: Settings): Container[] {
  const pod = podTemplateOf(workload);
  const { containers: pattern = "*" } = change;
  if (change.containers === undefined && (Object.keys(change.amounts).length > 0 || change.fromAnnotations))
    return [defaultContainer(pod)];
  const wildcard = new RegExp(`^${pattern.replace(/[^\w*]/g, "\\$&").replace(/\*+/g, ".*")}$`);
  const selected = containersOf(pod).filter((container) => {
    const lasts = lastingContainers(pod).includes(container);
    const isUndone = change.remove && settings.has(container.name);
    return container.name === pattern || (wildcard.test(container.name) && (lasts || isUndone));
  });
  if (selected.length > 0) return selected;
  const names = containersOf(pod).map(({ name }) => name);
  throw invalid(`${nameOf(workload)} has no container ${quote(pattern)}; it has ${names.join(", ")}`);
}

/** Only the amounts that the change names are written, so what someone else has done to the others stays. */
function applyChange(draft: Draft, selected: readonly Container[], change: Change): void {
  const { pod, settings } = draft;
  for (const container of containersOf(pod)) unpad(container, settings.get(container.name));
  // Those of renamed containers are undone too, or the pod would go on claiming for them.
  const gone = [...settings.keys()].filter((name) => !containerNamed(pod, name));
  for (const container of [...gone.map((name) => ({ name })), ...(change.remove ? selected : [])])
    for (const flag of amountFlags()) setAmount(draft, container, { flag, text: "0" });
  for (const wish of wishesOf(change, draft.annotations)) {
    const targets = wish.flag.ofPod ? holderForPod(draft, selected, change) : selected;
    for (const container of targets) setAmount(draft, container, wish);
  }
  for (const container of selected) {
    const setting = settings.get(container.name);
    if (!setting) continue;
    setting.align = change.align ?? setting.align;
    setting.guaranteed = change.guaranteed ?? setting.guaranteed;
  }
  for (const container of containersOf(pod)) statePages(container, settings.get(container.name));
}

/** Raises each amount that some node would round, and its request with it. A request that covers it already stays. */
function roundUp(draft: Draft, nodes: readonly Node[]): string[] {
  return containersOf(draft.pod).flatMap((container) =>
    amountsOf(draft.settings.get(container.name) ?? { amounts: {} }).flatMap((amount) => {
      const { flag, text, quantity, containerResource = "" } = amount;
      const rounded = unroundedQuantity(amount, nodes);
      if (rounded === quantity || (stated(container, "requests", containerResource) ?? 0n) >= (millis(rounded) ?? 0n))
        return [];
      setAmount(draft, container, { flag, text: text.slice(0, -quantity.length) + rounded });
      return `some nodes round ${quantity} of ${flag.name} up, so container ${container.name} claims and requests ${rounded}`;
    }),
  );
}

/** What the pod has once, such as its network, goes with a container's other grants, to be aligned with them. */
function holderForPod({ pod, settings }: Draft, selected: readonly Container[], change: Change): Container[] {
  const holders = containersOf(pod).filter(({ name }) => settings.has(name));
  const hasPodAmount = ({ name }: Container): boolean =>
    amountsOf(settings.get(name) ?? { amounts: {} }).some(({ flag }) => flag.ofPod);
  return [
    ...holders.filter(hasPodAmount),
    ...holders.filter((each) => selected.includes(each)),
    ...(change.containers === undefined ? holders : []),
    ...selected,
  ].slice(0, 1);
}

interface Wish {
  readonly flag: AmountFlag;
  readonly text: string;
  /** The value of the annotation that it replaces. */
  readonly annotated?: string;
}

/** A flag wins over an annotation. */
function wishesOf({ amounts, fromAnnotations }: Change, annotations: Annotations): Wish[] {
  return amountFlags().flatMap((flag) => {
    const key = flag.annotation ?? "";
    const annotated = fromAnnotations && key in annotations ? String(annotations[key]) : undefined;
    const typed = amounts[flag.name];
    const given = typed === undefined || typed === "0" ? typed : flag.parse(typed).text;
    const text = given ?? (annotated === undefined ? undefined : convert(flag, annotated));
    return text === undefined ? [] : { flag, text, annotated };
  });
}

function convert(flag: AmountFlag, annotated: string): string {
  try {
    return flag.parse(annotated.trim()).text;
  } catch (cause) {
    throw invalid(`cannot convert the annotation ${flag.annotation}: ${messageOf(cause)}`, { cause });
  }
}

const isPages = ({ containerResource }: Amount): boolean => containerResource?.startsWith("hugepages-") ?? false;

function setAmount({ settings, annotations }: Draft, container: Container, { flag, text, annotated }: Wish): void {
  const { name, annotation = "" } = flag;
  const setting = settings.get(container.name) ?? { amounts: {} };
  const old = amountsOf(setting).find((amount) => amount.flag === flag);
  if (old) restoreAmount(container, setting, old);
  if (text === "0") {
    const converted = setting.annotations?.[annotation];
    if (converted !== undefined) annotations[annotation] ??= converted;
    delete setting.amounts[name];
    delete setting.annotations?.[annotation];
    dropIfEmpty(setting, "annotations");
  } else {
    setting.amounts[name] = text;
    stateAmount(container, setting, { flag, ...flag.parse(text) });
    if (annotated !== undefined) {
      setting.annotations = { ...setting.annotations, [annotation]: annotated };
      delete annotations[annotation];
    }
  }
  if (Object.keys(setting.amounts).length > 0) settings.set(container.name, setting);
  else settings.delete(container.name);
}

/**
 * An agent refuses huge pages that the container does not state, and the API server takes them only beside CPU or
 * memory. A CPU request of 0 meets both, and changes neither the pod's QoS class nor its share of the CPUs.
 */
function statePages(container: Container, setting: Setting | undefined): void {
  if (!setting) return;
  const states = (resource = ""): boolean =>
    SIDES.some((side) => container.resources?.[side]?.[resource] !== undefined);
  for (const amount of amountsOf(setting).filter(isPages)) {
    if (!states(amount.containerResource)) stateAmount(container, setting, amount);
    if (states("cpu") || states("memory")) continue;
    container.resources = { ...container.resources, requests: { ...container.resources?.requests, cpu: "0" } };
    setting.padded = true;
  }
}

function unpad({ resources }: Container, setting: Setting | undefined): void {
  if (setting?.padded && millis(resources?.requests?.cpu) === 0n) delete resources?.requests?.cpu;
  delete setting?.padded;
}

/** The one that the claim is named after stays the first. */
function holdersOf({ pod, settings }: Draft): Holder[] {
  const namesClaim = ({ container }: Holder): number =>
    Number(pod.spec.resourceClaims?.some(({ name }) => name === claimAlias(container)) ?? false);
  return containersOf(pod)
    .flatMap(({ name }): Holder | [] => {
      const setting = settings.get(name);
      return setting
        ? { container: name, amounts: amountsOf(setting), align: setting.align, guaranteed: setting.guaranteed }
        : [];
    })
    .sort((a, b) => namesClaim(b) - namesClaim(a));
}

/** Replaces the pod's references to the claims of the `earlier` holders. */
function referToClaim(
  pod: PodTemplate,
  earlier: readonly string[],
  holders: readonly Holder[],
  template: ClaimTemplate | undefined,
): void {
  const aliases = earlier.map(claimAlias);
  const name = holders[0] && claimAlias(holders[0].container);
  const others = (pod.spec.resourceClaims ?? []).filter((claim) => !aliases.includes(claim.name));
  if (others.some((claim) => claim.name === name))
    throw invalid(`the pod already has a claim named ${name} that this command did not add; rename it`);
  // First, since some kubelets skip a pod's own claim after a shared one.
  pod.spec.resourceClaims = [
    ...(name ? [{ name, resourceClaimTemplateName: template?.metadata.name }] : []),
    ...others,
  ];
  dropIfEmpty(pod.spec, "resourceClaims");

  for (const container of containersOf(pod)) {
    const holder = holders.find((each) => each.container === container.name);
    const isOurs = holder !== undefined || earlier.includes(container.name);
    // Someone may have let another container share the claim.
    const claims = container.resources?.claims ?? [];
    const kept = claims.filter((claim) => !aliases.includes(claim.name) || (!isOurs && claim.name === name));
    if (!isOurs && kept.length === claims.length) continue;
    const own = holder && name ? references(name, holders, holder) : [];
    const resources = { ...container.resources, claims: [...own, ...kept] };
    for (const key of [...SIDES, "claims"] as const) dropIfEmpty(resources, key);
    container.resources = resources;
    dropIfEmpty(container, "resources");
  }
}

/** As few as possible, since server-side apply takes only one for each claim. The pod has its own amounts in any case. */
function references(name: string, holders: readonly Holder[], holder: Holder): { name: string; request?: string }[] {
  const ofContainer = ({ amounts }: Holder): Amount[] => amounts.filter(({ flag }) => !flag.ofPod);
  if (holders.every((other) => other === holder || ofContainer(other).length === 0)) return [{ name }];
  const own = ofContainer(holder);
  const amounts = own.length > 0 ? own : holder.amounts.slice(0, 1);
  return amounts.map((amount) => ({ name, request: requestName(holders, holder, amount) }));
}

function storeAnnotations({ pod, annotations, settings }: Draft): void {
  if (settings.size > 0) annotations[ANNOTATION] = encodeSettings(settings);
  else delete annotations[ANNOTATION];
  pod.metadata = { ...pod.metadata, annotations };
  dropIfEmpty(pod.metadata, "annotations");
  dropIfEmpty(pod, "metadata");
}

/** Without what makes no difference: empty mappings, which the API server adds, and the order of the pod's claims. */
function comparable(pod: PodTemplate): unknown {
  const text = JSON.stringify(pod, bigintAsText);
  return JSON.parse(text, (key, value) => {
    if (typeof value === "object" && Object.keys(value ?? {}).length === 0) return undefined;
    const isClaims = (key === "resourceClaims" || key === "claims") && Array.isArray(value);
    return isClaims ? value.map((claim) => JSON.stringify(claim)).sort() : value;
  });
}
