import type { InterfaceRule } from "./settings.ts";

function globToRegExp(glob: string): RegExp {
  const source = glob.replace(/\[(!?)([\w-]+)\]|[^\w]/gu, (token, negated?: string, members?: string) => {
    if (members !== undefined) return `[${negated ? "^" : ""}${members}]`;
    if (token === "*") return ".*";
    return token === "?" ? "." : `\\u{${token.codePointAt(0)?.toString(16)}}`;
  });
  return new RegExp(`^${source}$`, "u");
}

export function ruleMatches(rule: InterfaceRule, name: string): boolean {
  if (rule.name === name) return true;
  try {
    return globToRegExp(rule.name).test(name);
  } catch {
    // A range that runs backwards matches nothing, as in a shell.
    return false;
  }
}

export function ruleFor(rules: readonly InterfaceRule[], name: string): InterfaceRule | undefined {
  return rules.find((rule) => ruleMatches(rule, name));
}

/** A glob such as `*` would also take in every pod's veth, so it stands for hardware only. */
export function coversVirtualLinks(rule: InterfaceRule): boolean {
  return !/^[*?]/.test(rule.name);
}
