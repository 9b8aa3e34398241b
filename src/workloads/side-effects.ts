// What can go wrong with a change although its new pods are admitted and fit.
import { isReady } from "../kube/pod-status.ts";
import type { WirePod } from "../kube/wire.ts";
import { sum } from "../support/arithmetic.ts";
import { listSome } from "../support/short-list.ts";
import type { Autoscaler, ClusterReader } from "./cluster-reader.ts";
import type { Edit } from "./edit.ts";
import { LABEL_ADVICE } from "./labelled.ts";
import { isStuck } from "./leftovers.ts";
import { formatMillis, millis, stated } from "./pod-resources.ts";
import { readSettings } from "./settings.ts";
import {
  containerNamed,
  lastingContainers,
  type PodSpec,
  type PodTemplate,
  podTemplateOf,
  type Workload,
} from "./workload.ts";

/** The containers that use more memory now than their limit in `next`, the pod as it would be admitted, or may. */
export async function outgrownLimits(
  reader: ClusterReader,
  workload: Workload,
  next: PodTemplate,
  pods: readonly WirePod[],
): Promise<Record<"obstacles" | "warnings", string[]>> {
  const limitIn = (spec: PodSpec | undefined, name: string): bigint | undefined =>
    spec && millis(containerNamed({ spec }, name)?.resources?.limits?.memory);
  const lowered = lastingContainers(next).flatMap(({ name }) => {
    const limit = limitIn(next.spec, name);
    return limit && pods.some(({ spec }) => (limitIn(spec, name) ?? limit + 1n) > limit) ? { name, limit } : [];
  });
  if (lowered.length === 0) return { obstacles: [], warnings: [] };
  const own = new Set(pods.map(({ metadata }) => metadata.name));
  const readings = (await reader.usage(workload))
    .filter(({ metadata }) => own.has(metadata.name))
    .flatMap(({ metadata, containers }) =>
      (containers ?? []).map(({ name, usage }) => ({ pod: metadata.name, name, used: millis(usage?.memory) ?? 0n })),
    )
    .sort((a, b) => Number(b.used - a.used));
  const obstacles = lowered.flatMap(({ name, limit }) => {
    const most = readings.find((each) => each.name === name);
    return most && most.used > limit
      ? `container ${name} of ${most.pod} uses ${formatMillis("memory", most.used)} of memory now, and its limit ` +
          `would be ${formatMillis("memory", limit)}`
      : [];
  });
  const warnings = lowered
    .filter(({ name }) => !readings.some((each) => each.name === name))
    .map(
      ({ name, limit }) =>
        `\`kubectl top\` cannot tell whether container ${name} fits in its new limit of ${formatMillis("memory", limit)}; ` +
        "`kubectl nodealloc usage --all-pods` shows the memory that its pods use",
    );
  return { obstacles, warnings };
}

/** A target of utilization is a share of the request, so it moves with the request. */
export function movedThresholds({ original, workload }: Edit, autoscalers: readonly Autoscaler[]): string[] {
  const isOwn = ({ spec }: Autoscaler): boolean =>
    spec?.scaleTargetRef?.kind === workload.kind && spec.scaleTargetRef.name === workload.metadata.name;
  return autoscalers.filter(isOwn).flatMap(({ metadata, spec }) =>
    (spec?.metrics ?? []).flatMap(({ resource, containerResource }) => {
      const { name = "", target } = containerResource ?? resource ?? {};
      const percent = target?.averageUtilization;
      if (!Number.isInteger(percent)) return [];
      const [before = 0n, after = 0n] = [original, workload].map((each) => {
        const pod = podTemplateOf(each);
        const counted = lastingContainers(pod).filter(
          (container) => !containerResource || container.name === containerResource.container,
        );
        const ofPod = containerResource ? undefined : millis(pod.spec.resources?.requests?.[name]);
        return (
          ((ofPod ?? sum(counted.map((container) => stated(container, "requests", name) ?? 0n))) *
            BigInt(percent ?? 0)) /
          100n
        );
      });
      const format = (value: bigint): string => (value > 0n ? formatMillis(name, value) : "the namespace's default");
      return before === after
        ? []
        : `the HorizontalPodAutoscaler ${metadata?.name} aims at ${percent}% of the ${name} request, which would move from ` +
            `${format(before)} to ${format(after)}; give it an averageValue as its target`;
    }),
  );
}

/** A guarantee that the pods have is not given up unasked. */
export function lostGuarantees({ original, unguaranteed }: Edit): string[] {
  const had = [...readSettings(original).values()].flatMap(({ selected = [] }) => selected);
  return unguaranteed
    .filter(({ deviceClass }) => had.includes(deviceClass))
    .map(
      ({ amount }) => `its claim would no longer insist on a guarantee of ${amount}; --guaranteed goes on insisting`,
    );
}

/** An owner that is no controller may be there only so that the workload is deleted with it. */
export function owners({ metadata }: Workload, areControllers: boolean): string[] {
  const effect = areControllers ? "is likely to undo this and restart the pods twice" : "may undo this, if it has one";
  return (metadata.ownerReferences ?? [])
    .filter(({ controller = false }) => controller === areControllers)
    .map(({ kind, name }) => `it belongs to the ${kind} ${name}, whose operator ${effect}. ${LABEL_ADVICE}`);
}

/** Such a tool may or may not put back what is in its repository. */
export function gitOps({ metadata }: Workload): string[] {
  const keys = Object.keys({ ...metadata.labels, ...metadata.annotations });
  const mark = keys.find((key) =>
    /^(argocd\.argoproj\.io\/(tracking-id|instance)|\w+\.toolkit\.fluxcd\.io\/name)$/.test(key),
  );
  return mark ? [`it is marked with ${mark}, so its next sync may undo this; change its manifest with --local`] : [];
}

/** What keeps the controller from replacing the pods, though they would fit. */
export function delays(workload: Workload, pods: readonly WirePod[]): string[] {
  const { kind, spec } = workload;
  const { type, rollingUpdate } = spec?.updateStrategy ?? {};
  const unready = kind === "StatefulSet" ? pods.filter((pod) => !isReady(pod) && !isStuck(workload, pod)) : [];
  const names = listSome(unready.map(({ metadata }) => metadata.name));
  return [
    spec?.paused && "it is paused, so its pods change only after `kubectl rollout resume`",
    type === "OnDelete" && "its update strategy is OnDelete, so each pod changes only when you delete it",
    rollingUpdate?.partition && `its partition keeps the pods below ordinal ${rollingUpdate.partition} as they are`,
    unready.length > 0 &&
      (spec?.podManagementPolicy === "Parallel"
        ? `${names} is not ready, and the rollout may stop another pod meanwhile`
        : `the rollout waits until ${names} is ready or deleted`),
  ].filter((each) => typeof each === "string");
}
