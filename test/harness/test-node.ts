import { join } from "node:path";
import { type Api, condition } from "./api.ts";
import { Daemon } from "./daemon.ts";
import { ImageStore } from "./image-store.ts";
import type { Image, Images } from "./images.ts";
import { type ClusterHandle, HAS_IPV6, type NodeLayout } from "./layout.ts";
import { type ExecOptions, Machine, Service } from "./machine.ts";
import { CNI_BIN_DIR, CNI_CONFIG_DIR, cniConfig, kubeletConfig, QUICK_PTP } from "./node-config.ts";
import { type Outcome, shellWords } from "./process.ts";
import type { Runtime, RuntimeOptions } from "./runtimes.ts";

export interface KubeletOptions {
  /** Merged over the KubeletConfiguration. */
  readonly config: Readonly<Record<string, unknown>>;
  readonly args: readonly string[];
}

export interface NodeContext {
  readonly handle: ClusterHandle;
  readonly api: Api;
  readonly images: Images;
}

/** A node of the test cluster: a machine with a kubelet and a runtime. */
export class TestNode extends Machine {
  readonly name: string;
  /** Pods reach the node at these, so a server that runs on the node can be their peer. */
  readonly address: string;
  readonly address6: string;
  readonly kubelet: Daemon<KubeletOptions>;
  readonly runtime: Daemon<RuntimeOptions>;
  private readonly imageStore: ImageStore;

  constructor(
    readonly layout: NodeLayout,
    machine: Machine,
    runtime: Runtime,
    protected readonly context: NodeContext,
    /** Under any that a test asks for. */
    kubeletDefaults: KubeletOptions["config"] = {},
  ) {
    super(machine.tryExec);
    this.name = layout.name;
    this.address = layout.address;
    this.address6 = layout.address6;
    this.imageStore = new ImageStore(this, context.images, runtime);
    const { runDir } = context.handle;
    this.runtime = new Daemon<RuntimeOptions>(this, {
      name: runtime.name,
      optionsFile: join(runDir, `${this.name}-runtime.options`),
      stopSignal: "TERM",
      command: (options) => runtime.command(layout, options),
      ready: async () => (await this.sh(runtime.readyScript)) !== "",
    });
    const own = { containerRuntimeEndpoint: `unix://${runtime.socket}`, cgroupDriver: layout.cgroupDriver };
    this.kubelet = new Daemon<KubeletOptions>(this, {
      name: "kubelet",
      optionsFile: join(runDir, `${this.name}-kubelet.options`),
      stopSignal: "TERM",
      command: ({ config, args = [] }) => ({
        argv: [
          "kubelet",
          "--config=/run/harness/kubelet.json",
          `--kubeconfig=${runDir}/${this.name}.kubeconfig`,
          `--node-ip=${this.address}`,
          "--housekeeping-interval=30s",
          ...args,
        ],
        files: { "/run/harness/kubelet.json": kubeletConfig(runDir, { ...own, ...kubeletDefaults, ...config }) },
      }),
      ready: () => this.kubeletIsReady(),
    });
  }

  /** Runs a program in the background until it is stopped, or the cluster ends. Its output goes with the logs. */
  async spawn(name: string, argv: readonly string[]): Promise<Service> {
    const service = new Service(this, name);
    await service.launch(argv);
    return service;
  }

  /** Runs the `nodealloc` command, as bundled from the working tree, on the node. */
  async nodealloc(args: readonly string[], options?: ExecOptions): Promise<Outcome> {
    return this.tryExec(["node", await this.context.images.bundle(), ...args], options);
  }

  /** Makes an image available to pods, and returns its name. */
  async load(image: Image): Promise<string> {
    await this.imageStore.load(image);
    return image.name;
  }

  /** Imports an archive of the named image. It must lie in the cluster's `runDir` for the guest to see it. */
  importArchive(path: string, name: string): Promise<void> {
    return this.imageStore.importArchive(path, name);
  }

  /** The agent's processes, by their IDs on this node. There are two during an upgrade. */
  async agentPids(): Promise<number[]> {
    // Debian's busybox has no pgrep. Its ps puts a command's name in braces when that differs from the first argument.
    const listing = await this.exec(["busybox", "ps", "-o", "pid,ppid,args"]);
    const lines = listing.matchAll(/^ *(\d+) +(\d+) (?:\{.*?\} )?(?:\S*node .*nodealloc\S*|nodealloc) agent\b/gm);
    const parents = new Map(Array.from(lines, ([, pid, parent]) => [Number(pid), Number(parent)]));
    // A program that the agent starts has the agent's command line until its exec.
    return [...parents].filter(([, parent]) => !parents.has(parent)).map(([pid]) => pid);
  }

  async agentPid(): Promise<number> {
    const [pid, ...others] = await this.agentPids();
    if (pid === undefined || others.length > 0)
      throw new Error(`${this.name} runs ${pid ? "several agents" : "no agent"}`);
    return pid;
  }

  /** Returns the ID of the process that got the signal. */
  async signalAgent(signal: "KILL" | "TERM" | "STOP" | "CONT"): Promise<number> {
    const pid = await this.agentPid();
    await this.sh(`kill -${signal} ${pid}`);
    return pid;
  }

  /** What every agent on this node has logged during the run, those that have ended too. */
  agentLog(): Promise<string> {
    const link = "mkdir -p /var/log/agent; cp -rlf /var/log/pods/nodealloc* /var/log/agent 2>/dev/null || true";
    return this.sh(`${link}; find /var/log/agent -name '*.log' -exec cat {} + | sort | cut -d' ' -f4-`);
  }

  /** Sets up, after each boot, what lives in /run. */
  async prepareBoot(cniPlugins: string): Promise<void> {
    await this.sh(`
      mkdir -p ${CNI_BIN_DIR} ${CNI_CONFIG_DIR} /run/cdi
      ln -s ${shellWords([cniPlugins])}/* ${CNI_BIN_DIR}
      printf %s ${shellWords([QUICK_PTP])} >${CNI_BIN_DIR}/quick-ptp
      chmod +x ${CNI_BIN_DIR}/quick-ptp
      printf %s ${shellWords([cniConfig(this.layout)])} >${CNI_CONFIG_DIR}/pods.conflist
      ${HAS_IPV6 ? "echo 0 | tee /proc/sys/net/ipv6/conf/all/accept_dad >/proc/sys/net/ipv6/conf/default/accept_dad" : ""}
    `);
  }

  private async kubeletIsReady(): Promise<boolean> {
    const probe = "busybox wget -qO- http://127.0.0.1:10248/healthz; echo; cat /proc/sys/kernel/random/boot_id";
    const [health, bootId] = (await this.sh(probe)).split("\n");
    const node = await this.context.api.get("Node", this.name);
    return health === "ok" && node.status.nodeInfo.bootID === bootId && condition(node, "Ready")?.status === "True";
  }
}
