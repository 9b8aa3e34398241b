import { readingOf } from "../../state-files/read.ts";
import { headingJsonOf, headingOf } from "./heading.ts";
import { openInput } from "./input.ts";
import { inspectRecords } from "./records.ts";
import { type Report, section } from "./report.ts";
import { stateLines } from "./state-tables.ts";

/** Shows the content even when the checksum is wrong, since that is when it is needed; the exit status then is 1. */
export async function inspect(path: string): Promise<Report> {
  const input = await openInput(path);
  if (input.type === "records") return inspectRecords(input);
  const reading = readingOf(input.file);
  const [json, lines] = [headingJsonOf(path, reading), headingOf(path, reading)];
  if (reading.status !== "readable") return { good: false, json, lines };
  return {
    good: reading.checksum !== "mismatch",
    json: { ...json, ...reading.state, notes: reading.notes },
    lines: [...lines, ...stateLines(reading.state), ...section("Notes", reading.notes)],
  };
}
