import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { describe, expect, onTestFinished, test } from "vitest";
import { extendDraFile, writeDraFile } from "../dra-file.ts";
import { readStateFile } from "../read.ts";
import { sampleDraFile } from "../testing/sample-files.ts";
import { readCdiSpecs } from "./cdi-match.ts";
import { rebuildClaims, survivingClaims } from "./rebuild.ts";

const UID = "11111111-2222-4333-8444-555555555555";
const OTHER_UID = "99999999-2222-4333-8444-555555555555";
const KIND = "k8s.gpu.example.com/gpu";

const gpu = (name, request = "gpus", driver = "gpu.example.com") => ({ driver, pool: "node-a", name, request });
const spec = (names, kind = KIND) => JSON.stringify({ kind, devices: names.map((name) => ({ name })) });

async function rebuild(devices, files, more = {}) {
  const directory = mkdtempSync(join(tmpdir(), "cdi-"));
  onTestFinished(() => rmSync(directory, { recursive: true }));
  for (const [name, text] of Object.entries(files)) writeFileSync(join(directory, name), text);
  const claims = [
    { namespace: "ml", name: "train", pods: [{ uid: "p", name: "trainer" }], allocation: { uid: UID, devices } },
  ];
  const specs = await readCdiSpecs([directory, join(directory, "absent")]);
  return rebuildClaims({ claims, specs, commonIds: [], surviving: [], trustSurviving: false, ...more });
}

const idsOf = ({ claims }) =>
  claims[0]?.devices.map(({ cdiIds }) => cdiIds.map((id) => id.split("=")[1].replace(UID, "U")));

describe("CDI IDs are certain", () => {
  test.each([
    [
      "by device",
      [gpu("gpu-1", "a"), gpu("gpu-10", "b")],
      [`${UID}-gpu-10`, `${UID}-gpu-1`],
      [["U-gpu-1"], ["U-gpu-10"]],
    ],
    [
      "by the longest device name",
      [gpu("gpu-0", "a"), gpu("gpu-0-mig-1", "b")],
      [`${UID}-gpu-0`, `${UID}-gpu-0-mig-1`],
      [["U-gpu-0"], ["U-gpu-0-mig-1"]],
    ],
    [
      "by request",
      [gpu("x", "a"), gpu("y", "a-b")],
      [`claim-${UID}-a`, `claim-${UID}-a-b`],
      [["claim-U-a"], ["claim-U-a-b"]],
    ],
    [
      "by both, for a shared device",
      [gpu("x", "a"), gpu("x", "b")],
      [`${UID}-a-x`, `${UID}-b-x`],
      [["U-a-x"], ["U-b-x"]],
    ],
    ["for the whole of a claim with one request", [gpu("x"), gpu("y")], [UID], [["U"], ["U"]]],
  ])("%s", async (_name, devices, names, ids) => {
    const files = {
      "ours.json": spec(names),
      "theirs.json": spec([`${OTHER_UID}-gpu-7`]),
      "x.json": spec(["0"], "other.io/x"),
    };
    expect(idsOf(await rebuild(devices, files))).toEqual(ids);
  });

  test("in YAML, in a file that is named after the claim", async () => {
    const files = { [`gpu_${UID}.yaml`]: `kind: ${KIND}\ndevices:\n- name: 007\n` };
    expect(idsOf(await rebuild([gpu("gpu-7")], files))).toEqual([["007"]]);
  });

  test("for several drivers, one with a known naming", async () => {
    const ours = { ...gpu("memory-0", "ram", "nodealloc.dev"), cdiId: `nodealloc.dev/claim=${UID}-ram` };
    const files = {
      "a.json": spec([`${UID}-x`]),
      "b.json": spec([`${UID}-x`], "nic.example.com/net"),
      "c.json": spec([`${UID}-ram`], "nodealloc.dev/claim"),
    };
    const { claims } = await rebuild([ours, gpu("x"), gpu("x", "net", "nic.example.com")], files);
    expect(claims[0].devices.map(({ cdiIds }) => cdiIds)).toEqual([
      [ours.cdiId],
      [`${KIND}=${UID}-x`],
      [`nic.example.com/net=${UID}-x`],
    ]);
    expect(readStateFile(Buffer.from(writeDraFile(claims))).state.claims[0].devices).toEqual(
      expect.arrayContaining(claims[0].devices),
    );
    expect((await rebuild([ours, gpu("x")], { "a.json": files["a.json"] })).claims).toEqual([]);
  });

  test("when the user names the device that the driver adds to each", async () => {
    const files = { "a.json": spec([`${UID}-x`]), "common.json": spec(["common"]) };
    expect(idsOf(await rebuild([gpu("x")], files, { commonIds: [`${KIND}=common`] }))).toEqual([["common", "U-x"]]);
  });
});

