import { readFile } from "node:fs/promises";
import { load } from "js-yaml";
import { beforeAll, describe, expect, test } from "vitest";
import manifest from "../../package.json" with { type: "json" };
import { CHART, chartFiles, manifestFiles, renderChart } from "../../scripts/deploy/generated-files.ts";
import { parseConfig } from "../../src/agent/config/load.ts";
import { repositoryPath } from "../harness/layout.ts";
import { run } from "../harness/process.ts";
import { helmProgram } from "./tools.ts";

const read = (path) => readFile(repositoryPath(path), "utf8");
const templateOf = (objects) => objects.find(({ kind }) => kind === "DaemonSet").spec.template;

async function expectCommitted(files) {
  for (const [path, content] of Object.entries(files)) {
    expect(await read(path), `${path} is out of date: run \`npm run manifests\``).toBe(content);
  }
}

test("the chart carries today's CRD, values schema and dashboard", async () => {
  await expectCommitted(await chartFiles());
});

test("the chart has the package's version", async () => {
  const { version } = manifest;
  expect(load(await read(`${CHART}/Chart.yaml`))).toMatchObject({ version, appVersion: version });
});

describe.each([3, 4])("with Helm %i", (major) => {
  let helm: string;
  const render = (values) => renderChart(helm, values);

  beforeAll(async () => {
    helm = await helmProgram(major);
  });

  test("the chart passes lint", async () => {
    const lint = [helm, "lint", "--strict", "--kube-version=1.34.0", repositoryPath(CHART)];
    expect(await run(lint)).toContain("0 chart(s) failed");
  });

  test("the chart renders the committed plain manifests", async () => {
    await expectCommitted(await manifestFiles(helm));
  });

  test("the agent reads from its pod the configuration that the values held", async () => {
    const config = {
      checkpoint: null,
      memory: { enabled: "true", systemReserved: [{ numaNode: "0", memory: 1_073_741_824 }] },
      bandwidth: { egressFactor: 0.5, interfaces: [{ name: "*", speed: 400_000_000_000, maxPerClaim: "1e9" }] },
      overrides: [{ nodeSelector: { "example.com/fast": "true" }, enforcement: "none", bandwidth: null }],
    };
    const rendered = templateOf(await render({ config })).metadata.annotations["nodealloc.dev/config"];
    const [actual, expected] = [rendered, JSON.stringify(config)].map((text) => parseConfig(Buffer.from(text), "test"));
    for (const labels of [{}, { "example.com/fast": "true" }]) {
      expect(actual.forNode(labels)).toEqual(expected.forNode(labels));
    }
  });

  test("values reach the pod, as text", async () => {
    const digest = `sha256:${"a".repeat(64)}`;
    const scheduling = { imagePullSecrets: [{ name: "pull" }], tolerations: [{ key: "a" }], priorityClassName: "high" };
    const { metadata, spec } = templateOf(
      await render({
        ...scheduling,
        image: { repository: "example.com/agent", digest },
        kubeletDir: "/data/k: #1/",
        podLabels: { team: "007", "app.kubernetes.io/name": "other" },
        listen: { host: "::", port: 10_000 },
      }),
    );
    expect(spec).toMatchObject(scheduling);
    expect(metadata.labels).toMatchObject({ team: "007", "app.kubernetes.io/name": "nodealloc" });
    const [agent] = spec.containers;
    expect(agent.image).toBe(`example.com/agent@${digest}`);
    expect(agent.args).toEqual(expect.arrayContaining(["--kubelet-dir=/data/k: #1", "--listen=[::]:10000"]));
    expect(agent.volumeMounts.map(({ mountPath }) => mountPath)).toContain("/data/k: #1/pods");
    expect(JSON.stringify(spec)).not.toContain("/var/lib/kubelet");
  });

  test.each([
    [{ mode: "manager" }, /mode/],
    [{ kubeletdir: "/data" }, /kubeletdir/],
    [{ kubeletDir: "data" }, /kubeletDir/],
    [{ kubeletDir: `/${"k".repeat(54)}` }, /would have 109 bytes, and Linux allows 107/],
    [{ kubeletMount: { maskedFiles: ["../x"] } }, /maskedFiles/],
    [{ config: { mode: "observe" } }, /mode/],
    [{ config: { bandwidth: { interface: [] } } }, /interface/],
    [{ config: { overrides: [{ enforcement: "none" }] } }, /nodeSelector/],
    [{ hugePageSizes: ["2MB"] }, /hugePageSizes/],
    [{ maxSurge: 0 }, /maxSurge/],
    [{ mode: "observe", cleanup: { enabled: true } }, /needs mode=manage/],
    [{ podMonitor: { enabled: true }, listen: { host: "127.0.0.1" } }, /out of reach/],
  ])("%j is refused", async (values, reason) => {
    const { message } = await render(values).catch((error) => error);
    expect(message.slice(message.indexOf("Error:"))).toMatch(reason);
  });

  test("an observer may write only its NodeAllocation and Events, and gets nothing of the host's", async () => {
    const objects = await render({ mode: "observe" });
    const { rules } = objects.find(
      ({ kind, metadata }) => kind === "ClusterRole" && metadata.name === "nodealloc-agent",
    );
    const writing = rules.filter(({ verbs }) => verbs.some((verb) => !["get", "list", "watch"].includes(verb)));
    expect(writing.flatMap(({ resources }) => resources)).toEqual([
      "events",
      "nodeallocations",
      "nodeallocations/status",
    ]);
    expect(objects.map(({ kind }) => kind)).not.toContain("DeviceClass");

    const { spec } = templateOf(objects);
    expect(Object.keys(spec).filter((key) => key.startsWith("host"))).toEqual([]);
    for (const { volumeMounts, securityContext } of [...spec.initContainers, ...spec.containers]) {
      expect(volumeMounts.filter(({ readOnly }) => !readOnly)).toEqual([]);
      expect(securityContext.capabilities).toEqual({ drop: ["ALL"] });
    }
  });
});
