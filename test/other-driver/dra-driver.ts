// A second DRA driver, independent of nodealloc, that runs in the test's own process and misbehaves on request.
import { mkdir, rename, rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { field, type Message, serve } from "./wire.ts";

/** Also the name of its DeviceClass. */
export const OTHER_DRIVER = "widget.example.com";

const CDI_KIND = `${OTHER_DRIVER}/widget`;
const DRA_SERVICE = "/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin";
const REGISTRATION = "/pluginregistration.Registration";

export type Fault = "failPrepare" | "hangPrepare" | "refuseUnprepare" | "returnNoDevices";

interface Claim {
  readonly namespace: string;
  readonly uid: string;
  readonly name: string;
}

interface Result {
  readonly driver: string;
  readonly pool: string;
  readonly device: string;
  readonly request: string;
}

export interface OtherDriverOptions {
  readonly kubeletDir: string;
  readonly cdiDir: string;
  /** Reads a ResourceClaim from the API server. */
  readClaim(
    namespace: string,
    name: string,
  ): Promise<{ status?: { allocation?: { devices?: { results?: Result[] } } } }>;
}

export interface OtherDriver {
  /** By claim name, or by the start of one, as a claim made from a template starts with its pod's name. */
  readonly faults: Map<string, Fault>;
  /** Every call so far, such as `prepare ns/name`. */
  readonly calls: string[];
  /** How often kubelet has confirmed the registration. */
  registrations(): number;
  stop(): Promise<void>;
}

/** Its DeviceClass, and a slice of exclusive devices `widget-0`, ... Kubelet deletes the slice each time it starts. */
export function otherDriverManifests(nodeName: string, deviceCount: number): object[] {
  const apiVersion = "resource.k8s.io/v1";
  const devices = Array.from({ length: deviceCount }, (_, index) => ({
    name: `widget-${index}`,
    attributes: { index: { int: index } },
    capacity: { memory: { value: "16Gi" } },
  }));
  return [
    {
      apiVersion,
      kind: "DeviceClass",
      metadata: { name: OTHER_DRIVER },
      spec: { selectors: [{ cel: { expression: `device.driver == "${OTHER_DRIVER}"` } }] },
    },
    {
      apiVersion,
      kind: "ResourceSlice",
      metadata: { name: `${nodeName}-widgets` },
      spec: { driver: OTHER_DRIVER, nodeName, pool: { name: nodeName, generation: 1, resourceSliceCount: 1 }, devices },
    },
  ];
}

/** Resolves once kubelet has registered it. A container gets `WIDGET_<index>=<claim UID>` for each of its devices. */
export async function startOtherDriver({ kubeletDir, cdiDir, readClaim }: OtherDriverOptions): Promise<OtherDriver> {
  const faults = new Map<string, Fault>();
  const calls: string[] = [];
  const faultOf = (claim: Claim) => [...faults].find(([prefix]) => claim.name.startsWith(prefix))?.[1];
  const specPath = (claim: Claim) => join(cdiDir, `${OTHER_DRIVER}-${claim.uid}.json`);

  async function prepare(claim: Claim): Promise<Message> {
    calls.push(`prepare ${claim.namespace}/${claim.name}`);
    const fault = faultOf(claim);
    if (fault === "failPrepare") return [[2, "the widget was told to fail"]];
    if (fault === "hangPrepare") return new Promise(() => {});
    if (fault === "returnNoDevices") return [];
    const { status } = await readClaim(claim.namespace, claim.name);
    const results = (status?.allocation?.devices?.results ?? []).filter((result) => result.driver === OTHER_DRIVER);
    const devices = results.map(({ device }) => ({
      name: `${claim.uid}-${device}`,
      containerEdits: { env: [`${device.toUpperCase().replace("-", "_")}=${claim.uid}`] },
    }));
    await writeFile(`${specPath(claim)}.tmp`, JSON.stringify({ cdiVersion: "0.5.0", kind: CDI_KIND, devices }));
    await rename(`${specPath(claim)}.tmp`, specPath(claim));
    return results.map(({ request, pool, device }) => [
      1,
      [
        [1, request.replace(/\/.*/, "")],
        [2, pool],
        [3, device],
        [4, `${CDI_KIND}=${claim.uid}-${device}`],
      ],
    ]);
  }

  async function unprepare(claim: Claim): Promise<Message> {
    calls.push(`unprepare ${claim.namespace}/${claim.name}`);
    if (faultOf(claim) === "refuseUnprepare") return [[1, "the widget was told to refuse"]];
    await rm(specPath(claim), { force: true });
    return [];
  }

  let registrations = 0;
  let onRegistered: (error: string) => void = () => {};
  const registered = new Promise<string>((resolve) => {
    onRegistered = resolve;
  });
  await mkdir(cdiDir, { recursive: true });
  // With no endpoint in its reply, kubelet makes the DRA calls on the registration socket.
  const stop = await serve(join(kubeletDir, "plugins_registry", "widget.sock"), {
    unary: {
      [`${REGISTRATION}/GetInfo`]: () => [
        [1, "DRAPlugin"],
        [2, OTHER_DRIVER],
        [4, "v1.DRAPlugin"],
      ],
      [`${REGISTRATION}/NotifyRegistrationStatus`]: (request) => {
        const error = field(request, 2).join();
        if (!error) registrations++;
        onRegistered(error);
        return [];
      },
      [`${DRA_SERVICE}/NodePrepareResources`]: (request) => answerEach(request, prepare),
      [`${DRA_SERVICE}/NodeUnprepareResources`]: (request) => answerEach(request, unprepare),
    },
  });
  const refusal = await registered;
  if (refusal) {
    await stop();
    throw new Error(`kubelet refused ${OTHER_DRIVER}: ${refusal}`);
  }
  return { faults, calls, registrations: () => registrations, stop };
}

/** Both calls take a list of claims, and return a map from UID to result. */
function answerEach(request: Buffer, answer: (claim: Claim) => Promise<Message>): Promise<Message> {
  return Promise.all(
    field(request, 1).map(async (bytes): Promise<Message[number]> => {
      const text = (number: number) => field(bytes, number).join();
      const claim = { namespace: text(1), uid: text(2), name: text(3) };
      return [
        1,
        [
          [1, claim.uid],
          [2, await answer(claim)],
        ],
      ];
    }),
  );
}
