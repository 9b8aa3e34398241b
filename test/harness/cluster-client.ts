import { randomBytes } from "node:crypto";
import { writeFile } from "node:fs/promises";
import { join } from "node:path";
import { AGENT_NAMESPACE, AGENT_RELEASE, agentValues, waitForAgent } from "./agent.ts";
import { Api, type KubeObject } from "./api.ts";
import { repositoryPath } from "./layout.ts";
import { TestNamespace } from "./namespace.ts";
import { type Outcome, outputOf, type RunOptions, run, tryRun } from "./process.ts";
import { type WaitOptions, waitFor } from "./wait.ts";

export interface ClusterAccess {
  readonly kubeconfig: string;
  /** A PATH that has kubectl and helm. */
  readonly path: string;
  readonly scratchDir: string;
  /** The node that tests look at. */
  readonly nodeName: string;
}

/** The chart's `image` value. */
export interface AgentImage {
  readonly repository: string;
  readonly tag: string;
  readonly pullPolicy: string;
}

/** What can be done to any cluster through its kubeconfig. */
export abstract class ClusterClient extends Api {
  constructor(readonly access: ClusterAccess) {
    super(access.kubeconfig);
  }

  abstract agentImage(): Promise<AgentImage>;

  /** For a program on the host that is to use this cluster. It keeps kubectl's and Helm's caches out of $HOME. */
  get env(): NodeJS.ProcessEnv {
    return {
      PATH: this.access.path,
      KUBECONFIG: this.kubeconfig,
      KUBECACHEDIR: join(this.access.scratchDir, "kubectl-cache"),
      HELM_CACHE_HOME: join(this.access.scratchDir, "helm-cache"),
    };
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

  /**
   * Installs or upgrades the chart with these values over the test defaults, and waits until each node runs the new
   * agent alone and Ready. With the values of last time, the agent is left running.
   */
  async installAgent(values: KubeObject = {}, { wait = true } = {}): Promise<void> {
    const file = join(this.access.scratchDir, "values.json");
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
  async devices(node = this.access.nodeName): Promise<KubeObject[]> {
    const slices = await this.list("ResourceSlice", {
      fieldSelector: `spec.nodeName=${node},spec.driver=nodealloc.dev`,
    });
    return slices.flatMap(({ spec }) => spec.devices ?? []);
  }

  async waitDevices(names: readonly string[], node = this.access.nodeName, options?: WaitOptions): Promise<void> {
    const published = async (): Promise<boolean> => {
      const devices = await this.devices(node);
      return names.every((name) => devices.some((device) => device.name === name));
    };
    await waitFor(`${node} to publish ${names.join(", ")}`, published, options);
  }
}
