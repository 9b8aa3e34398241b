// The label's admission policies, by server-side dry runs.
import { afterAll, beforeAll, describe, expect, onTestFinished, test } from "vitest";
import { amountsInName } from "../../src/controller/template-name.ts";
import { cluster, container, freshNamespace, type KubeObject, type TestNamespace, waitFor } from "../harness/index.ts";
import {
  dryRun,
  LABEL,
  labelled,
  limits,
  memory,
  OURS,
  PREFIX,
  refusal,
  resourcesOf,
  sizeOf,
  templateOf,
} from "./label/pods.ts";

const sidecar = (name, more) => container(name, { restartPolicy: "Always", ...more });

let shared: TestNamespace;
const admit = (options?) => dryRun(shared, labelled(options));

beforeAll(async () => {
  await cluster.installAgent();
  shared = await cluster.createNamespace();
  await waitFor("the policies to be in force", async () => {
    return templateOf(await admit()) && (await refusal(admit({ main: {} }))) !== "admitted";
  });
});
afterAll(() => shared?.remove());

describe("the amounts", () => {
  test.each([
    [{ limits: { cpu: "2", memory: "1Gi" } }, "cpus-2-memory-1024mi", { cpu: "2", memory: "1Gi" }, "1Gi"],
    [{ requests: { cpu: "2000m" } }, "cpus-2", { cpu: "2" }, undefined],
    [{ requests: { cpu: "1500m", memory: "64Mi" } }, "memory-64mi", { cpu: "1500m", memory: "64Mi" }, undefined],
    [{ requests: { memory: "64Mi" }, limits: { memory: "1.5Gi" } }, "memory-1536mi", { memory: "1536Mi" }, "1536Mi"],
    [{ limits: { memory: "1G" } }, "memory-954mi", { memory: "954Mi" }, "954Mi"],
    [{ requests: { memory: "100e6" } }, "memory-96mi", { memory: "96Mi" }, undefined],
    [{ limits: { memory: "1.2Gi" } }, "memory-1229mi", { memory: "1229Mi" }, "1229Mi"],
    [{ limits: { memory: "67108865" } }, "memory-65mi", { memory: "65Mi" }, "65Mi"],
    [{ limits: { memory: "8Mi" } }, "memory-16mi", { memory: "16Mi" }, "16Mi"],
    [{ limits: { memory: "4Ti" } }, "memory-4194304mi", { memory: "4Ti" }, "4Ti"],
  ])("%j gives %s, with a request that covers it", async (resources, size, requests, limit) => {
    const admitted = await admit({ main: { resources } });
    const { main } = resourcesOf(admitted);
    expect([sizeOf(admitted), main.requests, main.limits?.memory, main.claims]).toEqual([size, requests, limit, OURS]);
  });

  test.each([
    ["3000", "3000"],
    [" 1.5k\n", "1500"],
    ["2e+04", "20000"],
  ])("the iops %j reach the controller as %s, also from a pod without a link of its own", async (iops, quantity) => {
    const admitted = await admit({ main: {}, asks: { iops }, spec: { hostNetwork: true } });
    expect(amountsInName(templateOf(admitted))).toMatchObject([{ request: "disk", quantity }]);
  });

  test.each([
    ["200M", "200M"],
    [" 200M\n", "200M"],
    ["1.1G", "1100M"],
    ["2e9", "2G"],
    ["100Mi", "104857600"],
    ["64k", "64k"],
    ["1P", "1P"],
  ])("the rate %j reaches the controller as %s", async (rate, quantity) => {
    const admitted = await admit({ main: {}, asks: { egress: rate, ingress: rate, "egress-limit": "1G" } });
    expect(amountsInName(templateOf(admitted))).toMatchObject([
      { flag: { name: "egress" }, quantity },
      { flag: { name: "ingress" }, quantity },
    ]);
  });

  test("huge pages of each size are granted", async () => {
    const main = limits({ memory: "64Mi", "hugepages-1Gi": "2Gi", "hugepages-2Mi": "64Mi", "hugepages-64Ki": "128Ki" });
    expect(amountsInName(templateOf(await admit({ main }))).map(({ text }) => text)).toEqual([
      "64Mi",
      "64Ki=128Ki",
      "2Mi=64Mi",
      "1Gi=2Gi",
    ]);
  });

  test("a LimitRange's defaults are amounts too, and a quota counts the raised request", async () => {
    const namespace = await freshNamespace();
    const defaults = { type: "Container", default: { memory: "128Mi" }, defaultRequest: { memory: "32Mi" } };
    await namespace.apply({
      apiVersion: "v1",
      kind: "LimitRange",
      metadata: { name: "a" },
      spec: { limits: [defaults] },
    });
    const admitted = await waitFor("the defaults", () => dryRun(namespace, labelled({ main: {} })));
    expect([sizeOf(admitted), resourcesOf(admitted).main.requests]).toEqual(["memory-128mi", { memory: "128Mi" }]);

    await namespace.kubectl(["create", "quota", "a", "--hard=requests.memory=100Mi"]);
    await expect
      .poll(() => refusal(dryRun(namespace, labelled({ main: {} }))), { timeout: 30_000 })
      .toMatch(/exceeded quota.*requests.memory=128Mi/);
  });

  test("the pod's own resources are raised to hold its containers'", async () => {
    const main = { resources: { requests: { memory: "64Mi" }, limits: { memory: "1G" } } };
    const spec = { ...memory("2Gi"), initContainers: [sidecar("proxy", memory("32Mi"))] };
    expect((await admit({ main, spec })).spec.resources).toEqual({
      requests: { memory: "986Mi" },
      limits: { memory: "2Gi" },
    });
  });

  test("where only the pod states resources, they are granted to all its containers together", async () => {
    const admitted = await admit({ main: {}, spec: limits({ cpu: "2", memory: "1G" }) });
    expect([sizeOf(admitted), resourcesOf(admitted)]).toEqual(["cpus-2-memory-954mi", { main: {} }]);
    expect(admitted.spec.resources.requests).toEqual({ cpu: "2", memory: "954Mi" });
  });
});

