import { randomBytes } from "node:crypto";
import { writeFile } from "node:fs/promises";
import { join } from "node:path";
import { AGENT_NAMESPACE, AGENT_RELEASE, agentValues, waitForAgent } from "./agent.ts";
import { Api, type KubeObject } from "./api.ts";
import { type Component, controlPlane } from "./control-plane.ts";
import type { Daemon } from "./daemon.ts";
import { Guest } from "./guest.ts";
import { Images } from "./images.ts";
import { type ClusterHandle, NODE_A, repositoryPath, searchPath } from "./layout.ts";
import { enterNodeA, nodeAMachine } from "./machine.ts";
import { TestNamespace } from "./namespace.ts";
import { type Outcome, outputOf, type RunOptions, run, tryRun } from "./process.ts";
import type { Files } from "./root-filesystem.ts";
import { TestNode } from "./test-node.ts";
import { type WaitOptions, waitFor } from "./wait.ts";

/** A running test cluster. It keeps no state of its own, so any process that has the handle can make one. */
export class Cluster extends Api {
  readonly runDir: string;
  readonly images: Images;
  readonly node: TestNode;
  /** Powered off until a test boots it. */
  readonly guest: Guest;
  readonly etcd: Component;
  readonly apiServer: Component;
  readonly controllerManager: Component;
  readonly scheduler: Component;

  constructor(readonly handle: ClusterHandle) {
    super(handle.kubeconfig);
    this.runDir = handle.runDir;
    this.images = new Images(handle.binDir, handle.runDir);
    const context = { handle, api: this, images: this.images };
    this.node = new TestNode(NODE_A, nodeAMachine(handle), context);
    this.guest = new Guest(this.node, context);
    const components = controlPlane(this.node, this, handle.runDir);
    this.etcd = components.etcd;
    this.apiServer = components.apiServer;
    this.controllerManager = components.controllerManager;
    this.scheduler = components.scheduler;
  }

  /** For a program on the host that is to use this cluster. It keeps kubectl's and Helm's caches out of $HOME. */
  get env(): NodeJS.ProcessEnv {
    return {
      PATH: searchPath(this.handle.binDir),
      KUBECONFIG: this.kubeconfig,
      KUBECACHEDIR: join(this.runDir, "kubectl-cache"),
      HELM_CACHE_HOME: join(this.runDir, "helm-cache"),
    };
  }

  /** Put before a command, these words run it on node-a: for tests that spawn a process themselves. */
  get enter(): string[] {
    return enterNodeA(this.handle);
  }

  /** Relative paths start at the repository's root, for Helm too. */
  tryKubectl(args: readonly string[], options?: RunOptions): Promise<Outcome> {
    return tryRun(["kubectl", ...args], { cwd: repositoryPath("."), env: this.env, ...options });
  }

  async kubectl(args: readonly string[], options?: RunOptions): Promise<string> {
    return outputOf(["kubectl", ...args], await this.tryKubectl(args, options));
  }

  helm(args: readonly string[], options?: RunOptions): Promise<string> {
    return run(["helm", ...args], { cwd: repositoryPath("."), env: this.env, ...options });
  }

  /** An existing namespace. */
  namespace(name: string): TestNamespace {
    return new TestNamespace(this.kubeconfig, name, (args, options) => this.tryKubectl(args, options));
  }

  /** The caller removes it. In a test, `freshNamespace` does both. */
  createNamespace(labels?: Readonly<Record<string, string>>): Promise<TestNamespace> {
    return this.namespace(`test-${randomBytes(4).toString("hex")}`).create(labels);
  }

  /** The nodes that are up. */
  async nodes(): Promise<TestNode[]> {
    return this.guest.powered ? [this.node, this.guest] : [this.node];
  }

  /** Loads the workload image with more files on every node, and returns its name. Libraries come along. */
  async workloadImage(files: Files): Promise<string> {
    const image = await this.images.workload(files);
    for (const node of await this.nodes()) await node.load(image);
    return image.name;
  }

  /** Loads the agent's image, built from the working tree, on every node, and returns the chart's `image` value. */
  async agentImage(): Promise<{ repository: string; tag: string; pullPolicy: string }> {
    const image = await this.images.agent();
    await Promise.all((await this.nodes()).map((node) => node.load(image)));
    const [repository = "", tag = ""] = image.name.split(":");
    return { repository, tag, pullPolicy: "Never" };
  }

  /**
   * Installs or upgrades the chart with these values over the test defaults, and waits until each node runs the new
   * agent alone and Ready. With the values of last time, the agent is left running.
   */
  async installAgent(values: KubeObject = {}, { wait = true } = {}): Promise<void> {
    const file = join(this.runDir, "values.json");
    await writeFile(file, JSON.stringify(agentValues(await this.agentImage(), values)));
    const release = [AGENT_RELEASE, "deploy/helm/nodealloc", "--namespace", AGENT_NAMESPACE, "--create-namespace"];
    await this.helm(["upgrade", "--install", ...release, "--values", file]);
    if (wait) await this.waitForAgent();
  }

  waitForAgent(): Promise<void> {
    return waitForAgent(this.namespace(AGENT_NAMESPACE));
  }

  async uninstallAgent(): Promise<void> {
    await this.helm(["uninstall", AGENT_RELEASE, "--namespace", AGENT_NAMESPACE, "--ignore-not-found"]);
    const namespace = this.namespace(AGENT_NAMESPACE);
    await waitFor("the agent's pods to go", async () =>
      (await namespace.list("Pod")).every(({ metadata }) => metadata.ownerReferences?.[0]?.kind !== "DaemonSet"),
    );
  }

  /** The devices that our driver publishes for a node. */
  async devices(node = this.node.name): Promise<KubeObject[]> {
    const slices = await this.list("ResourceSlice", {
      fieldSelector: `spec.nodeName=${node},spec.driver=nodealloc.dev`,
    });
    return slices.flatMap(({ spec }) => spec.devices ?? []);
  }

  async waitDevices(names: readonly string[], node = this.node.name, options?: WaitOptions): Promise<void> {
    const published = async (): Promise<boolean> => {
      const devices = await this.devices(node);
      return names.every((name) => devices.some((device) => device.name === name));
    };
    await waitFor(`${node} to publish ${names.join(", ")}`, published, options);
  }

  /** All that tests can stop, in the order in which it starts. */
  async daemons(): Promise<Daemon<object>[]> {
    const onNodes = (await this.nodes()).flatMap(({ containerd, kubelet }) => [containerd, kubelet]);
    return [this.etcd, this.apiServer, this.controllerManager, this.scheduler, ...onNodes];
  }

  /** Starts what a test left stopped, and restarts with the defaults what it left with other options. */
  async restore(): Promise<void> {
    for (const daemon of await this.daemons()) await daemon.restore();
  }
}
