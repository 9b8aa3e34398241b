// Whether a neighbour can take a grant, judged from the node's kernel alone. It shares no rule with the agent.
import { dirname } from "node:path";
import { toClaimView, toPodView } from "../../src/kube/views.ts";
import type { WireClaim, WirePod } from "../../src/kube/wire.ts";
import { intersection, parseCpuList, union } from "../../src/linux/cpu-list.ts";
import type { AllocatedDevice, PodContainer } from "../../src/model/cluster.ts";
import type { KubeObject } from "./api.ts";

const FILES = [
  ...["cgroup.procs", "cpuset.effective_cpus", "cpuset.cpus.effective", "cpuset.mems.effective"],
  ...["memory.min", "memory.low", "hugetlb.2MB.max", "hugetlb.1GB.max"],
];
/** The agent rounds protection down to whole pages, and tc shows a rate to four digits. */
const [PAGE_SLACK, RATE_SLACK] = [2 ** 20, 0.999];

const DISKS = `echo "@disks"; grep -H . /sys/block/vd*/dev /sys/block/vd*/serial $root/io.cost.*
  find $root -maxdepth 4 -name io.weight -exec grep -sH . {} + 2>/dev/null || true`;

/** One command, which starts few programs: each costs much on the emulated node. */
export function kernelScript(devices: readonly string[]): string {
  const nics = [...new Set(devices.filter((name) => name.startsWith("nic-")).map((name) => name.slice("nic-".length)))];
  const names = FILES.map((name) => `-name ${name}`).join(" -o ");
  return [
    'root=/sys/fs/cgroup; if [ -e $root/cgroup.controllers ]; then echo "@v2"; else root=$root/cpuset; fi; echo "@files"',
    // A cgroup can go at any moment.
    `find $root -path '*kubepods*' \\( ${names} \\) -exec grep -sH -m1 . {} + 2>/dev/null || true`,
    "grep -sH . /sys/devices/system/node/node*/hugepages/*/nr_hugepages || true",
    ...(devices.some((name) => name.startsWith("disk-")) ? [DISKS] : []),
    ...nics.map((nic) => `echo "@nic-${nic}"; tc class show dev ${nic} || true`),
    ...(nics.length > 0 ? ['echo "@routes"; ip route; echo "@nft"; nft -j list table inet nodealloc || true'] : []),
  ].join("\n");
}

/** What `kernelScript` printed, and the pods and devices of that node. */
export class KernelView {
  readonly #sections: Map<string, string>;
  readonly #files: Map<string, string>;

