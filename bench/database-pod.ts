// Debian's Redis and PostgreSQL in one pod, and their own benchmarks as clients.
import { mkdir, symlink, writeFile } from "node:fs/promises";
import { join } from "node:path";
import type { KubeObject } from "../test/harness/api.ts";
import { DEBIAN_13, unpackPackages } from "../test/harness/debian-packages.ts";
import type { Image, Images } from "../test/harness/images.ts";
import type { Machine } from "../test/harness/machine.ts";
import { run } from "../test/harness/process.ts";
import { REDIS_SERVER, type Reading } from "../test/harness/redis.ts";

const USER = 999;
const POSTGRES_BIN = "/usr/lib/postgresql/17/bin";
const LIBRARIES = "/usr/lib/x86_64-linux-gnu";
const UNUSED = ["libLLVM*", "libz3*", "bitcode", "perl*", "gconv"];

const packages = (): Promise<string> =>
  unpackPackages("databases", ["redis-server", "postgresql-17"], { release: DEBIAN_13, dependencies: true });

export async function databaseImage(images: Images): Promise<Image> {
  const debian = await packages();
  const paths = ["usr/lib", "usr/lib64", "usr/share/postgresql", "usr/share/zoneinfo", "usr/bin/redis-*"].join(" ");
  const copy = `cd "$0"; tar -c ${UNUSED.map((name) => `--exclude='${name}'`).join(" ")} ${paths} | tar -x -C "$1"`;
  return images.custom([debian, copy], async (root) => {
    await run(["bash", "-euo", "pipefail", "-c", copy, debian, root]);
    for (const dir of ["lib", "lib64"]) await symlink(`usr/${dir}`, join(root, dir));
    await symlink(`${POSTGRES_BIN}/pgbench`, join(root, "usr/bin/pgbench"));
    await mkdir(join(root, "etc"));
    await writeFile(join(root, "etc/passwd"), `postgres:x:${USER}:${USER}::/tmp:/bin/sh\n`);
  });
}

/** Commands that run the clients outside the image, each after the words in `launcher`. */
export async function clientsOnNode(launcher: string): Promise<Record<"redis" | "postgres", string>> {
  const debian = await packages();
  const loader = `${launcher} ${debian}${LIBRARIES}/ld-linux-x86-64.so.2 --library-path ${debian}${LIBRARIES}`;
  return {
    redis: `${loader} ${debian}/usr/bin/redis-benchmark`,
    postgres: `${loader} ${debian}${POSTGRES_BIN}/pgbench`,
  };
}

/** PostgreSQL has 500,000 rows, or 75 MB, and leaves most of them to the page cache. A later pod finds them there. */
const SERVERS = `set -e; export PATH=$PATH:${POSTGRES_BIN} PGDATA=/data/postgres PGHOST=127.0.0.1
  [ -d $PGDATA ] || { initdb --no-sync --no-locale --auth=trust; echo 'host all all all trust' >>$PGDATA/pg_hba.conf; }
  pg_ctl start -t 600 -o "-h '*' -k /tmp -c shared_buffers=16MB -c autovacuum=off -c jit=off"
  [ -e /data/filled ] || { pgbench -i -I dtGvp -s 5 postgres; psql -c checkpoint; : >/data/filled; }
  rm -rf /data/appendonlydir
  ${REDIS_SERVER} --dir /data --appendfsync always --appendonly $APPEND_ONLY &
  until redis-cli ping; do sleep 0.2; done; : >/tmp/ready
  trap 'pg_ctl stop; exit' TERM; wait`;

/** With `hostPath`, the data is kept there, and Redis syncs each write. */
export function databasePod(resources: KubeObject, hostPath?: string): Record<"container" | "spec", KubeObject> {
  return {
    container: {
      command: ["sh", "-c", SERVERS],
      env: [{ name: "APPEND_ONLY", value: hostPath ? "yes" : "no" }],
      resources,
      securityContext: { runAsUser: USER, runAsGroup: USER },
      volumeMounts: [{ name: "data", mountPath: "/data" }],
      startupProbe: {
        exec: { command: ["test", "-e", "/tmp/ready"] },
        timeoutSeconds: 30,
        periodSeconds: 2,
        failureThreshold: 300,
      },
    },
    spec: {
      terminationGracePeriodSeconds: 60,
      volumes: [{ name: "data", ...(hostPath ? { hostPath: { path: hostPath } } : { emptyDir: {} }) }],
    },
  };
}

/** `command` is pgbench with the server's address and the load. */
export async function measurePostgres(machine: Machine, command: string, seconds: number): Promise<Reading> {
  const script = `cd $(mktemp -d); ${command} -U postgres -n -M prepared -T ${seconds} --log postgres
    cut -d' ' -f3 pgbench_log.* | sort -n >sorted; echo "p99 = $(tail -n $(($(wc -l <sorted) / 100 + 1)) sorted | head -1)"
    rm -r $PWD`;
  const output = await machine.sh(script, { timeoutMs: 600_000 });
  const [, perSecond, microseconds] = /^tps = ([\d.]+).*^p99 = (\d+)/ms.exec(output) ?? [];
  if (!microseconds) throw new Error(`pgbench gave no result: ${output}`);
  return { perSecond: Number(perSecond), p99Ms: Number(microseconds) / 1000 };
}
