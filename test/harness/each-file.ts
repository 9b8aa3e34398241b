// Runs with every cluster and guest test file, so that none inherits what the one before it stopped or reconfigured.
import { beforeAll } from "vitest";
import { cluster } from "./index.ts";

beforeAll(() => cluster.restore());
