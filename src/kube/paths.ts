import manifest from "../../package.json" with { type: "json" };
import { invalid } from "../support/errors.ts";
import { DRIVER } from "../support/names.ts";

export type Query = Readonly<Record<string, string | undefined>>;

export const USER_AGENT = `nodealloc/${manifest.version}`;

export const DRA_API = "/apis/resource.k8s.io/v1";
export const SLICES = `${DRA_API}/resourceslices`;
export const CLAIMS = `${DRA_API}/resourceclaims`;
export const TEMPLATES = `${DRA_API}/resourceclaimtemplates`;
export const DEVICE_CLASSES = `${DRA_API}/deviceclasses`;
export const DAEMON_SETS = "/apis/apps/v1/daemonsets";
export const NODES = "/api/v1/nodes";
export const PODS = "/api/v1/pods";
export const NODE_ALLOCATION_VERSION = `${DRIVER}/v1alpha1`;
export const NODE_ALLOCATIONS = `/apis/${NODE_ALLOCATION_VERSION}/nodeallocations`;
export const ADMISSION_POLICIES = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies";
export const ADMISSION_BINDINGS = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings";

/** The path of one object in a collection. The name stays one segment, whatever it holds. */
export function objectPath(collection: string, name: string): string {
  if (/^\.{0,2}$/.test(name)) throw invalid(`${JSON.stringify(name)} is not an object's name`);
  return `${collection}/${encodeURIComponent(name)}`;
}

/** The collection of one namespace. */
export function namespaced(api: string, namespace: string, plural: string): string {
  return `${objectPath(`${api}/namespaces`, namespace)}/${plural}`;
}

export const podsIn = (namespace: string): string => namespaced("/api/v1", namespace, "pods");
export const eventsIn = (namespace: string): string => namespaced("/api/v1", namespace, "events");
export const claimsIn = (namespace: string): string => namespaced(DRA_API, namespace, "resourceclaims");
export const templatesIn = (namespace: string): string => namespaced(DRA_API, namespace, "resourceclaimtemplates");

/** A field selector that matches these values exactly. */
export function selecting(fields: Readonly<Record<string, string>>): string {
  return Object.entries(fields)
    .map(([field, value]) => `${field}=${value.replace(/[\\,=]/g, "\\$&")}`)
    .join(",");
}

export function withQuery(path: string, query: Query = {}): string {
  const pairs = Object.entries(query).filter((pair): pair is [string, string] => pair[1] !== undefined);
  return pairs.length > 0 ? `${path}?${new URLSearchParams(pairs)}` : path;
}
