// The one ResourceClaimTemplate of a pod. With several, kube-controller-manager can keep a pod waiting for ever.

import type { AmountFlag, Asked } from "../model/amount-flag.ts";
import { GUARANTEED, NUMA_NODE } from "../model/device.ts";
import { digest } from "../support/digest.ts";
import { DRIVER } from "../support/names.ts";
import type { Manifest, Workload } from "./workload.ts";

export type Amount = Asked & {
  readonly flag: AmountFlag;
  /** The name of its request, where the caller has fixed that already. */
  readonly request?: string;
  /** In CEL, what else its device must meet. */
  readonly selector?: string;
};

/** What one container is to be granted. */
export interface Holder {
  readonly container: string;
  readonly amounts: readonly Amount[];
  /** Whether its devices must share a NUMA node. By default, those do that are known to have one. */
  readonly align?: boolean;
  /** Whether its devices must guarantee their grants. By default, those must that some node can. */
  readonly guaranteed?: boolean;
}

export interface Request {
  readonly name: string;
  readonly exactly: {
    readonly deviceClassName: string;
    readonly selectors?: readonly { readonly cel: { readonly expression: string } }[];
    readonly capacity: { readonly requests: Record<string, string> };
  };
}

type Subrequest = Request["exactly"] & { readonly name: string };

/** Takes a device on the NUMA node of the others, or else one that has no NUMA node. */
interface AlignedIfPossible {
  readonly name: string;
  readonly firstAvailable: readonly [aligned: Subrequest, withoutNumaNode: Subrequest];
}

export interface DeviceClaim {
  readonly requests: readonly (Request | AlignedIfPossible)[];
  readonly constraints?: readonly { readonly matchAttribute: string; readonly requests: readonly string[] }[];
}

export interface ClaimTemplate extends Manifest {
  readonly metadata: NonNullable<Manifest["metadata"]> & { readonly name: string };
  readonly spec: { readonly spec: { readonly devices: DeviceClaim } };
}

/** An older agent's devices lack the attribute, and an error in CEL would keep the pod off every node. */
export const GUARANTEE_SELECTOR = `device.attributes["${DRIVER}"].?${GUARANTEED}.orValue(false)`;

/** Whether a request takes only devices that guarantee their grants. */
export const insists = ({ exactly }: Request): boolean =>
  exactly.selectors?.some(({ cel }) => cel.expression === GUARANTEE_SELECTOR) ?? false;

/** What the claim asks for, whichever NUMA nodes its devices are on. */
export function plainRequests({ requests }: DeviceClaim): Request[] {
  return requests.map((each) => ("exactly" in each ? each : { name: each.name, exactly: each.firstAvailable[0] }));
}

export const CREATED_BY = "app.kubernetes.io/created-by";
export const FIELD_MANAGER = "kubectl-nodealloc";

/** A DNS label made of a container's name and a suffix. */
function suffixed(container: string, suffix: string): string {
  const room = 62 - suffix.length;
  return `${container.length > room ? container.slice(0, room - 6) + digest(container, 6) : container}-${suffix}`;
}

/** The name by which a pod knows the claim whose first holder is this container. */
export function claimAlias(container: string): string {
  return suffixed(container, "grant");
}

/** Programs find their grants under these names, so the first holder's do not change when others join it. */
export function requestName(holders: readonly Holder[], holder: Holder, { flag, request }: Amount): string {
  return request ?? (holder === holders[0] ? flag.deviceType : suffixed(holder.container, flag.deviceType));
}

/** How many of the devices that a request can get have a NUMA node. */
export type NumaCoverage = "all" | "some" | "none";

/** What a holder says itself goes before the `guaranteed` classes and `numaCoverage`. `claimForFleet` chooses both. */
export function deviceClaim(
  holders: readonly Holder[],
  guaranteed: readonly string[],
  numaCoverage: (request: Request) => NumaCoverage,
): DeviceClaim {
  const parts = holders.map((holder): DeviceClaim => {
    const requests = new Map<string, Request>();
    for (const amount of holder.amounts) {
      const { flag, deviceClass, quantity, selector } = amount;
      const name = requestName(holders, holder, amount);
      const begun = requests.get(name);
      const selects =
        (begun && insists(begun)) || (!flag.isAlwaysCap && (holder.guaranteed ?? guaranteed.includes(deviceClass)));
      const exactly = {
        deviceClassName: deviceClass,
        ...(selects && { selectors: [{ cel: { expression: GUARANTEE_SELECTOR } }] }),
        capacity: { requests: { ...begun?.exactly.capacity.requests, [flag.capacity]: quantity } },
      };
      requests.set(name, { name, exactly: selector ? withSelector(exactly, selector) : exactly });
    }
    if (holder.align === false) return { requests: [...requests.values()] };
    return onOneNumaNode([...requests.values()], holder.align ? () => "all" : numaCoverage);
  });
  const constraints = parts.flatMap((part) => part.constraints ?? []);
  return { requests: parts.flatMap((part) => part.requests), ...(constraints.length > 0 && { constraints }) };
}

