import { bigintAsText } from "../json-values.ts";

// Control characters, and the invisible ones that break lines or reorder text.
const UNSAFE = /[\p{Cc}\p{Zl}\p{Zp}\p{Bidi_Control}\ufeff]/gu;

/** Makes one line of outside text safe for a terminal. The escapes are JSON's, so a line of JSON stays valid. */
export function escapeControls(text: string): string {
  return text.replace(UNSAFE, (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

/** Indented JSON that is safe for a terminal. */
export function renderJson(value: unknown): string {
  const json = JSON.stringify(value, bigintAsText, 2);
  return json.split("\n").map(escapeControls).join("\n");
}
