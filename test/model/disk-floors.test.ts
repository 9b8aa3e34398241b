// Histories of pods, reboots, a rival and an agent that dies in the middle of its writes, on the real engine and disk resource.
import { rmSync } from "node:fs";
import { join } from "node:path";
import fc from "fast-check";
import { expect, test, vi } from "vitest";
import { EngineRig } from "../../src/enforcement/testing/engine-rig.ts";
import { Machine, writeIoFile } from "../../src/resources/disk/testing/machine.ts";
import { allocations } from "../../src/resources/testing/workloads.ts";

const kernel = vi.hoisted(() => ({ writesLeft: Number.POSITIVE_INFINITY }));
vi.mock("node:fs/promises", async (original) => {
  const fs = await original();
  const writeFile = async (file, text, ...rest) => {
    if (/cgroup\/.*io\./.test(file) && kernel.writesLeft-- <= 0) throw new Error("the agent has died");
    return writeIoFile(String(file), text) || fs.writeFile(file, text, ...rest);
  };
  return { ...fs, writeFile };
});

const NUMBERS = { sda: "8:0", sdb: "8:16" };
const change = fc.oneof(
  { weight: 3, arbitrary: fc.record({ starts: fc.constantFrom(0, 1, 50, 250), on: fc.nat(1) }) },
  { weight: 2, arbitrary: fc.record({ ends: fc.nat() }) },
  fc.record({ reboots: fc.constant(true) }),
  fc.record({ rivalTakes: fc.constantFrom(...Object.values(NUMBERS)) }),
);
const step = fc.tuple(change, fc.option(fc.nat(8), { freq: 2 }));

async function play(steps) {
  const machine = new Machine();
  let resource = machine.resource();
  let agent = new EngineRig(machine, [resource]);
  const restart = async () => {
    await agent.stop();
    kernel.writesLeft = Number.POSITIVE_INFINITY;
    resource = machine.resource();
    agent = new EngineRig(machine, [resource]);
  };
  const rivals = new Map();
  let isSwapped = false;
  const grantsOn = (id) => machine.claims.filter(({ grants }) => grants[0].details.id === id);

  async function apply({ starts, on, ends, reboots, rivalTakes }, at) {
    if (starts !== undefined) {
      const device = (await resource.discover(allocations(machine.claims))).devices[on];
      const fits = device && starts > 0 && grantsOn(device.attributes.id).length < 3;
      await machine.start(`p${at}`, fits ? resource : undefined, starts, device?.name);
    }
    if (ends !== undefined && machine.pods.length > 0) machine.end(machine.pods[ends % machine.pods.length]);
    if (reboots) {
      machine.reboot();
      isSwapped = !isSwapped;
      rivals.clear();
      await restart();
    }
    if (rivalTakes) {
      const write = (file, text) => writeIoFile(join(machine.sysfsDir, "fs/cgroup", file), `${rivalTakes} ${text}`);
      write("io.cost.model", "ctrl=user rbps=5");
      write("io.cost.qos", "enable=1 ctrl=user rlat=7000");
      rivals.set(
        rivalTakes,
        machine.settings(rivalTakes).filter((line) => line.startsWith("io.cost")),
      );
    }
  }

  function check() {
    for (const [at, id] of ["first", "second"].entries()) {
      const number = Object.values(NUMBERS)[at ^ Number(isSwapped)];
      const claims = rivals.has(number) ? [] : grantsOn(id);
      if (claims.length === 0) expect(machine.settings(number)).toEqual(rivals.get(number) ?? []);
      for (const { name, grants } of claims)
        expect(machine.floorOf(machine.pathOf(name), number)).toBeGreaterThanOrEqual(grants[0].amounts.iops);
    }
  }

  try {
    for (const [at, [each, diesAfter]] of steps.entries()) {
      await apply(each, at);
      if (diesAfter !== null) {
        kernel.writesLeft = diesAfter;
        await agent.pass().catch(() => {});
        await restart();
      }
      await agent.pass();
      check();
    }
    await restart();
    await agent.cleanUp();
    expect(machine.settings().sort()).toEqual([...rivals.values()].flat().sort());
  } finally {
    await agent.stop();
    rmSync(machine.root, { recursive: true });
  }
}

test("each holder has its floor on its own disk, and any other disk is as its owner left it", async () => {
  const numRuns = Math.ceil(Number(process.env.MODEL_HISTORIES ?? 4000) / 200);
  await fc.assert(fc.asyncProperty(fc.array(step, { minLength: 4, maxLength: 12 }), play), { numRuns });
});
