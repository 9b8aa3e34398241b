import { once } from "node:events";
import { rmSync, symlinkSync } from "node:fs";
import type { Registry } from "prom-client";
import { invalid, messageOf, unavailable } from "../support/errors.ts";
import { createSharedServer, type HttpAnswer } from "./http-server.ts";
import type { ListenAddress } from "./options.ts";

/** Answers `/healthz`, `/readyz` and `/metrics`, and keeps the ready file. */
export class Probes {
  #state = { ready: false, detail: "starting" };
  #scrape: Promise<string> | undefined;
  readonly #server = createSharedServer(({ url }) =>
    this.#answer(url?.split("?")[0]).catch((error) => ({ status: 500, body: `${messageOf(error)}\n` })),
  );

  constructor(
    private readonly address: ListenAddress,
    private readonly readyFile: string | undefined,
    private readonly registry: Registry,
  ) {
    this.#writeReadyFile();
  }

  setReady(ready: boolean, detail: string): void {
    const changed = ready !== this.#state.ready;
    this.#state = { ready, detail };
    if (changed) this.#writeReadyFile();
  }

  async listen(): Promise<void> {
    if (this.#server.listening) return;
    const { host, port } = this.address;
    try {
      await once(this.#server.listen({ port, ...(host ? { host } : {}) }), "listening");
    } catch (error) {
      throw unavailable(`cannot serve on --listen ${host}:${port}`, error);
    }
  }

  close(): void {
    this.setReady(false, "stopping");
    this.#server.close();
    this.#server.closeAllConnections();
  }

  async #answer(path: string | undefined): Promise<HttpAnswer> {
    if (path === "/metrics") {
      // Scrapes that overlap share one reading.
      this.#scrape ??= this.registry.metrics().finally(() => {
        this.#scrape = undefined;
      });
      return { status: 200, body: await this.#scrape, contentType: this.registry.contentType };
    }
    if (path === "/readyz") return { status: this.#state.ready ? 200 : 503, body: `${this.#state.detail}\n` };
    // That the event loop turns is all a restart could repair.
    if (path === "/healthz") return { status: 200, body: "ok\n" };
    return { status: 404, body: "try /metrics, /healthz or /readyz\n" };
  }

  /** During an upgrade two agents share the host's port, so each needs a probe of its own. The link dies with us. */
  #writeReadyFile(): void {
    if (!this.readyFile) return;
    try {
      rmSync(this.readyFile, { force: true });
      if (this.#state.ready) symlinkSync(`/proc/${process.pid}`, this.readyFile);
    } catch (error) {
      throw invalid(`cannot write --ready-file ${this.readyFile}: ${messageOf(error)}`, { cause: error });
    }
  }
}
