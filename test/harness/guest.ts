import { randomUUID } from "node:crypto";
import { existsSync, readFileSync } from "node:fs";
import { mkdir, rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { GUEST_CNI_DIR, type GuestSystem, guestSystem } from "./guest-disks.ts";
import { ImageStore } from "./image-store.ts";
import type { Image } from "./images.ts";
import { HAS_IPV6, NODE_B } from "./layout.ts";
import { Machine, Service } from "./machine.ts";
import { shellWords } from "./process.ts";
import { obstacleTo } from "./requirements.ts";
import { type NodeContext, TestNode } from "./test-node.ts";
import { waitFor } from "./wait.ts";

const GATEWAY = "10.77.2.1";
const GATEWAY6 = "fd77:2::1";

export interface BootOptions {
  /** False leaves kubelet stopped, for a test that expects its start to fail. */
  readonly kubelet?: boolean;
}

/**
 * Node-b: a QEMU guest with cgroup v2 and two NUMA nodes, each with one CPU, 2 GiB and 64 huge pages of 2 MiB. Its NIC,
 * `uplink0`, is on NUMA node 1. Only /var/lib outlasts a boot.
 */
export class Guest extends TestNode {
  private readonly qemu: Service;
  private readonly disk: string;
  private readonly poweredMark: string;

  constructor(
    private readonly host: TestNode,
    context: NodeContext,
  ) {
    super(NODE_B, remoteShell(host), context);
    this.qemu = new Service(host, "qemu");
    this.disk = join(context.handle.runDir, "guest.img");
    this.poweredMark = join(context.handle.runDir, "guest-powered");
  }

  get powered(): boolean {
    return existsSync(this.poweredMark);
  }

  /** Powers it on, and starts containerd and kubelet with the options that they last had. */
  async boot({ kubelet = true }: BootOptions = {}): Promise<void> {
    const obstacle = obstacleTo("guest");
    if (obstacle) throw new Error(`cannot boot the guest: ${obstacle}`);
    const [system] = await Promise.all([
      guestSystem(this.context.handle.binDir),
      existsSync(this.disk) || this.provision(),
    ]);
    await this.qemu.launch(this.qemuCommand(system));
    const answers = async (): Promise<boolean> => (await this.tryExec(["true"], { timeoutMs: 20_000 })).code === 0;
    const patience = { timeoutMs: 240_000, intervalMs: 500 };
    await this.qemu.until("to boot the guest (its console is in qemu.log)", answers, patience);
    await writeFile(this.poweredMark, "");
    await this.prepareBoot(GUEST_CNI_DIR);
    if (HAS_IPV6) await this.sh(`ip address add ${this.address6}/64 dev uplink0; ip route add default via ${GATEWAY6}`);
    await this.containerd.start(await this.containerd.options());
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
    await this.containerd.stop();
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

  /** Makes the link and the disk. The large layers are unpacked on the host, many times faster than under emulation. */
  private async provision(): Promise<void> {
    const { handle, images } = this.context;
    await mkdir(join(handle.logDir, this.name));
    const [seed, socket] = ["/run/guest-seed/lib", "/run/guest-seed/containerd.sock"];
    await this.host.writeFile(
      "/run/guest-seed/config.toml",
      `version = 2
       root = "${seed}/containerd"
       state = "/run/guest-seed/state"
       disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt", "io.containerd.nri.v1.nri"]
       grpc.address = "${socket}"`,
    );
    const containerd = await this.host.spawn("guest-seed", ["containerd", "--config=/run/guest-seed/config.toml"]);
    await waitFor("the containerd that fills the guest's disk", () => this.host.exists(socket));
    const store = new ImageStore(this.host, images, seed, socket);
    await store.load(await images.workload());
    await store.load(await images.agentBase());
    await containerd.stop();
    await this.host.sh(`
      mkfs.ext4 -q -E lazy_itable_init=0 -d ${seed} ${shellWords([this.disk])} 4G
      rm -r /run/guest-seed
      ip tuntap add guest0 mode tap
      ip link set guest0 up
      ip address add ${GATEWAY}/24 dev guest0
      ip route add ${NODE_B.podRange} via ${this.address}
      ${HAS_IPV6 ? `ip address add ${GATEWAY6}/64 dev guest0; ip route add ${NODE_B.podRange6} via ${this.address6}` : ""}
    `);
  }

  private qemuCommand({ kernel, initramfs, rootDisk }: GuestSystem): string[] {
    const { runDir } = this.context.handle;
    const hasKvm = existsSync("/dev/kvm") && /\b(vmx|svm)\b/.test(readFileSync("/proc/cpuinfo", "utf8"));
    const kernelArguments = [
      "console=ttyS0 quiet panic=-1 mitigations=off no_timer_check nowatchdog init_on_alloc=0 cryptomgr.notests",
      "hugepagesz=2M hugepages=0:64,1:64",
      `RUN_DIR="${runDir}" ADDRESS=${this.address} GATEWAY=${GATEWAY}`,
    ];
    return [
      ["qemu-system-x86_64", "-nodefaults", "-no-reboot", "-display", "none", "-serial", "stdio"],
      // With a thread for each CPU, QEMU 7.2 now and then leaves the guest's kernel spinning for good.
      [...(hasKvm ? ["-accel", "kvm"] : []), "-accel", "tcg,thread=single"],
      ["-machine", "q35", "-cpu", "max,la57=off", "-smp", "2,sockets=2", "-m", "4G"],
      ...[0, 1].map((id) => [
        ...["-object", `memory-backend-ram,id=ram${id},size=2G`],
        ...["-numa", `node,nodeid=${id},cpus=${id},memdev=ram${id}`],
      ]),
      ["-kernel", kernel, "-initrd", initramfs, "-append", kernelArguments.join(" ")],
      ["-drive", `if=none,id=root,format=raw,snapshot=on,file=${rootDisk}`],
      // Only QEMU is ever killed, so the host need not sync.
      ["-drive", `if=none,id=data,format=raw,cache=unsafe,file=${this.disk}`],
      ...["root", "data"].map((id) => ["-device", `virtio-blk-pci,bus=pcie.0,drive=${id}`]),
      ["-fsdev", `local,id=run,security_model=none,readonly=on,multidevs=remap,path=${runDir}`],
      ["-fsdev", `local,id=logs,security_model=none,path=/var/log/${this.name}`],
      ...["run", "logs"].map((id) => ["-device", `virtio-9p-pci,bus=pcie.0,fsdev=${id},mount_tag=${id}`]),
      // A PCI device has a NUMA node only behind an expander bridge.
      ["-device", "pxb-pcie,id=expander,bus=pcie.0,bus_nr=128,numa_node=1"],
      ["-device", "pcie-root-port,id=nic-port,bus=expander,chassis=1"],
      ["-netdev", "tap,id=link,ifname=guest0,script=no,downscript=no"],
      ["-device", "virtio-net-pci,bus=nic-port,netdev=link,romfile=,speed=10000,duplex=full"],
    ].flat();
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
