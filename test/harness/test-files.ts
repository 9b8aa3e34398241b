import { readdirSync, readFileSync } from "node:fs";
import { DISK_CONFIG } from "./disk-load.ts";
import { repositoryPath } from "./layout.ts";

/** The guest's files that begin with a rollout of their own, in the order that takes the fewest. */
export const INSTALL_FIRST: readonly string[] = [
  "egress-floors",
  "defaults",
  "operator",
  "guarantees",
  "guarantees-harm-nobody",
  "release-upgrade",
].map((name) => `${name}.long.test.ts`);

/** For tests of pods that state less than their claims. */
export const WITHOUT_REQUESTS = { config: { cpu: { requireRequests: false }, memory: { requireRequests: false } } };

/** Most of the guest's files share one rollout. */
export const GUEST_VALUES = { config: { ...WITHOUT_REQUESTS.config, disk: DISK_CONFIG } };

export const GUARANTEES_OFF = { config: { cpu: { enabled: false }, memory: { protect: false } } };

/** The files that find the guest's agent running with `GUEST_VALUES`. */
export const RUN_WITHOUT_REQUESTS =
  /^(memory|(memory|daemon-reload|disk-floors|pools|quiet-cores|resize)\.long)\.test\.ts$/;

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
