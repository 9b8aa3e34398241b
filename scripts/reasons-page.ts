import {
  CAVEATS,
  CONDITIONS,
  CONFIRMATIONS,
  DIAGNOSES,
  EVENTS,
  type Explanation,
  FINDINGS,
  GUARANTEES,
  LAPSES,
  PROBLEMS,
} from "../src/model/reasons.ts";

const HEAD = `# Reasons

<!-- Generated from src/model/reasons.ts by \`npm run reasons\`. -->

The message beside a reason has the details. [\`why\` and \`doctor\`](troubleshooting.md) print these remedies.`;

const SECTIONS: readonly [title: string, lead: string, reasons: Record<string, Explanation>][] = [
  ["Answers of why", "`kubectl nodealloc why` gives these, or a reason from below.", DIAGNOSES],
  [
    "Enforced claims",
    "The `Enforced` condition in a claim's `status.devices` is True with these.\n" +
      "`GrantBelowRequest`, `PodNotLimited` and `ShapedInPod` also raise an Event on the pod.",
    { ...CONFIRMATIONS, ...CAVEATS },
  ],
  ["Claims that are not enforced", "`Enforced` is False with these, or with a [finding](#findings).", LAPSES],
  ["Guarantees", "A claim's `Guaranteed` condition is True only with the first of these.", GUARANTEES],
  [
    "Problems of claims and devices",
    "These are in the [NodeAllocation](nodeallocation.md)'s `problems`. The last four are its\n" +
      "[flags](nodeallocation.md#flags).",
    PROBLEMS,
  ],
  ["Findings", "These are in the NodeAllocation's `findings`, and make `ResourcesAvailable` False.", FINDINGS],
  ["Conditions", "These explain the NodeAllocation's [conditions](nodeallocation.md#conditions).", CONDITIONS],
  ["Events", "The last five Events are on the Node, and the others on the pod.", EVENTS],
];

/** A remedy of at most this many words is quicker to read again than to look up. */
const SHORT_REMEDY = 4;

export function renderReasonsPage(): string {
  const references = new Map<string, string>();
  const remedyCell = (title: string, reason: string, remedy = ""): string => {
    const reference = references.get(remedy);
    if (reference) return reference;
    const anchor = title.toLowerCase().replaceAll(" ", "-");
    if (remedy.split(" ").length > SHORT_REMEDY) references.set(remedy, `See [\`${reason}\`](#${anchor}).`);
    return remedy;
  };
  const sections = SECTIONS.map(([title, lead, reasons]) => {
    const rows = Object.entries(reasons).map(
      ([reason, { meaning, remedy }]) => `| \`${reason}\` | ${meaning} | ${remedyCell(title, reason, remedy)} |`,
    );
    return [`## ${title}`, "", lead, "", "| Reason | Meaning | Remedy |", "| --- | --- | --- |", ...rows].join("\n");
  });
  return `${[HEAD, ...sections].join("\n\n")}\n`;
}
