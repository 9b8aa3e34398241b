import type { ClaimInfo, ContainerUse, Grant } from "../../model/claim-info.ts";
import type { PodView } from "../../model/cluster.ts";
import type { Allocations } from "../../model/resource.ts";
import { parseQuantity } from "../../support/quantity.ts";

interface ContainerOptions {
  readonly role?: ContainerUse["role"];
  readonly requests?: readonly string[];
  readonly limits?: Readonly<Record<string, string>>;
  readonly memoryRequest?: string;
  readonly cpuRequest?: bigint;
}

/** By default an app container that references the request `main`. */
export function container(
  name: string,
  { role = "app", requests = ["main"], limits = {}, memoryRequest, cpuRequest }: ContainerOptions = {},
): ContainerUse {
  const bytes = Object.entries(limits).map(([key, text]) => [key, parseQuantity(text)]);
  return {
    name,
    role,
    requests,
    limits: Object.fromEntries(bytes),
    ...(memoryRequest && { memoryRequest: parseQuantity(memoryRequest) }),
    ...(cpuRequest && { cpuRequest }),
  };
}

/** A claim of the pod named `pod`, whose UID is `<pod>-uid`. */
export function claim(name: string, grants: readonly Grant[], containers = [container("app")], pod = name): ClaimInfo {
  const pods = [{ uid: `${pod}-uid`, name: pod, hostNetwork: false, containers }];
  return { namespace: "default", name, uid: `${name}-claim-uid`, alias: name, grants, pods };
}

export function podView(name: string, containers = [container("app")], started = true): PodView {
  return {
    namespace: "default",
    name,
    uid: `${name}-uid`,
    hostNetwork: false,
    started,
    terminating: false,
    finished: false,
    claims: [],
    containers: containers.map(({ name, role, limits, cpuRequest }) => ({
      name,
      role,
      cpuRequest,
      claims: [],
      requests: limits,
      limits,
    })),
  };
}

export function allocations(claims: readonly ClaimInfo[] = [], pods: readonly PodView[] = []): Allocations {
  return {
    claims: () => claims,
    claimsOn: (device) => claims.filter(({ grants }) => grants.some((held) => held.device === device)),
    pods: () => pods,
  };
}
