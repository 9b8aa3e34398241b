// `helm test`: this node's NodeAllocation is Ready, and shows this pod's claim if it has one.
import { readFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";

const { env } = process;
const host = env.KUBERNETES_SERVICE_HOST.includes(":") ? `[${env.KUBERNETES_SERVICE_HOST}]` : env.KUBERNETES_SERVICE_HOST;
const url = `https://${host}:${env.KUBERNETES_SERVICE_PORT}/apis/nodealloc.dev/v1alpha1/nodeallocations/${env.NODE_NAME}`;
const token = readFileSync("/var/run/secrets/kubernetes.io/serviceaccount/token", "utf8");

async function findProblem() {
  const response = await fetch(url, { headers: { authorization: `Bearer ${token}` } });
  if (!response.ok) return `its NodeAllocation cannot be read (HTTP ${response.status})`;
  const { status = {} } = await response.json();
  const ready = status.conditions?.find(({ type }) => type === "Ready");
  if (ready?.status !== "True") return `the agent is not Ready: ${ready?.message ?? "it has reported nothing"}`;
  if (status.mode !== env.EXPECTED_MODE) return `the agent still runs in ${status.mode} mode`;
  if (env.EXPECT_CLAIM !== "true") return undefined;
  const claim = status.claims?.find(({ pods }) => pods?.some(({ uid }) => uid === env.POD_UID));
  if (!["Prepared", "Enforced"].includes(claim?.state)) return `this pod's claim is ${claim?.state ?? "not listed"}`;
}

let problem;
for (let attempt = 0; attempt < 60; attempt++) {
  problem = await findProblem().catch((error) => `the API server cannot be reached: ${error.cause ?? error}`);
  if (problem === undefined) break;
  await sleep(1000);
}
console.log(`${env.NODE_NAME}: ${problem ?? "ok"}`);
process.exitCode = problem === undefined ? 0 : 1;
