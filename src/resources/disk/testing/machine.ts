import { randomUUID } from "node:crypto";
import { existsSync, mkdirSync, readdirSync, readFileSync, rmSync, symlinkSync, writeFileSync } from "node:fs";
import { basename, dirname, join } from "node:path";
import type { ClaimedPod } from "../../../model/enforcer.ts";
import type { EnforcementMode, Resource } from "../../../model/resource.ts";
import { FakeNode } from "../../testing/fake-node.ts";
import { allocations, claim } from "../../testing/workloads.ts";
import { createDiskResource } from "../disk.ts";
import { diskSettingsSchema } from "../settings.ts";

const AUTO = {
  "io.cost.qos": "enable=0 ctrl=auto rpct=0.00 rlat=250000 wpct=0.00 wlat=250000 min=1.00 max=10000.00",
  "io.cost.model":
    "ctrl=auto model=linear rbps=174019176 rseqiops=41708 rrandiops=370 wbps=178075866 wseqiops=42705 wrandiops=378",
};

/** Stands in for the kernel, which keeps a line for each disk in these files. Returns false for any other file. */
export function writeIoFile(file: string, text: string): boolean {
  const name = basename(file);
  if (!/^io\.(weight|cost\.qos|cost\.model)$/.test(name)) return false;
  const [number = "", ...words] = text.split(" ");
  const lines = readFileSync(file, "utf8").split("\n").filter(Boolean);
  const others = lines.filter((line) => !line.startsWith(`${number} `));
  const store = (...own: string[]): void => writeFileSync(file, [...others, ...own, ""].join("\n"));
  if (name === "io.weight") {
    const qos = readFileSync(`${file.slice(0, file.indexOf("fs/cgroup"))}fs/cgroup/io.cost.qos`, "utf8");
    if (!qos.includes(`${number} `)) throw Object.assign(new Error("operation not supported"), { code: "ENOTSUP" });
    store(...(words[0] === "default" ? [] : [text]));
    return true;
  }
  const auto = AUTO[name as keyof typeof AUTO];
  const before = words.includes("ctrl=auto") ? auto : (lines.find((line) => !others.includes(line)) ?? auto);
  const pairs = [...before.split(" "), ...words].filter((word) => word.includes("=")).map((word) => word.split("="));
  store([number, ...Object.entries(Object.fromEntries(pairs)).map((pair) => pair.join("="))].join(" "));
  return true;
}

/** A machine with a kernel of its own, systemd's units, and the disks `sda` and `sdb`, whose IDs are `first` and `second`. */
export class Machine extends FakeNode {
  constructor() {
    super();
    for (const directory of ["proc/1", "proc/self/ns", "sys/block"])
      mkdirSync(join(this.root, directory), { recursive: true });
    symlinkSync(this.root, join(this.root, "proc/1/root"));
    symlinkSync("pid:[4026531836]", join(this.root, "proc/self/ns/pid"));
    this.cgroup("", { "cgroup.controllers": "io", "io.cost.qos": "", "io.cost.model": "" });
    for (const path of ["system.slice", "user.slice", "kubepods.slice"])
      this.cgroup(path, { "io.weight": "default 100" });
    this.disk("sda", "8:0", { "device/wwid": "first" }).disk("sdb", "8:16", { "device/wwid": "second" });
  }

  /** On a PCI device of its own, whose files begin with `../`. */
  disk(name: string, number: string, files: Record<string, string> = {}): this {
    const directory = `devices/pci/${name}-adapter/${name}`;
    this.write(directory, { dev: number, "mq/0": "", "device/type": 0, stat: "0 0 0 0 0 0 0 0", ...files });
    const link = join(this.sysfsDir, "block", name);
    if (!existsSync(link)) symlinkSync(join(this.sysfsDir, directory), link);
    return this;
  }

  /** One of udev's, such as `disk/by-id/x`. */
  link(path: string, name: string): this {
    mkdirSync(dirname(join(this.root, "dev", path)), { recursive: true });
    symlinkSync(`../../${name}`, join(this.root, "dev", path));
    return this;
  }

