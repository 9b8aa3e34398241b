export interface DecodedText {
  readonly text: string;
  /** What an editor or shell did to the bytes that Go does not put up with. */
  readonly defect?: string;
}

/** Undoes byte order marks and UTF-16, which Windows tools add when a file is saved or redirected. */
export function decodeText(bytes: Uint8Array): DecodedText {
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
