/** What an amount on the command line stands for. */
export interface Asked {
  /** In a spelling that `parse` reads back unchanged. */
  readonly text: string;
  readonly deviceClass: string;
  readonly quantity: string;
  /** The name under which a container's `resources` repeat it, so that the scheduler and quotas count it. */
  readonly containerResource?: string;
}

/** A flag of `kubectl nodealloc set`, which is also a column of `top --by-namespace`. */
export interface AmountFlag {
  readonly name: string;
  readonly description: string;
  /** The type of device that it draws on, which also names the claim's request. Flags of one type share a request. */
  readonly deviceType: string;
  readonly capacity: string;
  /** It is asked once, for all of the pod's containers. */
  readonly ofPod?: boolean;
  /** It limits the pod's own link, which a pod with `hostNetwork` lacks. */
  readonly needsPodNetwork?: boolean;
  /** No node guarantees it, so it selects no device. */
  readonly isAlwaysCap?: boolean;
  /** Another tool's pod annotation that says the same. */
  readonly annotation?: string;
  /** A CEL selector for the devices that would not round this quantity up, where devices differ in that. */
  unroundedOn?(quantity: string): string;
  /** Throws `invalid`, with what was probably meant. */
  parse(text: string): Asked;
}