  /** Each call is a fresh start of the agent. Each disk does 1000 operations a second unless its entry says otherwise. */
  resource(entries: readonly object[] = [{ name: "sd*" }], enforcement: EnforcementMode = "required"): Resource {
    const devices = entries.map((entry) => ({ iops: 1000, throughput: "100M", ...entry }));
    return createDiskResource(diskSettingsSchema.parse({ devices }), this.environment(enforcement));
  }

  /** A running pod. With `iops` it has a grant on the device, as the resource describes that. */
  async start(name: string, resource?: Resource, iops = 0, deviceName = "disk-sda"): Promise<ClaimedPod> {
    const { devices = [] } = (await resource?.discover(allocations(this.claims))) ?? {};
    const claims = devices.flatMap((device) => {
      if (device.name !== deviceName || !resource) return [];
      const allocated = { request: "main", className: "disk", pool: "node", device: deviceName, adminAccess: false };
      const amounts = { iops: BigInt(iops) };
      const details = resource.describe(device, { ...allocated, driver: "", parameters: [] }, amounts);
      return claim(name, [{ ...allocated, resource: resource.name, amounts, details }]);
    });
    const pod = this.run(name, claims);
    this.cgroup(this.pathOf(name), { "io.weight": "default 100" });
    return pod;
  }

  end(pod: ClaimedPod): void {
    this.pods = this.pods.filter((each) => each !== pod);
    this.claims = this.claims.filter((each) => !pod.claims.includes(each));
    rmSync(join(this.sysfsDir, "fs/cgroup", this.pathOf(pod.sandbox.id)), { recursive: true });
  }

  /** The kernel forgets all that was set, and the two disks swap their names. */
  reboot(): void {
    this.write("../proc/sys/kernel/random", { boot_id: randomUUID() });
    const [first = "", second = ""] = ["sda", "sdb"].map((name) =>
      readFileSync(join(this.sysfsDir, "block", name, "device/wwid"), "utf8").trim(),
    );
    this.disk("sda", "8:0", { "device/wwid": second }).disk("sdb", "8:16", { "device/wwid": first });
    for (const file of this.#ioFiles()) this.cgroup("", { [file]: file.endsWith("weight") ? "default 100" : "" });
  }

  pathOf(pod: string): string {
    return `kubepods.slice/kubepods-pod${pod}.slice`;
  }

  /** Every line that differs from the kernel's defaults. */
  settings(number = "8:"): string[] {
    return this.#ioFiles().flatMap((file) =>
      this.readCgroup(file)
        .split("\n")
        .filter((line) => line.startsWith(number) && /enable=1|ctrl=user|^\S+ \d+$/.test(line))
        .map((line) => `${file} ${line}`),
    );
  }

  /** The operations a second that a cgroup gets while all are busy. */
  floorOf(path: string, number = "8:0"): number {
    if (!this.readCgroup("io.cost.qos").includes(`${number} enable=1`)) return 0;
    if (path === ".")
      return Number(new RegExp(`^${number} .*rrandiops=(\\d+)`, "m").exec(this.readCgroup("io.cost.model"))?.[1]);
    const weightOf = (file: string): number =>
      Number(new RegExp(`^${number} (\\d+)`, "m").exec(this.readCgroup(file))?.[1] ?? 100);
    const siblings = this.#ioFiles().filter(
      (file) => file.endsWith("weight") && dirname(dirname(file)) === dirname(path),
    );
    const share = weightOf(`${path}/io.weight`) / siblings.reduce((sum, file) => sum + weightOf(file), 0);
    return share * this.floorOf(dirname(path), number);
  }

  #ioFiles(): string[] {
    const files = readdirSync(join(this.sysfsDir, "fs/cgroup"), { recursive: true, encoding: "utf8" });
    return files.filter((file) => /io\.(weight|cost\.\w+)$/.test(file)).sort();
  }
}
