// What each release wrote or accepted. Never change the fixtures: every later release must read them.
import { readdirSync, readFileSync } from "node:fs";
import { load } from "js-yaml";
import { describe, expect, test } from "vitest";
import { renderChart } from "../../scripts/deploy/generated-files.ts";
import { parseConfig } from "../../src/agent/config/load.ts";
import { decodeRecord, seal } from "../../src/checkpoint/record.ts";
import { bigintAsText } from "../../src/support/json-values.ts";
import { helmProgram } from "./tools.ts";

describe.each(readdirSync(new URL("fixtures", import.meta.url)))("release %s", (release) => {
  const fixtures = new URL(`fixtures/${release}/`, import.meta.url);
  const read = (name) => readFileSync(new URL(name, fixtures));

  function expectReadAsThen(bytes) {
    const file = parseConfig(bytes, "test");
    const configs = [file.base, file.forNode({ "example.com/network": "fast" })];
    expect(JSON.parse(JSON.stringify(configs, bigintAsText))).toMatchObject(JSON.parse(read("config-as-read.json")));
  }

  test.each(readdirSync(new URL("claims", fixtures)))("its record %s opens, and is written back the same", (name) => {
    const bytes = read(`claims/${name}`);
    expect(String(seal(decodeRecord(bytes).record))).toBe(String(bytes));
  });

  test("a configuration with each of its keys means what it meant", () => {
    expectReadAsThen(read("config.yaml"));
  });

  test.each([3, 4])("with Helm %i its values render, and carry that configuration to the agent", async (major) => {
    const values = { ...load(read("values.yaml")), config: load(read("config.yaml")) };
    const objects = await renderChart(await helmProgram(major), values);
    const { metadata } = objects.find(({ kind }) => kind === "DaemonSet").spec.template;
    expectReadAsThen(Buffer.from(metadata.annotations["nodealloc.dev/config"]));
  });
});
