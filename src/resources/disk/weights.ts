/**
 * The weights that give each holder its share of a disk while every other cgroup is busy too.
 *
 * A cgroup's share is what it is owed, plus its part of what nobody is owed. A parent's share is the sum of its
 * children's, plus a part for children that are still to come. The kernel compares only siblings, and lends the share of
 * one that is idle to the others.
 */

export interface Branch {
  readonly path: string;
  /** A fraction of the disk. */
  readonly owed?: number;
  /** It has used the disk of late. */
  readonly isBusy?: boolean;
  readonly children?: readonly Branch[];
}

const MOST_WEIGHT = 10_000;
/** In parts of an idle cgroup. With equal parts, a busy holder would leave a busy pod among 100 idle ones almost nothing. */
const BUSY_PARTS = 30;
/** Pods that start while the agent is away have the default weight, a hundredth of the most. */
const SPARE_PARTS = 10;

const total = (numbers: readonly number[]): number => numbers.reduce((sum, each) => sum + each, 0);

function owedTo({ owed = 0, children = [] }: Branch): number {
  return owed + total(children.map(owedTo));
}

/** Its children compete with something that is owed a share, and so need weights. */
const isContested = ({ children = [] }: Branch): boolean => children.some((child) => owedTo(child) > 0);

function partsOf(branch: Branch): number {
  if (!branch.children?.length) return branch.isBusy ? BUSY_PARTS : 1;
  return total(branch.children.map(partsOf)) + (isContested(branch) ? SPARE_PARTS : 0);
}

/** By path. If more than the whole disk is owed, each has less in proportion. */
export function weightsBelow(root: Branch): Map<string, number> {
  const perPart = Math.max(0.01, 1 - owedTo(root)) / partsOf(root);
  const weigh = (parent: Branch): (readonly [string, number])[] => {
    const children = isContested(parent) ? (parent.children ?? []) : [];
    const shares = children.map((child) => owedTo(child) + perPart * partsOf(child));
    const scale = MOST_WEIGHT / Math.max(...shares);
    const own = children.map((child, at) => {
      const round = owedTo(child) > 0 ? Math.ceil : Math.floor;
      return [child.path, Math.min(MOST_WEIGHT, Math.max(1, round(scale * (shares[at] ?? 0))))] as const;
    });
    return [...own, ...children.flatMap(weigh)];
  };
  return new Map(weigh(root));
}
