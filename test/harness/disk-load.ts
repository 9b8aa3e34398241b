// The guest's two throttled disks, and fio to load them from its pods and its host.
import { claimTemplate, type PodOptions, request } from "./builders.ts";
import type { Machine } from "./machine.ts";
import { THROTTLED_DISKS } from "./qemu.ts";

const { fast, slow } = THROTTLED_DISKS;

/** The slow disk is stated to be as fast as the other. */
export const DISK_CONFIG = {
  devices: [fast, slow].map(({ serial }) => ({ name: serial, iops: fast.iops, throughput: fast.throughput })),
};

/** Without udev, LVM has to make its own device nodes. */
const LVM = "--config 'activation{udev_sync=0 udev_rules=0} devices{obtain_device_list_from_udev=0 use_devicesfile=0}'";

/** Sets the shell variables `fast` and `slow` to the disks' names, which each boot swaps. */
export const NAME_DISKS = `for disk in /sys/block/vd[c-z]; do
  read -r serial <$disk/serial || true; eval "\${serial%-disk}=\${disk##*/}"; done`;

/** Puts ext4 on a logical volume of the fast disk at /mnt/fast, and on the slow disk at /mnt/slow. */
export async function mountDisks(guest: Machine): Promise<void> {
  const mkfs = "mkfs.ext4 -qF -E lazy_itable_init=0,lazy_journal_init=1,nodiscard -N 4096";
  const script = `! mountpoint -q /mnt/slow || exit 0; ${NAME_DISKS}
    modprobe dm-mod; mkdir -p /mnt/fast /mnt/slow
    dd if=/dev/zero of=/dev/$fast bs=1M count=1 oflag=direct status=none
    vgcreate -q ${LVM} tests /dev/$fast; lvcreate -qy ${LVM} -Wn -l 100%FREE -n data tests
    ${mkfs} /dev/mapper/tests-data; mount /dev/mapper/tests-data /mnt/fast
    ${mkfs} /dev/$slow; mount /dev/$slow /mnt/slow
    for disk in fast slow; do dd if=/dev/zero of=/mnt/$disk/data bs=1M count=16 oflag=direct status=none; done`;
  await guest.sh(script, { timeoutMs: 180_000 });
}

/** A pod that has both disks and the guest's own fio. With `iops`, it claims that much of one disk. */
export function diskPod(iops?: number, disk: keyof typeof THROTTLED_DISKS = "fast"): PodOptions {
  const paths = { mnt: "/mnt", usr: "/host/usr" };
  const device = `device.attributes["nodealloc.dev"].id == "${THROTTLED_DISKS[disk].serial}"`;
  return {
    node: "node-b",
    claims: iops ? [claimTemplate(`${disk}-${iops}`, [request("io", "disk", { iops: String(iops) }, { device })])] : [],
    container: {
      resources: { requests: { memory: "16Mi" } },
      volumeMounts: Object.entries(paths).map(([name, mountPath]) => ({ name, mountPath })),
    },
    spec: { volumes: Object.keys(paths).map((name) => ({ name, hostPath: { path: `/${name}` } })) },
  };
}

const LIBRARIES = "/host/usr/lib/x86_64-linux-gnu";
export const FIO_IN_POD = `${LIBRARIES}/ld-linux-x86-64.so.2 --library-path ${LIBRARIES}:${LIBRARIES}/ceph /host/usr/bin/fio`;

export const randomReads = (depth: number, disk = "fast"): string =>
  `--filename=/mnt/${disk}/data --rw=randread --bs=4k --direct=1 --ioengine=libaio --iodepth=${depth}`;

/** QEMU serves reads and writes in turn, so a flood of one kind would leave half of the disk to the other. */
export const MIXED_FLOOD = randomReads(64).replace("randread", "randrw");

export const FLOODS = {
  "Random reads": randomReads(64),
  "Large direct writes":
    "--filename=/mnt/fast/flood-direct --size=64M --rw=write --bs=1M --direct=1 --ioengine=libaio --iodepth=16",
  "Buffered writes": "--filename=/mnt/fast/flood-buffered --size=600M --fallocate=none --rw=write --bs=1M --fsync=64",
};

/** The arguments of one job that runs for so long, after a second that is not counted. */
export const job = (load: string, seconds: number): string =>
  `--name=load --thread --time_based --ramp_time=1 --runtime=${seconds} --minimal ${load}`;

/**
 * Returns once it is under way, with the function that ends it. Fio's first process only polls, which is costly to
 * emulate, so it is stopped.
 */
export async function flood(machine: Machine, load: string, fio = FIO_IN_POD): Promise<() => Promise<unknown>> {
  const slow = { timeoutMs: 600_000 };
  const words = `${job(load, 900).replace("--thread", "")} --exec_prerun='echo $PPID >flooding; true'`;
  const script = `cd /tmp; rm -f flooding; ${fio} ${words} >/dev/null 2>&1 </dev/null &
    until [ -s flooding ]; do sleep 0.5; done; sleep 1; kill -STOP $!; echo $! $(cat flooding)`;
  const pids = await machine.sh(script, slow);
  return () => machine.sh(`kill -9 ${pids}`, slow);
}

/** The reads and writes a second in fio's output. */
export function iopsIn(output: string): number {
  const fields = output.trim().split("\n").at(-1)?.split(";") ?? [];
  const iops = Number(fields[7]) + Number(fields[48]);
  if (Number.isNaN(iops)) throw new Error(`fio gave no result: ${output}`);
  return iops;
}

/** What is set for any disk, in the controller and in weights. */
export async function diskSettings(guest: Machine): Promise<string[]> {
  const script = `grep -E 'enable=1|ctrl=user' /sys/fs/cgroup/io.cost.*
    grep -rs --include=io.weight : /sys/fs/cgroup; ls /var/lib/nodealloc/disk 2>/dev/null`;
  return (await guest.tryExec(["sh", "-c", script])).stdout.split("\n").filter(Boolean);
}
