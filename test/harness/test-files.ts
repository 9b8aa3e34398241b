import { readdirSync, readFileSync } from "node:fs";
import { basename } from "node:path";
import { DISK_CONFIG } from "./disk-load.ts";
import { repositoryPath } from "./layout.ts";

/** For tests of pods that state less than their claims. */
export const WITHOUT_REQUESTS = { config: { cpu: { requireRequests: false }, memory: { requireRequests: false } } };

export const GUARANTEES_OFF = { config: { cpu: { enabled: false }, memory: { protect: false } } };

/**
 * The guest's files in the order that takes the fewest rollouts, with the values that they find its agent running with.
 * Only the last of a group ends with others. Those without values begin with a rollout of their own.
 */
const GUEST_GROUPS: readonly { readonly values?: object; readonly files: readonly string[] }[] = [
  { values: {}, files: ["lifecycle", "repair.long", "example.long", "memory-room.long"] },
  {
    values: { config: { ...WITHOUT_REQUESTS.config, disk: DISK_CONFIG } },
    files: [
      "memory",
      "memory.long",
      "user-namespace.long",
      "resize.long",
      "daemon-reload.long",
      "pools.long",
      "disk-floors.long",
      "quiet-cores.long",
    ],
  },
  {
    files: ["egress-floors", "defaults", "operator", "guarantees", "guarantees-harm-nobody", "release-upgrade"].map(
      (name) => `${name}.long`,
    ),
  },
];

/** A file that is not listed runs first, with the default values. */
export function placeOnGuest(path: string): { rank: number; values: object | undefined } {
  const name = basename(path, ".test.ts");
  const { values } = GUEST_GROUPS.find(({ files }) => files.includes(name)) ?? { values: {} };
  return { rank: GUEST_GROUPS.flatMap(({ files }) => files).indexOf(name), values };
}

/** The paths of the test files in a folder of test/. */
export function testFilesIn(folder: string): string[] {
  const dir = repositoryPath(`test/${folder}`);
  return readdirSync(dir)
    .filter((name) => name.endsWith(".test.ts"))
    .map((name) => `${dir}/${name}`);
}

/** Whether a test file has the agent run with other values than the defaults. Each change is a rollout. */
export function changesValues(path: string): boolean {
  return /installAgent\([^)]|uninstallAgent|installRelease|runChaos/.test(readFileSync(path, "utf8"));
}
