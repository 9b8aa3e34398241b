// Just enough protobuf and gRPC to speak to kubelet, so that these plugins share no code and no schema with src.
import { rm } from "node:fs/promises";
import { BinaryReader, BinaryWriter, WireType } from "@bufbuild/protobuf/wire";
import {
  Client,
  credentials,
  Server,
  ServerCredentials,
  type ServerUnaryCall,
  type sendUnaryData,
} from "@grpc/grpc-js";

/** Fields by number. A value is a string or a message; a repeated field is listed several times. */
export type Message = readonly (readonly [number, string | Message])[];

export function encode(message: Message): Buffer {
  const writer = new BinaryWriter();
  for (const [number, value] of message) {
    writer.tag(number, WireType.LengthDelimited).bytes(typeof value === "string" ? Buffer.from(value) : encode(value));
  }
  return Buffer.from(writer.finish());
}

/** Each occurrence of a string or message field. */
export function field(bytes: Buffer, wanted: number): Buffer[] {
  const reader = new BinaryReader(bytes);
  const found: Buffer[] = [];
  while (reader.pos < reader.len) {
    const [number, type] = reader.tag();
    if (number === wanted && type === WireType.LengthDelimited) found.push(Buffer.from(reader.bytes()));
    else reader.skip(type);
  }
  return found;
}

const raw = (bytes: Buffer) => bytes;

export interface Methods {
  readonly unary: Record<string, (request: Buffer) => Message | Promise<Message>>;
  /** Each sends one message, and keeps its stream open. */
  readonly streams?: Record<string, () => Message>;
}

/** Serves methods, keyed by their full paths, on a Unix socket. Returns the function that stops it. */
export async function serve(socket: string, { unary, streams = {} }: Methods): Promise<() => Promise<void>> {
  const server = new Server();
  const definition = (path: string, responseStream: boolean) => ({
    [path]: {
      path,
      requestStream: false,
      responseStream,
      requestSerialize: raw,
      requestDeserialize: raw,
      responseSerialize: encode,
      responseDeserialize: raw,
    },
  });
  for (const [path, answer] of Object.entries(unary)) {
    server.addService(definition(path, false), {
      [path]: (call: ServerUnaryCall<Buffer, Message>, done: sendUnaryData<Message>) => {
        Promise.resolve(answer(call.request)).then((reply) => done(null, reply), done);
      },
    });
  }
  for (const [path, first] of Object.entries(streams)) {
    server.addService(definition(path, true), {
      [path]: (call: { write(reply: Message): void }) => call.write(first()),
    });
  }
  await rm(socket, { force: true });
  await new Promise<void>((resolve, reject) =>
    server.bindAsync(`unix:${socket}`, ServerCredentials.createInsecure(), (error) =>
      error ? reject(error) : resolve(),
    ),
  );
  return async () => {
    server.forceShutdown();
    await rm(socket, { force: true });
  };
}

export async function call(socket: string, path: string, request: Message): Promise<void> {
  const client = new Client(`unix:${socket}`, credentials.createInsecure());
  try {
    await new Promise<void>((resolve, reject) =>
      client.makeUnaryRequest(path, encode, raw, request, (error) => (error ? reject(error) : resolve())),
    );
  } finally {
    client.close();
  }
}
