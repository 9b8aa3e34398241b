// A build step. The cache holds what has been compiled, so an agent is started, with credentials that it must refuse.
import { writeFileSync } from "node:fs";
import { devNull } from "node:os";
import { restoreV8Defaults } from "../../agent/v8-flags.ts";
import { CODE_CACHE, runBundle } from "./program.ts";

process.argv.splice(2, Number.POSITIVE_INFINITY, "agent", "--node-name=none", `--kubeconfig=${devNull}`);
console.error = () => {};
const script = runBundle();
process.once("beforeExit", () => {
  restoreV8Defaults();
  writeFileSync(CODE_CACHE, script.createCachedData());
  process.exitCode = 0;
});
