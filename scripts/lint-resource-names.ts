// Fails when a file outside a resource's folder names it. Biome forbids the imports; this finds the strings.
import { readdirSync, readFileSync } from "node:fs";
import { RESOURCES } from "../src/resources/registry.ts";

/** Kubernetes and Linux use these words too, and the rest of the program must be able to. */
const COMMON_WORDS = ["memory", "hugepages", "cpu"];
/** Its remedies name the settings of every resource. */
const CATALOGUE = "model/reasons.ts";

const files = readdirSync("src", { recursive: true, encoding: "utf8" }).filter(
  (file) =>
    file.endsWith(".ts") && file !== CATALOGUE && !/\.test\.ts$|(^|\/)(testing|generated|state-files)\//.test(file),
);
for (const { name, deviceTypes } of RESOURCES) {
  const words = [name, ...deviceTypes.map(({ type }) => type)].filter((word) => !COMMON_WORDS.includes(word));
  const naming = new RegExp(
    [`\\b${name}\\.(\\$|nodealloc|enabled)`, ...words.map((word) => `["'\`]${word}["'\`.]`)].join("|"),
  );
  for (const file of files.filter((each) => !each.startsWith(`resources/${name}/`))) {
    const at = readFileSync(`src/${file}`, "utf8")
      .split("\n")
      .findIndex((line) => naming.test(line));
    if (at < 0) continue;
    console.error(`src/${file}:${at + 1} names the resource ${name}; put that in its definition instead`);
    process.exitCode = 1;
  }
}