describe("the containers", () => {
  const spec = {
    initContainers: [container("setup", memory("32Mi")), sidecar("proxy", memory("48M"))],
    containers: [container("main", limits({ cpu: "1", memory: "64Mi" })), container("logs", memory("20M"))],
  };
  const referring = (admitted) =>
    Object.fromEntries(
      Object.entries<KubeObject>(resourcesOf(admitted)).flatMap(([name, { claims }]) =>
        claims ? [[name, claims.map((claim) => claim.request ?? claim.name)]] : [],
      ),
    );

  test("only the first is changed, or the one that `kubectl exec` picks", async () => {
    const plain = resourcesOf(await admit({ spec, labels: {} }));
    expect(resourcesOf(await admit({ spec }))).toEqual({ ...plain, main: { ...plain.main, claims: OURS } });
    for (const [picked, holder] of Object.entries({ logs: "logs", proxy: "proxy", absent: "main" })) {
      const annotations = { "kubectl.kubernetes.io/default-container": picked };
      expect(referring(await admit({ spec, annotations }))).toEqual({ [holder]: ["nodealloc"] });
    }
  });

  test.each(["proxy,logs,main,setup", " setup, main logs ,proxy,main,"])(
    "each of %j has its own",
    async (containers) => {
      const admitted = await admit({ spec, asks: { containers, egress: "1G" } });
      expect(sizeOf(admitted)).toBe("cpus-1-memory-64mi-egress-1g.memory-20mi.memory-46mi");
      const first = ["cpu", "memory", "nic"];
      expect(referring(admitted)).toEqual({ main: first, setup: first, logs: ["memory-2"], proxy: ["memory-3"] });
      const requests = amountsInName(templateOf(admitted)).map((amount) => amount.request);
      expect(requests).toEqual([...first, "memory-2", "memory-3"]);
    },
  );

  test("a copy of a labelled pod has one claim, which follows what was changed in the copy", async () => {
    const original = await admit({ spec, asks: { containers: "main,logs" } });
    const copy = { ...original, metadata: { ...original.metadata, uid: undefined } };
    expect((await dryRun(shared, copy)).spec).toEqual(original.spec);
    copy.metadata.annotations = { "nodealloc.dev/containers": "logs" };
    const changed = await dryRun(shared, copy);
    expect(changed.spec.resourceClaims).toEqual([
      { name: "nodealloc", resourceClaimTemplateName: `${PREFIX}memory-20mi` },
    ]);
    expect(referring(changed)).toEqual({ logs: ["nodealloc"] });
  });

  test.each(["before", "after"])("a sidecar that a policy puts first %s ours keeps its resources", async (name) => {
    const labels = { ...LABEL, inject: name };
    const injected = { name: "'mesh'", image: "'mesh'", resources: "{'limits': {'memory': '1G'}}" };
    const value = Object.entries(injected).map(([key, text]) => `'${key}': dyn(${text})`);
    const isTurn = `has(object.spec.resourceClaims) == ${name === "after"}`;
    const expression = `!(${isTurn}) || object.spec.containers.exists(each, each.name == 'mesh') ? [] : [
      JSONPatch{op: 'add', path: '/spec/containers/0/resources/limits/memory', value: '128Mi'},
      JSONPatch{op: 'add', path: '/spec/containers/0', value: {${value.join(", ")}}}]`;
    const apiVersion = "admissionregistration.k8s.io/v1beta1";
    const policy = { apiVersion, kind: "MutatingAdmissionPolicy", metadata: { name } };
    const binding = { ...policy, kind: "MutatingAdmissionPolicyBinding", spec: { policyName: name } };
    const matchConstraints = {
      objectSelector: { matchLabels: { inject: name } },
      resourceRules: [{ apiGroups: [""], apiVersions: ["v1"], operations: ["CREATE"], resources: ["pods"] }],
    };
    const mutations = [{ patchType: "JSONPatch", jsonPatch: { expression } }];
    onTestFinished(async () => void (await Promise.all([cluster.delete(policy, name), cluster.delete(binding, name)])));
    await cluster.apply({ ...policy, spec: { reinvocationPolicy: "IfNeeded", matchConstraints, mutations } }, binding);

    // The API server runs policies in a random order, which it draws again when one of them changes.
    const tryOrder = async () => {
      await cluster.patch(policy, name, { metadata: { annotations: { at: String(Date.now()) } } });
      const results = await Promise.all([admit({ labels }), admit({ labels, asks: { containers: "main,mesh" } })]);
      return results.every(({ spec }) => spec.containers.length === 2) && results;
    };
    const [admitted, named] = await waitFor("the injection", tryOrder, { timeoutMs: 200_000 });
    expect(admitted.spec.resourceClaims).toEqual([
      { name: "nodealloc", resourceClaimTemplateName: `${PREFIX}memory-128mi` },
    ]);
    expect(resourcesOf(admitted)).toEqual({
      mesh: { requests: { memory: "1G" }, limits: { memory: "1G" } },
      main: { requests: { memory: "128Mi" }, limits: { memory: "128Mi" }, claims: OURS },
    });
    expect(sizeOf(named)).toBe("memory-954mi.memory-128mi");
  });
});

