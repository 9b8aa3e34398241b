import { readingOf } from "../../state-files/read.ts";
import type { CpuState, DraState, MemoryState, NetworkState, State } from "../../state-files/reading.ts";
import { qualifiedName } from "../../support/names.ts";
import { formatBytes } from "../../support/quantity.ts";
import { openInput } from "./input.ts";
import { inspectRecords } from "./records.ts";
import { facts, headingOf, type Report, section, table } from "./report.ts";

/** Shows the content even when the checksum is wrong, since that is when it is needed; the exit status then is 1. */
export async function inspect(path: string): Promise<Report> {
  const input = await openInput(path);
  if (input.type === "records") return inspectRecords(input);
  const reading = readingOf(input.file);
  const { json, lines } = headingOf(path, reading);
  if (reading.status !== "readable") return { good: false, json, lines };
  return {
    good: reading.checksum !== "mismatch",
    json: { ...json, ...reading.state, notes: reading.notes },
    lines: [...lines, ...stateLines(reading.state), ...section("Notes", reading.notes)],
  };
}

const WHOLE_POD = "(whole pod)";

function stateLines(state: State): string[] {
  switch (state.kind) {
    case "dra":
      return draLines(state);
    case "cpu":
      return cpuLines(state);
    case "memory":
      return memoryLines(state);
    case "network":
      return networkLines(state);
  }
}

function draLines({ claims }: DraState): string[] {
  const summaries = claims.map((claim) => [
    qualifiedName(claim),
    claim.uid,
    claim.devices.length + claim.cdiIds.length > 0 ? "prepared" : "intent",
    claim.drivers.join(","),
    claim.podUids.join(","),
  ]);
  const devices = claims.flatMap((claim) =>
    claim.devices.map((device) => [
      qualifiedName(claim),
      device.driver,
      device.pool,
      device.shareId ? `${device.name} (share ${device.shareId})` : device.name,
      device.requests.join(",") || "(all)",
      device.cdiIds.join(","),
    ]),
  );
  const annotations = claims.flatMap((claim) => {
    if (!claim.legacy) return [];
    const [annotation = ["", ""]] = Object.entries(claim.legacy.annotations);
    return [[qualifiedName(claim), claim.legacy.className, ...annotation]];
  });
  return [
    ...table(["CLAIM", "UID", "STATE", "DRIVERS", "PODS"], summaries, "No claims."),
    ...table(["CLAIM", "DRIVER", "POOL", "DEVICE", "REQUESTS", "CDI IDS"], devices),
    ...table(["CLAIM", "CLASS", "CDI ANNOTATION", "CDI IDS"], annotations),
  ];
}

function cpuLines({ policy, defaultCpus, assignments }: CpuState): string[] {
  const rows = assignments.map(({ podUid = "", container = WHOLE_POD, cpus }) => [podUid, container, cpus]);
  return [
    ...facts(["Policy", policy], ["Shared CPUs", defaultCpus || "-"]),
    ...table(["POD", "CONTAINER", "CPUS"], rows, "No assignments."),
  ];
}

function memoryLines({ policy, nodes, assignments }: MemoryState): string[] {
  const tables = nodes.flatMap(({ id, cells, tables }) =>
    tables.map(({ resource, total, systemReserved, allocatable, reserved, free }) => [
      String(id),
      cells.join(","),
      resource,
      ...[total, systemReserved, allocatable, reserved, free].map(formatBytes),
    ]),
  );
  const blocks = assignments.map(({ podUid, container = WHOLE_POD, resource, size, numaNodes }) => [
    podUid,
    container,
    resource,
    formatBytes(size),
    numaNodes.join(","),
  ]);
  return [
    ...facts(["Policy", policy]),
    ...table(["NUMA", "GROUP", "RESOURCE", "TOTAL", "SYSTEM-RESERVED", "ALLOCATABLE", "RESERVED", "FREE"], tables),
    ...table(["POD", "CONTAINER", "RESOURCE", "SIZE", "NUMA"], blocks, "No assignments."),
  ];
}

function networkLines({ policy, interfaces, assignments }: NetworkState): string[] {
  const nics = interfaces.flatMap((nic) =>
    (["egress", "ingress"] as const).map((direction) => {
      const { capacity, systemReserved, reserved, allocatable, allocated, free } = nic[direction];
      return [nic.name, direction, ...[capacity, systemReserved, reserved, allocatable, allocated, free].map(String)];
    }),
  );
  const rows = assignments.map((held) => [
    qualifiedName({ namespace: held.namespace, name: held.podName }),
    held.podUid,
    held.container,
    held.interface,
    String(held.egress),
    String(held.ingress),
    held.numaNodes.join(","),
  ]);
  return [
    ...facts(["Policy", policy], ["Unit", "Mbit/s"]),
    ...table(["NIC", "DIRECTION", "CAPACITY", "SYSTEM-RESERVED", "RESERVED", "ALLOCATABLE", "ALLOCATED", "FREE"], nics),
    ...table(["POD", "UID", "CONTAINER", "NIC", "EGRESS", "INGRESS", "NUMA"], rows, "No assignments."),
  ];
}
