import { existsSync, readFileSync } from "node:fs";
import { DEBIAN_13, unpackPackages } from "./debian-packages.ts";
import type { GuestSystem } from "./guest-disks.ts";

/** QEMU holds each to so many operations and bytes a second. */
export const THROTTLED_DISKS = {
  fast: { serial: "fast-disk", iops: 400, throughput: 40_000_000 },
  slow: { serial: "slow-disk", iops: 100, throughput: 10_000_000 },
} as const;

export interface GuestHardware extends GuestSystem {
  /** Holds /var/lib. */
  readonly dataDisk: string;
  /** The kernel names them in this order. Each is a file in `runDir`, named after its serial number. */
  readonly throttled: readonly (typeof THROTTLED_DISKS)["fast" | "slow"][];
  /** Shared read-only, under the same path. */
  readonly runDir: string;
  /** Becomes /var/log. */
  readonly logDir: string;
  readonly tap: string;
  /** For node/guest-setup.sh. */
  readonly environment: Readonly<Record<string, string>>;
}

/** Debian 13's, on its own libraries. With a thread for each CPU, Debian 12's can leave a kernel spinning for good. */
export async function qemuProgram(): Promise<string[]> {
  const root = await unpackPackages("qemu", ["qemu-system-x86"], { release: DEBIAN_13, dependencies: true });
  const libraries = `${root}/usr/lib/x86_64-linux-gnu`;
  return [
    ...["env", `QEMU_MODULE_DIR=${libraries}/qemu`, `${libraries}/ld-linux-x86-64.so.2`, "--library-path", libraries],
    ...[`${root}/usr/bin/qemu-system-x86_64`, "-L", `${root}/usr/share/qemu`, "-L", `${root}/usr/share/seabios`],
  ];
}

export function qemuArguments(hardware: GuestHardware): string[] {
  const { kernel, initramfs, rootDisk, dataDisk, throttled, runDir, logDir, tap, environment } = hardware;
  const hasKvm = existsSync("/dev/kvm") && /\b(vmx|svm)\b/.test(readFileSync("/proc/cpuinfo", "utf8"));
  const kernelArguments = [
    "console=ttyS0 quiet panic=-1 mitigations=off no_timer_check nowatchdog init_on_alloc=0 cryptomgr.notests",
    "transparent_hugepage=never audit=0 tsc=reliable",
    "hugepagesz=2M hugepages=0:64,1:64 systemd.unit=guest.service",
    ...Object.entries(environment).map(([name, value]) => `"systemd.setenv=${name}=${value}"`),
  ];
  return [
    ["-nodefaults", "-no-reboot", "-display", "none", "-serial", "stdio"],
    [...(hasKvm ? ["-accel", "kvm"] : []), "-accel", "tcg,thread=multi"],
    // An old model: the vector instructions of later ones are slow to emulate.
    ["-machine", "q35", "-cpu", "Westmere", "-m", "4G"],
    ["-smp", "8,sockets=2,cores=2,threads=2"],
    ...[0, 1].map((id) => [
      ...["-object", `memory-backend-ram,id=ram${id},size=2G`],
      ...["-numa", `node,nodeid=${id},memdev=ram${id}`, "-numa", `cpu,node-id=${id},socket-id=${id}`],
    ]),
    ["-kernel", kernel, "-initrd", initramfs, "-append", kernelArguments.join(" ")],
    ["-drive", `if=none,id=root,format=raw,snapshot=on,file=${rootDisk}`],
    // Only QEMU is ever killed, so the host need not sync.
    ["-drive", `if=none,id=data,format=raw,cache=unsafe,file=${dataDisk}`],
    ...["root", "data"].map((id) => ["-device", `virtio-blk-pci,bus=pcie.0,drive=${id}`]),
    ...throttled.map(({ serial, iops, throughput }) => [
      "-drive",
      `if=none,id=${serial},format=raw,cache=unsafe,file=${runDir}/${serial},` +
        `throttling.iops-total=${iops},throttling.bps-total=${throughput}`,
      ...["-device", `virtio-blk-pci,bus=pcie.0,drive=${serial},serial=${serial},num-queues=1`],
    ]),
    ["-fsdev", `local,id=run,security_model=none,readonly=on,multidevs=remap,path=${runDir}`],
    ["-fsdev", `local,id=logs,security_model=none,path=${logDir}`],
    ...["run", "logs"].map((id) => ["-device", `virtio-9p-pci,bus=pcie.0,fsdev=${id},mount_tag=${id}`]),
    // A PCI device has a NUMA node only behind an expander bridge.
    ["-device", "pxb-pcie,id=expander,bus=pcie.0,bus_nr=128,numa_node=1"],
    ["-device", "pcie-root-port,id=nic-port,bus=expander,chassis=1"],
    ["-netdev", `tap,id=link,ifname=${tap},script=no,downscript=no`],
    ["-device", "virtio-net-pci,bus=nic-port,netdev=link,romfile=,speed=10000,duplex=full"],
  ].flat();
}
