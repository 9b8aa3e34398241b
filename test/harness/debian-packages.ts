import { mkdir, readdir, readFile, rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { cached } from "./cache.ts";
import { run } from "./process.ts";

/** Unpacks packages from the machine's own apt mirror into the cache, and returns their root. Nothing is installed. */
export function unpackPackages(name: string, packages: readonly string[], aptOptions = noOptions): Promise<string> {
  return cached(name, packages, async (root) => {
    const work = join(root, "download");
    await mkdir(work);
    await run(["apt-get", ...(await aptOptions(work)), "download", ...packages], { cwd: work, timeoutMs: 900_000 });
    for (const file of await readdir(work)) {
      if (file.endsWith(".deb")) await run(["dpkg", "--extract", join(work, file), root]);
    }
    await rm(work, { recursive: true });
  });
}

async function noOptions(_work: string): Promise<string[]> {
  return [];
}

/** Debian 12's containerd has neither CDI nor NRI. Debian 13's runs on 12, so there apt gets a private list for it. */
export async function atLeastDebian13(work: string): Promise<string[]> {
  if (!/^VERSION_CODENAME=bookworm$/m.test(await readFile("/etc/os-release", "utf8"))) return [];
  const targets = await run(["apt-get", "indextargets", "--no-release-info", "--format", "$(RELEASE) $(REPO_URI)"]);
  const mirrors = [...targets.matchAll(/^bookworm (\S+)$/gm)].map((match) => match[1]);
  const mirror = mirrors.find((uri) => uri?.endsWith("/debian/")) ?? mirrors[0];
  if (!mirror) throw new Error("apt has no Debian mirror to take containerd from; put containerd 1.7 or later on PATH");
  await mkdir(join(work, "lists/partial"), { recursive: true });
  const list = join(work, "sources.list");
  await writeFile(list, `deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] ${mirror} trixie main\n`);
  const options = [
    `Dir::Etc::SourceList=${list}`,
    "Dir::Etc::SourceParts=-",
    `Dir::State::Lists=${work}/lists`,
    `Dir::Cache=${work}`,
    "Acquire::Languages=none",
  ].flatMap((option) => ["-o", option]);
  await run(["apt-get", ...options, "update"]);
  return options;
}
