import { cpSync, mkdtempSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { afterEach, beforeEach, expect, test } from "vitest";
import { realDisk } from "../support/disk.ts";
import { decodeRecord, seal } from "./record.ts";
import { RecordStore } from "./record-store.ts";

// Written by the first release. Never change it: every later release must open it.
const VERSION_1 = fileURLToPath(new URL("fixtures/v1", import.meta.url));
const UID = "7b0c3f1e-52d4-4c8a-9a57-0e6f1d2c3b4a";
const OWNER = { node: "node-a", driver: "nodealloc.dev" };
const bytes = readFileSync(join(VERSION_1, `${UID}.json`));
const { record } = decodeRecord(bytes);
const { checksum: _checksum, ...content } = JSON.parse(bytes.toString());

let state: string;
let path: string;
beforeEach(() => {
  state = mkdtempSync(join(tmpdir(), "nodealloc-records-"));
  path = join(state, "claims", `${UID}.json`);
  cpSync(VERSION_1, join(state, "claims"), { recursive: true });
});
afterEach(() => rmSync(state, { recursive: true }));

async function open(owner = OWNER, disk = realDisk) {
  const store = new RecordStore(state, owner, disk);
  return { store, ...(await store.open()) };
}

// Never change this file either.
test("a version 2 record opens whole, beside one of version 1", async () => {
  const name = "3c9d2a64-8e1f-4b75-a0c3-5d6e7f809a1b.json";
  const stored = readFileSync(join(VERSION_1, "../v2", name));
  writeFileSync(join(state, "claims", name), stored);
  const { records, bad } = await open();
  const newer = records.find(({ formatVersion }) => formatVersion === 2);
  expect([records.length, bad, newer.claim.grants[0].details.cpuset]).toEqual([2, [], "4-5"]);
  expect(JSON.parse(seal(newer))).toEqual({ ...JSON.parse(stored), checksum: expect.any(String) });
});

test("a version 1 record opens whole, with exact integers", async () => {
  const { store, records, bad } = await open();
  expect(bad).toEqual([]);
  expect(records[0].policy.devices[1].capacities.egress.allocatable).toBe(2n ** 53n + 1n);
  await store.remove(UID);
  await store.save(records[0]);
  expect(JSON.parse(readFileSync(path, "utf8"))).toMatchObject(content);
});

test("every cut and every flipped bit is damage", () => {
  for (let at = 0; at < bytes.length; at++) {
    expect(decodeRecord(bytes.subarray(0, at)).kind).toBe("damaged");
    for (let bit = 0; bit < 8; bit++) {
      const flipped = Buffer.from(bytes);
      flipped[at] ^= 1 << bit;
      if (decodeRecord(flipped).kind !== "damaged") expect.fail(`bit ${bit} of byte ${at} went unnoticed`);
    }
  }
});

test("a field that this release does not know is no damage", async () => {
  writeFileSync(path, seal({ ...content, added: [1] }));
  expect(await open()).toMatchObject({ records: [record], bad: [] });
});

test("a newer format is reported and never overwritten, and is kept aside when its claim ends", async () => {
  const newer = seal({ formatVersion: 3, anything: true });
  writeFileSync(path, newer);
  const { store, bad } = await open();
  expect(bad).toMatchObject([{ uid: UID, kind: "newer", cause: expect.stringContaining("format version 3") }]);
  await store.save(record);
  expect(readFileSync(path)).toEqual(newer);
  await store.remove(UID);
  expect(readFileSync(join(state, "damaged", readdirSync(join(state, "damaged"))[0]))).toEqual(newer);
});

test.each([
  [{ ...OWNER, node: "node-b" }, /belongs to node "node-a"/],
  [{ ...OWNER, driver: "other.example" }, /belongs to driver/],
])("a record is not adopted by %j", async (owner, cause) => {
  expect(await open(owner)).toMatchObject({
    records: [],
    bad: [{ kind: "foreign", cause: expect.stringMatching(cause) }],
  });
});

test("a first start is told from a lost directory", async () => {
  rmSync(state, { recursive: true });
  expect((await open()).directory).toBe("new");
  expect((await open()).directory).toBe("found");
  rmSync(join(state, "claims"), { recursive: true });
  expect((await open()).directory).toBe("lost");
});

test("a directory lost while running is made again", async () => {
  const { store } = await open();
  rmSync(state, { recursive: true });
  await store.remove("other");
  await store.save(record);
  expect((await open()).records).toEqual([record]);
});

test.each(["write", "rename", "syncDirectory"])(
  "a failed %s fails the save and leaves a whole record",
  async (operation) => {
    await open();
    const { store } = await open(OWNER, { ...realDisk, [operation]: () => Promise.reject(new Error("ENOSPC")) });
    await expect(store.save({ ...record, cdiDeviceIds: [] })).rejects.toThrow(
      `cannot write the record ${path}: ENOSPC`,
    );
    expect(readdirSync(join(state, "claims"))).toEqual([`${UID}.json`]);
    expect((await open()).bad).toEqual([]);
  },
);

test("a UID cannot leave the directory", async () => {
  await expect((await open()).store.remove("../started")).rejects.toThrow("is not a claim's UID");
});