test.each([
  ["no CDI file", [gpu("x")], {}, "no CDI file of gpu.example.com names the claim"],
  ["only devices that no claim owns", [gpu("gpu-0")], { "a.json": spec(["gpu-0"]) }, "names the claim"],
  ["a device without one", [gpu("x"), gpu("y")], { "a.json": spec([`${UID}-x`]) }, "named after y"],
  ["a device that may be common", [gpu("x")], { "a.json": spec([`${UID}-x`]), "b.json": spec(["common"]) }, "=common"],
  [
    "another class of the vendor",
    [gpu("x")],
    { "a.json": spec([`${UID}-x`]), "b.json": spec([`GPU-${OTHER_UID}`], "k8s.gpu.example.com/device") },
    "/device=",
  ],
  ["one ID for two requests", [gpu("x", "a"), gpu("y", "b")], { "a.json": spec([UID]) }, "which request"],
  [
    "an ID of another device",
    [gpu("gpu-0", "gpu")],
    { "a.json": spec([`${UID}-gpu-0`, `${UID}-gpu-3`]) },
    "which request",
  ],
  [
    "a broken file of the vendor",
    [gpu("x")],
    { "a.json": spec([`${UID}-x`]), "b.json": spec(["y"]).slice(0, -3) },
    "b.json is unreadable",
  ],
  [
    "an unknown vendor among two drivers",
    [gpu("x"), gpu("y", "n", "nic.io")],
    { "a.json": spec([`${UID}-x`], "acme.io/x") },
    "which driver",
  ],
])("with %s, the claim is left out and its pods are named", async (_name, devices, files, reason) => {
  expect(await rebuild(devices, files)).toMatchObject({
    claims: [],
    leftOut: [{ name: "train", pods: ["trainer"], reason: expect.stringContaining(reason) }],
  });
});

test("a claim that left CDI devices and has no pod is reported", async () => {
  const files = { "a.json": spec([`${UID}-x`]), "b.json": spec([`${OTHER_UID}-y`]) };
  expect((await rebuild([gpu("x")], files)).abandoned).toEqual([OTHER_UID]);
});

describe("entries that survive in a truncated file", () => {
  const entry = (uid, name, cdiIds) => ({
    ...{ uid, namespace: "ml", name: "train", podUids: ["p"], drivers: ["gpu.example.com"], cdiIds },
    devices: [{ driver: "gpu.example.com", pool: "node-a", name, requests: ["gpus"], cdiIds }],
  });
  const first = entry(UID, "gpu-0", [`${KIND}=0`]);
  const files = { "a.json": spec(["0", "1"]) };

  test.each(["1.31", "1.32"])("are, in %s, always the whole ones before the cut", (generation) => {
    const all = [first, entry(OTHER_UID, "gpu-1", [`${KIND}=1`])];
    const file = writeDraFile(all, generation);
    const counts = [...file].map((_, length) => {
      const surviving = survivingClaims(file.slice(0, length));
      expect(surviving).toEqual(all.slice(0, surviving.length));
      return surviving.length;
    });
    expect([...new Set(counts)]).toEqual([0, 1, 2]);
  });

  test("are used only when told to", async () => {
    expect((await rebuild([gpu("gpu-0")], files, { surviving: [first] })).leftOut[0].reason).toContain(
      "--rebuild --accept-unverified",
    );
    expect((await rebuild([gpu("gpu-0")], files, { surviving: [first], trustSurviving: true })).claims).toEqual([
      first,
    ]);
  });

  test("are not used against the allocation or the CDI files", async () => {
    const trusting = { surviving: [first], trustSurviving: true };
    expect((await rebuild([gpu("gpu-1")], files, trusting)).claims).toEqual([]);
    expect((await rebuild([gpu("gpu-0")], { "a.json": spec(["1"]) }, trusting)).claims).toEqual([]);
  });

  test("overrule an inference that they contradict", async () => {
    const more = { "a.json": spec([`${UID}-gpu-0`]), "b.json": spec(["all"], "fabric.io/link") };
    const surviving = [entry(UID, "gpu-0", [`${KIND}=${UID}-gpu-0`, "fabric.io/link=all"])];
    expect((await rebuild([gpu("gpu-0")], more, { surviving })).claims).toEqual([]);
    const unseen = await rebuild([gpu("gpu-0")], { "a.json": more["a.json"] }, { surviving, trustSurviving: true });
    expect(unseen).toMatchObject({ claims: [], leftOut: [{ reason: expect.stringContaining("fabric.io/link=all") }] });
  });

  test("of an intact file gain the pods that they lack, and no second entry", () => {
    const extended = extendDraFile(writeDraFile([first]), [{ ...first, podUids: ["q"], devices: [] }]);
    expect(extended).toBe(writeDraFile([{ ...first, podUids: ["p", "q"] }]));
    expect(() => extendDraFile(sampleDraFile("1.30"), [first], 30)).toThrow("read and verified only");
  });

  test("of an intact file stay as they are when claims are added", () => {
    const { claims } = readStateFile(Buffer.from(sampleDraFile("1.35"))).state;
    const extended = readStateFile(Buffer.from(extendDraFile(sampleDraFile("1.35"), [first])));
    expect(extended).toMatchObject({ checksum: "verified", state: { claims: [...claims, first] } });
  });
});
