export interface DecodedText {
  readonly text: string;
  /** What an editor or shell did to the bytes that Go does not put up with. */
  readonly defect?: string;
}

// biome-ignore lint/suspicious/noControlCharactersInRegex: JSON never holds a raw escape, so none of it is lost
const COLOUR_CODE = /\u001b\[[\d;]{0,20}m/g;

/** Undoes what happens to a file on its way through a terminal, an editor or a ticket. */
export function decodeText(bytes: Uint8Array): DecodedText {
  const decoded = decodeCharacters(bytes);
  const text = decoded.text.replace(COLOUR_CODE, "");
  if (text.length < decoded.text.length) return { text, defect: "it holds a terminal's colour codes" };
  const fence = /^```\w*\r?\n/.exec(text)?.[0];
  if (!fence || !text.trimEnd().endsWith("```")) return decoded;
  return { text: text.trimEnd().slice(fence.length, -3), defect: "it is wrapped in a Markdown fence" };
}

/** Windows tools add a byte order mark, or write UTF-16, when a file is saved or redirected. */
function decodeCharacters(bytes: Uint8Array): DecodedText {
  const buffer = Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length);
  const head = buffer.toString("hex", 0, 4);
  const littleEndian = /^(?:fffe|7b00(?!00)..00)/.test(head);
  if (littleEndian || /^(?:feff|007b00(?!00))/.test(head)) {
    const units = Buffer.from(buffer.subarray(0, buffer.length & ~1));
    const text = (littleEndian ? units : units.swap16()).toString("utf16le");
    return { text: text.replace(/^\ufeff/, ""), defect: "it is encoded as UTF-16, not UTF-8" };
  }
  const text = buffer.toString("utf8");
  if (!text.startsWith("\ufeff")) return { text };
  return { text: text.replace(/^\ufeff+/, ""), defect: "it starts with a byte order mark" };
}
