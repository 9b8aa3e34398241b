// From the API server's pods and claims to the frozen views that the rest of the program reads.

import type { V1Container, V1DeviceRequestAllocationResult } from "@kubernetes/client-node";
import type {
  AllocatedDevice,
  ClaimView,
  GuaranteeCondition,
  PodClaim,
  PodContainer,
  PodView,
} from "../model/cluster.ts";
import { deepFreeze } from "../support/json-values.ts";
import { DRIVER } from "../support/names.ts";
import { statusesOf } from "./pod-status.ts";
import { type Wire, type WireClaim, type WirePod, wireAmount, wireMillis } from "./wire.ts";

const EXTENDED_RESOURCES_ALIAS = "extended-resources";

export function toPodView(pod: WirePod): PodView {
  const { metadata, spec, status } = pod;
  if (!metadata.uid || !metadata.namespace || !spec) throw new Error("the pod has no UID, namespace or spec");
  const staticUid = metadata.annotations?.["kubernetes.io/config.mirror"];
  const statuses = statusesOf(pod);
  const annotations = Object.entries(metadata.annotations ?? {}).filter(([key]) => key.startsWith(`${DRIVER}/`));
  const oomKilled = statuses
    .flatMap(({ state, lastState }) => [state?.terminated, lastState?.terminated])
    .flatMap((ended) => (ended?.reason === "OOMKilled" ? (ended.containerID?.split("/").at(-1) ?? []) : []));
  return deepFreeze({
    namespace: metadata.namespace,
    name: metadata.name,
    uid: metadata.uid,
    hostNetwork: spec.hostNetwork === true,
    ...(annotations.length > 0 && { annotations: Object.fromEntries(annotations) }),
    ...(staticUid && { staticUid }),
    started: statuses.some((each) => Boolean(each.containerID || each.lastState?.terminated?.containerID)),
    ...(oomKilled.length > 0 && { oomKilled }),
    terminating: Boolean(metadata.deletionTimestamp),
    finished: status?.phase === "Succeeded" || status?.phase === "Failed",
    claims: claimsOf(pod),
    ...(spec.resources && { limits: memoryAmounts(spec.resources.limits) }),
    ...(spec.resources?.requests?.memory && { memoryRequest: wireAmount(spec.resources.requests.memory) }),
    ...cpuRequestOf(spec.resources),
    ...(spec.overhead?.memory && { memoryOverhead: wireAmount(spec.overhead.memory) }),
    containers: [
      ...(spec.initContainers ?? []).map((each) =>
        toContainer(pod, each, each.restartPolicy === "Always" ? "sidecar" : "init"),
      ),
      ...spec.containers.map((each) => toContainer(pod, each, "app")),
    ],
  });
}

export function claimsOf({ spec, status }: WirePod): PodClaim[] {
  const claims = (spec?.resourceClaims ?? []).flatMap(({ name: alias, resourceClaimName }): PodClaim[] => {
    const made = status?.resourceClaimStatuses?.find((each) => each.name === alias);
    const claimName = resourceClaimName ?? made?.resourceClaimName;
    if (claimName) return [{ alias, claimName }];
    // A status without a name means that no claim was needed, and none will come.
    return made ? [] : [{ alias }];
  });
  const claimName = status?.extendedResourceClaimStatus?.resourceClaimName;
  return claimName ? [...claims, { alias: extendedAlias(spec), claimName }] : claims;
}

/** A pod may use the usual alias for a claim of its own, and the two must not be confused. */
function extendedAlias(spec: WirePod["spec"]): string {
  let alias = EXTENDED_RESOURCES_ALIAS;
  for (let n = 2; spec?.resourceClaims?.some((claim) => claim.name === alias); n++) {
    alias = `${EXTENDED_RESOURCES_ALIAS}-${n}`;
  }
  return alias;
}

function toContainer(pod: WirePod, { name, resources }: Wire<V1Container>, role: PodContainer["role"]): PodContainer {
  const referenced = (resources?.claims ?? []).map(({ name: alias, request }) => ({
    alias,
    ...(request && { request }),
  }));
  const mapped = (pod.status?.extendedResourceClaimStatus?.requestMappings ?? [])
    .filter((mapping) => mapping.containerName === name)
    .map((mapping) => ({ alias: extendedAlias(pod.spec), request: mapping.requestName }));
  return {
    name,
    role,
    claims: [...referenced, ...mapped],
    ...cpuRequestOf(resources),
    requests: memoryAmounts(resources?.requests),
    limits: memoryAmounts(resources?.limits),
  };
}

