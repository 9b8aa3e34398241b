import { existsSync } from "node:fs";
import { cp, mkdir, mkdtemp, realpath, rm, symlink, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { dirname, join } from "node:path";
import { agentPrograms } from "../harness/images.ts";
import { repositoryPath, searchPath } from "../harness/layout.ts";
import { run } from "../harness/process.ts";
import { requireProgram } from "../harness/programs.ts";
import { addBusybox, copyWithLibraries } from "../harness/root-filesystem.ts";
import { buildahProgram } from "./tools.ts";

const BASE = "localhost/nodealloc-base";

/** What the Node.js image has that the Dockerfile uses, from the host's own programs. */
async function assembleBase(root: string, busybox: string): Promise<void> {
  await addBusybox(root, busybox);
  await copyWithLibraries(root, agentPrograms());
  const npm = dirname(dirname(await realpath(requireProgram("npm"))));
  await cp(npm, join(root, "usr/local/lib/npm"), { recursive: true, dereference: true });
  await symlink("../lib/npm/bin/npm-cli.js", join(root, "usr/local/bin/npm"));
  await mkdir(join(root, "root"));
}

/** Builds the repository's Dockerfile with buildah, into an archive. Its `npm ci` uses the host's npm registry. */
export async function buildImage(name: string, archive: string, binDir: string): Promise<void> {
  const work = await mkdtemp(join(tmpdir(), "nodealloc-build-"));
  try {
    const { program, env: buildahEnv } = await buildahProgram();
    const policy = join(work, "policy.json");
    // Every image here is made on the spot, so there is no signature to check.
    await writeFile(policy, JSON.stringify({ default: [{ type: "insecureAcceptAnything" }] }));
    const env = { PATH: searchPath(binDir), TMPDIR: work, ...buildahEnv };
    const storage = [`--root=${work}/images`, `--runroot=${work}/run`, "--storage-driver=overlay"];
    // In a namespace of its own, buildah leaves no mount behind.
    const buildah = async (command: string, ...args: string[]): Promise<string> => {
      const argv = ["unshare", "--mount", program, ...storage, command, ...args];
      return (await run(argv, { cwd: repositoryPath("."), env })).trim();
    };
    const signed = `--signature-policy=${policy}`;
    const npmConfig = async (key: string): Promise<string> => (await run(["npm", "config", "get", key])).trim();

    await assembleBase(join(work, "base"), join(binDir, "busybox"));
    const base = await buildah("from", signed, "scratch");
    await buildah("copy", base, join(work, "base"), "/");
    const authorities = process.env.NODE_EXTRA_CA_CERTS ?? (await npmConfig("cafile"));
    if (existsSync(authorities)) await buildah("copy", base, await realpath(authorities), "/etc/authorities.pem");
    const environment = [
      "PATH=/usr/local/bin:/usr/bin:/bin",
      ...(existsSync(authorities) ? ["npm_config_cafile=/etc/authorities.pem"] : []),
      `npm_config_registry=${await npmConfig("registry")}`,
    ];
    await buildah("config", ...environment.map((setting) => `--env=${setting}`), base);
    await buildah("commit", signed, "--rm", base, BASE);

    const options = ["--isolation=chroot", "--network=host", "--pull=never", `--build-arg=BASE_IMAGE=${BASE}`];
    // Its default limits are higher than some hosts allow.
    const limits = ["--ulimit=nofile=4096:4096", "--ulimit=nproc=4096:4096"];
    await buildah("build", signed, ...options, ...limits, `--tag=${name}`, ".");
    await buildah("push", signed, name, `docker-archive:${archive}:${name}`);
  } finally {
    await rm(work, { recursive: true, force: true });
  }
}
