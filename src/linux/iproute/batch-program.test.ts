import { mkdtemp, rm, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { beforeEach, expect, onTestFinished, test, vi } from "vitest";
import { Iproute } from "./iproute.ts";
import { BatchProgram, TIMEOUT_MS } from "./program.ts";

/** A `tc` that takes each line for a shell command, so that a test can choose what it prints, and when. */
const SCRIPTED_TC = `#!/bin/sh
number=0
while read -r line; do
  number=$((number + 1))
  eval "$line" || echo "Command failed -:$number" >&2
done
`;

beforeEach(async () => {
  const dir = await mkdtemp(join(tmpdir(), "nodealloc-batch-"));
  await writeFile(join(dir, "tc"), SCRIPTED_TC, { mode: 0o755 });
  vi.stubEnv("PATH", `${dir}:${process.env.PATH}`);
  return async () => {
    vi.useRealTimers();
    vi.unstubAllEnvs();
    await rm(dir, { recursive: true });
  };
});

function scriptedProgram() {
  const program = new BatchProgram({ tool: "tc", flags: [], namespace: undefined });
  onTestFinished(() => program.end());
  return program;
}

test("each batch gets its own answers and errors, also when the program is ended meanwhile", async () => {
  const program = scriptedProgram();
  expect(await program.run(["echo '[1]'", "echo '[2]'"], true)).toEqual([{ output: "[1]\n" }, { output: "[2]\n" }]);
  const changes = await program.run(["true", "echo second >&2; false"], false);
  expect(changes).toEqual([{ output: "" }, { output: "", error: "second" }]);
  const last = program.run(["echo '[3]'"], true);
  program.end();
  expect(await last).toEqual([{ output: "[3]\n" }]);
});

test("a failed query leaves the others their answers, and the program takes no more", async () => {
  const program = scriptedProgram();
  expect(await program.run(["echo '[1]'", "echo why >&2; false", "echo '[2]'"], true)).toEqual([
    { output: "[1]\n" },
    { output: "", error: "why" },
    { output: "[2]\n" },
  ]);
  expect(program.isOpen).toBe(false);
});

test("a batch that ends the program does not fail those that wait for their turn", async () => {
  const batches = [["exit", "1"], ["true"]];
  const outcomes = await Iproute.in(undefined, (iproute) =>
    Promise.allSettled(batches.map((command) => iproute.change("tc", [command]))),
  );
  expect(outcomes.map(({ status }) => status)).toEqual(["rejected", "fulfilled"]);
});

test("an answer that comes after the end mark, and in parts, is waited for", async () => {
  const program = scriptedProgram();
  const [outcome] = await program.run(["(sleep 0.05; printf '[[1]'; sleep 0.05; echo ',2]') &"], true);
  expect(outcome).toEqual({ output: "[[1],2]\n" });
});

test.each([
  ["exits", "echo 'Illegal rate' >&2; exit 1", "tc failed: Illegal rate"],
  ["is killed", "kill -KILL $$", "tc failed: it ended (SIGKILL)"],
  ["answers twice", String.raw`printf '[1]\n[2]\n'`, "tc failed: it printed 2 answers to 1 questions"],
])("a program that %s fails that batch, and takes no more", async (_, line, message) => {
  const program = scriptedProgram();
  await expect(program.run([line], true)).rejects.toThrow(message);
  expect(program.isOpen).toBe(false);
});

test("a program that hangs is given up", async () => {
  vi.useFakeTimers({ toFake: ["setTimeout", "clearTimeout"] });
  const program = scriptedProgram();
  const failure = expect(program.run(["exec sleep 60"], false)).rejects.toThrow("no answer in 20 s");
  await vi.advanceTimersByTimeAsync(TIMEOUT_MS);
  await failure;
});

test("a program that is missing is named, with the cause", async () => {
  const program = new BatchProgram({ tool: "absent-tool", flags: [], namespace: undefined });
  await expect(program.run(["link show"], true)).rejects.toMatchObject({
    message: "absent-tool is not installed",
    cause: { code: "ENOENT" },
  });
});
