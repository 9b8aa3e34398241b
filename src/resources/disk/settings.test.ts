import { expect, test } from "vitest";
import { parseConfig } from "../../agent/config/load.ts";
import { parseIops } from "./settings.ts";

const read = (fields) => parseConfig(Buffer.from(`disk: {devices: [{${fields}}]}`), "config.yaml").base.disk.devices;

test.each([
  "name: nvme0n1, iops: 200000, throughput: 2G",
  'name: " nvme0n1 ", iops: 200k, throughput: 2e+09',
  'name: nvme0n1, iops: "2e+05", throughput: "2000M"',
])("%s is read", (fields) => {
  expect(read(fields)).toEqual([{ name: "nvme0n1", iops: 200_000n, throughput: 2_000_000_000n }]);
});

test.each([
  ["iops: 3000, throughput: 125M", /devices\[0\].name is missing/],
  ["name: a b, iops: 3000, throughput: 125M", /name is "a b"/],
  ["name: sda, iops: 3000", /throughput is missing/],
  ["name: sda, iops: 3K, throughput: 125M", /iops is "3K".*did you mean 3k\?/],
  ["name: sda, iops: 3, throughput: 125M", /did you mean 3k\?/],
  ["name: sda, iops: 3000, throughput: 125", /throughput is 125.*did you mean 125M\?/],
  ["name: sda, iops: 3000, throughput: 125 MiB/s", /did you mean 125Mi\?/],
  ["name: sda, iops: 3000, throughput: 125m", /did you mean 125M\?/],
  ["name: sda, iops: 3000, throughput: 10M", /iops is 3000: a throughput of 10M carries at most 2441 operations/],
  ["name: sda, iop: 3000, throughput: 10M", /did you mean iops\?/],
])("%s is refused by name", (fields, message) => {
  expect(() => read(fields)).toThrow(message);
});

test.each(["", "0", "-1", "1.5", "500m", "1Ki", "101M", "1e99", "lots"])("%j is no amount", (text) => {
  expect(() => parseIops(text)).toThrow(`${JSON.stringify(text)} is not a whole number of operations a second from 1`);
});

test.each(["3,000", "3 000", "3000 IOPS"])("%s gets a hint", (text) => {
  expect(() => parseIops(text)).toThrow("did you mean 3000?");
});
