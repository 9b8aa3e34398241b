import { constants } from "node:fs";
import { open } from "node:fs/promises";
import { invalid, NodeallocError } from "../support/errors.ts";

export const MAX_BYTES = 64 * 1024 * 1024;
export const TOO_LARGE = "it is larger than 64 MiB, which no state file is";

/** Reads a regular file of at most 64 MiB. System errors, such as `ENOENT`, pass through. */
export async function loadStateBytes(path: string): Promise<Buffer> {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const file = await open(path, constants.O_RDONLY | constants.O_NONBLOCK);
  try {
    const stats = await file.stat();
    if (!stats.isFile()) throw invalid(`${path} is not a regular file`);
    if (stats.size > MAX_BYTES) throw new NodeallocError("unsupported", TOO_LARGE);
    return await collectBytes(file.createReadStream({ autoClose: false }));
  } finally {
    await file.close();
  }
}

/** Reads a stream to its end, or until it has passed the limit. */
export async function collectBytes(
  stream: AsyncIterable<Buffer>,
  limit = MAX_BYTES,
  tooLarge = TOO_LARGE,
): Promise<Buffer> {
  const chunks: Buffer[] = [];
  let size = 0;
  for await (const chunk of stream) {
    size += chunk.length;
    if (size > limit) throw new NodeallocError("unsupported", tooLarge);
    chunks.push(chunk);
  }
  return Buffer.concat(chunks);
}
