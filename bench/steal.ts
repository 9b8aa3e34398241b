import { readFileSync } from "node:fs";

export const STOLEN = "Reference: CPU time stolen, %";

function ticks(): { all: number; stolen: number } {
  const fields = (readFileSync("/proc/stat", "utf8").split("\n")[0] ?? "").split(/\s+/).slice(1, 9).map(Number);
  return { all: fields.reduce((sum, each) => sum + each), stolen: fields[7] ?? 0 };
}

/** Returns what reads the share of time that the hypervisor has since given to others, which spoils any timing. */
export function meterSteal(): () => number {
  const before = ticks();
  return () => {
    const now = ticks();
    return (100 * (now.stolen - before.stolen)) / (now.all - before.all);
  };
}
