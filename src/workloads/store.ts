import { isDeepStrictEqual } from "node:util";
import { hasStatus } from "../kube/api-error.ts";
import { objectPath, templatesIn } from "../kube/paths.ts";
import { NodeallocError } from "../support/errors.ts";
import { type ClaimTemplate, FIELD_MANAGER } from "./claim-template.ts";
import type { Client } from "./cluster-reader.ts";
import type { Edit } from "./edit.ts";
import { workloadPath } from "./kinds.ts";
import { nameOf, podTemplateOf, podTemplatePath, type Workload } from "./workload.ts";

const queryFor = (dryRun: boolean) => ({ fieldManager: FIELD_MANAGER, dryRun: dryRun ? "All" : undefined });

/** Its name stands for its content, so one that exists already will do. */
async function ensureTemplate(client: Client, template: ClaimTemplate, dryRun: boolean): Promise<void> {
  const { namespace = "", name } = template.metadata;
  if (await client.find(objectPath(templatesIn(namespace), name))) return;
  await client.post(templatesIn(namespace), template, queryFor(dryRun)).catch((error: unknown) => {
    if (!hasStatus(error, 409)) throw error;
  });
}

/** Makes the template, and then patches the workload, unless its pod template has changed since it was checked. */
export async function storeEdit(
  client: Client,
  { original, workload, changed, template }: Edit,
  dryRun: boolean,
): Promise<Workload> {
  if (template) await ensureTemplate(client, template, dryRun);
  if (!changed) return workload;
  const { name = "", namespace = "" } = workload.metadata;
  const path = workloadPath(workload.kind, namespace, name);
  // Not a test of the pod template itself, which the API server fails whenever that holds `&`, `<` or `>`.
  for (let { generation } = original.metadata; ; ) {
    const operations = [
      { op: "test", path: "/metadata/generation", value: generation },
      { op: "replace", path: podTemplatePath(workload), value: podTemplateOf(workload) },
    ];
    try {
      return await client.patch<Workload>(path, operations, queryFor(dryRun));
    } catch (cause) {
      const now = hasStatus(cause, 422) ? await client.get<Workload>(path) : undefined;
      if (!now || now.metadata.generation === generation) throw cause;
      if (!isDeepStrictEqual(podTemplateOf(now), podTemplateOf(original))) {
        const message = `someone else has just changed ${nameOf(workload)}; run this again`;
        throw new NodeallocError("unavailable", message, { cause });
      }
      ({ generation } = now.metadata);
    }
  }
}
