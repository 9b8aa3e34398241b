import { foldKey } from "./go/decode.ts";
import { JsonReader } from "./go/json-reader.ts";
import type { StateKind } from "./reading.ts";

/** The source text of each key of the root, by folded name. */
export type RootKeys = ReadonlyMap<string, string>;

/** Checks the syntax of the whole text. A root that is no object has no keys. */
export function rootKeysOf(text: string): RootKeys {
  const json = new JsonReader(text);
  const keys = new Map<string, string>();
  if (json.peek() === "{") json.object((key) => keys.set(foldKey(key), json.source()));
  else json.source();
  json.end();
  return keys;
}

export function kindOfRoot(root: RootKeys): StateKind | undefined {
  // Kubelet wraps other checkpoints in a `data` key too, so only what is inside tells.
  const data = root.get("data") ?? "";
  const dual = root.has("datachecksum");
  if (root.has("pod_entries")) return "network";
  if (root.has("defaultcpuset") || (dual && /"defaultCpuSet\\"/i.test(data))) return "cpu";
  if (root.has("machinestate") || (dual && /"machineState\\"/i.test(data))) return "memory";
  if (data.startsWith('"') && /"(?:DRACheckpoint|ClaimInfoStateList)\\"/.test(data)) return "dra";
  if (root.has("version") && root.has("checksum") && root.size === (root.has("entries") ? 3 : 2)) return "dra";
  return /"ClaimUID"/.test(root.get("entries") ?? "") ? "dra" : undefined;
}

/** For text that is not valid JSON: each writer starts its file in its own way. */
export function kindOfRemnant(text: string): StateKind | undefined {
  const head = text.slice(0, 1000).replace(/\s/g, "");
  if (/^\{(?:"Data":"\{\\"kind\\":\\"DRA|"version":"v1","(?:entries":\[|checksum"))/.test(head)) return "dra";
  const [, second, firstOfState] = /^\{"policyName":"\w*","(\w+)"(?::\{"(.))?/.exec(head) ?? [];
  if (second?.toLowerCase() === "defaultcpuset") return "cpu";
  if (second !== "machineState" || firstOfState === undefined) return undefined;
  if (head.includes('"egress_state"')) return "network";
  return head.includes('"numberOfAssignments"') ? "memory" : undefined;
}
