import { spawn } from "node:child_process";
import { once } from "node:events";
import * as fs from "node:fs";
import { createServer } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { beforeEach, expect, onTestFinished, test } from "vitest";
import { replaceStateFile } from "./replace-file.ts";

const OLD = Buffer.from([0x7b, 0xff, 0x00]);
let directory: string;
let path: string;

beforeEach(() => {
  directory = fs.mkdtempSync(join(tmpdir(), "kubelet-"));
  path = join(directory, "cpu_manager_state");
  fs.writeFileSync(path, OLD);
  return () => fs.rmSync(directory, { recursive: true });
});

function expectUntouched(...others) {
  expect(fs.readFileSync(path)).toEqual(OLD);
  expect(fs.readdirSync(directory).sort()).toEqual(["cpu_manager_state", ...others]);
}

test("the file is replaced by a rename, with its owner and mode, and each backup is kept", async () => {
  if (process.getuid() === 0) fs.chownSync(path, 1234, 4321);
  fs.chmodSync(path, 0o640);
  const { uid, gid, mode, ino } = fs.statSync(path);
  const first = await replaceStateFile(path, OLD, "one");
  expect(fs.statSync(path).ino).not.toBe(ino);
  const second = await replaceStateFile(path, Buffer.from("one"), "two");
  expect([first, second, path].map((file) => fs.readFileSync(file))).toEqual([
    OLD,
    Buffer.from("one"),
    Buffer.from("two"),
  ]);
  for (const file of [first, path]) expect(fs.statSync(file)).toMatchObject({ uid, gid, mode });
  expect(fs.readdirSync(directory)).toHaveLength(3);
});

test("a lost file is made for its owner alone", async () => {
  const lost = join(directory, "dra_manager_state");
  expect(await replaceStateFile(lost, undefined, "new")).toBeUndefined();
  expect(fs.statSync(lost).mode & 0o777).toBe(0o600);
});

test("a link stays a link", async () => {
  const link = join(directory, "link");
  fs.symlinkSync(path, link);
  await replaceStateFile(link, OLD, "new");
  expect([fs.readlinkSync(link), fs.readFileSync(path, "utf8")]).toEqual([path, "new"]);
});

test.each([[Buffer.from("other")], [undefined]])(
  "a file that changed since it was read is left alone",
  async (read) => {
    await expect(replaceStateFile(path, read, "new")).rejects.toThrow("changed while");
    expectUntouched();
  },
);

test("kubelet's socket stops the write while it answers, and not once it is stale", async () => {
  fs.mkdirSync(join(directory, "pod-resources"));
  const socket = join(directory, "pod-resources/kubelet.sock");
  const server = createServer((connection) => connection.end()).listen(`${socket}.new`);
  await once(server, "listening");
  fs.renameSync(`${socket}.new`, socket);
  await expect(replaceStateFile(path, OLD, "new")).rejects.toThrow("kubelet is running (it answers on");
  expectUntouched("pod-resources");
  await once(server.close(), "close");
  await replaceStateFile(path, OLD, "new");
});

test.runIf(process.platform === "linux")(
  "a kubelet that is still starting stops the write in its own directory only",
  async () => {
    const start = async (...args) => {
      const child = spawn("sh", ["-c", "echo; read line", "-", ...args], { argv0: "/usr/bin/kubelet" });
      onTestFinished(() => void child.kill());
      await once(child.stdout, "data");
      return child.pid;
    };
    await start(`--root-dir=${join(directory, "elsewhere")}`);
    await replaceStateFile(path, OLD, "new");
    const pid = await start("--root-dir", directory);
    await expect(replaceStateFile(path, Buffer.from("new"), "newer")).rejects.toThrow(`process ${pid}`);
  },
);
