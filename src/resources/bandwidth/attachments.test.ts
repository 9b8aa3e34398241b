import { cpSync, mkdtempSync, readdirSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { expect, onTestFinished, test } from "vitest";
import { silentLogger } from "../../support/logger.ts";
import { Attachments } from "./attachments.ts";

// The fixture is what a released agent stored for a pod with a floor and an annotated limit. Never change it.
test("a released agent's cache file opens whole, and is written again with only what is read", async () => {
  const dir = mkdtempSync(join(tmpdir(), "attachments-"));
  onTestFinished(() => rmSync(dir, { recursive: true }));
  cpSync(join(import.meta.dirname, "fixtures"), dir, { recursive: true });
  const stored = () => readdirSync(dir).map((name) => JSON.parse(readFileSync(join(dir, name), "utf8")));
  const [{ hostMtu, ...released }] = stored();

  const attachments = new Attachments(dir, silentLogger);
  await attachments.load();
  const attachment = attachments.get(released.sandboxId);
  expect(attachment).toMatchObject({ annotatedLimit: 60_000_000n, egressGrants: [{ rate: 10_000_000n }] });

  await attachments.save({ ...attachment, hostMtu, podLinks: [], floorsHeld: new Map() }, true);
  const withoutSettled = JSON.stringify(released, (key, value) => (key === "settled" ? undefined : value));
  expect(stored()).toEqual([JSON.parse(withoutSettled)]);
});
