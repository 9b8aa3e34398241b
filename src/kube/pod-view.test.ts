import { expect, test } from "vitest";
import { toPodView } from "./views.ts";

const metadata = { namespace: "ns", name: "web", uid: "u1", creationTimestamp: "2026-01-02T03:04:05Z" };
const pod = (spec = {}, status = {}, meta = {}) =>
  toPodView({ metadata: { ...metadata, ...meta }, spec: { containers: [{ name: "app" }], ...spec }, status });

test("claims are found by name, through the template's status, and for extended resources", () => {
  const view = pod(
    {
      resourceClaims: [
        { name: "named", resourceClaimName: "shared" },
        { name: "made", resourceClaimTemplateName: "t" },
        { name: "coming", resourceClaimTemplateName: "t" },
        { name: "unneeded", resourceClaimTemplateName: "t" },
      ],
      containers: [{ name: "app", resources: { claims: [{ name: "made", request: "mem" }] } }, { name: "other" }],
    },
    {
      resourceClaimStatuses: [{ name: "made", resourceClaimName: "web-made-x" }, { name: "unneeded" }],
      extendedResourceClaimStatus: {
        resourceClaimName: "web-extended-y",
        requestMappings: [{ containerName: "other", resourceName: "example.com/gpu", requestName: "r0" }],
      },
    },
  );
  expect(view.claims).toEqual([
    { alias: "named", claimName: "shared" },
    { alias: "made", claimName: "web-made-x" },
    { alias: "coming" },
    { alias: "extended-resources", claimName: "web-extended-y" },
  ]);
  expect(view.containers.map((container) => container.claims)).toEqual([
    [{ alias: "made", request: "mem" }],
    [{ alias: "extended-resources", request: "r0" }],
  ]);
});

test("a pod's own claim called extended-resources is kept apart from the scheduler's", () => {
  const view = pod(
    { resourceClaims: [{ name: "extended-resources", resourceClaimName: "mine" }] },
    {
      extendedResourceClaimStatus: {
        resourceClaimName: "made",
        requestMappings: [{ containerName: "app", requestName: "r0" }],
      },
    },
  );
  expect(view.claims.map((claim) => claim.alias)).toEqual(["extended-resources", "extended-resources-2"]);
  expect(view.containers[0].claims).toEqual([{ alias: "extended-resources-2", request: "r0" }]);
});

test("containers come in starting order, with their memory and huge pages only", () => {
  const limits = { cpu: "1", memory: "1Gi", "hugepages-2Mi": "4Mi" };
  const view = pod({
    initContainers: [{ name: "setup" }, { name: "proxy", restartPolicy: "Always" }],
    containers: [{ name: "app", resources: { limits, requests: { memory: "1e200" } } }],
  });
  expect(view.containers.map(({ name, role }) => `${name}:${role}`)).toEqual([
    "setup:init",
    "proxy:sidecar",
    "app:app",
  ]);
  expect(view.containers[2].limits).toEqual({ memory: 2n ** 30n, "hugepages-2Mi": 4n * 2n ** 20n });
  expect(view.containers[2].requests).toEqual({ memory: 2n ** 63n - 1n });
  expect(Object.isFrozen(view.containers[2].limits)).toBe(true);
});

test.each([
  [{ containerStatuses: [{ state: { waiting: {} } }] }, { started: false, finished: false }],
  [{ initContainerStatuses: [{ containerID: "containerd://1" }] }, { started: true }],
  [{ containerStatuses: [{ lastState: { terminated: { containerID: "containerd://1" } } }] }, { started: true }],
  [{ phase: "Failed" }, { started: false, finished: true }],
])("status %j gives %j", (status, expected) => {
  expect(pod({}, status)).toMatchObject(expected);
});

test("a mirror pod carries kubelet's UID, and a deleted one is terminating", () => {
  const meta = { annotations: { "kubernetes.io/config.mirror": "abc" }, deletionTimestamp: "2026-01-02T04:00:00Z" };
  expect(pod({}, {}, meta)).toMatchObject({ staticUid: "abc", terminating: true });
});
