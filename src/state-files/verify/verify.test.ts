import { describe, expect, test } from "vitest";
import { StateFile } from "../read.ts";
import { sampleDraFile, signedFile } from "../testing/sample-files.ts";
import { parseKubeletMinor } from "./kubelet-readers.ts";
import { judge } from "./verify.ts";

const verify = (text, target = {}, kind?) => judge(new StateFile(Buffer.from(text), kind), target);
const kubelet = (minor, podLevel = false) => ({ kubelet: { minor, podLevel } });
const cpu = (generation, more = {}) =>
  signedFile("cpu", generation, { policyName: "none", defaultCpuSet: "", ...more });
const memory = (generation) => signedFile("memory", generation, { policyName: "None" });
const unsigned = (text) => text.replace(/"checksum":\d+/, '"checksum":0');
const GATED = ["1.36 with PodLevelResourceManagers", "1.37"];

test.each([
  ["DRA 1.27", sampleDraFile("1.27"), ["1.27 to 1.30"]],
  ["DRA 1.28", sampleDraFile("1.28"), ["1.28 to 1.29"]],
  ["DRA 1.30", sampleDraFile("1.30"), ["1.30"]],
  ["DRA 1.31", sampleDraFile("1.31"), []],
  ["DRA 1.35", sampleDraFile("1.35"), ["1.31 to 1.37"]],
  ["CPU v1", cpu("v1"), ["1.12 to 1.36"]],
  ["CPU v2", cpu("v2"), ["1.18 to 1.37"]],
  ["CPU v3", cpu("v3"), GATED],
  ["CPU v4", cpu("v4"), ["1.18 to 1.37"]],
  ["CPU v4 with a bad older copy", cpu("v4").replace(/"checksum":\d+/, '"checksum":1'), ["1.37"]],
  ["CPU v4 with bad data", cpu("v4").replace(/\d+\}$/, "1}"), ["1.18 to 1.36"]],
  ["CPU without a checksum", unsigned(cpu("v2")), ["1.12 to 1.37"]],
  ["CPU with an unknown policy", cpu("v2", { policyName: "dynamic" }), []],
  ["CPU sets that overlap", cpu("v2", { policyName: "static", defaultCpuSet: "0-2", entries: { a: { b: "2" } } }), []],
  ["memory v1", memory("v1"), ["1.21 to 1.37"]],
  ["memory v2", memory("v2"), GATED],
  ["memory without a checksum", unsigned(memory("v1")), ["1.36 to 1.37"]],
  ["a byte order mark", `\ufeff${memory("v1")}`, []],
])("%s is loaded by the right releases", (_name, text, releases) => {
  expect(verify(text).loadedBy).toEqual(releases);
});

test("a refusal says that the file is intact, and what the kubelet reads", () => {
  expect(verify(sampleDraFile("1.30"), kubelet(31))).toMatchObject({
    loads: false,
    problems: ["the file is intact, but of generation 1.30, and this kubelet reads only 1.32, 1.35"],
  });
});

test("the policy is compared when it is given, and is a stated condition when not", () => {
  expect(verify(cpu("v2"), { ...kubelet(34), policy: "static" })).toMatchObject({ loads: false });
  expect(verify(cpu("v2"), kubelet(34)).notes).toEqual([expect.stringContaining('the policy "none"')]);
});

test("a release newer than the tables gets a note, and an older one no result", () => {
  expect(verify(sampleDraFile("1.35"), kubelet(40))).toMatchObject({
    loads: true,
    notes: [expect.stringContaining("1.37")],
  });
  expect(verify(sampleDraFile("1.27"), kubelet(26))).toMatchObject({
    loads: undefined,
    problems: [expect.any(String)],
  });
});

test("what a kubelet would silently drop is said", () => {
  const podLevel = cpu("v4", { podEntries: { pod: { cpuSet: "1" } } });
  expect(verify(podLevel, kubelet(35)).notes.join()).toContain("ignores the pod-level assignments");
  expect(verify(podLevel, kubelet(37, true)).notes.join()).not.toContain("ignores");
  for (const text of ["{}", sampleDraFile("1.31").replace(/,"checksum":\d+/, "")]) {
    expect(verify(text, kubelet(34), "dra")).toMatchObject({ loads: true, problems: [expect.any(String)] });
  }
});

test("with a repeated key there is no result", () => {
  expect(verify(cpu("v2").replace("{", '{"checksum":1,'), kubelet(34)).loads).toBeUndefined();
});

describe("versions", () => {
  test.each(["1.34", "v1.34.3", "Kubernetes v1.34.3\n", "v1.34.1-eks-2d5f260", "1.34.2+k3s1"])("%j is 1.34", (text) => {
    expect(parseKubeletMinor(text)).toBe(34);
  });

  test.each(["", "34", "2.0", "1.x", "latest"])("%j is none", (text) => {
    expect(parseKubeletMinor(text)).toBeUndefined();
  });
});
