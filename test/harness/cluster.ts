import { AGENT_NAMESPACE, waitForAgentOn } from "./agent.ts";
import type { KubeObject } from "./api.ts";
import { type AgentImage, ClusterClient } from "./cluster-client.ts";
import { type Component, controlPlane } from "./control-plane.ts";
import type { Daemon } from "./daemon.ts";
import { Guest } from "./guest.ts";
import { Images } from "./images.ts";
import { type ClusterHandle, NODE_A, searchPath } from "./layout.ts";
import { enterNodeA, nodeAMachine } from "./machine.ts";
import type { Files } from "./root-filesystem.ts";
import { containerd } from "./runtimes.ts";
import { TestNode } from "./test-node.ts";

/** A running test cluster. It keeps no state of its own, so any process that has the handle can make one. */
export class Cluster extends ClusterClient {
  readonly runDir: string;
  readonly images: Images;
  readonly node: TestNode;
  /** Powered off until a test boots it. */
  readonly guest: Guest;
  readonly etcd: Component;
  readonly apiServer: Component;
  readonly controllerManager: Component;
  readonly scheduler: Component;

  /** With `onlyNode` it leaves the other node, and the chart, to the tests that run there at the same time. */
  constructor(
    readonly handle: ClusterHandle,
    readonly onlyNode?: string,
  ) {
    const { kubeconfig, binDir, runDir } = handle;
    super({ kubeconfig, path: searchPath(binDir), scratchDir: runDir, nodeName: NODE_A.name });
    this.runDir = handle.runDir;
    this.images = new Images(handle.binDir, handle.runDir);
    const context = { handle, api: this, images: this.images };
    this.node = new TestNode(NODE_A, nodeAMachine(handle), containerd(), context);
    this.guest = new Guest(this.node, context);
    const components = controlPlane(this.node, this, handle.runDir);
    this.etcd = components.etcd;
    this.apiServer = components.apiServer;
    this.controllerManager = components.controllerManager;
    this.scheduler = components.scheduler;
  }

  /** Put before a command, these words run it on node-a: for tests that spawn a process themselves. */
  get enter(): string[] {
    return enterNodeA(this.handle);
  }

  /** The nodes that are up. */
  async nodes(): Promise<TestNode[]> {
    const up = this.guest.powered ? [this.node, this.guest] : [this.node];
    return up.filter(({ name }) => name === (this.onlyNode ?? name));
  }

  override async installAgent(values: KubeObject = {}, { wait = true } = {}): Promise<void> {
    if (!this.onlyNode) return super.installAgent(values, { wait });
    if (Object.keys(values).length > 0) {
      throw new Error(
        "this file runs beside the other node's tests, so it must keep the chart's values: see scripts/test.ts",
      );
    }
    if (wait) await this.waitForAgent();
  }

  override async waitForAgent(): Promise<void> {
    if (!this.onlyNode) return super.waitForAgent();
    for (const { name } of await this.nodes()) await waitForAgentOn(this.namespace(AGENT_NAMESPACE), name);
  }

  /** Loads the workload image with more files on every node, and returns its name. Libraries come along. */
  async workloadImage(files: Files): Promise<string> {
    const image = await this.images.workload(files);
    for (const node of await this.nodes()) await node.load(image);
    return image.name;
  }

  /** Loads the agent's image, built from the working tree, on every node, and returns the chart's `image` value. */
  async agentImage(app?: string): Promise<AgentImage> {
    const image = await this.images.agent(app);
    await Promise.all((await this.nodes()).map((node) => node.load(image)));
    const [repository = "", tag = ""] = image.name.split(":");
    return { repository, tag, pullPolicy: "Never" };
  }

  /** All that tests can stop, in the order in which it starts. */
  async daemons(): Promise<Daemon<object>[]> {
    const onNodes = (await this.nodes()).flatMap(({ runtime, kubelet }) => [runtime, kubelet]);
    return [this.etcd, this.apiServer, this.controllerManager, this.scheduler, ...onNodes];
  }

  /** Starts what a test left stopped, and restarts with the defaults what it left with other options. */
  async restore(): Promise<void> {
    for (const daemon of await this.daemons()) await daemon.restore();
  }
}
