import { createHash } from "node:crypto";
import { createReadStream, existsSync } from "node:fs";
import { cp, mkdir, mkdtemp, readFile, rename, rm, symlink, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { pipeline } from "node:stream/promises";
import { cached, fingerprint } from "./cache.ts";
import { repositoryPath } from "./layout.ts";
import { run } from "./process.ts";
import { requireProgram } from "./programs.ts";
import { addBusybox, copyWithLibraries, type Files, versionsOf } from "./root-filesystem.ts";

/** Busybox and iperf3. It idles until it is told to stop, and also serves as the pods' sandbox. */
export const WORKLOAD_IMAGE = "nodealloc.test/workload:1";
const AGENT_REPOSITORY = "nodealloc.test/agent";

const PATH = "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/bin";
const IDLE = ["sh", "-c", "trap 'exit 0' TERM; sleep 2147483647 & wait"];

export interface Image {
  readonly name: string;
  /** Directories, each with a `layer.tar` and its `digest`. */
  readonly layers: readonly string[];
  readonly config: object;
}

/** Assembles images from the host's own programs, since the test cluster reaches no registry. */
export class Images {
  constructor(
    private readonly binDir: string,
    private readonly runDir: string,
  ) {}

  async workload(extraFiles?: Files): Promise<Image> {
    const layers = [await this.busyboxLayer(), await programLayer({ "/usr/bin/iperf3": requireProgram("iperf3") })];
    const config = { Env: [PATH], Cmd: IDLE };
    if (!extraFiles) return { name: WORKLOAD_IMAGE, layers, config };
    const extra = await mkdtemp(join(this.runDir, "layer-"));
    await packLayer(extra, (root) => copyWithLibraries(root, extraFiles));
    return {
      name: `nodealloc.test/workload:${fingerprint(await digestOf(extra))}`,
      layers: [...layers, extra],
      config,
    };
  }

  /** Busybox beneath a layer that `fill` makes, once for these inputs. */
  async custom(inputs: unknown, fill: (root: string) => Promise<void>): Promise<Image> {
    const layer = await cached("layer", inputs, (dir) => packLayer(dir, fill));
    const layers = [await this.busyboxLayer(), layer];
    return { name: `nodealloc.test/workload:${fingerprint(inputs)}`, layers, config: { Env: [PATH], Cmd: IDLE } };
  }

  /** `app` holds `dist/` and `package.json`. The default is the working tree's. */
  async agent(app?: string): Promise<Image> {
    const layer = join(this.runDir, `agent-layer-${fingerprint([app])}`);
    if (!existsSync(join(layer, "digest"))) {
      await packLayer(layer, async (root) => {
        await cp(app ?? join(await this.bundle(), "../.."), join(root, "app"), { recursive: true });
        await mkdir(join(root, "usr/local/bin"), { recursive: true });
        await symlink("/app/dist/nodealloc.js", join(root, "usr/local/bin/nodealloc"));
      });
    }
    const layers = [await this.busyboxLayer(), await programLayer(agentPrograms()), layer];
    const name = `${AGENT_REPOSITORY}:t${fingerprint(await digestOf(layer))}`;
    return { name, layers, config: { Env: [PATH, "MALLOC_ARENA_MAX=1"], Entrypoint: ["nodealloc"] } };
  }

  /** Bundles the working tree, once a run, and returns the path of `nodealloc.js`. */
  async bundle(): Promise<string> {
    const app = join(this.runDir, "app");
    if (!existsSync(app)) {
      const draft = await mkdtemp(`${app}-`);
      const script = [process.execPath, "--import", "tsx", "scripts/bundle.ts", join(draft, "dist")];
      await run(script, { cwd: repositoryPath(".") });
      await cp(repositoryPath("package.json"), join(draft, "package.json"));
      await run(["chmod", "-R", "a+rX", draft]);
      await rename(draft, app);
    }
    return join(app, "dist/nodealloc.js");
  }

  /**
   * Writes an OCI archive and returns its path. It leaves out the layers in `present`, which the runtime then takes from
   * its own store.
   */
  async archive({ name, layers, config }: Image, present: readonly string[] = []): Promise<string> {
    const dir = await mkdtemp(join(this.runDir, "image-"));
    const blobs = join(dir, "blobs/sha256");
    await mkdir(blobs, { recursive: true });
    const addJson = async (type: string, value: object): Promise<object> => {
      const json = JSON.stringify(value);
      const hex = createHash("sha256").update(json).digest("hex");
      await writeFile(join(blobs, hex), json);
      return { mediaType: `application/vnd.oci.image.${type}.v1+json`, digest: `sha256:${hex}`, size: json.length };
    };
    const descriptors = [];
    for (const layer of layers) {
      const { hex, size } = await digestOf(layer);
      if (!present.includes(layer)) await symlink(join(layer, "layer.tar"), join(blobs, hex));
      descriptors.push({ mediaType: "application/vnd.oci.image.layer.v1.tar", digest: `sha256:${hex}`, size });
    }
    const rootfs = { type: "layers", diff_ids: descriptors.map(({ digest }) => digest) };
    const architecture = process.arch === "x64" ? "amd64" : process.arch;
    const manifest = await addJson("manifest", {
      schemaVersion: 2,
      mediaType: "application/vnd.oci.image.manifest.v1+json",
      config: await addJson("config", { architecture, os: "linux", config, rootfs }),
      layers: descriptors,
    });
    const manifests = [{ ...manifest, annotations: { "io.containerd.image.name": name } }];
    await writeFile(join(dir, "index.json"), JSON.stringify({ schemaVersion: 2, manifests }));
    await writeFile(join(dir, "oci-layout"), JSON.stringify({ imageLayoutVersion: "1.0.0" }));
    await run(["tar", "--dereference", "-C", dir, "-cf", `${dir}.tar`, "oci-layout", "index.json", "blobs"]);
    return `${dir}.tar`;
  }

  private busyboxLayer(): Promise<string> {
    const busybox = join(this.binDir, "busybox");
    return cached("layer", versionsOf({ busybox }), (dir) => packLayer(dir, (root) => addBusybox(root, busybox)));
  }
}

/** What the agent runs, ahead of busybox's namesakes on PATH. */
export function agentPrograms(): Files {
  const programs = ["ip", "tc", "nft", "flock", "nsenter", "unshare", "mount", "umount", "env"];
  return {
    "/usr/local/bin/node": process.execPath,
    ...Object.fromEntries(programs.map((name) => [`/usr/bin/${name}`, requireProgram(name)])),
  };
}

function programLayer(files: Files): Promise<string> {
  return cached("layer", versionsOf(files), (dir) => packLayer(dir, (root) => copyWithLibraries(root, files)));
}

async function packLayer(dir: string, fill: (root: string) => Promise<void>): Promise<void> {
  const root = join(dir, "root");
  await rm(root, { recursive: true, force: true });
  await mkdir(root, { recursive: true });
  await fill(root);
  const tar = join(dir, "layer.tar");
  await run(["tar", "--sort=name", "--mtime=@1", "--owner=0", "--group=0", "-C", root, "-cf", tar, "."]);
  await rm(root, { recursive: true });
  const hash = createHash("sha256");
  const content = createReadStream(tar);
  await pipeline(content, hash);
  await writeFile(join(dir, "digest"), JSON.stringify({ hex: hash.digest("hex"), size: content.bytesRead }));
}

async function digestOf(layer: string): Promise<{ hex: string; size: number }> {
  return JSON.parse(await readFile(join(layer, "digest"), "utf8"));
}
