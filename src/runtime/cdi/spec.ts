import { CDI_KIND, type ClaimInfo, cdiDeviceName, type Grant, requestsOf } from "../../model/claim-info.ts";
import type { GrantMount } from "../../model/enforcer.ts";
import { markerPath } from "./gates.ts";

// The lowest version that allows a device's `hostPath`, and a device name that starts with a digit.
const CDI_VERSION = "0.5.0";

export const GRANT_MOUNT_OPTIONS: readonly string[] = ["bind", "ro", "nosuid", "nodev", "noexec"];

export interface SpecInput {
  readonly claim: ClaimInfo;
  readonly mounts: readonly GrantMount[];
  /** The agent's gate link. Without it the spec has neither gate. */
  readonly gateLink: string | undefined;
  grantFile(request: string): string;
}

/** One spec for a claim, with one device for each request. */
export function renderSpec({ claim, mounts, gateLink, grantFile }: SpecInput): string {
  const devices = requestsOf(claim).map((request) => ({
    name: cdiDeviceName(claim.uid, request),
    containerEdits: {
      env: grantVariables(claim, request),
      // With no type or numbers given, the runtime has to look the host path up.
      deviceNodes: gateLink ? [{ path: "/dev/null", hostPath: `${gateLink}/null`, fileMode: 0o666 }] : undefined,
      mounts: [
        {
          hostPath: gateLink ? markerPath({ claimUid: claim.uid, request }) : grantFile(request),
          containerPath: grantContainerPath(claim, request),
          options: GRANT_MOUNT_OPTIONS,
        },
        ...mounts
          .filter((mount) => mount.request === request)
          .map(({ hostPath, containerPath }) => ({
            hostPath,
            containerPath,
            options: ["bind", "rw", "nosuid", "nodev"],
          })),
      ],
    },
  }));
  return `${JSON.stringify({ cdiVersion: CDI_VERSION, kind: CDI_KIND, devices })}\n`;
}

function grantsOf(claim: ClaimInfo, request: string): Grant[] {
  return claim.grants.filter((grant) => grant.request === request);
}

function byName<T>(record: Readonly<Record<string, T>>): [string, string][] {
  return Object.keys(record)
    .sort()
    .map((key) => [key, String(record[key])]);
}

function variablePart(name: string): string {
  return name
    .replace(/([a-z0-9])([A-Z])/g, "$1_$2")
    .replace(/[^A-Za-z0-9]/g, "_")
    .toUpperCase();
}

/** `NAME=value` entries. With several grants a value is a comma-separated list, one place for each grant. */
function grantVariables(claim: ClaimInfo, request: string): string[] {
  const prefix = `NODEALLOC_${variablePart(claim.alias)}_${variablePart(request)}`;
  const rows = grantsOf(claim, request).map(
    (grant) => new Map([["device", grant.device], ...byName(grant.amounts), ...byName(grant.details)]),
  );
  const fields = new Set(rows.flatMap((row) => [...row.keys()]));
  return [...fields].map(
    (field) => `${prefix}_${variablePart(field)}=${rows.map((row) => row.get(field) ?? "").join(",")}`,
  );
}

function grantContainerPath(claim: ClaimInfo, request: string): string {
  return `/run/nodealloc/${claim.alias}/${request}.json`;
}

/** Amounts are decimal strings, since many JSON readers round large numbers. */
export function grantDocument(claim: ClaimInfo, request: string): string {
  const document = {
    version: 1,
    claim: { namespace: claim.namespace, name: claim.name, uid: claim.uid },
    request,
    grants: grantsOf(claim, request).map((grant) => ({
      resource: grant.resource,
      className: grant.className,
      subrequest: grant.subrequest,
      device: grant.device,
      adminAccess: grant.adminAccess,
      amounts: Object.fromEntries(byName(grant.amounts)),
      details: Object.fromEntries(byName(grant.details)),
    })),
  };
  return `${JSON.stringify(document, null, 2)}\n`;
}
