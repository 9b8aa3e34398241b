import { messageOf } from "../../errors.ts";
import { change, remove } from "./iproute.ts";
import { readTrafficControl } from "./kernel-state.ts";
import { PROBE_IFB_NAME } from "./link-names.ts";
import { bucketCommand, redirectCommand } from "./plan.ts";
import { ourRedirect, rootQdisc } from "./site.ts";

/** A first failure may be a passing one. After these, a new try is made only now and then. */
const PROMPT_TRIES = 3;
const RETRY_MS = 120_000;

export const TRIAL_BUCKET = { rate: 8_000_000n, burst: 20_000n, queue: 40_000n };
const NEEDS = "it needs ip, tc and nsenter, and the kernel modules ifb, sch_tbf, sch_ingress, cls_u32 and act_mirred";

/**
 * Says why this node cannot shape traffic, or nothing if it can. Modules load on demand, so the only way to know is
 * to build a cap; it is built on a link of its own that stays down.
 */
async function whyShapingFails(): Promise<string | undefined> {
  // Entering our own namespace takes the same program and privilege as entering a pod's.
  const namespace = "/proc/self/ns/net";
  const name = PROBE_IFB_NAME;
  const deletion = ["link", "del", "dev", name];
  try {
    await remove(namespace, "ip", [deletion]);
    await change(namespace, "ip", [["link", "add", "name", name, "type", "ifb"]]);
    try {
      await change(namespace, "tc", [
        bucketCommand(name, TRIAL_BUCKET),
        ["qdisc", "add", "dev", name, "clsact"],
        redirectCommand(name, "ingress", name),
      ]);
      const state = await readTrafficControl(namespace, [name]);
      const readable =
        rootQdisc(state, name)?.options?.limit === Number(TRIAL_BUCKET.queue) &&
        ourRedirect(state, name, "ingress")?.stats;
      return readable
        ? undefined
        : "this node cannot check its caps: tc does not show them as JSON; use a newer iproute2";
    } finally {
      await remove(namespace, "ip", [deletion]);
    }
  } catch (error) {
    return `this node cannot shape traffic (${messageOf(error)}); ${NEEDS}`;
  }
}

/** Returns a function that says why this node cannot shape traffic, and asks the kernel no more once it can. */
export function shapingObstacle(): () => Promise<string | undefined> {
  let last: { readonly why?: string; readonly at: number; readonly tries: number } | undefined;
  return async () => {
    if (!last || (last.why && (last.tries < PROMPT_TRIES || performance.now() - last.at > RETRY_MS))) {
      last = { why: await whyShapingFails(), at: performance.now(), tries: (last?.tries ?? 0) + 1 };
    }
    return last.why;
  };
}
