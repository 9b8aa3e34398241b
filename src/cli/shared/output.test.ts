import { expect, test } from "vitest";
import { renderTable } from "./output.ts";

test("columns line up, and empty cells keep their place", () => {
  expect(renderTable(["NAME", "PODS"], [["a-long-name", "2"], ["", "10"], ["b"]])).toBe(
    ["NAME          PODS", "a-long-name   2", "-             10", "b             -"].join("\n"),
  );
});

test("a cell cannot forge a row or colour the terminal", () => {
  expect(renderTable(["NAME"], [["a\nb\u001b[31m"]])).toBe("NAME\na\\u000ab\\u001b[31m");
});

test("one huge cell does not widen the other rows", () => {
  const [header] = renderTable(["A", "B"], [["x".repeat(10_000), "y"]]).split("\n");
  expect(header).toHaveLength(104);
});