function cpuRequestOf({ requests }: { requests?: Record<string, string> } = {}): { cpuRequest?: bigint } {
  return requests?.cpu ? { cpuRequest: wireMillis(requests.cpu) } : {};
}

function memoryAmounts(amounts: Record<string, string> = {}): Record<string, bigint> {
  return Object.fromEntries(
    Object.entries(amounts)
      .filter(([name]) => name === "memory" || name.startsWith("hugepages-"))
      .map(([name, text]) => [name, wireAmount(text)]),
  );
}

export function toClaimView(claim: WireClaim): ClaimView {
  const { metadata, status } = claim;
  if (!metadata.uid || !metadata.namespace) throw new Error("the claim has no UID or namespace");
  const owner = metadata.ownerReferences?.find(
    (each) => each.controller && each.kind === "Pod" && each.apiVersion === "v1",
  );
  const alias = metadata.annotations?.["resource.kubernetes.io/pod-claim-name"];
  const consumers = status?.reservedFor ?? [];
  const pods = consumers.filter((each) => each.resource === "pods" && !each.apiGroup);
  const [selectors, guarantees] = [selectorsByRequest(claim), guaranteeConditions(claim)];
  return deepFreeze({
    namespace: metadata.namespace,
    name: metadata.name,
    uid: metadata.uid,
    ...(owner && { ownerPodUid: owner.uid }),
    ...(alias && { alias }),
    ...(status?.allocation && {
      allocation: (status.allocation.devices?.results ?? []).map((result) => toDevice(claim, result)),
    }),
    reservedFor: pods.map(({ name, uid }) => ({ name, uid })),
    reservedForGroup: pods.length < consumers.length,
    ...(selectors.length > 0 && { selectors: Object.fromEntries(selectors) }),
    ...(guarantees.length > 0 && { guarantees }),
  });
}

function selectorsByRequest({ spec }: WireClaim): [request: string, expressions: string[]][] {
  return (spec.devices?.requests ?? [])
    .flatMap(({ name, exactly, firstAvailable = [] }) => [
      { name, selectors: exactly?.selectors },
      ...firstAvailable.map((choice) => ({ name: `${name}/${choice.name}`, selectors: choice.selectors })),
    ])
    .flatMap(({ name, selectors }) => (selectors ? [[name, selectors.map(({ cel }) => cel?.expression ?? "")]] : []));
}

function guaranteeConditions(claim: WireClaim): GuaranteeCondition[] {
  return (claim.status?.devices ?? []).flatMap(({ driver, device, shareID, conditions }) => {
    const found = conditions?.find(({ type }) => driver === DRIVER && type === "Guaranteed");
    if (!found) return [];
    return {
      device,
      ...(shareID && { shareId: shareID }),
      status: found.status,
      reason: found.reason,
      message: found.message,
    };
  });
}

function toDevice(claim: WireClaim, result: Wire<V1DeviceRequestAllocationResult>): AllocatedDevice {
  const [request = "", subrequest] = result.request.split("/");
  const asked = claim.spec.devices?.requests?.find((each) => each.name === request);
  const form = subrequest ? asked?.firstAvailable?.find((each) => each.name === subrequest) : asked?.exactly;
  const consumed = Object.entries(result.consumedCapacity ?? {});
  return {
    request,
    ...(subrequest && { subrequest }),
    className: form?.deviceClassName ?? "",
    driver: result.driver,
    pool: result.pool,
    device: result.device,
    ...(result.shareID && { shareId: result.shareID }),
    adminAccess: result.adminAccess === true,
    ...(consumed.length > 0 && {
      consumed: Object.fromEntries(consumed.map(([name, amount]) => [name, wireAmount(amount)])),
    }),
    parameters: result.driver === DRIVER ? parametersFor(claim, [request, result.request]) : [],
  };
}

function parametersFor(claim: WireClaim, names: readonly string[]): AllocatedDevice["parameters"] {
  return (claim.status?.allocation?.devices?.config ?? [])
    .filter(({ opaque }) => opaque?.driver === DRIVER)
    .filter(({ requests }) => !requests?.length || requests.some((name) => names.includes(name)))
    .map(({ source, opaque }) => ({ source: source === "FromClass" ? "class" : "claim", value: opaque?.parameters }));
}
