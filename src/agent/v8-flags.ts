import { setFlagsFromString } from "node:v8";

/** Comes before the agent's modules load. */
export function tuneV8(): void {
  // The start, or one burst of pods, would otherwise grow the young generation by 6 to 20 MiB, which V8 is slow to give
  // back.
  setFlagsFromString("--semi-space-growth-factor=1");
  // The optimizing compiler costs 7 MiB, and takes the other core in a burst, for code that seldom stays hot.
  setFlagsFromString("--no-opt");
}

/** A code cache holds for one set of flags, and is read before `tuneV8` runs. */
export function restoreV8Defaults(): void {
  setFlagsFromString("--semi-space-growth-factor=2");
  setFlagsFromString("--opt");
}
