import { Client, credentials, type MethodDefinition } from "@grpc/grpc-js";
import { NodeallocError } from "../../errors.ts";
import { RuntimeService, type StatusResponse } from "../../generated/cri_pb.ts";
import { grpcDefinition } from "../../grpc-binding.ts";

const DEADLINE_MS = 10_000;

/** What the runtime tells of itself when asked for a verbose status, as JSON texts by topic. */
export function readRuntimeInfo(socket: string): Promise<Record<string, string>> {
  const method = grpcDefinition(RuntimeService).status as MethodDefinition<object, StatusResponse>;
  const client = new Client(`unix:${socket}`, credentials.createInsecure(), { "grpc.enable_http_proxy": 0 });
  const options = { deadline: Date.now() + DEADLINE_MS };
  return new Promise((resolve, reject) => {
    client.makeUnaryRequest(
      method.path,
      method.requestSerialize,
      method.responseDeserialize,
      { verbose: true },
      options,
      (error, reply) => {
        client.close();
        if (reply) resolve(reply.info);
        else
          reject(
            new NodeallocError("unavailable", `the container runtime does not answer at ${socket}: ${error?.details}`),
          );
      },
    );
  });
}