describe("what is wrong", () => {
  test.each([
    ["200Mbps", "did you mean 200M?"],
    ["200 Mbit/s", "did you mean 200M?"],
    ["200m", "did you mean 200M?"],
    ["200", "did you mean 200M?"],
    ["1g", "did you mean 1G?"],
    ["500K", "did you mean 500k?"],
    ["10GbE", "did you mean 10G?"],
    ["200MB", "write 200M if you meant bits, or 1600M if you meant bytes"],
    ["1.5 GiB/s", "write 1.5Gi if you meant bits, or 12Gi if you meant bytes"],
    ...["", "0", "-200M", "1k", "9E", "1e999999999", "1,5G", "２００M", '"a\nb"', "9".repeat(9000)].map((text) => [
      text,
      "from 10k to 1P, such as 200M",
    ]),
  ])("the bad rate %# is refused, with advice", async (text, advice) => {
    for (const key of ["egress", "ingress"]) {
      const message = await refusal(admit({ asks: { [key]: text } }));
      expect(message).toContain(`the annotation nodealloc.dev/${key} is "`);
      expect(message).toContain(advice);
    }
  });

  const valued = (value) => ({ labels: { "nodealloc.dev/guarantee": value } });
  const init = { initContainers: [container("setup", memory("1Gi"))] };
  const many = Array.from({ length: 24 }, (_, index) => container(`c${index}`, memory("64Mi")));
  test.each([
    ...["True", "yes", "1", ""].map((value) => [
      `is "${value}", and must be "true" or "false"; did you mean "true"?`,
      valued(value),
    ]),
    ['is "False", and must be "true" or "false"; did you mean "false"?', valued("False")],
    ["nodealloc.dev/egres is unknown; did you mean nodealloc.dev/egress?", { asks: { egres: "1G" } }],
    ["did you mean nodealloc.dev/ingress?", { annotations: { "nodealloc.io/ingress": "1G" } }],
    ["did you mean nodealloc.dev/containers?", { asks: { container: "main" } }],
    ["did you mean nodealloc.dev/egress-limit?", { asks: { egressLimit: "1G" } }],
    ["in the container's resources", { asks: { memory: "1Gi" } }],
    ["nodealloc.dev/egress is a label here", { labels: { ...LABEL, "nodealloc.dev/egress": "1G" } }],
    ...["", "0", "1.5", "500m", "3K", "3,000", "-5", "101M"].map((iops) => [
      `nodealloc.dev/iops is "${iops}"; write a whole number`,
      { asks: { iops } },
    ]),
    ["did you mean nodealloc.dev/iops?", { asks: { IOPS: "1000" } }],
    [
      'names "mian"; name one or more of the pod\'s containers, with commas between: main, setup',
      { asks: { containers: "mian" }, spec: init },
    ],
    ["names no container", { asks: { containers: " " } }],
    ["add main to nodealloc.dev/containers", { asks: { containers: "setup" }, spec: init }],
    ["uses the grant of main, which is below its own", { asks: { containers: "setup,main" }, spec: init }],
    ["container main has nothing to guarantee", { main: limits({ cpu: "500m" }) }],
    [
      "container b has nothing to guarantee",
      { asks: { containers: "a,b" }, spec: { containers: [container("a", memory("1Gi")), container("b")] } },
    ],
    ["more than 1E of memory", { main: memory("1e30") }],
    ["hostNetwork has no link of its own", { asks: { ingress: "1G" }, spec: { hostNetwork: true } }],
    ["rename that claim", { spec: { resourceClaims: [{ name: "nodealloc", resourceClaimName: "mine" }] } }],
    ["name fewer", { asks: { containers: many.map(({ name }) => name).join() }, spec: { containers: many } }],
    ["use the nodeSelector kubernetes.io/hostname: node-a", { spec: { nodeName: "node-a" } }],
  ])("a pod is refused, and told: %s", async (message, options) => {
    expect(await refusal(admit(options))).toContain(message);
  });

  test.each([{}, { "nodealloc.dev/guarantee": "false" }])("with the labels %j, a pod is left alone", async (labels) => {
    const admitted = await admit({ labels, main: memory("1G"), asks: { egress: "200Mbps", iops: "1" } });
    expect([admitted.spec.resourceClaims, resourcesOf(admitted).main.requests]).toEqual([undefined, { memory: "1G" }]);
  });

  async function warned(options) {
    const input = JSON.stringify(labelled(options));
    const { stdout, stderr } = await shared.tryKubectl(["create", "--dry-run=server", "-o=json", "-f", "-"], { input });
    expect(stderr).not.toContain("rror");
    return { claims: JSON.parse(stdout).spec.resourceClaims?.map(({ name }) => name), stderr };
  }

  const bySet = { resourceClaims: [{ name: "main-grant", resourceClaimTemplateName: "web-0123456789" }] };
  const mirror = { annotations: { "kubernetes.io/config.mirror": "a" }, spec: { nodeName: "absent" } };
  test.each([
    [/^$/, ["nodealloc"], { main: limits({ cpu: "1", memory: "1Gi" }), spec: { hostNetwork: true } }],
    [/1500m gets no cores.*such as 2/, ["nodealloc"], { main: limits({ cpu: "1.5", memory: "1Gi" }) }],
    [
      /request of 1 and not its limit of 4/,
      ["nodealloc"],
      { main: { resources: { requests: { cpu: "1" }, limits: { cpu: "4" } } } },
    ],
    [/grant of 64Mi is the limit too/, ["nodealloc"], { main: { resources: { requests: { memory: "64Mi" } } } }],
    [/keeps the claim that `kubectl nodealloc set` gave it/, ["main-grant"], { asks: { set: "{}" }, spec: bySet }],
    [/a static pod can have no claim/, undefined, mirror],
  ])("a pod is admitted with the warning %s", async (warning, claims, options) => {
    expect(await warned(options)).toEqual({ claims, stderr: expect.stringMatching(warning) });
  });

  test("labelling a pod that exists is allowed, with a warning that it changes nothing", async () => {
    await shared.apply(labelled({ name: "old", labels: {}, spec: { schedulingGates: [{ name: "held" }] } }));
    const label = (text) => shared.tryKubectl(["label", "pod/old", text]);
    expect(await label("nodealloc.dev/guarantee=true")).toMatchObject({
      code: 0,
      stderr: expect.stringContaining("replace the pod"),
    });
    expect(await label("other=true")).toMatchObject({ code: 0, stderr: "" });
  });

  test("the API server finds no fault in the policies' types", async () => {
    const kind = { apiVersion: "admissionregistration.k8s.io/v1", kind: "ValidatingAdmissionPolicy" };
    for (const name of ["guarantee", "guarantee-advice", "guarantee-templates", "controller-pod-writes"]) {
      const { status } = await cluster.waitUntil(kind, `nodealloc-${name}`, (policy) => policy.status.typeChecking);
      expect(status.typeChecking, name).toEqual({});
    }
  });
});
