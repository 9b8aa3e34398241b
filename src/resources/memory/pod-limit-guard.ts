import { type FSWatcher, watch } from "node:fs";
import { join } from "node:path";
import type { ObjectRef } from "../../claims/cluster.ts";
import type { Logger } from "../../logger.ts";
import { qualifiedName } from "../../names.ts";
import { hugetlbLimitFiles } from "./cgroups.ts";
import { holdHugePageLimits } from "./pod-cgroup.ts";
import type { HugePageLimits } from "./pod-plan.ts";

interface Guarded {
  readonly directory: string;
  readonly limits: HugePageLimits;
  readonly claimUids: readonly string[];
}

/**
 * Puts a pod's huge page limits back as soon as they are overwritten. Kubelet zeroes them in an in-place resize,
 * at times after the runtime's last event, and until the next read-back a first write to a page would be fatal.
 */
export class PodLimitGuard {
  private readonly pods = new Map<string, Guarded & { readonly watchers: FSWatcher[] }>();

  constructor(private readonly log: Logger) {}

  guard(pod: ObjectRef, guarded: Guarded): void {
    const earlier = this.pods.get(pod.uid)?.watchers ?? [];
    const watchers: FSWatcher[] = [];
    this.pods.set(pod.uid, { ...guarded, watchers });
    const complain = (err: unknown): void =>
      this.log.warn(
        { pod: qualifiedName(pod), err },
        "cannot watch the pod's huge page limits; read-back will keep them",
      );
    try {
      for (const kind of guarded.limits.keys()) {
        for (const name of hugetlbLimitFiles(kind, guarded.directory)) {
          const file = join(guarded.directory, name);
          watchers.push(watch(file, { persistent: false }, () => this.restore(pod)).on("error", complain));
        }
      }
    } catch (error) {
      complain(error);
    }
    // Only now, so that no write goes unseen.
    for (const watcher of earlier) watcher.close();
  }

  release(podUid: string): void {
    for (const watcher of this.pods.get(podUid)?.watchers ?? []) watcher.close();
    this.pods.delete(podUid);
  }

  releaseClaims(isGone: (claimUid: string) => boolean): void {
    for (const [podUid, { claimUids }] of this.pods) {
      if (claimUids.some(isGone)) this.release(podUid);
    }
  }

  private restore(pod: ObjectRef): void {
    const guarded = this.pods.get(pod.uid);
    if (!guarded) return;
    try {
      if (holdHugePageLimits(guarded.directory, guarded.limits)) {
        this.log.info({ pod: qualifiedName(pod) }, "restored the pod's huge page limits");
      }
    } catch (err) {
      // The cgroup may just have gone. Anything else shows in the next read-back.
      this.log.debug({ pod: qualifiedName(pod), err }, "cannot restore the pod's huge page limits");
    }
  }
}
