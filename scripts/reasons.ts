import { writeFile } from "node:fs/promises";
import { renderReasonsPage } from "./reasons-page.ts";

await writeFile("docs/reasons.md", renderReasonsPage());
