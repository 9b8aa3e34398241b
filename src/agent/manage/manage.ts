import { pluginSockets } from "../../kubelet/socket-paths.ts";
import type { AgentContext } from "../context.ts";
import { controlSocket, serveControls } from "../control.ts";
import { hasCordonFile } from "../cordon.ts";
import { startCore } from "./core.ts";
import { Driver } from "./driver.ts";
import { startHousekeeping } from "./housekeeping.ts";
import { configForNode } from "./node-config.ts";
import { becomeActive } from "./standby.ts";

/** Starts the driver: the lock, then the records, then kubelet, then all that tells the cluster. */
export async function manage(context: AgentContext): Promise<void> {
  const { options, lifetime, log } = context;
  // Checked before standing by, so that an upgrade with a bad path never replaces a working agent.
  const sockets = pluginSockets(options.kubeletDir);
  const control = controlSocket(options.stateDir);
  await becomeActive(context);
  const config = await configForNode(context);
  const isCordoned = (): boolean => config.cordoned || hasCordonFile(options.stateDir);
  const core = await startCore(context, config, isCordoned());
  const driver = new Driver(context, config, core, sockets, isCordoned);
  await driver.start();
  startHousekeeping(context, core);

  // Claims matter more than an operator's commands, so a disk that cannot take the socket does not stop the agent.
  await serveControls(control, {
    refresh: () => (driver.refresh() ? "cordoned" : "not cordoned"),
    release: (claim, force) => driver.release(claim, force),
  }).then(
    (server) => lifetime.defer(() => server.close()),
    (error) => log.error({ err: error }, "`nodealloc release` will not work"),
  );
}
