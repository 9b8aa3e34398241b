// The objects that can be given a claim, as a server or a file has them.

import type { V1Container, V1LabelSelector, V1ObjectMeta, V1PodSpec, V1PodTemplateSpec } from "@kubernetes/client-node";
import type { Wire } from "../kube/wire.ts";
import { invalid } from "../support/errors.ts";
import { ALL_KINDS, apiVersionOf, typeName, type WorkloadKind } from "./kinds.ts";

export interface Manifest {
  readonly apiVersion?: string;
  readonly kind?: string;
  readonly metadata?: Wire<V1ObjectMeta>;
}

/** The kinds that take up a change of their pod template in a cluster. The others can be changed only in a file. */
export const MUTABLE_KINDS = ["Deployment", "StatefulSet", "DaemonSet", "CronJob"] as const;

export type Container = Wire<V1Container>;
export type PodSpec = Wire<V1PodSpec>;
export type PodTemplate = Wire<V1PodTemplateSpec> & { spec: PodSpec };

export interface Strategy {
  readonly type?: string;
  readonly rollingUpdate?: {
    readonly maxSurge?: number | string;
    readonly maxUnavailable?: number | string;
    readonly partition?: number;
  };
}

interface Spec {
  template?: Wire<V1PodTemplateSpec>;
  jobTemplate?: { spec?: Spec };
  readonly replicas?: number;
  readonly selector?: Wire<V1LabelSelector>;
  readonly paused?: boolean;
  readonly ordinals?: { readonly start?: number };
  readonly podManagementPolicy?: string;
  readonly strategy?: Strategy;
  readonly updateStrategy?: Strategy;
  readonly volumeClaimTemplates?: readonly Manifest[];
}

export interface Workload extends Manifest {
  readonly kind: WorkloadKind;
  readonly metadata: Wire<V1ObjectMeta>;
  readonly spec?: Spec;
}

export function isWorkload(object: Manifest): object is Workload {
  return ALL_KINDS.some((kind) => kind === object.kind && object.apiVersion === apiVersionOf(kind));
}

/** As kubectl prints it. */
export function nameOf({ kind, metadata }: Workload): string {
  return `${typeName(kind)}/${metadata?.name ?? metadata?.generateName}`;
}

/** As a JSON pointer. */
export function podTemplatePath({ kind }: Workload): string {
  return kind === "CronJob" ? "/spec/jobTemplate/spec/template" : "/spec/template";
}

export function containersOf({ spec }: { spec: PodSpec }): Container[] {
  return [...spec.containers, ...(spec.initContainers ?? [])];
}

/** Without the init containers that end before the others start. */
export function lastingContainers(pod: { spec: PodSpec }): Container[] {
  return containersOf(pod).filter((each) => pod.spec.containers.includes(each) || each.restartPolicy === "Always");
}

export function containerNamed(pod: { spec: PodSpec }, name: string | undefined): Container | undefined {
  return containersOf(pod).find((each) => each.name === name);
}

/** As `kubectl exec` picks it. Every valid pod has a container. */
export function defaultContainer(pod: PodTemplate): Container {
  const named = pod.metadata?.annotations?.["kubectl.kubernetes.io/default-container"];
  return containerNamed(pod, named) ?? pod.spec.containers[0] ?? { name: "" };
}

export function templatesNamedBy(spec: PodSpec | undefined): string[] {
  return (spec?.resourceClaims ?? []).flatMap(({ resourceClaimTemplateName }) => resourceClaimTemplateName ?? []);
}

/** A Pod is its own template. A manifest has passed no validation, so this checks what an edit relies on. */
export function podTemplateOf(workload: Workload): PodTemplate {
  const { kind, metadata, spec } = workload;
  const template = (
    kind === "Pod" ? workload : (kind === "CronJob" ? spec?.jobTemplate?.spec : spec)?.template
  ) as PodTemplate;
  const isNamedList = (list: unknown): boolean =>
    Array.isArray(list) && list.every((each) => typeof each?.name === "string");
  const isMapping = (value: unknown): boolean => typeof (value ?? {}) === "object" && !Array.isArray(value);
  const { containers, initContainers, resourceClaims } = template?.spec ?? {};
  const isValid =
    isNamedList(containers) &&
    containers.length > 0 &&
    [initContainers, resourceClaims].every((list) => isNamedList(list ?? [])) &&
    containersOf(template).every(({ resources }) => isNamedList(resources?.claims ?? []));
  if (typeof (metadata?.name ?? metadata?.generateName) !== "string")
    throw invalid(`a ${kind} has no metadata.name, or one that needs quotes`);
  if (!isValid) throw invalid(`the containers and claims of ${nameOf(workload)} must be lists of named entries`);
  const resources = containersOf(template).flatMap(({ resources }) => [
    resources,
    resources?.requests,
    resources?.limits,
  ]);
  if (![template.metadata, template.metadata?.annotations, ...resources].every(isMapping))
    throw invalid(`the annotations and resources of ${nameOf(workload)} must be mappings`);
  return template;
}
