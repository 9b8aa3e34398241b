import * as z from "zod";
import { invalid } from "../../support/errors.ts";
import { formatQuantity, parseMillis, parseQuantity, QUANTITY_PATTERN } from "../../support/quantity.ts";
import { quote } from "../../support/safe-text.ts";
import { scalar } from "../settings.ts";

/** The size of the operation that `iops` counts. A larger one counts as more than one. */
export const OPERATION_BYTES = 4096;

const MOST_IOPS = 100_000_000n;
/** A disk that is slower leaves too little for the node's share. */
const LEAST_OF_DISK = 20n;
const THROUGHPUT = { least: 1_000_000n, most: 10n ** 12n };

/** What someone who wrote `3K`, `3,000` or `3000 IOPS` probably meant. */
function likelyIops(text: string): string | undefined {
  const bare = text.replace(/(?<=\d)[,_' ](?=\d{3}\b)|\s|iops$/gi, "").replace(/K$/, "k");
  return bare !== text && /^[1-9]\d{0,8}k?$/.test(bare) ? bare : undefined;
}

export function parseIops(text: string): bigint {
  const millis = /^\+?\d{1,9}(\.\d{1,6})?([kM]|[eE]\+?0?\d)?$/.test(text) ? parseMillis(text) : 0n;
  if (millis > 0n && millis % 1000n === 0n && millis / 1000n <= MOST_IOPS) return millis / 1000n;
  const meant = likelyIops(text);
  const advice = meant ? `; did you mean ${meant}?` : " from 1 to 100M, such as 3000";
  throw invalid(`${quote(text)} is not a whole number of operations a second${advice}`);
}

function readDiskIops(text: string): bigint {
  const iops = parseIops(text);
  if (iops >= LEAST_OF_DISK) return iops;
  throw new Error(`expected at least ${LEAST_OF_DISK} operations a second; did you mean ${iops}k?`);
}

function readThroughput(text: string): bigint {
  const [, figure, letter = "", binary = ""] =
    /^([\d.]{1,15}) ?([kmgt])(i?)(?:b|bytes?)?(?:ps|\/s)?$/i.exec(text) ?? [];
  const meant = figure && `${figure}${letter.toUpperCase()}${binary.toLowerCase()}`.replace(/K$/, "k");
  if (meant && meant !== text) throw new Error(`expected bytes a second, with no unit; did you mean ${meant}?`);
  const bytes = parseQuantity(text);
  if (bytes >= THROUGHPUT.least && bytes <= THROUGHPUT.most) return bytes;
  // Clouds state it in MB/s.
  const hint = /^[1-9]\d{0,4}$/.test(text) ? `; did you mean ${text}M?` : "";
  throw new Error(`expected from 1M to 1T bytes a second${hint}`);
}

function readName(text: string): string {
  if (!/^\S{1,255}$/.test(text)) throw new Error("expected a disk's name, a glob or an ID, such as nvme0n1 or sd*");
  return text;
}

const iops = (read: (text: string) => bigint, minimum: bigint) =>
  scalar("operations a second, such as 3000", read, {
    pattern: QUANTITY_PATTERN,
    number: { minimum: Number(minimum) },
  });

const deviceSchema = z
  .strictObject({
    name: scalar("a disk's name", readName, { pattern: "^\\s*\\S{1,255}\\s*$" }).describe(
      "The disk's name in /dev, its ID, a link in /dev/disk, or a glob of one of these. The first entry that matches a disk applies.",
    ),
    iops: iops(readDiskIops, LEAST_OF_DISK).describe(
      "The random operations of 4Ki a second that the disk sustains, reading or writing, whichever are fewer.",
    ),
    throughput: scalar("bytes a second, such as 500M", readThroughput, {
      pattern: QUANTITY_PATTERN,
      number: { minimum: Number(THROUGHPUT.least) },
    }).describe("The bytes a second that the disk sustains, reading or writing, whichever are fewer."),
    maxPerClaim: iops(parseIops, 1n).optional().describe("The most iops that one claim may have. Default: no bound."),
  })
  .check(({ value, issues }) => {
    if (issues.length > 0 || value.iops * BigInt(OPERATION_BYTES) <= value.throughput) return;
    const most = value.throughput / BigInt(OPERATION_BYTES);
    const message = `a throughput of ${formatQuantity(value.throughput, "count")} carries at most ${most} operations of 4Ki a second; state that, or a higher throughput`;
    issues.push({ code: "custom", path: ["iops"], message, input: String(value.iops) });
  });

export const diskSettingsSchema = z
  .strictObject({
    devices: z.array(deviceSchema).prefault([]).describe("The disks to publish, with their capacity. Default: none."),
  })
  .describe("Floors of I/O per disk.");

export type DiskSettings = z.output<typeof diskSettingsSchema>;
export type DiskRule = DiskSettings["devices"][number];
