import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { expect, onTestFinished, test } from "vitest";
import { lockState } from "./state-lock.ts";

function stateDir() {
  const path = mkdtempSync(join(tmpdir(), "nodealloc lock; $x-"));
  onTestFinished(() => rmSync(path, { recursive: true }));
  return path;
}

test("the lock dies with its holder, and passes to the one that waits", async () => {
  const path = stateDir();
  const script = `const { lockState } = await import(process.argv[1]); await lockState(process.argv[2]); console.log("held"); process.stdin.resume();`;
  const holder = spawn(process.execPath, [
    "--import",
    "tsx",
    "--input-type=module",
    "-e",
    script,
    new URL("state-lock.ts", import.meta.url).href,
    path,
  ]);
  onTestFinished(() => void holder.kill("SIGKILL"));
  await once(holder.stdout, "data");
  expect(await lockState(path)).toBeUndefined();

  const waiting = lockState(path, 50);
  holder.kill("SIGKILL");
  const lock = await waiting;
  expect(await lockState(path)).toBeUndefined();
  lock.release();
  (await lockState(path)).release();
});

test("a wait ends with its signal", async () => {
  const path = stateDir();
  const lock = await lockState(path);
  const stop = new AbortController();
  const waiting = lockState(path, 50, stop.signal);
  stop.abort(new Error("stopping"));
  await expect(waiting).rejects.toThrow("stopping");
  lock.release();
});
