import { randomUUID } from "node:crypto";
import { existsSync } from "node:fs";
import { mkdir, rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { messageOf } from "../../src/support/errors.ts";
import { GUEST_CNI_DIR, guestSystem } from "./guest-disks.ts";
import { ImageStore } from "./image-store.ts";
import type { Image } from "./images.ts";
import { KIND_CGROUPS, KIND_KUBELET, LIKE_KIND } from "./kind-settings.ts";
import { HAS_IPV6, NODE_B } from "./layout.ts";
import { Machine, Service } from "./machine.ts";
import { shellWords } from "./process.ts";
import { qemuArguments, qemuProgram, THROTTLED_DISKS } from "./qemu.ts";
import { obstacleTo } from "./requirements.ts";
import { crioDirectory } from "./runtime-programs.ts";
import { containerd, crio } from "./runtimes.ts";
import { type NodeContext, TestNode } from "./test-node.ts";
import { waitFor } from "./wait.ts";

const GATEWAY = "10.77.2.1";
const GATEWAY6 = "fd77:2::1";
/** On node-a, where the first contents of the guest's disk are put together. */
const SEED = "/run/guest-seed";

/** Under emulation, kubelet's periodic work would leave little time for the tests. */
const QUIET_KUBELET = {
  syncFrequency: "30s",
  localStorageCapacityIsolation: false,
  evictionHard: { "memory.available": "0%" },
  containerLogMonitorInterval: "10m",
};

export interface BootOptions {
  /** False leaves kubelet stopped, for a test that expects its start to fail. */
  readonly kubelet?: boolean;
}

/**
 * Node-b: a QEMU guest set up as most nodes are, with systemd as its first process and cgroup driver, and cgroup v2. Each
 * of its two NUMA nodes has two cores of two threads (CPUs 0-3 and 4-7), 2 GiB, and 64 huge pages of 2 MiB. Its NIC,
 * `uplink0`, is on NUMA node 1. Only /var/lib outlasts a boot. Two more disks are throttled, and swap their names at
 * each boot.
 */
export class Guest extends TestNode {
  private readonly qemu: Service;
  private readonly disk: string;
  private readonly poweredMark: string;
  private readonly swapMark: string;

  constructor(
    private readonly host: TestNode,
    context: NodeContext,
  ) {
    super(NODE_B, remoteShell(host), crioDirectory() ? crio : containerd(), context, {
      ...QUIET_KUBELET,
      ...(LIKE_KIND && KIND_KUBELET),
    });
    this.qemu = new Service(host, "qemu");
    this.disk = join(context.handle.runDir, "guest.img");
    this.poweredMark = join(context.handle.runDir, "guest-powered");
    this.swapMark = join(context.handle.runDir, "guest-swaps-disks");
  }

  get powered(): boolean {
    return existsSync(this.poweredMark);
  }

  /** Whether QEMU has ended by the fault that node/guest-setup.sh describes, which no real machine has. */
  async diedOfEmulation(): Promise<boolean> {
    if (!this.powered || (await this.qemu.running())) return false;
    // The kernel numbers the oopses of each boot, and the later ones only follow from the first.
    return (
      (await this.qemu.log())
        .match(/Oops: .*\[#1\]/g)
        ?.at(-1)
        ?.startsWith("Oops: int3") === true
    );
  }

  /** Powers it on, and starts the runtime and kubelet with the options that they last had. */
  async boot({ kubelet = true }: BootOptions = {}): Promise<void> {
    const obstacle = obstacleTo("guest");
    if (obstacle) throw new Error(`cannot boot the guest: ${obstacle}`);
    const { binDir, runDir } = this.context.handle;
    const [system, qemu] = await Promise.all([
      guestSystem(binDir),
      qemuProgram(),
      existsSync(this.disk) || this.provision(),
    ]);
    const environment = { RUN_DIR: runDir, ADDRESS: this.address, GATEWAY };
    const shared = { runDir, logDir: `/var/log/${this.name}`, tap: "guest0", environment };
    const throttled = Object.values(THROTTLED_DISKS);
    if (existsSync(this.swapMark)) throttled.reverse();
    await (existsSync(this.swapMark) ? rm(this.swapMark) : writeFile(this.swapMark, ""));
    const argv = [...qemu, ...qemuArguments({ ...system, ...shared, dataDisk: this.disk, throttled })];
    // On a busy host, the emulated machine has been seen to hang or crash before systemd starts.
    const again = (timeoutMs: number) => (error: unknown) => {
      console.error(`booting the guest once more: ${messageOf(error)}`);
      return this.powerOn(argv, timeoutMs);
    };
    await this.powerOn(argv, 50_000).catch(again(120_000)).catch(again(240_000));
    await writeFile(this.poweredMark, "");
    await this.prepareBoot(GUEST_CNI_DIR);
    if (HAS_IPV6) await this.sh(`ip address add ${this.address6}/64 dev uplink0; ip route add default via ${GATEWAY6}`);
    if (LIKE_KIND) await this.sh(KIND_CGROUPS);
    await this.runtime.start(await this.runtime.options());
    for (const image of await this.firstImages()) await this.load(image);
    if (!kubelet) return;
    await this.kubelet.start(await this.kubelet.options());
    await this.context.api.waitUntil("Node", this.name, ({ spec }) => !spec.taints?.length);
  }

  /** Ends QEMU at once. What the guest's kernel had not yet written to its disk is lost. */
  async cutPower(): Promise<void> {
    await rm(this.poweredMark, { force: true });
    await this.qemu.stop("KILL");
  }

  /** Loses no write, but gives pods no notice, like `reboot` on a node without graceful shutdown. */
  async reboot(options?: BootOptions): Promise<void> {
    await this.kubelet.stop();
    await this.runtime.stop();
    await this.exec(["sync"]);
    await this.cutPower();
    await this.boot(options);
  }

  /** A later power cut is not to damage the image. */
  override async load(image: Image): Promise<string> {
    await super.load(image);
    await this.exec(["sync"]);
    return image.name;
  }

  /** Asks the agent that holds the lock. */
  agentGet(path: "/metrics" | "/readyz"): Promise<string> {
    return this.exec(["busybox", "wget", "-qO-", `http://127.0.0.1:9477${path}`]);
  }

  /** A new agent's pod is Ready before the agent takes over, and here that is many seconds before. */
  async waitForAgent(): Promise<void> {
    const serves = async (): Promise<boolean> => !(await this.agentGet("/readyz")).includes("standing by");
    await waitFor("the guest's agent to serve", serves, { timeoutMs: 240_000, intervalMs: 1000 });
  }

  private async powerOn(argv: readonly string[], timeoutMs: number): Promise<void> {
    await this.qemu.launch(argv);
    const answers = async (): Promise<boolean> => (await this.tryExec(["true"], { timeoutMs: 20_000 })).code === 0;
    const patience = { timeoutMs, intervalMs: 500 };
    await this.qemu.until("to boot the guest (its console is in qemu.log)", answers, patience).catch(async (error) => {
      // The next boot is not to wait for this QEMU.
      await this.cutPower();
      throw error;
    });
  }

  private async firstImages(): Promise<Image[]> {
    return [await this.context.images.workload(), await this.context.images.agent()];
  }

  /** Makes the link and the disks. */
  private async provision(): Promise<void> {
    await mkdir(join(this.context.handle.logDir, this.name));
    if (!crioDirectory()) await this.seedImages();
    await this.host.sh(`
      mkdir -p ${SEED}/lib
      mkfs.ext4 -q -E lazy_itable_init=0 -d ${SEED}/lib ${shellWords([this.disk])} 4G
      rm -r ${SEED}
      truncate --size=2G ${shellWords(Object.values(THROTTLED_DISKS).map(({ serial }) => join(this.context.handle.runDir, serial)))}
      ip tuntap add guest0 mode tap
      ip link set guest0 up
      ip address add ${GATEWAY}/24 dev guest0
      ip route add ${NODE_B.podRange} via ${this.address}
      ${HAS_IPV6 ? `ip address add ${GATEWAY6}/64 dev guest0; ip route add ${NODE_B.podRange6} via ${this.address6}` : ""}
    `);
  }

  /** The large layers are unpacked on the host, many times faster than under emulation. */
  private async seedImages(): Promise<void> {
    const { images } = this.context;
    const socket = `${SEED}/containerd.sock`;
    await this.host.writeFile(
      `${SEED}/config.toml`,
      `version = 2
       root = "${SEED}/lib/containerd"
       state = "${SEED}/state"
       disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt", "io.containerd.nri.v1.nri"]
       grpc.address = "${socket}"`,
    );
    const daemon = await this.host.spawn("guest-seed", ["containerd", `--config=${SEED}/config.toml`]);
    await waitFor("the containerd that fills the guest's disk", () => this.host.exists(socket));
    const store = new ImageStore(this.host, images, containerd(socket), `${SEED}/lib`);
    for (const image of await this.firstImages()) await store.load(image);
    await daemon.stop();
  }
}

/** Sends each command to a shell of its own in the guest, which answers with the output, a mark, the code and the errors. */
function remoteShell(host: Machine): Machine {
  return new Machine(async (argv, { input, timeoutMs } = {}) => {
    const mark = randomUUID();
    const errors = `/run/harness/${mark}`;
    const command = `${shellWords(argv)} 2>${errors}`;
    const fed =
      input === undefined
        ? `(${command}) </dev/null`
        : `base64 -d <<'${mark}' | ${command}\n${Buffer.from(input).toString("base64")}\n${mark}`;
    const script = `${fed}\nprintf '${mark}%s${mark}' $?; [ ! -s ${errors} ] || cat ${errors}; exec rm ${errors}\n`;
    const reply = await host.tryExec(["busybox", "nc", NODE_B.address, "23"], { input: script, timeoutMs });
    const [stdout = "", code, stderr = ""] = reply.stdout.split(mark);
    if (code === undefined) throw new Error(`the guest did not answer: ${reply.stderr}`);
    return { code: Number(code), stdout, stderr };
  });
}
