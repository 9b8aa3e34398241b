import type { ClaimReader } from "../claims/claim-reader.ts";
import type { Verdict } from "../claims/enforcer.ts";
import type { Notify } from "../claims/notice.ts";
import type { Effects } from "../claims/ports.ts";
import type { EnforcementMode, Resource } from "../claims/resource.ts";
import { NodeallocError } from "../errors.ts";
import type { Logger } from "../logger.ts";
import { ClaimFiles } from "../runtime/cdi/claim-files.ts";
import { AgentGate } from "../runtime/cdi/gates.ts";
import { ClaimEffects } from "./claim-effects.ts";
import { KeyedLock } from "./keyed-lock.ts";

export interface EnforcementOptions {
  readonly mode: EnforcementMode;
  readonly resources: readonly Resource[];
  readonly stateDir: string;
  readonly cdiDir: string;
  readonly nriSocket: string;
  readonly notify: Notify;
  readonly log: Logger;
}

export interface Availability {
  readonly ready: boolean;
  readonly reason: "NriSynchronized" | "EnforcementOff" | "NriConnecting" | "NriUnavailable";
  readonly message: string;
}

export interface EnforcementCounters {
  readonly driftRepairs: number;
  readonly refusals: number;
  readonly lapses: number;
  readonly reconnects: number;
}

export interface Enforcement extends Effects {
  start(claims: ClaimReader): Promise<void>;
  stop(): Promise<void>;
  availability(): Availability;
  verdictOf(claimUid: string): Verdict | undefined;
  subscribe(listener: (claimUid?: string) => void): () => void;
  sweep(): Promise<readonly string[]>;
  counters(): EnforcementCounters;
}

export function createEnforcement(options: EnforcementOptions): Enforcement {
  if (options.mode !== "none") throw new NodeallocError("unsupported", "only `enforcement: none` is available");
  const effects = new ClaimEffects({ ...options, files: new ClaimFiles(options), lock: new KeyedLock() });
  let reader: ClaimReader | undefined;
  return {
    async start(claims) {
      reader = claims;
      new AgentGate(options.stateDir).close();
    },
    stop: async () => {},
    whenReady: async () => {},
    ensure: (claim) => effects.ensure(claim),
    withdraw: (uid) => effects.withdraw(uid),
    remove: (uid, claim) => effects.remove(uid, claim),
    hasLiveSandbox: () => false,
    availability: () => ({ ready: true, reason: "EnforcementOff", message: "Grants are counted and not enforced." }),
    verdictOf: () => undefined,
    subscribe: () => () => {},
    async sweep() {
      const claims = reader;
      return claims ? effects.sweep(() => claims.protectedUids()) : [];
    },
    counters: () => ({ driftRepairs: 0, refusals: 0, lapses: 0, reconnects: 0 }),
  };
}
