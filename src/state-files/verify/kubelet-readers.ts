import type { StateKind } from "../reading.ts";

export type KubeletKind = Exclude<StateKind, "network">;

export interface KubeletRelease {
  /** 34 for 1.34.3. No patch release is known to have changed a format. */
  readonly minor: number;
  /** The feature gate `PodLevelResourceManagers`, from 1.36 on. */
  readonly podLevel: boolean;
}

/** The newest release whose source was compared with these tables. Later ones are taken to behave as it does. */
export const NEWEST_KNOWN_MINOR = 37;
export const FIRST_POD_LEVEL_MINOR = 36;

export interface Reader {
  readonly from: number;
  readonly to: number;
  /** Set where the feature gate changes what is accepted. */
  readonly podLevel?: boolean;
  /** In the order in which a repair prefers them: what most releases read comes first. */
  readonly accepts: readonly string[];
  /** What it decodes a file as whose checksum is 0 or absent. */
  readonly unsigned?: readonly string[];
}

export const READERS: Record<KubeletKind, readonly Reader[]> = {
  dra: [
    { from: 27, to: 27, accepts: ["1.27"] },
    { from: 28, to: 29, accepts: ["1.28", "1.27"] },
    { from: 30, to: 30, accepts: ["1.30", "1.27"] },
    // Kubelet 1.31.4 already has the envelope. Generation 1.31 is taken to be from before that release alone.
    { from: 31, to: 37, accepts: ["1.32", "1.35"] },
  ],
  cpu: [
    { from: 12, to: 17, accepts: ["v1"], unsigned: ["v1"] },
    { from: 18, to: 35, accepts: ["v2", "v1"], unsigned: ["v2", "v1"] },
    { from: 36, to: 36, podLevel: false, accepts: ["v2", "v1"], unsigned: ["v2", "v1"] },
    { from: 36, to: 36, podLevel: true, accepts: ["v2", "v3", "v1"], unsigned: ["v2", "v1"] },
    { from: 37, to: 37, accepts: ["v2", "v4", "v3", "v3named"], unsigned: ["v2"] },
  ],
  memory: [
    { from: 21, to: 35, accepts: ["v1"] },
    { from: 36, to: 36, podLevel: false, accepts: ["v1"], unsigned: ["v1"] },
    { from: 36, to: 36, podLevel: true, accepts: ["v1", "v2"], unsigned: ["v1"] },
    { from: 37, to: 37, accepts: ["v1", "v3", "v2"], unsigned: ["v1"] },
  ],
};

/** `undefined` for a release from before the file existed or had a checksum. */
export function readerOf(kind: KubeletKind, release: KubeletRelease): Reader | undefined {
  const minor = Math.min(release.minor, NEWEST_KNOWN_MINOR);
  return READERS[kind].find(
    ({ from, to, podLevel = release.podLevel }) => from <= minor && minor <= to && podLevel === release.podLevel,
  );
}

/** Takes `1.34`, `v1.34.3`, `v1.31.4-eks-2d5f260`, or all that `kubelet --version` prints. */
export function parseKubeletMinor(version: string): number | undefined {
  const minor = /^(?:Kubernetes )?v?1\.(\d{1,3})(?:\.\d+)?(?:[-+][\w.+-]*)?$/i.exec(version.trim())?.[1];
  return minor === undefined ? undefined : Number(minor);
}