  constructor(
    output: string,
    private readonly pods: readonly KubeObject[],
    private readonly devices: readonly KubeObject[] = [],
  ) {
    const sections = output.split(/^@/m).map((section) => /^(.*)\n?([\s\S]*)/.exec(section) ?? []);
    this.#sections = new Map(sections.map(([, name = "", text = ""]) => [name, text]));
    const lines = (this.#sections.get("files") ?? "").matchAll(/^(\/.*):(.*)$/gm);
    this.#files = new Map(Array.from(lines, ([, path = "", value = ""]) => [path, value]));
    if (this.#files.size === 0) throw new Error(`the node shows no cgroups of pods: ${output}`);
  }

  /** How a neighbour can take the grant, if one can. A holder that does not run has nothing to lose. */
  howTaken(claim: KubeObject, grant: AllocatedDevice): string | undefined {
    const { name, reservedFor } = toClaimView(claim as WireClaim);
    const isHolder = ({ metadata }: KubeObject): boolean => reservedFor.some(({ uid }) => uid === metadata.uid);
    const [holders, others] = [this.pods.filter(isHolder), this.pods.filter((pod) => !isHolder(pod))];
    const bound = (pod: KubeObject): PodContainer[] => boundContainers(pod, name, grant.request);
    const isStarted = holders.some((pod) => hasRun(pod, bound(pod)));
    if (holders.length > 0 && !isStarted) return "no container that it binds has ever run";
    const amount = (capacity: string): number => Number(grant.consumed?.[capacity] ?? 0);
    for (const pod of holders) {
      const own = this.#cgroupsOf(
        pod,
        bound(pod).map((container) => container.name),
      );
      if (own.length === 0) continue;
      const judges: Record<string, () => string | undefined> = {
        cpu: () => this.#cpusShared(own, others, amount("cpus")),
        memory: () => this.#memoryReclaimable(pod, amount("size")),
        hugepages: () => this.#pagesOpen(grant.device, others, amount("size")),
        nic: () => this.#floorMissing(grant.device, pod, amount("egress")),
        disk: () => this.#diskOpen(grant.device, pod, amount("iops")),
      };
      const judge = judges[grant.device.split("-")[0] ?? ""];
      const how = judge ? judge() : "this rule cannot judge its kind of device yet";
      if (how) return how;
    }
    return undefined;
  }

  #cpusShared(own: readonly string[], others: readonly KubeObject[], granted: number): string | undefined {
    const cpusOf = (dir: string): number[] => this.#list(dir, "cpuset.cpus.effective", "cpuset.effective_cpus");
    const cpus = union(own.map(cpusOf));
    if (cpus.length < granted) return `its containers have only CPUs ${cpus}`;
    const rival = others.find((pod) => intersection(union(this.#cgroupsOf(pod).map(cpusOf)), cpus).length > 0);
    return rival && `pod ${rival.metadata.name} can run on its CPUs ${cpus}`;
  }

  /** A cgroup is protected no more than each of its parents. */
  #memoryReclaimable(pod: KubeObject, granted: number): string | undefined {
    if (!this.#sections.has("v2")) return "cgroup v1 protects no memory";
    for (let dir = this.#podCgroup(pod); dir.includes("kubepods"); dir = dirname(dir)) {
      const kept = Math.max(this.#bytes(dir, "memory.min") ?? 0, this.#bytes(dir, "memory.low") ?? 0);
      if (kept + PAGE_SLACK < granted) return `${dir} protects only ${kept} bytes`;
    }
    return undefined;
  }

  #pagesOpen(device: string, others: readonly KubeObject[], granted: number): string | undefined {
    if (!this.#sections.has("v2")) return "cgroup v1 limits no huge pages";
    const [, size, node] = device.split("-");
    const [file, kilobytes] = size === "1gi" ? ["hugetlb.1GB.max", 2 ** 20] : ["hugetlb.2MB.max", 2048];
    const pool = `/sys/devices/system/node/node${node}/hugepages/hugepages-${kilobytes}kB`;
    const spare = (this.#bytes(pool, "nr_hugepages") ?? 0) * kilobytes * 1024 - granted;
    const open = others.map((pod) => {
      const near = this.#cgroupsOf(pod).filter((dir) =>
        this.#list(dir, "cpuset.mems.effective").includes(Number(node)),
      );
      const inPod = this.#bytes(this.#podCgroup(pod), file) ?? Number.POSITIVE_INFINITY;
      return Math.min(inPod, sum(near.map((dir) => this.#lowest(dir, file))));
    });
    return sum(open) > spare ? `other pods may take ${sum(open)} bytes of the pool, and ${spare} are spare` : undefined;
  }

  #floorMissing(device: string, pod: KubeObject, granted: number): string | undefined {
    if (granted === 0) return "it has no egress, and ingress cannot be guaranteed";
    const address = pod.status.podIP;
    const route = (this.#sections.get("routes") ?? "").split("\n").find((line) => line.startsWith(`${address} `));
    const keys = [address, /\bdev (\S+)/.exec(route ?? "")?.[1]];
    const table: KubeObject[] = JSON.parse(this.#sections.get("nft")?.trim() || '{"nftables":[]}').nftables;
    const forward = table.find(({ chain }) => chain?.hook === "forward")?.chain.name;
    const entries: unknown[][] = table.flatMap(({ map }) => map?.elem ?? []);
    const id = entries.find(([key]) => keys.includes(key))?.[1];
    if (!id || !table.some(({ rule }) => forward && rule?.chain === forward))
      return "no nft rule gives its packets a class";
    const classes = (this.#sections.get(device) ?? "").matchAll(/^class htb (\S+) (\w+) .*?rate (\d+)(\w?)bit/gm);
    const rates = Array.from(classes, ([, name, place, figure, unit = ""]) => ({
      name,
      isRoot: place === "root",
      rate: Number(figure) * 1000 ** ["", "K", "M", "G", "T"].indexOf(unit),
    }));
    const rateOf = (test: (each: (typeof rates)[number]) => boolean): number =>
      sum(rates.filter(test).map(({ rate }) => rate));
    const rate = rateOf(({ name }) => name === id);
    if (rate < granted * RATE_SLACK) return `its class ${id} on the NIC has a rate of ${rate}`;
    const [promised, link] = [rateOf(({ isRoot }) => !isRoot), rateOf(({ isRoot }) => isRoot)];
    // The class for all other traffic keeps a few percent of the speed even when everything is granted.
    return promised > link * 1.05 ? `the NIC's classes are promised ${promised} of ${link}` : undefined;
  }

  /** With every cgroup busy, a pod has the product of its weight and its parents', each over that of all its siblings. */
  #diskOpen(device: string, pod: KubeObject, granted: number): string | undefined {
    const text = this.#sections.get("disks") ?? "";
    const id = this.devices.find(({ name }) => name === device)?.attributes.id.string;
    const name = new RegExp(`^/sys/block/(\\w+)/serial:${id}$`, "m").exec(text)?.[1];
    const number = new RegExp(`^/sys/block/${name}/dev:(.*)$`, "m").exec(text)?.[1];
    const iops = new RegExp(`io.cost.model:${number} ctrl=user .*rrandiops=(\\d+)`).exec(text)?.[1];
    if (!iops || !text.includes(`io.cost.qos:${number} enable=1`)) return "io.cost is off for its disk";
    const lines = text.matchAll(new RegExp(`^(.*)/io.weight:(?:default|${number}) (\\d+)$`, "gm"));
    const weights = new Map(Array.from(lines, ([, dir = "", weight]) => [dir, Number(weight)]));
    let share = Number(iops);
    for (let dir = this.#podCgroup(pod); dir.includes("kubepods"); dir = dirname(dir)) {
      const siblings = [...weights].filter(([other]) => dirname(other) === dirname(dir));
      share *= (weights.get(dir) ?? 0) / sum(siblings.map(([, weight]) => weight));
    }
    return share >= granted ? undefined : `the weights leave it ${share} operations a second`;
  }

  /** Of the containers that have a process. Neither the sandbox nor conmon does a pod's work. */
  #cgroupsOf(pod: KubeObject, names?: readonly string[]): string[] {
    const ids = containerStatuses(pod)
      .filter(({ name, state }) => state?.running && (names?.includes(name) ?? true))
      .map(({ containerID }) => containerID.split("//")[1]);
    return [...this.#files.keys()]
      .filter(
        (path) => path.endsWith("/cgroup.procs") && !path.includes("conmon") && ids.some((id) => path.includes(id)),
      )
      .map(dirname);
  }

  #podCgroup(pod: KubeObject): string {
    const name = new RegExp(`^.*?pod${pod.metadata.uid.replaceAll("-", "[-_]")}[^/]*`);
    return name.exec(this.#cgroupsOf(pod)[0] ?? "")?.[0] ?? "";
  }

  #list(dir: string, ...files: string[]): number[] {
    // A cgroup in which the controller is off has its parent's set.
    for (let at = dir; at.includes("kubepods"); at = dirname(at)) {
      const text = files.map((file) => this.#files.get(`${at}/${file}`)).find(Boolean);
      if (text) return parseCpuList(text) ?? [];
    }
    throw new Error(`${dir} has no ${files[0]}`);
  }

  #bytes(dir: string, file: string): number | undefined {
    const text = this.#files.get(`${dir}/${file}`);
    return text === "max" ? Number.POSITIVE_INFINITY : text === undefined ? undefined : Number(text);
  }

  /** Under crun, the limit is on the parent of the cgroup that has the processes. */
  #lowest(dir: string, file: string): number {
    return Math.min(...[dir, dirname(dir)].map((at) => this.#bytes(at, file) ?? Number.POSITIVE_INFINITY));
  }
}

const sum = (numbers: readonly number[]): number => numbers.reduce((total, each) => total + each, 0);

function containerStatuses({ status }: KubeObject): KubeObject[] {
  return [...(status.initContainerStatuses ?? []), ...(status.containerStatuses ?? [])];
}

/** An init container is no evidence for a grant that also binds the pod's real work. */
function hasRun(pod: KubeObject, bound: readonly PodContainer[]): boolean {
  const counted = bound.every(({ role }) => role === "init") ? bound : bound.filter(({ role }) => role !== "init");
  return containerStatuses(pod)
    .filter(({ name }) => counted.some((container) => container.name === name))
    .flatMap(({ state, lastState }) => [state, lastState])
    .some((state) => state?.running || (state?.terminated && state.terminated.reason !== "StartError"));
}

/** All of them, when none references the request. */
function boundContainers(pod: KubeObject, claimName: string, request: string): PodContainer[] {
  const { claims, containers } = toPodView(pod as WirePod);
  const aliases = claims.filter((claim) => claim.claimName === claimName).map(({ alias }) => alias);
  const bound = containers.filter((container) =>
    container.claims.some((used) => aliases.includes(used.alias) && (used.request ?? request) === request),
  );
  return bound.length > 0 ? bound : [...containers];
}
