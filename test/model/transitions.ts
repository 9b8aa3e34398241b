import { readFileSync } from "node:fs";
import { onTestFinished } from "vitest";
import { ClaimCache } from "../../src/claims/claim-cache.ts";

const page = readFileSync(new URL("../../docs/architecture.md", import.meta.url), "utf8");

/** The arrows between two states in the page's state diagram, as `From --> To`. */
export const DIAGRAM: string[] = /stateDiagram-v2(.*?)```/s.exec(page)[1].match(/\w+ --> \w+/g);

/** Collects each change of a claim's state, in the same form, until the test ends. A spy would keep every entry. */
export function watchTransitions(): Set<string> {
  const made = new Set<string>();
  const { set } = ClaimCache.prototype;
  ClaimCache.prototype.set = function (next) {
    const from = this.get(next.claim.uid)?.state ?? "Free";
    if (from !== next.state) made.add(`${from} --> ${next.state}`);
    return set.call(this, next);
  };
  onTestFinished(() => void Object.assign(ClaimCache.prototype, { set }));
  return made;
}
