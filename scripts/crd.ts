import { writeFile } from "node:fs/promises";
import { renderCrd } from "../src/status/crd.ts";

await writeFile("crds/nodeallocations.yaml", renderCrd());
