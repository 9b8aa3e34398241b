/** The versions of kubelet and of the container runtime that have a fault which matters to us. */

import { fail, pass, type Result, skip, warn } from "../../model/check.ts";
import { listSome } from "../../support/short-list.ts";
import type { NodeFacts } from "../cluster/facts.ts";
import type { Mode } from "./check.ts";

type Version = readonly [major: number, minor: number, patch: number];

interface KnownFault {
  affects(node: NodeFacts): boolean;
  result(where: string): Result;
}

/** Whether `text` holds a version from `first` up to, and without, `fixed`. */
function isBetween(text: string, first: Version, fixed: Version): boolean {
  const parts = /(\d+)\.(\d+)\.(\d+)/.exec(text)?.slice(1).map(Number);
  const compare = (other: Version): number =>
    other.map((part, index) => (parts?.[index] ?? 0) - part).find((difference) => difference !== 0) ?? 0;
  return parts !== undefined && compare(first) >= 0 && compare(fixed) < 0;
}

function hasContainerd({ runtimeVersion }: NodeFacts, first: Version, fixed: Version): boolean {
  return runtimeVersion.startsWith("containerd:") && isBetween(runtimeVersion, first, fixed);
}

const KNOWN_FAULTS: readonly KnownFault[] = [
  {
    affects: (node) => isBetween(node.kubeletVersion, [0, 0, 0], [1, 34, 0]),
    result: (where) =>
      fail(
        `kubelet is older than 1.34 on ${where}`,
        "Upgrade it, or keep the agent off those nodes with nodeSelector.",
      ),
  },
  {
    affects: (node) => isBetween(node.kubeletVersion, [1, 34, 0], [1, 34, 2]),
    result: (where) =>
      warn(`kubelet on ${where} can hang once a driver has been idle for 30 minutes`, "Upgrade it to 1.34.2 or later."),
  },
  {
    affects: ({ kubeletVersion }) =>
      isBetween(kubeletVersion, [1, 34, 0], [1, 34, 4]) || isBetween(kubeletVersion, [1, 35, 0], [1, 35, 1]),
    result: (where) =>
      warn(
        `kubelet on ${where} never starts a pod that lists a claim of its own after one that another pod already uses`,
        "List a pod's own claims first in spec.resourceClaims, or upgrade to 1.34.4, 1.35.1 or later.",
      ),
  },
  {
    affects: (node) => hasContainerd(node, [0, 0, 0], [1, 7, 0]),
    result: (where) => fail(`containerd on ${where} has neither CDI nor NRI`, "Upgrade it to 1.7.2 or later."),
  },
  {
    affects: (node) => hasContainerd(node, [1, 7, 0], [1, 7, 2]),
    result: (where) =>
      fail(
        `containerd on ${where} ignores the CDI devices that kubelet passes, so containers start without their grants`,
        "Upgrade it to 1.7.2 or later.",
      ),
  },
  {
    affects: (node) => !/^(containerd:|cri-o:|$)/.test(node.runtimeVersion),
    result: (where) =>
      warn(`the runtime on ${where} is neither containerd nor CRI-O`, "Use a runtime that has CDI and NRI."),
  },
];

export function checkNodeVersions(
  nodes: readonly NodeFacts[] | undefined,
  mode: Mode,
  only?: string,
): Result | Result[] {
  if (!nodes) return skip("you may not read Nodes");
  if (nodes.length === 0)
    return fail(only ? `there is no Node named ${only}` : "there are no Nodes", "Check --node-name and the context.");
  const found = (mode === "manage" ? KNOWN_FAULTS : []).flatMap(({ affects, result }) => {
    const names = nodes.filter(affects).map(({ name }) => name);
    return names.length > 0 ? [result(listSome(names))] : [];
  });
  const kubelets = listSome(nodes.map((node) => node.kubeletVersion));
  return found.length > 0 ? found : pass(`kubelet ${kubelets}; ${listSome(nodes.map((node) => node.runtimeVersion))}`);
}
