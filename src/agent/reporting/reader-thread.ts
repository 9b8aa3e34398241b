// The thread of kubelet-mirror.ts. It ends after one file, and so gives its memory back.
import { parentPort, workerData } from "node:worker_threads";
import { readStateFile } from "../../state-files/read.ts";

parentPort?.postMessage(readStateFile(workerData.bytes, workerData.kind));
