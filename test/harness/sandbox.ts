import { type ChildProcess, spawn } from "node:child_process";
import { once } from "node:events";
import { type AddressInfo, createServer } from "node:net";
import { tmpdir } from "node:os";
import { createInterface } from "node:readline";
import { NODE_A, repositoryPath } from "./layout.ts";
import type { Progress } from "./tools.ts";

/** Private namespaces and cgroups with nothing in them yet. They last until `close`, or the end of this process. */
export interface Sandbox {
  readonly initPid: number;
  readonly runDir: string;
  /** The port on the host's loopback that leads to the API server's. */
  readonly apiPort: number;
  close(): Promise<void>;
}

/** Queues for the machine's one test cluster. */
export async function openSandbox(logDir: string, path: string, progress: Progress): Promise<Sandbox> {
  // In a session of its own, the keeper outlives a signal to our process group, and cleans up after it.
  const keeper = spawn("sh", [repositoryPath("test/harness/node/keeper.sh"), tmpdir(), logDir], {
    detached: true,
    cwd: "/",
    env: { PATH: path },
  });
  const ended = once(keeper, "exit");
  let complaints = "";
  keeper.stderr.on("data", (text: Buffer) => {
    complaints += text;
  });
  for await (const line of createInterface(keeper.stdout)) {
    if (line === "queued") progress("waiting for another test cluster on this machine to end");
    const [, initPid, runDir] = /^started (\d+) (.+)$/.exec(line) ?? [];
    if (!initPid || !runDir) continue;
    const { relay, apiPort } = await startRelay(initPid);
    const close = async (): Promise<void> => {
      relay.kill();
      keeper.stdin.end();
      await ended;
    };
    return { initPid: Number(initPid), runDir, apiPort, close };
  }
  await ended;
  throw new Error(`cannot make the test cluster's namespaces and cgroups:\n${complaints}`);
}

async function startRelay(initPid: string): Promise<{ relay: ChildProcess; apiPort: number }> {
  const listener = createServer().listen(0, "127.0.0.1");
  await once(listener, "listening");
  const apiPort = (listener.address() as AddressInfo).port;
  const script = repositoryPath("test/harness/node/relay.mjs");
  const relay = spawn("nsenter", ["--target", initPid, "--net", process.execPath, script], {
    detached: true,
    stdio: ["ignore", "ignore", "inherit", "ipc"],
  });
  relay.send({ host: NODE_A.address, port: 443 }, listener);
  await once(relay, "message");
  listener.close();
  return { relay, apiPort };
}
