import { generateKeyPairSync, randomBytes } from "node:crypto";
import { readFile, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { API_SERVICE_ADDRESS, NODE_A, NODE_B } from "./layout.ts";
import { run } from "./process.ts";

/** Kubelets get a node's rights and no more, as on a production cluster. */
const USERS = [
  { file: "admin", user: "admin", group: "system:masters" },
  ...[NODE_A, NODE_B].map(({ name }) => ({ file: name, user: `system:node:${name}`, group: "system:nodes" })),
];

/** Writes this run's keys and tokens, a kubeconfig for each user inside the cluster, and `kubeconfig` for the host. */
export async function writeCredentials(runDir: string, apiPort: number): Promise<void> {
  const addresses = ["127.0.0.1", NODE_A.address, API_SERVICE_ADDRESS].map((address) => `IP:${address}`);
  const request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30 -subj /CN=nodealloc-test";
  const names = `subjectAltName=DNS:localhost,DNS:kubernetes.default.svc,${addresses.join(",")}`;
  await run(["openssl", ...request.split(" "), "-addext", names, "-keyout", "tls.key", "-out", "tls.crt"], {
    cwd: runDir,
  });
  const { privateKey } = generateKeyPairSync("ec", { namedCurve: "P-256" });
  await writeFile(join(runDir, "service-accounts.key"), privateKey.export({ type: "sec1", format: "pem" }));

  const authority = await readFile(join(runDir, "tls.crt"), "base64");
  const kubeconfig = (server: string, token: string): string =>
    JSON.stringify({
      apiVersion: "v1",
      kind: "Config",
      clusters: [{ name: "test", cluster: { server, "certificate-authority-data": authority } }],
      users: [{ name: "test", user: { token } }],
      contexts: [{ name: "test", context: { cluster: "test", user: "test" } }],
      "current-context": "test",
    });
  let tokens = "";
  for (const { file, user, group } of USERS) {
    const token = randomBytes(24).toString("hex");
    tokens += `${token},${user},${user},${group}\n`;
    await writeFile(join(runDir, `${file}.kubeconfig`), kubeconfig(`https://${NODE_A.address}`, token));
    if (file !== "admin") continue;
    await writeFile(join(runDir, "kubeconfig"), kubeconfig(`https://127.0.0.1:${apiPort}`, token), { mode: 0o600 });
  }
  await writeFile(join(runDir, "tokens.csv"), tokens);
}
