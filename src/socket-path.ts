import { NodeallocError } from "./errors.ts";

const MAX_SOCKET_PATH_BYTES = 107;

/** Node binds a longer path without an error, under a name cut short that nobody can find. */
export function checkSocketPath(path: string, flag: string): string {
  const bytes = Buffer.byteLength(path);
  if (bytes <= MAX_SOCKET_PATH_BYTES) return path;
  const limit = `a socket's path can have at most ${MAX_SOCKET_PATH_BYTES}`;
  throw new NodeallocError(
    "invalid",
    `the socket path ${path} has ${bytes} bytes and ${limit}; choose a shorter ${flag}`,
  );
}