function withSelector(exactly: Request["exactly"], expression: string): Request["exactly"] {
  return { ...exactly, selectors: [...(exactly.selectors ?? []), { cel: { expression } }] };
}

const [NUMA_DOMAIN, NUMA_NAME] = NUMA_NODE.split("/");
const LACKS_NUMA_NODE = `!has(device.attributes["${NUMA_DOMAIN}"].${NUMA_NAME})`;

/** How a constraint names a request that it binds only if the device has a NUMA node. */
export const alignedSubrequest = (request: string): string => `${request}/aligned`;

/**
 * A device without a NUMA node never meets the constraint. So where only some devices of a request have one, as the NICs
 * of a mixed fleet, the request takes either one that is aligned or one that has none.
 */
function onOneNumaNode(requests: readonly Request[], numaCoverage: (request: Request) => NumaCoverage): DeviceClaim {
  const aligned = requests.filter((request) => numaCoverage(request) !== "none");
  if (aligned.length < 2) return { requests };
  const mixed = aligned.filter((request) => numaCoverage(request) === "some");
  const alternatives = ({ name, exactly }: Request): AlignedIfPossible => ({
    name,
    firstAvailable: [
      { name: "aligned", ...exactly },
      { name: "no-numa-node", ...withSelector(exactly, LACKS_NUMA_NODE) },
    ],
  });
  const names = aligned.map((request) => (mixed.includes(request) ? alignedSubrequest(request.name) : request.name));
  return {
    requests: requests.map((request) => (mixed.includes(request) ? alternatives(request) : request)),
    constraints: [{ matchAttribute: NUMA_NODE, requests: names }],
  };
}

/** Its pods' claims are named after the pod, so the template's name may be as long as any. */
const prefixOf = ({ metadata: { name, generateName = "" } }: Workload): string =>
  (name ?? generateName.replace(/-+$/, "")).slice(0, 240).replace(/\.$/, "");

/** Helm and Argo CD wait for a hook before they make other objects, so its template must be a hook that comes first. */
function hookAnnotations({ metadata: { annotations } }: Workload): Record<string, string> {
  const keys = ["helm.sh/hook", "argocd.argoproj.io/hook", "argocd.argoproj.io/sync-wave"];
  const copied = Object.fromEntries(Object.entries(annotations ?? {}).filter(([key]) => keys.includes(key)));
  const weight = (Number(annotations?.["helm.sh/hook-weight"]) || 0) - 1;
  return { ...copied, ...(copied["helm.sh/hook"] && { "helm.sh/hook-weight": String(weight) }) };
}

/** A template cannot be changed, so other content gets another name, and the old one stays for a rollback. */
export function claimTemplate(workload: Workload, devices: DeviceClaim): ClaimTemplate {
  const spec = { spec: { devices } };
  const { namespace } = workload.metadata;
  const annotations = hookAnnotations(workload);
  return {
    apiVersion: "resource.k8s.io/v1",
    kind: "ResourceClaimTemplate",
    metadata: {
      name: `${prefixOf(workload)}-${digest(JSON.stringify([workload.kind, spec]), 10)}`,
      ...(namespace && { namespace }),
      labels: { [CREATED_BY]: FIELD_MANAGER },
      ...(Object.keys(annotations).length > 0 && { annotations }),
    },
    spec,
  };
}

/** Whether `set` wrote this template for a workload of that name. */
export function isTemplateOf({ metadata }: Manifest, workload: Workload): boolean {
  return (
    metadata?.labels?.[CREATED_BY] === FIELD_MANAGER &&
    metadata.namespace === workload.metadata.namespace &&
    metadata.name?.replace(/-\w{10}$/, "") === prefixOf(workload)
  );
}
