import { requestsOf } from "../model/claim-info.ts";
import type { AdmissionResult } from "../model/claim-reader.ts";
import type { ContainerLimits } from "../model/enforcer.ts";
import type { Container, Sandbox } from "../model/sandbox.ts";
import type { Pod } from "../pods/pod.ts";
import type { ClaimFiles } from "../runtime/cdi/claim-files.ts";
import { type GateMarker, parseMarker } from "../runtime/cdi/gates.ts";
import { placeMounts } from "../runtime/cdi/relocate.ts";
import { GRANT_MOUNT_OPTIONS } from "../runtime/cdi/spec.ts";
import type { Adjustment, Mount, RuntimeHandler } from "../runtime/nri/handler.ts";
import { messageOf, unavailable } from "../support/errors.ts";
import { Deadline, until } from "../support/waiting.ts";
import type { Context } from "./context.ts";
import { bindClaims } from "./pod-claims.ts";
import type { Resync } from "./resync.ts";

// Long enough for a watch that lags behind kubelet. The whole node waits with us.
const MAX_WATCH_WAIT_MS = 700;
// Kubelet rewrites the pod's own cgroup around a resize, sometimes after the runtime has answered.
const AFTER_RESIZE_MS = 2000;

type Operation = "Start" | "Update";

/** Answers the runtime: a pod gets the limits of its own claims, or under `required` does not start. */
export class NriHooks implements RuntimeHandler {
  constructor(
    private readonly context: Context,
    private readonly resync: Resync,
    private readonly files: ClaimFiles,
    /** The runtime has applied one of our CDI specs to a container. */
    private readonly gatePassed: () => void,
  ) {}

  /** Gets slow work under way. Whatever goes wrong here, the pod's first container meets again and reports. */
  async runSandbox(sandbox: Sandbox, budgetMs: number): Promise<void> {
    const { pods, clock } = this.context;
    const pod = pods.add(sandbox);
    if (bindClaims(this.context, pod) !== undefined) return;
    // Refusing a sandbox can leave containerd 2 unable to restart.
    const applied = this.resync.limits.apply(pod).catch(() => {});
    // A wait gives a slow node more time than the container's call alone has, but holds up other pods that are starting.
    if (pods.all().some((other) => other !== pod && other.state === "pending")) return;
    await new Deadline(clock, budgetMs).meet(applied).catch(() => {});
  }

  async createContainer(
    sandbox: Sandbox,
    container: Container,
    mounts: readonly Mount[],
    budgetMs: number,
  ): Promise<Adjustment | undefined> {
    const { claims, pods, clock } = this.context;
    const deadline = new Deadline(clock, budgetMs);
    const pod = pods.add(sandbox);
    pod.creating(container);

    // Each marker is a mount from one of our CDI specs, and names a claim that the container asks for.
    const markers = mounts.flatMap(({ source, destination }) => {
      const marker = parseMarker(source);
      return marker ? [{ ...marker, destination }] : [];
    });
    if (markers.length > 0) this.gatePassed();

    // Kubelet may know of the pod's claims before our watch does.
    const admission = (): AdmissionResult => claims.admissionOf(sandbox.pod.uid);
    const isReady = (): boolean => admission().blocked === undefined && !foreignMarker(admission(), markers);
    if (!isReady()) {
      const timeout = new AbortController();
      const cancel = clock.after(Math.min(MAX_WATCH_WAIT_MS, budgetMs / 2), () => timeout.abort());
      await until(isReady, (listener) => claims.subscribe(listener), timeout.signal).finally(cancel);
    }

    // Refused in every mode: left as it is, the marker would fail the container for good.
    const foreign = foreignMarker(admission(), markers);
    if (foreign) throw this.#refusal(pod, "Start", admission().blocked ?? foreign);
    const objection = bindClaims(this.context, pod);
    if (objection !== undefined) this.#refuseOrReport(pod, "Start", objection);
    pod.allowStart();

    const onError = (error: unknown): undefined => this.#limitsFailed(pod, "Start", error);
    await deadline.meet(this.resync.limits.apply(pod)).catch(onError);
    const limits = await deadline.meet(this.resync.limits.adjust(pod, container)).catch(onError);
    if (!limits && markers.length === 0) return undefined;

    const grantFiles = markers.map(({ claimUid, request, destination }) => ({
      source: this.files.grantFile(claimUid, request),
      destination,
      options: GRANT_MOUNT_OPTIONS,
    }));
    return { limits: limits ?? {}, ...placeMounts(grantFiles, mounts) };
  }

  containerStarted(sandboxId: string, container: Container): void {
    const pod = this.context.pods.bySandbox(sandboxId);
    if (!pod?.started(container)) return;
    this.resync.changed([pod]);
    this.resync.engine.request([pod]);
    this.resync.readBackSoon(pod);
  }

  async updateContainer(sandboxId: string, change: Container, budgetMs: number): Promise<ContainerLimits | undefined> {
    const pod = this.context.pods.bySandbox(sandboxId);
    if (!pod) return undefined;
    return new Deadline(this.context.clock, budgetMs)
      .meet(this.resync.limits.adjust(pod, pod.updating(change)))
      .catch((error: unknown) => this.#limitsFailed(pod, "Update", error));
  }

  containerUpdated(sandboxId: string, containerId: string): void {
    const pod = this.context.pods.bySandbox(sandboxId);
    if (!pod) return;
    pod.updated(containerId);
    this.resync.readBackSoon(pod);
    this.context.clock.after(AFTER_RESIZE_MS, () => this.resync.readBackSoon(pod));
  }

  containerEnded(sandboxId: string, containerId: string): void {
    this.context.pods.bySandbox(sandboxId)?.ended(containerId);
  }

  sandboxEnded(sandboxId: string): void {
    const pod = this.context.pods.bySandbox(sandboxId);
    if (pod) this.context.pods.end(pod);
  }

  /** A pod that claims nothing always goes on. */
  #limitsFailed(pod: Pod, operation: Operation, error: unknown): undefined {
    if (pod.claims.size > 0) this.#refuseOrReport(pod, operation, error);
    else this.context.reporter.notEnforced(pod.sandbox.pod, `${messageOf(error)} (allowed: the pod has no claim)`);
  }

  #refuseOrReport(pod: Pod, operation: Operation, cause: unknown): void {
    if (this.context.mode === "required") throw this.#refusal(pod, operation, cause);
    pod.generation++;
    this.context.reporter.notEnforced(pod.sandbox.pod, `${messageOf(cause)} (allowed by enforcement: bestEffort)`);
  }

  #refusal(pod: Pod, operation: Operation, cause: unknown): Error {
    this.context.reporter.refused(pod.sandbox.pod, operation, messageOf(cause));
    return unavailable("nodealloc", cause);
  }
}

function foreignMarker({ claims }: AdmissionResult, markers: readonly GateMarker[]): string | undefined {
  const foreign = markers.find(
    ({ claimUid, request }) => !claims.some((claim) => claim.uid === claimUid && requestsOf(claim).includes(request)),
  );
  // By UID alone: the claim's name may be another tenant's.
  return (
    foreign &&
    `the container asks for request ${JSON.stringify(foreign.request)} of the claim with UID ` +
      `${JSON.stringify(foreign.claimUid)}, which is not known to be reserved for this pod`
  );
}
