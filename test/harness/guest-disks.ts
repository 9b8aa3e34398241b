import { chmod, copyFile, mkdir, readdir, rm, symlink, writeFile } from "node:fs/promises";
import { basename, join } from "node:path";
import { cached } from "./cache.ts";
import { DEBIAN_13, unpackPackages } from "./debian-packages.ts";
import { repositoryPath } from "./layout.ts";
import { run } from "./process.ts";
import { requireProgram } from "./programs.ts";
import { copyWithLibraries, type Files, versionsOf } from "./root-filesystem.ts";
import { CONTAINERD_PROGRAMS, CRIO_PROGRAMS, crioDirectory } from "./runtime-programs.ts";

const PACKAGES = [
  ...["base-files", "dash", "coreutils", "findutils", "grep", "sed", "util-linux", "mount", "libstdc++6"],
  ...["linux-image-amd64", "liblzma5", "systemd", "dbus", "crun", "iproute2", "nftables", "iperf3", "irqbalance"],
  ...["fio", "lvm2", "e2fsprogs"],
];
const CRIO_PACKAGES = ["conmon", "skopeo", "libsqlite3-0"];

/** Enough to mount the disks. The root disk has all the others, which the kernel loads on demand. */
const EARLY_MODULES = ["virtio_pci", "virtio_blk", "virtio_net", "9pnet_virtio", "9p", "crc32c_generic", "ext4"];

/** Under emulation these take seconds: udev for each pod's links, and the others at each boot. */
const MASKED_UNITS = /^(systemd-(udev.*|hwdb-update|journal-catalog-update)|ldconfig)\.(service|socket)$/;

export const GUEST_CNI_DIR = "/opt/cni/bin";

export interface GuestSystem {
  readonly kernel: string;
  readonly initramfs: string;
  readonly rootDisk: string;
}

const nodeFile = (name: string): string => repositoryPath(`test/harness/node/${name}`);

function within(dir: string, names: readonly string[], source: (name: string) => string): Files {
  return Object.fromEntries(names.map((name) => [`${dir}/${name}`, source(name)]));
}

/** Builds, once, what the guest boots: Debian 13, with the kubelet, containerd and runc that node-a runs. */
export async function guestSystem(binDir: string): Promise<GuestSystem> {
  const crio = crioDirectory();
  const packages = [...PACKAGES, ...(crio ? CRIO_PACKAGES : [])];
  const debian = await unpackPackages("guest-packages", packages, { release: DEBIAN_13, dependencies: true });
  const files = {
    "/usr/local/bin/node": process.execPath,
    ...within("/usr/local/bin", ["kubelet", "runc", "busybox", ...CONTAINERD_PROGRAMS], (name) => join(binDir, name)),
    ...(crio && within("/usr/local/bin", CRIO_PROGRAMS, (name) => join(crio, name))),
    ...within(GUEST_CNI_DIR, ["ptp", "host-local", "loopback", "bandwidth"], (name) => join(binDir, "cni", name)),
    ...within("/harness", ["guest-setup.sh", "service.sh"], nodeFile),
    ...within("/etc/systemd/system", ["guest.service", "harness@.service"], nodeFile),
  };
  const early = { "/bin/busybox": join(binDir, "busybox"), "/init": nodeFile("guest-initramfs.sh") };
  const inputs = [
    debian,
    EARLY_MODULES,
    versionsOf(files),
    versionsOf(early),
    versionsOf({ self: import.meta.filename }),
  ];
  const dir = await cached("guest", inputs, async (draft) => {
    const root = join(draft, "root");
    await run(["cp", "--archive", "--link", debian, root]);
    await copyWithLibraries(root, files);
    const [version = ""] = await readdir(join(root, "usr/lib/modules"));
    await configure(root, version);
    await buildInitramfs(draft, root, version, early);
    await copyFile(join(root, `boot/vmlinuz-${version}`), join(draft, "vmlinuz"));
    await run([requireProgram("mkfs.ext4"), "-q", "-O", "^has_journal", "-d", root, join(draft, "root.img"), "2G"]);
    await rm(root, { recursive: true });
  });
  return { kernel: `${dir}/vmlinuz`, initramfs: `${dir}/initramfs`, rootDisk: `${dir}/root.img` };
}

/** Does what the guest needs of the packages' install scripts, which have not run. */
async function configure(root: string, kernelVersion: string): Promise<void> {
  await writeFile(join(root, "etc/hostname"), "node-b\n");
  await writeFile(join(root, "etc/hosts"), "127.0.0.1 localhost\n");
  await writeFile(join(root, "etc/machine-id"), `${"b".repeat(32)}\n`);
  await rm(join(root, "var/run"), { recursive: true, force: true });
  await symlink("/run", join(root, "var/run"));
  await run([requireProgram("chroot"), root, "/usr/bin/systemd-sysusers"]);
  await run([requireProgram("chroot"), root, "/usr/sbin/depmod", kernelVersion]);
  for (const unit of await readdir(join(root, "usr/lib/systemd/system"))) {
    if (MASKED_UNITS.test(unit)) await symlink("/dev/null", join(root, "etc/systemd/system", unit));
  }
}

async function buildInitramfs(dir: string, root: string, kernelVersion: string, files: Files): Promise<void> {
  const modprobe = [requireProgram("chroot"), root, "/usr/sbin/modprobe", "--set-version", kernelVersion];
  const plan = await run([...modprobe, "--show-depends", "--all", ...EARLY_MODULES]);
  const modules = [...new Set(plan.match(/(?<=^insmod )\S+/gm))];

  const early = join(dir, "early");
  await copyWithLibraries(early, files);
  await chmod(join(early, "init"), 0o755);
  for (const empty of ["dev", "root"]) await mkdir(join(early, empty));
  for (const module of modules) await copyFile(join(root, module), join(early, basename(module)));
  await writeFile(join(early, "modules"), modules.map((module) => `${basename(module, ".xz")}\n`).join(""));
  await run(["sh", "-ec", "bin/busybox unxz *.xz; find . | bin/busybox cpio -o -H newc >../initramfs"], { cwd: early });
  await rm(early, { recursive: true });
}
