// Bundles the commands: loaded from node_modules, the imports alone take twice the memory.
import { rm } from "node:fs/promises";
import { build } from "esbuild";

const outdir = process.argv[2] ?? "dist";
await rm(outdir, { recursive: true, force: true });
await build({
  entryPoints: { nodealloc: "src/cli/main.ts", "kubectl-nodealloc": "src/cli/kubectl/main.ts" },
  outdir,
  bundle: true,
  // Each command is a chunk of its own, so `--help` loads none of them.
  splitting: true,
  format: "esm",
  platform: "node",
  target: "node20.19",
  minifyWhitespace: true,
  minifySyntax: true,
  // The CommonJS dependencies call `require` for Node's own modules.
  banner: {
    js: 'import{createRequire as __requireFrom}from"node:module";const require=__requireFrom(import.meta.url);',
  },
  logLevel: "warning",
});
