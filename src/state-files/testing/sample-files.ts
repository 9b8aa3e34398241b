// For tests: files of every generation, made from JSON text by the product's own writer.

import { LAYOUTS } from "../read.ts";
import type { StateKind } from "../reading.ts";

const CLAIM_UID = "3f1c9a52-7b1e-4c60-9d34-5a8e2f6b7c01";
const identity = {
  ClaimUID: CLAIM_UID,
  ClaimName: "trainer-widget",
  Namespace: "ml",
  PodUIDs: { "9b2d4e61-0c3a-4f7b-8e15-6d7a1c2b3e02": {} },
};
const cdiId = `widget.example.com/widget=${CLAIM_UID}-widget-0`;
const old = { DriverName: "widget.example.com", ClassName: "widgets", ...identity };
const CDIDevices = { "widget.example.com": [cdiId] };
const handle = { driverName: "widget.example.com", data: "slot <0>" };
const structuredData = {
  vendorClaimParameters: { mode: "fäst", count: 2 },
  nodeName: "node-a",
  results: [{ namedResources: { name: "widget-0" } }],
};
const device = { PoolName: "node-a", DeviceName: "widget-0", RequestNames: ["widget"], CDIDeviceIDs: [cdiId] };
const withDevice = (stored: object): object => ({
  ...identity,
  DriverState: { "widget.example.com": { Devices: [stored] } },
});

const CLAIMS = {
  "1.27": { ...old, CDIDevices },
  "1.28": { ...old, ResourceHandles: [handle], CDIDevices },
  "1.30": { ...old, ResourceHandles: [{ ...handle, structuredData }], CDIDevices },
  "1.31": withDevice(device),
  "1.32": withDevice(device),
  "1.35": withDevice({ ...device, ShareID: "5e7f8a90-1b2c-4d3e-8f40-a1b2c3d4e503" }),
};

/** A file with valid checksums. `content` is its JSON, or for a wrapped generation, the JSON inside. */
export function signedFile(kind: StateKind, generation: string, content: object | string): string {
  const layout = LAYOUTS[kind].find((each) => each.generation === generation);
  if (!layout) throw new RangeError(`there is no ${kind} generation ${generation}`);
  const json = typeof content === "string" ? content : JSON.stringify(content);
  return layout.write(layout.open(layout.wrapping === "struct" ? json : JSON.stringify({ data: json })).value);
}

/** A `dra_manager_state` with one prepared claim. */
export function sampleDraFile(generation: keyof typeof CLAIMS): string {
  const claims = [CLAIMS[generation]];
  const envelope = {
    kind: "DRACheckpoint",
    apiVersion: "checkpoint.dra.kubelet.k8s.io/v1",
    ClaimInfoStateList: claims,
  };
  return signedFile("dra", generation, generation < "1.32" ? { version: "v1", entries: claims } : envelope);
}
