import type { ClaimedPod } from "./enforcer.ts";

/** By the name of the metric, less `nodealloc_claim_`. A figure that the kernel does not give is absent, never 0. */
export type Figures = Readonly<Record<string, number | undefined>>;

export interface MeasuredPod extends ClaimedPod {
  /** The IDs of its containers that its status shows as killed for lack of memory. */
  readonly oomKilled: readonly string[];
}

/** What one pod uses of one claim. */
export interface Measurement {
  readonly claimUid: string;
  readonly podUid: string;
  readonly figures: Figures;
}

/** A dashboard's panel. `unit` is Grafana's. */
export interface Panel {
  readonly title: string;
  readonly unit: string;
  /** PromQL by legend. The dashboard adds its own matchers to each `nodealloc_claim_` series. */
  readonly queries: Readonly<Record<string, string>>;
}

/** A column of `usage --all-pods`. */
export interface PodColumn {
  readonly figure: string;
  show(value: number): string;
}

/** How `why` reads a running pod's figures for one amount. */
export interface Contest {
  /** The name of its flag. */
  readonly amount: string;
  /** What pods compete for, such as `the disks`. */
  readonly noun: string;
  readonly used: PodColumn;
  /** The figure of the grant. */
  readonly granted: string;
  /** A holder cannot use more than its grant, and may get no other sign of that. */
  readonly isCap?: boolean;
  /** What shows that the pod is held back, if anything does. `sign` can follow "it". */
  heldBack?(figures: Figures): { readonly sign: string; readonly byOwnLimit?: boolean } | undefined;
  /** What the flag would take for a pod that has had these figures, and no less than `least`. */
  enough(figures: Figures, least: number): string;
}

/** How a resource's figures are served and shown. */
export interface UsageDefinition {
  /** The help of each figure. Those whose names end in `_total` are counters. */
  readonly metrics: Readonly<Record<string, string>>;
  /** The figures that take two readings, from the later one and each counter's increase in a second. */
  rates?(figures: Figures, perSecond: Figures): Figures;
  /** The cells of `kubectl nodealloc usage`, by header. */
  readonly columns: Readonly<Record<string, (figures: Figures) => string>>;
  /** Those of `usage --all-pods`. A header in lower case is its name for `--sort-by`. */
  readonly podColumns: Readonly<Record<string, PodColumn>>;
  readonly contests: readonly Contest[];
  readonly panels: readonly Panel[];
}

/** What `GET /usage` is asked about, all by UID. The Node stands for its devices. */
export interface UsageQuestion {
  readonly claims?: readonly string[];
  readonly pods?: readonly string[];
  readonly nodes?: readonly string[];
}

/** One entry of the agent's answer: of a pod and its claim, of a whole pod, or of a device. */
export interface UsageSample {
  readonly claimUid?: string;
  readonly podUid?: string;
  readonly device?: string;
  readonly figures: Figures;
  /** When it was read, in milliseconds on the node's clock. */
  readonly at: number;
}

/** More would not fit the headers of one request. */
export const MAX_UIDS_ASKED = 100;
