import * as fs from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { afterEach, beforeEach, expect, test } from "vitest";
import { ClaimFiles } from "./claim-files.ts";
import { AgentGate, parseMarker } from "./gates.ts";

let root: string;
let files: ClaimFiles;
let specPath: string;

const grant = (request, device, amounts, details = {}) => ({
  request,
  className: "class",
  resource: "resource",
  pool: "node",
  device,
  adminAccess: false,
  amounts,
  details,
});
const claim = {
  namespace: "ns",
  name: "web-0-fast-x7k2p",
  uid: "0a-1",
  alias: "fast.lane",
  grants: [
    grant("mem", "memory-0", { size: 2n ** 53n + 1n }, { numaNode: "0" }),
    grant("two-nics", "nic-a", { egress: 10n }),
    grant("two-nics", "nic-b", { egress: 20n, ingress: 30n }),
  ],
  pods: [],
};
const readJson = (path) => JSON.parse(fs.readFileSync(path, "utf8"));
const inodes = () => [specPath, files.grantFile("0a-1", "mem")].map((path) => fs.statSync(path).ino);

beforeEach(() => {
  root = fs.mkdtempSync(join(tmpdir(), "cdi-"));
  files = new ClaimFiles({ stateDir: join(root, "state"), cdiDir: join(root, "cdi") });
  specPath = join(root, "cdi/nodealloc.dev-claim_0a-1.json");
});

afterEach(() => fs.rmSync(root, { recursive: true }));

test("each request is a device with its variables, its file and its own mounts", async () => {
  await files.ensure(claim, [{ request: "mem", hostPath: "/host/pages", containerPath: "/pages" }], false);
  const spec = readJson(specPath);
  expect(spec).toMatchObject({ cdiVersion: "0.5.0", kind: "nodealloc.dev/claim" });
  expect(spec.devices.map(({ name }) => name)).toEqual(["0a-1-mem", "0a-1-two-nics"]);
  const [memory, nics] = spec.devices.map((device) => device.containerEdits);
  expect(memory.env).toEqual([
    "NODEALLOC_FAST_LANE_MEM_DEVICE=memory-0",
    "NODEALLOC_FAST_LANE_MEM_SIZE=9007199254740993",
    "NODEALLOC_FAST_LANE_MEM_NUMA_NODE=0",
  ]);
  expect(nics.env).toEqual([
    "NODEALLOC_FAST_LANE_TWO_NICS_DEVICE=nic-a,nic-b",
    "NODEALLOC_FAST_LANE_TWO_NICS_EGRESS=10,20",
    "NODEALLOC_FAST_LANE_TWO_NICS_INGRESS=,30",
  ]);
  expect(memory.deviceNodes).toBeUndefined();
  expect(memory.mounts.map((mount) => mount.containerPath)).toEqual(["/run/nodealloc/fast.lane/mem.json", "/pages"]);
  expect(nics.mounts).toHaveLength(1);
  expect(memory.mounts[0].options).toContain("ro");
  expect(readJson(memory.mounts[0].hostPath)).toEqual({
    version: 1,
    claim: { namespace: "ns", name: "web-0-fast-x7k2p", uid: "0a-1" },
    request: "mem",
    grants: [
      {
        resource: "resource",
        className: "class",
        device: "memory-0",
        adminAccess: false,
        amounts: { size: "9007199254740993" },
        details: { numaNode: "0" },
      },
    ],
  });
});

test("a gated spec has a device that exists only while the gate is open, and a mount that never does", async () => {
  await files.ensure(claim, [], true);
  const [{ deviceNodes, mounts }] = readJson(specPath).devices.map((device) => device.containerEdits);
  expect(fs.existsSync(mounts[0].hostPath)).toBe(false);
  expect(parseMarker(mounts[0].hostPath)).toEqual({ claimUid: "0a-1", request: "mem" });
  expect(Object.keys(deviceNodes[0])).not.toContain("major");

  const gate = new AgentGate(join(root, "state"));
  fs.symlinkSync("/proc/0/root/dev", join(root, "state/gate"));
  gate.open();
  expect(fs.readlinkSync(join(root, "state/gate"))).toBe(`/proc/${process.pid}/root/dev`);
  gate.close();
  expect(fs.readdirSync(join(root, "state"))).toEqual(["grants"]);
  expect(deviceNodes[0].hostPath).toBe(join(root, "state/gate/null"));
});

test("neither a repeat, a new pod nor another order of keys rewrites anything", async () => {
  await files.ensure(claim, [], true);
  const before = inodes();
  const reordered = { ...claim.grants[2], amounts: { ingress: 30n, egress: 20n } };
  const pods = [{ uid: "p", name: "p", containers: [] }];
  await files.ensure({ ...claim, grants: claim.grants.with(2, reordered), pods }, [], true);
  expect(inodes()).toEqual(before);
});

test.each([
  ["a reboot", () => fs.rmSync(join(root, "cdi"), { recursive: true })],
  ["a lost state directory", () => fs.rmSync(join(root, "state"), { recursive: true })],
  ["a power cut", () => fs.truncateSync(files.grantFile("0a-1", "mem"))],
  ["an edit", () => fs.writeFileSync(specPath, fs.readFileSync(specPath, "utf8").replace("nic-a", "nic-z"))],
  [
    "a directory in the file's place",
    () => {
      fs.rmSync(files.grantFile("0a-1", "mem"));
      fs.mkdirSync(files.grantFile("0a-1", "mem"));
    },
  ],
])("the files are whole again after %s", async (_, damage) => {
  const contents = () => [specPath, files.grantFile("0a-1", "mem")].map(readJson);
  await files.ensure(claim, [], true);
  const before = contents();
  damage();
  await files.ensure(claim, [], true);
  expect(contents()).toEqual(before);
  expect(fs.readdirSync(join(root, "cdi"))).toHaveLength(1);
});

test("a grant file is readable by any user, whatever the umask", async () => {
  const umask = process.umask(0o077);
  await files.ensure(claim, [], false).finally(() => process.umask(umask));
  expect(fs.statSync(files.grantFile("0a-1", "mem")).mode & 0o777).toBe(0o644);
});

test.each([{ uid: "../x" }, { uid: "" }, { alias: ".." }, { alias: "a/b" }, { grants: [grant("a\nb", "d", {})] }])(
  "names that are not plain text in a path are refused: %j",
  async (change) => {
    await expect(files.ensure({ ...claim, ...change }, [], false)).rejects.toMatchObject({ code: "invalid" });
    expect(fs.readdirSync(root)).toEqual([]);
  },
);

test("a failed write names the file", async () => {
  fs.writeFileSync(join(root, "cdi"), "");
  await expect(files.ensure(claim, [], false)).rejects.toThrow(`cannot write ${specPath}`);
});

test("removeAll takes our files, half-written ones too, and nobody else's", async () => {
  await files.ensure(claim, [], true);
  new AgentGate(join(root, "state")).open();
  for (const name of ["cdi/nodealloc.dev-claim_half.json.tmp", "cdi/vendor.com-gpu_0a-1.json", "state/lock"]) {
    fs.writeFileSync(join(root, name), "");
  }
  expect(await files.removeAll()).toHaveLength(3);
  expect(fs.readdirSync(root, { recursive: true }).sort()).toEqual([
    "cdi",
    "cdi/vendor.com-gpu_0a-1.json",
    "state",
    "state/lock",
  ]);
});
