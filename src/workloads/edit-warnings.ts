// What to tell the user about an edit, where its amounts and its containers' resources part.
import { amountFlags } from "../resources/registry.ts";
import type { Holder } from "./claim-template.ts";
import { devicesOfClass, type Node } from "./node-fit.ts";
import { millis, ONE, SIDES, stated } from "./pod-resources.ts";
import type { Change, Settings } from "./settings.ts";
import { type Container, containerNamed, containersOf, type PodTemplate, templatesNamedBy } from "./workload.ts";

/** Of the amounts as they were typed. */
export function notesOnAmounts(amounts: Readonly<Record<string, string>>): string[] {
  return amountFlags().flatMap((flag) => {
    const typed = amounts[flag.name] ?? "0";
    if (typed === "0") return [];
    if (flag.isAlwaysCap) return `a grant of ${flag.name} is a cap on every node, and no guarantee`;
    const { quantity, containerResource } = flag.parse(typed);
    const isRounded = containerResource && (millis(typed) ?? millis(quantity)) !== millis(quantity);
    return isRounded ? `--${flag.name} ${typed} is rounded up to ${quantity}, for the grant and the request` : [];
  });
}

/** Most machines have two threads in a core, and CPUs are granted in whole cores. */
export function unseenRounding({ container, amounts }: Holder, nodes: readonly Node[]): string[] {
  return amounts.flatMap(({ containerResource, deviceClass, flag, quantity }) => {
    const count = (millis(quantity) ?? 0n) / ONE;
    const isSeen = nodes.some((node) => devicesOfClass(node, deviceClass).length > 0);
    return containerResource === "cpu" && count % 2n === 1n && !isSeen
      ? `a node with two threads per core would grant container ${container} ${count + 1n} CPUs, and refuse the pod ` +
          `for requesting ${count}; for such nodes give --${flag.name} ${count + 1n}`
      : [];
  });
}

/** Where a container's resources and its grants disagree. */
export function misfits({ container: name, amounts }: Holder, pod: PodTemplate): string[] {
  const now = containerNamed(pod, name) ?? { name };
  return amounts.flatMap(({ containerResource: key, quantity, flag }) => {
    if (!key) return [];
    const granted = millis(quantity) ?? 0n;
    const side = SIDES.find((each) => (stated(now, each, key) ?? granted) !== granted);
    if (!side) return [];
    const value = now.resources?.[side]?.[key] ?? now.resources?.limits?.[key];
    return `container ${name} has ${side}.${key} of ${value}, but its grant is ${quantity}; --${flag.name} sets both`;
  });
}

/** Taking a grant away does this too, when it puts back a lower limit. */
export function loweredLimits(pod: PodTemplate, before: PodTemplate): string[] {
  return containersOf(pod).flatMap(({ name, resources }) => {
    const { requests, limits } = containerNamed(before, name)?.resources ?? {};
    const [had, limit] = [limits?.memory ?? requests?.memory, resources?.limits?.memory];
    const [most = 0n, allowed = most] = [had, limit].map(millis);
    return most > allowed ? `container ${name} could use ${had} of memory, and will be killed above ${limit}` : [];
  });
}

/** What the user may not have meant. */
export function doubts(
  pod: PodTemplate,
  settings: Settings,
  holders: readonly Holder[],
  selected: readonly Container[],
  change: Change,
): string[] {
  const flags = [...new Set(holders.flatMap(({ amounts }) => amounts.map(({ flag }) => flag)))];
  const isPerContainer = flags.some(({ name, ofPod }) => !ofPod && (change.amounts[name] ?? "0") !== "0");
  const annotations = pod.metadata?.annotations ?? {};
  const rivals = flags.flatMap(({ annotation = "" }) => (annotation in annotations ? annotation : []));
  const names = (containers: readonly Container[]): string => containers.map(({ name }) => name).join(", ");
  const repeating = containersOf(pod).filter(({ resources }) => {
    const claims = resources?.claims ?? [];
    return new Set(claims.map(({ name }) => name)).size < claims.length;
  });
  return [
    isPerContainer &&
      change.containers === undefined &&
      pod.spec.containers.length > 1 &&
      `of the containers ${names(pod.spec.containers)}, only ${names(selected)} gets these amounts; -c chooses others`,
    rivals.length > 0 &&
      `the pod still has ${rivals.join(" and ")}, which limits it too; --from-annotations removes it`,
    change.fromAnnotations === true &&
      ![...settings.values()].some((setting) => setting.annotations) &&
      "the pod template has no annotation to convert",
    holders.length > 0 &&
      templatesNamedBy(pod.spec).length > 1 &&
      "the pod has another claim template too, and kube-controller-manager can keep a pod with several waiting",
    holders.length > 1 &&
      repeating.length > 0 &&
      `server-side apply will refuse this pod, because several requests of one claim are listed by ${names(repeating)}`,
  ].filter((warning) => warning !== false);
}
