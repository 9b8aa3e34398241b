// What an agent with the default settings would offer on this node. It is for a node whose own agent cannot be asked.
import { mkdtemp, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { type Result, skip } from "../../model/check.ts";
import type { Inventory } from "../../model/device.ts";
import type { ResourceEnvironment } from "../../model/resource-definition.ts";
import { RESOURCES } from "../../resources/registry.ts";
import { loadStateBytes } from "../../state-files/load.ts";
import { readStateFile } from "../../state-files/read.ts";
import { FILE_NAMES } from "../../state-files/reading.ts";
import { nodeOffers } from "../../status/offers.ts";
import { messageOf } from "../../support/errors.ts";
import { silentLogger } from "../../support/logger.ts";
import { judgeOffers } from "./offer-checks.ts";

/** A file that cannot be read is another check's to report. */
async function hasStaticPolicy(kubeletDir: string, kind: "cpu" | "memory"): Promise<boolean> {
  const bytes = await loadStateBytes(join(kubeletDir, FILE_NAMES[kind])).catch(() => undefined);
  const reading = bytes && readStateFile(bytes, kind);
  return reading?.status === "readable" && "policy" in reading.state && /^static$/i.test(reading.state.policy);
}

export async function previewOffers({
  kubeletDir,
  sysfsDir,
}: Record<"kubeletDir" | "sysfsDir", string>): Promise<Result[]> {
  const [ownsCpus, ownsMemory] = [
    await hasStaticPolicy(kubeletDir, "cpu"),
    await hasStaticPolicy(kubeletDir, "memory"),
  ];
  const environment: ResourceEnvironment = {
    sysfsDir,
    // For the caches of a scan, which must not get among an agent's.
    stateDir: await mkdtemp(join(tmpdir(), "nodealloc-doctor-")),
    enforcement: "required",
    kubeletOwnsCpus: () => ownsCpus,
    kubeletOwnsMemory: () => ownsMemory,
    kubeletAllocatable: () => undefined,
    drivers: () => [],
    recordEvent: () => {},
    log: silentLogger,
  };
  const inventories = new Map<string, Inventory>();
  const unknown: Result[] = [];
  for (const resource of RESOURCES) {
    try {
      const settings = resource.settings.parse(undefined);
      const scan =
        resource.preview?.(settings, environment) ??
        resource.create(settings, environment).discover({ claims: () => [], claimsOn: () => [], pods: () => [] });
      inventories.set(resource.name, await scan);
    } catch (error) {
      unknown.push(skip(`${resource.name} cannot be judged from here: ${messageOf(error)}`));
    }
  }
  await rm(environment.stateDir, { recursive: true });
  return [...judgeOffers(new Map([["this node with the default settings", nodeOffers(inventories)]])), ...unknown];
}
