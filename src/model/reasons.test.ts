import { readdirSync, readFileSync } from "node:fs";
import { expect, test } from "vitest";
import { renderReasonsPage } from "../../scripts/reasons-page.ts";
import { REASONS, remedyFor } from "./reasons.ts";

const names = Object.keys(REASONS);

test("docs/reasons.md is current: run `npm run reasons`", () => {
  expect(readFileSync("docs/reasons.md", "utf8")).toBe(renderReasonsPage());
});

test("the page lists each reason once", () => {
  const listed = Array.from(renderReasonsPage().matchAll(/^\| `(\w+)` \|/gm), ([, name]) => name);
  expect(listed.toSorted()).toEqual(names.toSorted());
});

test("the program gives every reason in the catalogue", () => {
  const source = readdirSync("src", { recursive: true, encoding: "utf8" })
    .filter((file) => file.endsWith(".ts") && !/\.test\.ts$|(^|\/)(testing|generated)\/|^model\/reasons/.test(file))
    .map((file) => readFileSync(`src/${file}`, "utf8"))
    .join("\n")
    // A comment, a comparison or a member of a union type gives nothing.
    .replace(/^\s*(\/\/|\/?\*).*|(?:[!=]==|(?<!\|)\|) "\w+"|"\w+" (?=\| )/gm, "");
  expect(names.filter((name) => !source.includes(`"${name}"`))).toEqual([]);
});

test("a reason from an agent of another release has no remedy", () => {
  expect(remedyFor("FromTheFuture")).toBeUndefined();
});
