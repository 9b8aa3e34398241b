import { existsSync } from "node:fs";
import { chmod, copyFile, mkdir, readdir, rm, writeFile } from "node:fs/promises";
import { basename, join } from "node:path";
import { cached } from "./cache.ts";
import { unpackPackages } from "./debian-packages.ts";
import { agentPrograms } from "./images.ts";
import { repositoryPath } from "./layout.ts";
import { run, tryRun } from "./process.ts";
import { requireProgram } from "./programs.ts";
import { addBusybox, copyWithLibraries, type Files, versionsOf } from "./root-filesystem.ts";

const MODULES = [
  ...["virtio_pci", "virtio_blk", "virtio_net", "9pnet_virtio", "9p", "crc32c_generic", "ext4", "overlay", "veth"],
  ...["ifb", "sch_tbf", "sch_htb", "sch_fq_codel", "sch_ingress", "cls_u32", "act_mirred"],
];

export const GUEST_CNI_DIR = "/opt/cni/bin";

export interface GuestSystem {
  readonly kernel: string;
  readonly initramfs: string;
  readonly rootDisk: string;
}

/** Builds, once, what the guest boots: Debian's kernel, and a root disk with the programs that node-a runs. */
export async function guestSystem(binDir: string): Promise<GuestSystem> {
  const kernelRoot = await unpackPackages("kernel", [await kernelPackage()]);
  const busybox = join(binDir, "busybox");
  const script = (name: string): string => repositoryPath(`test/harness/node/${name}`);
  const within = (dir: string, names: string[], source: (name: string) => string): Files =>
    Object.fromEntries(names.map((name) => [`${dir}/${name}`, source(name)]));
  const files = {
    ...agentPrograms(),
    ...within("/usr/bin", ["sh", "setsid", "iperf3"], requireProgram),
    ...within("/usr/bin", ["kubelet", "containerd", "containerd-shim-runc-v2", "ctr", "runc"], (name) =>
      join(binDir, name),
    ),
    ...within(GUEST_CNI_DIR, ["ptp", "host-local", "loopback", "bandwidth"], (name) => join(binDir, "cni", name)),
    ...within("/harness", ["guest-init.sh", "service.sh"], script),
  };
  const early = { "/bin/busybox": busybox, "/init": script("guest-initramfs.sh") };
  const dir = await cached("guest", [kernelRoot, MODULES, versionsOf(files), versionsOf(early)], async (draft) => {
    await buildInitramfs(draft, kernelRoot, early);
    const root = join(draft, "root");
    await addBusybox(root, busybox);
    await copyWithLibraries(root, files);
    for (const empty of ["dev", "proc", "sys", "etc", "var/lib", "var/log"])
      await mkdir(join(root, empty), { recursive: true });
    await writeFile(join(root, "etc/passwd"), "root:x:0:0::/:/bin/sh\n");
    await writeFile(join(root, "etc/hosts"), "127.0.0.1 localhost\n");
    await writeFile(join(root, "etc/machine-id"), `${"b".repeat(32)}\n`);
    await writeFile(join(root, "etc/os-release"), 'PRETTY_NAME="nodealloc test guest"\n');
    await run([requireProgram("mkfs.ext4"), "-q", "-O", "^has_journal", "-d", root, join(draft, "root.img"), "2G"]);
    await rm(root, { recursive: true });
  });
  const image = (await readdir(join(kernelRoot, "boot"))).find((name) => name.startsWith("vmlinuz"));
  return { kernel: `${kernelRoot}/boot/${image}`, initramfs: `${dir}/initramfs`, rootDisk: `${dir}/root.img` };
}

async function kernelPackage(): Promise<string> {
  const { stdout } = await tryRun(["apt-cache", "depends", "linux-image-amd64"]);
  const name = /Depends: (linux-image-\S+)/.exec(stdout)?.[1];
  if (!name) throw new Error("the guest boots Debian's linux-image-amd64, which apt does not know: run apt-get update");
  return name;
}

async function buildInitramfs(dir: string, kernelRoot: string, files: Files): Promise<void> {
  const base = existsSync(join(kernelRoot, "lib/modules")) ? kernelRoot : join(kernelRoot, "usr");
  const [version = ""] = await readdir(join(base, "lib/modules"));
  await run([requireProgram("depmod"), "--basedir", base, version]);
  const modprobe = [requireProgram("modprobe"), "--dirname", base, "--set-version", version];
  const plan = await run([...modprobe, "--show-depends", "--all", ...MODULES]);
  const modules = [...new Set(plan.match(/(?<=^insmod )\S+/gm))];

  const root = join(dir, "early");
  await copyWithLibraries(root, files);
  await chmod(join(root, "init"), 0o755);
  for (const empty of ["dev", "root"]) await mkdir(join(root, empty));
  for (const module of modules) await copyFile(module, join(root, basename(module)));
  await writeFile(join(root, "modules"), modules.map((module) => `${basename(module)}\n`).join(""));
  await run(["sh", "-ec", "find . | bin/busybox cpio -o -H newc >../initramfs"], { cwd: root });
  await rm(root, { recursive: true });
}
