import type { Image, Images } from "./images.ts";
import type { Machine } from "./machine.ts";
import { shellWords } from "./process.ts";

/** A containerd's images. It notes which layers it has been given, since sending one again is slow on the guest. */
export class ImageStore {
  constructor(
    private readonly machine: Machine,
    private readonly images: Images,
    private readonly varLib = "/var/lib",
    private readonly socket = "/run/containerd/containerd.sock",
  ) {}

  async load(image: Image): Promise<void> {
    const notes = `${this.varLib}/harness/loaded`;
    const noteOf = (key: string): string => key.replaceAll("/", "_");
    const loaded = await this.machine.list(notes);
    if (loaded.includes(noteOf(image.name))) return;
    const present = image.layers.filter((layer) => loaded.includes(noteOf(layer)));
    await this.importArchive(await this.images.archive(image, present));
    const names = shellWords([image.name, ...image.layers].map(noteOf));
    await this.machine.sh(`mkdir -p ${shellWords([notes])}; cd ${shellWords([notes])}; touch ${names}`);
  }

  async importArchive(path: string): Promise<void> {
    await this.machine.exec(["ctr", `--address=${this.socket}`, "--namespace=k8s.io", "images", "import", path]);
  }
}
