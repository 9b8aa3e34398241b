import { execFileSync, spawnSync } from "node:child_process";
import { mkdtempSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { afterAll, beforeAll, expect, test } from "vitest";
import manifest from "../../../package.json" with { type: "json" };

const dist = mkdtempSync(join(tmpdir(), "launcher-"));
const cache = () =>
  join(
    dist,
    readdirSync(dist).find((name) => name.endsWith(".cache")),
  );
const node = (...args) => spawnSync(process.execPath, args, { cwd: dist, encoding: "utf8" });

beforeAll(() => void execFileSync(process.execPath, ["--import", "tsx", "scripts/bundle.ts", dist]), 120_000);
afterAll(() => rmSync(dist, { recursive: true }));

test("the build leaves a code cache that V8 accepts, and that holds the agent", () => {
  const script = `new vm.Script(fs.readFileSync("program.js", "utf8"), { cachedData: fs.readFileSync(process.argv[1]) })`;
  expect(node("-p", `${script}.cachedDataRejected`, cache()).stdout).toBe("false\n");
  expect(readFileSync(cache()).includes("onCorruption")).toBe(true);
});

test("the command runs with a cache of other flags, with a bad one, and with none", () => {
  const works = { status: 0, stdout: `${manifest.version}\n`, stderr: "" };
  expect(node("--no-opt", "nodealloc.js", "--version")).toMatchObject(works);
  writeFileSync(cache(), "not a cache");
  expect(node("nodealloc.js", "--version")).toMatchObject(works);
  rmSync(cache());
  expect(node("nodealloc.js", "--version")).toMatchObject(works);
});
