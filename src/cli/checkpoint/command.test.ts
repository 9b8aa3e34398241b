// The commands as users run them: real processes, files, pipes and exit statuses.
import { execFileSync, spawnSync } from "node:child_process";
import * as fs from "node:fs";
import { tmpdir } from "node:os";
import { dirname, join } from "node:path";
import { afterAll, beforeAll, describe, expect, test } from "vitest";
import { seal } from "../../checkpoint/record.ts";
import { lockState } from "../../checkpoint/state-lock.ts";
import { sampleDraFile, signedFile } from "../../state-files/testing/sample-files.ts";

const root = fs.mkdtempSync(join(tmpdir(), "checkpoint-cli-"));
const OLD_CPU = '{"policyName":"none","defaultCpuSet":"","checksum":3242152201}';

beforeAll(() => {
  execFileSync(process.execPath, ["--import", "tsx", "scripts/bundle.ts", join(root, "dist")]);
}, 120_000);
afterAll(() => fs.rmSync(root, { recursive: true }));

function checkpoint(args, input?) {
  // No kubeconfig or node name of the person who runs the tests comes along.
  const options = { input, encoding: "utf8", env: { PATH: process.env.PATH, HOME: root } };
  return spawnSync(process.execPath, [join(root, "dist/nodealloc.js"), "checkpoint", ...args], options);
}

function json(args, input?) {
  const { status, stdout } = checkpoint([...args, "-o", "json"], input);
  return { exit: status, ...JSON.parse(stdout) };
}

/** Makes a directory with these files. */
function tree(files) {
  const directory = fs.mkdtempSync(join(root, "a b;-"));
  for (const [name, content] of Object.entries(files)) {
    fs.mkdirSync(dirname(join(directory, name)), { recursive: true });
    fs.writeFileSync(join(directory, name), content);
  }
  return directory;
}

const file = (content, name = "copy") => join(tree({ [name]: content }), name);

describe("inspect", () => {
  test("shows an old DRA file from standard input, with its CDI annotation", () => {
    const { status, stdout } = checkpoint(["inspect", "-"], sampleDraFile("1.28"));
    expect(status).toBe(0);
    expect(stdout).toMatch(/^Generation: +1\.28$/m);
    expect(stdout).toMatch(
      /^ml\/trainer-widget +widgets +cdi\.k8s\.io\/widget\.example\.com_3f1c\S+ +widget\.example/m,
    );
  });

  test("tells the kind from the content, and keeps 64-bit integers exact", () => {
    const entries = '{"pod":{"app":[{"numaAffinity":[0],"type":"memory","size":18446744073709551615}]}}';
    const path = file(signedFile("memory", "v1", `{"policyName":"None","entries":${entries}}`), "cpu_manager_state");
    expect(json(["inspect", path])).toMatchObject({
      exit: 0,
      kind: "memory",
      assignments: [{ size: "18446744073709551615" }],
    });
    expect(checkpoint(["inspect", path]).stdout).toContain(" 18446744073709551615 ");
  });

  test("shows unconfirmed content, and exits with 1", () => {
    const { status, stdout } = checkpoint(["inspect", file(sampleDraFile("1.32").replace("ml", "mm"))]);
    expect([status, stdout]).toEqual([1, expect.stringMatching(/MISMATCH.*mm\/trainer-widget/s)]);
  });
});

test.each(["inspect", "verify", "repair"])("%s lets no control character reach the terminal", (command) => {
  const evil = "\u001b]0;x\u0007\u009b\nResult: good";
  const path = file(
    JSON.stringify({ policyName: evil, defaultCpuSet: evil, entries: { [evil]: { [evil]: evil } } }),
    evil,
  );
  for (const args of [[path], [path, "-o", "json"], [`${path}-absent`]]) {
    const { stdout, stderr } = checkpoint([command, ...args]);
    expect(stdout + stderr).toContain("\\u001b");
    expect(stdout + stderr).not.toMatch(/[^\P{Cc}\n]|^Result: good/mu);
  }
});

test("verify answers for the named kubelet", () => {
  const path = file(OLD_CPU);
  expect(json(["verify", path])).toMatchObject({ exit: 0, good: true, generation: "v1", loadedBy: ["1.12 to 1.36"] });
  expect(json(["verify", path, "--kubelet-version", "v1.37.1"])).toMatchObject({ exit: 1, good: false, loads: false });
});

test("oversized, endless, deep and missing files are bad, with the cause", () => {
  const huge = file("");
  fs.truncateSync(huge, 64 * 1024 * 1024 + 1);
  for (const [path, cause] of [
    [huge, "64 MiB"],
    ["/dev/zero", "64 MiB"],
    [file("[".repeat(100_000)), "64 levels"],
    [join(tree({}), "dra_manager_state"), "does not exist"],
  ]) {
    expect(json(["verify", path])).toMatchObject({ exit: 1, cause: expect.stringContaining(cause) });
  }
});

test.each([
  [["verify"], "missing required argument"],
  [["verify", "-", "-o", "yaml"], "text, json"],
  [["verify", "-", "--kubelet-version", "new"], "such as 1.34"],
  [["verify", "-", "--policy", "dynamic"], "none, static"],
  [["verify", "-", "--pod-level-resource-managers"], "1.36"],
  [["verify", join(root, "absent")], "there is no file"],
  [["verify", join(root, "dist")], "is a directory"],
  [["repair", "-", "--write"], "regular file"],
  [["repair", "-", "--rebuild"], "dra_manager_state only"],
])("%j is a wrong call", (args, message) => {
  expect(checkpoint(args, OLD_CPU)).toMatchObject({ status: 2, stdout: "", stderr: expect.stringContaining(message) });
});

