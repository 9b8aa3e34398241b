// Plugins of other vendors for node-a. They run in the test's process, which reaches the node's files through /proc.
import type { Cluster } from "../harness/cluster.ts";
import { startDevicePlugin } from "./device-plugin.ts";
import { OTHER_DRIVER, type OtherDriver, otherDriverManifests, startOtherDriver } from "./dra-driver.ts";

export { GADGET } from "./device-plugin.ts";
export { OTHER_DRIVER } from "./dra-driver.ts";

export interface InstalledDriver extends OtherDriver {
  /** Publishes its slice again, which is needed after each start of kubelet. */
  publish(): Promise<void>;
}

const onNode = (cluster: Cluster, path: string) => `/proc/${cluster.handle.initPid}/root${path}`;

/** Stop it only once its pods have gone, since kubelet cannot end them without it. */
export async function installOtherDriver(cluster: Cluster, deviceCount = 4): Promise<InstalledDriver> {
  const { name } = cluster.node;
  const driver = await startOtherDriver({
    kubeletDir: onNode(cluster, "/var/lib/kubelet"),
    // Not /var/run/cdi: that link would lead out of the node's root.
    cdiDir: onNode(cluster, "/run/cdi"),
    readClaim: (namespace, claim) => cluster.namespace(namespace).get("ResourceClaim", claim),
  });
  const publish = async () => void (await cluster.apply(...otherDriverManifests(name, deviceCount)));
  await publish();
  return {
    ...driver,
    publish,
    async stop() {
      await driver.stop();
      await cluster.delete("ResourceSlice", `${name}-widgets`);
      await cluster.delete("DeviceClass", OTHER_DRIVER);
    },
  };
}

export function installDevicePlugin(cluster: Cluster, ids: readonly string[]): Promise<() => Promise<void>> {
  return startDevicePlugin(onNode(cluster, "/var/lib/kubelet"), ids);
}
