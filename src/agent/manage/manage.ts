import { existsSync } from "node:fs";
import type { Server } from "node:http";
import { setImmediate, setTimeout as sleep } from "node:timers/promises";
import { lockState } from "../../checkpoint/state-lock.ts";
import { pluginSockets } from "../../kubelet/socket-paths.ts";
import type { AgentContext } from "../context.ts";
import { controlSocket, serveControls } from "../control.ts";
import { serveUsage } from "../http-server.ts";
import { type Core, startCore } from "./core.ts";
import { Driver } from "./driver.ts";
import { configForNode } from "./node-config.ts";

const SERVE_RETRY_MS = 10_000;
const LOCK_WAIT_SECONDS = 600;
const PORT_TRIES = 20;
const PORT_PAUSE_MS = 100;
const TICK_MS = 5000;
const CHECK_RECORDS_MS = 30_000;
const SWEEP_MS = 300_000;

/** Starts the driver: the lock, then the records, then kubelet, then all that tells the cluster. */
export async function manage(context: AgentContext): Promise<void> {
  const { options } = context;
  // Checked before standing by, so that an upgrade with a bad path never replaces a working agent.
  const sockets = pluginSockets(options.kubeletDir);
  const control = controlSocket(options.stateDir);
  await becomeActive(context);
  const config = await configForNode(context);
  const core = await startCore(context, config);
  const driver = new Driver(context, config, core, sockets);
  await driver.start();
  startHousekeeping(context, core);

  const controls = {
    refresh: () => (driver.refresh() ? "cordoned" : "not cordoned"),
    release: (claim: string, force: boolean) => driver.release(claim, force),
  };
  await keepServing(
    context,
    "nodealloc release",
    () => serveControls(control, controls),
    () => existsSync(control),
  );
  const { usageListen } = options;
  if (!usageListen) return;
  await keepServing(context, "kubectl nodealloc usage", () =>
    serveUsage(usageListen, ({ claims, pods, nodes }) => {
      const knowsNode = nodes.some((uid) => uid === context.node.node?.uid);
      return core.enforcement.usageOf({ claims, pods, devices: knowsNode ? core.discovery.devices : [] });
    }),
  );
}

/** Claims matter more than an operator's commands, so a full disk or a port in use does not stop the agent. */
async function keepServing(
  { lifetime, log }: AgentContext,
  command: string,
  start: () => Promise<Server>,
  isReachable = (): boolean => true,
): Promise<void> {
  let server: Server | undefined;
  const serve = async (): Promise<void> => {
    if (server && isReachable()) return;
    server?.close();
    server = undefined;
    server = await start();
  };
  lifetime.defer(() => server?.close());
  await serve().catch((error) => log.error({ err: error }, `\`${command}\` will not work until this is put right`));
  lifetime.repeat(`serving \`${command}\``, SERVE_RETRY_MS, serve);
}

/** Returns once this process alone may write the node's state. Until then it is Ready, so that an upgrade goes on. */
async function becomeActive({ options, lifetime, log, probes }: AgentContext): Promise<void> {
  let lock = await lockState(options.stateDir, 0, lifetime.signal);
  const stoodBy = !lock;
  if (stoodBy) {
    log.info({ stateDir: options.stateDir }, "another agent holds the lock; standing by");
    probes.setReady(true, "standing by");
    // On the host's network the other agent has the port, and answers there for now.
    await probes.listen().catch(() => {});
  }
  while (!lock) lock = await lockState(options.stateDir, LOCK_WAIT_SECONDS, lifetime.signal);
  const held = lock;
  lifetime.defer(() => {
    probes.close();
    held.release();
  });
  probes.setReady(false, "restoring");

  // A killed agent's lock can go a moment before its port.
  for (let triesLeft = stoodBy ? PORT_TRIES : 0; ; triesLeft--) {
    try {
      return await probes.listen();
    } catch (error) {
      if (triesLeft === 0) throw error;
      await sleep(PORT_PAUSE_MS);
    }
  }
}

/** Retries and garbage collection; and, soon after the start and then seldom, a look for missing and leftover files. */
function startHousekeeping(context: AgentContext, core: Core): void {
  const { lifetime } = context;
  lifetime.repeat("review of claims", TICK_MS, () => {
    core.pods.endVanished();
    return core.manager.tick();
  });
  lifetime.repeat("check of records", CHECK_RECORDS_MS, () => core.manager.checkRecords());

  let sweepAt = 0;
  let sweeping = Promise.resolve(true);
  lifetime.repeat("sweep", TICK_MS, async () => {
    if (performance.now() < sweepAt) return;
    sweepAt = performance.now() + SWEEP_MS;
    sweeping = sweep(context, core);
    if (!(await sweeping)) sweepAt = 0;
  });
  // A sweep that outlived the lock would take the next agent's files for leftovers.
  lifetime.defer(() => sweeping.catch(() => {}));
}

/** Returns false when it is too early to tell what is left over. */
async function sweep({ lifetime, log }: AgentContext, { manager, recordEvent }: Core): Promise<boolean> {
  const removed = await manager.sweep();
  if (!removed) return false;
  if (removed.length > 0) {
    log.warn({ removed }, "removed what belonged to no claim");
    const message = `Removed what belonged to no claim: ${removed.join(", ")}`;
    recordEvent({ type: "Normal", reason: "StraysRemoved", message });
  }
  for (const { info } of manager.reader.held()) {
    if (lifetime.signal.aborted) break;
    await manager.ensure(info);
    // Intact files are checked without a pause, and kubelet must be heard in between.
    await setImmediate();
  }
  return true;
}