describe("repair", () => {
  test("shows a diff, changes the file only with --write, and then has nothing to do", () => {
    const path = file(OLD_CPU);
    const args = ["repair", path, "--kubelet-version", "1.37"];
    const shown = checkpoint(args);
    expect(shown.stdout).toContain("- .checksum: 3242152201\n  + .checksum: 1353318690");
    expect([shown.status, fs.readdirSync(dirname(path)), fs.readFileSync(path, "utf8")]).toEqual([
      1,
      ["copy"],
      OLD_CPU,
    ]);
    const written = json([...args, "--write"]);
    expect(written).toMatchObject({ exit: 0, outcome: "repaired" });
    expect(fs.readFileSync(written.backup, "utf8")).toBe(OLD_CPU);
    expect(json([...args, "--write"])).toMatchObject({ exit: 0, outcome: "healthy" });
    expect(fs.readdirSync(dirname(path))).toHaveLength(2);
  });

  test("fits a memory file to the machine in --sysfs-dir", () => {
    const memory = { total: 4096, systemReserved: 1024, allocatable: 3072, reserved: 0, free: 3072 };
    const path = file(
      signedFile("memory", "v3", { policyName: "Static", machineState: { 0: { memoryMap: { memory }, cells: [0] } } }),
    );
    const sysfs = ["--sysfs-dir", tree({ "devices/system/node/node0/meminfo": "Node 0 MemTotal: 6 kB\n" })];
    expect(json(["verify", path, ...sysfs])).toMatchObject({
      exit: 1,
      fitsMachine: false,
      problems: ["total memory of NUMA node 0 is 4Ki in the file and 6Ki on the machine (+2Ki)"],
    });
    const { changes } = json(["repair", path, ...sysfs, "--write"]);
    expect(changes).toContainEqual({
      path: ".data.machineState.0.memoryMap.memory.free",
      before: "3072",
      after: "5120",
    });
    expect(json(["verify", path, ...sysfs])).toMatchObject({ exit: 0, fitsMachine: true, legacyChecksum: "verified" });
    expect(checkpoint(["verify", path, "--sysfs-dir", root]).status).toBe(2);
  });

  test("leaves a truncated DRA file alone when it cannot ask the API server", () => {
    const path = file("", "dra_manager_state");
    const args = ["repair", path, "--write", "--cdi-dir", root];
    expect(json(args)).toMatchObject({ exit: 1, outcome: "refused", reason: expect.stringContaining("--node-name") });
    expect(json([...args, "--node-name=a", "--kubeconfig", join(root, "absent")])).toMatchObject({
      exit: 1,
      outcome: "refused",
    });
    expect([fs.readdirSync(dirname(path)), fs.statSync(path).size]).toEqual([["dra_manager_state"], 0]);
  });
});

describe("our own records", () => {
  const names = {
    request: "ram",
    className: "memory.nodealloc.dev",
    resource: "memory",
    pool: "n",
    device: "memory-0",
  };
  const grant = { ...names, adminAccess: false, amounts: { size: 2n ** 30n }, details: {} };
  const device = {
    name: "memory-0",
    resource: "memory",
    attributes: {},
    capacities: { size: { unit: "bytes", allocatable: 1n } },
  };
  const record = seal({
    ...{ formatVersion: 1, node: "n", driver: "nodealloc.dev", cdiDeviceIds: [] },
    policy: { enforcement: "required", devices: [device] },
    claim: { uid: "good", namespace: "db", name: "cache", alias: "cache", grants: [grant], pods: [] },
  });

  test("are shown from the state directory, its claims directory, one file or a pipe", () => {
    const state = tree({ "claims/good.json": record });
    const pretty = JSON.stringify(JSON.parse(record), null, 2);
    for (const [path, input] of [[state], [join(state, "claims")], [file(record)], ["-", pretty]]) {
      const { status, stdout } = checkpoint(["inspect", path], input);
      expect([status, stdout]).toEqual([0, expect.stringMatching(/^db\/cache +ram +\S+ +memory-0 +size=1Gi$/m)]);
    }
    expect(json(["verify", state, "--node-name", "other"])).toMatchObject({ exit: 1, bad: [{ kind: "foreign" }] });
  });

  test("damaged ones are set aside, but not under an agent, and a newer one never", async () => {
    const cut = record.subarray(0, 100);
    const state = tree({
      "claims/good.json": record,
      "claims/cut.json": cut,
      "claims/new.json": seal({ formatVersion: 3 }),
    });
    const present = () => fs.readdirSync(join(state, "claims")).sort();
    expect(json(["verify", state])).toMatchObject({
      exit: 1,
      verified: 1,
      bad: [{ kind: "damaged" }, { kind: "newer" }],
    });
    expect(json(["repair", state]).outcome).toBe("repairable");
    const lock = await lockState(state);
    expect(json(["repair", state, "--write"])).toMatchObject({
      exit: 1,
      reason: expect.stringContaining("agent is running"),
    });
    expect(present()).toHaveLength(3);
    lock.release();
    const { setAside, exit } = json(["repair", state, "--write"]);
    expect([exit, present(), fs.readFileSync(setAside[0])]).toEqual([1, ["good.json", "new.json"], cut]);
  });
});
