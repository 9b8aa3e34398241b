import { EventRecorder } from "../kube/event-recorder.ts";
import type { AgentContext } from "./context.ts";
import { createKubeletMirror } from "./reporting/kubelet-mirror.ts";
import { startReporting } from "./reporting/reporting.ts";

/** Shows every driver's claims. It takes no lock and writes nothing on the node. */
export async function observe({
  options,
  configFile,
  lifetime,
  log,
  api,
  cluster,
  node,
  registry,
  probes,
}: AgentContext): Promise<void> {
  const { nodeName, kubeletDir } = options;
  await probes.listen();
  const { notify } = lifetime.run(new EventRecorder({ client: api, node, logger: log }));
  const mirror = createKubeletMirror({ kubeletDir, log });
  lifetime.defer(() => mirror.stop());
  await mirror.start();
  const shared = {
    nodeName,
    flagGraceMs: configFile.base.mirror.gracePeriod,
    api,
    cluster,
    node,
    notify,
    log,
    mirror,
    registry,
  };
  const reporting = startReporting({ ...shared, mode: "observe", conditions: () => [] });
  lifetime.defer(() => reporting.stop());
  probes.setReady(true, "observing");
}
